//! Units that a fixed window admits past its limit.

use super::{Rule, Units};

/// Where an account stands with a rule's overage. It is all zero under a rule that has none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Overage {
    /// The most units that are admitted past the limit, or [`Overage::UNLIMITED`].
    pub cap: Units,
    /// The units that the account has used past the limit in this window.
    pub used: Units,
    /// Whether the request at hand needed some of them.
    pub is_needed: bool,
}

impl Overage {
    pub const UNLIMITED: Units = Units::MAX;

    /// `before` and `after` are the units that the account had spent without and with a request,
    /// and `needed` is what had to fit for it.
    pub fn of(rule: &Rule, before: Units, after: Units, needed: Units) -> Overage {
        if rule.overage == 0 {
            return Overage::default();
        }
        Overage {
            cap: rule.overage,
            used: after.saturating_sub(rule.limit),
            is_needed: needed > rule.limit.saturating_sub(before),
        }
    }

    /// `None` if there is no cap.
    pub fn remaining(self) -> Option<Units> {
        (self.cap != Overage::UNLIMITED).then(|| self.cap.saturating_sub(self.used))
    }
}
