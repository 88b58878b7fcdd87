//! A stand-in for a language model's server, which speaks OpenAI's chat API and Anthropic's.
//!
//! It writes as many words as `max_tokens` allows, or 1,000, and reports one token for each. Like the
//! real ones, it compresses if it may, and streams usage to OpenAI's clients only if they ask for it.
//! With the query `paced`, it pauses before each event.

use std::convert::Infallible;
use std::io::Write;
use std::time::Duration;

use axum::body::{Body, to_bytes};
use axum::extract::Request;
use axum::response::Response;
use flate2::Compression;
use flate2::write::GzEncoder;
use futures_util::StreamExt;
use serde_json::{Value, json};

use crate::Origin;

/// What it reports for any prompt.
pub const INPUT_TOKENS: u64 = 10;
const WORD: &str = "word ";

impl Origin {
    pub fn model() -> Origin {
        Origin::serve(respond)
    }
}

pub(crate) async fn respond(request: Request) -> Response {
    let (head, body) = request.into_parts();
    let body = to_bytes(body, usize::MAX).await.unwrap_or_default();
    let Ok(call) = serde_json::from_slice::<Value>(&body) else {
        return Response::new(Body::from("{}"));
    };
    let words = call["max_tokens"].as_u64().unwrap_or(1_000);
    let is_streamed = call["stream"] == true;
    let pieces = match (head.uri.path().ends_with("/messages"), is_streamed) {
        (true, true) => anthropic_events(words),
        (true, false) => vec![anthropic_message(&WORD.repeat(words as usize), words).to_string()],
        (false, true) => openai_events(words, call["stream_options"]["include_usage"] == true),
        (false, false) => vec![openai_completion(words).to_string()],
    };
    let content_type = if is_streamed { "text/event-stream" } else { "application/json" };
    let mut response = Response::builder().header("content-type", content_type);
    let mut pieces: Vec<Vec<u8>> = pieces.into_iter().map(String::into_bytes).collect();
    let encodings = head.headers.get("accept-encoding").and_then(|value| value.to_str().ok());
    if encodings.is_some_and(|encodings| encodings.contains("gzip")) {
        response = response.header("content-encoding", "gzip");
        pieces = compressed(&pieces);
    }
    let is_paced = head.uri.query() == Some("paced");
    let stream = futures_util::stream::iter(pieces).then(move |piece| async move {
        if is_paced {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        Ok::<_, Infallible>(piece)
    });
    response.body(Body::from_stream(stream)).unwrap()
}

/// One gzip stream, which is flushed after each piece.
fn compressed(pieces: &[Vec<u8>]) -> Vec<Vec<u8>> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    let mut flushed = Vec::new();
    for piece in pieces {
        encoder.write_all(piece).and_then(|()| encoder.flush()).unwrap();
        flushed.push(std::mem::take(encoder.get_mut()));
    }
    flushed.push(encoder.finish().unwrap());
    flushed
}

fn openai_usage(words: u64) -> Value {
    json!({"prompt_tokens": INPUT_TOKENS, "completion_tokens": words, "total_tokens": INPUT_TOKENS + words})
}

fn openai_completion(words: u64) -> Value {
    let message = json!({"role": "assistant", "content": WORD.repeat(words as usize)});
    json!({
        "id": "chat-1", "object": "chat.completion", "created": 1, "model": "gpt-4o",
        "choices": [{"index": 0, "message": message, "finish_reason": "length"}],
        "usage": openai_usage(words),
    })
}

fn openai_events(words: u64, reports_usage: bool) -> Vec<String> {
    let event = |choices: Value, usage: Value| {
        let mut chunk = json!({
            "id": "chat-1", "object": "chat.completion.chunk", "created": 1, "model": "gpt-4o",
            "choices": choices,
        });
        if reports_usage {
            chunk["usage"] = usage;
        }
        format!("data: {chunk}\n\n")
    };
    let word = json!([{"index": 0, "delta": {"content": WORD}, "finish_reason": null}]);
    let mut events = vec![event(word, Value::Null); words as usize];
    events.push(event(json!([{"index": 0, "delta": {}, "finish_reason": "length"}]), Value::Null));
    if reports_usage {
        events.push(event(json!([]), openai_usage(words)));
    }
    events.push("data: [DONE]\n\n".into());
    events
}

fn anthropic_message(text: &str, words: u64) -> Value {
    let content = if text.is_empty() { json!([]) } else { json!([{"type": "text", "text": text}]) };
    json!({
        "id": "message-1", "type": "message", "role": "assistant", "model": "claude", "content": content,
        "usage": {"input_tokens": INPUT_TOKENS, "output_tokens": words},
    })
}

fn anthropic_events(words: u64) -> Vec<String> {
    let word = json!({"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": WORD}});
    let opening = [
        json!({"type": "message_start", "message": anthropic_message("", 1)}),
        json!({"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}),
    ];
    let closing = [
        json!({"type": "content_block_stop", "index": 0}),
        json!({"type": "message_delta", "delta": {"stop_reason": "max_tokens"}, "usage": {"output_tokens": words}}),
        json!({"type": "message_stop"}),
    ];
    let events = opening.into_iter().chain(vec![word; words as usize]).chain(closing);
    events
        .map(|event| format!("event: {}\ndata: {event}\n\n", event["type"].as_str().unwrap()))
        .collect()
}
