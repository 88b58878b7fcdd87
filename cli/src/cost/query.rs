//! Reads the query that `levee cost` is given, as the body of the request that would carry it.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

/// Four times the largest `max_body`, so that a request which is too large is still explained.
const MAX_BYTES: u64 = 64 << 20;

/// Returns the request's JSON. `query` and `variables` are each a file, `-` or the text itself.
pub fn request_body(
    query: &str,
    variables: Option<&str>,
    operation: Option<&str>,
) -> Result<String> {
    ensure!(query != "-" || variables != Some("-"), "only one of QUERY and --variables can be -");
    let text = text_of(query)?;
    ensure!(!text.trim().is_empty(), "the query is empty");
    let mut added = Map::new();
    if let Some(variables) = variables {
        let variables: Map<String, Value> = serde_json::from_str(&text_of(variables)?)
            .context("--variables must be a JSON object")?;
        added.insert("variables".into(), variables.into());
    }
    if let Some(operation) = operation {
        added.insert("operationName".into(), operation.into());
    }

    let mut request = if is_json(&text) {
        let request = serde_json::from_str(&text).context("the request is not valid JSON")?;
        // Writing it anew would hide a repeated field, which the proxy refuses.
        if added.is_empty() {
            return Ok(text);
        }
        request
    } else {
        json!({ "query": text })
    };
    let batch = match &mut request {
        Value::Array(batch) => batch.as_mut_slice(),
        one => std::slice::from_mut(one),
    };
    for query in batch.iter_mut().filter_map(Value::as_object_mut) {
        query.extend(added.clone());
    }
    Ok(request.to_string())
}

/// GraphQL never starts with a list, or with a string inside braces.
fn is_json(text: &str) -> bool {
    match text.trim_start().strip_prefix('{') {
        Some(inside) => inside.trim_start().starts_with('"'),
        None => text.trim_start().starts_with('['),
    }
}

fn text_of(argument: &str) -> Result<String> {
    let (name, source): (_, Box<dyn Read>) = if argument == "-" {
        ("standard input", Box::new(std::io::stdin()))
    } else if argument.contains('{') && !Path::new(argument).exists() {
        return Ok(argument.into());
    } else {
        let file = std::fs::File::open(argument);
        (argument, Box::new(file.with_context(|| format!("cannot read {argument}"))?))
    };
    let mut bytes = Vec::new();
    source
        .take(MAX_BYTES + 1)
        .read_to_end(&mut bytes)
        .with_context(|| format!("cannot read {name}"))?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, "{name} is larger than the limit of 64 MiB");
    let Ok(text) = str::from_utf8(&bytes) else { bail!("{name} is not UTF-8; save it as UTF-8") };
    Ok(text.trim_start_matches('\u{feff}').into())
}
