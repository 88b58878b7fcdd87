//! A ledger's periods as rows, for `levee export usage` and for an account's history.

use std::fmt::{self, Write};
use std::str::FromStr;

use levee::account::AccountId;
use levee::{Denomination, Timestamp};
use serde::{Deserialize, Serialize};

use crate::Figure;
use crate::engine::ledger::{Ledger, Period};

/// A spreadsheet keeps this many digits of a number, and turns the rest into zeros.
const SPREADSHEET_DIGITS: usize = 15;

/// A calendar month, written as `2027-01`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Month {
    year: i16,
    month: i8,
}

/// What one account used under one policy in one period.
#[derive(Serialize, Deserialize)]
pub struct UsageRow {
    pub account: String,
    pub policy: String,
    pub period_start: String,
    /// The first instant after the period.
    pub period_end: String,
    pub used: Figure,
    /// `None` if the account had no limit.
    pub limit: Option<Figure>,
    pub overage: Figure,
    pub forgiven: Figure,
    pub is_money: bool,
}

impl FromStr for Month {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Month, &'static str> {
        let date = format!("{text}-01").parse::<jiff::civil::Date>().ok();
        let month = date.map(|date| Month { year: date.year(), month: date.month() });
        month
            .filter(|month| month.to_string() == text)
            .ok_or("the period must be a year and a month, such as 2027-01")
    }
}

impl fmt::Display for Month {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04}-{:02}", self.year, self.month)
    }
}

impl Month {
    /// Whether the period began in this month, in its own time zone.
    pub fn has(self, period: &Period) -> bool {
        period.month() == Some((self.year, self.month))
    }
}

impl UsageRow {
    pub const CSV_HEADER: &str =
        "account,policy,period_start,period_end,used,limit,overage,forgiven,is_money\r\n";

    pub fn new(account: &str, ledger: &Ledger, period: &Period) -> UsageRow {
        UsageRow::of_policy(account, ledger.policy(), period)
    }

    pub fn of_policy(account: &str, policy: &str, period: &Period) -> UsageRow {
        let denomination =
            if period.is_money() { Denomination::Money } else { Denomination::Count };
        let figure = |units| Figure::new(units, denomination);
        UsageRow {
            account: account.into(),
            policy: policy.into(),
            period_start: in_utc(period.start()),
            period_end: in_utc(period.end()),
            used: figure(period.used()),
            limit: period.limit().map(figure),
            overage: figure(period.overage()),
            forgiven: figure(period.forgiven()),
            is_money: period.is_money(),
        }
    }

    /// Stands in for a name that the limiter has never learnt. It starts with the account's label in
    /// logs, and has the whole hash so that no two accounts share it.
    pub fn nameless(account: AccountId) -> String {
        format!("account#{}", hex::encode(account.0))
    }

    /// Adds a line in the format of RFC 4180.
    pub fn write_csv(&self, output: &mut String) {
        let UsageRow { period_start, period_end, used, overage, forgiven, is_money, .. } = self;
        let (account, policy) = (text_cell(&self.account), text_cell(&self.policy));
        let limit = self.limit.map(|limit| limit.to_string()).unwrap_or_default();
        let _ = write!(
            output,
            "{account},{policy},{period_start},{period_end},{used},{limit},{overage},{forgiven},{is_money}\r\n"
        );
    }
}

pub(crate) fn in_utc(time: Timestamp) -> String {
    let instant = time.0.try_into().ok().and_then(|ms| jiff::Timestamp::from_millisecond(ms).ok());
    instant.unwrap_or(jiff::Timestamp::MAX).to_string()
}

/// A name as a CSV field that a spreadsheet neither runs nor rewrites. It starts with an apostrophe
/// exactly if one was added, so a program can take that off again.
fn text_cell(name: &str) -> String {
    let is_formula = name.trim_start().starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
    let needs_mark = is_formula || name.starts_with(['\'', '\t', '\r']) || is_rewritten(name);
    let text = if needs_mark { format!("'{name}") } else { name.into() };
    // Where the comma is the decimal mark, spreadsheets split at semicolons.
    if text.contains([',', ';', '"', '\t', '\r', '\n']) {
        format!("\"{}\"", text.replace('"', "\"\""))
    } else {
        text
    }
}

/// Whether a spreadsheet would take it for a number or a date and show something else, as with `007`.
fn is_rewritten(name: &str) -> bool {
    if name.bytes().all(|byte| byte.is_ascii_digit()) {
        return name.len() > SPREADSHEET_DIGITS || (name.len() > 1 && name.starts_with('0'));
    }
    name.starts_with(|first: char| first.is_ascii_digit() || first == '.')
        && name.bytes().all(|byte| byte.is_ascii_digit() || b".,/:-+%eE ".contains(&byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_stays_text_in_a_spreadsheet() {
        for plain in ["acme", "42", "0", "7-eleven", "a=b", "Ünï 株"] {
            assert_eq!(text_cell(plain), plain);
        }
        for marked in
            ["=1+1", "+1", "-x", "@a", " =1", "'a", "007", "1e5", "1-2", "1234567890123456"]
        {
            assert_eq!(text_cell(marked), format!("'{marked}"));
        }
        assert_eq!(text_cell("a;=1,\"b\"\n"), "\"a;=1,\"\"b\"\"\n\"");
    }

    #[test]
    fn only_a_year_and_a_month_name_a_period() {
        assert_eq!("2027-01".parse(), Ok(Month { year: 2027, month: 1 }));
        for text in ["", "2027", "2027-1", "2027-13", "2027-01-01", "202701", "+002027-01"] {
            assert!(text.parse::<Month>().is_err(), "{text}");
        }
    }
}
