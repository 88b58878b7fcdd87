//! Plays a storm over HTTP/1.1, in real time.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::Body;
use axum::http::HeaderMap;
use levee_host_test::OriginQueue;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::{Arrival, CALLERS, Case, STREAM_LASTS, Tally, arrivals};
use crate::Origin;

/// The idle connections to one proxy.
type Pool = Arc<Mutex<Vec<TcpStream>>>;

/// Starts an origin that takes its capacity, and the work for each request, from the request's headers.
pub fn start_origin() -> Origin {
    let (queue, started) = (Arc::new(Mutex::new(OriginQueue::default())), Instant::now());
    Origin::serve(move |headers: HeaderMap| async move {
        let number = |name| headers[name].to_str().unwrap().parse::<u64>().unwrap();
        let (workers, work) =
            (number("x-workers") as usize, Duration::from_micros(number("x-work")));
        let takes = queue.lock().unwrap().add(workers, work, started.elapsed());
        sleep(takes).await;
        if number("x-stream") == 0 {
            return Body::empty();
        }
        Body::from_stream(futures_util::stream::once(async {
            sleep(STREAM_LASTS).await;
            Ok::<_, Infallible>("end")
        }))
    })
}

/// Returns a tally for each phase. `proxies` lead to an origin from [`start_origin`].
pub fn play_over_http(case: &Case, proxies: &[SocketAddr], seed: u64) -> Vec<Tally> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        let pools: Vec<Pool> = proxies.iter().map(|_| Pool::default()).collect();
        let (began, mut requests) = (Instant::now(), Vec::new());
        for arrival in arrivals(case, seed) {
            sleep_until(began + arrival.at).await;
            let (pool, workers) =
                (Arc::clone(&pools[arrival.proxy]), case.phases[arrival.phase].workers);
            let request = send(arrival, workers, proxies[arrival.proxy], pool);
            requests.push((arrival, tokio::spawn(timeout(case.patience, request))));
        }
        let mut tallies = vec![Tally::default(); case.phases.len()];
        for (arrival, request) in requests {
            tallies[arrival.phase].add(arrival.caller, request.await.unwrap().ok().flatten());
        }
        tallies
    })
}

/// Returns the time to the response's headers, if the origin has served the request.
async fn send(arrival: Arrival, workers: usize, proxy: SocketAddr, pool: Pool) -> Option<Duration> {
    let started = Instant::now();
    let idle = pool.lock().unwrap().pop();
    let mut socket = match idle {
        Some(socket) => socket,
        None => TcpStream::connect(proxy).await.unwrap(),
    };
    let head = format!(
        "GET / HTTP/1.1\r\nhost: example.com\r\nx-api-key: {}\r\nx-workers: {workers}\r\nx-work: {}\r\nx-stream: {}\r\n\r\n",
        CALLERS[arrival.caller],
        arrival.work.as_micros(),
        u8::from(arrival.is_stream)
    );
    socket.write_all(head.as_bytes()).await.ok()?;
    let mut bytes = Vec::with_capacity(1_024);
    let (status, length) = loop {
        socket.read_buf(&mut bytes).await.ok().filter(|read| *read > 0)?;
        if let Some(parsed) = status_and_length(&bytes) {
            break parsed;
        }
    };
    let latency = started.elapsed();
    if length == Some(bytes.len()) {
        pool.lock().unwrap().push(socket);
    } else if length.is_none() {
        // The client stays for the rest of a stream.
        tokio::spawn(async move {
            sleep(STREAM_LASTS).await;
            drop(socket);
        });
    }
    (status == 200).then_some(latency)
}

/// `None` until the head is whole. The length is that of the whole response, unless it is a stream.
fn status_and_length(bytes: &[u8]) -> Option<(u16, Option<usize>)> {
    let mut headers = [httparse::EMPTY_HEADER; 32];
    let mut response = httparse::Response::new(&mut headers);
    let httparse::Status::Complete(head) = response.parse(bytes).unwrap() else { return None };
    let body = response.headers.iter().find(|header| header.name == "content-length");
    let body = body.map(|header| str::from_utf8(header.value).unwrap().parse::<usize>().unwrap());
    Some((response.code?, body.map(|body| head + body)))
}
