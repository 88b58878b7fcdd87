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
            Figure::Money(money) => {
                let units = (money * Denomination::MILLIONTHS as f64).round() as Units;
                Denomination::Money.amount(units).fmt(f)
            }
        }
    }
}
