//! Reads the JSON of a response: the usage that it reports, and how much text it shows.
//!
//! A *document* is a whole response, or one event, line or array element of a stream. Counts are read only
//! at the paths where an API puts them, which neither the model nor the client can write to.

use core::mem;
use core::ops::Range;

use super::counts::Counts;
use super::name::Name;
use crate::prelude::*;
use crate::request::body::llm::decimal;
use crate::request::body::llm::json::{Path, Place, Scanner, Token};
use crate::request::body::llm::tokens::TextSize;
use crate::request::body::llm::usage::{ModelName, Usage};

/// A call has one model, and perhaps an advisor and a few fallbacks.
const MAX_TURN_MODELS: usize = 8;
/// Enough to tell `unload` from any longer word.
const MAX_REASON_BYTES: usize = 7;

/// How to make an event look as it would without `include_usage`.
#[derive(Debug, Default)]
pub enum Edit {
    #[default]
    Keep,
    /// The event has usage and an empty list of choices.
    Drop,
    /// These bytes are its `"usage": null`, with one comma.
    Remove(Range<usize>),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Progress {
    /// Nothing is reported, or only the counts with which Anthropic starts a stream.
    #[default]
    Started,
    /// The counts are up to date, and stand if the stream ends.
    Running,
    Final,
}

#[derive(Debug, Default)]
pub struct Report {
    path: Path<Name>,
    /// Whether the documents are the elements of an array, as in Gemini's stream.
    is_in_array: bool,
    document: Document,
    edit: Edit,
    counts: Counts,
    iterations: Counts,
    progress: Progress,
    /// The estimated tokens of all the text so far, and of the text that the counts cover.
    text_tokens: u64,
    counted_text_tokens: u64,
    is_background: bool,
    /// The start of Ollama's `done_reason`.
    done_reason: Vec<u8>,
    model_name: ModelName,
    model: Option<String>,
    turn_models: Vec<String>,
}

/// What the current document has held so far. Its counts are believed only once it has ended.
#[derive(Debug, Default)]
struct Document {
    counts: Option<Box<DocumentCounts>>,
    text: TextSize,
    is_message_start: bool,
    is_finished: bool,
    has_choices_key: bool,
    /// Whether it has a choice or an error, which the client must see.
    has_content: bool,
    /// Where the current top-level member starts, with the comma before it if it has one.
    member_start: usize,
    has_comma: bool,
    null_usage: Option<Range<usize>>,
}

#[derive(Debug, Default)]
struct DocumentCounts {
    usage: Counts,
    iterations: Counts,
}

impl Report {
    /// Reads more JSON. `offset` is where it starts in its event, for the sake of [`Edit::Remove`].
    pub fn scan(&mut self, scanner: &mut Scanner, json: &[u8], offset: usize) {
        scanner.scan(json, |token, place| self.read(token, place, offset));
    }

    pub fn read(&mut self, token: Token, place: Place, offset: usize) {
        if place.depth == 0 && token != Token::Close {
            self.is_in_array = token == Token::OpenArray;
        }
        let Some(depth) = place.depth.checked_sub(self.is_in_array.into()) else { return };
        let end = offset.saturating_add(place.end);
        match token {
            Token::Key { name, .. } => self.path.set(depth, Name::of(name)),
            Token::Text { piece, is_last } => self.read_text(piece, is_last, depth),
            Token::Word(word) => self.read_word(word, depth, end),
            Token::Comma if depth == 1 => self.document.start_member(end),
            Token::OpenObject | Token::OpenArray => {
                self.path.open(depth);
                match self.path.to(depth) {
                    Some([]) => self.start_document(end),
                    Some([Name::Choices]) => self.document.has_choices_key = true,
                    Some([Name::Choices, _] | [Name::Error]) => self.document.has_content = true,
                    _ => {}
                }
            }
            Token::Close if depth == 0 => self.end_document(),
            Token::Close | Token::Comma => {}
        }
    }

    fn read_text(&mut self, piece: &[u8], is_last: bool, depth: usize) {
        match self.path.to(depth).unwrap_or_default() {
            [Name::Model] | [Name::Response | Name::Message, Name::Model]
                if self.model.is_none() =>
            {
                self.model_name.push(piece);
                if is_last {
                    self.model = self.model_name.take();
                }
            }
            [Name::Usage, Name::Iterations, _, Name::Model] => {
                self.model_name.push(piece);
                if is_last {
                    self.note_turn_model();
                }
            }
            [Name::Repetition | Name::Response | Name::Error, _, ..] => {}
            [Name::Response] | [.., Name::Generated] | [_, .., Name::NestedText] => {
                self.document.text.add(piece);
            }
            [Name::DoneReason] => {
                self.done_reason
                    .extend(piece.iter().take(MAX_REASON_BYTES - self.done_reason.len()));
            }
            [Name::FinishReason] | [_, _, Name::FinishReason] => {
                self.document.is_finished |= !piece.is_empty();
            }
            _ => {}
        }
    }

    fn note_turn_model(&mut self) {
        if let Some(name) = self.model_name.take()
            && self.turn_models.len() < MAX_TURN_MODELS
            && !self.turn_models.contains(&name)
        {
            self.turn_models.push(name);
        }
    }

    fn read_word(&mut self, word: &[u8], depth: usize, end: usize) {
        let document = &mut self.document;
        let path = self.path.to(depth).unwrap_or_default();
        match path {
            [Name::Usage] if word == b"null" => {
                document.null_usage = Some(document.member_start..end)
            }
            [Name::Done] => document.is_finished |= word == b"true",
            [Name::Background] | [Name::Response, Name::Background] => {
                self.is_background |= word == b"true"
            }
            [Name::BareCount(_)] => document.read_count(path, word),
            [Name::Usage, inner @ ..] | [Name::Response, Name::Usage, inner @ ..] => {
                document.read_count(inner, word);
            }
            [Name::Message, Name::Usage, inner @ ..] => {
                document.is_message_start = true;
                document.read_count(inner, word);
            }
            _ => {}
        }
    }

    fn start_document(&mut self, first_member: usize) {
        // The text of a document that broke off was generated all the same.
        self.text_tokens += self.document.text.tokens();
        self.document = Document { member_start: first_member, ..Document::default() };
    }

    fn end_document(&mut self) {
        let document = &mut self.document;
        // Rounding each document up counts at least one token for each event that has text.
        let text_tokens = mem::take(&mut document.text).tokens();
        self.text_tokens += text_tokens;
        self.edit = match document.null_usage.take() {
            Some(member) => Edit::Remove(member),
            None if document.counts.is_some()
                && document.has_choices_key
                && !document.has_content =>
            {
                Edit::Drop
            }
            None => Edit::Keep,
        };

        let Some(counts) = document.counts.take().filter(|counts| !counts.usage.is_empty()) else {
            return;
        };
        self.counts.update(&counts.usage);
        self.iterations.update(&counts.iterations);
        if document.is_message_start {
            return;
        }
        self.progress = Progress::Running;
        if counts.usage.has_output() {
            self.counted_text_tokens = self.text_tokens;
            if text_tokens == 0 || document.is_finished {
                self.progress = Progress::Final;
            }
        }
    }

    /// The edit for the document that ended last.
    pub fn take_edit(&mut self) -> Edit {
        mem::take(&mut self.edit)
    }

    /// The body has ended, so the last counts stand.
    pub fn finish(&mut self) {
        if self.progress == Progress::Running {
            self.progress = Progress::Final;
        }
    }

    pub fn has_counts(&self) -> bool {
        !self.counts.is_empty()
    }

    /// Whether Ollama has merely loaded or unloaded a model, as it does for an empty prompt.
    pub fn has_run_no_model(&self) -> bool {
        matches!(self.done_reason.as_slice(), b"load" | b"unload")
    }

    pub fn has_final_output(&self) -> bool {
        self.progress == Progress::Final && self.uncounted_text_tokens() == 0
    }

    /// Whether the text so far is a measure of what the model has done.
    pub fn shows_progress(&self) -> bool {
        self.text_tokens > 0 && !self.is_background
    }

    /// What has been reported so far.
    pub fn usage(&self) -> Usage {
        // Anthropic leaves the turns that compact the context out of its totals, and bills them.
        let (totals, turns) = (self.counts.usage(), self.iterations.usage());
        Usage {
            input: totals.input.max(turns.input),
            cached_input: totals.cached_input.max(turns.cached_input),
            cache_write: totals.cache_write.max(turns.cache_write),
            output: totals.output.max(turns.output),
            model: self.model.clone(),
            turn_models: self.turn_models.clone(),
        }
    }

    pub fn estimated_output(&self) -> u64 {
        let counted = self.counts.usage().output.max(self.counted_text_tokens);
        counted.saturating_add(self.uncounted_text_tokens())
    }

    fn uncounted_text_tokens(&self) -> u64 {
        self.text_tokens + self.document.text.tokens() - self.counted_text_tokens
    }
}

impl Document {
    /// Notes a top-level comma, which ends at `end`.
    fn start_member(&mut self, end: usize) {
        // A first member has no comma before it, so it takes the one after it.
        if let Some(member) = &mut self.null_usage
            && !self.has_comma
        {
            member.end = end;
        }
        self.has_comma = true;
        self.member_start = end - 1;
    }

    /// `path` starts inside the object of counts.
    fn read_count(&mut self, path: &[Name], word: &[u8]) {
        let Some(value) = decimal::count(word) else { return };
        let counts = self.counts.get_or_insert_default();
        match *path {
            [Name::Count(count) | Name::BareCount(count)]
            | [Name::InputDetails, Name::Count(count)] => {
                counts.usage.set(count, value);
            }
            [Name::Iterations, _, Name::Count(count)] => counts.iterations.add(count, value),
            _ => {}
        }
    }
}
