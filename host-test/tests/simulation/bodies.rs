//! A fourth world, for what is read from bodies and WebSockets, and for overage, conditions and live rules.
//! Every body is cut into pieces at random.

use std::collections::BTreeMap;
use std::time::Duration;

use levee::wire::live::{Effect, Target};
use levee_host_test::{Chunk, Harness, Outage, Request, Response, Setup, frame};
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;
use serde_json::json;

use crate::{ensure, millis};

const KEYS: &str = r#"{"keys": [{"key": "k", "account": "acme", "tier": "pro"}], "accounts": {"acme": {"billing_day": 20}}}"#;
/// The policies that bill the account, each on a route of its own name.
const BILLED: [&str; 4] = ["events", "points", "tokens", "messages"];
const ATTACKER: &str = "203.0.113.9";
/// Its block ends a second after it has reached every worker.
const SUSPECT: &str = "203.0.113.10";
/// How long a live rule may take to reach every worker.
const RULE_DELAY: Duration = Duration::from_secs(5);

#[derive(Debug)]
struct Setting {
    proxies: usize,
    workers: usize,
    holds_headers: bool,
    /// For each user name.
    logins: usize,
    /// The limit of each billed policy, and also the overage of `events`.
    limit: u64,
    /// Whether workers crash, the limiter goes away and clients leave. Only endings and bytes are then checked.
    is_stormy: bool,
}

struct Sent {
    policy: &'static str,
    /// What it should cost. For a login, the number of its user.
    units: u64,
    request: Request,
    response: Response,
}

struct World {
    setting: Setting,
    fleet: Harness,
    random: Pcg64Mcg,
}

pub fn simulate(seed: u64) {
    let mut random = Pcg64Mcg::seed_from_u64(seed);
    let setting = Setting {
        proxies: random.random_range(1..3),
        workers: random.random_range(1..3),
        holds_headers: random.random(),
        logins: random.random_range(1..5),
        limit: *[12, 30, 200, 5_000].choose(&mut random).unwrap(),
        is_stormy: seed.is_multiple_of(3),
    };
    let setup = Setup::new(file(&setting, 0)).keys(KEYS).seed(seed).live_rules();
    let setup = setup.proxies(setting.proxies).workers(setting.workers);
    let setup = setup.allow_on_headers_stop_iteration(setting.holds_headers);
    let mut fleet = setup.swap_conflicts(random.random_range(0.0..0.3)).start().unwrap();
    fleet.set_delay(millis(0)..=millis(2));
    let mut world = World { setting, fleet, random };
    if let Err(fault) = world.live() {
        panic!("seed {seed}: {fault}\n{:?}", world.setting);
    }
}

/// Versions differ in nothing that should matter.
fn file(setting: &Setting, version: usize) -> String {
    let mut policies = vec![
        json!({"cost": {"items": "body:events"}}),
        json!({"cost": {"graphql": true}}),
        json!({"cost": {"llm": "tokens"}}),
        json!({"unit": "websocket_message"}),
    ];
    for (policy, name) in policies.iter_mut().zip(BILLED) {
        (policy["name"], policy["route"]) = (name.into(), format!("/{name}/*").into());
        (policy["tier"], policy["limit"]) = ("*".into(), limit_of(name, setting).into());
        policy["window"] = "billing_month".into();
    }
    // The mark of overage is a header, so it needs headers that wait for the body.
    policies[0]["overage"] = overage(setting).into();
    policies.extend([
        json!({"name": "logins", "route": "/logins", "scope": "central", "key": "body:user.name", "limit": setting.logins, "window": "1d"}),
        json!({"name": "bots", "when": {"header:user-agent": "*bot*"}, "unless": {"query:team": "ours"}, "action": "deny"}),
    ]);
    json!({"exempt": format!("10.0.0.{version}"), "policies": policies}).to_string()
}

/// A call to a model that is larger than the whole limit would never be tried.
fn limit_of(policy: &str, setting: &Setting) -> u64 {
    if policy == "tokens" { setting.limit.max(30) } else { setting.limit }
}

fn overage(setting: &Setting) -> u64 {
    if setting.holds_headers { setting.limit } else { 0 }
}

impl World {
    fn live(&mut self) -> Result<(), String> {
        let (mut open, mut messages) = (Vec::new(), 0);
        self.block(ATTACKER, Duration::from_secs(3_600));
        for spell in 1..8 {
            self.disturb(spell);
            messages += self.chat()?;
            for _ in 0..self.random.random_range(1..15) {
                let sent = self.draw();
                open.push((self.fleet.begin(&sent.request), sent));
                self.fleet.advance(millis(self.random.random_range(0..20)));
            }
        }
        self.fleet.set_outage(None);
        let finish = |(ticket, sent)| Sent { response: self.fleet.finish(ticket), ..sent };
        let sent: Vec<Sent> = open.into_iter().map(finish).collect();
        self.block(SUSPECT, RULE_DELAY + millis(1_000));
        self.fleet.advance(RULE_DELAY);
        sent.iter().try_for_each(|sent| self.check_ending(sent))?;
        self.check_denials()?;
        self.check_block_ends()?;
        if self.setting.is_stormy {
            return Ok(());
        }
        self.check_logins(&sent)?;
        self.check_bill(&sent, messages)
    }

    fn block(&mut self, address: &str, lasts: Duration) {
        let target = Target::Network(format!("{address}/32").parse().unwrap());
        self.fleet.add_rule(Effect::Block(target), lasts);
    }

    fn disturb(&mut self, spell: usize) {
        let World { setting, fleet, random } = self;
        match random.random_range(0..8) {
            0 => fleet.reload(file(setting, spell)).unwrap(),
            _ if !setting.is_stormy => {}
            1 => fleet.crash_worker(0, random.random_range(0..setting.workers)),
            2 | 3 => fleet.set_outage(Outage::ALL.choose(random).copied()),
            _ => fleet.set_outage(None),
        }
    }

    fn draw(&mut self) -> Sent {
        let size = self.random.random_range(1..10);
        let (policy, units, mut request) = match self.random.random_range(0..4) {
            0 => ("logins", size % 3, self.login(size % 3)),
            1 => (
                "events",
                size,
                post("/events/all", &json!({"events": vec!["[,]"; size as usize]}).to_string()),
            ),
            2 => {
                let query = "query($n: Int) { me { ...own } } fragment own on User { items(first: $n) { nodes { id } } }";
                (
                    "points",
                    1 + size,
                    post(
                        "/points/query",
                        &json!({"query": query, "variables": {"n": size}}).to_string(),
                    ),
                )
            }
            _ => ("tokens", 1 + size, completion(size)),
        };
        request.body = self.cut(&whole(&request.body));
        request.origin_body = self.cut(&whole(&request.origin_body));
        request.patience = (self.setting.is_stormy && self.random.random_bool(0.2))
            .then(|| millis(self.random.random_range(1..100)));
        Sent { policy, units, request, response: Response::default() }
    }

    /// One user's name, in one of the ways that a form can send it.
    fn login(&mut self, user: u64) -> Request {
        let part = "content-disposition: form-data; name=\"user[name]\"";
        let (content_type, body) = match self.random.random_range(0..3) {
            0 => ("application/json", format!(r#"{{"user": {{"name": "\u0041nn{user}"}}}}"#)),
            1 => ("application/x-www-form-urlencoded", format!("x=1&user%5Bname%5D=ANN{user}")),
            _ => (
                "multipart/form-data; boundary=b",
                format!("--b\r\n{part}\r\n\r\nann{user}\r\n--b--\r\n"),
            ),
        };
        Request::post("/logins", body).header("content-type", content_type)
    }

    fn cut(&mut self, mut bytes: &[u8]) -> Vec<Chunk> {
        let longest = *[3, 40, 1_000].choose(&mut self.random).unwrap();
        let mut chunks = Vec::new();
        while !bytes.is_empty() {
            let (piece, rest) =
                bytes.split_at(self.random.random_range(1..=longest).min(bytes.len()));
            chunks
                .push(Chunk { after: millis(self.random.random_range(0..2)), bytes: piece.into() });
            bytes = rest;
        }
        chunks
    }

    /// Sends some messages on a new socket, and returns how many reach the origin.
    fn chat(&mut self) -> Result<u64, String> {
        let socket = self.fleet.open_socket(Request::websocket("/messages/live").key("k"));
        let socket = socket.map_err(|response| format!("a handshake got {response:?}"))?;
        let fragments = [
            frame::from_client(frame::TEXT, "a"),
            frame::from_client(frame::FIN | frame::PING, ""),
            frame::from_client(frame::FIN | frame::CONTINUATION, "b"),
        ];
        let long = frame::message(vec![0x81; self.random.random_range(120..400)]);
        let kinds = [frame::message("hello"), long, fragments.concat()];
        let count = self.random.random_range(0..8);
        let bytes: Vec<u8> =
            (0..count).flat_map(|_| kinds.choose(&mut self.random).unwrap().clone()).collect();
        for chunk in self.cut(&bytes) {
            self.fleet.client_sends(&socket, chunk.bytes);
            self.fleet.advance(chunk.after);
        }
        self.fleet.advance(millis(200));
        let was_closed = socket.close_at_origin() == Some(1008);
        ensure(was_closed || socket.at_origin() == bytes, || "a socket's bytes changed".into())?;
        self.fleet.disconnect(&socket);
        Ok(socket.messages_at_origin() as u64)
    }

    /// A request goes on whole or is refused by its own policy, and a response comes back as it was sent.
    fn check_ending(&self, sent: &Sent) -> Result<(), String> {
        let Sent { policy, request, response, .. } = sent;
        let at_origin = response.received.as_ref().map_or(&[][..], |received| &received.body);
        let is_right = match response.status {
            0 => self.setting.is_stormy,
            200 if self.setting.is_stormy
                && response.chunks.concat() != whole(&request.origin_body) =>
            {
                whole(&request.origin_body).starts_with(&response.chunks.concat())
            }
            200 => {
                at_origin == whole(&request.body)
                    && response.chunks.concat() == whole(&request.origin_body)
            }
            429 => at_origin.is_empty() && response.policy.as_deref() == Some(policy),
            _ => false,
        };
        ensure(is_right, || format!("a wrong ending: {request:?}\n{response:?}"))
    }

    fn check_denials(&mut self) -> Result<(), String> {
        let bot = |path| Request::get(path).header("user-agent", "A-Bot/2");
        let requests =
            [Request::get("/").from(ATTACKER), bot("/"), bot("/?team=ours"), Request::get("/")];
        let statuses = requests.map(|request| self.fleet.send(request).status);
        ensure(statuses == [403, 403, 200, 200], || format!("denials gave {statuses:?}"))
    }

    /// A proxy ends a rule by itself, without the limiter.
    fn check_block_ends(&mut self) -> Result<(), String> {
        let request = Request::get("/").from(SUSPECT);
        let during = self.fleet.send(&request).status;
        self.fleet.set_outage(Some(Outage::Refused));
        self.fleet.advance(millis(1_100));
        let statuses = [during, self.fleet.send(&request).status];
        ensure(statuses == [403, 200], || format!("a block that ends gave {statuses:?}"))
    }

    fn check_logins(&self, sent: &[Sent]) -> Result<(), String> {
        let mut by_user: BTreeMap<u64, Vec<bool>> = BTreeMap::new();
        for login in sent.iter().filter(|sent| sent.policy == "logins") {
            by_user.entry(login.units).or_default().push(login.response.forwarded);
        }
        by_user.into_iter().try_for_each(|(user, tries)| {
            let admitted = tries.iter().filter(|is_admitted| **is_admitted).count();
            ensure(admitted == tries.len().min(self.setting.logins), || {
                format!("user {user} got {admitted} of {} logins", tries.len())
            })
        })
    }

    /// The bill is what the origin served. It stays within the limit, and the rest is marked and billed as overage.
    fn check_bill(&self, sent: &[Sent], messages: u64) -> Result<(), String> {
        for policy in BILLED {
            let limit = limit_of(policy, &self.setting);
            let served =
                sent.iter().filter(|sent| sent.policy == policy && sent.response.forwarded);
            let units = if policy == "messages" {
                messages
            } else {
                served.clone().map(|sent| sent.units).sum()
            };
            let periods = self.fleet.billed("acme", policy);
            let used: u64 = periods.iter().map(|period| period.used()).sum();
            let over: u64 = periods.iter().map(|period| period.overage()).sum();
            let most = if policy == "events" { limit + overage(&self.setting) } else { limit };
            ensure(used == units && used <= most && over == used.saturating_sub(limit), || {
                format!("{policy} served {units}, and billed {used} with {over} of overage")
            })?;
            let (marked, unmarked): (Vec<&Sent>, Vec<&Sent>) =
                served.partition(|sent| sent.response.overage == [policy]);
            let within: u64 = unmarked.iter().map(|sent| sent.units).sum();
            // The first marked request is the first that did not fit.
            let was_needed = marked.iter().any(|sent| within + sent.units > limit);
            let is_right = within <= limit && (marked.is_empty() || was_needed);
            ensure(is_right, || format!("{policy} marked all but {within} units of {used}"))?;
            let billing_day = periods.iter().all(|period| period.month() == Some((2026, 12)));
            ensure(billing_day, || {
                format!("{policy} has a period that did not begin on December 20")
            })?;
        }
        Ok(())
    }
}

fn whole(chunks: &[Chunk]) -> Vec<u8> {
    chunks.iter().flat_map(|chunk| chunk.bytes.clone()).collect()
}

fn post(path: &str, body: &str) -> Request {
    Request::post(path, body).header("content-type", "application/json").key("k")
}

/// A streamed call that uses one token of input, and this many of output.
fn completion(output: u64) -> Request {
    let call = json!({"max_tokens": output, "stream": true, "stream_options": {"include_usage": true}, "messages": []});
    let text = json!({"choices": [{"delta": {"content": "\"usage\": é"}}], "usage": null});
    let usage = json!({"choices": [], "usage": {"prompt_tokens": 1, "completion_tokens": output}});
    let request = post("/tokens/chat/completions", &call.to_string());
    let events = format!("data: {text}\r\n\r\ndata: {usage}\n\ndata: [DONE]\n\n");
    request.origin_header("content-type", "text/event-stream").origin_body(events)
}
