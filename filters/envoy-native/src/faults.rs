//! Keeps a fault in the module from ending Envoy, and says what it was.

use std::io::Write;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicU64, Ordering};

use crate::abi::{self, Level};

/// A fault that every request meets would otherwise fill the log.
const LOGGED_PANICS: u64 = 100;

static UNCOUNTED_PANICS: AtomicU64 = AtomicU64::new(0);

/// `None` if it has panicked.
pub fn guarded<T>(act: impl FnOnce() -> T) -> Option<T> {
    let result = panic::catch_unwind(AssertUnwindSafe(act)).ok();
    if result.is_none() {
        UNCOUNTED_PANICS.fetch_add(1, Ordering::Relaxed);
    }
    result
}

/// How many panics there have been since this was last asked.
pub fn take_panics() -> u64 {
    UNCOUNTED_PANICS.swap(0, Ordering::Relaxed)
}

pub fn log_panics() {
    static PANICS: AtomicU64 = AtomicU64::new(0);
    panic::set_hook(Box::new(|panic| {
        if PANICS.fetch_add(1, Ordering::Relaxed) < LOGGED_PANICS {
            abi::log(Level::Critical, &panic.to_string());
        }
    }));
}

/// It goes to standard error, because such an Envoy may lack the callback for its log too.
pub fn explain_old_envoy(missing: &str) {
    let _ = writeln!(
        std::io::stderr(),
        "levee: the native module needs Envoy 1.40 or later, and this one has no callback {missing}. \
         Upgrade Envoy, or use levee.wasm"
    );
}
