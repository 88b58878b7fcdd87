//! A closed loop of keep-alive connections: each sends its next request when it has an answer.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Instant;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::runtime::Runtime;
use tokio::task::{JoinSet, LocalSet};

use crate::traffic::Traffic;

pub struct Load {
    runtime: Runtime,
    connections: Vec<TcpStream>,
    traffic: Traffic,
    sent: u32,
}

impl Load {
    pub fn connect(server: SocketAddr, connections: usize, traffic: Traffic) -> Load {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let connections = (0..connections)
            .map(|_| runtime.block_on(TcpStream::connect(server)).unwrap())
            .collect();
        Load { runtime, connections, traffic, sent: 0 }
    }

    /// Returns each request's latency in microseconds.
    pub fn send(&mut self, requests: u32) -> Vec<f64> {
        let (next, end, traffic) =
            (Rc::new(Cell::new(self.sent)), self.sent + requests, self.traffic);
        self.sent = end;
        let latencies = Rc::new(RefCell::new(Vec::new()));
        let idle = std::mem::take(&mut self.connections);
        self.connections = LocalSet::new().block_on(&self.runtime, async {
            let mut loops = JoinSet::new();
            for mut connection in idle {
                let (next, latencies) = (Rc::clone(&next), Rc::clone(&latencies));
                loops.spawn_local(async move {
                    let mut bytes = Vec::with_capacity(4096);
                    while next.get() < end {
                        bytes.clear();
                        traffic.write(next.replace(next.get() + 1), &mut bytes);
                        let start = Instant::now();
                        assert_eq!(exchange(&mut connection, &mut bytes).await, traffic.status);
                        latencies.borrow_mut().push(start.elapsed().as_secs_f64() * 1e6);
                    }
                    connection
                });
            }
            loops.join_all().await
        });
        latencies.take()
    }
}

/// Sends `bytes`, reads the answer into them, and returns its status.
async fn exchange(connection: &mut TcpStream, bytes: &mut Vec<u8>) -> u16 {
    connection.write_all(bytes).await.unwrap();
    bytes.clear();
    loop {
        assert!(connection.read_buf(bytes).await.unwrap() > 0, "the connection closed");
        let mut headers = [httparse::EMPTY_HEADER; 24];
        let mut answer = httparse::Response::new(&mut headers);
        if let httparse::Status::Complete(head) = answer.parse(bytes).unwrap() {
            let length = answer.headers.iter().find(|header| header.name == "content-length");
            let length: usize =
                length.map_or(0, |length| str::from_utf8(length.value).unwrap().parse().unwrap());
            let is_chunked = answer.headers.iter().any(|header| header.name == "transfer-encoding");
            if bytes.len() >= head + length && (!is_chunked || bytes.ends_with(b"\r\n0\r\n\r\n")) {
                return answer.code.unwrap();
            }
        }
    }
}
