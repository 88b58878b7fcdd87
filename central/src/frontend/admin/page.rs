//! Serves the dashboard's page and the files that it loads. They hold no data, so they need no
//! token.

use hyper::header::{self, HeaderValue};

use super::{HttpResponse, failure, typed};

pub const FILES_PATH: &str = "/page/";

macro_rules! files {
    ($($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!("page/", $name)))),*]
    };
}

const FILES: &[(&str, &str)] = files![
    "api.js",
    "base.css",
    "board.css",
    "board.js",
    "buttons.js",
    "changes.js",
    "charts.js",
    "dialog.js",
    "dialogs.css",
    "dom.js",
    "fleet.js",
    "format.js",
    "health.js",
    "lists.js",
    "lookup.js",
    "main.js",
    "pointer.js",
    "records.js",
    "state.js",
    "summary.js",
    "traffic.js",
];

/// Only tags with this response's nonce may load a script or a style. A module passes the nonce on
/// to what it imports.
pub fn index(status: u16) -> HttpResponse {
    let nonce = format!("{:032x}", rand::random::<u128>());
    let policy = format!(
        "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; connect-src 'self'; img-src data:; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    );
    let html = include_str!("page/index.html").replace("NONCE", &nonce);
    let mut response = typed(status, "text/html; charset=utf-8", html);
    response.headers_mut().extend(
        HeaderValue::try_from(policy).map(|value| (header::CONTENT_SECURITY_POLICY, value)),
    );
    response
}

pub fn file(path: &str) -> HttpResponse {
    let wanted = path.strip_prefix(FILES_PATH);
    let Some((name, text)) = FILES.iter().find(|(name, _)| Some(*name) == wanted) else {
        return failure(404, "the dashboard has no such file");
    };
    let content_type = if name.ends_with(".css") {
        "text/css; charset=utf-8"
    } else {
        "text/javascript; charset=utf-8"
    };
    typed(200, content_type, (*text).into())
}
