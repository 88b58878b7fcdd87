//! The admin port: health, metrics, the dashboard and what the commands ask.
//!
//! The token is a header and never a cookie, so a browser sends it for no other page.

mod charts;
mod input;
mod lookups;
mod operator;

use std::net::IpAddr;
use std::sync::{Arc, LazyLock};

use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::header::{self, HeaderValue};
use hyper::http::uri::Authority;
use hyper::{Method, Request, Response};
use levee::wire::Purpose;
pub use lookups::Lookup;
pub use operator::{Operator, Role};
use serde::Serialize;
use serde_json::json;

use super::http::{self, HEALTH_PATH, health};
use super::service::Service;
use crate::summary::TrafficSummary;
use crate::summary::overview::Overview;
use crate::token::Token;

const CHARTS_DRAWN: usize = 12;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Guard {
    /// The admin token. Without one, every request that needs it is refused.
    token: Option<Token>,
    is_on_loopback: bool,
}

impl Guard {
    pub fn new(token: Option<&str>, is_on_loopback: bool) -> Guard {
        Guard { token: token.map(Token::new), is_on_loopback }
    }

    /// `credentials` is the value of a request's `authorization`.
    pub(super) fn allows(&self, credentials: &[u8]) -> bool {
        self.token.is_some_and(|token| token.is_in(credentials))
    }
}

type HttpResponse = Response<Full<Bytes>>;

pub async fn respond(
    service: Arc<Service>,
    request: Request<Incoming>,
    guard: Guard,
) -> HttpResponse {
    let header = |name| http::header(&request, name);
    let operator = guard.allows(header(header::AUTHORIZATION)).then(Operator::with_shared_token);
    let mut response = match (request.method(), request.uri().path(), operator) {
        (&Method::GET | &Method::HEAD, HEALTH_PATH, _) => health(&service),
        (&Method::GET, "/metrics", _)
            if guard.is_on_loopback && is_borrowed_name(header(header::HOST)) =>
        {
            failure(403, "on loopback, ask by address or as localhost")
        }
        (&Method::GET, "/metrics", _) => typed(
            200,
            "application/openmetrics-text; version=1.0.0; charset=utf-8",
            service.metrics_text(),
        ),
        // The page is sent without the token too: it holds no data, and asks the user for the
        // token.
        (&Method::GET, "/", operator) => page(if operator.is_some() { 200 } else { 401 }),
        (_, _, Some(operator)) => respond_to_operator(service, request, &operator).await,
        _ if guard.token.is_none() => {
            failure(401, "the limiter was started without LEVEE_ADMIN_TOKEN")
        }
        _ => failure(401, "the token is not the limiter's LEVEE_ADMIN_TOKEN"),
    };
    if response.status() == 401 {
        response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
        .headers_mut()
        .insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

/// Serves the API, which needs a token.
async fn respond_to_operator(
    service: Arc<Service>,
    request: Request<Incoming>,
    operator: &Operator,
) -> HttpResponse {
    let (head, _body) = request.into_parts();
    if head.method != Method::GET && operator.role == Role::Viewer {
        return failure(403, "this token is a viewer's, and only an operator can change anything");
    }
    let query = head.uri.query().unwrap_or_default().as_bytes();
    let parameter = |name: &str| {
        form_urlencoded::parse(query)
            .find(|(key, _)| key == name)
            .map(|(_, value)| value.into_owned())
    };
    let name = parameter("name").unwrap_or_default();
    service.refresh_summary().await;
    match (&head.method, head.uri.path()) {
        (&Method::GET, "/api/whoami") => in_json(200, operator),
        (&Method::GET, "/api/audit") => {
            let number = |name| parameter(name).and_then(|text| text.parse().ok());
            let (offset, limit) = (number("offset").unwrap_or(0), number("limit").unwrap_or(50));
            in_json(200, &service.audit_log().page(offset, limit))
        }
        (&Method::GET, "/api/top") => {
            off_thread(service, |service| in_json(200, &service.overview().1)).await
        }
        (&Method::GET, "/api/dashboard") => off_thread(service, dashboard).await,
        (&Method::GET, "/api/usage") => {
            json_or_failure(service.look_up(&name, Purpose::Look).await)
        }
        (&Method::POST, "/api/reset") => {
            json_or_failure(service.reset(operator, &name, parameter("reason")).await)
        }
        _ => failure(404, "there is no such path for that method"),
    }
}

/// Whether `host` is a name other than localhost, which suggests DNS rebinding: any site can point
/// its own name at loopback, and its pages could then read the metrics.
fn is_borrowed_name(host: &[u8]) -> bool {
    Authority::try_from(host).is_ok_and(|authority| {
        let host = authority.host().trim_matches(['[', ']']);
        host != "localhost" && host.parse::<IpAddr>().is_err()
    })
}

/// Builds a slow response on another thread, because the connection's own thread also decides
/// requests.
async fn off_thread(service: Arc<Service>, make: fn(&Service) -> HttpResponse) -> HttpResponse {
    let made = tokio::task::spawn_blocking(move || make(&service)).await;
    made.unwrap_or_else(|_| failure(500, "the answer could not be made"))
}

impl Service {
    fn overview(&self) -> (TrafficSummary, Overview) {
        let (now, directory) = (self.now(), self.directory());
        let summary = self.limiter().summary().fleet(now);
        let overview = summary.overview(
            self.limiter().digest(),
            &|id| Some(directory.holder(id)?.0.into()),
            now,
        );
        let rejected = self.rejected_files();
        let problems = (self.limiter().backend().health().problem().into_iter())
            .chain(
                directory.health().is_failing.then(|| "the key directory does not answer".into()),
            )
            .chain(rejected.iter().map(|file| {
                format!("the last save of {file} was turned down; the limiter's log says why")
            }));
        (summary, Overview { problems: problems.collect(), ..overview })
    }
}

fn dashboard(service: &Service) -> HttpResponse {
    let (summary, overview) = service.overview();
    let drawn = overview.policies.iter().take(CHARTS_DRAWN);
    let charts: Vec<String> = drawn
        .map(|row| charts::history(&summary.history(row, service.now())).unwrap_or_default())
        .collect();
    in_json(200, &json!({ "overview": overview, "charts": charts }))
}

fn page(status: u16) -> HttpResponse {
    static PAGE: LazyLock<String> = LazyLock::new(|| {
        include_str!("page.html")
            .replace("/* style */", include_str!("page.css"))
            .replace("/* script */", include_str!("page.js"))
    });
    let nonce = format!("{:032x}", rand::random::<u128>());
    let policy = format!(
        "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; connect-src 'self'; img-src data:; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    );
    let mut response = typed(status, "text/html; charset=utf-8", PAGE.replace("NONCE", &nonce));
    response.headers_mut().extend(
        HeaderValue::try_from(policy).map(|value| (header::CONTENT_SECURITY_POLICY, value)),
    );
    response
}

/// The response for a handler's result, whose error is a status and its reason.
fn json_or_failure(result: Result<impl Serialize, (u16, String)>) -> HttpResponse {
    match result {
        Ok(value) => in_json(200, &value),
        Err((status, problem)) => failure(status, &problem),
    }
}

fn failure(status: u16, problem: &str) -> HttpResponse {
    in_json(status, &json!({ "error": problem }))
}

fn in_json(status: u16, value: &impl Serialize) -> HttpResponse {
    typed(status, "application/json", serde_json::to_string(value).unwrap_or_default())
}

fn typed(status: u16, content_type: &'static str, body: String) -> HttpResponse {
    let mut response = http::response(status, body);
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
