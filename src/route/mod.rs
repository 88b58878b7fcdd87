//! Decides which policies apply to a request, and at what cost.

mod path;
mod pattern;
mod tree;

pub use pattern::Pattern;
use tree::Tree;

use crate::order::sorted;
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

/// A policy, what the pattern is to it, and which spelling of the path matched.
type Hit = (usize, Role, usize);

#[derive(Clone, Debug, Default)]
pub struct Matcher {
    raw: Tree<(usize, Role)>,
    clean: Tree<(usize, Role)>,
    reads_path: bool,
    /// Whether the two trees are the same, as they are for routes that are written cleanly.
    has_one_tree: bool,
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
                matcher.everywhere.push((index, Role::Route, 0));
            }
            let routes = policy.routes.iter().map(|route| (route, Role::Route));
            let exceptions = policy.except_routes.iter().map(|route| (route, Role::Exception));
            let prices = policy.cost.routes.iter().enumerate();
            let prices = prices.map(|(place, (route, _))| (route, Role::Price(place)));
            for (route, role) in routes.chain(exceptions).chain(prices) {
                matcher.raw.insert(&route.raw, (index, role));
                matcher.clean.insert(&route.clean, (index, role));
                matcher.reads_path = true;
            }
        }
        Matcher { has_one_tree: matcher.raw == matcher.clean, ..matcher }
    }

    /// Replaces `matches` with those of `policies` that apply, in the file's order.
    pub fn find(&mut self, policies: &[Policy], request: &impl Request, matches: &mut Vec<Match>) {
        self.hits.clone_from(&self.everywhere);
        let spellings = if self.reads_path { self.find_hits(request::path(request)) } else { 1 };
        matches.clear();
        for hits in self.hits.chunk_by(|a, b| a.0 == b.0) {
            let Some(&(index, Role::Route, _)) = hits.first() else { continue };
            let Some(policy) = policies.get(index) else { continue };
            // The origin may read any of the spellings, so the one that limits most decides.
            let is_excepted =
                (0..spellings).all(|spelling| hits.contains(&(index, Role::Exception, spelling)));
            if !is_excepted && policy.covers_method_and_host(request) {
                let prices = (0..spellings).map(|spelling| price(policy, hits, spelling));
                matches.push(Match { policy: index, cost: prices.max().unwrap_or_default() });
            }
        }
    }

    /// Returns how many spellings were tried.
    #[inline(always)]
    fn find_hits(&mut self, sent: &[u8]) -> usize {
        let spellings = if self.has_one_tree && path::is_clean(sent) {
            self.clean.find(sent, &mut |&(policy, role)| self.hits.push((policy, role, 0)));
            1
        } else {
            self.find_hits_of_each_spelling(sent)
        };
        if !self.hits.is_sorted() {
            self.hits = sorted(core::mem::take(&mut self.hits));
        }
        spellings
    }

    #[cold]
    fn find_hits_of_each_spelling(&mut self, sent: &[u8]) -> usize {
        let Matcher { raw, clean, hits, spelled, .. } = self;
        let mut spellings = 0;
        let mut find = |tree: &Tree<(usize, Role)>, path: &[u8]| {
            tree.find(path, &mut |&(policy, role)| hits.push((policy, role, spellings)));
            spellings += 1;
        };
        sent.clone_into(spelled);
        spelled.make_ascii_lowercase();
        find(raw, spelled);
        path::clean(sent, spelled);
        find(clean, spelled);
        if path::is_ambiguous(sent) {
            let resolved = path::resolve_dots(sent);
            for tidy in [path::clean, path::clean_each_segment] {
                tidy(&resolved, spelled);
                find(clean, spelled);
            }
        }
        spellings
    }
}

#[inline(always)]
fn price(policy: &Policy, hits: &[Hit], spelling: usize) -> Units {
    let priced = hits.iter().find_map(|&(_, role, hit_by)| match role {
        Role::Price(place) if hit_by == spelling => policy.cost.routes.get(place),
        _ => None,
    });
    priced.map_or(policy.cost.default, |(_, cost)| *cost)
}
