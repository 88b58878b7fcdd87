//! The errors found in an input file, each with its line and column, and helpers for their messages.

use core::fmt;

use crate::prelude::*;

/// Errors past this number are counted but not listed, so that a bad file cannot flood a log.
pub const MAX_FAULTS: usize = 200;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    /// The error's position, in bytes from the start of the file.
    offset: usize,
    /// Lines and columns are both counted from 1.
    pub line: usize,
    pub column: usize,
    pub message: String,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "line {}: {}", self.line, self.message)
    }
}

/// A file's errors, in the order in which they appear in it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Faults {
    pub listed: Vec<Fault>,
    pub unlisted: usize,
}

impl Faults {
    /// Records an error. `message` is called only if the list still has room.
    pub fn add(&mut self, offset: usize, message: impl FnOnce() -> String) {
        if self.listed.len() == MAX_FAULTS {
            self.unlisted += 1;
        } else {
            let place = self.listed.partition_point(|fault| fault.offset <= offset);
            self.listed.insert(place, Fault { offset, line: 0, column: 0, message: message() });
        }
    }

    /// Works out each error's line and column from its offset.
    pub fn with_lines(mut self, file: &[u8]) -> Faults {
        let (mut line, mut column, mut counted) = (1, 1, 0);
        for fault in &mut self.listed {
            for &byte in file.get(counted..fault.offset).unwrap_or_default() {
                let starts_character = byte.cast_signed() >= -0x40;
                (line, column) = if byte == b'\n' {
                    (line + 1, 1)
                } else {
                    (line, column + usize::from(starts_character))
                };
            }
            (fault.line, fault.column, counted) = (line, column, fault.offset);
        }
        self
    }

    pub fn count(&self) -> usize {
        self.listed.len() + self.unlisted
    }
}

impl fmt::Display for Faults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines = self.listed.iter().map(Fault::to_string);
        let rest = (self.unlisted > 0).then(|| format!("and {} more", self.unlisted));
        f.write_str(&lines.chain(rest).collect::<Vec<_>>().join("\n"))
    }
}

impl core::error::Error for Faults {}

/// Quotes the user's text for a message. It is cut to 80 characters, and escaped so that it cannot break
/// a log line.
pub fn quoted(text: &str) -> String {
    let mut characters = text.chars();
    let mut shown = String::from('"');
    for character in characters.by_ref().take(80) {
        match character {
            ' '..='~' if character != '"' => shown.push(character),
            _ => shown.extend(character.escape_default()),
        }
    }
    shown + if characters.next().is_some() { "...\"" } else { "\"" }
}

/// Returns a hint for an unknown name. It suggests the closest of `valid`, or lists them if none is
/// close.
pub fn suggestion(given: &str, valid: &[&str]) -> String {
    let given: String = given.chars().take(64).map(|c| c.to_ascii_lowercase()).collect();
    let distance = |name: &str| {
        // The "NAME" in "header:NAME" is a placeholder, so it must not count towards a likeness.
        let name = name.trim_end_matches(":NAME").to_ascii_lowercase();
        let is_part = is_part_of(&given, &name) || is_part_of(&name, &given);
        let edits = strsim::osa_distance(&given, &name);
        let is_like_a_word =
            name.split('_').any(|word| word.len() > 4 && strsim::osa_distance(&given, word) == 1);
        let is_slip = edits <= (name.len() + 1) / 3 && edits < given.len();
        (is_part || is_like_a_word || is_slip).then_some((!is_part, edits))
    };
    match valid.iter().filter_map(|name| Some((distance(name)?, name))).min() {
        Some((_, name)) => format!("did you mean \"{name}\"?"),
        None if valid.len() > 32 => "none is like it".into(),
        None => {
            let mut names = Vec::new();
            for name in valid {
                if !names.contains(name) {
                    names.push(*name);
                }
            }
            format!("expected one of: {}", names.join(", "))
        }
    }
}

/// Whether `part` is a word of `whole`, or enough of its start or end that the match is no accident.
fn is_part_of(part: &str, whole: &str) -> bool {
    let is_word = whole.split(['_', '-', ':', ' ']).any(|word| word == part);
    (part.len() >= 2 && is_word)
        || (part.len() >= 3 && whole.starts_with(part))
        || (part.len() >= 4 && whole.ends_with(part))
}
