//! What a test can look at. Each figure is for all proxies together.

use levee::wire::live::Target;
use levee_central::summary::overview::PolicyRow;
use levee_central::summary::{Counts, Matched};

use super::Harness;
use crate::limiter::time;

impl Harness {
    /// A counter by its name in Envoy without `wasmcustom.`, such as `levee.policy.flood.refused`.
    /// Workers report every 100 ms, so [`advance`](Harness::advance) first.
    pub fn counter(&self, name: &str) -> Option<u64> {
        self.proxies.iter().map(|proxy| proxy.process.borrow().metric(name)).sum()
    }

    /// How many times the VMs have defined a metric. Envoy allocates memory for every definition.
    pub fn metric_count(&self) -> usize {
        let threads = self.proxies.iter().flat_map(|proxy| &proxy.threads);
        threads.map(|vm| vm.borrow_mut().state().metric_handles).sum()
    }

    /// Every line that the module has logged.
    pub fn logs(&self) -> Vec<String> {
        self.proxies.iter().flat_map(|proxy| proxy.process.borrow().logs.clone()).collect()
    }

    /// How many keys shared data holds.
    pub fn shared_keys(&self) -> usize {
        self.proxies.iter().map(|proxy| proxy.process.borrow().shared_data.len()).sum()
    }

    /// The size of the VMs' memories, in bytes.
    pub fn module_memory(&self) -> usize {
        self.proxies
            .iter()
            .flat_map(|proxy| &proxy.threads)
            .map(|vm| vm.borrow().memory_bytes())
            .sum()
    }

    /// How many root contexts are alive: one for each thread, and more while old ones drain.
    pub fn roots(&self) -> usize {
        self.proxies
            .iter()
            .flat_map(|proxy| &proxy.threads)
            .map(|vm| vm.borrow_mut().state().roots.len())
            .sum()
    }

    /// How often the module has called the host. These calls are most of its cost in Envoy.
    pub fn host_calls(&self) -> u64 {
        self.proxies.iter().map(|proxy| proxy.process.borrow().host_calls).sum()
    }

    /// What `levee top` would show.
    pub fn top(&self) -> crate::Overview {
        self.central.overview(self.now())
    }

    /// How many recent requests the limiter would say that a live rule matches.
    pub fn matched(&self, target: &Target) -> Option<Matched> {
        self.central.traffic(self.now()).matched(target, time(self.now()))
    }

    /// What the dashboard's chart shows for a row of [`top`](Harness::top): its counts in each step.
    pub fn history(&self, row: &PolicyRow) -> Vec<Counts> {
        self.central.traffic(self.now()).history(row, time(self.now()))
    }

    /// How many lookups the keys [endpoint](Harness::set_lookup_delay) has had.
    pub fn lookups(&self) -> u64 {
        self.central.directory.started_lookups()
    }

    /// How many reports of traffic the limiter has taken.
    pub fn limiter_reports(&self) -> u64 {
        self.central.reports
    }

    /// How many calls the limiter has served, apart from reports of traffic.
    pub fn limiter_calls(&self) -> u64 {
        self.central.calls
    }

    /// The account's periods under the named policy, the oldest first, as `levee export usage` has them.
    pub fn billed(&self, account: &str, policy: &str) -> Vec<levee_central::Period> {
        self.central.periods(account, policy, self.now())
    }

    /// The name that is stored with those periods, if the limiter has learnt it.
    pub fn billed_name(&self, account: &str, policy: &str) -> Option<String> {
        self.central.ledger(account, policy)?.account_name().map(String::from)
    }
}
