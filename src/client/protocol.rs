//! Turns items into the body of a call, and its reply back into a result for each item.

use alloc::sync::Arc;

use super::{CallError, KnownTerms};
use crate::account::Identity;
use crate::config::{Config, Tiers};
use crate::prelude::*;
use crate::telemetry::{Stat, Stats};
use crate::terms::Terms;
use crate::time::{Millis, Timestamp};
use crate::wire::{
    self, CallResponse, CounterResult, Failure, Item, ItemResult, MAX_ITEMS, Note, rls,
};

/// After the limiter has turned out to be older than this proxy, calls leave out what it does not
/// know for this long. Then the worker looks whether it has been upgraded.
const DOWNGRADE_LASTS: Millis = Millis::MINUTE;

/// What became of one item.
pub struct ItemReply {
    pub result: Result<ItemResult, Failure>,
    pub note: Option<Note>,
    /// Those of the account that the item's key belongs to.
    pub terms: Option<Arc<Terms>>,
}

impl ItemReply {
    /// Whether the limiter's store had a part in it.
    pub fn has_counters(&self) -> bool {
        self.result.as_ref().is_ok_and(|result| !result.counters.is_empty())
    }
}

pub enum Reply {
    /// One for each item.
    Results(Vec<ItemReply>),
    /// Nothing was carried out, and the next call will have the form that the limiter needs.
    SendAgain,
    Failed(CallError),
}

/// The optional parts that a call was sent with.
#[derive(Clone, Copy, Default)]
pub struct Form {
    has_file: bool,
    has_additions: bool,
}

impl Form {
    /// A limiter takes a call without additions for one of 0.1.0, and bills its leases when it grants them.
    pub fn ends_leases(self) -> bool {
        self.has_additions
    }
}

pub struct Protocol {
    config: Arc<Config>,
    /// The policy file's text, which is uploaded when the limiter does not know its digest.
    file: String,
    sends_file: bool,
    worker: u64,
    downgraded_at: Option<Timestamp>,
    /// A call without additions was rejected too, so they may never have been the cause. The limiter
    /// gives the same answer to a policy file that it cannot read.
    is_downgrade_in_doubt: bool,
}

impl Protocol {
    pub fn new(config: Arc<Config>, file: &[u8], worker: u64) -> Protocol {
        let file = if config.needs_limiter() {
            String::from_utf8_lossy(file).into()
        } else {
            String::new()
        };
        Protocol {
            config,
            file,
            sends_file: false,
            worker,
            downgraded_at: None,
            is_downgrade_in_doubt: false,
        }
    }

    pub fn items_per_call(&self) -> usize {
        if self.config.central.speaks_rls { 1 } else { MAX_ITEMS }
    }

    /// Returns the call's path, its body and its form.
    pub fn encode(
        &mut self,
        items: &[Item],
        terms: &KnownTerms,
        now: Timestamp,
    ) -> (&'static str, Vec<u8>, Form) {
        if self.config.central.speaks_rls {
            let body = items.first().and_then(|item| self.encode_rls(item));
            return (
                rls::PATH,
                body.unwrap_or_else(|| rls::probe(&self.config.central.domain)),
                Form::default(),
            );
        }
        self.downgraded_at.take_if(|at| !at.is_within(DOWNGRADE_LASTS, now));
        let form = Form { has_file: self.sends_file, has_additions: self.downgraded_at.is_none() };
        let for_older_limiter: Vec<Item>;
        let items = if form.has_additions {
            items
        } else {
            for_older_limiter = items.iter().map(without_additions).collect();
            &for_older_limiter
        };
        let call = wire::Call {
            digest: self.config.digest,
            file: form.has_file.then(|| self.file.clone()),
            worker: self.worker,
            timeout: self.config.central.timeout,
            items,
            grace: if form.has_additions { wire::GRACE } else { Millis::ZERO },
            optional_units: if form.has_additions {
                wire::of_hits(items, |hit| hit.optional)
            } else {
                Vec::new()
            },
            values: if form.has_additions {
                wire::of_hits(items, |hit| hit.value)
            } else {
                Vec::new()
            },
            terms: if form.has_additions { terms.for_call(items) } else { Vec::new() },
        };
        (wire::PATH, wire::encode(&[], &call), form)
    }

    pub fn decode(
        &mut self,
        items: &[Item],
        form: Form,
        reply: Result<&[u8], CallError>,
        stats: &mut Stats,
        now: Timestamp,
    ) -> Reply {
        let body = match reply {
            Ok(body) => body,
            Err(CallError::NotUnderstood) if form.has_additions => {
                self.downgraded_at = Some(now);
                return Reply::SendAgain;
            }
            Err(error) => {
                self.is_downgrade_in_doubt |= matches!(error, CallError::NotUnderstood);
                return Reply::Failed(error);
            }
        };
        if self.config.central.speaks_rls {
            let Some(status) = rls::Status::read(body) else {
                return Reply::Failed(CallError::Rejected);
            };
            let results = items.iter().map(|item| self.decode_rls(item, status, stats));
            return Reply::Results(
                results
                    .map(|result| ItemReply { result: Ok(result), note: None, terms: None })
                    .collect(),
            );
        }
        match wire::decode(body) {
            Some(CallResponse::Results { is_same_file, results, notes })
                if results.len() == items.len() =>
            {
                self.sends_file = false;
                stats.add(Stat::OtherPolicyFile, (!is_same_file).into());
                if self.is_downgrade_in_doubt {
                    // The next call has additions, and so shows whether the limiter is older.
                    self.is_downgrade_in_doubt = false;
                    self.downgraded_at = None;
                } else if !form.has_additions {
                    stats.add(Stat::OlderLimiter, 1);
                }
                let mut notes = notes.into_iter().peekable();
                let reply = |(index, result)| {
                    let mut reply = ItemReply { result, note: None, terms: None };
                    while let Some((_, note)) = notes.next_if(|(item, _)| *item == index) {
                        match note {
                            Note::Terms(terms) => reply.terms = Some(Arc::new((&terms).into())),
                            note => reply.note = Some(note),
                        }
                    }
                    reply
                };
                Reply::Results(results.into_iter().enumerate().map(reply).collect())
            }
            Some(CallResponse::UnknownFile) if !form.has_file => {
                self.sends_file = true;
                Reply::SendAgain
            }
            _ => Reply::Failed(CallError::Rejected),
        }
    }

    fn encode_rls(&self, item: &Item) -> Option<Vec<u8>> {
        let (hit, plans) = (item.hits.first()?, &self.config.plans);
        let policy = self.config.policies.get(hit.policy)?;
        let account = item.principal.credential.account();
        let tier = plans.tier_name(account).filter(|_| matches!(policy.tiers, Tiers::Named(_)));
        let subject = policy.subject(hit.parts, account, item.principal.address);
        Some(rls::ask(&self.config.central.domain, &policy.name, tier, &subject, hit.cost))
    }

    fn decode_rls(&self, item: &Item, status: rls::Status, stats: &mut Stats) -> ItemResult {
        stats.add(Stat::NoServerLimit, status.is_unmatched.into());
        let account = item.principal.credential.account();
        let counter = item.hits.first().and_then(|hit| {
            let policy = self.config.policies.get(hit.policy)?;
            let action =
                policy.action_for(&policy.subject(hit.parts, account, item.principal.address));
            let status = status.limit_status(hit.policy, action, &policy.shape()?)?;
            Some(CounterResult {
                status,
                amount: None,
                receipt: None,
                lease: None,
                offences: None,
                usual: None,
            })
        });
        let identity = Identity { account, ..Identity::default() };
        ItemResult { identity, is_guess: false, counters: counter.into_iter().collect() }
    }
}

/// An older limiter reads only 32 bits of units. It keeps no ledger, so to it the end of a lease is only a refund.
fn without_additions(item: &Item) -> Item {
    let purpose = item.purpose.refunded().map_or(item.purpose, wire::Purpose::Refund);
    let mut item = Item { purpose, ..item.clone() };
    item.narrow();
    item
}
