//! A client that reconnects over TLS for each request: closed at accept by Levee, or given a 429
//! by `local_ratelimit`.

use std::io::{Read, Write};
use std::net::SocketAddr;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use levee_test_support::connect;
use serde_json::{Value, json};
use tokio_rustls::rustls::client::Resumption;
use tokio_rustls::rustls::pki_types::CertificateDer;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

use crate::machine::cpu_time;
use crate::proxy::{self, Proxy};
use crate::rounds::quantile;
use crate::{MODULE, edge, judge};

const LISTENER_FILTER: &str = "type.googleapis.com/envoy.extensions.filters.listener.dynamic_modules.v3.DynamicModuleListenerFilter";
const FLOODER: &str = "127.0.0.2";
const ORDINARY: &str = "127.0.0.3";
/// More than the ordinary client sends.
const LIMIT: u32 = 2_000;
const SLICE: u32 = 40;
const FLOODING_THREADS: usize = 8;
/// For each thread, so that both filters meet the same flood: more than Envoy can shake hands with.
const FLOOD_GAP: Duration = Duration::from_millis(4);

struct Client(StreamOwned<ClientConnection, std::net::TcpStream>);

impl Client {
    fn open(tls: &Arc<ClientConfig>, server: SocketAddr, from: &str) -> Client {
        let session =
            ClientConnection::new(Arc::clone(tls), "localhost".try_into().unwrap()).unwrap();
        Client(StreamOwned::new(session, connect(server, from.parse().ok())))
    }

    /// The status, or `None` if the connection was closed. Answers here are one TLS record.
    fn get(&mut self) -> Option<u16> {
        self.0.write_all(b"GET / HTTP/1.1\r\nhost: localhost\r\n\r\n").ok()?;
        let mut answer = [0; 2_048];
        let length = self.0.read(&mut answer).ok()?;
        str::from_utf8(answer[..length].get(9..12)?).ok()?.parse().ok()
    }
}

pub fn run(rounds: usize) {
    println!("\nA client that reconnects over TLS (RSA-2048) for each request");
    let (socket, tls) = certificate();
    let file =
        json!({"policies": [{"name": "flood", "limit": LIMIT, "window": "1d", "penalty": "1d"}]});
    let levee = proxy::wasm("flood", MODULE, &file);
    let mut closing = levee.clone().unwrap();
    closing["typed_config"]["@type"] =
        "type.googleapis.com/envoy.extensions.filters.network.wasm.v3.Wasm".into();
    closing["typed_config"]["config"]["root_id"] = "connections".into();
    closing["typed_config"]["config"]["failure_policy"] = "FAIL_OPEN".into();
    let native = proxy::native_as_written("flood", &file);
    let mut in_listener = native.clone().unwrap();
    in_listener["typed_config"]["@type"] = LISTENER_FILTER.into();
    let filters = [edge::local_ratelimit(LIMIT), levee, native];
    let proxy = Proxy::start_with(&filters, vec![], 1, |index, listener| {
        let chain = &mut listener["filter_chains"][0];
        chain["transport_socket"] = socket.clone();
        match index {
            1 => chain["filters"].as_array_mut().unwrap().insert(0, closing.clone()),
            2 => listener["listener_filters"] = json!([in_listener]),
            _ => {}
        }
    });
    let variants = [
        ("local_ratelimit's 429", proxy.listeners[0], Some(429)),
        ("closed by wasm", proxy.listeners[1], None),
        ("closed natively", proxy.listeners[2], None),
    ];
    for (_, server, _) in variants {
        let mut client = Client::open(&tls, server, FLOODER);
        while client.get() == Some(200) {}
    }

    let mut costs = variants.map(|_| Vec::new());
    for _ in 0..rounds {
        for ((_, server, status), costs) in variants.into_iter().zip(&mut costs) {
            let before = cpu_time(proxy.envoy.process.id());
            (0..SLICE).for_each(|_| assert_eq!(Client::open(&tls, server, FLOODER).get(), status));
            costs.push((cpu_time(proxy.envoy.process.id()) - before) / f64::from(SLICE));
        }
    }
    let costs = costs.map(|mut costs| quantile(&mut costs, 0.5));
    println!("  {:<24}{:>22}{:>32}", "", "µs in Envoy for each", "an ordinary client's p50, p99");
    for ((name, server, _), cost) in variants.into_iter().zip(costs) {
        let [median, tail] = latency_in_flood(&tls, server);
        println!("  {name:<24}{cost:>22.0}{median:>24.0}{tail:>8.0}");
    }
    judge("closing by wasm against the 429", costs[1] / costs[0], 0.125);
    judge("closing natively against the 429", costs[2] / costs[0], 0.05);
}

/// The median and p99 in microseconds, on a connection that is already open.
fn latency_in_flood(tls: &Arc<ClientConfig>, server: SocketAddr) -> [f64; 2] {
    let (mut ordinary, is_over) = (Client::open(tls, server, ORDINARY), AtomicBool::new(false));
    let mut latencies: Vec<f64> = std::thread::scope(|threads| {
        for _ in 0..FLOODING_THREADS {
            threads.spawn(|| {
                let began = Instant::now();
                for sent in (1..20_000).take_while(|_| !is_over.load(Ordering::Relaxed)) {
                    Client::open(tls, server, FLOODER).get();
                    std::thread::sleep((FLOOD_GAP * sent).saturating_sub(began.elapsed()));
                }
            });
        }
        let timed = |_| {
            std::thread::sleep(Duration::from_millis(5));
            let began = Instant::now();
            assert_eq!(ordinary.get(), Some(200));
            began.elapsed().as_secs_f64() * 1e6
        };
        let latencies = (0..LIMIT / 2).map(timed).collect();
        is_over.store(true, Ordering::Relaxed);
        latencies
    });
    [0.5, 0.99].map(|share| quantile(&mut latencies, share))
}

/// Envoy's transport socket, and a client that trusts it and never resumes a session.
fn certificate() -> (Value, Arc<ClientConfig>) {
    let arguments = "req -x509 -newkey rsa:2048 -nodes -keyout - -subj /CN=localhost \
        -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:false";
    let pem = Command::new("openssl")
        .args(arguments.split_whitespace())
        .output()
        .expect("this suite needs openssl")
        .stdout;
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(&pem).unwrap()).unwrap();
    let mut client = ClientConfig::builder_with_provider(levee_central::cryptography())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    client.resumption = Resumption::disabled();
    let inline = json!({"inline_string": String::from_utf8(pem).unwrap()});
    let context = json!({
        "@type": "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.DownstreamTlsContext",
        "common_tls_context": {"tls_certificates": [{"certificate_chain": inline, "private_key": inline}]},
    });
    (json!({"name": "tls", "typed_config": context}), Arc::new(client))
}
