//! One policy file that Envoy has loaded, with its lanes.

use std::sync::{Arc, Mutex};

use levee::adapter::{CallFormat, LimiterRole, MetricHost, MetricKind, Metrics, REPORT_VARIABLE};
use levee::worker::Setup;
use levee::{Config, Policy, Worker};

use crate::abi::{self, ConfigMetrics, FilterConfig, Level, MainThread};
use crate::calls::Carrier;
use crate::lane::Lane;
use crate::memory::{Memory, NativeTable};
use crate::{calls, faults, locked, now, timer};

/// So many of Envoy's workers share their leases, identities and calls. A request holds the lock for a
/// few percent of its time, so more of them would begin to wait for each other.
const WORKERS_PER_SHARED_LANE: usize = 4;

/// The files that Envoy has not destroyed yet, the oldest first.
static LOADED: Mutex<Vec<Arc<Plugin>>> = Mutex::new(Vec::new());

pub struct Plugin {
    /// Envoy's `filter_name`.
    name: Vec<u8>,
    file: Arc<File>,
    lanes: Vec<Arc<Lane>>,
    workers_per_lane: usize,
}

/// What all lanes of one policy file share. It outlives the plugin while they have usage to hand over.
pub struct File {
    pub config: Config,
    pub memory: Memory,
    pub call_format: CallFormat,
    pub metrics: Metrics<ConfigMetrics>,
    envoy: Arc<FilterConfig>,
    text: Vec<u8>,
    reports_as: Option<String>,
    panics: Option<(ConfigMetrics, usize)>,
}

impl Plugin {
    /// `None` if the file is rejected, which the log then explains.
    pub fn start(
        main: MainThread,
        envoy: &Arc<FilterConfig>,
        name: Vec<u8>,
        text: Vec<u8>,
    ) -> Option<Arc<Plugin>> {
        let config = Config::parse(&text).inspect_err(|faults| {
            for fault in faults.to_string().lines() {
                abi::log(Level::Error, &format!("policy file rejected: {fault}"));
            }
        });
        let file = Arc::new(File::new(config.ok()?, text, &name, envoy));
        // Reading a large body would keep the other workers of its lane waiting.
        let reads_bytes = |policy: &Policy| policy.reads_body() || policy.counts_messages();
        let is_shared =
            file.config.needs_limiter() && !file.config.policies.iter().any(reads_bytes);
        let workers_per_lane = if is_shared { WORKERS_PER_SHARED_LANE } else { 1 };
        let lanes = (0..main.workers().max(1).div_ceil(workers_per_lane)).map(|_| Lane::new(&file));
        let Some(lanes) = lanes.collect::<Option<Vec<_>>>().filter(|_| timer::start()) else {
            abi::log(Level::Error, "cannot start, because it gets no random numbers or no thread");
            return None;
        };
        let plugin = Arc::new(Plugin { name, file, lanes, workers_per_lane });
        let mut loaded = locked(&LOADED);
        let replaced: Vec<_> = loaded.iter().filter(|old| plugin.replaces(old)).cloned().collect();
        loaded.push(Arc::clone(&plugin));
        drop(loaded);
        for lane in replaced.iter().flat_map(|old| &old.lanes) {
            lane.precede(plugin.lane(0)?);
        }
        calls::add_config(Carrier::PolicyFile, envoy);
        plugin.lanes.iter().for_each(Lane::tick);
        Some(plugin)
    }

    /// The file that Envoy has last loaded under this `filter_name`.
    pub fn newest(name: &[u8]) -> Option<Arc<Plugin>> {
        locked(&LOADED).iter().rfind(|plugin| plugin.name == name).cloned()
    }

    pub fn config(&self) -> &Config {
        &self.file.config
    }

    /// The lane for Envoy's worker of this number.
    pub fn lane(&self, worker: usize) -> Option<&Arc<Lane>> {
        self.lanes.get(worker / self.workers_per_lane).or(self.lanes.first())
    }

    /// Call this when Envoy destroys the config. Its lanes go on until they have handed over what they hold.
    pub fn retire(self: &Arc<Plugin>) {
        locked(&LOADED).retain(|other| !Arc::ptr_eq(other, self));
        self.lanes.iter().for_each(Lane::retire);
    }

    fn replaces(&self, older: &Plugin) -> bool {
        self.name == older.name && self.config().digest != older.config().digest
    }
}

impl File {
    fn new(config: Config, text: Vec<u8>, name: &[u8], envoy: &Arc<FilterConfig>) -> File {
        let role = LimiterRole::of(&config, || std::env::var_os(REPORT_VARIABLE).is_some());
        // Envoy does not tell a module its node's id.
        let host_name = || std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
        let host = ConfigMetrics(Arc::clone(envoy));
        File {
            memory: Memory::named(config.table_name.as_ref().map_or(name, |own| own.as_bytes())),
            call_format: CallFormat::new(&config, std::env::var("LEVEE_TOKEN").ok().as_deref()),
            metrics: Metrics::define(host.clone(), &config),
            reports_as: role.reports_as(|| host_name().trim().into()),
            panics: host.define(MetricKind::Counter, "levee.panics").map(|id| (host, id)),
            envoy: Arc::clone(envoy),
            text,
            config,
        }
    }

    pub fn envoy(&self) -> &Arc<FilterConfig> {
        &self.envoy
    }

    pub fn new_worker(&self) -> Option<Worker<NativeTable>> {
        let (mut secret, now) = ([0; 16], now());
        getrandom::fill(&mut secret).ok()?;
        let setup = Setup {
            random: getrandom::u64().ok()?,
            reports_as: self.reports_as.clone(),
            fetches_rules: true,
            is_transient: false,
            now,
        };
        let table = self.memory.table(self.config.slots, secret, now)?;
        Some(Worker::new(self.config.clone(), &self.text, table, setup))
    }

    /// Adds the panics that no file has counted yet to this one's metric.
    pub fn count_panics(&self) {
        if let Some((host, id)) = &self.panics {
            host.record(MetricKind::Counter, *id, faults::take_panics());
        }
    }
}
