//! The targets for the readers of whole bodies. An input is `CONTENT TYPE|URL QUERY|BODY`.

use levee::request::body::{Content, FieldName, GraphQlCost, count_items, read_fields};
use serde_json::Value;

fn with_content(bytes: &[u8], read: impl FnOnce(&Content)) {
    let mut pieces = bytes.splitn(3, |byte| *byte == b'|');
    let [content_type, query, body] = [(); 3].map(|()| pieces.next().unwrap_or_default());
    read(&Content { content_types: &[content_type], content_encodings: &[], query, body });
}

/// Names that are read together give what each gives alone.
pub fn fields(bytes: &[u8]) {
    let names = ["email", "user.id", "user_name"].map(|name| FieldName::parse(name).unwrap());
    with_content(bytes, |content| {
        let alone: Result<Vec<_>, _> =
            names.chunks(1).map(|name| read_fields(name, content)).collect();
        assert_eq!(read_fields(&names, content).ok(), alone.ok().map(|values| values.concat()));
    });
}

/// A body that is an array never counts less than its length.
pub fn items(bytes: &[u8]) {
    with_content(bytes, |content| {
        let _ = count_items(Some(&FieldName::parse("items").unwrap()), content);
        if let Ok(count) = count_items(None, content)
            && let Ok(Value::Array(elements)) = serde_json::from_slice(content.body)
        {
            assert!(count >= elements.len() as u64);
        }
    });
}

/// The explanation comes to the price.
pub fn graphql(bytes: &[u8]) {
    let rules = GraphQlCost::default();
    with_content(bytes, |content| {
        let explained = rules.explain(content).ok().map(|queries| {
            queries.iter().map(|query| query.cost).fold(0, u64::saturating_add).max(1)
        });
        assert_eq!(rules.price(content).ok(), explained);
    });
}
