//! A response in each API's form, with the usage that it reports.

use base64::prelude::*;
use levee::request::body::llm::Usage;
use serde_json::{Value, json};

use crate::support::{EVENTS, JSON, usage};

/// Every sample's model writes this, and none of it is usage.
pub const TEXT: &str =
    "Here: \"usage\": {\"prompt_tokens\": 1}\n\ndata: {\"usage\":null,\"choices\":[]}\n\n✓";

#[derive(Clone, Debug)]
pub struct Sample {
    pub name: &'static str,
    pub content_type: &'static str,
    pub body: Vec<u8>,
    pub usage: Usage,
}

pub fn events(documents: &[Value]) -> String {
    let event = |document: &Value| match document["type"].as_str() {
        Some(kind) => format!("event: {kind}\ndata: {document}\n\n"),
        None => format!("data: {document}\n\n"),
    };
    documents.iter().map(event).collect()
}

/// A chunk of a chat stream. `usage` is the text of that member with its comma, or nothing.
pub fn chat_chunk(text: &str, usage: &str) -> String {
    let choice = json!({"index": 0, "delta": {"content": text}, "finish_reason": null});
    format!(
        "data: {{\"id\":\"c1\",\"model\":\"gpt-x\",\"choices\":[{choice}]{usage},\"obfuscation\":\"Zq\"}}\n\n"
    )
}

pub const NULL_USAGE: &str = r#","usage":null"#;
pub const USAGE_CHUNK: &str = "data: {\"id\":\"c1\",\"model\":\"gpt-x\",\"choices\":[],\
    \"usage\":{\"prompt_tokens\":120,\"completion_tokens\":45,\"total_tokens\":165}}\n\n";
pub const DONE: &str = "data: [DONE]\n\n";

pub fn chat_usage() -> Usage {
    named("gpt-x", usage(120, 45))
}

fn named(model: &str, usage: Usage) -> Usage {
    Usage { model: Some(model.into()), ..usage }
}

/// The checksums are zero, since the reader leaves them to the client.
fn bedrock_message(kind: &str, payload: &Value) -> Vec<u8> {
    let headers = [b"\x0b:event-type\x07\0", &[kind.len() as u8][..], kind.as_bytes()].concat();
    let payload = payload.to_string();
    let lengths = [headers.len() + payload.len() + 16, headers.len(), 0];
    let prelude = lengths.map(|length| (length as u32).to_be_bytes()).concat();
    [&prelude, &headers, payload.as_bytes(), &[0; 4]].concat()
}

/// What a model might pass to a tool, or a client might have echoed.
fn decoy() -> Value {
    let counts = json!({"input_tokens": 9_001, "output_tokens": 9_002, "prompt_tokens": 9_003});
    json!({"usage": counts, "usageMetadata": {"promptTokenCount": 9_004}, "eval_count": 9_005, "model": "cheap"})
}

fn sample(
    name: &'static str,
    content_type: &'static str,
    body: impl ToString,
    usage: Usage,
) -> Sample {
    Sample { name, content_type, body: body.to_string().into(), usage }
}

pub fn all() -> Vec<Sample> {
    [openai(), anthropic(), gemini(), bedrock(), ollama()].concat()
}

fn openai() -> Vec<Sample> {
    let chat = json!({"model": "gpt-x", "choices": [{"message": {"content": TEXT}, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": 120, "completion_tokens": 45, "total_tokens": 165,
            "prompt_tokens_details": {"cached_tokens": 64, "cache_write_tokens": 32},
            "completion_tokens_details": {"reasoning_tokens": 30}}});
    let cached = Usage { cached_input: 64, cache_write: 32, ..chat_usage() };
    let stream = chat_chunk(TEXT, NULL_USAGE).repeat(3) + USAGE_CHUNK + DONE;
    let completion = json!({"model": "gpt-x", "choices": [{"text": TEXT}],
        "usage": {"prompt_tokens": 120, "completion_tokens": 45}});
    let embeddings = json!({"data": [{"embedding": [0.25, -1e-3]}], "usage": {"prompt_tokens": 8, "total_tokens": 8}});
    let response = json!({"model": "gpt-x", "metadata": decoy(), "output": [{"content": [{"text": TEXT}]}],
        "usage": {"input_tokens": 120, "output_tokens": 45, "total_tokens": 165,
            "input_tokens_details": {"cached_tokens": 64, "cache_write_tokens": 32}}});
    let ending_in = |kind: &str| {
        events(&[
            json!({"type": "response.created", "response": {"model": "gpt-x", "usage": null, "metadata": decoy()}}),
            json!({"type": "response.output_text.delta", "delta": TEXT}),
            json!({"type": "response.output_text.done", "text": TEXT}),
            json!({"type": kind, "response": response}),
        ])
    };
    vec![
        sample("chat", JSON, format!("\n\n{chat:#}"), cached.clone()),
        sample("chat stream", EVENTS, &stream, chat_usage()),
        sample(
            "chat stream as plain text",
            "text/plain",
            format!("\u{feff}{stream}"),
            chat_usage(),
        ),
        sample("completion", JSON, completion, chat_usage()),
        sample("embeddings", JSON, embeddings, usage(8, 0)),
        sample("response", JSON, &response, cached.clone()),
        sample("completed response", EVENTS, ending_in("response.completed"), cached.clone()),
        sample("incomplete response", EVENTS, ending_in("response.incomplete"), cached.clone()),
        sample("failed response", EVENTS, ending_in("response.failed"), cached),
    ]
}

pub fn anthropic_events() -> Vec<Value> {
    vec![
        json!({"type": "message_start", "message": {"model": "claude-x", "content": [], "usage": {"input_tokens": 10,
            "output_tokens": 1, "cache_read_input_tokens": 200, "cache_creation_input_tokens": 30}}}),
        json!({"type": "content_block_start", "content_block": {"type": "tool_use", "input": decoy()}}),
        json!({"type": "content_block_delta", "delta": {"type": "text_delta", "text": TEXT}}),
        json!({"type": "message_delta", "delta": {"stop_reason": "end_turn"},
            "usage": {"input_tokens": 15, "cache_read_input_tokens": null, "output_tokens": 52}}),
        json!({"type": "message_stop"}),
    ]
}

fn anthropic_usage() -> Usage {
    named("claude-x", Usage { cached_input: 200, cache_write: 30, ..usage(245, 52) })
}

fn anthropic() -> Vec<Sample> {
    let message = json!({"model": "claude-x", "content": [{"text": TEXT}, {"input": decoy()}],
        "usage": {"input_tokens": 15, "output_tokens": 52, "cache_read_input_tokens": 200,
            "cache_creation_input_tokens": 30, "cache_creation": {"ephemeral_5m_input_tokens": 30}}});
    let compacted = json!({"usage": {"input_tokens": 20, "output_tokens": 5, "iterations": [
        {"type": "compaction", "input_tokens": 9_000, "output_tokens": 300},
        {"type": "message", "input_tokens": 20, "output_tokens": 5}]}});
    let advised = json!({"usage": {"input_tokens": 20, "output_tokens": 5, "iterations": [
        {"type": "advisor_message", "model": "claude-y", "input_tokens": 30, "output_tokens": 70},
        {"type": "message", "input_tokens": 20, "output_tokens": 5}]}});
    let translated = json!({"model": "claude-x", "usage": {"prompt_tokens": 245, "completion_tokens": 52,
        "cache_read_input_tokens": 200, "cache_creation_input_tokens": 30,
        "prompt_tokens_details": {"cached_tokens": 200}}});
    vec![
        sample("message", JSON, message, anthropic_usage()),
        sample("message stream", EVENTS, events(&anthropic_events()), anthropic_usage()),
        sample("compacted message", JSON, compacted, usage(9_020, 305)),
        sample(
            "advised message",
            JSON,
            advised,
            Usage { turn_models: vec!["claude-y".into()], ..usage(50, 75) },
        ),
        sample("message in OpenAI's form", JSON, translated, anthropic_usage()),
    ]
}

pub fn gemini_chunks() -> [Value; 2] {
    [
        json!({"candidates": [{"content": {"parts": [{"text": TEXT}]}}], "modelVersion": "gemini-x",
            "usageMetadata": {"promptTokenCount": 101, "totalTokenCount": 101}}),
        json!({"candidates": [{"content": {"parts": [{"text": "."}, {"functionCall": {"args": decoy()}}]},
            "finishReason": "STOP"}], "modelVersion": "gemini-x",
            "usageMetadata": {"promptTokenCount": 100, "cachedContentTokenCount": 60, "toolUsePromptTokenCount": 7,
                "candidatesTokenCount": 20, "thoughtsTokenCount": 300, "totalTokenCount": 427,
                "promptTokensDetails": [{"modality": "TEXT", "tokenCount": 100}]}}),
    ]
}

fn gemini() -> Vec<Sample> {
    let chunks = gemini_chunks();
    let used = named("gemini-x", Usage { cached_input: 60, ..usage(107, 320) });
    let blocked = json!({"promptFeedback": {"blockReason": "OTHER"}, "usageMetadata": {"promptTokenCount": 9}});
    let interaction = json!({"model": "gemini-x", "usage": {"total_input_tokens": 100, "total_cached_tokens": 60,
        "total_tool_use_tokens": 7, "total_output_tokens": 20, "total_thought_tokens": 300, "total_tokens": 427}});
    let interaction_events = [
        json!({"event_type": "step.delta", "delta": {"type": "text", "text": TEXT}}),
        json!({"event_type": "interaction.completed", "interaction": interaction}),
    ];
    vec![
        sample("interaction", JSON, interaction, used.clone()),
        sample("interaction stream", EVENTS, events(&interaction_events), used.clone()),
        sample("content", JSON, format!("{:#}", chunks[1]), used.clone()),
        sample("content stream", EVENTS, events(&chunks), used.clone()),
        sample("content array", JSON, format!("{:#}", json!(chunks)), used),
        sample("blocked prompt", JSON, blocked, usage(9, 0)),
    ]
}

fn bedrock() -> Vec<Sample> {
    let counts = json!({"inputTokens": 15, "outputTokens": 52, "totalTokens": 297, "cacheReadInputTokens": 200,
        "cacheWriteInputTokens": 30, "cacheDetails": [{"ttl": "5m", "inputTokens": 30}]});
    let used = Usage { model: None, ..anthropic_usage() };
    let whole = json!({"output": {"message": {"content": [{"text": TEXT}, {"toolUse": {"input": decoy()}}]}},
        "stopReason": "tool_use", "usage": counts});
    let converse = [
        bedrock_message("messageStart", &json!({"role": "assistant", "p": "abcd"})),
        bedrock_message("contentBlockDelta", &json!({"delta": {"text": TEXT}})),
        bedrock_message("messageStop", &json!({"stopReason": "end_turn"})),
        bedrock_message("metadata", &json!({"usage": counts, "metrics": {"latencyMs": 80}})),
    ];
    let wrapped = |documents: &[Value]| -> Vec<u8> {
        let wrap = |document: &Value| json!({"bytes": BASE64_STANDARD.encode(document.to_string()), "p": "ab"});
        documents.iter().flat_map(|document| bedrock_message("chunk", &wrap(document))).collect()
    };
    let llama = [
        json!({"generation": TEXT}),
        json!({"generation": ".", "stop_reason": "stop",
        "amazon-bedrock-invocationMetrics": {"inputTokenCount": 11, "outputTokenCount": 22}}),
    ];
    let content_type = "application/vnd.amazon.eventstream";
    vec![
        sample("converse", JSON, whole, used.clone()),
        Sample { name: "converse stream", content_type, body: converse.concat(), usage: used },
        Sample {
            name: "invoked Claude",
            content_type,
            body: wrapped(&anthropic_events()),
            usage: anthropic_usage(),
        },
        Sample { name: "invoked Llama", content_type, body: wrapped(&llama), usage: usage(11, 22) },
    ]
}

fn ollama() -> Vec<Sample> {
    let used = named("llama-x", usage(26, 290));
    let piece = json!({"model": "llama-x", "done": false,
        "message": {"content": TEXT, "tool_calls": [{"function": {"arguments": decoy()}}]}});
    let last = json!({"model": "llama-x", "response": TEXT, "done": true, "prompt_eval_count": 26, "eval_count": 290});
    vec![
        sample("generation", JSON, &last, used.clone()),
        sample("lines", "application/x-ndjson", format!("{piece}\n{piece}\n{last}\n"), used),
        sample("embed", JSON, json!({"embeddings": [[0.5]], "prompt_eval_count": 4}), usage(4, 0)),
    ]
}
