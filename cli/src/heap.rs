//! Gives the memory that a burst has freed back to the system.
//!
//! glibc keeps what each of its arenas has once held, so a limiter would seem to grow with each burst.

use std::time::{Duration, Instant};

const TRIM_INTERVAL: Duration = Duration::from_secs(10);

pub struct Heap {
    trimmed_at: Instant,
}

impl Heap {
    pub fn new() -> Heap {
        Heap { trimmed_at: Instant::now() }
    }

    pub fn trim_if_due(&mut self) {
        if self.trimmed_at.elapsed() >= TRIM_INTERVAL {
            self.trimmed_at = Instant::now();
            #[cfg(target_env = "gnu")]
            // SAFETY: it has no precondition, and takes each arena's lock by itself.
            unsafe {
                nix::libc::malloc_trim(0);
            }
        }
    }
}
