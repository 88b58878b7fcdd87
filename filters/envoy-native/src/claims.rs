//! Finds a JWT's claim in the JSON that Envoy makes of what `jwt_authn` has verified.

use std::borrow::Cow;

use levee::terms::OwnLimit;
use serde_json::Value;

/// `payloads` has one for each provider. Lists and fractions count as missing.
pub fn find<'a>(payloads: &'a Value, name: &str) -> Option<Cow<'a, [u8]>> {
    scalar(value_of(payloads, name, |value| scalar(value).is_some())?)
}

/// Passes `each` the members of a claim that is an object.
pub fn limits(payloads: &Value, name: &str, each: &mut dyn FnMut(&[u8], OwnLimit)) {
    let object = value_of(payloads, name, Value::is_object).and_then(Value::as_object);
    for (policy, value) in object.into_iter().flatten().filter(|(_, value)| !value.is_null()) {
        let limit = match value {
            Value::String(text) => OwnLimit::of_text(text.as_bytes()),
            value => value.as_f64().map_or(OwnLimit::UNREADABLE, OwnLimit::of_number),
        };
        each(policy.as_bytes(), limit);
    }
}

fn value_of<'a>(payloads: &'a Value, name: &str, fits: fn(&Value) -> bool) -> Option<&'a Value> {
    payloads.as_object()?.values().find_map(|payload| nested(payload, name, fits))
}

/// A dot in `path` may separate levels or belong to a name, as in `https://example.com/plan`.
fn nested<'a>(object: &'a Value, path: &str, fits: fn(&Value) -> bool) -> Option<&'a Value> {
    object.as_object()?.iter().find_map(|(name, value)| match path.strip_prefix(name.as_str())? {
        "" => fits(value).then_some(value),
        rest => nested(value, rest.strip_prefix('.')?, fits),
    })
}

fn scalar(value: &Value) -> Option<Cow<'_, [u8]>> {
    match value {
        Value::String(text) if !text.is_empty() => Some(text.as_bytes().into()),
        Value::Bool(flag) => Some(flag.to_string().into_bytes().into()),
        Value::Number(number) => {
            let whole = number.as_f64().filter(|number| *number as i64 as f64 == *number)?;
            Some((whole as i64).to_string().into_bytes().into())
        }
        _ => None,
    }
}
