//! Reads typed values from JSON, and records an error with its position for each value that is wrong.
//!
//! A method that returns `None` has already recorded why. Callers carry on, so that one run finds every
//! error.

use alloc::borrow::Cow;
use core::cell::RefCell;
use core::ops::RangeInclusive;

use jsonc_parser::ast::{ObjectProp, Value};
use jsonc_parser::common::Ranged;
use jsonc_parser::tokens::Token;
use jsonc_parser::{CollectOptions, ParseOptions, Scanner, ScannerOptions, parse_to_ast};

use super::fault::{Faults, quoted, suggestion};
use crate::hash::stable_hash;
use crate::prelude::*;

/// JSON, with comments and trailing commas.
const SYNTAX: ParseOptions = ParseOptions {
    allow_comments: true,
    allow_loose_object_property_names: false,
    allow_trailing_commas: true,
    allow_missing_commas: false,
    allow_single_quoted_strings: false,
    allow_hexadecimal_numbers: false,
    allow_unary_plus_numbers: false,
    allow_bare_decimal_point_numbers: false,
    allow_non_finite_numbers: false,
    allow_extended_string_escapes: false,
};

#[derive(Default)]
struct Findings {
    faults: RefCell<Faults>,
    notes: RefCell<Faults>,
}

/// Parses `file`, and passes its top-level value to `interpret`. On success it also returns the notes
/// that were recorded.
pub fn read<T>(
    file: &[u8],
    max_bytes: usize,
    interpret: impl FnOnce(Node) -> Option<T>,
) -> Result<(T, Faults), Faults> {
    let file = file.strip_prefix("\u{feff}".as_bytes()).unwrap_or(file);
    let findings = Findings::default();
    let result = match parse(file, max_bytes) {
        Ok(value) => interpret(Node { value: &value, name: "the file", findings: &findings }),
        Err((at, message)) => {
            findings.faults.borrow_mut().add(at, || message);
            None
        }
    };
    match (result, findings.faults.into_inner()) {
        (Some(value), faults) if faults.count() == 0 => {
            Ok((value, findings.notes.into_inner().with_lines(file)))
        }
        (_, faults) => Err(faults.with_lines(file)),
    }
}

fn parse(body: &[u8], max_bytes: usize) -> Result<Value<'_>, (usize, String)> {
    if body.len() > max_bytes {
        return Err((0, format!("the file is larger than the limit of {} MiB", max_bytes >> 20)));
    }
    let text = str::from_utf8(body).map_err(|error| {
        (error.valid_up_to(), "this is not UTF-8; save the file as UTF-8".into())
    })?;
    parse_to_ast(text, &CollectOptions::default(), &SYNTAX)
        .map_err(|error| (error.range().start, format!("not valid JSON: {}", error.kind())))?
        .value
        .ok_or((0, "the file is empty; expected a JSON object".into()))
}

/// Turns comments and trailing commas into spaces, for readers of plain JSON. Everything else keeps its
/// line and its offset. The text after an error of syntax stays as it is, for that reader to report.
pub fn to_plain(text: &str) -> Cow<'_, [u8]> {
    let mut plain = Cow::from(text.as_bytes());
    let mut blank = |start: usize, end: usize| {
        let bytes = plain.to_mut().get_mut(start..end).unwrap_or_default();
        bytes.iter_mut().filter(|byte| **byte != b'\n').for_each(|byte| *byte = b' ');
    };
    let mut scanner = Scanner::new(text, &ScannerOptions::default());
    let (mut last_comma, mut follows_value) = (None, false);
    while let Ok(Some(token)) = scanner.scan() {
        if matches!(token, Token::CommentLine(_) | Token::CommentBlock(_)) {
            blank(scanner.token_start(), scanner.token_end());
            continue;
        }
        if let (Token::CloseBrace | Token::CloseBracket, Some(comma)) = (&token, last_comma) {
            blank(comma, comma + 1);
        }
        last_comma = (token == Token::Comma && follows_value).then(|| scanner.token_start());
        follows_value =
            !matches!(token, Token::OpenBrace | Token::OpenBracket | Token::Comma | Token::Colon);
    }
    plain
}

#[derive(Clone, Copy)]
pub struct Node<'a> {
    value: &'a Value<'a>,
    /// The name by which error messages refer to this value.
    name: &'a str,
    findings: &'a Findings,
}

impl<'a> Node<'a> {
    /// Records an error that consists of this value's name followed by `problem`, and returns `None`.
    pub fn fault<T>(self, problem: impl core::fmt::Display) -> Option<T> {
        self.fault_at(self.value.start(), || format!("{} {problem}", self.name));
        None
    }

    /// Records an error like [`Node::fault`], for callers that have no value to return.
    pub fn reject(self, problem: impl core::fmt::Display) {
        self.fault::<()>(problem);
    }

    /// Records a note about something that is valid, but may not be what the user meant.
    pub fn note(self, remark: &str) {
        self.findings
            .notes
            .borrow_mut()
            .add(self.value.start(), || format!("{} {remark}", self.name));
    }

    pub fn called(self, name: &'a str) -> Node<'a> {
        Node { name, ..self }
    }

    /// Whether the list of errors is full, so that callers can skip the work of building further
    /// messages.
    pub fn has_too_many_faults(self) -> bool {
        self.findings.faults.borrow().unlisted > 0
    }

    /// Hashes the value, ignoring spacing, the order of fields and the spelling of numbers, because
    /// control planes change those.
    pub fn digest(self) -> u64 {
        let inner = |value| Node { value, ..self }.digest().to_le_bytes();
        match self.value {
            Value::Object(object) => object.properties.iter().fold(0, |sum, property| {
                sum.wrapping_add(stable_hash(&[
                    property.name.as_str().as_bytes(),
                    &inner(&property.value),
                ]))
            }),
            Value::Array(array) => array
                .elements
                .iter()
                .fold(1, |hash, item| stable_hash(&[&hash.to_le_bytes(), &inner(item)])),
            Value::StringLit(text) => stable_hash(&[text.value.as_bytes()]),
            Value::NumberLit(number) => number.value.parse().map_or(2, f64::to_bits),
            Value::BooleanLit(flag) => 3 + u64::from(flag.value),
            Value::NullKeyword(_) => 5,
        }
    }

    pub fn is_object(self) -> bool {
        self.value.as_object().is_some()
    }

    pub fn is_null(self) -> bool {
        self.value.as_null_keyword().is_some()
    }

    pub fn is_number(self) -> bool {
        self.value.as_number_lit().is_some()
    }

    /// Returns the value if it is a string. It records no error if it is not.
    pub fn as_text(self) -> Option<&'a str> {
        self.value.as_string_lit().map(|text| &*text.value)
    }

    pub fn text(self) -> Option<&'a str> {
        self.as_text().or_else(|| self.fault("must be a string"))
    }

    /// Reads a string, and converts it with `parse`. An error message quotes the string, and then gives
    /// `parse`'s error.
    pub fn parsed<T, E: core::fmt::Display>(
        self,
        parse: impl FnOnce(&'a str) -> Result<T, E>,
    ) -> Option<T> {
        let text = self.text()?;
        parse(text).map_or_else(|why| self.fault(format_args!("{} {why}", quoted(text))), Some)
    }

    /// Returns the value if it is `true` or `false`. It records no error if it is not.
    pub fn as_boolean(self) -> Option<bool> {
        self.value.as_boolean_lit().map(|literal| literal.value)
    }

    pub fn boolean(self) -> Option<bool> {
        self.as_boolean().or_else(|| self.fault("must be true or false, without quotes"))
    }

    /// A number's text, for reading it with no rounding.
    pub fn number_as_written(self) -> Option<&'a str> {
        let text = self.value.as_number_lit().map(|number| number.value);
        text.or_else(|| self.fault("must be a number, without quotes"))
    }

    pub fn number(self) -> Option<f64> {
        let number = self.value.as_number_lit().and_then(|number| number.value.parse().ok());
        number.or_else(|| self.fault("must be a number, without quotes"))
    }

    /// Reads a whole number. It also accepts `20.0` and `4e9`, because control planes rewrite whole
    /// numbers that way.
    pub fn integer(self, range: RangeInclusive<u32>) -> Option<u32> {
        let (start, end) = range.into_inner();
        self.wide_integer(start.into()..=end.into()).map(|whole| whole as u32)
    }

    /// As [`integer`](Node::integer), for a range that ends below 2^53.
    pub fn wide_integer(self, range: RangeInclusive<u64>) -> Option<u64> {
        let number = self.number()?;
        let whole = Some(number as u64).filter(|whole| *whole as f64 == number);
        whole.filter(|whole| range.contains(whole)).or_else(|| {
            self.fault(format_args!(
                "must be a whole number from {} to {}",
                range.start(),
                range.end()
            ))
        })
    }

    /// Reads one of `options` by name. Letter case is ignored, and `-` is the same as `_`.
    pub fn choice<T: Copy>(self, options: &[(&str, T)]) -> Option<T> {
        let spelling = |name: &str| name.trim().to_ascii_lowercase().replace(['-', ' '], "_");
        self.parsed(|given| {
            match options.iter().find(|(name, _)| spelling(name) == spelling(given)) {
                Some((_, value)) => Ok(*value),
                None => {
                    let names: Vec<&str> = options.iter().map(|(name, _)| *name).collect();
                    Err(format!("is unknown; {}", suggestion(given, &names)))
                }
            }
        })
    }

    /// Returns the elements of a list. A single value counts as a list of one.
    pub fn items(self) -> impl ExactSizeIterator<Item = Node<'a>> {
        let values = match self.value.as_array() {
            Some(array) => array.elements.as_slice(),
            None => core::slice::from_ref(self.value),
        };
        values.iter().map(move |value| Node { value, ..self })
    }

    /// Reads a list of at most `max` items. It carries on after a bad item, so that every error is
    /// reported.
    pub fn list<T>(self, max: usize, read: impl FnMut(Node<'a>) -> Option<T>) -> Option<Vec<T>> {
        if self.items().len() > max {
            return self.fault(format_args!("has more than the limit of {max} entries"));
        }
        let items: Vec<T> = self.items().filter_map(read).collect();
        (items.len() == self.items().len()).then_some(items)
    }

    pub fn nonempty_list<T>(
        self,
        max: usize,
        read: impl FnMut(Node<'a>) -> Option<T>,
    ) -> Option<Vec<T>> {
        if self.items().len() == 0 {
            return self.fault("is an empty list; add an entry or remove the field");
        }
        self.list(max, read)
    }

    /// Reads an object whose field names the user chooses, such as account names.
    pub fn entries(self) -> Option<Vec<(&'a str, Node<'a>)>> {
        let mut names = hashbrown::HashSet::new();
        let entries = self.properties()?.iter().map(|property| {
            let name = property.name.as_str();
            if !names.insert(name) {
                self.fault_at(property.name.start(), || {
                    format!("{} is written twice", quoted(name))
                });
            }
            (name, Node { value: &property.value, ..self })
        });
        Some(entries.collect())
    }

    /// Returns a field's value, if this is an object that has it. It records no error.
    pub fn peek(self, name: &str) -> Option<Node<'a>> {
        let properties = &self.value.as_object()?.properties;
        let property = properties.iter().find(|property| property.name.as_str() == name)?;
        Some(Node { value: &property.value, ..self })
    }

    /// Reads an object, and records an error for each field that is not in `known`.
    pub fn object(self, known: &'static [&'static str]) -> Option<Object<'a>> {
        for property in self.properties()? {
            let name = property.name.as_str();
            if !known.contains(&name) {
                self.fault_at(property.name.start(), || {
                    format!(
                        "unknown field {} in {}; {}",
                        quoted(name),
                        self.name,
                        suggestion(name, known)
                    )
                });
            }
        }
        Some(Object { node: self, fields: self.entries()?, known })
    }

    fn properties(self) -> Option<&'a [ObjectProp<'a>]> {
        let properties = self.value.as_object().map(|object| object.properties.as_slice());
        properties.or_else(|| self.fault("must be a JSON object, {...}"))
    }

    fn fault_at(self, offset: usize, message: impl FnOnce() -> String) {
        self.findings.faults.borrow_mut().add(offset, message);
    }
}

pub struct Object<'a> {
    pub node: Node<'a>,
    fields: Vec<(&'a str, Node<'a>)>,
    known: &'static [&'static str],
}

impl<'a> Object<'a> {
    pub fn get(&self, name: &str) -> Option<Node<'a>> {
        self.fields.iter().find(|(field, _)| *field == name).map(|(name, node)| node.called(name))
    }

    pub fn require(&self, name: &str) -> Option<Node<'a>> {
        // A misspelling of this field has already been reported, and a second error would only distract.
        let is_misspelt = |(field, _): &(&str, Node)| {
            !self.known.contains(field) && suggestion(field, self.known).contains(&quoted(name))
        };
        self.get(name).or_else(|| match self.fields.iter().take(64).any(is_misspelt) {
            true => None,
            false => self.node.fault(format_args!("needs the field \"{name}\"")),
        })
    }

    /// Reads a field with `read`, or returns `default` if the field is absent.
    pub fn optional<T>(
        &self,
        name: &str,
        default: T,
        read: impl FnOnce(Node<'a>) -> Option<T>,
    ) -> Option<T> {
        self.get(name).map_or(Some(default), read)
    }

    /// Drops each known field that is not in `kept`, with an error that says why it can never take effect.
    pub fn keep_only(&mut self, kept: &[&str], because: &str) {
        for name in self.known.iter().filter(|name| !kept.contains(name)) {
            self.useless(name, because);
            self.fields.retain(|(field, _)| field != name);
        }
    }

    /// Records an error if the field is present, saying why it can never take effect.
    pub fn useless(&self, name: &str, because: &str) {
        if let Some(field) = self.get(name) {
            field.reject(format_args!("can never take effect, because {because}"));
        }
    }
}
