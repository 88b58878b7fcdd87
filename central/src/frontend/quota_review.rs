//! Tells when the list of accounts near a quota may have been outdated by a change of limits.

use std::sync::{Arc, Mutex, Weak};

use crate::engine::files::OwnFile;
use crate::locked;

/// The limiter's file, with its live rules, as it was at the last review.
#[derive(Default)]
pub struct QuotaReview(Mutex<Weak<OwnFile>>);

impl QuotaReview {
    /// Whether a review is due under this file. The caller then has to make it.
    pub fn take_due(&self, file: &Arc<OwnFile>) -> bool {
        let reviewed = std::mem::replace(&mut *locked(&self.0), Arc::downgrade(file));
        reviewed.as_ptr() != Arc::as_ptr(file)
    }

    pub fn make_due(&self) {
        *locked(&self.0) = Weak::new();
    }
}
