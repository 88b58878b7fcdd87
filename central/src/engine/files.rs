//! The limiter's own policy file, and those of proxies whose file differs from it.
//!
//! A proxy's file says which policies match a request. If the limiter's file has a central policy
//! of the same name for that caller, the limiter's numbers are used.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};

use hashbrown::HashMap;
use levee::account::Account;
use levee::config::{OnFailure, Scope};
use levee::matching::Matcher;
use levee::wire::live::Effect;
use levee::{Config, Millis, Policy, Timestamp};

/// How many proxies' files are kept. A proxy whose file was dropped uploads it again, at the cost
/// of a round trip.
const MAX_OTHERS: usize = 32;
const CATCHING_UP: Millis = Millis(3_000);

pub struct OwnFile {
    /// The file with the live rules in it.
    pub config: Arc<Config>,
    /// How many of the policies are the file's own. Those of live rules follow them.
    pub written_policies: usize,
    central_by_name: HashMap<String, Vec<usize>>,
    /// For requests that come over RLS, which no proxy has matched.
    matcher: Mutex<Matcher>,
    pub reads_path: bool,
}

impl OwnFile {
    pub fn new(file: &Config, live_rules: &[(u32, Effect)]) -> Arc<OwnFile> {
        let mut config =
            levee::live::apply(file, live_rules.iter().map(|(id, effect)| (*id, effect)));
        let written_policies = file.policies.len();
        // Each proxy counts a live throttle itself, but for callers over RLS only the limiter can.
        for throttle in
            config.policies[written_policies..].iter_mut().filter(|policy| !policy.denies())
        {
            throttle.scope = Scope::Central { on_failure: OnFailure::Open, is_strict: true };
        }
        let mut central_by_name: HashMap<String, Vec<usize>> = HashMap::new();
        for (index, policy) in
            config.policies.iter().enumerate().filter(|(_, policy)| policy.is_central())
        {
            central_by_name.entry_ref(&policy.name).or_default().push(index);
        }
        let matcher = Mutex::new(Matcher::new(&config.policies));
        let reads_path = config
            .policies
            .iter()
            .any(|policy| (policy.is_central() || policy.denies()) && policy.needs_path());
        Arc::new(OwnFile {
            config: Arc::new(config),
            written_policies,
            central_by_name,
            matcher,
            reads_path,
        })
    }

    pub fn matcher(&self) -> MutexGuard<'_, Matcher> {
        crate::locked(&self.matcher)
    }

    /// For a policy in a proxy's file, the policy whose numbers are enforced, and the file that has
    /// it.
    pub fn counterpart<'a>(
        &'a self,
        file: &'a Config,
        policy: &'a Policy,
        account: Option<Account>,
    ) -> (&'a Config, &'a Policy) {
        if std::ptr::eq(file, &*self.config) {
            return (file, policy);
        }
        let tier = self.config.plans.tier_of(account);
        let mut namesakes = self
            .central_by_name
            .get(&policy.name)
            .into_iter()
            .flatten()
            .map(|&index| &self.config.policies[index]);
        // A proxy frees permits and queues requests only where its own file says so, so both files
        // must agree on that. Its costs, too, are in the unit of its own file.
        let is_alike = |own: &Policy| {
            (own.holds_permits(), own.queues()) == (policy.holds_permits(), policy.queues())
                && (own.distinct.is_some(), own.obedience.is_some())
                    == (policy.distinct.is_some(), policy.obedience.is_some())
                && own.denomination() == policy.denomination()
        };
        namesakes
            .find(|own| own.tiers.cover(tier) && is_alike(own))
            .map_or((file, policy), |own| (&self.config, own))
    }
}

pub struct Files {
    own: Arc<OwnFile>,
    /// Proxies' files by their digests, the oldest first.
    others: VecDeque<(u64, Arc<Config>)>,
    /// The digest of the limiter's file before the last reload, and when a proxy first used it
    /// after the reload.
    former: Option<(u64, Option<Timestamp>)>,
}

impl Files {
    pub fn new(own: Arc<OwnFile>) -> Files {
        Files { own, others: VecDeque::new(), former: None }
    }

    pub fn own(&self) -> Arc<OwnFile> {
        Arc::clone(&self.own)
    }

    pub fn find(&self, digest: u64) -> Option<Arc<Config>> {
        let known = self.others.iter().map(|(digest, config)| (*digest, config));
        let mut known = [(self.own.config.digest, &self.own.config)].into_iter().chain(known);
        known.find(|(known, _)| *known == digest).map(|(_, config)| Arc::clone(config))
    }

    /// Whether a proxy has the limiter's file. After a reload, the former file counts too for 3 s,
    /// while proxies catch up.
    pub fn is_current(&mut self, digest: u64, now: Timestamp) -> bool {
        let former = self.former.as_mut().filter(|(former, _)| *former == digest);
        digest == self.own.config.digest
            || former.is_some_and(|(_, seen)| seen.get_or_insert(now).is_within(CATCHING_UP, now))
    }

    pub fn knows(&self, digest: u64) -> bool {
        self.find(digest).is_some()
    }

    pub fn add(&mut self, digest: u64, config: impl Into<Arc<Config>>) {
        self.others.retain(|(known, _)| *known != digest);
        self.others.push_back((digest, config.into()));
        if self.others.len() > MAX_OTHERS {
            self.others.pop_front();
        }
    }

    /// For the same file with other live rules. Returns the former, which can be slow to free.
    pub fn update_own(&mut self, own: Arc<OwnFile>) -> Arc<OwnFile> {
        std::mem::replace(&mut self.own, own)
    }

    /// `former` is kept for the proxies that still have it. It must have no live rules in it, because
    /// nothing would end them there.
    pub fn replace_own(&mut self, own: Arc<OwnFile>, former: Config) {
        self.own = own;
        self.former = Some((former.digest, None));
        self.add(former.digest, former);
    }
}
