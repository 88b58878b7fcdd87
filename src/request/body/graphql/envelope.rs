//! Finds the queries in an HTTP request, each with its variables and its operation's name.

use alloc::borrow::Cow;
use core::ops::Range;

use crate::prelude::*;
use crate::request::body::content::{ARRAY_IN_RAILS, Body};
use crate::request::body::json::{Json, Kind};
use crate::request::body::search::{Found, Place, Search, Value};
use crate::request::body::text::decoded;
use crate::request::body::{Content, FieldName, Unreadable};

const MAX_BATCH: usize = 10_000;

static NAMES: [FieldName; 10] = [
    FieldName::fixed("query"),
    FieldName::fixed("variables"),
    FieldName::fixed("operationName"),
    FieldName::fixed("operations"),
    ARRAY_IN_RAILS,
    FieldName::fixed("extensions"),
    FieldName::fixed("documentId"),
    FieldName::fixed("doc_id"),
    FieldName::fixed("queryId"),
    FieldName::fixed("id"),
];
const QUERY: usize = 0;
const VARIABLES: usize = 1;
const OPERATION_NAME: usize = 2;
const OPERATIONS: usize = 3;
const RAILS_BATCH: usize = 4;
/// The fields in which clients name a persisted query.
const PERSISTED_IDS: Range<usize> = 5..10;

pub(super) fn query_fields() -> impl Iterator<Item = &'static FieldName> {
    let indexes = [QUERY, OPERATIONS, RAILS_BATCH].into_iter().chain(PERSISTED_IDS);
    indexes.filter_map(|index| NAMES.get(index))
}

pub(super) struct Query<'a> {
    /// A persisted query has none.
    pub text: Option<Cow<'a, str>>,
    /// Whether some origins would find no text, and would run a persisted query.
    pub may_be_persisted: bool,
    /// As JSON.
    pub variables: Option<Cow<'a, str>>,
    /// Whether some origins would not find the variables, and would use their defaults.
    pub may_miss_variables: bool,
    /// There is none if some origins would not find it.
    pub operation_name: Option<Cow<'a, str>>,
}

type Visit<'v> = &'v mut dyn FnMut(Query<'_>) -> Result<(), Unreadable>;

/// A request with neither a body nor a URL query, such as one for a playground's page, holds none.
pub(super) fn for_each_query(content: &Content<'_>, visit: Visit<'_>) -> Result<(), Unreadable> {
    if content.body.is_empty() && content.query.is_empty() {
        return Ok(());
    }
    let mut request = Search::new(&NAMES);
    // The JSON that holds the queries, where that is not simply the body's object.
    let mut wrapped = Vec::new();
    match content.search(&mut request)? {
        Body::Fields => {}
        Body::Array(batch) => wrapped.push(Cow::Borrowed(batch.source())),
        Body::Text(text) => {
            let value = Value::Text(decoded(text.into()));
            request.add(Found { name: QUERY, place: Place::Text, is_plain: true, value })?;
        }
    }
    for found in request.found(OPERATIONS).chain(request.found(RAILS_BATCH)) {
        wrapped.extend(json_text(&found.value)?);
    }

    let json = match wrapped.as_slice() {
        [] => return visit(query_of(&request)?),
        [json] => Json::new(json.as_bytes())?,
        _ => return Err(Unreadable::Differing),
    };
    if json.kind() == Kind::Array {
        return for_each_in_batch(json, &request, visit);
    }
    let mut request = request.clone();
    request.add_object(json, Place::Operations)?;
    visit(query_of(&request)?)
}

fn for_each_in_batch(
    batch: Json<'_>,
    around: &Search<'_, '_>,
    visit: Visit<'_>,
) -> Result<(), Unreadable> {
    if around.found(QUERY).chain(around.found(VARIABLES)).next().is_some() {
        return Err(Unreadable::Differing);
    }
    let is_named_in_url = around.found(OPERATION_NAME).next().is_some();
    let has_id_in_url = has_id_without_text(around);
    let mut queries = 0;
    batch.for_each(&mut |_, element| {
        queries += 1;
        if queries > MAX_BATCH {
            return Err(Unreadable::TooManyFields);
        }
        if element.kind() != Kind::Object {
            return Err(Unreadable::MalformedQuery);
        }
        let mut search = Search::new(&NAMES);
        search.add_object(element, Place::Json)?;
        let mut query = query_of(&search)?;
        query.may_be_persisted |= has_id_in_url;
        if is_named_in_url {
            query.operation_name = None;
        }
        visit(query)
    })
}

fn query_of<'a>(search: &Search<'_, 'a>) -> Result<Query<'a>, Unreadable> {
    // An origin is sure to find a field only if it is plainly spelled beside each copy of the text.
    let is_sure = |name| {
        search
            .found(QUERY)
            .all(|text| search.found(name).any(|found| found.is_plain && found.place == text.place))
    };
    let operation_name = match agreed(search, OPERATION_NAME, Value::text) {
        Ok(name) if is_sure(OPERATION_NAME) => name,
        _ => None,
    };
    let text = agreed(search, QUERY, Value::text)?;
    Ok(Query {
        may_be_persisted: text.is_none() || has_id_without_text(search),
        text,
        variables: agreed(search, VARIABLES, json_text)?,
        may_miss_variables: !is_sure(VARIABLES),
        operation_name,
    })
}

fn has_id_without_text(search: &Search<'_, '_>) -> bool {
    let has_text = |place| search.found(QUERY).any(|text| text.is_plain && text.place == place);
    PERSISTED_IDS.flat_map(|name| search.found(name)).any(|id| !has_text(id.place))
}

type Text<'a> = Result<Option<Cow<'a, str>>, Unreadable>;

/// The text that every place gives for a field. Clients send an empty one to mean none.
fn agreed<'a>(search: &Search<'_, 'a>, name: usize, read: fn(&Value<'a>) -> Text<'a>) -> Text<'a> {
    let mut texts = search.found(name).map(|found| {
        read(&found.value).map(|text| text.filter(|text| !text.trim_ascii().is_empty()))
    });
    let Some(first) = texts.next().transpose()? else { return Ok(None) };
    for other in texts {
        if other? != first {
            return Err(Unreadable::Differing);
        }
    }
    Ok(first)
}

/// JSON that is sent as it is, or inside a string.
fn json_text<'a>(value: &Value<'a>) -> Text<'a> {
    match value {
        Value::Json(json) if matches!(json.kind(), Kind::Object | Kind::Array) => {
            Ok(Some(json.source().into()))
        }
        _ => value.text(),
    }
}
