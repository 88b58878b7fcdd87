//! The messages between a proxy and the central limiter, encoded with postcard.
//!
//! A call for decisions holds hashes, and no client's text but what a verified token or the keys
//! endpoint says of its account. Times other than a period's are durations, so the two clocks need not agree.
//!
//! Only types in this folder decide the bytes. The core's types cannot be serialised: a message
//! that holds one converts it with `form.rs`. `tests/released_wire.rs` pins the bytes of 0.1.0.
//!
//! # How the wire grows
//!
//! Postcard writes no names or tags for fields, so a field or a variant is never removed, moved or
//! given another type. There are two ways to add something, and one decoder reads every release:
//!
//! - **A new variant** goes last in its enum.
//! - **A new field** goes at the very end of a whole message, such as [`Call::grace`]. It is left
//!   out when it and all later fields have their default values, and a reader that cannot read it
//!   takes the default. A type inside a message, such as [`Hit`], cannot gain a field. Give the
//!   message a last list that names items by position, as `notes` in [`CallResponse`] does.
//!
//! A number of units that does not fit 32 bits is an addition too.
//!
//! A message that uses no addition therefore has the bytes that it had in 0.1.0.
//!
//! A reader rejects the whole message if it meets an unknown variant outside an optional field, or
//! if bytes are left over. So it never carries out half of a call, and each side has a duty:
//!
//! - The limiter uses an addition only if the call shows that the proxy reads it, as
//!   [`Call::reads_notes`] does.
//! - A limiter answers HTTP 400 to a call that it rejects. The proxy then sends the call again
//!   without additions, and leaves them out for a minute. Reports and usage questions are not sent
//!   again, so an older limiter loses those that use an addition.

mod form;
pub mod live;
pub mod report;
pub mod rls;

use core::fmt;
use core::marker::PhantomData;
use core::net::IpAddr;

use serde::de::value::SeqAccessDeserializer;
use serde::de::{Error, SeqAccess, Visitor};
use serde::ser::SerializeTuple;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub use self::form::TermsForm;
use self::form::{HasForm, KeyHash, Subject, Units};
use crate::account::{Account, Identity};
use crate::algorithm::{MAX_NARROW_UNITS, Offences};
use crate::config::AccountCheck;
pub use crate::config::GRACE;
use crate::prelude::*;
use crate::{LimitStatus, Millis, Timestamp};

pub const PATH: &str = "/v1/decide";
pub const MAX_ITEMS: usize = 1_024;
/// Room for a whole policy file beside a full batch.
pub const MAX_CALL_BYTES: usize = 2 * crate::config::MAX_FILE_BYTES;
/// How long the limiter gives the key directory for one lookup.
pub const LOOKUP_TIMEOUT: Millis = Millis(2_000);
/// How long a call that may change counters stays open. A limiter that was frozen or cut off for less
/// than this still carries it out and says so, and so no usage is lost with it.
pub const LONGEST_CALL: Millis = Millis(30_000);
/// How long after its first sending a [`Purpose::Sync`] may be sent again. The limiter keeps its number that long.
pub const RESENT_FOR: Millis = Millis::HOUR;

#[derive(Clone, Debug, Default, Deserialize)]
pub struct Call<Items = Vec<Item>> {
    /// The digest of the proxy's policy file, into which [`Hit::policy`] points.
    pub digest: u64,
    /// The file itself, once the limiter has said that it does not know it.
    pub file: Option<String>,
    /// Tells apart the holders of leases.
    pub worker: u64,
    /// How long its requests will wait.
    #[serde(with = "form")]
    pub timeout: Millis,
    /// Carried out in order.
    pub items: Items,
    /// How long after that the proxy still expects the response. Zero from 0.1.0, which reads no [`Note`] either.
    #[serde(deserialize_with = "form_or_default")]
    pub grace: Millis,
    /// For each hit whose [`Hit::optional`] is not 0: its item's position, its own there, and that number.
    #[serde(deserialize_with = "list_or_empty")]
    pub optional_units: Vec<(usize, usize, Units)>,
    /// The terms of the accounts that items name, each with the position of one such item.
    #[serde(deserialize_with = "list_or_empty")]
    pub terms: Vec<(usize, TermsForm)>,
    /// As `optional_units`, for [`Hit::value`].
    #[serde(deserialize_with = "list_or_empty")]
    pub values: Vec<(usize, usize, u64)>,
}

/// A last field can be left out only if all later ones are, which a derived encoder cannot tell.
impl<Items: Serialize> Serialize for Call<Items> {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        let are_set = [
            self.grace > Millis::ZERO,
            !self.optional_units.is_empty(),
            !self.terms.is_empty(),
            !self.values.is_empty(),
        ];
        let additions = are_set.iter().rposition(|is_set| *is_set).map_or(0, |last| last + 1);
        let mut fields = output.serialize_tuple(1 + additions)?;
        fields.serialize_element(&(
            self.digest,
            &self.file,
            self.worker,
            self.timeout.to_form(),
            &self.items,
        ))?;
        if additions > 0 {
            fields.serialize_element(&self.grace.to_form())?;
        }
        if additions > 1 {
            fields.serialize_element(&self.optional_units)?;
        }
        if additions > 2 {
            fields.serialize_element(&self.terms)?;
        }
        if additions > 3 {
            fields.serialize_element(&self.values)?;
        }
        fields.end()
    }
}

/// Lists a number of each hit where that is not 0, as [`Call::optional_units`] and [`Call::values`] do.
pub fn of_hits(items: &[Item], number: fn(&Hit) -> u64) -> Vec<(usize, usize, u64)> {
    let mut listed = Vec::new();
    for (position, item) in items.iter().enumerate() {
        let hits = item.hits.iter().enumerate().filter(|(_, hit)| number(hit) > 0);
        listed.extend(hits.map(|(nth, hit)| (position, nth, number(hit))));
    }
    listed
}

impl Call {
    /// Decodes a call, and gives each hit what the call's last fields say of it.
    pub fn decode(bytes: &[u8]) -> Option<Call> {
        let mut call: Call = decode(bytes)?;
        for &(item, hit, units) in &call.optional_units {
            call.items.get_mut(item)?.hits.get_mut(hit)?.optional = units;
        }
        for &(item, hit, value) in &call.values {
            call.items.get_mut(item)?.hits.get_mut(hit)?.value = value;
        }
        Some(call)
    }

    /// Whether the proxy sends [`Purpose::EndLease`] for each lease under a policy that is billed.
    pub fn ends_leases(&self) -> bool {
        self.reads_notes()
    }

    pub fn reads_notes(&self) -> bool {
        self.grace > Millis::ZERO
    }

    /// Whether the proxy reads an account's terms, and sends those that it has with each request.
    pub fn carries_terms(&self) -> bool {
        self.reads_notes()
    }

    /// Whether the proxy reads numbers of units that do not fit 32 bits.
    pub fn reads_wide_units(&self) -> bool {
        self.reads_notes()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Item {
    pub principal: Principal,
    pub purpose: Purpose,
    /// With [`Call::worker`], tells apart the holders of concurrency permits.
    pub request: u32,
    /// With none, the item only asks who the caller is.
    pub hits: Vec<Hit>,
}

impl Item {
    pub fn frees_permits(&self) -> bool {
        self.purpose == Purpose::Permits && self.hits.iter().all(|hit| hit.cost == 0)
    }

    /// Cuts its numbers down to the 32 bits that a limiter of 0.1.0 reads.
    pub fn narrow(&mut self) {
        for hit in &mut self.hits {
            hit.cost = hit.cost.min(MAX_NARROW_UNITS);
            hit.want = hit.want.min(MAX_NARROW_UNITS);
            hit.holding = hit.holding.map(|units| units.min(MAX_NARROW_UNITS));
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Principal {
    pub credential: Credential,
    /// `None` if it is unverified, or not needed because the account is known.
    pub address: Option<IpAddr>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Credential {
    #[default]
    None,
    Key(KeyHash),
    /// From a verified token, or from the limiter's response about a key less than a second ago.
    Account(#[serde(with = "form")] Account),
}

impl Principal {
    /// The same caller once its key has been looked up. Naming the account spares the limiter a lookup.
    pub fn resolved(self, identity: Identity) -> Principal {
        match identity.account {
            Some(account) => Principal { credential: Credential::Account(account), address: None },
            None => Principal { credential: Credential::None, ..self },
        }
    }
}

impl Credential {
    pub fn key(self) -> Option<KeyHash> {
        match self {
            Credential::Key(key) => Some(key),
            Credential::None | Credential::Account(_) => None,
        }
    }

    pub fn account(self) -> Option<Account> {
        match self {
            Credential::Account(account) => Some(account),
            Credential::None | Credential::Key(_) => None,
        }
    }
}

/// All that the limiter needs to find one counter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct CounterRef {
    pub principal: Principal,
    pub policy: usize,
    pub parts: Option<Subject>,
}

impl CounterRef {
    pub fn of(principal: Principal, hit: &Hit) -> CounterRef {
        CounterRef { principal, policy: hit.policy, parts: hit.parts }
    }

    /// An item about this counter alone.
    pub fn item(self, purpose: Purpose, cost: Units) -> Item {
        let CounterRef { principal, policy, parts } = self;
        let hit = Hit { cost, ..Hit::without_cost(policy, parts) };
        Item { principal, purpose, request: 0, hits: vec![hit] }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Purpose {
    /// Admit a request, and charge every hit or none.
    Decide,
    /// Charge nothing, and grant a lease if one is wanted.
    Renew,
    /// Record what was spent this long ago, whether it fits or not.
    Charge(#[serde(with = "form")] Millis),
    /// Take back units that were charged and not spent.
    Refund(Receipt),
    /// Keep as many concurrency permits for the request as the cost says, whether they fit or not.
    Permits,
    /// Only say how each counter stands.
    Look,
    /// Clear each counter, and lift its block.
    Reset,
    /// A lease of so many units has ended. Take back those that the cost says were not spent, and bill
    /// the others.
    EndLease { receipt: Receipt, leased: Units },
    /// The origin has asked for no requests for this long.
    Pause(#[serde(with = "form")] Millis),
    /// A queued request's turn has come. The status's delay says how much longer pauses make it wait.
    Turn(Receipt),
    /// As `Charge`, but counted only once however often it arrives.
    Sync(#[serde(with = "form")] Millis, Sequence),
}

/// With [`Call::worker`], tells one [`Purpose::Sync`] from all others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sequence {
    pub number: u64,
    /// The worker will not send a lower number for this counter again, so the limiter can forget those.
    pub oldest_open: u64,
}

impl Purpose {
    /// Whether a request waits for the result.
    pub fn is_awaited(self) -> bool {
        matches!(self, Purpose::Decide | Purpose::Turn(_))
    }

    /// For usage that is reported afterwards, how long ago it was spent.
    pub fn age_of_usage(self) -> Option<Millis> {
        match self {
            Purpose::Charge(age) | Purpose::Sync(age, _) => Some(age),
            _ => None,
        }
    }

    /// The charge that it takes units back from, if it does.
    pub fn refunded(self) -> Option<Receipt> {
        match self {
            Purpose::Refund(receipt) | Purpose::EndLease { receipt, .. } => Some(receipt),
            _ => None,
        }
    }
}

/// One policy that matches a request. For a key that is yet to be looked up there is one for each
/// tier, and the limiter skips those that do not apply.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Hit {
    pub policy: usize,
    /// A hash of the parts of the policy's key other than the account, if it has any.
    pub parts: Option<Subject>,
    /// Whether an unverified address went into `parts`.
    pub is_unverified: bool,
    pub cost: Units,
    /// Units that the worker would like to lease.
    pub want: Units,
    /// Leased units that it has not spent. `None` while it may have been granted more.
    pub holding: Option<Units>,
    /// It is not sent, so a proxy has the key looked up first unless this is the usual check.
    #[serde(skip)]
    pub account_check: AccountCheck,
    /// The part of `cost` that is charged and need not fit. It travels in [`Call::optional_units`].
    #[serde(skip)]
    pub optional: Units,
    /// Under `count.distinct`, a hash of the request's value, which is never 0. It travels in [`Call::values`].
    #[serde(skip)]
    pub value: u64,
    /// Under a fair queue, a hash of the parts of `fair_by` other than the account. It stays on the proxy.
    #[serde(skip)]
    pub tenant: u64,
}

impl Hit {
    /// A hit that only names a counter.
    pub fn without_cost(policy: usize, parts: Option<Subject>) -> Hit {
        Hit {
            policy,
            parts,
            is_unverified: false,
            cost: 0,
            want: 0,
            holding: None,
            account_check: AccountCheck::Usual,
            optional: 0,
            value: 0,
            tenant: 0,
        }
    }
}

/// Proof of a charge, which a refund needs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Receipt {
    #[serde(with = "form")]
    pub at: Timestamp,
    /// Changes if the counter that was charged may have been lost since.
    pub epoch: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum CallResponse {
    /// Nothing was done. Call again with [`Call::file`].
    UnknownFile,
    Results {
        is_same_file: bool,
        /// One for each item.
        results: Vec<Result<ItemResult, Failure>>,
        /// In order, each with its item's position.
        #[serde(skip_serializing_if = "is_default", deserialize_with = "or_default")]
        notes: Vec<(usize, Note)>,
    },
}

/// What the limiter knows of an item's key. With no note on the key of an item that failed, the
/// directory is failing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Note {
    /// The lookup started at once and is still running, so the proxy should ask again.
    LookupRunning,
    /// The lookup has ended, and it was the store that failed.
    Identified(#[serde(with = "form")] Identity),
    /// The key's address has tried too many unknown keys for this one to be looked up.
    NotLookedUp,
    /// The terms of the key's account, if it has any. It follows the item's other note, and is the
    /// only one that an item which succeeded can have.
    Terms(TermsForm),
    /// The lookup has had to wait for its turn and has not ended, so the proxy should ask again.
    LookupQueued,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Failure {
    /// Nothing was charged.
    NotApplied,
    /// Something may have been, so it must never be sent again.
    Unconfirmed,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ItemResult {
    #[serde(with = "form")]
    pub identity: Identity,
    /// The key was taken for invalid without a lookup, so it must not be remembered as such.
    pub is_guess: bool,
    /// One for each hit that was counted.
    pub counters: Vec<CounterResult>,
}

impl ItemResult {
    /// Cuts it down to what a proxy of 0.1.0 reads: windows in UTC, and numbers of 32 bits, which a
    /// lease always fits.
    pub fn narrow(&mut self) {
        for CounterResult { status, .. } in &mut self.counters {
            status.window = status.window.in_utc();
            status.limit = status.limit.min(MAX_NARROW_UNITS);
            status.remaining = status.remaining.min(MAX_NARROW_UNITS);
            // Such a proxy admits overage as the limiter says, but cannot read that it is overage.
            status.overage = Default::default();
        }
    }

    /// Pairs each hit with its result, if it was counted. Hits of one policy have theirs in order.
    pub fn counters_of<'a>(
        &'a self,
        hits: &'a [Hit],
    ) -> impl Iterator<Item = (&'a Hit, Option<&'a CounterResult>)> {
        hits.chunk_by(|a, b| a.policy == b.policy).flat_map(|hits| {
            hits.iter().enumerate().map(|(nth, hit)| {
                (
                    hit,
                    self.counters
                        .iter()
                        .filter(|counter| counter.status.policy == hit.policy)
                        .nth(nth),
                )
            })
        })
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct CounterResult {
    /// After the charge and the lease.
    #[serde(with = "form")]
    pub status: LimitStatus,
    /// The counter's amount, if the proxy's own rule gives it the same meaning.
    pub amount: Option<u64>,
    /// Present if the hit was charged.
    pub receipt: Option<Receipt>,
    /// Units debited for the worker, and how long after its call it may spend them.
    #[serde(with = "form")]
    pub lease: Option<(Units, Millis)>,
    /// The subject's offences, if it can have any, and whether this hit was the latest.
    #[serde(with = "form")]
    pub offences: Option<(Offences, bool)>,
    /// Under `reputation`, the client's usual use of a window. It is for the limiter's own look-ups.
    #[serde(skip)]
    pub usual: Option<f32>,
}

impl CounterResult {
    /// The status with the time left of its block, which the wire has only in `offences`.
    pub fn whole_status(&self) -> LimitStatus {
        let left = self.offences.and_then(|(offences, _)| offences.blocked_for);
        LimitStatus { blocked_for: self.status.blocked_for.and(left), ..self.status }
    }
}

/// Starts every response, so that the filter can know one without asking the host for its status.
pub const RESPONSE_MARK: &[u8] = b"\0levee";

/// These types have nothing that postcard cannot encode.
pub fn encode(mark: &[u8], message: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(512);
    bytes.extend_from_slice(mark);
    postcard::to_extend(message, bytes).unwrap_or_default()
}

pub fn decode<'b, T: Deserialize<'b>>(bytes: &'b [u8]) -> Option<T> {
    postcard::take_from_bytes(bytes)
        .ok()
        .filter(|(_, rest)| rest.is_empty())
        .map(|(message, _)| message)
}

/// Encodes a question about usage. The terms of the caller's account are its last field.
pub fn encode_question(question: &report::UsageQuestion, terms: Option<&TermsForm>) -> Vec<u8> {
    let mut bytes = encode(&[], question);
    if let Some(terms) = terms {
        bytes = encode(&bytes, terms);
    }
    bytes
}

pub fn decode_question(bytes: &[u8]) -> Option<(report::UsageQuestion, Option<TermsForm>)> {
    match postcard::take_from_bytes(bytes).ok()? {
        (question, []) => Some((question, None)),
        (question, rest) => Some((question, Some(decode(rest)?))),
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Reads a message's last field, which earlier releases do not write.
fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    input: D,
) -> Result<T, D::Error> {
    Ok(T::deserialize(input).unwrap_or_default())
}

/// As [`or_default`], for a field that has one of the core's types.
fn form_or_default<'de, D: Deserializer<'de>, T: HasForm + Default>(
    input: D,
) -> Result<T, D::Error> {
    Ok(form::deserialize(input).unwrap_or_default())
}

/// As [`or_default`], for a list that changes what a call means. Once it has begun it has to be whole.
fn list_or_empty<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    input: D,
) -> Result<Vec<T>, D::Error> {
    struct List<T>(PhantomData<T>);

    impl<'de, T: Deserialize<'de>> Visitor<'de> for List<T> {
        /// `None` if the list is malformed.
        type Value = Option<Vec<T>>;

        fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
            f.write_str("a list")
        }

        fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Self::Value, A::Error> {
            Ok(Vec::deserialize(SeqAccessDeserializer::new(items)).ok())
        }
    }

    match input.deserialize_seq(List(PhantomData)) {
        Ok(list) => list.ok_or_else(|| D::Error::custom("a list is cut short")),
        Err(_) => Ok(Vec::new()),
    }
}
