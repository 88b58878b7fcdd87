//! `levee top`, which prints the overview of the fleet's traffic.

use std::process::ExitCode;

use anyhow::Result;
use levee_central::summary::overview::{
    ClientRow, MAX_LIMIT, MemberRow, Overview, ShareLists, ShareRow,
};

use super::Options;
use crate::terminal::{counted, printable, table};

/// A share has grown if it has doubled, and gained this much of the whole.
const NOTABLE_GAIN: f64 = 0.1;

#[derive(clap::Args)]
pub struct Arguments {
    /// The most rows in each list [default: 20, and every block and quota]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=MAX_LIMIT as u64))]
    limit: Option<u64>,
    #[command(flatten)]
    options: Options,
}

pub fn run(Arguments { limit, options }: &Arguments) -> Result<ExitCode> {
    let limit = limit.map(|limit| limit.to_string());
    let query = Vec::from_iter(limit.as_deref().map(|limit| ("limit", limit)));
    options.print(options.ask("top", &query)?, describe)
}

fn describe(overview: Overview) -> String {
    let titled = |title: &str, list: &str, shown| with_total(title, list, shown, &overview);
    let policies = overview.policies.iter().map(|row| {
        let [allowed, refused, shadow, tagged] =
            [row.allowed, row.refused, row.shadow_refused, row.tagged]
                .map(|count| count.to_string());
        [row.policy.clone(), row.tiers.join(", "), allowed, refused, shadow, tagged]
    });
    let blocks = (overview.blocks.iter())
        .map(|row| [row.client.clone(), row.policy.clone(), format!("{} s", row.blocked_seconds)]);
    let quotas = overview.near_quota.iter().map(|row| {
        [row.client.clone(), row.policy.clone(), format!("{} of {}", row.remaining, row.limit)]
    });
    let clients =
        |title, list, rows: &[ClientRow]| client_table(&titled(title, list, rows.len()), rows);
    let shares = |noun: &str, list: &str, column, lists: &ShareLists| {
        [("Busiest", "busiest", &lists.busiest), ("Most refused", "refused", &lists.refused)]
            .map(|(title, kind, rows)| {
                let (title, list) = (format!("{title} {noun}"), format!("{list}.{kind}"));
                share_table(&titled(&title, &list, rows.len()), column, rows)
            })
            .concat()
    };
    [
        headline(&overview),
        table("Policies", ["Policy", "Tiers", "Admitted", "Refused", "Shadow", "Tagged"], policies),
        clients("Most refused", "refused", &overview.refused),
        clients("Shadow policies would refuse", "shadow_refused", &overview.shadow_refused),
        clients("Tagged", "tagged", &overview.tagged),
        clients("Busiest", "busiest", &overview.busiest),
        shares("networks", "networks", "Network", &overview.networks),
        shares("user agents", "user_agents", "User agent", &overview.user_agents),
        shares("paths", "paths", "Path", &overview.paths),
        table(
            &titled("Running blocks", "blocks", blocks.len()),
            ["Client", "Policy", "Ends in"],
            blocks,
        ),
        table(
            &titled("Near a quota", "near_quota", quotas.len()),
            ["Account", "Policy", "Left"],
            quotas,
        ),
        member_table("Proxies", &overview.proxies),
        member_table("Limiters", &overview.limiters),
    ]
    .concat()
}

fn headline(overview: &Overview) -> String {
    let problems = overview.problems.iter();
    let mut text: String =
        problems.map(|problem| format!("Problem: {}.\n", printable(problem))).collect();
    // A limiter of 0.1.0 gives no times.
    let since = match overview.counted_since {
        0 => "in the last five minutes".into(),
        time => format!("since {}", clock(time)),
    };
    let has_counts = overview.policies.iter().any(|row| {
        [row.allowed, row.refused, row.shadow_refused, row.tagged].iter().any(|count| *count > 0)
    });
    if overview.requests > 0 {
        let requests = counted(overview.requests, "request");
        text += &format!(
            "{requests} {since}, {} denied with 403. ~ marks an estimate.\n",
            overview.denied
        );
        text += &match overview.compared_with {
            Some(time) => format!(
                "Now is a share of the last 30 s, and Before of the traffic at {}.\n",
                clock(time)
            ),
            None => {
                "Now is a share of the last 30 s. There is no earlier traffic to compare with.\n"
                    .into()
            }
        };
    } else if has_counts || !overview.refused.is_empty() || !overview.busiest.is_empty() {
        text += &format!("Counts are of the traffic {since}. ~ marks an estimate.\n");
    } else {
        text += &format!("No traffic has been reported {since}.\n");
    }
    if overview.known_since > 0 {
        text += &format!(
            "The limiter has listened since {}. An older block shows once its client is refused again.\n",
            clock(overview.known_since)
        );
    }
    text
}

fn clock(unix_milliseconds: u64) -> String {
    let time = jiff::Timestamp::from_millisecond(unix_milliseconds.cast_signed());
    time.unwrap_or_default().strftime("%Y-%m-%d %H:%M:%S UTC").to_string()
}

/// Adds to a list's title how many rows it has, if not all are shown.
fn with_total(title: &str, list: &str, shown: usize, overview: &Overview) -> String {
    let is_full = overview.full_lists.iter().any(|full| full == list);
    match overview.totals.get(list) {
        Some(total) if is_full => format!("{title} ({shown} of at least {total})"),
        Some(total) => format!("{title} ({shown} of {total}; --limit shows more)"),
        None if is_full => format!("{title} (there may be more; the limiter keeps {shown})"),
        None => title.into(),
    }
}

fn requests(count: u64, is_estimate: bool) -> String {
    format!("{}{count}", if is_estimate { "~" } else { "" })
}

fn client_table(title: &str, rows: &[ClientRow]) -> String {
    let row = |row: &ClientRow| {
        let policy = row.policy.clone().unwrap_or_default();
        [requests(row.requests, row.is_estimate), row.client.clone(), policy]
    };
    table(title, ["Requests", "Client", "Policy"], rows.iter().map(row))
}

/// The name comes last, because it can be long.
fn share_table(title: &str, column: &str, rows: &[ShareRow]) -> String {
    let row = |row: &ShareRow| {
        let has_grown = row
            .share_before
            .is_some_and(|before| row.share >= 2.0 * before && row.share - before >= NOTABLE_GAIN);
        [
            requests(row.requests, !row.is_exact),
            percent(row.share),
            row.share_before.map(percent).unwrap_or_default(),
            if has_grown { "GREW".into() } else { String::new() },
            row.name.clone(),
        ]
    };
    table(title, ["Requests", "Now", "Before", "", column], rows.iter().map(row))
}

/// Never rounds some to none, or most to all.
fn percent(share: f64) -> String {
    if share > 0.0 && share < 0.01 {
        "<1%".into()
    } else if share > 0.99 && share < 1.0 {
        ">99%".into()
    } else {
        format!("{:.0}%", 100.0 * share)
    }
}

fn member_table(title: &str, rows: &[MemberRow]) -> String {
    let row = |row: &MemberRow| {
        [
            row.name.clone(),
            row.state.map(|state| format!("{state:?}").to_lowercase()).unwrap_or_default(),
            format!("{} s ago", row.silent_seconds),
            if row.has_same_file { "same" } else { "DIFFERS" }.into(),
            row.table_percent.map(|percent| format!("{percent}%")).unwrap_or_default(),
            row.adaptive_in_words().collect::<Vec<_>>().join("; "),
            row.problems.join("; "),
        ]
    };
    let columns =
        ["Name", "State", "Last heard", "Policy file", "Table", "Adaptive limit", "Problems"];
    table(title, columns, rows.iter().map(row))
}
