//! The front end for Levee's own filter: decisions, traffic reports, live rules and usage pages.

use std::sync::Arc;
use std::time::{Duration, Instant};

use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::header::AUTHORIZATION;
use hyper::{Method, Request, Response};
use levee::wire::live::RULES_PATH;
use levee::wire::report::{REPORT_PATH, USAGE_PATH};
use levee::wire::{MAX_CALL_BYTES, PATH};

use super::body::BodyReader;
use super::http::{HEALTH_PATH, header, health, response};
use super::service::Service;
use crate::{Limiter, Rejection};

static BODIES: BodyReader = BodyReader::new(MAX_CALL_BYTES);

pub async fn respond(service: Arc<Service>, request: Request<Incoming>) -> Response<Full<Bytes>> {
    let body_or_rejection = match (request.method(), request.uri().path()) {
        (&Method::POST, PATH) => decide(&service, request).await,
        (&Method::POST, REPORT_PATH) => take_report(&service, request).await,
        (&Method::POST, RULES_PATH) => answer_rules(&service, request).await,
        (&Method::POST, USAGE_PATH) => show_usage(&service, request).await,
        (&Method::GET | &Method::HEAD, HEALTH_PATH) => return health(&service),
        (_, PATH | REPORT_PATH | RULES_PATH | USAGE_PATH | HEALTH_PATH) => {
            return response(405, "");
        }
        _ => return response(404, ""),
    };
    body_or_rejection.map_or_else(
        |rejection| response(rejection.status(), format!("{rejection}\n")),
        |body| response(200, body),
    )
}

async fn body_of(service: &Service, request: Request<Incoming>) -> Result<Bytes, Rejection> {
    service.limiter().authorize(header(&request, AUTHORIZATION))?;
    BODIES.read(request.into_body()).await
}

async fn decide(service: &Service, request: Request<Incoming>) -> Result<Vec<u8>, Rejection> {
    let (call, began) = (Limiter::read(&body_of(service, request).await?)?, Instant::now());
    service.respond(&call, began).await
}

async fn take_report(service: &Service, request: Request<Incoming>) -> Result<Vec<u8>, Rejection> {
    let body = body_of(service, request).await?;
    // The response lists the resets that were made at any replica.
    service.refresh_summary().await;
    service.limiter().take_report(&body, service.now())
}

async fn answer_rules(service: &Service, request: Request<Incoming>) -> Result<Vec<u8>, Rejection> {
    let body = body_of(service, request).await?;
    service.freshen_rules().await;
    service.limiter().answer_rules(&body, service.now())
}

async fn show_usage(service: &Service, request: Request<Incoming>) -> Result<Vec<u8>, Rejection> {
    let (question, mut query) =
        service.limiter().read_question(&body_of(service, request).await?)?;
    let timeout = Duration::from_millis(question.timeout.0);
    let results = service.decide(&query.rules, &query.items, Instant::now(), timeout).await;
    query.read_ledgers(service.limiter().backend(), &results).await;
    Ok(query.page(&results, service.now()))
}
