//! Two Envoys and a limiter under a mix of made-up traffic, for the dashboard and the metrics.

use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use levee_host_test::Request;

use crate::{Connection, Origin, Process, TOKEN, connect, envoy_program, free_address};

/// The demo's admin token. It is no secret, as the admin port is on loopback and its data is made up.
pub const ADMIN_TOKEN: &str = "demo";
pub const LONGEST_RUN: Duration = Duration::from_secs(1_800);
pub const SCRAPER_AGENT: &str = "PriceHarvester/2.1";
pub const SCRAPER_ADDRESSES: usize = 200;

const BROWSERS: [&str; 2] = [
    "Mozilla/5.0 (X11; Linux x86_64; rv:140.0) Gecko/20100101 Firefox/140.0",
    "Mozilla/5.0 (Windows NT 10.0; Win64; x64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/140.0.0.0 Safari/537.36",
];

/// Starts `levee` in the checkout with these arguments, and a free address to listen on.
pub fn start_levee(levee: &Path, arguments: &str) -> (Process, SocketAddr) {
    let (mut command, address) = (Command::new(levee.canonicalize().unwrap()), free_address());
    command.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."));
    command.args(format!("{arguments} --listen {address}").split(' '));
    command
        .env("ENVOY", envoy_program())
        .env("LEVEE_TOKEN", TOKEN)
        .env("LEVEE_ADMIN_TOKEN", ADMIN_TOKEN);
    let mut process = Process::start(&mut command);
    process.wait_for("listening on", 1);
    (process, address)
}

pub struct Live {
    pub proxies: [(Process, SocketAddr); 2],
    pub envoy_admins: [SocketAddr; 2],
    pub limiter: Process,
    pub admin: SocketAddr,
    _origin: Origin,
}

impl Live {
    pub fn start(levee: &Path) -> Live {
        let (origin, admin, config) =
            (Origin::start(), free_address(), "--config test-support/live.json");
        let (limiter, central) = start_levee(
            levee,
            &format!(
                "serve {config} --keys envoy-example/keys.json --store memory --admin {admin}"
            ),
        );
        let envoy_admins = [(); 2].map(|()| free_address());
        let proxies = envoy_admins.map(|envoy_admin| {
            let options = format!(
                "--upstream {} --limiter {central} --envoy-admin {envoy_admin}",
                origin.address
            );
            start_levee(levee, &format!("run {config} --workers 1 {options}"))
        });
        Live { proxies, envoy_admins, limiter, admin, _origin: origin }
    }

    /// Sends the usual mix of traffic for as long as `meanwhile` runs, up to [`LONGEST_RUN`].
    pub fn under_traffic<T>(&self, meanwhile: impl FnOnce() -> T) -> T {
        let sender = |(number, (request, rate)): (usize, (Request, Rate))| {
            // Opened now, as a blocked address could open none later.
            let mut connection = Connection::open(self.proxies[number % 2].1, request.peer);
            (move || drop(connection.send(&request)), rate)
        };
        repeat(clients().into_iter().enumerate().map(sender), meanwhile)
    }

    /// Adds a scraper for as long as `meanwhile` runs. Each of its addresses stays under every
    /// limit and they share no network, so only its user agent gives it away.
    pub fn under_scraper<T>(&self, meanwhile: impl FnOnce() -> T) -> T {
        let sender = |proxy: SocketAddr| {
            let mut sent = 0;
            let send = move || {
                sent += 1;
                scrape(proxy, sent);
            };
            (send, (|_| 75) as Rate)
        };
        repeat(self.proxies.iter().map(|(_, proxy)| sender(*proxy)), meanwhile)
    }
}

/// Calls each sender at its rate, on a thread of its own, until `meanwhile` returns or panics.
pub(crate) fn repeat<T>(
    senders: impl Iterator<Item = (impl FnMut() + Send, Rate)>,
    meanwhile: impl FnOnce() -> T,
) -> T {
    struct End<'a>(&'a AtomicBool);
    impl Drop for End<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let (is_over, began) = (&AtomicBool::new(false), Instant::now());
    std::thread::scope(|threads| {
        let _end = End(is_over);
        for (mut send, rate) in senders {
            threads.spawn(move || {
                while !is_over.load(Ordering::Relaxed) && began.elapsed() < LONGEST_RUN {
                    send();
                    std::thread::sleep(Duration::from_secs(1) / rate(began.elapsed().as_secs()));
                }
            });
        }
        meanwhile()
    })
}

/// Sends the scraper's request with this number, from the next of its addresses.
fn scrape(proxy: SocketAddr, number: usize) {
    let address = IpAddr::from([127, 1, (number % SCRAPER_ADDRESSES) as u8, 9]);
    let request = format!(
        "GET /products/{number} HTTP/1.1\r\nhost: example.com\r\nuser-agent: {SCRAPER_AGENT}\r\n\
         connection: close\r\n\r\n"
    );
    let mut stream = connect(proxy, Some(address));
    // The proxy closes the connections of an address that an operator has blocked.
    let _ = stream.write_all(request.as_bytes()).and_then(|()| stream.read_to_end(&mut Vec::new()));
}

/// Takes the seconds since the run began, and returns a client's requests a second.
pub(crate) type Rate = fn(u64) -> u32;

fn clients() -> Vec<(Request, Rate)> {
    let get = |path, from: &str, agent| Request::get(path).from(from).header("user-agent", agent);
    let search = |key, from| get("/api/search", from, "shop-sdk/3.4").key(key);
    let flood = get("/", "127.0.0.66", "Go-http-client/1.1");
    let mut clients: Vec<(Request, Rate)> = vec![
        (flood, |second| if second % 60 < 25 { 100 } else { 60 }),
        (get("/login", "127.0.0.99", "python-requests/2.32").origin_status(401), |_| 5),
        (get("/page/all", "127.0.0.77", "curl/8.14"), |_| 12),
        (search("demo-pro-key", "127.0.2.1"), |second| 15 + (second % 40).abs_diff(20) as u32 / 2),
        (search("demo-free-key", "127.0.2.2"), |second| if second % 90 < 50 { 25 } else { 1 }),
        (search("demo-initech-key", "127.0.2.3"), |second| if second < 8 { 25 } else { 1 }),
    ];
    for number in 1..=4 {
        clients.push((get("/", &format!("127.0.1.{number}"), BROWSERS[number % 2]), |_| 3));
    }
    clients
}
