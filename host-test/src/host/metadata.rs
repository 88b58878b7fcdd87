//! Envoy's dynamic metadata, as the protobuf message envoy.config.core.v3.Metadata.

use serde_json::Value;

/// What `jwt_authn` leaves behind for a token that it has verified.
pub fn with_jwt(payload: &Value) -> Vec<u8> {
    entry("envoy.filters.http.jwt_authn", &entry("jwt", &value(payload)))
}

/// A google.protobuf.Value.
fn value(json: &Value) -> Vec<u8> {
    match json {
        Value::Null => vec![1 << 3, 0],
        Value::Number(number) => [2 << 3 | 1]
            .into_iter()
            .chain(number.as_f64().unwrap_or_default().to_le_bytes())
            .collect(),
        Value::String(text) => field(3, text.as_bytes()),
        Value::Bool(flag) => vec![4 << 3, u8::from(*flag)],
        Value::Object(members) => field(
            5,
            &members
                .iter()
                .flat_map(|(name, member)| entry(name, &value(member)))
                .collect::<Vec<_>>(),
        ),
        Value::Array(items) => {
            field(6, &items.iter().flat_map(|item| field(1, &value(item))).collect::<Vec<_>>())
        }
    }
}

/// One entry of a map in field 1.
fn entry(name: &str, message: &[u8]) -> Vec<u8> {
    field(1, &[field(1, name.as_bytes()), field(2, message)].concat())
}

fn field(number: u8, bytes: &[u8]) -> Vec<u8> {
    let mut encoded = vec![number << 3 | 2];
    let mut length = bytes.len();
    while length >= 0x80 {
        encoded.push(length as u8 | 0x80);
        length >>= 7;
    }
    encoded.push(length as u8);
    [&encoded, bytes].concat()
}
