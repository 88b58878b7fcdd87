//! The admin port: health, metrics, the dashboard and what the commands ask.
//!
//! The token is a header and never a cookie, so a browser sends it for no other page.

mod account_ledgers;
mod audit;
mod dashboard;
mod export;
mod failed_sign_ins;
mod guard;
mod input;
mod lookups;
mod operator;
mod overview;
mod page;
pub mod rules;
mod tokens;

use std::net::IpAddr;
use std::sync::Arc;

pub use account_ledgers::CounterLine;
pub use guard::{Guard, SignIn};
use http_body_util::{Either, Full};
use hyper::body::{Bytes, Incoming};
use hyper::header::{self, HeaderValue};
use hyper::http::uri::Authority;
use hyper::{Method, Request, Response};
pub use lookups::Lookup;
pub use operator::{Operator, Role};
use serde::Serialize;
use serde_json::json;
pub use tokens::{Reserved, TokenFile};

use super::http::{self, HEALTH_PATH, health};
use super::service::Service;

pub type Body = Either<Full<Bytes>, export::ExportBody>;
type HttpResponse = Response<Body>;

pub async fn respond(
    service: Arc<Service>,
    request: Request<Incoming>,
    guard: &Guard,
    peer: IpAddr,
) -> HttpResponse {
    let host = http::header(&request, header::HOST);
    let mut response = match (request.method(), request.uri().path()) {
        (&Method::GET | &Method::HEAD, HEALTH_PATH) => health(&service).map(Either::Left),
        (&Method::GET, "/metrics") if guard.is_on_loopback() && is_borrowed_name(host) => {
            failure(403, "on loopback, ask by address or as localhost")
        }
        (&Method::GET, "/metrics") => typed(
            200,
            "application/openmetrics-text; version=1.0.0; charset=utf-8",
            service.metrics_text(),
        ),
        (&Method::GET, path) if path.starts_with(page::FILES_PATH) => page::file(path),
        _ => respond_with_sign_in(service, request, guard, peer).await,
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

/// Serves every path whose response depends on the token.
async fn respond_with_sign_in(
    service: Arc<Service>,
    request: Request<Incoming>,
    guard: &Guard,
    peer: IpAddr,
) -> HttpResponse {
    let sign_in = guard.check(http::header(&request, header::AUTHORIZATION));
    if matches!(sign_in, SignIn::WrongToken) {
        service.count_failed_sign_in();
        guard.slow_down(peer).await;
    }
    let is_page = request.method() == Method::GET && request.uri().path() == "/";
    match sign_in {
        SignIn::Accepted(_) if is_page => page::index(200),
        SignIn::Accepted(operator) if request.method() == Method::GET => {
            respond_to_operator(service, request, &operator).await
        }
        SignIn::Accepted(operator) => make_change(service, request, operator).await,
        // The page is sent without a token too: it holds no data, and asks the user for a token.
        _ if is_page => page::index(401),
        _ => failure(401, guard.refusal()),
    }
}

/// Serves a request that may change something. It runs as a task of its own, so that a caller who
/// hangs up cannot leave a change half made, or out of the audit log.
async fn make_change(
    service: Arc<Service>,
    request: Request<Incoming>,
    operator: Operator,
) -> HttpResponse {
    if operator.role == Role::Viewer {
        return failure(403, "this token is a viewer's, and only an operator can change anything");
    }
    let change = tokio::spawn(async move {
        let response = respond_to_operator(Arc::clone(&service), request, &operator).await;
        if response.status().is_success() {
            service.save_audit_log().await;
        }
        response
    });
    change.await.unwrap_or_else(|_| failure(500, "the change could not be finished"))
}

/// Serves the API, which needs a token.
async fn respond_to_operator(
    service: Arc<Service>,
    request: Request<Incoming>,
    operator: &Operator,
) -> HttpResponse {
    let (head, body) = request.into_parts();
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
            json_or_failure(service.audit_page(parameter("offset"), parameter("limit")).await)
        }
        (&Method::GET, "/api/top") => {
            overview::respond(service, parameter("limit"), |_, _, overview| in_json(200, &overview))
                .await
        }
        (&Method::GET, "/api/dashboard") => {
            overview::respond(service, parameter("limit"), dashboard::respond).await
        }
        (&Method::GET, "/api/usage") => json_or_failure(service.look_up(&name).await),
        (&Method::GET, "/api/export") if head.version < hyper::Version::HTTP_11 => {
            failure(505, "an export needs HTTP/1.1 or later, which can tell whether it is complete")
        }
        (&Method::GET, "/api/export") => {
            export::respond(service, parameter("period"), parameter("format")).await
        }
        (&Method::POST, "/api/reset") => {
            let [policy, reason] = ["policy", "reason"].map(parameter);
            json_or_failure(
                service.reset(operator, &name, policy.as_deref(), reason.as_deref()).await,
            )
        }
        (&Method::GET, "/api/rules") => {
            let query = ["target", "offset", "limit"].map(parameter);
            rules::list(&service, query).await
        }
        (&Method::POST, "/api/block") => {
            rules::change(&service, operator, body, Service::block).await
        }
        (&Method::POST, "/api/unblock") => {
            rules::change(&service, operator, body, Service::unblock).await
        }
        (&Method::POST, "/api/override") => {
            rules::change(&service, operator, body, Service::add_override).await
        }
        (&Method::POST, "/api/rules/remove") => {
            rules::change(&service, operator, body, Service::remove_rule).await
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
    let mut response = http::response(status, body).map(Either::Left);
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
