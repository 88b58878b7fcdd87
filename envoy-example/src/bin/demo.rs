//! `make demo`: a flood against real Envoy. Takes the path of the `levee` binary.

use std::net::SocketAddr;
use std::process::Command;
use std::time::Duration;

use levee_envoy_example::{Connection, Origin, Process, envoy_program, free_address, send};
use levee_host_test::{Request, Response};

const POLICY_FILE: &str = "envoy-example/levee.json";
const FLOOD: usize = 5_000;
const PAGES: usize = 20;

fn main() {
    let levee = std::env::args().nth(1).expect("usage: demo PATH_OF_LEVEE");
    flood(&levee);
}

fn flood(levee: &str) {
    let (origin, proxy) = (Origin::start(), free_address());
    let mut command = Command::new(levee);
    command.args(["run", "--config", POLICY_FILE, "--upstream", &origin.address.to_string()]);
    let mut running = Process::start(
        command.args(["--listen", &proxy.to_string()]).env("ENVOY", envoy_program()),
    );
    running.wait_for("listening on", 1);
    println!("Envoy is running levee.wasm with {POLICY_FILE}, before a small origin.");
    println!("127.0.0.66 floods it while 127.0.1.7 browses.\n");

    let visitor = std::thread::spawn(move || browse(proxy));
    let request = Request::get("/").from("127.0.0.66");
    let mut connection = Connection::open(proxy, request.peer);
    let flood: Vec<Response> = (0..FLOOD).map(|_| connection.send(&request)).collect();
    let pages = visitor.join().unwrap();

    println!("                 sent   answered 200   refused 429");
    for (who, answers) in [("flooder", &flood), ("visitor", &pages)] {
        println!(
            "  {who:<10}{:>9}{:>15}{:>14}",
            answers.len(),
            count(answers, 200),
            count(answers, 429)
        );
    }
    println!(
        "\nThe origin received {} of {} requests. The flooder was told:\n",
        origin.received(),
        FLOOD + PAGES
    );
    show(flood.iter().find(|answer| answer.status == 429).expect("the flood should be refused"));
    assert_eq!(count(&pages, 200), PAGES, "the visitor should not be refused");
    println!("The visitor was untouched: all {PAGES} of its requests were answered.");
}

fn browse(proxy: SocketAddr) -> Vec<Response> {
    let visit = |page| {
        std::thread::sleep(Duration::from_millis(15));
        send(proxy, &Request::get(format!("/page/{page}")).from("127.0.1.7"))
    };
    (0..PAGES).map(visit).collect()
}

fn count(answers: &[Response], status: u16) -> usize {
    answers.iter().filter(|answer| answer.status == status).count()
}

fn show(answer: &Response) {
    println!("  HTTP/1.1 {}", answer.status);
    answer.headers.iter().for_each(|(name, value)| println!("  {name}: {value}"));
    println!("\n  {}\n", answer.body);
}
