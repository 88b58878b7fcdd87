//! The admin API's `block`, which adds live blocks and throttles.

use levee::config::Condition;
use levee::request::address::Networks;
use levee::request::key::Part;
use levee::wire::live::{Effect, Target};
use levee::{Config, Millis, Timestamp};
use serde::{Deserialize, Serialize};

use super::input::{self, Named};
use super::view::{Added, RuleView, conditions_text, rate_text};
use super::{Draft, Refusal, change_to, guards, plan_additions, replacement_note};
use crate::frontend::admin::Operator;
use crate::frontend::service::Service;
use crate::live::RuleBook;
use crate::summary::{Matched, TrafficSummary};

const DEFAULT_LASTS: Millis = Millis::HOUR;
/// Each target takes a pass over the traffic summary.
const MAX_TARGETS_MATCHED: usize = 100;

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct BlockRequest {
    pub targets: Vec<String>,
    /// Conditions as `PART=VALUE`, in the place of `targets`.
    pub when: Vec<String>,
    #[serde(rename = "for")]
    pub lasts: Option<String>,
    /// A rate such as `30/1m`, which makes the rule a throttle.
    pub limit: Option<String>,
    pub reason: Option<String>,
    pub force: bool,
    pub dry_run: bool,
}

impl Service {
    pub(in crate::frontend::admin) async fn block(
        &self,
        operator: &Operator,
        request: BlockRequest,
    ) -> Result<Added, Refusal> {
        let lasts = input::duration(request.lasts.as_deref(), DEFAULT_LASTS)?;
        let rate = request.limit.as_deref().map(input::rate).transpose()?;
        let origin = self.origin(operator, request.reason.clone())?;
        let (book, file) = (self.read_rules().await?, self.limiter().policy_file());
        let targets = self.targets_to_block(&book, &file, &request)?;
        let mut drafts: Vec<Draft> = Vec::new();
        for named in &targets {
            let effect = match rate {
                Some(rate) => Effect::Throttle(named.target.clone(), rate),
                None => Effect::Block(named.target.clone()),
            };
            levee::live::check(&file, &effect).map_err(Refusal::invalid)?;
            drafts.push((effect, named.label()));
        }
        let summary = self.limiter().summary().fleet(origin.at);
        let matched = matched(&summary, &targets, origin.at);
        let slip = guards::slip(&file, &targets, matched, summary.unverified_percent());
        if let Some(slip) = slip.as_ref().filter(|_| !request.force) {
            return Err(Refusal::Guarded(format!("nothing was changed, because {slip}")));
        }

        let plan = |book: &RuleBook| plan_additions(book, &drafts, lasts, &origin);
        let edit = if request.dry_run { plan(&book)? } else { self.edit_rules(plan).await? };
        if !request.dry_run {
            let (action, mut details) = match rate {
                Some(rate) => ("throttle", format!("{} for {lasts}", rate_text(rate))),
                None => ("block", format!("for {lasts}")),
            };
            if slip.is_some() {
                details += ", forced";
            }
            self.record_change(operator, change_to(&targets, action, details, &origin));
        }

        let mut notes = input::notes(&targets);
        notes.extend(replacement_note(&edit));
        notes.extend(slip.map(|slip| format!("It needed force, because {slip}.")));
        notes.extend(guards::hindrances(&file, &targets, rate.is_some()));
        notes.extend(self.delivery_note());
        Ok(Added { rules: edit.added.iter().map(RuleView::of).collect(), matched, notes })
    }

    fn targets_to_block(
        &self,
        book: &RuleBook,
        file: &Config,
        request: &BlockRequest,
    ) -> Result<Vec<Named>, Refusal> {
        match (&request.targets[..], &request.when[..]) {
            ([], []) => {
                Err(Refusal::invalid("name an address, a network, an account or a condition"))
            }
            (targets, []) => self.targets(book).read_all(targets),
            ([], when) => {
                let pairs = input::conditions(when)?;
                let condition = Condition::of_pairs(&pairs).map_err(Refusal::invalid)?;
                // As targets, addresses pass the guards and are freed by an unblock.
                if condition.entries().iter().all(|entry| entry.part == Part::Ip) {
                    let networks: Vec<String> = pairs.into_iter().map(|(_, value)| value).collect();
                    return self.targets(book).read_all(&networks);
                }
                let accounts =
                    condition.entries().iter().filter(|entry| entry.part == Part::Account);
                let mut note = None;
                for name in accounts.flat_map(|entry| &entry.written) {
                    note = note.or(self.targets(book).account(name)?.note);
                }
                let text = conditions_text(&condition, file);
                Ok(vec![Named { target: Target::When(pairs), text, note }])
            }
            _ => Err(Refusal::invalid(
                "give targets or conditions, not both; an address can be a condition too, as ip=ADDRESS",
            )),
        }
    }
}

/// How much recent traffic the targets would have matched together. `None` if that is unknown for any.
fn matched(summary: &TrafficSummary, targets: &[Named], now: Timestamp) -> Option<Matched> {
    if targets.len() > MAX_TARGETS_MATCHED {
        return None;
    }
    // A network inside another must not be counted twice.
    let (mut networks, mut distinct) = (Vec::new(), hashbrown::HashSet::new());
    for named in targets {
        match &named.target {
            Target::Network(network) => networks.push(*network),
            other => _ = distinct.insert(other.clone()),
        }
    }
    distinct.extend(Networks::new(networks).as_slice().iter().copied().map(Target::Network));
    let each: Option<Vec<Matched>> =
        distinct.iter().map(|target| summary.matched(target, now)).collect();
    each?.into_iter().reduce(|sum, next| Matched {
        requests: (sum.requests + next.requests).min(sum.of),
        is_exact: sum.is_exact && next.is_exact,
        ..sum
    })
}
