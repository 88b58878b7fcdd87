//! The keys of a request that bear on its cost.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Name {
    #[default]
    Other,
    Model,
    Prompt,
    /// An object that holds the maximum, in Gemini and Bedrock.
    Settings,
    /// The same in Ollama.
    Options,
    /// The most tokens in one answer. The number tells the APIs' different fields apart.
    Maximum(u8),
    /// A maximum in another letter case, which servers written in Go obey and others ignore.
    DoubtfulMaximum,
    /// How many answers to generate.
    Answers,
    /// Holds a picture or its address, or an object that does.
    Image,
    /// Ollama's list of pictures.
    Images,
    /// Holds a file in base64, its address or its id.
    File,
    /// An object with audio, video or a document, whose tokens grow with its length.
    LongMedia,
    /// An object with an attachment of any kind.
    Source,
    /// The attachment itself, or its address.
    Data,
    MediaType,
}

const MAXIMA: [&[u8]; 10] = [
    b"max_tokens",
    b"max_completion_tokens",
    b"max_output_tokens",
    b"maxOutputTokens",
    b"maxTokens",
    b"num_predict",
    // Older models behind Bedrock's InvokeModel.
    b"max_tokens_to_sample",
    b"max_gen_len",
    b"max_new_tokens",
    b"maxTokenCount",
];

impl Name {
    /// Gemini takes each of its keys in camel case and in snake case.
    pub fn of(key: &[u8]) -> Name {
        match key {
            b"prompt" => Name::Prompt,
            b"generationConfig" | b"generation_config" | b"inferenceConfig" => Name::Settings,
            b"textGenerationConfig" => Name::Settings,
            b"options" => Name::Options,
            b"n" | b"best_of" | b"candidateCount" | b"candidate_count" => Name::Answers,
            b"image_url" | b"inputImage" => Name::Image,
            b"images" => Name::Images,
            b"input_audio" | b"audio" | b"audio_url" | b"video" | b"video_url" => Name::LongMedia,
            b"document" => Name::LongMedia,
            b"file_data" | b"fileData" | b"file_url" | b"file_id" => Name::File,
            b"source" | b"inlineData" | b"inline_data" => Name::Source,
            b"data" | b"bytes" | b"url" | b"uri" | b"fileUri" | b"file_uri" => Name::Data,
            b"media_type" | b"mimeType" | b"mime_type" => Name::MediaType,
            _ if key.eq_ignore_ascii_case(b"model") => Name::Model,
            _ => match (0..).zip(MAXIMA).find(|(_, name)| key.eq_ignore_ascii_case(name)) {
                Some((field, name)) if key == name => Name::Maximum(field),
                Some(_) => Name::DoubtfulMaximum,
                None => Name::Other,
            },
        }
    }
}
