//! What each path answers.

use std::sync::Arc;
use std::time::Duration;

use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::body::{Body, Bytes, Incoming};
use hyper::header::{AUTHORIZATION, HeaderValue};
use hyper::{Method, Request, Response, StatusCode};
use levee::wire::{MAX_CALL_BYTES, PATH};
use tokio::time::Instant;

use super::{PATIENCE, Service};
use crate::{Limiter, Rejection};

pub async fn answer(service: Arc<Service>, request: Request<Incoming>) -> Response<Full<Bytes>> {
    let (status, body) = match (request.method(), request.uri().path()) {
        (&Method::POST, PATH) => match decide(&service, request).await {
            Ok(answer) => (200, answer),
            Err(rejection) => (rejection.status(), format!("{rejection}\n").into()),
        },
        (&Method::GET | &Method::HEAD, "/healthz") => {
            let (status, line) = service.health();
            (status, line.into())
        }
        (_, PATH | "/healthz") => (405, Vec::new()),
        _ => (404, Vec::new()),
    };
    let mut response = Response::new(Full::from(body));
    *response.status_mut() = StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_REQUEST);
    response
}

async fn decide(service: &Service, request: Request<Incoming>) -> Result<Vec<u8>, Rejection> {
    service
        .limiter
        .authorize(request.headers().get(AUTHORIZATION).map_or(&[], HeaderValue::as_bytes))?;
    if request.body().size_hint().lower() > MAX_CALL_BYTES as u64 {
        return Err(Rejection::TooLarge);
    }
    let body = match tokio::time::timeout(
        PATIENCE,
        Limited::new(request.into_body(), MAX_CALL_BYTES).collect(),
    )
    .await
    {
        Ok(Ok(body)) => body.to_bytes(),
        Ok(Err(error)) if error.is::<LengthLimitError>() => return Err(Rejection::TooLarge),
        _ => return Err(Rejection::Malformed),
    };
    let (call, began) = (Limiter::read(&body)?, Instant::now());
    let timeout = Duration::from_millis(call.timeout.0);
    let decisions = match service.limiter.rules(&call)? {
        Some(rules) => Some(service.decide(&rules, &call.items, began, timeout).await),
        None => None,
    };
    Ok(service.limiter.encode(&call, decisions, super::now()))
}
