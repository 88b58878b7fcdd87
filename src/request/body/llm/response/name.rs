//! The keys of a response that bear on its cost.

use super::counts::Count;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Name {
    #[default]
    Other,
    /// An object of counts.
    Usage,
    /// An object in `usage` that says how much of the input was cached.
    InputDetails,
    /// Anthropic's list of the model's turns, each with its own counts.
    Iterations,
    Count(Count),
    /// Ollama's counts, which are not inside any object.
    BareCount(Count),
    Model,
    /// The whole response in an event of OpenAI's Responses or Gemini's Interactions, and the text in Ollama's `generate`.
    Response,
    /// The start of the response in Anthropic's `message_start`, and a piece of it in Ollama's `chat`.
    Message,
    Choices,
    /// Holds generated text wherever it is.
    Generated,
    /// Holds generated text below the top level. At the top, it repeats what has been streamed.
    NestedText,
    /// An object in which OpenAI's Responses repeats what has been streamed.
    Repetition,
    FinishReason,
    Done,
    /// Why Ollama has ended its response.
    DoneReason,
    Background,
    Error,
}

impl Name {
    pub fn of(key: &[u8]) -> Name {
        match key {
            b"usage" | b"usageMetadata" | b"amazon-bedrock-invocationMetrics" => Name::Usage,
            b"prompt_tokens_details" | b"input_tokens_details" => Name::InputDetails,
            b"iterations" => Name::Iterations,

            b"prompt_tokens" | b"promptTokenCount" | b"total_input_tokens" => {
                Name::Count(Count::Prompt)
            }
            b"input_tokens" | b"inputTokens" | b"inputTokenCount" => Name::Count(Count::Input),
            b"toolUsePromptTokenCount" | b"total_tool_use_tokens" => Name::Count(Count::ToolInput),
            b"cached_tokens" | b"cachedContentTokenCount" | b"total_cached_tokens" => {
                Name::Count(Count::IncludedCacheRead)
            }
            b"cache_write_tokens" => Name::Count(Count::IncludedCacheWrite),
            b"cache_read_input_tokens" | b"cacheReadInputTokens" | b"cacheReadInputTokenCount" => {
                Name::Count(Count::ExtraCacheRead)
            }
            b"cache_creation_input_tokens"
            | b"cacheWriteInputTokens"
            | b"cacheWriteInputTokenCount" => Name::Count(Count::ExtraCacheWrite),
            b"completion_tokens" | b"output_tokens" | b"candidatesTokenCount" => {
                Name::Count(Count::Output)
            }
            b"outputTokens" | b"outputTokenCount" | b"total_output_tokens" => {
                Name::Count(Count::Output)
            }
            b"thoughtsTokenCount" | b"total_thought_tokens" => Name::Count(Count::Thoughts),
            b"total_tokens" | b"totalTokens" | b"totalTokenCount" => Name::Count(Count::Total),
            b"prompt_eval_count" => Name::BareCount(Count::Prompt),
            b"eval_count" => Name::BareCount(Count::Output),

            b"model" | b"modelVersion" => Name::Model,
            b"response" | b"interaction" => Name::Response,
            b"message" => Name::Message,
            b"choices" => Name::Choices,
            b"delta" | b"thinking" | b"completion" | b"generation" | b"outputText" => {
                Name::Generated
            }
            b"content" | b"text" | b"refusal" | b"reasoning" | b"reasoning_content"
            | b"transcript" | b"name" | b"arguments" | b"partial_json" | b"input" => {
                Name::NestedText
            }
            b"item" | b"part" => Name::Repetition,
            b"finish_reason" | b"finishReason" | b"stop_reason" | b"stopReason" => {
                Name::FinishReason
            }
            b"done" => Name::Done,
            b"done_reason" => Name::DoneReason,
            b"background" => Name::Background,
            b"error" => Name::Error,
            _ => Name::Other,
        }
    }
}
