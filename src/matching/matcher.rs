//! Decides which policies apply to a request, and at what cost.

use super::triggers::{Triggers, trigger_of};
use super::values::Values;
use super::{Caller, conditions};
use crate::config::{AccountCheck, Condition};
use crate::prelude::*;
use crate::request::route::{Fit, Methods, Patterns, Role, RouteMatch, Spellings};
use crate::request::{self, Request};
use crate::{Policy, Timestamp, Units};

/// A policy that applies, by its position in the file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Match {
    pub policy: usize,
    pub cost: Units,
    /// The part of `cost` that is charged and need not fit, because it is only a guess.
    pub optional: Units,
    pub account_check: AccountCheck,
}

#[derive(Clone, Debug, Default)]
pub struct Matcher {
    /// The routes of the policies that are looked at for every request.
    routes: Routes,
    /// Those of them with no `route`, which every path hits.
    everywhere: Vec<RouteMatch>,
    /// The other policies are looked at only if their trigger fires.
    triggers: Option<Triggers>,
    triggered_routes: Routes,
    has_conditions: bool,
    /// Whether it also finds the policies that count a socket's messages, which no request comes under.
    is_for_sockets: bool,
    values: Values,
    // Kept between requests, to spare allocations.
    fired: Vec<usize>,
    found: Vec<RouteMatch>,
    implied_queues: Vec<usize>,
    has_direct_queue: bool,
}

/// `None` if no policy has a pattern, so that the path need not be read.
#[derive(Clone, Debug, Default)]
struct Routes(Option<Patterns>);

impl Routes {
    fn add(&mut self, index: usize, policy: &Policy) {
        let routes = policy.routes.iter().map(|route| (route, Role::Route));
        let exceptions = policy.except_routes.iter().map(|route| (route, Role::Exception));
        let prices = policy.cost.routes.iter().enumerate();
        let prices = prices.map(|(place, (route, _))| (route, Role::Price(place)));
        for (route, role) in routes.chain(exceptions).chain(prices) {
            self.0.get_or_insert_default().insert(route, index, role);
        }
    }

    /// Returns the spellings of the path that were tried.
    fn find(&mut self, request: &impl Request, found: &mut Vec<RouteMatch>) -> Spellings {
        match &mut self.0 {
            Some(patterns) => patterns.find(request::path(request), found),
            None => Spellings::AS_SENT,
        }
    }
}

impl Matcher {
    pub fn new(policies: &[Policy]) -> Matcher {
        let conditions = || policies.iter().flat_map(Policy::conditions);
        let mut matcher = Matcher {
            has_conditions: conditions().next().is_some(),
            values: Values::new(conditions().flat_map(Condition::parts)),
            ..Matcher::default()
        };
        for (index, policy) in policies.iter().enumerate() {
            if trigger_of(policy).is_some() {
                matcher.triggers.get_or_insert_with(|| Triggers::new(policies));
                matcher.triggered_routes.add(index, policy);
                continue;
            }
            if policy.routes.is_empty() {
                matcher.everywhere.push(on_every_path(index));
            }
            matcher.routes.add(index, policy);
        }
        matcher
    }

    pub(crate) fn for_sockets(policies: &[Policy]) -> Matcher {
        Matcher { is_for_sockets: true, ..Matcher::new(policies) }
    }

    /// Replaces `matches` with those of `policies` that apply, in the file's order. It leaves out what
    /// depends on who the caller is: tiers, and conditions on `account`.
    pub fn find(
        &mut self,
        policies: &[Policy],
        caller: &Caller<impl Request>,
        now: Timestamp,
        matches: &mut Vec<Match>,
    ) {
        matches.clear();
        self.implied_queues.clear();
        self.has_direct_queue = false;
        if self.has_conditions {
            self.values.start_request();
        }
        self.found.clone_from(&self.everywhere);
        let tried = self.routes.find(caller.request, &mut self.found);
        self.add_matches(policies, caller, tried, now, matches);
        if let Some(tried) = self.find_triggered(policies, caller) {
            self.add_matches(policies, caller, tried, now, matches);
        }
        // A request can keep the pace of only one queue, so the queue that names it wins.
        if self.has_direct_queue {
            matches.retain(|matched| !self.implied_queues.contains(&matched.policy));
        }
    }

    /// Holds `matches` to their conditions again, now that the caller's body has been read.
    pub fn check_again(
        &mut self,
        policies: &[Policy],
        caller: &Caller<impl Request>,
        matches: &mut Vec<Match>,
    ) {
        self.values.start_request();
        matches.retain_mut(|matched| {
            let policy = policies.get(matched.policy);
            let check =
                policy.and_then(|policy| conditions::check(policy, caller, &mut self.values));
            matched.account_check = check.unwrap_or_default();
            check.is_some()
        });
    }

    /// Replaces `found` with the routes of the policies whose trigger fires, and returns the spellings
    /// that were tried. `None` if no trigger fires.
    fn find_triggered(
        &mut self,
        policies: &[Policy],
        caller: &Caller<impl Request>,
    ) -> Option<Spellings> {
        self.triggers.as_mut()?.find(caller, &mut self.values, &mut self.fired);
        if self.fired.is_empty() {
            return None;
        }
        let has_no_route =
            |index: &usize| policies.get(*index).is_some_and(|policy| policy.routes.is_empty());
        self.found.clear();
        self.found.extend(self.fired.iter().copied().filter(has_no_route).map(on_every_path));
        let tried = self.triggered_routes.find(caller.request, &mut self.found);
        self.found.retain(|route| self.fired.binary_search(&route.policy).is_ok());
        Some(tried)
    }

    /// Adds each policy in `found` that applies, and keeps `matches` in the file's order.
    fn add_matches(
        &mut self,
        policies: &[Policy],
        caller: &Caller<impl Request>,
        tried: Spellings,
        now: Timestamp,
        matches: &mut Vec<Match>,
    ) {
        let methods = Methods::of(caller.request);
        for found in self.found.chunk_by(|a, b| a.policy == b.policy) {
            let Some(&RouteMatch { policy: index, role: Role::Route, .. }) = found.first() else {
                continue;
            };
            let Some(policy) = policies.get(index).filter(|policy| !policy.has_ended(now)) else {
                continue;
            };
            if policy.counts_messages() && !self.is_for_sockets {
                continue;
            }
            let Some(by_path) = path_fit(found, tried) else { continue };
            let Some(by_method) = methods.fit(&policy.methods) else { continue };
            let Some(by_host) = policy.host_fit(caller.request) else { continue };
            let Some(account_check) = conditions::check(policy, caller, &mut self.values) else {
                continue;
            };
            if policy.queues() {
                match by_path.max(by_method).max(by_host) {
                    Fit::Direct => self.has_direct_queue = true,
                    Fit::Implied => self.implied_queues.push(index),
                    Fit::Overridden => continue,
                }
            }
            let prices = tried.each().map(|spelling| price(policy, found, spelling));
            let cost = prices.max().unwrap_or_default();
            let place = matches.partition_point(|other| other.policy < index);
            matches.insert(place, Match { policy: index, cost, optional: 0, account_check });
        }
    }
}

fn on_every_path(policy: usize) -> RouteMatch {
    RouteMatch { policy, role: Role::Route, spellings: Spellings::AS_SENT }
}

/// `hits` are those of one policy. The origin may read any of the spellings, so the one that limits
/// most decides: a route needs one of them, and an exception all.
fn path_fit(found: &[RouteMatch], tried: Spellings) -> Option<Fit> {
    let hit_as = |role: Role| {
        let in_role = found.iter().filter(|route| route.role == role);
        in_role.fold(Spellings::default(), |all, route| all.with(route.spellings))
    };
    let (routed, excepted) = (hit_as(Role::Route), hit_as(Role::Exception));
    if excepted.contains(tried) {
        None
    } else if routed.meets(tried.whole()) && !excepted.contains(tried.whole()) {
        Some(Fit::Direct)
    } else {
        Some(Fit::Implied)
    }
}

fn price(policy: &Policy, found: &[RouteMatch], spelling: Spellings) -> Units {
    let priced = found.iter().find_map(|route| match route.role {
        Role::Price(place) if route.spellings.contains(spelling) => policy.cost.routes.get(place),
        _ => None,
    });
    priced.map_or(policy.cost.default, |(_, cost)| *cost)
}
