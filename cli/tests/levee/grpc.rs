//! gRPC calls through real Envoy, to an HTTP/2 origin that sends trailers.

use std::net::{Ipv4Addr, SocketAddr};

use axum::body::Bytes;
use axum::http::{HeaderMap, HeaderName, HeaderValue, Request, Response};
use h2::RecvStream;
use h2::server::SendResponse;
use levee_test_support::wait_until;
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;

use crate::rig::{Limiter, Site};

const EMPTY_MESSAGE: Bytes = Bytes::from_static(&[0; 5]);
const RESOURCE_EXHAUSTED: &str = "8";

/// The origin ends each call as its method's name says.
async fn respond(request: Request<RecvStream>, mut responder: SendResponse<Bytes>) {
    let head = Response::builder().header("content-type", "application/grpc");
    let method = request.uri().path().rsplit('/').next().unwrap();
    if method == "FailAtOnce" {
        responder.send_response(head.header("grpc-status", "16").body(()).unwrap(), true).unwrap();
        return;
    }
    let mut stream = responder.send_response(head.body(()).unwrap(), false).unwrap();
    stream.send_data(EMPTY_MESSAGE, method == "EndWithoutCode").unwrap();
    let code = match method {
        "Succeed" => "0",
        "Fail" => "16",
        "Hang" => return drop(std::future::poll_fn(|context| stream.poll_reset(context)).await),
        _ => return,
    };
    let trailers = [("grpc-status", code), ("x-cost", "5")]
        .map(|(name, value)| (HeaderName::from_static(name), HeaderValue::from_static(value)));
    stream.send_trailers(trailers.into_iter().collect()).unwrap();
}

async fn serve(listener: TcpListener) {
    while let Ok((socket, _)) = listener.accept().await {
        tokio::spawn(async {
            let mut connection = h2::server::handshake(socket).await.unwrap();
            while let Some(Ok((request, responder))) = connection.accept().await {
                tokio::spawn(respond(request, responder));
            }
        });
    }
}

/// Returns the trailers, or the headers if there are none. A call that hangs is cancelled after its first message.
async fn call(proxy: SocketAddr, path: &str) -> HeaderMap {
    let socket = TcpStream::connect(proxy).await.unwrap();
    let (mut client, connection) = h2::client::handshake(socket).await.unwrap();
    tokio::spawn(connection);
    let request = Request::post(format!("http://example.com{path}"))
        .header("content-type", "application/grpc")
        .header("te", "trailers");
    let (response, mut upload) = client.send_request(request.body(()).unwrap(), false).unwrap();
    // A refusal can close the stream before the message has been sent, and its response still arrives.
    let _ = upload.send_data(EMPTY_MESSAGE, true);
    let (head, mut body) = response.await.unwrap().into_parts();
    while let Some(message) = body.data().await {
        message.unwrap();
        if path.ends_with("/Hang") {
            return head.headers;
        }
    }
    body.trailers().await.unwrap().unwrap_or(head.headers)
}

#[test]
fn codes_and_costs_are_read_from_trailers_in_both_scopes() {
    let policies = ["proxy", "central"].map(|scope| {
        format!(
            r#"{{"name": "failures-{scope}", "route": "/{scope}.Auth/*", "scope": "{scope}", "limit": 4,
                 "window": "366d", "count": {{"grpc_status": "UNAUTHENTICATED", "reserve": false}}}},
               {{"name": "tokens-{scope}", "route": "/{scope}.Model/*", "scope": "{scope}", "limit": 10,
                 "window": "366d", "cost": {{"response_header": "x-cost"}}}}"#
        )
    });
    let policy =
        format!(r#"{{"central": {{"timeout": "10s"}}, "policies": [{}]}}"#, policies.join(","));
    let runtime = Runtime::new().unwrap();
    let listener = runtime.block_on(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))).unwrap();
    let origin = listener.local_addr().unwrap();
    runtime.spawn(serve(listener));
    let limiter = Limiter::start(&policy);
    let options = format!("--limiter {} --upstream {origin}", limiter.address);
    let site = Site::exported_with(&options, &policy, 1, |yaml, _| yaml);
    let code = |path: String| {
        let fields = runtime.block_on(call(site.address, &path));
        assert!(!fields.contains_key("x-cost"), "{path}");
        fields.get("grpc-status").map_or("none", |code| code.to_str().unwrap()).to_owned()
    };
    for scope in ["proxy", "central"] {
        let login = |method| code(format!("/{scope}.Auth/{method}"));
        assert_eq!(["Succeed"; 6].map(login), ["0"; 6], "{scope}");
        let failures = ["Fail", "FailAtOnce", "EndWithoutCode", "Hang"];
        assert_eq!(failures.map(login), ["16", "16", "none", "none"], "{scope}");
        wait_until("all four are counted", || login("Succeed") == RESOURCE_EXHAUSTED);
        site.wait_for_counter(&format!("levee.policy.failures-{scope}.counted"), 4);

        let costly = [(); 3].map(|()| code(format!("/{scope}.Model/Succeed")));
        assert_eq!(costly, ["0", "0", RESOURCE_EXHAUSTED], "{scope}");
    }
}
