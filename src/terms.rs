//! An account's terms: what the key directory or a token says of it, besides its tier.
//!
//! They are kept as they were given, even where they make no sense. A bad term is ignored when it is
//! used, and the limiter reports it, so that it never makes a key invalid.

use crate::hash::stable_hash;
use crate::prelude::*;
use crate::time::Timestamp;

/// The most limits of its own that an account can have.
pub const MAX_OWN_LIMITS: usize = 32;
/// A longer name is not sent to the limiter.
const MAX_NAME_BYTES: usize = 256;
/// A policy's name has at most 64 characters, so one more tells any longer text from it.
const MAX_POLICY_CHARACTERS: usize = 65;

/// An account's own limit. Only a policy can tell whether its number is units or money.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OwnLimit(u64);

impl OwnLimit {
    pub const UNLIMITED: OwnLimit = OwnLimit(f64::INFINITY.to_bits());
    /// For a value that is neither a number nor `"unlimited"`.
    pub const UNREADABLE: OwnLimit = OwnLimit(f64::NAN.to_bits());

    pub fn of_number(number: f64) -> OwnLimit {
        if number.is_finite() && number >= 0.0 {
            OwnLimit(number.to_bits())
        } else {
            OwnLimit::UNREADABLE
        }
    }

    /// Many services can give a number only as text.
    pub fn of_text(text: &[u8]) -> OwnLimit {
        match str::from_utf8(text.trim_ascii()) {
            Ok(text) if text.eq_ignore_ascii_case("unlimited") => OwnLimit::UNLIMITED,
            Ok(text) => text.parse().map_or(OwnLimit::UNREADABLE, OwnLimit::of_number),
            Err(_) => OwnLimit::UNREADABLE,
        }
    }

    /// `None` if it is unlimited or unreadable.
    pub fn number(self) -> Option<f64> {
        Some(f64::from_bits(self.0)).filter(|number| number.is_finite() && *number >= 0.0)
    }

    pub(crate) fn to_bits(self) -> u64 {
        self.0
    }

    pub(crate) fn from_bits(bits: u64) -> OwnLimit {
        OwnLimit(bits)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Terms {
    /// From a token or a keys endpoint. Every replica has a keys file's names already.
    name: Option<String>,
    /// 0 stands for a value that is no day of a month.
    billing_day: Option<u8>,
    /// By the name of their policy.
    limits: Vec<(String, OwnLimit)>,
    /// When a keys endpoint is known to have given them. It is zero if nothing is known of that.
    date: Timestamp,
}

impl Terms {
    pub fn set_name(&mut self, name: &[u8]) {
        self.name = (name.len() <= MAX_NAME_BYTES).then(|| String::from_utf8_lossy(name).into());
    }

    pub fn set_date(&mut self, date: Timestamp) {
        self.date = date;
    }

    /// `day` is `None` if the value was not a whole number.
    pub fn set_billing_day(&mut self, day: Option<u64>) {
        self.billing_day = Some(day.filter(|day| *day <= 31).unwrap_or(0) as u8);
    }

    pub fn set_billing_day_from_text(&mut self, text: &[u8]) {
        let day = str::from_utf8(text.trim_ascii()).ok().and_then(|text| text.parse().ok());
        self.set_billing_day(day);
    }

    /// One limit past [`MAX_OWN_LIMITS`] is kept, so that the excess can be reported.
    pub fn add_limit(&mut self, policy: &[u8], limit: OwnLimit) {
        if self.limits.len() <= MAX_OWN_LIMITS {
            let policy = policy.get(..MAX_POLICY_CHARACTERS).unwrap_or(policy);
            self.limits.push((String::from_utf8_lossy(policy).into(), limit));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.name.is_none() && !self.bear_on_limits()
    }

    /// Whether they are more than a name.
    pub fn bear_on_limits(&self) -> bool {
        self.billing_day.is_some() || !self.limits.is_empty()
    }

    pub fn name(&self) -> Option<&str> {
        self.name.as_deref()
    }

    pub fn date(&self) -> Timestamp {
        self.date
    }

    /// Whether they differ in nothing but their date.
    pub fn agree_with(&self, other: &Terms) -> bool {
        let Terms { name, billing_day, limits, date: _ } = self;
        (name, billing_day, limits) == (&other.name, &other.billing_day, &other.limits)
    }

    /// From 1 to 31.
    pub fn billing_day(&self) -> u8 {
        self.billing_day.unwrap_or(1).max(1)
    }

    /// As [`set_billing_day`](Terms::set_billing_day) has left it.
    pub fn given_billing_day(&self) -> Option<u8> {
        self.billing_day
    }

    pub fn limits(&self) -> &[(String, OwnLimit)] {
        &self.limits
    }

    pub fn limit(&self, policy: &str) -> Option<OwnLimit> {
        let mut kept = self.limits.iter().take(MAX_OWN_LIMITS);
        kept.find(|(name, _)| name == policy).map(|(_, limit)| *limit)
    }

    /// Differs between terms whose limits differ.
    pub(crate) fn limits_digest(&self) -> u64 {
        self.limits.iter().fold(0, |digest: u64, (policy, limit)| {
            stable_hash(&[&digest.to_le_bytes(), policy.as_bytes(), &limit.0.to_le_bytes()])
        })
    }
}
