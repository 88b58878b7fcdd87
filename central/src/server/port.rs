//! Takes connections on one port, and serves HTTP or gRPC on them.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::Either;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use hyper_util::server::graceful::{GracefulShutdown, Watcher};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use super::{Guard, PATIENCE, Service, Threads, Tls, admin, grpc, routes};

/// Longer than the hour after which Envoy closes an idle connection by default, so that
/// no call meets a connection that is just being closed from here.
const IDLE: Duration = Duration::from_secs(3_700);

/// Envoy may open this many on a new connection before it hears of a limit, and any over it would fail.
const MAX_STREAMS: u32 = 1_024;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    Levee,
    /// Unless it is open, a caller needs the token or a client certificate.
    Rls {
        is_open: bool,
    },
    Admin(Guard),
}

pub struct Port {
    pub listener: std::net::TcpListener,
    pub tls: Option<Tls>,
    pub protocol: Protocol,
}

impl Port {
    /// Serves until the sender of `stop` is dropped, and then answers the calls that are open.
    pub(super) fn open(
        self,
        service: Arc<Service>,
        threads: Arc<Threads>,
        mut stop: watch::Receiver<()>,
    ) -> std::io::Result<impl Future<Output = ()>> {
        let Port { listener, tls, protocol } = self;
        listener.set_nonblocking(true)?;
        let listener = TcpListener::from_std(listener)?;
        Ok(async move {
            let connections = GracefulShutdown::new();
            loop {
                let accepted = tokio::select! {
                    _ = stop.changed() => break,
                    accepted = listener.accept() => accepted,
                };
                match accepted.and_then(|(stream, _)| stream.into_std()) {
                    Ok(stream) => {
                        threads.pick().spawn(greet(
                            stream,
                            tls.clone(),
                            protocol,
                            Arc::clone(&service),
                            connections.watcher(),
                        ));
                    }
                    Err(error) => {
                        // Most likely the process is out of files, which only time can mend.
                        log::warn!("cannot accept a connection: {error}");
                        tokio::time::sleep(Duration::from_secs(1)).await;
                    }
                }
            }
            drop(listener);
            let _ = tokio::time::timeout(PATIENCE, connections.shutdown()).await;
        })
    }
}

async fn greet(
    stream: std::net::TcpStream,
    tls: Option<Tls>,
    protocol: Protocol,
    service: Arc<Service>,
    watcher: Watcher,
) {
    let Ok(stream) = TcpStream::from_std(stream) else { return };
    let _ = stream.set_nodelay(true);
    let Some(tls) = tls else { return serve(stream, protocol, service, watcher).await };
    if let Ok(Ok(stream)) = tokio::time::timeout(PATIENCE, tls.acceptor.accept(stream)).await {
        // The handshake has verified any certificate that is there.
        let is_certified = stream.get_ref().1.peer_certificates().is_some();
        let protocol = if is_certified && matches!(protocol, Protocol::Rls { .. }) {
            Protocol::Rls { is_open: true }
        } else {
            protocol
        };
        serve(stream, protocol, service, watcher).await;
    }
}

async fn serve(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    protocol: Protocol,
    service: Arc<Service>,
    watcher: Watcher,
) {
    let mut http = Builder::new(TokioExecutor::new());
    // Proxies have no use for the date, and would parse it for each call.
    let is_dated = matches!(protocol, Protocol::Admin(_));
    http.http1().timer(TokioTimer::new()).header_read_timeout(IDLE).auto_date_header(is_dated);
    http.http2().auto_date_header(is_dated).max_concurrent_streams(MAX_STREAMS);
    let answer = service_fn(move |request| {
        let service = Arc::clone(&service);
        async move {
            Ok::<_, Infallible>(match protocol {
                // Boxed, since HTTP/2 copies the whole future into a task for each call.
                Protocol::Levee => {
                    Box::pin(routes::answer(service, request)).await.map(Either::Left)
                }
                Protocol::Rls { is_open } => grpc::answer(&service, request, is_open).await,
                Protocol::Admin(guard) => {
                    Box::pin(admin::answer(service, request, guard)).await.map(Either::Left)
                }
            })
        }
    });
    // A connection that breaks is the proxy's to notice.
    let _ = watcher.watch(http.serve_connection(TokioIo::new(stream), answer).into_owned()).await;
}
