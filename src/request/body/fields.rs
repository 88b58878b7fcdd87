//! The values of `body:NAME`.

use alloc::borrow::Cow;

use super::search::Search;
use super::{Content, FieldName, Unreadable};
use crate::prelude::*;
use crate::request::letter_case::trimmed_and_folded;

/// Gives each name's value, in the order of `names`, from one pass over the query and the body.
///
/// A name is found in any letter case, as `user[email]` or `user.email`, and in PHP's spellings. A
/// value is unescaped, but neither trimmed nor folded. A JSON number has one spelling, a boolean is
/// `true` or `false`, and `null` is no value. Bytes of a form that are not UTF-8 are read as Latin-1.
///
/// A wanted field is refused if it is repeated, if it is not text, or if its values in two places
/// differ by more than padding and letter case. Other fields may have any value.
pub fn read_fields<'a>(
    names: &[FieldName],
    content: &Content<'a>,
) -> Result<Vec<Option<Cow<'a, str>>>, Unreadable> {
    let mut search = Search::new(names);
    content.search(&mut search)?;
    (0..names.len()).map(|name| agreed_value(&search, name)).collect()
}

fn agreed_value<'a>(
    search: &Search<'_, 'a>,
    name: usize,
) -> Result<Option<Cow<'a, str>>, Unreadable> {
    let mut agreed: Option<Cow<str>> = None;
    for found in search.found(name) {
        let Some(text) = found.value.text()? else { continue };
        // A C library behind the origin would end the value at a NUL. At either end it is padding.
        if text.contains('\0') && text.trim_matches(|letter| letter <= ' ').contains('\0') {
            return Err(Unreadable::NotText);
        }
        if agreed.is_some_and(|earlier| !is_same_value(&earlier, &text)) {
            return Err(Unreadable::Differing);
        }
        agreed = Some(text);
    }
    Ok(agreed)
}

fn is_same_value(a: &str, b: &str) -> bool {
    a == b || trimmed_and_folded(a.as_bytes()) == trimmed_and_folded(b.as_bytes())
}
