//! A closed loop of keep-alive connections: each sends its next request when it has an answer.

use std::cell::{Cell, RefCell};
use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr};
use std::rc::Rc;
use std::time::Instant;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::runtime::Runtime;
use tokio::task::{JoinSet, LocalSet};

/// Who sends which request, by its number in the run.
#[derive(Clone, Copy)]
pub struct Traffic {
    pub clients: u32,
    /// With none, requests carry no API key.
    pub keys: u32,
    /// What every answer must be, so that a filter which did nothing shows.
    pub status: u16,
}

impl Traffic {
    fn write(&self, number: u32, out: &mut Vec<u8>) {
        // A large prime stride visits every client and key once before any comes again.
        let pick = |among: u32| (u64::from(number) * 2_147_483_647 % u64::from(among)) as u32;
        let client = Ipv4Addr::from_bits(0x2000_0000 + pick(self.clients));
        let head = "host: api.example.com\r\nuser-agent: levee-bench\r\naccept: */*";
        write!(
            out,
            "GET /api/v1/search?q={number} HTTP/1.1\r\n{head}\r\nx-forwarded-for: {client}\r\n"
        )
        .unwrap();
        if self.keys > 0 {
            write!(out, "x-api-key: {}\r\n", api_key(pick(self.keys))).unwrap();
        }
        out.extend(b"\r\n");
    }
}

pub fn api_key(number: u32) -> String {
    format!("key-{number:028}")
}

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
            if bytes.len() >= head + length {
                return answer.code.unwrap();
            }
        }
    }
}
