//! The live rules that a proxy fetches from the limiter, encoded as in [`wire`](crate::wire).

use core::net::IpAddr;

use ipnet::IpNet;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::form;
use crate::Millis;
use crate::account::AccountId;
use crate::prelude::*;

/// Takes a [`RulesQuestion`], and answers with a [`RulesResponse`].
pub const RULES_PATH: &str = "/v1/rules";
/// How often one worker of each proxy asks.
pub const POLL_INTERVAL: Millis = Millis(2_000);
/// The most live rules of all kinds together.
pub const MAX_RULES: usize = 20_000;
/// The most policies that live rules may add to a file: see [`live::added_policies`](crate::live::added_policies).
pub const MAX_POLICIES: usize = 100;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RulesQuestion {
    /// As in a [`Report`](super::report::Report). The same goes for `name` and `digest`.
    pub proxy: u64,
    pub name: String,
    pub digest: u64,
    /// The version of the rules that the proxy has, or 0 if it has none.
    pub version: u64,
    /// Whether the proxy falls silent and ends as a matter of course, so that nobody should miss it.
    pub is_transient: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum RulesResponse {
    Unchanged,
    Changed(RuleSet),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RuleSet {
    /// Differs between any two sets, also of different stores. It says nothing of their order.
    pub version: u64,
    /// The oldest first.
    pub rules: Vec<LiveRule>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LiveRule {
    pub id: u32,
    /// How long after the response the rule ends.
    #[serde(with = "form")]
    pub lasts: Millis,
    pub effect: Effect,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Effect {
    /// Answer 403.
    Block(Target),
    /// Limit each address.
    Throttle(Target, Rate),
    Override {
        #[serde(with = "form")]
        account: AccountId,
        policy: String,
        limit: NewLimit,
    },
    /// Lift penalties and clear counters, once on each proxy.
    Unblock(Target),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Target {
    Network(#[serde(serialize_with = "write_network", deserialize_with = "read_network")] IpNet),
    Account(#[serde(with = "form")] AccountId),
    /// Parts and their values, as in a policy's `when`.
    When(Vec<(String, String)>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Rate {
    pub limit: u64,
    #[serde(with = "form")]
    pub window: Millis,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum NewLimit {
    Units(u64),
    /// This many hundredths of the limit and the burst that the account would have without it.
    Percent(u32),
    Unlimited,
    /// Millionths of the currency, for a policy that counts money.
    Money(u64),
}

fn write_network<S: Serializer>(network: &IpNet, output: S) -> Result<S::Ok, S::Error> {
    (network.addr(), network.prefix_len()).serialize(output)
}

fn read_network<'de, D: Deserializer<'de>>(input: D) -> Result<IpNet, D::Error> {
    let (address, length) = <(IpAddr, u8)>::deserialize(input)?;
    IpNet::new(address, length).map_err(D::Error::custom)
}
