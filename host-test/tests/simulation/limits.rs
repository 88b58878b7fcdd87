//! Random policies, each on a route of its own.

use rand::RngExt;
use rand::seq::IndexedRandom;
use rand_pcg::Pcg64Mcg;
use serde_json::{Value, json};

/// Covers every route and never refuses, so that what was charged can be read back.
pub const METER: u64 = 1_000_000_000;
pub const MONTH: u64 = 31 * 86_400_000;
pub const BLOCK: u64 = 3_000;
pub const TTL: u64 = 2_000;

#[derive(Clone, Debug)]
pub struct Limit {
    pub algorithm: &'static str,
    pub limit: u64,
    pub burst: u64,
    /// In milliseconds.
    pub window: u64,
    pub cost: u64,
    pub by_account: bool,
    /// `None` is the scope `proxy`.
    pub on_failure: Option<&'static str>,
    pub is_strict: bool,
    pub has_penalty: bool,
    pub counts_failures: bool,
    /// The origin then reports up to twice the cost.
    pub is_priced_by_origin: bool,
}

impl Limit {
    pub fn random(random: &mut Pcg64Mcg) -> Limit {
        let on_failure = *[None, Some("local"), Some("open"), Some("closed"), Some("closed")]
            .choose(random)
            .unwrap();
        let algorithms = [
            "fixed_window",
            "fixed_window",
            "sliding_counter",
            "token_bucket",
            "leaky_bucket",
            "concurrency",
            "sliding_log",
        ];
        let algorithm =
            *algorithms[..6 + usize::from(on_failure.is_some())].choose(random).unwrap();
        let is_counter = !["leaky_bucket", "concurrency"].contains(&algorithm);
        let is_large = is_counter && random.random_bool(0.5);
        let limit =
            if is_large { random.random_range(500..1_500) } else { random.random_range(1..25) };
        let (is_month, extra) =
            (algorithm == "fixed_window" && random.random_bool(0.5), random.random_range(0..8));
        Limit {
            algorithm,
            limit,
            burst: if algorithm.ends_with("bucket") {
                random.random_range(0..=limit.min(10))
            } else {
                0
            },
            window: if is_month { MONTH } else { *[500, 1_000, 3_000].choose(random).unwrap() },
            cost: if is_large { random.random_range(5..20) } else { 1 },
            by_account: random.random_bool(0.7),
            on_failure,
            is_strict: on_failure.is_some() && random.random_bool(0.2),
            has_penalty: is_counter && !is_large && extra == 0,
            counts_failures: is_counter && extra == 1,
            is_priced_by_origin: is_counter && extra == 2,
        }
    }

    pub fn capacity(&self) -> u64 {
        self.limit + self.burst
    }

    pub fn is_leased(&self) -> bool {
        self.on_failure.is_some()
            && self.capacity() >= 500
            && self.algorithm != "sliding_log"
            && !(self.is_strict || self.counts_failures || self.is_priced_by_origin)
    }

    fn to_json(&self, index: usize) -> Value {
        let window =
            if self.window == MONTH { "month".into() } else { format!("{}ms", self.window) };
        let fields = [
            ("window", json!(window), self.algorithm != "concurrency"),
            ("ttl", json!(format!("{TTL}ms")), self.algorithm == "concurrency"),
            ("burst", json!(self.burst), self.algorithm.ends_with("bucket")),
            ("tier", json!("*"), self.by_account),
            ("scope", json!(if self.on_failure.is_some() { "central" } else { "proxy" }), true),
            ("on_failure", json!(self.on_failure), self.on_failure.is_some()),
            ("strict", json!(true), self.is_strict),
            ("cost", json!(self.cost), self.cost > 1),
            (
                "cost",
                json!({"default": self.cost, "response_header": "x-cost"}),
                self.is_priced_by_origin,
            ),
            ("penalty", json!(format!("{BLOCK}ms")), self.has_penalty),
            ("count", json!({"status": 401}), self.counts_failures),
        ];
        let mut policy = json!({"name": format!("p{index}"), "route": format!("/{index}"), "algorithm": self.algorithm, "limit": self.limit});
        fields
            .into_iter()
            .filter(|(.., is_used)| *is_used)
            .for_each(|(name, value, _)| policy[name] = value);
        policy
    }
}

/// Versions differ in the order of their policies, and in nothing that should matter.
pub fn file(limits: &[Limit], is_meter_strict: bool, version: usize) -> String {
    let mut policies: Vec<Value> =
        limits.iter().enumerate().map(|(index, limit)| limit.to_json(index)).collect();
    policies.push(json!({"name": "meter", "tier": "*", "limit": METER, "window": "month", "strict": is_meter_strict}));
    policies.rotate_left(version % limits.len());
    json!({"usage_path": "/usage", "exempt": format!("10.0.{}.{}", version / 256, version % 256), "policies": policies}).to_string()
}
