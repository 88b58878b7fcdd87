//! Serves the RLS front end over gRPC.
//!
//! There are only two unary methods, and the core already frames their messages. A gRPC library
//! would add 10% to the cost of each call.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use futures_util::stream::{self, Iter};
use http_body_util::{Either, Full, StreamBody};
use hyper::body::{Bytes, Frame, Incoming};
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HeaderName, HeaderValue};
use hyper::{HeaderMap, Request, Response};
use levee::grpc_status::{
    INVALID_ARGUMENT, NOT_FOUND, RESOURCE_EXHAUSTED, UNAUTHENTICATED, UNAVAILABLE, UNIMPLEMENTED,
};
use levee::wire::rls::{PATH, frame, unframe};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use prost::Message;

use super::CallError;
use crate::Rejection;
use crate::frontend::body::BodyReader;
use crate::frontend::http;
use crate::frontend::service::Service;
use levee::wire::rls::messages::{OK, RateLimitRequest, RateLimitResponse};

/// Far above the 60 KiB of headers that Envoy takes by default.
const MAX_CALL_BYTES: usize = 1 << 20;
static BODIES: BodyReader = BodyReader::new(MAX_CALL_BYTES);
/// Health checks need no token, so they get no share of the memory for calls.
static HEALTH_BODIES: BodyReader = BodyReader::new(1 << 10);
const HEALTH_CHECK_PATH: &str = "/grpc.health.v1.Health/Check";
/// What a health check may ask about. The empty name means the whole server.
const SERVICES: [&str; 2] = ["", "envoy.service.ratelimit.v3.RateLimitService"];
/// How long a call with no timeout of its own waits for an idle replica to read the live rules.
const WAIT_FOR_RULES: Duration = Duration::from_millis(20);
const SERVING: i32 = 1;
const NOT_SERVING: i32 = 2;
const STATUS: HeaderName = HeaderName::from_static("grpc-status");
const ESCAPED_IN_MESSAGES: &AsciiSet = &CONTROLS.add(b'%');

/// Plain bytes, or a message and then trailers.
pub type Body = Either<
    Full<Bytes>,
    StreamBody<Iter<std::array::IntoIter<Result<Frame<Bytes>, Infallible>, 2>>>,
>;

/// A gRPC status, and its reason.
type Status = (u16, String);

#[derive(Message)]
struct HealthCheckRequest {
    #[prost(string, tag = "1")]
    service: String,
}

#[derive(Message)]
struct HealthCheckResponse {
    #[prost(int32, tag = "1")]
    status: i32,
}

/// `is_trusted` says that the connection needs no token.
pub async fn respond(
    service: &Service,
    request: Request<Incoming>,
    is_trusted: bool,
) -> Response<Body> {
    if request.uri().path() == http::HEALTH_PATH {
        return http::health(service).map(Either::Left);
    }
    let message = match request.uri().path() {
        PATH => serve(service, request, is_trusted).await.map(|response| response.encode_to_vec()),
        HEALTH_CHECK_PATH => {
            check_health(service, request).await.map(|response| response.encode_to_vec())
        }
        _ => Err((
            UNIMPLEMENTED,
            "only RateLimitService/ShouldRateLimit of RLS v3 and grpc.health.v1.Health/Check are served".into(),
        )),
    };
    let mut response = match message {
        Ok(message) => {
            let trailers = HeaderMap::from_iter([(STATUS, HeaderValue::from_static("0"))]);
            let frames = [Frame::data(frame(&message).into()), Frame::trailers(trailers)];
            Response::new(Either::Right(StreamBody::new(stream::iter(frames.map(Ok)))))
        }
        // Without a message, the status goes among the headers.
        Err((status, problem)) => {
            let mut response = Response::new(Either::Left(Full::default()));
            let problem = utf8_percent_encode(&problem, ESCAPED_IN_MESSAGES).to_string();
            response.headers_mut().insert(STATUS, status.into());
            response.headers_mut().extend(
                problem.parse().map(|text| (HeaderName::from_static("grpc-message"), text)),
            );
            response
        }
    };
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    response
}

/// The gRPC health check, which agrees with `/healthz`.
async fn check_health(
    service: &Service,
    request: Request<Incoming>,
) -> Result<HealthCheckResponse, Status> {
    let check: HealthCheckRequest =
        read_message(request, &HEALTH_BODIES, "1 KiB", "HealthCheckRequest").await?;
    if !SERVICES.contains(&&*check.service) {
        return Err((NOT_FOUND, format!("the only service is {}", SERVICES[1])));
    }
    let (status, _) = service.health();
    Ok(HealthCheckResponse { status: if status == 200 { SERVING } else { NOT_SERVING } })
}

/// `limit` and `name` are for errors: the most that `bodies` reads, and the type of the message.
async fn read_message<M: Message + Default>(
    request: Request<Incoming>,
    bodies: &'static BodyReader,
    limit: &str,
    name: &str,
) -> Result<M, Status> {
    let body = bodies.read(request.into_body()).await.map_err(|rejection| match rejection {
        Rejection::TooLarge => {
            (RESOURCE_EXHAUSTED, format!("the call is over the limit of {limit}"))
        }
        _ => (RESOURCE_EXHAUSTED, rejection.to_string()),
    })?;
    if body.starts_with(&[1]) {
        return Err((UNIMPLEMENTED, "a call cannot be compressed".into()));
    }
    unframe(&body)
        .and_then(|message| M::decode(body.slice_ref(message)).ok())
        .ok_or_else(|| (INVALID_ARGUMENT, format!("the call is not one {name}")))
}

async fn serve(
    service: &Service,
    request: Request<Incoming>,
    is_trusted: bool,
) -> Result<RateLimitResponse, Status> {
    if !is_trusted && service.limiter().authorize(http::header(&request, AUTHORIZATION)).is_err() {
        service
            .limiter()
            .warn_of_rls_caller("a call was refused for lack of the token or a client certificate");
        return Err((
            UNAUTHENTICATED,
            "the call needs the metadata \"authorization: Bearer LEVEE_TOKEN\"".into(),
        ));
    }
    let timeout = timeout(http::header(&request, "grpc-timeout"));
    let call = read_message(request, &BODIES, "1 MiB", "RateLimitRequest").await?;
    decide(service, &call, timeout).await.map_err(|error| match error {
        CallError::Invalid(_) => (INVALID_ARGUMENT, error.to_string()),
        CallError::Unavailable => (UNAVAILABLE, error.to_string()),
    })
}

async fn decide(
    service: &Service,
    call: &RateLimitRequest,
    timeout: Option<Duration>,
) -> Result<RateLimitResponse, CallError> {
    let began = Instant::now();
    service
        .rule_sync()
        .before_decision(timeout.map_or(WAIT_FOR_RULES, |timeout| timeout / 4))
        .await;
    let inquiry = service.limiter().inquire(call, service.now())?;
    let timeout = timeout.unwrap_or(Duration::from_millis(inquiry.rules.file.central.timeout.0));
    let results = service.decide(&inquiry.rules, &inquiry.items, began, timeout).await;
    let now = service.now();
    service.limiter().record_rls(&inquiry, &results, now);
    let (response, mut corrections) = inquiry.respond(&results, now)?;
    if response.overall_code == OK {
        for (item, result) in inquiry.items.iter().zip(&results) {
            corrections
                .extend(result.iter().filter_map(|own| inquiry.rules.unlimited_usage(item, own)));
        }
    }
    if !corrections.is_empty() {
        service.decide(&inquiry.rules, &corrections, began, timeout).await;
    }
    Ok(response)
}

fn timeout(header: &[u8]) -> Option<Duration> {
    let (unit, digits) = header.split_last()?;
    let units = [
        (b'n', 1),
        (b'u', 1_000),
        (b'm', 1_000_000),
        (b'S', 1_000_000_000),
        (b'M', 60_000_000_000),
        (b'H', 3_600_000_000_000),
    ];
    let (_, nanoseconds) = units.into_iter().find(|(letter, _)| letter == unit)?;
    Some(Duration::from_nanos(
        str::from_utf8(digits).ok()?.parse::<u64>().ok()?.saturating_mul(nanoseconds),
    ))
}
