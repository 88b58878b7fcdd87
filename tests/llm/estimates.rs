use levee::request::body::llm::{Api, Endpoint, Estimate, RequestReader, model_in_path};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::support::*;

fn estimate(body: impl ToString) -> Estimate {
    Headers::post(CHAT).estimate(body.to_string())
}

fn with_part(part: Value) -> Value {
    json!({"messages": [{"role": "user", "content": [part]}]})
}

#[test]
fn the_largest_maximum_is_reserved_for_each_answer() {
    for (body, output) in [
        (r#"{"max_tokens":1,"max_completion_tokens":10000}"#, 10_000),
        (r#"{"max_tokens":100,"n":5}"#, 500),
        (r#"{"max_tokens":null,"max_completion_tokens":100,"n":null}"#, 100),
        (r#"{"max_tokens":10,"n":2,"best_of":3,"prompt":["a","b"]}"#, 60),
        (r#"{"max_tokens":10,"prompt":[1,2,3]}"#, 10),
        (r#"{"max_output_tokens":1e2}"#, 100),
        (r#"{"generationConfig":{"maxOutputTokens":"70","candidateCount":2}}"#, 140),
        (r#"{"generation_config":{"max_output_tokens":70.0,"candidate_count":2}}"#, 140),
        (r#"{"inferenceConfig":{"maxTokens":30}}"#, 30),
        (r#"{"options":{"num_predict":20}}"#, 20),
        ("\u{feff} {\"temperature\":NaN,\"max\\u005ftokens\":9}", 9),
        (r#"{"max_tokens":1e99,"n":9}"#, u64::MAX),
    ] {
        assert_eq!(
            (estimate(body).output, estimate(body).output_is_default),
            (output, false),
            "{body}"
        );
    }
}

#[test]
fn the_default_is_reserved_where_the_origin_may_find_no_maximum() {
    for body in [
        "{}",
        r#"{"options":{"num_predict":-1}}"#,
        r#"{"max_tokens":0}"#,
        r#"{"MAX_TOKENS":1}"#,
        r#"{"max_tokens":1,"max_tokens":null}"#,
        r#"{"options":{"num_predict":1},"options":{}}"#,
        r#"{"metadata":{"max_tokens":1,"n":9},"messages":[{"content":"\"max_tokens\":1"}]}"#,
    ] {
        assert_eq!(
            (estimate(body).output, estimate(body).output_is_default),
            (DEFAULT_OUTPUT, true),
            "{body}"
        );
    }
    assert_eq!(estimate(r#"{"n":5}"#).output, 5 * DEFAULT_OUTPUT);
}

#[test]
fn only_the_maximum_that_ollama_obeys_lowers_its_reservation() {
    for (body, output) in [
        (r#"{"options":{"num_predict":20}}"#, 20),
        (r#"{"max_tokens":20}"#, DEFAULT_OUTPUT),
        (r#"{"num_predict":20}"#, DEFAULT_OUTPUT),
        (r#"{"options":{"max_tokens":20,"num_predict":null}}"#, DEFAULT_OUTPUT),
    ] {
        assert_eq!(Headers::post("/api/chat").estimate(body).output, output, "{body}");
    }
}

#[test]
fn repeated_keys_take_the_costliest_reading() {
    assert_eq!(estimate(r#"{"max_tokens":900,"max_tokens":1,"n":1,"n":3}"#).output, 2_700);
    assert_eq!(estimate(r#"{"max_tokens":1,"Max_Tokens":9000}"#).output, 9_000);
    assert_eq!(estimate(r#"{"model":"a\/b","model":"a/b"}"#).model.as_deref(), Some("a/b"));
    assert_eq!(estimate(r#"{"model":"cheap","Model":"dear","model":"cheap"}"#).model, None);
}

#[test]
fn embeddings_reserve_no_output_and_counting_tokens_reserves_nothing() {
    let body = r#"{"input":"some words"}"#;
    for path in [
        "/v1/embeddings?a=b",
        "/api/embed",
        "/v1/models/m:embedContent",
        "/model/amazon.titan-embed/invoke",
    ] {
        let estimate = Headers::post(path).estimate(body);
        assert!(estimate.input > 0 && estimate.output == 0, "{path}");
    }
    for path in
        ["/v1/messages/count_tokens", "/models/count-tokens:rawPredict", "/models/m:computeTokens"]
    {
        let estimate = Headers::post(path).estimate(body);
        assert_eq!((estimate.input, estimate.output), (0, 0), "{path}");
    }
    assert_eq!(Headers::post("/v1/responses?x=/embeddings").estimate(body).output, DEFAULT_OUTPUT);
}

#[test]
fn text_is_estimated_a_little_high() {
    // Each of the sentence's words is one token, as is its full stop.
    let prose = "The river rose during the night and covered the lower fields. ".repeat(100);
    let input = estimate(with_part(json!({"text": prose}))).input;
    assert!((1_200..2_000).contains(&input), "{input}");
    assert!(estimate(json!({"prompt": vec![7; 1_000]})).input >= 1_000);
    assert!(estimate(json!({"input": "猫".repeat(1_000)})).input >= 1_000);
}

#[test]
fn a_picture_is_not_counted_by_its_length() {
    let data = "iVBORw0K".repeat(125_000);
    let url = format!("data:image/png;base64,{data}");
    for body in [
        with_part(json!({"type": "image_url", "image_url": {"url": url}})),
        with_part(json!({"type": "image_url", "image_url": {"url": "https://example.com/a.png"}})),
        with_part(json!({"type": "input_image", "image_url": url})),
        with_part(
            json!({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}),
        ),
        with_part(json!({"image": {"format": "png", "source": {"bytes": data}}})),
        json!({"contents": [{"parts": [{"inlineData": {"data": data, "mimeType": "image/png"}}]}]}),
        json!({"messages": [{"images": [data]}]}),
        json!({"inputImage": data}),
    ] {
        let input = estimate(&body).input;
        assert!((1_600..1_700).contains(&input), "{input} for {:.90}", body.to_string());
    }
    assert!((4_800..4_900).contains(&estimate(json!({"images": [data, data, data]})).input));
}

#[test]
fn audio_and_documents_count_a_little_for_their_length() {
    let data = "UklGRiQA".repeat(250_000);
    for body in [
        with_part(json!({"input_audio": {"data": data, "format": "wav"}})),
        with_part(json!({"inline_data": {"data": data, "mime_type": "audio/wav"}})),
        with_part(json!({"file": {"file_data": format!("data:application/pdf;base64,{data}")}})),
        with_part(json!({"document": {"source": {"bytes": data}}})),
    ] {
        let input = estimate(&body).input;
        assert!((4_000..4_100).contains(&input), "{input} for {:.90}", body.to_string());
    }
}

#[test]
fn text_cannot_pass_for_an_attachment() {
    for part in [
        json!({"text": format!("data:image/png;base64,{}", "iVBORw0K".repeat(10_000))}),
        json!({"source": {"type": "text", "data": "some words ".repeat(8_000)}}),
        json!({"long key ".repeat(9_000): 1}),
    ] {
        assert!(estimate(with_part(part)).input > 20_000);
    }
}

#[test]
fn the_unread_part_of_a_request_is_taken_to_be_like_its_start() {
    let from_start = |body: String, is_length_known: bool| {
        let mut reader = RequestReader::new(&Headers::post(CHAT));
        reader.push(&body.as_bytes()[..100_000]);
        reader.estimate(is_length_known.then_some(body.len() as u64), DEFAULT_OUTPUT)
    };
    let text = format!(r#"{{"max_tokens":1,"prompt":"{}"}}"#, "some words ".repeat(50_000));
    let start = from_start(text.clone(), true);
    assert!(start.input.abs_diff(estimate(&text).input) < 200, "{start:?}");
    assert_eq!(start.output, DEFAULT_OUTPUT);
    assert!(from_start(text, false).input > 50_000);

    let picture = format!(r#"{{"images":["{}"]}}"#, "A".repeat(20 << 20));
    assert!((1_600..10_000).contains(&from_start(picture, true).input));
}

#[test]
fn a_body_that_is_not_json_is_estimated_from_its_length() {
    let upload = Headers::post("/v1/audio/transcriptions")
        .with("content-type", "multipart/form-data; boundary=b");
    assert_eq!(upload.estimate(format!("--b\r\n{}", "x".repeat(5_000_000))).input, 10_000);
    assert_eq!(upload.estimate(r#"{"max_tokens":9000}"#).output, 9_000);
    let compressed = Headers::post(CHAT).with("content-encoding", "br").estimate([b'{'; 300]);
    assert_eq!((compressed.input, compressed.output), (400, DEFAULT_OUTPUT));
    assert_eq!(estimate("words ".repeat(100)).input, 200);
}

#[test]
fn gemini_and_bedrock_name_the_model_in_the_path() {
    for (path, model) in [
        ("/v1beta/models/gemini-x:streamGenerateContent?alt=sse", Some("gemini-x")),
        (
            "/v1/projects/p/locations/l/publishers/google/models/gemini-x%3AgenerateContent",
            Some("gemini-x"),
        ),
        ("/model/us.anthropic.claude-x-v1%3A0/converse-stream", Some("us.anthropic.claude-x-v1:0")),
        ("/model/arn%3Aaws%3Aprofile%2Fnova/invoke", Some("arn:aws:profile/nova")),
        ("/v1/models/gpt-x", None),
        ("/v1/responses?/models/a:b", None),
    ] {
        assert_eq!(model_in_path(path.as_bytes()).as_deref(), model);
        let estimate = Headers::post(path).estimate(r#"{"model":"in-body"}"#);
        assert_eq!(estimate.model.as_deref(), model.or(Some("in-body")));
    }
}

#[test]
fn the_headers_tell_the_api_and_only_completions_take_stream_options() {
    for (headers, api, takes_options) in [
        (Headers::post("/openai/deployments/d/chat/completions?api-version=1"), Api::OpenAi, true),
        (Headers::post(CHAT).with("anthropic-version", "2023-06-01"), Api::OpenAi, true),
        (Headers::post("/v1/responses"), Api::OpenAi, false),
        (Headers::post("/v1/messages?beta=true"), Api::Anthropic, false),
        (Headers::post("/llm").with("anthropic-version", "2023-06-01"), Api::Anthropic, false),
        (
            Headers::post("/v1/publishers/anthropic/models/c:streamRawPredict"),
            Api::Anthropic,
            false,
        ),
        (Headers::post("/v1beta/models/g:generateContent"), Api::Gemini, false),
        (Headers::post("/model/m/converse"), Api::Bedrock, false),
        (Headers::post("/api/chat"), Api::Ollama, false),
    ] {
        let endpoint = Endpoint::of(&headers);
        assert_eq!(
            (endpoint.api(), endpoint.takes_stream_options()),
            (api, takes_options),
            "{:?}",
            headers.0
        );
    }
}

const KEYS: &str =
    "model|max_tokens|n|options|prompt|images|image_url|source|data|mimeType|file_data|a";

proptest! {
    #![proptest_config(seeded(2_000))]

    #[test]
    fn no_estimate_depends_on_the_cuts(
        body in damaged(prop::collection::vec((KEYS, json_values(KEYS)), 1..6)
            .prop_map(|members| Value::from_iter(members).to_string().into())),
        length in any::<prop::sample::Index>(),
        sizes in chunk_sizes(),
    ) {
        let read = |chunks: &[&[u8]]| {
            let mut reader = RequestReader::new(&Headers::post(CHAT));
            chunks.iter().for_each(|chunk| reader.push(chunk));
            reader.estimate(Some(5_000_000), DEFAULT_OUTPUT)
        };
        for body in [&body, &body[..length.index(body.len())]] {
            prop_assert_eq!(read(&[body]), read(&cut(body, &sizes)));
        }
    }
}
