//! `levee audit`: lists who changed what on a running limiter, when and why.

use std::process::ExitCode;

use anyhow::Result;
use levee_central::server::{AuditEntry, AuditPage};

use super::Options;
use crate::terminal::printable;

#[derive(clap::Args)]
pub struct Arguments {
    /// How many entries to list, newest first
    #[arg(long, value_name = "N", default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..))]
    limit: u32,
    #[command(flatten)]
    options: Options,
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let query = [("limit", &*arguments.limit.to_string())];
    arguments.options.print(arguments.options.ask("audit", &query)?, describe)
}

fn describe(page: AuditPage) -> String {
    if page.total == 0 {
        return "The audit log is empty.\n".into();
    }
    let mut text: String = page.entries.iter().map(describe_entry).collect();
    if page.entries.len() < page.total {
        text += &format!(
            "These are the newest {} of {} entries. Raise --limit to see more.\n",
            page.entries.len(),
            page.total
        );
    }
    text
}

/// Details can be long, so they get a line of their own and not a column.
fn describe_entry(AuditEntry { at, by, change }: &AuditEntry) -> String {
    let time = jiff::Timestamp::from_millisecond(at.cast_signed()).unwrap_or_default();
    let mut lines = vec![
        format!("{time:.0}  {by}  {} {}", change.action, change.target),
        format!("  {}", change.details),
    ];
    if let Some(reason) = &change.reason {
        lines.push(format!("  Reason: {reason}"));
    }
    lines.iter().map(|line| printable(line) + "\n").collect()
}
