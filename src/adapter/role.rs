//! What a proxy needs the limiter for.

use crate::Config;
use crate::prelude::*;

/// `levee run` sets this environment variable to get reports, whatever the policy file is.
pub const REPORT_VARIABLE: &str = "LEVEE_REPORT";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LimiterRole {
    /// It is never called.
    Absent,
    /// It is an RLS server, which takes no reports and has no live rules.
    DecisionsOnly,
    Full,
}

impl LimiterRole {
    /// `wants_reports` tells whether [`REPORT_VARIABLE`] is set.
    pub fn of(config: &Config, wants_reports: impl FnOnce() -> bool) -> LimiterRole {
        if !(config.has_limiter() || wants_reports()) {
            LimiterRole::Absent
        } else if config.central.speaks_rls {
            LimiterRole::DecisionsOnly
        } else {
            LimiterRole::Full
        }
    }

    /// The name under which the proxy reports, if it does.
    pub fn reports_as(self, name: impl FnOnce() -> String) -> Option<String> {
        (self == LimiterRole::Full).then(name)
    }
}
