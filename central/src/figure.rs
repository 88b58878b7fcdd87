//! Limits and usage as the JSON of the usage page and the admin port has them.

use std::fmt;

use levee::{Denomination, Units};
use serde::{Deserialize, Serialize};

/// A JSON number, which has a fraction or an exponent only if it is money.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Figure {
    Count(u64),
    /// In the currency. No limit has more digits than this type holds exactly.
    Money(f64),
}

impl Figure {
    pub fn new(units: Units, denomination: Denomination) -> Figure {
        match denomination {
            Denomination::Count => Figure::Count(units),
            Denomination::Money => Figure::Money(units as f64 / Denomination::MILLIONTHS as f64),
        }
    }

    /// The sum of two figures of one denomination.
    pub fn plus(self, other: Figure) -> Figure {
        let denomination = match self {
            Figure::Count(_) => Denomination::Count,
            Figure::Money(_) => Denomination::Money,
        };
        Figure::new(self.units().saturating_add(other.units()), denomination)
    }

    fn units(self) -> Units {
        match self {
            Figure::Count(count) => count,
            Figure::Money(money) => (money * Denomination::MILLIONTHS as f64).round() as Units,
        }
    }

    pub fn to_f64(self) -> f64 {
        match self {
            Figure::Count(count) => count as f64,
            Figure::Money(money) => money,
        }
    }

    pub fn is_zero(self) -> bool {
        matches!(self, Figure::Count(0) | Figure::Money(0.0))
    }
}

impl Default for Figure {
    fn default() -> Figure {
        Figure::Count(0)
    }
}

impl PartialEq<u64> for Figure {
    fn eq(&self, count: &u64) -> bool {
        *self == Figure::Count(*count)
    }
}

impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Figure::Count(count) => count.fmt(f),
            Figure::Money(_) => Denomination::Money.amount(self.units()).fmt(f),
        }
    }
}
