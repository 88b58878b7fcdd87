//! `make demo`: a flood, plan limits, a burst and a budget of tokens, in real Envoy. Takes the path of the `levee` binary.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use levee_host_test::{Request, Response};
use levee_test_support::live::{
    ADMIN_TOKEN, LONGEST_RUN, Live, SCRAPER_ADDRESSES, SCRAPER_AGENT, start_levee as start,
};
use levee_test_support::{Burst, Connection, Origin, send};
use nix::sys::signal::Signal;

const POLICY_FILE: &str = "envoy-example/levee.json";
const PLANS_FILE: &str = "envoy-example/plans.json";
const LLM_FILE: &str = "envoy-example/llm.json";
const FLOOD: usize = 5_000;
const PAGES: usize = 20;

const BURST_ADDRESSES: usize = 5;
/// This is within the file's limit for an address, so that every request reaches the plans.
const BURST_PER_ADDRESS: usize = 1_000;
/// The free plan's limit and burst.
const FREE_ALLOWANCE: usize = 25;
const PRO_REQUESTS: usize = 100;

/// The dashboard needs some earlier traffic to show that the scraper's share has grown.
const BEFORE_SCRAPER: Duration = Duration::from_secs(40);

fn main() {
    let levee = PathBuf::from(std::env::args().nth(1).expect("usage: demo PATH_OF_LEVEE [--live]"));
    if std::env::args().any(|argument| argument == "--live") {
        return stay_up(&levee);
    }
    println!("\n1. A flood stops at the edge\n");
    flood(&levee);
    println!("\n2. Plan limits hold across a fleet\n");
    plans(&levee);
    println!("3. A burst without keys is refused while a customer is served\n");
    burst(&levee);
    println!("4. A budget of tokens holds for a language model's streams\n");
    streams(&levee);
    println!("`make demo LIVE=1` stays up under traffic, and shows the dashboard.");
}

fn stay_up(levee: &Path) {
    let live = Live::start(levee);
    let (admin, proxy) = (live.admin, live.proxies[0].1);
    println!("\nTwo Envoys and a limiter run test-support/live.json, under made-up traffic.\n");
    println!("  The dashboard:     http://{admin}/#token={ADMIN_TOKEN}");
    println!(
        "  In a terminal:     LEVEE_ADMIN_TOKEN={ADMIN_TOKEN} {} top --admin {admin}",
        levee.display()
    );
    println!("  A customer's view: curl -H 'x-api-key: demo-pro-key' http://{proxy}/usage");
    println!("\nA scraper joins in {} seconds.", BEFORE_SCRAPER.as_secs());
    println!("Press Ctrl-C to stop. It stops by itself after half an hour.");
    live.under_traffic(|| {
        std::thread::sleep(BEFORE_SCRAPER);
        suggest_stopping_the_scraper(&live);
        live.under_scraper(|| std::thread::sleep(LONGEST_RUN - BEFORE_SCRAPER));
    });
}

fn suggest_stopping_the_scraper(live: &Live) {
    println!(
        "\nThe scraper has started. It uses {SCRAPER_ADDRESSES} addresses, so no limit catches it. Try this:\n"
    );
    println!(
        "  1. On the dashboard, look under \"User agents\" for the one whose share is growing."
    );
    println!(
        "  2. Press Block beside it. The dialog says how many recent requests the rule matches."
    );
    println!(
        "  3. Confirm, and watch \"Denied\" rise. Within five seconds both proxies answer 403:"
    );
    for (_, proxy) in &live.proxies {
        println!("       curl -i -A {SCRAPER_AGENT} http://{proxy}/");
    }
    println!("  4. Press Remove under \"Live rules\" to let it back in.");
}

fn plans(levee: &Path) {
    let origin = Origin::start();
    let (mut limiter, central) = start(
        levee,
        &format!("serve --config {PLANS_FILE} --keys envoy-example/keys.json --store memory"),
    );
    let proxies = [(); 2].map(|()| {
        start(
            levee,
            &format!("run --config {PLANS_FILE} --upstream {} --limiter {central}", origin.address),
        )
    });
    println!("Two Envoys share one limiter, with {PLANS_FILE}. Requests go to each in turn.");
    println!("The free plan allows 20 an hour and a burst of 5.\n");
    let report = |who: &str, times: usize, request: Request| {
        let responses: Vec<Response> =
            proxies.iter().cycle().take(times).map(|(_, proxy)| send(*proxy, &request)).collect();
        println!(
            "  {who:<10}{times:>9}{:>15}{:>14}{:>13}",
            count(&responses, 200),
            count(&responses, 429),
            count(&responses, 503)
        );
    };
    let search = |key| Request::get("/api/search").key(key);
    let everyone = || {
        println!("                 sent   answered 200   refused 429   closed 503");
        report("free key", 40, search("demo-free-key"));
        report("pro key", 40, search("demo-pro-key"));
        report("login", 2, Request::get("/login"));
    };
    everyone();
    limiter.stop(Signal::SIGKILL);
    println!(
        "\nThe limiter is killed. Each Envoy goes on with the plans alone, and login fails closed.\n"
    );
    everyone();
    println!();
}

fn burst(levee: &Path) {
    let origin = Origin::start();
    let options = format!("--config {PLANS_FILE} --keys envoy-example/keys.json --store memory");
    let (envoy, proxy) =
        start(levee, &format!("run {options} --workers 1 --upstream {}", origin.address));
    println!("One worker of Envoy runs {PLANS_FILE}. {BURST_ADDRESSES} addresses each send");
    println!(
        "{BURST_PER_ADDRESS} requests at once over HTTP/2, with no key, and get the free plan.\n"
    );

    let search = Request::get("/api/search");
    let pro_search = search.clone().key("demo-pro-key").from("127.0.1.7");
    let mut customer = Connection::open(proxy, pro_search.peer);
    let mut pro = vec![customer.send(&pro_search)];
    let mut burst = Burst::to(proxy);
    for number in 1..=BURST_ADDRESSES {
        burst.send_http2(BURST_PER_ADDRESS, &search.clone().from(&format!("127.0.3.{number}")));
        pro.push(customer.send(&pro_search));
    }
    pro.resize_with(PRO_REQUESTS, || customer.send(&pro_search));
    let keyless = burst.responses();

    show_counts([("no key", &keyless), ("pro key", &pro)]);
    let admitted = count(&keyless, 200);
    assert_eq!(admitted + count(&keyless, 429), BURST_ADDRESSES * BURST_PER_ADDRESS);
    // If a busy machine makes the limiter late, the proxy may grant an allowance of its own as well.
    assert!(admitted <= 2 * BURST_ADDRESSES * FREE_ALLOWANCE, "the burst should be refused");
    assert_eq!(count(&pro, 200), PRO_REQUESTS, "the customer should not be refused");
    assert_eq!(origin.received(), admitted + PRO_REQUESTS);
    assert!(!envoy.has_logged_a_trap(), "the module should not trap");
    println!(
        "\nEvery request was answered, and all {PRO_REQUESTS} with the pro key were served.\n"
    );
}

fn streams(levee: &Path) {
    let origin = Origin::model();
    let (_envoy, proxy) =
        start(levee, &format!("run --config {LLM_FILE} --upstream {}", origin.address));
    println!(
        "{LLM_FILE} allows each API key 3,000 tokens a day. The origin stands in for a model,"
    );
    println!("and streams 1,000 tokens for each call. The client asks for no usage.\n");

    let call =
        r#"{"model": "gpt-4o", "stream": true, "messages": [{"role": "user", "content": "Hi"}]}"#;
    let call =
        Request::post("/v1/chat/completions", call).header("authorization", "Bearer demo-key");
    let mut responses = Vec::new();
    println!("  call   status   tokens streamed   tokens left");
    for number in 1..=4 {
        let response = send(proxy, &call);
        let streamed = response.body.matches(r#""content""#).count();
        let listing = Request::get("/v1/models").header("authorization", "Bearer demo-key");
        let left = send(proxy, &listing).number("x-ratelimit-remaining").unwrap_or(0);
        println!("  {number:>4}{:>9}{streamed:>18}{left:>14}", response.status);
        responses.push(response);
    }
    let refusal = responses.iter().find(|response| response.status == 429);
    let refusal = refusal.expect("the budget should run out");
    println!(
        "\nThe SDK is told that its budget is spent, and not to retry:\n\n  {}\n",
        refusal.body
    );
}

fn flood(levee: &Path) {
    let origin = Origin::start();
    let (_envoy, proxy) =
        start(levee, &format!("run --config {POLICY_FILE} --upstream {}", origin.address));
    println!("Envoy is running levee.wasm with {POLICY_FILE}, before a small origin.");
    println!("127.0.0.66 floods it while 127.0.1.7 browses.\n");

    let visitor = std::thread::spawn(move || browse(proxy));
    let request = Request::get("/").from("127.0.0.66");
    let mut connection = Connection::open(proxy, request.peer);
    let flood: Vec<Response> = (0..FLOOD).map(|_| connection.send(&request)).collect();
    let pages = visitor.join().unwrap();

    show_counts([("flooder", &flood), ("visitor", &pages)]);
    println!(
        "\nThe origin received {} of {} requests. The flooder was told:\n",
        origin.received(),
        FLOOD + PAGES
    );
    show(
        flood.iter().find(|response| response.status == 429).expect("the flood should be refused"),
    );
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

fn count(responses: &[Response], status: u16) -> usize {
    responses.iter().filter(|response| response.status == status).count()
}

fn show_counts(clients: [(&str, &[Response]); 2]) {
    println!("                 sent   answered 200   refused 429");
    for (who, responses) in clients {
        println!(
            "  {who:<10}{:>9}{:>15}{:>14}",
            responses.len(),
            count(responses, 200),
            count(responses, 429)
        );
    }
}

fn show(response: &Response) {
    println!("  HTTP/1.1 {}", response.status);
    response.headers.iter().for_each(|(name, value)| println!("  {name}: {value}"));
    println!("\n  {}\n", response.body);
}
