//! The name of a field, and the spellings that origins take for it.

use alloc::borrow::Cow;
use core::fmt;

use super::text::decoded;
use crate::request::parameters::name_in_php;

/// A JSON body is scanned once more for each level that it has of a name.
const MAX_LEVELS: usize = 8;

/// The NAME of `body:NAME`. Dots separate the levels of nested objects. A level is never an index
/// into a JSON array.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FieldName(Cow<'static, str>);

/// A key of a form, a query or a multipart body, respelled once for all the wanted names.
pub(super) struct FormKey<'k> {
    trimmed: &'k str,
    /// There is none if the key has nothing that PHP respells.
    in_php: Option<Cow<'k, str>>,
}

impl<'k> FormKey<'k> {
    pub fn new(key: &'k str) -> Self {
        let in_php = key.contains([' ', '.', '[', '\0']).then(|| {
            // PHP respells only the name before an array's brackets, so `a.b[id]` is `a_b[id]`.
            let key = key.split('\0').next().unwrap_or(key);
            let bracket = key.find('[').filter(|_| key.contains(']'));
            let (name, indexes) =
                bracket.and_then(|at| key.split_at_checked(at)).unwrap_or((key, ""));
            decoded(name_in_php(name.as_bytes()).chain(indexes.bytes()).collect())
        });
        // Django trims a part's name, and Spring takes `!user` as the default for `user`.
        FormKey { trimmed: key.trim().trim_start_matches('!'), in_php }
    }
}

/// What a form's key makes of a field.
pub(super) enum Effect {
    /// It sets the field, as `user[email]` sets `user.email`.
    Field,
    /// It makes the field a list or an object, as `user[]` and `user[id]` do to `user`.
    Inside,
}

impl FieldName {
    /// Takes `user.email`, or `user[email]` for the same. An error reads on from the name.
    pub fn parse(text: &str) -> Result<FieldName, &'static str> {
        let dotted = text.replace('[', ".").replace(']', "");
        if dotted.split('.').any(|level| level.is_empty() || level.trim() != level) {
            return Err("needs a field's name, such as email or user.email");
        }
        if dotted.split('.').count() > MAX_LEVELS {
            return Err("has more than 8 levels");
        }
        Ok(FieldName(dotted.into()))
    }

    pub(super) const fn fixed(name: &'static str) -> FieldName {
        FieldName(Cow::Borrowed(name))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// How a key bears on this field, if it does.
    pub(super) fn in_form(&self, key: &FormKey<'_>) -> Option<Effect> {
        let in_php = key.in_php.as_deref().unwrap_or(key.trimmed);
        let lower_case = |byte: u8| byte.to_ascii_lowercase();
        if in_php.bytes().map(lower_case).eq(name_in_php(self.0.as_bytes()).map(lower_case)) {
            return Some(Effect::Field);
        }
        self.in_levels(key.trimmed).or_else(|| self.in_levels(key.in_php.as_deref()?))
    }

    fn in_levels(&self, key: &str) -> Option<Effect> {
        // Spring also takes `user['email']`.
        let mut sent = levels(key).enumerate().map(|(index, level)| match index {
            0 => level,
            _ => level.trim_matches(['\'', '"']),
        });
        for level in self.0.split('.') {
            if !is_same_level(sent.next()?, level) {
                return None;
            }
        }
        match sent.next() {
            None if key.contains("[]") => Some(Effect::Inside),
            None => Some(Effect::Field),
            Some(_) if key.contains(['[', ']']) => Some(Effect::Inside),
            // `user.x` is a field of its own, which an image button named `user` sends.
            Some(_) => None,
        }
    }
}

impl fmt::Display for FieldName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// What is left of a dotted `path` below a JSON object's `key`, if the path leads through that key.
/// The key may spell several levels, as `"user.email"` does.
pub(super) fn path_below<'p>(key: &str, path: &'p str) -> Option<&'p str> {
    // Most keys differ in their first letter, which is quicker to see than their levels.
    if let (Some(sent), Some(wanted)) = (key.bytes().next(), path.bytes().next())
        && sent.is_ascii_alphanumeric()
        && wanted.is_ascii()
        && !sent.eq_ignore_ascii_case(&wanted)
    {
        return None;
    }
    let mut rest = path;
    for sent in levels(key) {
        let (level, below) = rest.split_once('.').unwrap_or((rest, ""));
        if !is_same_level(sent, level) {
            return None;
        }
        rest = below;
    }
    (rest.len() < path.len()).then_some(rest)
}

fn levels(key: &str) -> impl Iterator<Item = &str> {
    key.split(['.', '[', ']']).filter(|level| !level.is_empty())
}

/// Go folds letter case by Unicode's rules, under which `uſer` is `user`.
fn is_same_level(sent: &str, level: &str) -> bool {
    fn folded(letter: char) -> Option<char> {
        letter.to_lowercase().next()?.to_uppercase().next()
    }
    sent.chars().map(folded).eq(level.chars().map(folded))
}
