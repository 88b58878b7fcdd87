//! The manual's login recipe, with its device cookie, in real Envoy.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use levee_host_test::Request;
use ring::hmac;
use serde_json::{Value, json};

use crate::docs::blocks;
use crate::rig::{LEVEE_FILTER, Limiter, Site, checkout, insert_before};

const SECRET: &[u8] = b"a secret for these tests alone..";

fn device_cookie(user: &str, secret: &[u8]) -> String {
    let parts = [json!({"alg": "HS256"}), json!({"device_of": user})];
    let signed = parts.map(|part| BASE64.encode(part.to_string())).join(".");
    let signature = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret), signed.as_bytes());
    format!("device={signed}.{}", BASE64.encode(signature))
}

#[test]
fn guesses_from_many_addresses_are_stopped_and_the_user_s_device_still_gets_in() {
    let page = std::fs::read_to_string(checkout().join("docs/recipes.md")).unwrap();
    let policy = blocks(&page).find(|(info, _)| info.ends_with("=login.json")).unwrap().1;
    let filter = blocks(&page).find(|(_, text)| text.contains("device-cookie")).unwrap().1;
    let mut policy: Value = serde_json::from_str(policy).unwrap();
    policy["central"] = json!({"timeout": "10s"});
    let policy = policy.to_string();
    let limiter = Limiter::start(&policy);
    let options = format!("--limiter {}", limiter.address);
    let site = Site::exported_with(&options, &policy, 1, |yaml, folder| {
        let key = json!({"kty": "oct", "alg": "HS256", "k": BASE64.encode(SECRET)});
        folder.write("device-keys.json", json!({"keys": [key]}).to_string());
        insert_before(&yaml, LEVEE_FILTER, &filter.replace("/etc/envoy/", ""))
    });
    let login = |host: u8| {
        Request::post("/login", r#"{"email": "ann@example.com"}"#).from(&format!("127.0.1.{host}"))
    };
    let reached = |guesses: Vec<Request>| {
        let answers = guesses.into_iter().map(|guess| site.send(&guess.origin_status(401)));
        answers.filter(|answer| answer.status == 401).count()
    };

    assert_eq!(reached((1..=40).map(login).collect()), 20);
    let forged = device_cookie("ann@example.com", b"another secret");
    assert_eq!(site.send(&login(41).header("cookie", forged)).status, 429);
    let own = device_cookie("ann@example.com", SECRET);
    assert_eq!(site.send(&login(42).header("cookie", &own)).status, 200);

    // An attacker's own cookie has its own few guesses, and uses up none of the user's.
    let attacker = device_cookie("eve@example.com", SECRET);
    assert_eq!(
        reached((51..=70).map(|host| login(host).header("cookie", &attacker)).collect()),
        10
    );
    assert_eq!(site.send(&login(42).header("cookie", &own)).status, 200);
}
