//! The size of a batch, for `cost.items`.

use core::slice;

use super::content::{ARRAY_IN_RAILS, Body};
use super::json::{Json, Kind, opens_as_json};
use super::search::{Search, Value};
use super::{Content, FieldName, Unreadable};

/// Counts the elements of the JSON array that is the named field or, with no name, the body.
///
/// An empty array has none. Anything else counts as one, and so does a missing field. A field of a
/// form or of the query may hold the array as text. If there are arrays in several places, the
/// longest counts. A form's own lists, such as `ids[]=1&ids[]=2`, are refused as a repeated field.
pub fn count_items(name: Option<&FieldName>, content: &Content<'_>) -> Result<u64, Unreadable> {
    let whole_body = ARRAY_IN_RAILS;
    let mut search = Search::new(slice::from_ref(name.unwrap_or(&whole_body)));
    let mut longest = match content.search(&mut search)? {
        Body::Array(array) if name.is_none() => Some(length(array)?),
        _ => None,
    };
    for found in search.found(0) {
        let items = match &found.value {
            Value::Json(json) => length(*json)?,
            Value::Text(text) if opens_as_json(text.as_bytes()) => {
                length(Json::new(text.as_bytes())?)?
            }
            _ => 1,
        };
        longest = longest.max(Some(items));
    }
    Ok(longest.unwrap_or(1))
}

fn length(json: Json<'_>) -> Result<u64, Unreadable> {
    if json.kind() != Kind::Array {
        return Ok(1);
    }
    let mut elements = 0;
    json.for_each(&mut |_, _| {
        elements += 1;
        Ok(())
    })?;
    Ok(elements)
}
