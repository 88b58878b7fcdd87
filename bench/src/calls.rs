//! Calls a limiter as a proxy does.

use std::net::SocketAddr;

use levee::account::key_hash;
use levee::wire::{self, Call, CallResponse, Credential, Hit, Item, Principal, Purpose};
use levee::{Config, Millis};
use levee_host_test::Request;
use levee_test_support::{Connection, TOKEN};
use serde_json::Value;

use crate::traffic::api_key;

pub const BATCH: usize = 32;

pub struct Caller {
    connection: Connection,
    digest: u64,
}

impl Caller {
    pub fn new(limiter: SocketAddr, policy: &Value) -> Caller {
        let digest = Config::parse(policy.to_string().as_bytes()).unwrap().digest;
        Caller { connection: Connection::open(limiter, None), digest }
    }

    /// Makes one call with a request from each key under the first policy, and counts those admitted.
    pub fn decide(&mut self, keys: impl Iterator<Item = u32>) -> usize {
        let item = |number: u32| Item {
            principal: Principal {
                credential: Credential::Key(key_hash(api_key(number).as_bytes())),
                address: None,
            },
            purpose: Purpose::Decide,
            request: 0,
            hits: vec![Hit { cost: 1, ..Hit::without_cost(0, None) }],
        };
        let call: Call = Call {
            digest: self.digest,
            file: None,
            worker: 1,
            timeout: Millis(50),
            items: keys.map(item).collect(),
            grace: wire::GRACE,
            optional_units: Vec::new(),
            values: Vec::new(),
            terms: Vec::new(),
        };
        let request =
            Request::new("POST", wire::PATH).header("authorization", format!("Bearer {TOKEN}"));
        let (_, answer) = self.connection.exchange(&request, &wire::encode(&[], &call));
        let Some(CallResponse::Results { results, .. }) =
            answer.strip_prefix(wire::RESPONSE_MARK).and_then(wire::decode)
        else {
            panic!("the limiter should decide");
        };
        results.iter().flatten().filter(|decision| decision.counters[0].receipt.is_some()).count()
    }

    /// One request from each of so many keys, in batches. Returns the share that was admitted.
    pub fn decide_each(&mut self, keys: u32) -> f64 {
        let batches = (0..keys).step_by(BATCH).map(|first| self.decide((first..keys).take(BATCH)));
        batches.sum::<usize>() as f64 / f64::from(keys)
    }
}
