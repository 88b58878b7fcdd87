//! The signals that ask a server to stop.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGXFSZ};

/// Returns a test of whether one has come.
pub fn catch_stop() -> std::io::Result<impl Fn() -> bool> {
    let has_come = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM, SIGHUP, SIGQUIT] {
        signal_hook::flag::register(signal, Arc::clone(&has_come))?;
    }
    // Past a cap on file size a write should fail, as on a full disk, rather than end the process.
    signal_hook::flag::register(SIGXFSZ, Arc::default())?;
    Ok(move || has_come.load(Ordering::Relaxed))
}
