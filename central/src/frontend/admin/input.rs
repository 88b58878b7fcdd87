//! Reads what a call to the admin API sends.

use hyper::body::Incoming;
use serde::de::DeserializeOwned;

use crate::Rejection;
use crate::frontend::body::BodyReader;

/// Enough for 10,000 IPv6 networks written out in full, twice over.
const MAX_BODY_BYTES: usize = 1 << 20;

static BODIES: BodyReader = BodyReader::new(MAX_BODY_BYTES);

/// Reads a request's body as JSON. The error is a status and its reason.
pub(super) async fn read_json<T: DeserializeOwned>(body: Incoming) -> Result<T, (u16, String)> {
    let bytes = BODIES.read(body).await.map_err(|rejection| match rejection {
        Rejection::TooLarge => (413, format!("the body is over {MAX_BODY_BYTES} bytes")),
        _ => (rejection.status(), rejection.to_string()),
    })?;
    serde_json::from_slice(&bytes)
        .map_err(|error| (400, format!("the body is not usable: {error}")))
}

/// Reads a parameter of the query. The error is a status and its reason.
pub(super) fn whole_number(
    name: &str,
    text: Option<String>,
    default: usize,
) -> Result<usize, (u16, String)> {
    match text {
        Some(text) => text.parse().map_err(|_| (400, format!("{name} must be a whole number"))),
        None => Ok(default),
    }
}
