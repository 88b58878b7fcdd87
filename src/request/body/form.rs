//! Reads a URL-encoded form or a URL's query.

use alloc::borrow::Cow;

use super::Unreadable;
use super::search::{FormField, Place, Search, Value};
use super::text::decoded;
use crate::request::parameters::form_decoded;
use crate::request::split_at_byte;

/// Five times Tomcat's default, which is the highest among the common origins.
const MAX_FIELDS: usize = 50_000;

/// PHP and Express drop the fields after this many, with no error.
const FIELDS_THAT_ALL_READ: usize = 1_000;

pub(super) fn read<'a>(
    form: &'a [u8],
    place: Place,
    search: &mut Search<'_, 'a>,
) -> Result<(), Unreadable> {
    let mut fields = 0;
    let mut add = |pair: &'a [u8], place| {
        fields += 1;
        if fields > MAX_FIELDS {
            return Err(Unreadable::TooManyFields);
        }
        let (key, value) = split_at_byte(pair, b'=');
        let is_plain = place != Place::Semicolons && fields <= FIELDS_THAT_ALL_READ;
        let field = FormField { key: &unescaped(key)?, place, is_plain };
        search.add_form_field(field, &|| unescaped(value).map(Value::Text))
    };
    if form.is_empty() {
        return Ok(());
    }
    for pair in form.split(|&byte| byte == b'&') {
        add(pair, place)?;
        // Rack 2 and older versions of Go and Python also separate fields at a semicolon.
        if pair.contains(&b';') {
            for piece in pair.split(|&byte| byte == b';') {
                add(piece, Place::Semicolons)?;
            }
        }
    }
    Ok(())
}

fn unescaped(text: &[u8]) -> Result<Cow<'_, str>, Unreadable> {
    // ASP.NET reads `%u0061` as `a`, and other origins leave it as it is.
    let is_unicode_escape = |window: &[u8]| match window {
        [b'%', b'u' | b'U', digits @ ..] => digits.iter().all(u8::is_ascii_hexdigit),
        _ => false,
    };
    if text.windows(6).any(is_unicode_escape) {
        return Err(Unreadable::MalformedForm);
    }
    Ok(decoded(form_decoded(text)))
}
