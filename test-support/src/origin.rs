//! A small origin that counts the requests that reach it.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use axum::handler::Handler;
use axum::http::{HeaderMap, HeaderName, StatusCode, Uri};
use axum::middleware::map_request;
use axum::serve::ListenerExt;
use tokio::runtime::Runtime;

/// These request headers tell the origin how to respond.
pub(crate) const STATUS: &str = "x-origin-status";
pub(crate) const DELAY: &str = "x-origin-delay-ms";
pub(crate) const ECHO: &str = "x-origin-header-";

/// Stops when dropped.
pub struct Origin {
    pub address: SocketAddr,
    received: Arc<AtomicUsize>,
    _runtime: Runtime,
}

impl Origin {
    /// Starts an origin that echoes each request's target, such as `/a?b=1`, as the body.
    pub fn start() -> Origin {
        Origin::serve(respond)
    }

    /// Starts a server with another handler, to stand in for a keys endpoint or an RLS server.
    pub fn serve<T: 'static>(handler: impl Handler<T, ()>) -> Origin {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        let listener =
            runtime.block_on(tokio::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0))).unwrap();
        let address = listener.local_addr().unwrap();
        let received = Arc::new(AtomicUsize::new(0));
        let counter = Arc::clone(&received);
        let app = Router::new().fallback(handler).layer(map_request(move |request: Request| {
            counter.fetch_add(1, Ordering::Relaxed);
            std::future::ready(request)
        }));
        let listener = listener.tap_io(|socket| _ = socket.set_nodelay(true));
        runtime.spawn(axum::serve(listener, app).into_future());
        Origin { address, received, _runtime: runtime }
    }

    pub fn received(&self) -> usize {
        self.received.load(Ordering::Relaxed)
    }
}

pub(crate) async fn respond(target: Uri, request: HeaderMap) -> (StatusCode, HeaderMap, String) {
    let number = |name| request.get(name)?.to_str().ok()?.parse::<u16>().ok();
    if let Some(milliseconds) = number(DELAY) {
        tokio::time::sleep(Duration::from_millis(milliseconds.into())).await;
    }
    let echoed = request.iter().filter_map(|(name, value)| {
        Some((HeaderName::try_from(name.as_str().strip_prefix(ECHO)?).ok()?, value.clone()))
    });
    (
        StatusCode::from_u16(number(STATUS).unwrap_or(200)).unwrap(),
        echoed.collect(),
        target.to_string(),
    )
}
