//! The RLS front end behind gRPC.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::header::{AUTHORIZATION, HeaderValue};
use hyper::{Request, Response};
use tokio::time::Instant;
use tonic::Status;
use tonic::body::Body;
use tonic::codec::{BufferSettings, Codec};
use tonic::server::{Grpc, UnaryService};
use tonic_prost::{ProstDecoder, ProstEncoder};

use super::{Service, routes};
use crate::rls::CallError;
use crate::rls::messages::{RateLimitRequest, RateLimitResponse};

/// Far above the 60 KiB of headers that Envoy takes by default.
const MAX_CALL_BYTES: usize = 1 << 20;

/// tonic's default is two buffers of 8 KiB for each call, which are cold in the cache every time.
struct SmallBuffers;

impl Codec for SmallBuffers {
    type Encode = RateLimitResponse;
    type Decode = RateLimitRequest;
    type Encoder = ProstEncoder<RateLimitResponse>;
    type Decoder = ProstDecoder<RateLimitRequest>;

    fn encoder(&mut self) -> Self::Encoder {
        ProstEncoder::new(BufferSettings::new(256, MAX_CALL_BYTES))
    }

    fn decoder(&mut self) -> Self::Decoder {
        ProstDecoder::new(BufferSettings::new(256, MAX_CALL_BYTES))
    }
}

struct ShouldRateLimit {
    service: Arc<Service>,
    /// How long the caller says that it will wait.
    timeout: Option<Duration>,
}

/// `is_trusted` says that the connection needs no token.
pub async fn answer(
    service: Arc<Service>,
    request: Request<Incoming>,
    is_trusted: bool,
) -> Response<Body> {
    let header = |name| request.headers().get(name).map_or(&[][..], HeaderValue::as_bytes);
    if request.uri().path() == routes::HEALTH_PATH {
        return routes::health(&service).map(Body::new);
    }
    if request.uri().path() != levee::rls::PATH {
        return Status::unimplemented("only RateLimitService/ShouldRateLimit of RLS v3 is served")
            .into_http();
    }
    if !is_trusted && service.limiter.authorize(header(AUTHORIZATION.as_str())).is_err() {
        service
            .limiter
            .complaints
            .log("a call was refused for lack of the token or a client certificate");
        return Status::unauthenticated(
            "the call needs the metadata \"authorization: Bearer LEVEE_TOKEN\"",
        )
        .into_http();
    }
    let method = ShouldRateLimit { timeout: timeout(header("grpc-timeout")), service };
    Grpc::new(SmallBuffers).max_decoding_message_size(MAX_CALL_BYTES).unary(method, request).await
}

impl UnaryService<RateLimitRequest> for ShouldRateLimit {
    type Response = RateLimitResponse;
    type Future =
        Pin<Box<dyn Future<Output = Result<tonic::Response<RateLimitResponse>, Status>> + Send>>;

    fn call(&mut self, request: tonic::Request<RateLimitRequest>) -> Self::Future {
        let (service, timeout) = (Arc::clone(&self.service), self.timeout);
        Box::pin(async move {
            match decide(&service, request.get_ref(), timeout).await {
                Ok(answer) => Ok(tonic::Response::new(answer)),
                Err(error @ CallError::Invalid(_)) => {
                    Err(Status::invalid_argument(error.to_string()))
                }
                Err(error @ CallError::Unavailable) => Err(Status::unavailable(error.to_string())),
            }
        })
    }
}

async fn decide(
    service: &Service,
    call: &RateLimitRequest,
    timeout: Option<Duration>,
) -> Result<RateLimitResponse, CallError> {
    let (began, inquiry) = (Instant::now(), service.limiter.inquire(call)?);
    let timeout = timeout.unwrap_or(Duration::from_millis(inquiry.rules.file.central.timeout.0));
    let decisions = service.decide(&inquiry.rules, &inquiry.items, began, timeout).await;
    let now = service.now();
    service.limiter.watch_rls(&inquiry, &decisions, now);
    let (answer, reversals) = inquiry.answer(&decisions, now)?;
    if !reversals.is_empty() {
        service.decide(&inquiry.rules, &reversals, began, timeout).await;
    }
    Ok(answer)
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
