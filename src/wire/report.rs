//! What the filter tells and asks the limiter apart from decisions, encoded as in [`wire`](crate::wire).

use serde::{Deserialize, Serialize};

use super::form::{self, Subject};
use super::{is_default, or_default};
use crate::Millis;
use crate::account::AccountId;
use crate::prelude::*;
use crate::wire::Principal;

/// Takes a [`Report`], and answers with the recent [`Reset`]s.
pub const REPORT_PATH: &str = "/v1/report";
/// Takes a [`UsageQuestion`], and answers with a status in two bytes and a page.
pub const USAGE_PATH: &str = "/v1/usage";
/// The most policies in one report.
pub const MAX_POLICIES: usize = 200;
/// How often a worker that has traffic reports.
pub const REPORT_INTERVAL: Millis = Millis(3_000);
/// The longest name in a [`TopList`].
pub const MAX_NAME_BYTES: usize = 200;
/// Stands in a name for text that was left out. A client cannot send it, because all control characters are left out.
pub const MASK: char = '\0';
/// Stands for the file's `deny` where a policy's name is expected. No policy's name has a space.
pub const DENY_LIST: &str = "deny list";

/// A policy's name, its tiers, and its counts: allowed, refused, shadow refused, tagged, delayed, blocks and counted.
pub type PolicyCounts = (String, Vec<String>, [u64; 7]);

/// One worker's traffic since its last report.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    /// The same for all workers of a proxy, until it restarts.
    pub proxy: u64,
    pub name: String,
    pub digest: u64,
    pub policies: Vec<PolicyCounts>,
    /// The name of each of the proxy's own counters, and how much it has grown.
    pub stats: Vec<(String, u64)>,
    pub samples: Vec<ClientSample>,
    pub table_percent: u32,
    /// `None` from 0.1.0.
    #[serde(skip_serializing_if = "is_default", deserialize_with = "or_default")]
    pub breakdown: Option<Breakdown>,
    /// It is empty unless there is a breakdown.
    #[serde(skip_serializing_if = "is_default", deserialize_with = "or_default")]
    pub adaptive: Vec<AdaptiveState>,
}

/// Where an adaptive policy stands on one proxy.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AdaptiveState {
    pub policy: String,
    pub limit: u64,
    pub is_overloaded: bool,
}

/// What a report's traffic consists of.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Breakdown {
    /// The time up to the report over which its requests came.
    #[serde(with = "form")]
    pub covers: Millis,
    /// The requests that the file's `deny` turned away, which no policy has counted.
    pub denied_by_list: u64,
    pub lists: Vec<TopList>,
}

/// The names that the most requests had in one dimension.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TopList {
    pub dimension: Dimension,
    pub selection: Selection,
    /// All the requests of the selection, whether their names are listed or not.
    pub requests: u64,
    /// Each name with its requests.
    pub rows: Vec<(String, u64)>,
    /// Whether every request is in the rows.
    pub is_exact: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Dimension {
    /// An IPv4 address or an IPv6 /64, whether the request has an account or not.
    Address,
    /// An IPv4 /24 or an IPv6 /48.
    Network,
    /// Empty for a request without one.
    UserAgent,
    Path,
}

impl Dimension {
    pub const ALL: [Dimension; 4] =
        [Dimension::Address, Dimension::Network, Dimension::UserAgent, Dimension::Path];
}

/// Which requests a list counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Selection {
    All,
    /// Those that Levee did not let through, for any reason.
    Refused,
}

impl Selection {
    /// Refused addresses need no list, because each [`ClientSample`] has more to say.
    pub fn is_listed_by(self, dimension: Dimension) -> bool {
        self == Selection::All || dimension != Dimension::Address
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Kind {
    #[default]
    Refused,
    Shadow,
    Tagged,
    /// Any request, whatever became of it.
    Busy,
}

/// Requests from one client.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ClientSample {
    pub kind: Kind,
    pub policy: String,
    /// As in an access log, so with no secret in it.
    pub client: String,
    /// If the client is just an account, whose name the limiter may know.
    #[serde(with = "form")]
    pub account: Option<AccountId>,
    pub requests: u64,
    pub is_exact: bool,
    /// What is left of the client's block. 0.1.0 gives what was left at the last of the requests.
    #[serde(with = "form")]
    pub blocked_for: Option<Millis>,
}

/// An operator has cleared an account's usage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reset {
    pub number: u64,
    #[serde(with = "form")]
    pub account: AccountId,
}

/// A caller asks for its own usage.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct UsageQuestion {
    pub principal: Principal,
    /// The `parts` of a policy that is keyed by API key.
    pub key_parts: Option<Subject>,
    pub wants_html: bool,
    /// How long the proxy will wait.
    #[serde(with = "form")]
    pub timeout: Millis,
}
