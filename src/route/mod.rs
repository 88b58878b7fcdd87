//! Decides which policies apply to a request, and at what cost.

mod path;
mod pattern;
mod tree;

pub use pattern::Pattern;
use tree::Tree;

use crate::prelude::*;
use crate::request::{self, Request};
use crate::{Policy, Units};

/// A policy that applies, by its position in the file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Match {
    pub policy: usize,
    pub cost: Units,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Role {
    Route,
    Exception,
    /// The position in the policy's priced routes, of which the first is the most specific.
    Price(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Spelling {
    Raw,
    Clean,
}

type Hit = (usize, Role, Spelling);

#[derive(Clone, Debug, Default)]
pub struct Matcher {
    raw: Tree<Hit>,
    clean: Tree<Hit>,
    reads_path: bool,
    /// The policies with no `route`, which every path hits.
    everywhere: Vec<Hit>,
    // Kept between requests, to spare allocations.
    hits: Vec<Hit>,
    spelled: Vec<u8>,
}

impl Matcher {
    pub fn new(policies: &[Policy]) -> Matcher {
        let mut matcher = Matcher::default();
        for (index, policy) in policies.iter().enumerate() {
            if policy.routes.is_empty() {
                matcher.everywhere.push((index, Role::Route, Spelling::Raw));
            }
            let routes = policy.routes.iter().map(|route| (route, Role::Route));
            let exceptions = policy.except_routes.iter().map(|route| (route, Role::Exception));
            let prices = policy.cost.routes.iter().enumerate();
            let prices = prices.map(|(place, (route, _))| (route, Role::Price(place)));
            for (route, role) in routes.chain(exceptions).chain(prices) {
                matcher.raw.insert(&route.raw, (index, role, Spelling::Raw));
                matcher.clean.insert(&route.clean, (index, role, Spelling::Clean));
                matcher.reads_path = true;
            }
        }
        matcher
    }

    /// Replaces `matches` with those of `policies` that apply, in the file's order.
    pub fn find(&mut self, policies: &[Policy], request: &impl Request, matches: &mut Vec<Match>) {
        self.hits.clone_from(&self.everywhere);
        if self.reads_path {
            self.find_hits(request::path(request));
        }
        matches.clear();
        for hits in self.hits.chunk_by(|a, b| a.0 == b.0) {
            let Some(&(index, Role::Route, _)) = hits.first() else { continue };
            let Some(policy) = policies.get(index) else { continue };
            // The origin may read either spelling, so the one that limits more decides.
            let spellings = [Spelling::Raw, Spelling::Clean];
            let is_excepted =
                spellings.iter().all(|&s| hits.contains(&(index, Role::Exception, s)));
            if !is_excepted && policy.covers_method_and_host(request) {
                let [raw, clean] = spellings.map(|spelling| price(policy, hits, spelling));
                matches.push(Match { policy: index, cost: raw.max(clean) });
            }
        }
    }

    fn find_hits(&mut self, sent: &[u8]) {
        let mut found = |hit: &Hit| self.hits.push(*hit);
        sent.clone_into(&mut self.spelled);
        self.spelled.make_ascii_lowercase();
        self.raw.find(&self.spelled, &mut found);
        path::clean(sent, &mut self.spelled);
        self.clean.find(&self.spelled, &mut found);
        self.hits.sort_unstable();
    }
}

fn price(policy: &Policy, hits: &[Hit], spelling: Spelling) -> Units {
    let priced = hits.iter().find_map(|&(_, role, hit_by)| match role {
        Role::Price(place) if hit_by == spelling => policy.cost.routes.get(place),
        _ => None,
    });
    priced.map_or(policy.cost.default, |(_, cost)| *cost)
}
