//! The stored form of the summary's second half, in postcard's encoding.
//!
//! Replicas of different releases read each other's bytes, so **these types never change**. Another
//! format needs another key in Redis, whose name has the version. Times are Unix milliseconds.
//!
//! A value is a [`Version1`], followed by any number of [`WideQuota`]s.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::format::AccountId;

#[derive(Serialize, Deserialize)]
pub struct Version1 {
    /// The same few names are in nearly every slot, so rows give them by their position here.
    pub names: Vec<String>,
    pub minutes: Vec<Slot>,
    pub steps: Vec<Slot>,
    pub polls: Vec<Poll>,
    pub unblocks: Vec<(Unblocked, u64)>,
    /// Since when and until when some limiter has been running.
    pub listening: Option<(u64, u64)>,
    pub adaptive: Vec<AdaptiveLimit>,
}

#[derive(Serialize, Deserialize)]
pub struct AdaptiveLimit {
    pub proxy: u64,
    pub policy: String,
    pub seen_at: u64,
    pub limit: u64,
    pub is_overloaded: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Slot {
    pub start: u64,
    pub lists: Vec<List>,
    pub denied: u64,
    pub undescribed: u64,
}

#[derive(Serialize, Deserialize)]
pub struct List {
    pub dimension: Dimension,
    pub is_of_refused: bool,
    pub requests: u64,
    /// Each name's position, and its requests.
    pub rows: Vec<(usize, u64)>,
    pub is_estimate: bool,
}

#[derive(Serialize, Deserialize)]
pub enum Dimension {
    Address,
    Network,
    UserAgent,
    Path,
}

#[derive(Serialize, Deserialize)]
pub struct Poll {
    pub proxy: u64,
    pub seen_at: u64,
    pub name: String,
    pub digest: u64,
    pub is_transient: bool,
}

#[derive(Serialize, Deserialize)]
pub enum Unblocked {
    /// An address, and the length of its prefix.
    Network(IpAddr, u8),
    Account(AccountId),
}

/// The true numbers of the quota that the first half has with the same account, policy and time.
#[derive(Serialize, Deserialize)]
pub struct WideQuota {
    pub account: AccountId,
    pub policy: String,
    pub seen_at: u64,
    pub limit: u64,
    pub remaining: u64,
    /// Whether the numbers are millionths of a currency.
    pub is_money: bool,
    pub ends: u64,
}
