//! Real Valkey servers: alone, under Sentinel, and as a cluster.

use std::net::SocketAddr;
use std::process::Command;

use nix::sys::signal::Signal;
use redis::{FromRedisValue, RedisResult};
use tempfile::TempDir;

use crate::process::installed;
use crate::{Process, free_address, wait_until};

const SLOTS: usize = 16_384;

pub struct Valkey {
    pub process: Process,
    pub address: SocketAddr,
    arguments: Vec<String>,
    folder: TempDir,
}

impl Valkey {
    /// Starts a server. `settings` are lines of its config file, in which `PORT` stands for its port.
    pub fn start(settings: &str) -> Valkey {
        Valkey::start_with(settings, &[])
    }

    /// Like [`Valkey::start`], with more options on the server's command line.
    pub fn start_with(settings: &str, options: &[&str]) -> Valkey {
        let (folder, address) = (TempDir::new().unwrap(), free_address());
        let file = format!("bind 127.0.0.1\nport PORT\n{settings}\n")
            .replace("PORT", &address.port().to_string());
        std::fs::write(folder.path().join("valkey.conf"), file).unwrap();
        let arguments: Vec<String> =
            ["valkey.conf"].iter().chain(options).map(ToString::to_string).collect();
        Valkey { process: Valkey::spawn(&folder, &arguments, address), address, arguments, folder }
    }

    fn spawn(folder: &TempDir, arguments: &[String], address: SocketAddr) -> Process {
        let process =
            Process::start(Command::new(installed("valkey")).args(arguments).current_dir(folder));
        wait_until("Valkey listens", || std::net::TcpStream::connect(address).is_ok());
        process
    }

    pub fn kill(&mut self) {
        self.process.stop(Signal::SIGKILL);
    }

    pub fn start_again(&mut self) {
        self.process = Valkey::spawn(&self.folder, &self.arguments, self.address);
    }

    pub fn url(&self) -> String {
        format!("redis://{}", self.address)
    }

    /// Runs a command, whose arguments are separated by spaces, and returns the reply.
    #[track_caller]
    pub fn ask<T: FromRedisValue>(&self, command: &str) -> T {
        self.try_ask(command).unwrap_or_else(|error| panic!("{command}: {error}"))
    }

    pub fn try_ask<T: FromRedisValue>(&self, command: &str) -> RedisResult<T> {
        let words: Vec<&str> = command.split(' ').collect();
        redis::Cmd::new().arg(words).query(&mut redis::Client::open(self.url())?.get_connection()?)
    }

    /// A number from `INFO`.
    pub fn stat(&self, name: &str) -> f64 {
        let info: String = self.ask("INFO everything");
        info.lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(':')?.parse().ok())
            .unwrap()
    }

    /// A primary, its replica, and a sentinel that knows them as `main`.
    pub fn with_sentinel() -> [Valkey; 3] {
        let primary = Valkey::start("repl-diskless-sync-delay 0");
        let port = primary.address.port();
        let replica = Valkey::start(&format!("replicaof 127.0.0.1 {port}"));
        replica.wait_until_following();
        let settings = format!(
            "sentinel monitor main 127.0.0.1 {port} 1\nsentinel down-after-milliseconds main 1000\nsentinel failover-timeout main 3000"
        );
        let mut sentinel = Valkey::start_with(&settings, &["--sentinel"]);
        sentinel.process.wait_for("+slave", 1);
        [primary, replica, sentinel]
    }

    /// Three primaries with a third of the hash slots each.
    pub fn cluster() -> [Valkey; 3] {
        let started = [(); 3].map(|()| Valkey::cluster_node());
        let buses = started.each_ref().map(|(_, bus)| *bus);
        let nodes = started.map(|(node, _)| node);
        for (index, node) in nodes.iter().enumerate() {
            node.ask::<()>(&format!(
                "CLUSTER ADDSLOTSRANGE {} {}",
                SLOTS * index / 3,
                SLOTS * (index + 1) / 3 - 1
            ));
            node.ask::<()>(&format!("CLUSTER SET-CONFIG-EPOCH {}", index + 1));
        }
        for (index, node) in nodes.iter().enumerate() {
            let next = (index + 1) % 3;
            node.ask::<()>(&format!(
                "CLUSTER MEET 127.0.0.1 {} {}",
                nodes[next].address.port(),
                buses[next]
            ));
        }
        let is_ready = |info: String| {
            info.contains("cluster_state:ok") && info.contains("cluster_slots_ok:16384")
        };
        wait_until("the cluster has formed", || {
            nodes.iter().all(|node| is_ready(node.ask("CLUSTER INFO")))
        });
        nodes
    }

    /// Adds a replica of this node to its cluster.
    pub fn add_cluster_replica(&self) -> Valkey {
        let (replica, bus) = Valkey::cluster_node();
        self.ask::<()>(&format!("CLUSTER MEET 127.0.0.1 {} {bus}", replica.address.port()));
        let follow = format!("CLUSTER REPLICATE {}", self.ask::<String>("CLUSTER MYID"));
        wait_until("it knows its primary", || replica.try_ask::<()>(&follow).is_ok());
        replica.wait_until_following();
        replica
    }

    /// Starts a node that has joined no cluster yet. Returns it, and the port of its cluster bus.
    fn cluster_node() -> (Valkey, u16) {
        let bus = free_address().port();
        let settings = format!(
            "cluster-enabled yes\ncluster-port {bus}\ncluster-require-full-coverage no\nrepl-diskless-sync-delay 0"
        );
        (Valkey::start(&settings), bus)
    }

    fn wait_until_following(&self) {
        wait_until("the replica follows", || {
            self.ask::<String>("INFO replication").contains("link_status:up")
        });
    }

    /// The names of the counters that it holds.
    pub fn counters(&self) -> Vec<String> {
        self.ask::<Vec<String>>("KEYS *")
            .into_iter()
            .filter(|name| !name.contains(":probe:") && !name.contains(":board"))
            .filter(|name| !name.contains(":index1:") && !name.contains(":set1:"))
            .filter(|name| !name.contains(":ledger1:"))
            .collect()
    }
}
