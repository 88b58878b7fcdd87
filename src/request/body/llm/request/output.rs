//! How much output a request asks for. Where an origin could read it in two ways, the costlier counts.

use core::mem;

use super::name::Name;
use crate::prelude::*;
use crate::request::body::llm::json::{MAX_NAME_BYTES, Token};
use crate::request::body::llm::{Api, decimal};

#[derive(Debug, Default)]
pub struct Output {
    largest_maximum: u64,
    /// One bit for each [`Name::Maximum`] that had a number, and for each that had `null`.
    fields_set: u16,
    fields_null: u16,
    /// Whether the origin might find no maximum, although the request has one.
    may_be_unlimited: bool,
    has_settings: bool,
    /// Ollama's own API obeys `options.num_predict`, and ignores every other maximum.
    has_ollama_maximum: bool,
    choices: u64,
    /// OpenAI's Completions takes a list of prompts, and answers each.
    prompts: u64,
    /// A number in quotes, which Gemini and many Python servers accept.
    quoted: Vec<u8>,
}

impl Output {
    pub fn read(&mut self, token: Token, path: &[Name]) {
        match (token, path) {
            (Token::Key { .. }, [Name::Settings | Name::Options]) => {
                // A second object may replace the first, with its maximum.
                self.may_be_unlimited |= mem::replace(&mut self.has_settings, true);
            }
            (Token::OpenArray | Token::Text { is_last: true, .. }, [Name::Prompt, Name::Other]) => {
                self.prompts += 1;
            }
            (
                _,
                [name @ (Name::Maximum(_) | Name::DoubtfulMaximum | Name::Answers)]
                | [
                    Name::Settings | Name::Options,
                    name @ (Name::Maximum(_) | Name::DoubtfulMaximum | Name::Answers),
                ],
            ) => {
                self.has_ollama_maximum |= matches!(token, Token::Word(word) if word != b"null")
                    && path == [Name::Options, Name::of(b"num_predict")];
                self.read_value(token, *name);
            }
            _ => {}
        }
    }

    fn read_value(&mut self, token: Token, name: Name) {
        match token {
            Token::Word(word) => self.read_number(word, name),
            Token::Text { piece, is_last } => {
                self.quoted.extend(piece.iter().take(MAX_NAME_BYTES - self.quoted.len()));
                if is_last {
                    let quoted = mem::take(&mut self.quoted);
                    self.read_number(&quoted, name);
                }
            }
            _ => {}
        }
    }

    fn read_number(&mut self, word: &[u8], name: Name) {
        // Zero and negative numbers mean "no limit" to Ollama and llama.cpp.
        let is_whole = word.len() < MAX_NAME_BYTES;
        let number = decimal::count(word.trim_ascii()).filter(|&number| number > 0 && is_whole);
        match (name, number) {
            (Name::Answers, _) => self.choices = self.choices.max(number.unwrap_or(1)),
            (Name::Maximum(field), None) if word == b"null" => self.fields_null |= 1 << field,
            (Name::Maximum(field), Some(number)) => {
                self.fields_set |= 1 << field;
                self.largest_maximum = self.largest_maximum.max(number);
            }
            _ => {
                self.may_be_unlimited = true;
                self.largest_maximum = self.largest_maximum.max(number.unwrap_or(0));
            }
        }
    }

    /// The most tokens in one answer, or `None` if `default` is to be reserved.
    pub fn maximum(&self, api: Api, default: u64, has_read_all: bool) -> Option<u64> {
        let is_certain = has_read_all
            && (api != Api::Ollama || self.has_ollama_maximum)
            && !self.may_be_unlimited
            && self.fields_set != 0
            && self.fields_set & self.fields_null == 0;
        (is_certain || self.largest_maximum > default).then_some(self.largest_maximum)
    }

    pub fn answers(&self) -> u64 {
        self.choices.max(1).saturating_mul(self.prompts.max(1))
    }
}
