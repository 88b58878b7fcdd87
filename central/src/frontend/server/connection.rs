//! Serves HTTP or gRPC on one connection.

use std::net::IpAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use http_body_util::Either;
use hyper::body::Incoming;
use hyper::header::{AUTHORIZATION, CONNECTION, HeaderValue};
use hyper::service::service_fn;
use hyper::{Request, Response, Version};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto::Builder;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::watch;

use super::lent_stream::LentStream;
use super::peer::{Admission, Peer};
use super::{Protocol, Tls};
use crate::frontend::rls::grpc;
use crate::frontend::service::Service;
use crate::frontend::{admin, http, proxies};

/// Envoy may open this many on a new connection before it hears of a limit, and any over it would fail.
const MAX_STREAMS: u32 = 1_024;
/// The admin port allows few streams, since each may hold a whole page of metrics, which needs no
/// token.
const MAX_ADMIN_STREAMS: u32 = 8;
const MAX_HEAD_BYTES: u32 = 16 << 10;
/// A browser also sends the cookies of whatever else is served from the same host.
const MAX_ADMIN_HEAD_BYTES: u32 = 64 << 10;

/// A limiter that stops writes this on each HTTP/1 connection before closing it. A busy proxy can send a
/// call before it notices the close, and with no response it could not tell whether that was carried out.
/// This tells it that the call was not. On a connection with no call, Envoy ignores a 408.
const NO_MORE_CALLS: &[u8] =
    b"HTTP/1.1 408 Request Timeout\r\nconnection: close\r\ncontent-length: 0\r\n\r\n";

#[derive(PartialEq, Eq)]
enum Closing {
    Plain,
    /// The other end may be about to send a call.
    WithNotice,
}

pub struct Connection {
    pub peer: Arc<Peer>,
    pub address: IpAddr,
    pub protocol: Protocol,
    pub service: Arc<Service>,
    /// Changes when the limiter stops. The port waits until this has been dropped.
    pub stop: watch::Receiver<()>,
}

impl Connection {
    pub async fn run(self, stream: std::net::TcpStream, tls: Option<Tls>) {
        let peer = Arc::clone(&self.peer);
        tokio::select! {
            biased;
            () = self.shake_hands_and_serve(stream, tls) => {}
            () = peer.must_close() => {}
        }
    }

    async fn shake_hands_and_serve(mut self, stream: std::net::TcpStream, tls: Option<Tls>) {
        let Ok(stream) = TcpStream::from_std(stream) else { return };
        let _ = stream.set_nodelay(true);
        let Some(tls) = tls else { return self.serve(stream).await };
        let Ok(stream) = tls.acceptor().accept(stream).await else { return };
        // The handshake has verified any certificate that is there.
        let is_certified = stream.get_ref().1.peer_certificates().is_some();
        if let Protocol::Rls { is_open } = &mut self.protocol {
            *is_open |= is_certified;
        }
        self.serve(stream).await;
    }

    async fn serve(self, stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) {
        let (lent, take_back) = LentStream::new(stream);
        let closing = self.serve_requests(lent).await;
        let Some(mut stream) = take_back() else { return };
        // A connection that breaks is the proxy's to notice.
        if closing == Closing::WithNotice {
            let _ = stream.write_all(NO_MORE_CALLS).await;
        }
        let _ = stream.shutdown().await;
    }

    async fn serve_requests(
        &self,
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) -> Closing {
        let Connection { peer, address, protocol, service, stop } = self;
        let (builder, mut stop) = (builder(protocol), stop.clone());
        let is_http2 = AtomicBool::new(false);
        let handler = service_fn(|request| {
            is_http2.store(request.version() == Version::HTTP_2, Ordering::Relaxed);
            let admission = peer.admit(|| authenticates(service, protocol, &request));
            respond(Arc::clone(service), protocol.clone(), *address, request, admission)
        });
        let mut serving = pin!(builder.serve_connection(TokioIo::new(stream), handler));
        let is_stopping = tokio::select! {
            biased;
            _ = serving.as_mut() => return Closing::Plain,
            _ = stop.changed() => true,
            () = peer.should_drain() => false,
        };
        serving.as_mut().graceful_shutdown();
        // Hyper gives an error for a connection that has had no request yet.
        let has_responded_to_all = serving.await.is_ok() || !peer.is_authenticated();
        let may_carry_calls =
            matches!(protocol, Protocol::Levee) && !is_http2.load(Ordering::Relaxed);
        if is_stopping && may_carry_calls && has_responded_to_all {
            Closing::WithNotice
        } else {
            Closing::Plain
        }
    }
}

fn builder(protocol: &Protocol) -> Builder<TokioExecutor> {
    let is_admin = matches!(protocol, Protocol::Admin(_));
    let (head_bytes, streams) = if is_admin {
        (MAX_ADMIN_HEAD_BYTES, MAX_ADMIN_STREAMS)
    } else {
        (MAX_HEAD_BYTES, MAX_STREAMS)
    };
    let mut builder = Builder::new(TokioExecutor::new());
    // Proxies have no use for the date, and would parse it for each call.
    builder.http1().auto_date_header(is_admin).max_buf_size(head_bytes as usize);
    builder
        .http2()
        .auto_date_header(is_admin)
        .max_header_list_size(head_bytes)
        .max_concurrent_streams(streams);
    builder
}

/// Whether a request marks its connection as authenticated. That only lets the connection stay
/// longer: each front end still checks each request.
fn authenticates(service: &Service, protocol: &Protocol, request: &Request<Incoming>) -> bool {
    let credentials = http::header(request, AUTHORIZATION);
    match protocol {
        Protocol::Rls { is_open: true } => request.uri().path() == levee::wire::rls::PATH,
        Protocol::Rls { .. } | Protocol::Levee => service.limiter().authorize(credentials).is_ok(),
        Protocol::Admin(guard) => matches!(guard.check(credentials), admin::SignIn::Accepted(_)),
    }
}

/// Passes a request to the port's front end. An error resets the stream.
async fn respond(
    service: Arc<Service>,
    protocol: Protocol,
    peer: IpAddr,
    request: Request<Incoming>,
    admission: Admission,
) -> Result<Response<Either<grpc::Body, admin::Body>>, &'static str> {
    if admission == Admission::CutOff {
        return Err("too many requests without the token");
    }
    let version = request.version();
    let mut response = match protocol {
        // Boxed, since HTTP/2 copies the whole future into a task for each call.
        Protocol::Levee => {
            let response = Box::pin(proxies::respond(service, request)).await;
            response.map(|body| Either::Left(Either::Left(body)))
        }
        Protocol::Rls { is_open } => {
            grpc::respond(&service, request, is_open).await.map(Either::Left)
        }
        Protocol::Admin(guard) => {
            Box::pin(admin::respond(service, request, &guard, peer)).await.map(Either::Right)
        }
    };
    // HTTP/2 says the same with GOAWAY.
    if admission == Admission::ServeAndClose && version < Version::HTTP_2 {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    Ok(response)
}
