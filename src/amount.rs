//! Numbers of units as people read them.

use core::fmt;

use crate::Units;

/// What one of a policy's units is worth.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Denomination {
    /// One request, token or other thing that is counted whole.
    #[default]
    Count,
    /// A millionth of the currency of the file's prices.
    Money,
}

impl Denomination {
    /// The units in one dollar, or whatever the currency is.
    pub const MILLIONTHS: Units = 1_000_000;

    pub fn amount(self, units: Units) -> Amount {
        Amount { units, denomination: self }
    }
}

/// It is displayed as a JSON number. Money is exact, in the currency, with two to six decimals.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Amount {
    units: Units,
    denomination: Denomination,
}

impl Amount {
    /// For a format that takes only integers. Money is rounded up, so that 0 means none at all.
    pub fn whole(self) -> u64 {
        match self.denomination {
            Denomination::Count => self.units,
            Denomination::Money => self.units.div_ceil(Denomination::MILLIONTHS),
        }
    }
}

impl fmt::Display for Amount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.denomination == Denomination::Count {
            return self.units.fmt(f);
        }
        let (mut fraction, mut decimals) = (self.units % Denomination::MILLIONTHS, 6);
        while decimals > 2 && fraction.is_multiple_of(10) {
            (fraction, decimals) = (fraction / 10, decimals - 1);
        }
        write!(f, "{}.{fraction:0decimals$}", self.units / Denomination::MILLIONTHS)
    }
}
