//! What a request's headers say about the call, before any of its body has come.

use alloc::borrow::Cow;

use memchr::memmem;
use percent_encoding::percent_decode;

use super::usage::ModelName;
use crate::prelude::*;
use crate::request::{Request, path, split_at_byte};

/// Whose SDK the caller uses, which decides the form of an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    /// Also any caller that is not recognised, since most other servers follow OpenAI.
    OpenAi,
    Anthropic,
    Gemini,
    Bedrock,
    Ollama,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Operation {
    Generate,
    Embed,
    /// Uses no tokens, as when it counts a prompt's tokens, uploads a file or cancels a job.
    Free,
    /// Fetches or deletes something, such as a stored response.
    Retrieve,
}

#[derive(Clone, Debug)]
pub struct Endpoint {
    api: Api,
    operation: Operation,
    model: Option<String>,
    takes_stream_options: bool,
}

impl Endpoint {
    pub fn of(request: &impl Request) -> Endpoint {
        let model = model_in_path(path(request));
        let path = Cow::from(percent_decode(path(request)));
        let path = path.strip_suffix(b"/").unwrap_or(&path);
        let operation = operation(request.header(":method"), path, model.as_deref());
        let takes_stream_options = path.ends_with(b"/completions");
        let has = |name| !request.header(name).is_empty();

        // Every provider also has an OpenAI endpoint, and Anthropic's SDK also calls Bedrock and Vertex AI.
        let api = if takes_stream_options {
            Api::OpenAi
        } else if has("anthropic-version")
            || ends_with_any(path, &["/v1/messages", "/count_tokens", "awPredict"])
        {
            Api::Anthropic
        } else if bedrock_model(path).is_some() {
            Api::Bedrock
        } else if gemini_model(path).is_some() || has("x-goog-api-key") {
            Api::Gemini
        } else if ends_with_any(
            path,
            &["/api/chat", "/api/generate", "/api/embed", "/api/embeddings"],
        ) {
            Api::Ollama
        } else {
            Api::OpenAi
        };
        Endpoint { api, operation, model, takes_stream_options }
    }

    pub fn api(&self) -> Api {
        self.api
    }

    /// Whether the path ends in `/completions`. Other APIs report usage unasked, and refuse the option.
    pub fn takes_stream_options(&self) -> bool {
        self.takes_stream_options
    }

    pub(super) fn operation(&self) -> Operation {
        self.operation
    }

    pub(super) fn model(&self) -> Option<&str> {
        self.model.as_deref()
    }
}

fn operation(method: &[u8], path: &[u8], model: Option<&str>) -> Operation {
    const FREE: [&str; 9] = [
        "/count_tokens",
        "/input_tokens",
        ":countTokens",
        ":computeTokens",
        "/count-tokens",
        "/count-tokens:rawPredict",
        "/moderations",
        "/files",
        "/cancel",
    ];
    const EMBEDDING: [&str; 4] = ["/embeddings", "/embed", ":embedContent", ":batchEmbedContents"];

    if matches!(method, b"GET" | b"HEAD" | b"OPTIONS" | b"DELETE") {
        Operation::Retrieve
    } else if ends_with_any(path, &FREE) {
        Operation::Free
    } else if ends_with_any(path, &EMBEDDING) || model.is_some_and(|name| name.contains("embed")) {
        Operation::Embed
    } else {
        Operation::Generate
    }
}

fn ends_with_any(path: &[u8], endings: &[&str]) -> bool {
    endings.iter().any(|ending| path.ends_with(ending.as_bytes()))
}

/// The model in Gemini's `…/models/MODEL:METHOD` or Bedrock's `…/model/MODEL/OPERATION`.
pub fn model_in_path(path: &[u8]) -> Option<String> {
    let path = Cow::from(percent_decode(split_at_byte(path, b'?').0));
    let mut name = ModelName::default();
    name.push(bedrock_model(&path).or_else(|| gemini_model(&path))?);
    name.take()
}

fn gemini_model(path: &[u8]) -> Option<&[u8]> {
    let mut segments = path.rsplit(|&byte| byte == b'/');
    let (model, method) = split_at_byte(segments.next()?, b':');
    (segments.next()? == b"models" && !method.is_empty()).then_some(model)
}

/// The model may be an ARN, which has slashes of its own.
fn bedrock_model(path: &[u8]) -> Option<&[u8]> {
    const START: &[u8] = b"/model/";
    const OPERATIONS: [&str; 5] = [
        "/converse",
        "/converse-stream",
        "/invoke",
        "/invoke-with-response-stream",
        "/count-tokens",
    ];

    let path = OPERATIONS.iter().find_map(|operation| path.strip_suffix(operation.as_bytes()))?;
    path.get(memmem::find(path, START)? + START.len()..)
}
