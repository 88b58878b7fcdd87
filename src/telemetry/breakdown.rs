//! Breaks requests down by network, user agent and path.

use super::masking;
use super::sampler::Period;
use super::top_k::TopK;
use crate::matching::Caller;
use crate::prelude::*;
use crate::request::address::Prefixes;
use crate::request::key::address_label;
use crate::request::{self, Request};
use crate::wire::report::{Dimension, Selection, TopList};

/// The prefixes by which addresses are grouped into networks.
pub const NETWORK_PREFIXES: Prefixes = Prefixes { ipv4: 24, ipv6: 48 };

/// A request's name in each [`Dimension`]. The names are short, and hold no secret.
pub struct Profile([String; Dimension::ALL.len()]);

impl Profile {
    pub fn of(caller: &Caller<impl Request>) -> Profile {
        let key = caller.api_key().ok().flatten().unwrap_or_default();
        let grouped = |prefixes: Prefixes| {
            address_label(caller.address().map(|address| prefixes.group(address)))
        };
        Profile(Dimension::ALL.map(|dimension| match dimension {
            Dimension::Address => grouped(Prefixes::default()),
            Dimension::Network => grouped(NETWORK_PREFIXES),
            Dimension::UserAgent => masking::user_agent(caller.request.header("user-agent"), &key),
            Dimension::Path => masking::path(request::path(caller.request), &key),
        }))
    }

    pub fn names(&self) -> impl Iterator<Item = (Dimension, &str)> {
        Dimension::ALL.into_iter().zip(self.0.iter().map(String::as_str))
    }
}

/// The most frequent names in each dimension, among the samples of one report.
#[derive(Default)]
pub struct TopNames([TopK<String>; Dimension::ALL.len()]);

impl TopNames {
    pub fn add(&mut self, profile: &Profile, weight: u64) {
        for (top, (_, name)) in self.0.iter_mut().zip(profile.names()) {
            if let Some(place) = top.add(weight, |listed| listed == name) {
                name.clone_into(place);
            }
        }
    }

    /// Moves what has been counted to `lists`.
    pub fn take(&mut self, selection: Selection, period: Period, lists: &mut Vec<TopList>) {
        for (top, dimension) in self.0.iter_mut().zip(Dimension::ALL) {
            let (mut rows, mut is_exact) = (Vec::new(), period.is_exact());
            for counted in top.take() {
                is_exact &= counted.is_whole;
                rows.push((counted.item, period.scale(counted.requests)));
            }
            if !rows.is_empty() && selection.is_listed_by(dimension) {
                let requests = period.requests();
                lists.push(TopList { dimension, selection, requests, rows, is_exact });
            }
        }
    }
}
