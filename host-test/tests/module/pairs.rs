//! Every pair of a policy's fields either works, or is an error that names one of the two.

use levee_host_test::{Harness, Request, Response, Setup};
use serde_json::{Value, json};

use crate::{KEYS, millis};

const LIMIT: usize = 40;
const SENT: usize = 150;
/// The burst and the overage.
const EXTRA: usize = 10;

/// One way to write one field.
struct Feature {
    own: Value,
    /// Other fields that it cannot do without. `null` removes one of the base policy's.
    needs: Value,
    effect: Effect,
}

/// What a feature does to a flood from one client.
#[derive(Clone, Copy)]
enum Effect {
    None,
    /// It lets `EXTRA` more through.
    Adds,
    /// It lets some through and not all, but another number than the limit.
    Changes,
    Denies,
    /// Requests over the limit are marked, and go on.
    Marks,
    /// A request with this change is not held to the flood's limit.
    Spares(fn(Request) -> Request),
    /// Some response looks like this, unless the other feature only marks.
    Shows(fn(&Response) -> bool),
}

fn features() -> Vec<Feature> {
    use Effect::*;
    let with = |own, needs, effect| Feature { own, needs, effect };
    let alone = |own, effect| with(own, json!({}), effect);
    let (central, plan) = (json!({"scope": "central"}), json!({"tier": "pro"}));
    let fair = json!({"algorithm": "concurrency", "window": null, "key": "global", "scope": "proxy", "max_wait": "150ms"});
    let elsewhere = Spares(|request| replace(request, ":path", "/other"));
    let other_team = Spares(|request| replace(request, "x-team", "b"));
    vec![
        alone(json!({"name": "named"}), None),
        alone(json!({"description": "Why."}), None),
        alone(json!({"route": "/api/{id}"}), elsewhere),
        alone(
            json!({"except_route": "/api/free"}),
            Spares(|request| replace(request, ":path", "/api/free")),
        ),
        alone(json!({"methods": "POST"}), Spares(|request| replace(request, ":method", "PUT"))),
        alone(json!({"hosts": "example.com"}), Spares(|request| request.host("example.org"))),
        alone(json!({"when": {"header:x-team": "a"}}), other_team),
        alone(json!({"when": {"body:user": "ann"}}), Spares(|request| request.body("{}"))),
        alone(json!({"unless": {"header:x-team": "b"}}), other_team),
        alone(json!({"until": "2030-01-01T00:00:00Z"}), None),
        alone(json!({"tier": "pro"}), Spares(|request| replace(request, "x-api-key", "free-1"))),
        alone(json!({"key": "header:x-team"}), other_team),
        alone(json!({"key": "body:user"}), Spares(|request| request.body(body("bob")))),
        alone(json!({"key": "path:id"}), Spares(|request| replace(request, ":path", "/api/b"))),
        alone(json!({"key": "api_key"}), Spares(|request| replace(request, "x-api-key", "free-1"))),
        alone(json!({"key": "global"}), None),
        with(json!({"key": "connection"}), json!({"unit": "websocket_message"}), None),
        alone(json!({"ipv4_prefix": 24}), None),
        alone(json!({"ipv6_prefix": 48}), None),
        with(json!({"ignore_case": true}), json!({"key": "header:x-team"}), None),
        alone(json!({"unit": "websocket_message"}), None),
        alone(json!({"algorithm": "fixed_window"}), None),
        alone(json!({"algorithm": "sliding_counter"}), None),
        alone(json!({"algorithm": "token_bucket"}), None),
        with(json!({"algorithm": "sliding_log"}), central.clone(), None),
        with(json!({"algorithm": "leaky_bucket"}), json!({"burst": EXTRA}), Changes),
        with(json!({"algorithm": "concurrency"}), json!({"window": null}), Changes),
        with(json!({"algorithm": "adaptive"}), json!({"window": null}), Changes),
        alone(json!({"limit": 0}), Denies),
        alone(json!({"window": "month"}), None),
        with(json!({"window": "billing_month"}), plan.clone(), None),
        with(
            json!({"time_zone": "Europe/Paris"}),
            json!({"window": "1d", "scope": "central"}),
            None,
        ),
        alone(json!({"burst": EXTRA}), Adds),
        with(json!({"overage": EXTRA}), plan, Adds),
        with(json!({"ttl": "5s"}), json!({"algorithm": "concurrency", "window": null}), Changes),
        with(json!({"max_wait": "150ms"}), fair.clone(), Changes),
        with(json!({"priority": "pro"}), fair.clone(), Changes),
        with(json!({"fair_by": "header:x-team"}), fair.clone(), Changes),
        with(json!({"weights": {"pro": 4}}), fair, Changes),
        alone(json!({"obey_retry_after": true}), None),
        with(json!({"reputation": {"max_limit": 100}}), central.clone(), None),
        alone(json!({"cost": {"default": 2}}), Changes),
        alone(json!({"cost": {"routes": {"/api/a": 2}}}), Changes),
        alone(json!({"cost": {"items": "body:events"}}), Changes),
        alone(json!({"cost": {"graphql": true}}), Changes),
        alone(json!({"cost": {"llm": "tokens"}}), Changes),
        alone(json!({"cost": {"llm": "money"}}), Changes),
        alone(json!({"cost": {"response_header": "x-cost"}}), Changes),
        alone(
            json!({"penalty": "2h"}),
            Shows(|response| response.number("retry-after") >= Some(7_000)),
        ),
        alone(json!({"count": {"status": 200}}), None),
        alone(json!({"count": {"status": 200, "reserve": false}}), Changes),
        with(json!({"count": {"grpc_status": 16}}), json!({"count": {"status": 200}}), None),
        alone(json!({"count": {"distinct": "query:value"}}), None),
        alone(json!({"action": "tag"}), Marks),
        with(json!({"action": "deny"}), json!({"limit": null, "window": null}), Denies),
        alone(json!({"scope": "proxy"}), None),
        alone(json!({"scope": "central"}), None),
        with(json!({"on_failure": "open"}), central.clone(), None),
        with(json!({"on_failure": "closed"}), central.clone(), None),
        with(json!({"strict": true}), central.clone(), None),
        with(json!({"sync_every": "100ms"}), central, None),
        alone(json!({"mode": "shadow"}), Marks),
        alone(json!({"enforce_percent": 0.01}), Marks),
        alone(
            json!({"advertise": true}),
            Shows(|response| response.forwarded && response.header("x-ratelimit-limit").is_some()),
        ),
        alone(
            json!({"response": {"body": "Not now."}}),
            Shows(|response| response.body == "Not now."),
        ),
    ]
}

fn replace(request: Request, header: &str, value: &str) -> Request {
    request.without(header).header(header, value)
}

/// A body that each of the readers can read.
fn body(user: &str) -> String {
    json!({"user": user, "events": [1, 2], "query": "{ a { b { c } } }", "max_tokens": 1, "messages": []})
        .to_string()
}

fn request(nth: usize) -> Request {
    let usage = json!({"choices": [], "usage": {"prompt_tokens": 1, "completion_tokens": 1}});
    let request = Request::post(format!("/api/a?value={nth}"), body("ann"));
    let request =
        request.header("content-type", "application/json").header("x-team", "a").key("pro");
    request.origin_header("x-cost", "2").origin_body(usage.to_string()).takes(millis(400))
}

/// Later layers win, and the fields of `cost` and `count` add up.
fn policy(features: [&Feature; 2]) -> Value {
    let mut policy = json!({"name": "p", "route": "/api/{id}", "limit": LIMIT, "window": "1h"});
    let [first, second] = features;
    for layer in [&second.needs, &first.needs, &first.own, &second.own] {
        for (field, value) in layer.as_object().unwrap() {
            match (&mut policy[field], value) {
                (Value::Object(old), Value::Object(new)) => old.extend(new.clone()),
                (old, new) => *old = new.clone(),
            }
        }
    }
    policy.as_object_mut().unwrap().retain(|_, value| !value.is_null());
    policy
}

fn start(policy: &Value) -> Result<Harness, String> {
    let free = json!({"name": "plans", "route": "/plans", "tier": ["free", "pro"], "limit": 1, "window": "1m"});
    let mut file = json!({"policies": [policy, free]});
    if policy["cost"]["llm"] == "money" {
        file["prices"] = json!({"*": {"input": 1e6, "output": 1e6}});
    }
    Setup::new(file.to_string()).keys(KEYS).start().map_err(|rejected| rejected.0)
}

fn is_limited(response: &Response) -> bool {
    let is_marked = !response.tags.is_empty() || !response.shadow.is_empty();
    !response.forwarded || is_marked || response.delay > millis(100)
}

/// Floods the policy, and then sends each request that should be spared. Returns the responses to both.
fn flood(proxy: &mut Harness, spared: Vec<Request>) -> [Vec<Response>; 2] {
    let mut send = |request| {
        proxy.advance(millis(5));
        proxy.begin(request)
    };
    let flood: Vec<_> = (0..SENT).map(request).map(&mut send).collect();
    let spared: Vec<_> = spared.into_iter().map(send).collect();
    [flood, spared].map(|tickets| tickets.into_iter().map(|ticket| proxy.finish(ticket)).collect())
}

/// How many messages of a flood reach the origin.
fn flood_socket(proxy: &mut Harness) -> usize {
    let handshake = Request::websocket("/api/a").header("x-team", "a").key("pro");
    let socket = proxy.open_socket(handshake).unwrap();
    proxy.messages_admitted(SENT, &socket)
}

fn check_works(proxy: &mut Harness, policy: &Value, effects: [Effect; 2]) -> Result<(), String> {
    let count = |is_kind: fn(&Effect) -> bool| effects.into_iter().filter(is_kind).count();
    let only_marks = count(|effect| matches!(effect, Effect::Marks)) > 0;
    let extra = EXTRA * count(|effect| matches!(effect, Effect::Adds));
    let expected = if count(|effect| matches!(effect, Effect::Denies)) > 0 {
        extra..=extra
    } else if count(|effect| matches!(effect, Effect::Changes)) > 0 {
        1..=SENT - 1
    } else {
        LIMIT + extra..=LIMIT + extra
    };
    if policy["unit"] == "websocket_message" {
        let (admitted, expected) =
            (flood_socket(proxy), if only_marks { SENT..=SENT } else { expected });
        return expected
            .contains(&admitted)
            .then_some(())
            .ok_or(format!("{admitted} messages got through"));
    }

    let spared = effects.iter().filter_map(|effect| match effect {
        Effect::Spares(change) => Some(change(request(SENT))),
        _ => None,
    });
    let [responses, spared] = flood(proxy, spared.collect());
    let free = responses.iter().filter(|response| !is_limited(response)).count();
    // A block's wait is told to a model's caller only once no call is in flight whose refund could lift it.
    let has_block_on_model = policy["cost"]["llm"].is_string() && policy["penalty"].is_string();
    let further = if has_block_on_model { LIMIT } else { 0 };
    let later: Vec<Response> = (0..further).map(|nth| proxy.send(request(nth))).collect();
    let is_missing = |effect: &Effect| match effect {
        Effect::Shows(shows) => !responses.iter().chain(&later).any(shows),
        _ => false,
    };
    if !expected.contains(&free) {
        Err(format!("{free} requests got through"))
    } else if only_marks && !responses.iter().all(|response| response.forwarded) {
        Err("a request was refused".into())
    } else if !only_marks && free > 0 && effects.iter().any(is_missing) {
        Err("no response shows the feature".into())
    } else if spared.iter().any(is_limited) && policy["limit"] != 0 {
        Err("another client's request was limited".into())
    } else {
        Ok(())
    }
}

fn check_names_a_cause(error: &str, features: [&Feature; 2]) -> Result<(), String> {
    let written = features.map(|feature| format!("{} {}", feature.own, feature.needs)).join(" ");
    let mut words = written.split('"').skip(1).step_by(2);
    words
        .any(|word| error.contains(word))
        .then_some(())
        .ok_or(format!("neither is named in: {error}"))
}

#[test]
fn each_field_has_a_feature_that_works_alone() {
    let features = features();
    for field in levee::config::FIELDS.iter().find(|(object, _)| *object == "policy").unwrap().1 {
        assert!(features.iter().any(|feature| feature.own.get(field).is_some()), "{field}");
    }
    for feature in &features {
        let policy = policy([feature; 2]);
        let works = start(&policy)
            .and_then(|mut proxy| check_works(&mut proxy, &policy, [feature.effect, Effect::None]));
        assert_eq!(works, Ok(()), "{policy}");
    }
}

#[test]
fn every_pair_works_or_is_an_error_that_names_its_cause() {
    let (features, mut faults, mut working) = (features(), Vec::new(), 0);
    for (index, first) in features.iter().enumerate() {
        for second in &features[index + 1..] {
            let policy = policy([first, second]);
            // Two ways to write one field are no pair.
            if !holds(&policy, &first.own) {
                continue;
            }
            let checked = match start(&policy) {
                Ok(mut proxy) => {
                    working += 1;
                    check_works(&mut proxy, &policy, [first.effect, second.effect])
                }
                Err(error) => check_names_a_cause(&error, [first, second]),
            };
            faults.extend(checked.err().map(|fault| format!("{policy}: {fault}")));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    assert!(working > 1_000, "only {working} pairs are valid");
}

fn holds(whole: &Value, part: &Value) -> bool {
    match part {
        Value::Object(fields) => fields.iter().all(|(field, value)| holds(&whole[field], value)),
        _ => whole == part,
    }
}
