//! One limit, and the requests that it applies to.

use core::hash::Hasher;

use siphasher::sip::SipHasher13;

use crate::key::Key;
use crate::prelude::*;
use crate::request::{self, Request};
use crate::route::Pattern;
use crate::{Rule, Units};

#[derive(Clone, Debug)]
pub struct Policy {
    pub name: String,
    /// A hash of what makes this policy's counters the same after a reload: its name, key,
    /// prefixes, algorithm and window.
    pub identity: u64,
    /// Here and in `methods` and `hosts`, an empty list means all.
    pub routes: Vec<Pattern>,
    pub except_routes: Vec<Pattern>,
    pub methods: Vec<String>,
    pub hosts: Vec<String>,
    pub key: Key,
    /// `None` is `"unlimited"`.
    pub rule: Option<Rule>,
    pub cost: Cost,
    pub enforced: Share,
    pub advertise: bool,
}

#[derive(Clone, Debug)]
pub struct Cost {
    pub default: Units,
    /// The most specific first.
    pub routes: Vec<(Pattern, Units)>,
}

impl Cost {
    pub fn all(&self) -> impl Iterator<Item = Units> {
        self.routes.iter().map(|(_, cost)| *cost).chain([self.default])
    }

    /// The least that a request which spends anything spends.
    pub fn cheapest(&self) -> Units {
        self.all().filter(|&cost| cost > 0).min().unwrap_or(1)
    }
}

/// A share of a policy's keys, in hundredths of a percent. A shadow policy enforces on none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Share(pub u16);

impl Share {
    pub const NONE: Share = Share(0);
    pub const ALL: Share = Share(10_000);
}

impl Policy {
    /// Whether refusals are real for this subject. The hash has no secret, so every proxy picks
    /// the same subjects, and a larger share keeps those of a smaller one.
    #[inline]
    pub fn is_enforced_for(&self, subject: &[u8]) -> bool {
        self.enforced == Share::ALL
            || stable_hash(&[self.name.as_bytes(), subject]) % u64::from(Share::ALL.0)
                < u64::from(self.enforced.0)
    }

    pub(crate) fn covers_method_and_host(&self, request: &impl Request) -> bool {
        let is_method =
            |method: &String| method.as_bytes().eq_ignore_ascii_case(request.header(":method"));
        let is_host = |host: &String| host_matches(host.as_bytes(), request::host(request));
        (self.methods.is_empty() || self.methods.iter().any(is_method))
            && (self.hosts.is_empty() || self.hosts.iter().any(is_host))
    }
}

fn host_matches(pattern: &[u8], host: &[u8]) -> bool {
    match pattern.strip_prefix(b"*") {
        Some(ending) => host
            .rchunks(ending.len().max(1))
            .next()
            .unwrap_or_default()
            .eq_ignore_ascii_case(ending),
        None => host.eq_ignore_ascii_case(pattern),
    }
}

/// A hash that is the same on every machine and in every release.
pub(crate) fn stable_hash(parts: &[&[u8]]) -> u64 {
    let mut hasher = SipHasher13::new();
    for part in parts {
        hasher.write(&(part.len() as u32).to_le_bytes());
        hasher.write(part);
    }
    hasher.finish()
}
