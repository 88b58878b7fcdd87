//! `envoy-example/company.json` in real Envoy, with two limiters on Valkey, and an origin that keeps its own bill.

mod origin;
pub mod traffic;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

pub use self::origin::Bill;
use self::origin::BillingOrigin;
use crate::live::ADMIN_TOKEN;
use crate::{Envoy, Process, TOKEN, Valkey, free_address, insert_before};

const POLICY: &str = include_str!("../../../envoy-example/company.json");
const KEYS: &str = include_str!("../../../envoy-example/company-keys.json");
/// The account whose usage is compared with the origin's bill, and its key.
const ACCOUNT: &str = "acme";
const KEY: &str = "demo-pro-key";

pub struct Company {
    pub envoy: Envoy,
    pub address: SocketAddr,
    pub limiters: [Limiter; 2],
    pub valkey: Valkey,
    origin: BillingOrigin,
    commands: Commands,
}

pub struct Limiter {
    pub process: Process,
    admin: SocketAddr,
    arguments: String,
}

/// Runs `levee` in the folder that has the company's files.
struct Commands {
    levee: PathBuf,
    folder: TempDir,
}

impl Company {
    pub fn start(levee: &Path, is_native: bool) -> Company {
        let commands =
            Commands { levee: levee.canonicalize().unwrap(), folder: TempDir::new().unwrap() };
        commands.write("levee.json", &policy(0));
        commands.write("keys.json", KEYS);
        // With an append-only file, a Valkey that is killed forgets nothing.
        let valkey = Valkey::start("save \"\"\nappendonly yes");
        let replicas = [(); 2].map(|()| free_address());
        let limiters = replicas.map(|address| {
            let (admin, store) = (free_address(), valkey.url());
            // Strangers fill the store up to its budget, so a soak has to reach that early to see a leak.
            let arguments = format!(
                "serve --config levee.json --keys keys.json --store {store} --listen {address} --admin {admin} \
                 --max-anonymous-counters 10000"
            );
            Limiter { process: commands.serve(&arguments), admin, arguments }
        });

        let (origin, address, admin) = (BillingOrigin::start(), free_address(), free_address());
        let (export, native) = if is_native {
            ("export native --output liblevee.so", "--native")
        } else {
            ("export module --output levee.wasm", "")
        };
        commands.run(export);
        let yaml = commands.run(&format!(
            "export envoy {native} --config levee.json --reload-dir live --listen {address} --envoy-admin {admin} \
             --upstream {} --limiter {} --limiter {}",
            origin.address(),
            replicas[0],
            replicas[1]
        ));
        commands.write("envoy.yaml", &with_sockets_at(origin.socket_address(), &yaml));
        let envoy = Envoy::start(commands.folder.path(), Path::new("envoy.yaml"), admin, 2);
        Company { envoy, address, limiters, valkey, origin, commands }
    }

    /// Gives Envoy and both limiters a file that differs from the last in one limit that nobody reaches.
    pub fn reload(&self, version: u64) {
        self.commands.write("levee.json", &policy(version));
        self.commands.run("apply --config levee.json --reload-dir live");
    }

    /// Call this once the limiter's process has been stopped.
    pub fn start_limiter_again(&mut self, index: usize) {
        self.limiters[index].process = self.commands.serve(&self.limiters[index].arguments);
    }

    /// Runs a command against the first limiter's admin port.
    pub fn admin(&self, arguments: &str) -> String {
        self.commands.run(&format!("{arguments} --admin {}", self.limiters[0].admin))
    }

    /// What the origin has served to the account.
    pub fn served(&self) -> Bill {
        self.origin.bill()
    }

    /// What `levee export usage` says that the account has used, in this month and the last. A billing
    /// month can have begun in either.
    pub fn exported(&self) -> Bill {
        let this_month = jiff::tz::TimeZone::UTC.to_datetime(jiff::Timestamp::now()).date();
        let last_month = this_month.first_of_month().yesterday().unwrap();
        let mut bill = Bill::new();
        for month in [last_month, this_month] {
            let period = &month.to_string()[..7];
            let json = self.admin(&format!("export usage --period {period} --format json"));
            let rows: Vec<Value> = serde_json::from_str(&json).unwrap();
            for row in rows.iter().filter(|row| row["account"] == ACCOUNT) {
                let scale = if row["is_money"] == true { 1e6 } else { 1.0 };
                let used = (row["used"].as_f64().unwrap() * scale).round() as u64;
                *bill.entry(row["policy"].as_str().unwrap().into()).or_default() += used;
            }
        }
        bill
    }
}

/// Loopback stands in for the load balancer, so that requests can name any client.
fn policy(version: u64) -> String {
    let network_limit = format!("\"limit\": {}", 8_000 + version % 7);
    POLICY.replace("10.0.0.0/16", "127.0.0.1").replace("\"limit\": 8000", &network_limit)
}

fn with_sockets_at(origin: SocketAddr, yaml: &str) -> String {
    let route = "- { match: { path: /live }, route: { cluster: sockets, timeout: 0s } }";
    let address = format!("{{ address: {}, port_value: {} }}", origin.ip(), origin.port());
    let endpoints = format!(
        "[{{ lb_endpoints: [{{ endpoint: {{ address: {{ socket_address: {address} }} }} }}] }}]"
    );
    let cluster = format!(
        "- {{ name: sockets, load_assignment: {{ cluster_name: sockets, endpoints: {endpoints} }} }}"
    );
    insert_before(&insert_before(yaml, "- match:", route), "- name: origin_grpc", &cluster)
}

impl Commands {
    fn write(&self, name: &str, text: &str) {
        std::fs::write(self.folder.path().join(name), text).unwrap();
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(&self.levee);
        command.current_dir(&self.folder).args(arguments.split_whitespace());
        command.env("LEVEE_TOKEN", TOKEN).env("LEVEE_ADMIN_TOKEN", ADMIN_TOKEN);
        command
    }

    fn run(&self, arguments: &str) -> String {
        let output = self.command(arguments).output().unwrap();
        let error = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "levee {arguments}: {error}");
        String::from_utf8(output.stdout).unwrap()
    }

    fn serve(&self, arguments: &str) -> Process {
        let mut process = Process::start(&mut self.command(arguments));
        process.wait_for("listening on", 1);
        process
    }
}
