//! The policy file, parsed once into types that cannot hold a bad value.

mod abuse;
mod body;
mod body_cost;
mod calendar;
mod callers;
mod condition;
mod connections;
mod cost;
mod count;
mod distinct;
pub mod duration;
mod fair_queue;
mod fault;
mod hosts;
pub(crate) mod instant;
pub mod json;
mod key;
mod matching;
mod name;
mod neighbours;
mod overage;
mod overrides;
mod own_limits;
mod plan_fields;
mod plans;
mod policy;
mod policy_entry;
mod queues;
mod reputation;
mod rls;
mod rule;
mod settlement;
mod subject;
mod sync;
mod template;
mod unit;

pub use body_cost::{BodyCost, LlmCost};
pub use calendar::ZoneCheck;
pub use callers::{CallerList, network};
pub use fair_queue::FairQueue;
pub use fault::{Fault, Faults, quoted, suggestion};
use json::{Node, Object};

use crate::prelude::*;
use crate::request::body::llm::Prices;
use crate::request::client_ip::ClientIp;
use crate::request::key::{ApiKeySource, Part};
use crate::sort::sort;
pub use condition::{Condition, Entry, MAX_WILDCARDS};
pub use connections::ConnectionLimits;
pub use cost::Cost;
pub(crate) use count::ResponseStatus;
pub use count::{Count, StatusPattern};
pub use key::part as parse_part;
pub use overrides::Override;
pub use plans::{Central, GRACE, IdentityClaims, Plans, Tiers};
pub(crate) use policy::host_matches;
pub use policy::{AccountCheck, Action, Limit, OnFailure, Policy, Scope, Share, Stage, Unit};
pub use settlement::Settlement;
pub(crate) use template::JSON;
pub use template::{Body, HeaderStyle, Template};

pub const MAX_FILE_BYTES: usize = 4 << 20;
const DEFAULT_SLOTS: u32 = 262_144;
const MAX_SLOTS: u32 = 1 << 24;

const FILE_FIELDS: &[&str] = &[
    "$schema",
    "policies",
    "client_ip",
    "exempt",
    "deny",
    "mode",
    "api_key",
    "response",
    "table",
    "identity",
    "anonymous_tier",
    "overrides",
    "central",
    "connections",
    "log_refusals",
    "usage_path",
    "max_body",
    "prices",
];
const TABLE_FIELDS: &[&str] = &["slots", "name"];

/// The fields of each kind of object, for holding the schema and the manual to the parser.
pub const FIELDS: [(&str, &[&str]); 14] = [
    ("file", FILE_FIELDS),
    ("policy", policy_entry::POLICY_FIELDS),
    ("cost", matching::COST_FIELDS),
    ("graphql", body_cost::GRAPHQL_FIELDS),
    ("price", body_cost::PRICE_FIELDS),
    ("client_ip", callers::CLIENT_IP_FIELDS),
    ("response", template::RESPONSE_FIELDS),
    ("policy_response", template::POLICY_RESPONSE_FIELDS),
    ("table", TABLE_FIELDS),
    ("identity", plan_fields::IDENTITY_FIELDS),
    ("central", plan_fields::CENTRAL_FIELDS),
    ("count", count::COUNT_FIELDS),
    ("reputation", reputation::REPUTATION_FIELDS),
    ("connections", abuse::CONNECTIONS_FIELDS),
];

#[derive(Clone, Debug)]
pub struct Config {
    pub policies: Vec<Policy>,
    pub client_ip: ClientIp,
    pub exempt: CallerList,
    pub deny: CallerList,
    /// The places where a request may carry its key, of which there is at least one.
    pub api_key: Vec<ApiKeySource>,
    pub plans: Plans,
    pub central: Central,
    pub connections: ConnectionLimits,
    /// Whether the whole file is in shadow mode.
    pub is_shadow: bool,
    pub logs_refusals: bool,
    /// Whether any policy reads `client_cert`.
    pub counts_certificates: bool,
    /// Every policy's `cost.response_header`, once each.
    pub cost_headers: Vec<String>,
    /// Where callers can ask for their own usage.
    pub usage_path: Option<String>,
    /// The most bytes of a request's body that are held.
    pub max_body: usize,
    pub prices: Prices,
    pub response: Template,
    pub slots: u32,
    /// `None` means the plugin's name.
    pub table_name: Option<String>,
    /// Differs between files, but not by their spacing or the order of their fields.
    pub digest: u64,
    /// Spellings that were accepted but could have been meant otherwise.
    pub notes: Vec<Fault>,
}

impl Config {
    /// Whether a value of this part may be a credential, and so must not be shown.
    pub fn is_secret(&self, part: &Part) -> bool {
        const CREDENTIALS: [&str; 3] = ["authorization", "proxy-authorization", "cookie"];
        let holds_key = |source: &ApiKeySource| match (source, part) {
            (ApiKeySource::Header(own), Part::Header(name)) => {
                crate::is_same_header(name.as_bytes(), own)
            }
            (ApiKeySource::Query(own), Part::Query(name)) => name.eq_ignore_ascii_case(own),
            _ => false,
        };
        match part {
            Part::ApiKey | Part::Cookie(_) => true,
            Part::Header(name) if CREDENTIALS.contains(&name.as_str()) => true,
            _ => self.api_key.iter().any(holds_key),
        }
    }

    /// Whether any policy has `sync_every`.
    pub fn syncs(&self) -> bool {
        self.policies.iter().any(Policy::syncs)
    }

    /// Takes any name for a time zone.
    pub fn parse(file: &[u8]) -> Result<Config, Faults> {
        Config::parse_for_host(file, "")
    }

    /// `lacks` names what the host cannot do, as in `hosts.rs`. A field that needs any of it is a fault.
    pub fn parse_for_host(file: &[u8], lacks: &str) -> Result<Config, Faults> {
        Config::parse_with(file, lacks, |_| None)
    }

    pub fn parse_with(file: &[u8], lacks: &str, check_zone: ZoneCheck) -> Result<Config, Faults> {
        let (config, notes) = json::read(file, MAX_FILE_BYTES, |root| {
            read(&root.object(FILE_FIELDS)?, lacks, check_zone)
        })?;
        Ok(Config { notes: notes.listed, ..config })
    }
}

fn read(file: &Object, lacks: &str, check_zone: ZoneCheck) -> Option<Config> {
    let policies = match file.get("deny").or(file.get("connections")) {
        Some(_) => file.optional("policies", vec![], policy_entry::policies),
        None => file.require("policies").and_then(policy_entry::policies),
    };
    let client_ip = file.optional("client_ip", ClientIp::Peer, callers::client_ip);
    let lists = callers::lists(file);
    let is_shadow = policy_entry::is_shadow(file);
    let default_sources = vec![ApiKeySource::Header("x-api-key".into())];
    let api_key = file.optional("api_key", default_sources, key::api_key_sources);
    let response = file.optional("response", Template::default(), template::read);
    let logs_refusals = file.optional("log_refusals", false, Node::boolean);
    let usage_path = file.optional("usage_path", None, |node| node.parsed(usage_path).map(Some));
    let max_body = file.optional("max_body", body::DEFAULT_MAX_BODY, body::max_body);
    let prices = file.optional("prices", Prices::default(), body_cost::prices);
    let table = file.optional("table", (DEFAULT_SLOTS, None), table);

    let plans = plan_fields::plans(file, policies.as_deref());
    let central = plan_fields::central(file);
    let connections = abuse::connections(file, client_ip.as_ref());

    let mut policies = policies?;
    let counts_tokens_by_key = plans.as_ref().is_some_and(|plans| plans.identity.is_none())
        && policies.iter().any(|policy| policy.needs_caller && policy.cost.llm().is_some());
    if counts_tokens_by_key && file.get("api_key").is_none() {
        file.get("policies")?.note(
            "read API keys only from x-api-key, but OpenAI's SDKs send a bearer token; \
             write \"api_key\": [\"bearer\", \"header:x-api-key\"] to read both",
        );
    }
    if is_shadow? {
        policies.iter_mut().for_each(|policy| policy.enforced = Share::NONE);
    }
    let ((exempt, deny), (slots, table_name)) = (lists?, table?);
    let counts_certificates = policies.iter().any(|policy| policy.reads(&Part::ClientCert));
    let mut cost_headers: Vec<String> =
        policies.iter().filter_map(|policy| policy.cost.response_header.clone()).collect();
    sort(&mut cost_headers);
    cost_headers.dedup();
    let mut config = Config {
        cost_headers,
        policies,
        client_ip: client_ip?,
        exempt,
        deny,
        api_key: api_key?,
        plans: plans?,
        central: central?,
        connections: connections?,
        is_shadow: is_shadow?,
        logs_refusals: logs_refusals?,
        counts_certificates,
        usage_path: usage_path?,
        max_body: max_body?,
        prices: prices?,
        response: response?,
        slots,
        table_name,
        digest: file.node.digest(),
        notes: vec![],
    };
    fair_queue::settle_tenants(file, &mut config);
    reject_unused_fields(file, &config);
    calendar::reject_unusable(file, &config, check_zone);
    plan_fields::reject_unchecked_api_keys(file, &config);
    if !lacks.is_empty() {
        hosts::reject_unsupported_fields(file, &config, lacks);
    }
    if config.central.speaks_rls {
        rls::reject_unhonoured_fields(file, &config);
    }
    Some(config)
}

fn reject_unused_fields(file: &Object, config: &Config) {
    if !config.needs_key_directory()
        && !config.policies.iter().any(|policy| policy.reads(&Part::ApiKey))
    {
        file.useless(
            "api_key",
            "no policy has \"api_key\" in its key or its conditions, and no key is looked up",
        );
    }
    if !config.policies.iter().any(Policy::reads_body) {
        file.useless("max_body", "no policy reads a body");
    }
    if !config.policies.iter().any(Policy::counts_money) {
        file.useless("prices", "no policy has the cost {\"llm\": \"money\"}");
    } else if config.prices.is_empty() {
        file.node.reject("needs \"prices\", because a policy counts money");
    }
    if !config.needs_callers() {
        file.useless("identity", "nothing has a tier or names an account");
    }
    if config.central.speaks_rls && !config.needs_limiter() {
        file.useless("central", "no policy is central, and RLS carries no reports");
    }
    if !config.policies.iter().any(|policy| policy.is_central() && policy.is_callers_own()) {
        file.useless("usage_path", "no central policy counts by account or valid key");
    }
}

fn usage_path(text: &str) -> Result<String, &'static str> {
    let is_plain =
        text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/._-~".contains(&byte));
    (is_plain && text.starts_with('/'))
        .then(|| text.into())
        .ok_or("must be one plain path, such as \"/usage\"")
}

fn table(node: Node) -> Option<(u32, Option<String>)> {
    let fields = node.object(TABLE_FIELDS)?;
    let slots = fields.optional("slots", DEFAULT_SLOTS, |node| node.integer(1..=MAX_SLOTS));
    let name = fields.optional("name", None, |node| node.text().map(|name| Some(name.into())));
    Some((slots?, name?))
}
