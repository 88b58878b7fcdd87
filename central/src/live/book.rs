//! The live rules as the store holds them, with who made each and why.

use levee::Timestamp;
use levee::wire::live::{Effect, LiveRule, RuleSet};
use serde::{Deserialize, Serialize};

use crate::backend::{RecordSet, SetEdit, SetRecord};
use crate::engine::store::stored_time;

#[derive(Clone, Debug)]
pub struct StoredRule {
    pub id: u32,
    pub expiry: Timestamp,
    pub effect: Effect,
    /// How to show the target if that is no network. The effect has an account only as a hash, and a
    /// condition's value may be a secret.
    pub label: Option<String>,
    pub origin: Origin,
}

/// Who made a rule, when and why.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Origin {
    #[serde(with = "stored_time")]
    pub at: Timestamp,
    pub by: String,
    pub reason: Option<String>,
}

/// What a rule's record holds. This is a stored format: a change needs a new variant.
#[derive(Serialize, Deserialize)]
enum Content {
    V1(Effect, Option<String>, Origin),
}

impl StoredRule {
    /// An unblock is only a message to the proxies, and no rule that an operator sees or removes.
    pub fn is_listed(&self) -> bool {
        !matches!(self.effect, Effect::Unblock(_))
    }

    fn from_record(record: &SetRecord) -> Option<StoredRule> {
        let Content::V1(effect, label, origin) = record.content()?;
        let id = record.id.try_into().ok()?;
        Some(StoredRule { id, expiry: record.expiry, effect, label, origin })
    }

    fn to_record(&self) -> SetRecord {
        let content = Content::V1(self.effect.clone(), self.label.clone(), self.origin.clone());
        SetRecord::new(self.id.into(), self.expiry, &content)
    }
}

/// A change to the live rules, which is stored whole or not at all.
#[derive(Clone, Default)]
pub struct RuleEdit {
    pub removed: Vec<StoredRule>,
    pub added: Vec<StoredRule>,
}

impl RuleEdit {
    pub(crate) fn to_set_edit(&self) -> SetEdit {
        SetEdit {
            remove: self.removed.iter().map(|rule| rule.id.into()).collect(),
            put: self.added.iter().map(StoredRule::to_record).collect(),
        }
    }
}

/// One version of the live rules.
#[derive(Default)]
pub struct RuleBook {
    version: u64,
    /// The oldest first.
    rules: Vec<StoredRule>,
}

impl RuleBook {
    /// A record of a later release's format is left out here, and stays in the store.
    pub(crate) fn read(set: &RecordSet) -> RuleBook {
        let mut rules: Vec<_> =
            set.live(Timestamp(0)).filter_map(StoredRule::from_record).collect();
        rules.sort_by_key(|rule| rule.origin.at);
        RuleBook { version: set.version(), rules }
    }

    pub fn version(&self) -> u64 {
        self.version
    }

    /// The rules that have not ended, the oldest first.
    pub fn current(&self, now: Timestamp) -> impl DoubleEndedIterator<Item = &StoredRule> + Clone {
        self.rules.iter().filter(move |rule| rule.expiry > now)
    }

    /// The blocks, throttles and overrides that have not ended, the oldest first.
    pub fn listed(&self, now: Timestamp) -> impl DoubleEndedIterator<Item = &StoredRule> + Clone {
        self.current(now).filter(|rule| rule.is_listed())
    }

    pub(crate) fn for_proxies(&self, now: Timestamp) -> RuleSet {
        let rules = self.current(now).map(|rule| LiveRule {
            id: rule.id,
            lasts: rule.expiry - now,
            effect: rule.effect.clone(),
        });
        RuleSet { version: self.version, rules: rules.collect() }
    }
}
