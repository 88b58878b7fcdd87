//! The stored form of the traffic summary and of resets, in postcard's encoding.
//!
//! Replicas of different releases read each other's bytes, so **these types never change**, and they
//! contain no type from another module. A value is a [`Version1`], followed by any number of
//! [`Section`]s. To share something new, add a section with an unused tag.
//!
//! Levee 0.1.0 knows no sections, and replaces a value that has one. So a section must not be written
//! while a 0.1.0 replica may be running, and what 0.2.0 added has a key of its own (`detail_format.rs`).
//!
//! Times are Unix milliseconds.

use serde::{Deserialize, Serialize};

pub type AccountId = [u8; 16];

/// An addition to the format. A replica that does not know the tag writes the section back unchanged.
#[derive(Serialize, Deserialize)]
pub struct Section {
    pub tag: u32,
    pub bytes: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
pub struct Version1 {
    pub timeline: Vec<Step>,
    pub top_clients: Vec<TopClients>,
    pub blocks: Vec<Block>,
    pub quotas: Vec<Quota>,
    pub members: Vec<Member>,
    pub problems: Vec<Problem>,
    pub resets: Vec<Reset>,
}

#[derive(Serialize, Deserialize)]
pub struct Step {
    pub start: u64,
    pub policies: Vec<PolicyCounts>,
}

#[derive(Serialize, Deserialize)]
pub struct PolicyCounts {
    pub policy: String,
    pub tiers: Vec<String>,
    /// Allowed, refused, refused in shadow, tagged, delayed, blocks started, and responses counted.
    pub counts: [u64; 7],
}

#[derive(Serialize, Deserialize)]
pub struct TopClients {
    pub minute: u64,
    pub kind: Kind,
    pub clients: Vec<ClientRequests>,
    pub is_cut: bool,
}

#[derive(Serialize, Deserialize)]
pub enum Kind {
    Refused,
    Shadow,
    Tagged,
    Busy,
}

#[derive(Serialize, Deserialize)]
pub struct Client {
    pub policy: String,
    pub label: String,
    pub account: Option<AccountId>,
}

#[derive(Serialize, Deserialize)]
pub struct ClientRequests {
    pub client: Client,
    pub count: u64,
    pub is_estimate: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Block {
    pub client: Client,
    pub seen_at: u64,
    pub ends: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Quota {
    pub account: AccountId,
    pub policy: String,
    pub seen_at: u64,
    pub tier: String,
    pub limit: u32,
    pub remaining: u32,
    pub ends: u64,
    pub is_near: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Member {
    pub id: u64,
    pub seen_at: u64,
    pub name: String,
    pub digest: u64,
    pub table_percent: Option<u32>,
}

#[derive(Serialize, Deserialize)]
pub struct Problem {
    pub member: u64,
    pub event: String,
    pub seen_at: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Reset {
    pub account: AccountId,
    pub made_at: u64,
    pub number: u64,
}
