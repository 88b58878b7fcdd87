//! One route, as a policy file writes it.

use percent_encoding::{AsciiSet, CONTROLS, percent_encode};

use super::path;
use super::script::Call;
use crate::prelude::*;

const MAX_SEGMENTS: usize = 64;
/// Besides all that is not ASCII.
const ESCAPED_BY_CLIENTS: &AsciiSet = &CONTROLS.add(b' ');

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Segment {
    /// `{id}`
    Any,
    Literal(Vec<u8>),
    /// `login.*`: this name, alone or before a dot. Only a pattern's last segment can be one.
    Stem(Vec<u8>),
}

impl Segment {
    /// Whether this matches all that `inner` does. Two segments that share any name are always
    /// nested, so they overlap exactly when one covers the other.
    fn covers(&self, inner: &Segment) -> bool {
        match (self, inner) {
            (Segment::Any, _) => true,
            (Segment::Stem(stem), Segment::Literal(name) | Segment::Stem(name)) => {
                has_stem(name, stem)
            }
            _ => self == inner,
        }
    }
}

pub fn has_stem(name: &[u8], stem: &[u8]) -> bool {
    matches!(name.strip_prefix(stem), Some([] | [b'.', ..]))
}

/// What may follow a pattern's segments.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Tail {
    Nothing,
    /// A final `/*`.
    Anything,
    /// `*.css`: one or more segments, of which the last ends so.
    Ending(Vec<u8>),
}

/// A pattern in the form that one spelling of a path is compared with.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shape {
    pub segments: Vec<Segment>,
    pub tail: Tail,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pattern {
    pub text: String,
    /// For the path as it was sent.
    pub(crate) raw: Shape,
    pub(crate) clean: Shape,
    /// Whether it goes on after a script, as `/index.php/health` does.
    pub(crate) names_path_info: bool,
    /// The name in each `{name}`, in lower case, with the position of its segment.
    placeholders: Vec<(Vec<u8>, usize)>,
}

impl Pattern {
    /// The error says what is wrong with the route.
    pub fn parse(text: &str) -> Result<Pattern, &'static str> {
        Pattern::check_start_and_query(text)?;
        if text.trim() != text || text.contains(char::is_control) {
            return Err("has a control character, or a space at its end");
        }
        let mut cleaned = Vec::new();
        path::clean(text.as_bytes(), &mut cleaned);
        let sent = percent_encode(text.as_bytes(), ESCAPED_BY_CLIENTS).flat_map(str::bytes);
        let sent: Vec<u8> = sent.map(|byte| byte.to_ascii_lowercase()).collect();
        let placeholders =
            path::segments(&cleaned).enumerate().filter_map(|(position, segment)| {
                Some((segment.strip_prefix(b"{")?.strip_suffix(b"}")?.into(), position))
            });
        Ok(Pattern {
            placeholders: placeholders.collect(),
            text: text.into(),
            raw: Shape::parse(&sent)?,
            clean: Shape::parse(&cleaned)?,
            names_path_info: Call::of(&cleaned).is_some(),
        })
    }

    pub(super) fn check_start_and_query(text: &str) -> Result<(), &'static str> {
        if !text.starts_with(['/', '*']) {
            return Err("must start with \"/\", or with \"*\" for an ending such as \"*.css\"");
        }
        if text.contains(['?', '#']) {
            return Err("cannot hold a query or fragment, as paths are compared without them");
        }
        Ok(())
    }

    /// The positions of the segments that are written `{name}`, in any letter case.
    pub fn positions_of(&self, name: &str) -> impl Iterator<Item = usize> {
        let named =
            self.placeholders.iter().filter(|(own, _)| own.eq_ignore_ascii_case(name.as_bytes()));
        named.map(|(_, position)| *position)
    }

    /// Orders patterns that match the same path; the greatest describes it most closely.
    pub fn specificity(&self) -> impl Ord + use<> {
        let is_literal = |segment: &Segment| *segment != Segment::Any;
        let literals: Vec<bool> = self.clean.segments.iter().map(is_literal).collect();
        let tail = match &self.clean.tail {
            Tail::Anything => 0,
            Tail::Ending(ending) => ending.len(),
            Tail::Nothing => usize::MAX,
        };
        let last_name = match self.clean.segments.last() {
            Some(Segment::Stem(stem)) => stem.len(),
            _ => usize::MAX,
        };
        (literals, tail, last_name)
    }

    /// Whether some path matches both patterns.
    pub fn overlaps(&self, other: &Pattern) -> bool {
        let (mut short, mut long) = (&self.clean, &other.clean);
        if short.segments.len() > long.segments.len() {
            (short, long) = (long, short);
        }
        let agree = |(a, b): (&Segment, &Segment)| a.covers(b) || b.covers(a);
        let same_depth = short.segments.len() == long.segments.len();
        short.segments.iter().zip(&long.segments).all(agree)
            && match (&short.tail, &long.tail) {
                (Tail::Anything, _) => true,
                (Tail::Nothing, Tail::Ending(_)) => false,
                (Tail::Nothing, _) => same_depth,
                (Tail::Ending(_), Tail::Anything) => true,
                (Tail::Ending(a), Tail::Ending(b)) => a.ends_with(b) || b.ends_with(a),
                (Tail::Ending(ending), Tail::Nothing) => {
                    !same_depth && (long.has_open_ending() || long.ends_with(ending))
                }
            }
    }

    /// Whether every path that matches `inner` matches this pattern too.
    pub fn covers(&self, inner: &Pattern) -> bool {
        let (outer, inner) = (&self.clean, &inner.clean);
        let Some(extra) = inner.segments.len().checked_sub(outer.segments.len()) else {
            return false;
        };
        outer.segments.iter().zip(&inner.segments).all(|(a, b)| a.covers(b))
            && match (&outer.tail, &inner.tail) {
                (Tail::Anything, _) => true,
                (Tail::Nothing, Tail::Nothing) => extra == 0,
                (Tail::Ending(a), Tail::Ending(b)) => b.ends_with(a),
                (Tail::Ending(ending), Tail::Nothing) => extra > 0 && inner.ends_with(ending),
                _ => false,
            }
    }

    pub fn matches_everything(&self) -> bool {
        self.clean.segments.is_empty() && self.clean.tail == Tail::Anything
    }
}

impl Shape {
    fn parse(text: &[u8]) -> Result<Shape, &'static str> {
        let mut shape = Shape { segments: Vec::new(), tail: Tail::Nothing };
        let is_plain = |text: &[u8]| !text.iter().any(|byte| b"*{}".contains(byte));
        for segment in path::segments(text) {
            let follows_stem = matches!(shape.segments.last(), Some(Segment::Stem(_)));
            match segment {
                _ if shape.tail != Tail::Nothing || follows_stem => {
                    return Err("has \"*\" before its end; write \"{id}\" for one segment");
                }
                b"*" => shape.tail = Tail::Anything,
                [b'*', ending @ ..] if is_plain(ending) => shape.tail = Tail::Ending(ending.into()),
                [b'{', name @ .., b'}'] if is_plain(name) => shape.segments.push(Segment::Any),
                [b':', first, ..] if first.is_ascii_alphabetic() => {
                    return Err("has a segment like \":id\"; write \"{id}\" for one segment");
                }
                [stem @ .., b'.', b'*'] if !stem.is_empty() && is_plain(stem) => {
                    shape.segments.push(Segment::Stem(stem.into()));
                }
                _ if is_plain(segment) => shape.segments.push(Segment::Literal(segment.into())),
                _ => {
                    return Err(
                        "can use \"*\" only as a final \"/*\" or \".*\" or an ending such as \
                                \"*.css\", and \"{id}\" only as a whole segment",
                    );
                }
            }
        }
        if shape.segments.len() > MAX_SEGMENTS {
            return Err("has more than 64 segments");
        }
        Ok(shape)
    }

    fn ends_with(&self, ending: &[u8]) -> bool {
        matches!(self.segments.last(), Some(Segment::Literal(last)) if last.ends_with(ending))
    }

    fn has_open_ending(&self) -> bool {
        matches!(self.segments.last(), Some(Segment::Any | Segment::Stem(_)))
    }
}
