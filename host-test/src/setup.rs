//! The choices that are made before a harness starts.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::{Harness, Host};

/// 2027-01-01T00:00:00Z
const DEFAULT_START: std::time::Duration = std::time::Duration::from_secs(1_798_761_600);

/// A harness yet to be started.
///
/// ```
/// # use levee_host_test::{Request, Setup};
/// let policy = r#"{"policies": [{"limit": 5, "window": "1m"}]}"#;
/// let mut proxy = Setup::new(policy).workers(8).seed(7).swap_conflicts(0.3).start()?;
///
/// let responses = proxy.race(vec![Request::get("/"); 40]);
/// assert_eq!(responses.iter().filter(|response| response.forwarded).count(), 5);
/// # Ok::<(), levee_host_test::Rejected>(())
/// ```
#[derive(Clone, Debug)]
pub struct Setup {
    pub(crate) policy: Vec<u8>,
    pub(crate) keys: Option<Vec<u8>>,
    pub(crate) store: Option<PathBuf>,
    pub(crate) token: Option<String>,
    pub(crate) proxies: usize,
    pub(crate) workers: usize,
    pub(crate) host: Host,
    pub(crate) seed: u64,
    pub(crate) clock: SystemTime,
    pub(crate) swap_conflicts: f64,
    pub(crate) use_remote_address: bool,
    pub(crate) fetches_rules: bool,
    pub(crate) holds_headers: bool,
    pub(crate) module: Option<Vec<u8>>,
}

/// A policy file or keys file was refused. This holds the reasons.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Rejected(pub String);

impl Setup {
    /// One proxy with one worker, seed 0, the clock at 2027-01-01T00:00:00Z, and no failures.
    pub fn new(policy: impl AsRef<[u8]>) -> Setup {
        Setup {
            policy: policy.as_ref().into(),
            keys: None,
            store: None,
            token: Some(crate::limiter::TOKEN.into()),
            proxies: 1,
            workers: 1,
            host: Host::Envoy,
            seed: 0,
            clock: SystemTime::UNIX_EPOCH + DEFAULT_START,
            swap_conflicts: 0.0,
            use_remote_address: true,
            fetches_rules: false,
            holds_headers: true,
            module: None,
        }
    }

    /// Gives the limiter a keys file. Without one, no key is valid.
    pub fn keys(self, file: impl AsRef<[u8]>) -> Setup {
        Setup { keys: Some(file.as_ref().into()), ..self }
    }

    /// Gives the limiter its real store on disk, in place of one in memory.
    pub fn store(self, folder: &Path) -> Setup {
        Setup { store: Some(folder.into()), ..self }
    }

    /// Sets the proxies' `LEVEE_TOKEN`, which is otherwise the limiter's.
    pub fn token(self, token: Option<&str>) -> Setup {
        Setup { token: token.map(String::from), ..self }
    }

    /// Sets the number of proxies. Each has its own shared data, and all call one limiter.
    pub fn proxies(self, proxies: usize) -> Setup {
        Setup { proxies: proxies.max(1), ..self }
    }

    /// Sets the number of workers in each proxy. Each is a VM of its own, and they share the proxy's
    /// shared data.
    pub fn workers(self, workers: usize) -> Setup {
        Setup { workers: workers.max(1), ..self }
    }

    /// Decides the module's randomness, which worker gets a request, and when injected failures happen.
    pub fn seed(self, seed: u64) -> Setup {
        Setup { seed, ..self }
    }

    /// Sets the clock to an RFC 3339 time. Panics if it is not one.
    #[track_caller]
    pub fn at(self, time: &str) -> Setup {
        let time: jiff::Timestamp = time.parse().expect("an RFC 3339 time");
        self.clock(time.try_into().expect("a time that the system can hold"))
    }

    /// Sets the clock.
    pub fn clock(self, clock: SystemTime) -> Setup {
        Setup { clock, ..self }
    }

    /// Makes this share of compare-and-swaps on counters fail, as if another worker had come first.
    pub fn swap_conflicts(self, share: f64) -> Setup {
        Setup { swap_conflicts: share.clamp(0.0, 1.0), ..self }
    }

    /// Envoy's setting of that name. It is true here and in what `levee export envoy` writes, but
    /// Envoy's own default is false, which believes X-Forwarded-For.
    pub fn use_remote_address(self, use_remote_address: bool) -> Setup {
        Setup { use_remote_address, ..self }
    }

    /// Envoy's setting of that name, with which a request's headers wait while Levee reads its body. It
    /// is true here and in what `levee export envoy` writes, but Envoy's own default is false.
    pub fn allow_on_headers_stop_iteration(self, holds_headers: bool) -> Setup {
        Setup { holds_headers, ..self }
    }

    /// Has the proxies fetch live rules, as real ones do. That takes two ticks a second for each worker,
    /// so skipping a month is no longer free.
    pub fn live_rules(self) -> Setup {
        Setup { fetches_rules: true, ..self }
    }

    /// Behaves as another proxy than Envoy.
    pub fn host(self, host: Host) -> Setup {
        Setup { host, ..self }
    }

    /// Runs another build of the module in place of [`MODULE`](crate::MODULE).
    pub fn module(self, wasm: &[u8]) -> Setup {
        Setup { module: Some(wasm.into()), ..self }
    }

    /// Loads the module and gives it the policy file.
    pub fn start(self) -> Result<Harness, Rejected> {
        Harness::start(self)
    }
}
