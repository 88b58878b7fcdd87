//! `levee block`, `unblock`, `override` and `rules`, which manage a running limiter's live rules.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use levee_central::server::rules::{
    Added, BlockRequest, OverrideRequest, RemoveRequest, Removed, RulePage, RuleView,
    UnblockRequest,
};

use super::{Options, target_file};
use crate::terminal::{counted, printable, table};

/// A change to more rules than this shows only the first of them.
const RULES_SHOWN: usize = 10;

#[derive(clap::Args)]
struct Targets {
    /// Addresses, networks or accounts. An IPv6 address stands for its /64
    #[arg(value_name = "TARGET", group = "whom")]
    targets: Vec<String>,
    /// Read targets from this file, one on each line, or from standard input with -
    #[arg(long, value_name = "FILE", group = "whom")]
    file: Option<PathBuf>,
}

#[derive(clap::Args)]
struct ChangeOptions {
    /// Why, for the audit log
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("whom").required(true).multiple(true))]
pub struct BlockArguments {
    #[command(flatten)]
    targets: Targets,
    /// In place of targets, match requests by a part, such as 'header:user-agent=*bot*'. Repeat it
    /// for parts that must all match
    #[arg(long, value_name = "PART=VALUE", group = "whom")]
    when: Vec<String>,
    /// How long the rule lasts, up to 90d [default: 1h]
    #[arg(long = "for", value_name = "TIME")]
    lasts: Option<String>,
    /// Throttle each address or account to this rate, such as 30/1m, instead of blocking it
    #[arg(long, value_name = "N/TIME")]
    limit: Option<String>,
    /// Add the rule even if it covers a trusted proxy or nearly everyone
    #[arg(long)]
    force: bool,
    /// Say what the rule would match, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    change: ChangeOptions,
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("whom").required(true).multiple(true))]
pub struct UnblockArguments {
    #[command(flatten)]
    targets: Targets,
    #[command(flatten)]
    change: ChangeOptions,
}

#[derive(clap::Args)]
pub struct OverrideArguments {
    /// The account's name
    account: String,
    /// The policy's name
    policy: String,
    /// A number, a multiple such as 2x, or unlimited. Money is in the currency, such as 12.50
    limit: String,
    /// How long the override lasts, up to 90d [default: 1d]
    #[arg(long = "for", value_name = "TIME")]
    lasts: Option<String>,
    #[command(flatten)]
    change: ChangeOptions,
}

#[derive(clap::Args)]
pub struct RulesArguments {
    #[command(subcommand)]
    action: Option<RulesAction>,
    /// List only the rules for this address, network or account
    #[arg(long)]
    target: Option<String>,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Subcommand)]
enum RulesAction {
    /// End one live rule
    Remove {
        /// The rule's id, as `levee rules` shows it
        id: String,
        /// Why, for the audit log
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
    },
}

impl Targets {
    fn all(self) -> Result<Vec<String>> {
        let from_file = self.file.as_deref().map(target_file::read).transpose()?;
        // The file's come first, so that a target's number in an error is its number in the file.
        Ok(from_file.into_iter().flatten().chain(self.targets).collect())
    }
}

pub fn block(arguments: BlockArguments) -> Result<ExitCode> {
    let BlockArguments { targets, when, lasts, limit, force, dry_run, change } = arguments;
    let (targets, reason) = (targets.all()?, change.reason);
    let request = BlockRequest { targets, when, lasts, limit, reason, force, dry_run };
    let body = change.options.post("block", &request)?;
    change.options.print(body, |added| describe_added(added, dry_run))
}

pub fn unblock(UnblockArguments { targets, change }: UnblockArguments) -> Result<ExitCode> {
    let request = UnblockRequest { target: None, targets: targets.all()?, reason: change.reason };
    let describe = |Removed { removed, notes }| {
        let rules = match removed.len() {
            0 => "There was no live rule to remove".into(),
            count => format!("Removed {}", counted(count as u64, "live rule")),
        };
        format!(
            "{rules}. Any penalties are lifted, and limits still apply. Proxies follow within seconds.\n{}{}",
            first_rules(&removed),
            describe_notes(&notes)
        )
    };
    change.options.print(change.options.post("unblock", &request)?, describe)
}

pub fn add_override(arguments: OverrideArguments) -> Result<ExitCode> {
    let OverrideArguments { account, policy, limit, lasts, change } = arguments;
    let request = OverrideRequest { account, policy, limit, lasts, reason: change.reason };
    let body = change.options.post("override", &request)?;
    change.options.print(body, |added| describe_added(added, false))
}

pub fn rules(RulesArguments { action, target, options }: RulesArguments) -> Result<ExitCode> {
    if let Some(RulesAction::Remove { id, reason }) = action {
        let describe = |Removed { removed, .. }| {
            format!("Removed the rule. Proxies follow within seconds.\n{}", first_rules(&removed))
        };
        return options
            .print(options.post("rules/remove", &RemoveRequest { id, reason })?, describe);
    }
    let all = levee::wire::live::MAX_RULES.to_string();
    let mut query = vec![("limit", &*all)];
    query.extend(target.as_deref().map(|target| ("target", target)));
    let describe = |page: RulePage| match page.total {
        0 => "There are no live rules.\n".into(),
        total => format!("{}\n{}", counted(total as u64, "live rule"), rule_table("", &page.rules)),
    };
    options.print(options.ask("rules", &query)?, describe)
}

fn describe_added(Added { rules, matched, notes }: Added, is_dry_run: bool) -> String {
    let lasts = rules.first().map_or(0, |rule| rule.expires_at - rule.created_at);
    let what = format!("{} for {}", counted(rules.len() as u64, "live rule"), levee::Millis(lasts));
    let mut text = if is_dry_run {
        format!("Nothing was changed. This would add {what}.\n")
    } else {
        format!("Added {what}. Proxies follow within seconds.\n")
    };
    if let Some(matched) = matched {
        text += &format!(
            "That would have matched {}{} of the {} in the last {} s.\n",
            if matched.is_exact { "" } else { "about " },
            matched.requests,
            counted(matched.of, "request"),
            matched.seconds
        );
    }
    text + &first_rules(&rules) + &describe_notes(&notes)
}

fn describe_notes(notes: &[String]) -> String {
    let lines: String = notes.iter().map(|note| format!("Note: {}\n", printable(note))).collect();
    if lines.is_empty() { lines } else { format!("\n{lines}") }
}

fn first_rules(rules: &[RuleView]) -> String {
    match rules.split_at_checked(RULES_SHOWN) {
        Some((shown, rest @ [_, ..])) => {
            format!("{}  and {} more\n", rule_table("", shown), rest.len())
        }
        _ => rule_table("", rules),
    }
}

pub fn rule_table(title: &str, rules: &[RuleView]) -> String {
    let row = |rule: &RuleView| {
        let end = jiff::Timestamp::from_millisecond(rule.expires_at.cast_signed());
        [
            rule.id.clone(),
            rule.kind.clone(),
            rule.target.clone(),
            rule.policy.clone().unwrap_or_default(),
            rule.limit.clone().unwrap_or_default(),
            format!("{:.0}", end.unwrap_or_default()),
            rule.by.clone(),
            rule.reason.clone().unwrap_or_default(),
        ]
    };
    let columns = ["Id", "Kind", "Target", "Policy", "Limit", "Ends", "By", "Reason"];
    table(title, columns, rules.iter().map(row))
}
