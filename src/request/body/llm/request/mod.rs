//! Estimates a call's tokens from the start of its request.

mod input;
mod name;
mod output;

use input::Input;
use name::Name;
use output::Output;

use super::endpoint::{Endpoint, Operation};
use super::json::{Path, Scanner, Token};
use super::usage::{Estimate, ModelName};
use crate::prelude::*;
use crate::request::Request;

/// Reads a request of any of the APIs, whatever its content type says. No body is an error.
///
/// The estimate is only a reservation. It cannot know what the request merely refers to, such as an
/// earlier response or the length of a stored file, and the usage in the response corrects it.
#[derive(Debug)]
pub struct RequestReader {
    endpoint: Endpoint,
    is_upload: bool,
    bytes_read: u64,
    scanner: Scanner,
    body: Body,
}

#[derive(Debug, Default)]
struct Body {
    format: Format,
    path: Path<Name>,
    input: Input,
    output: Output,
    model_name: ModelName,
    model: Model,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Format {
    #[default]
    Unknown,
    Json {
        is_complete: bool,
    },
    Compressed,
    Other,
}

#[derive(Debug, Default)]
enum Model {
    #[default]
    Unnamed,
    Named(String),
    /// The origin might run either of two models, so the request is priced like one with no price.
    Ambiguous,
}

impl RequestReader {
    pub fn new(request: &impl Request) -> RequestReader {
        let is_compressed = request
            .headers("content-encoding")
            .any(|coding| !coding.is_empty() && !coding.eq_ignore_ascii_case(b"identity"));
        let format = if is_compressed { Format::Compressed } else { Format::Unknown };
        let content_type = request.header("content-type").to_ascii_lowercase();
        let uploads = ["multipart/", "audio/", "image/", "video/", "application/octet-stream"];
        RequestReader {
            endpoint: Endpoint::of(request),
            is_upload: uploads.iter().any(|kind| content_type.starts_with(kind.as_bytes())),
            bytes_read: 0,
            scanner: Scanner::default(),
            body: Body { format, ..Body::default() },
        }
    }

    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    pub fn push(&mut self, chunk: &[u8]) {
        self.bytes_read += chunk.len() as u64;
        if matches!(self.body.format, Format::Unknown | Format::Json { .. }) {
            self.scanner.scan(chunk, |token, place| self.body.read(token, place.depth));
        }
    }

    /// The estimate from what has been pushed so far. `content_length` is that of the whole body. If it
    /// is not known, JSON that breaks off is taken to go on for as long again.
    ///
    /// `default_output` stands for a maximum that the request does not name, or may name in its unread part.
    pub fn estimate(&self, content_length: Option<u64>, default_output: u64) -> Estimate {
        let model = match (self.endpoint.model(), &self.body.model) {
            (Some(name), _) => Some(name.to_owned()),
            (None, Model::Named(name)) => Some(name.clone()),
            (None, Model::Unnamed | Model::Ambiguous) => None,
        };
        let length = content_length.unwrap_or(0).max(self.bytes_read);
        let operation = self.endpoint.operation();
        // An origin may ignore the method, so a GET with a body is charged like a POST.
        let is_free = operation == Operation::Retrieve && length == 0;
        if is_free || operation == Operation::Free {
            return Estimate { model, is_free, ..Estimate::default() };
        }

        let input = match self.body.format {
            Format::Json { is_complete: true } => self.body.input.tokens(),
            Format::Json { is_complete: false } => {
                let unread = content_length.map_or(self.bytes_read, |_| length - self.bytes_read);
                self.body.input.tokens_with_unread(self.bytes_read, unread)
            }
            _ if self.is_upload => input::in_upload(length),
            Format::Compressed => input::in_compressed_text(length),
            Format::Unknown | Format::Other => input::in_text(length),
        };
        if operation == Operation::Embed {
            return Estimate { input, model, ..Estimate::default() };
        }
        let is_complete = self.body.format == Format::Json { is_complete: true };
        let maximum = self.body.output.maximum(self.endpoint.api(), default_output, is_complete);
        let output = maximum.unwrap_or(default_output).saturating_mul(self.body.output.answers());
        Estimate { input, output, model, output_is_default: maximum.is_none(), is_free }
    }
}

impl Body {
    fn read(&mut self, token: Token, depth: usize) {
        self.format = match (self.format, token) {
            (Format::Unknown, Token::Word(b"\xef\xbb\xbf")) => return,
            (Format::Unknown, Token::OpenObject) => Format::Json { is_complete: false },
            (Format::Unknown, _) => Format::Other,
            (Format::Json { .. }, Token::Close) if depth == 0 => Format::Json { is_complete: true },
            (format, _) => format,
        };
        if self.format != (Format::Json { is_complete: false }) {
            return;
        }

        match token {
            Token::Key { name, .. } => self.path.set(depth, Name::of(name)),
            Token::OpenObject | Token::OpenArray => self.path.open(depth),
            _ => {}
        }
        let path = self.path.to(depth).unwrap_or_default();
        self.output.read(token, path);
        if let (Token::Text { piece, is_last }, [Name::Model]) = (token, path) {
            self.model_name.push(piece);
            if is_last {
                self.model = match (&self.model, self.model_name.take()) {
                    (Model::Unnamed, Some(name)) => Model::Named(name),
                    (Model::Named(first), Some(name)) if *first == name => Model::Named(name),
                    _ => Model::Ambiguous,
                };
            }
        } else {
            self.input.read(token, path);
        }
    }
}
