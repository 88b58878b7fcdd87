//! The wire's own form of each core type that a message holds.
//!
//! A message's field keeps the core's type, and is marked `#[serde(with = "form")]`. Its bytes are
//! then those of the form below, so a core type can gain a field or reorder its variants without
//! changing them. The forms change only as [the module's header](super) allows.

use core::num::{NonZeroU16, NonZeroU64};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::account::{Access, Account, AccountId, Identity, TierId};
use crate::algorithm::{Cadence, Offences, Overage, Period};
use crate::config::Action;
use crate::prelude::*;
use crate::terms::{OwnLimit, Terms};
use crate::{LimitStatus, Millis, Timestamp, Window};

// The core has aliases with these names. The wire repeats them, so that a change to one of the
// core's fails to compile and does not alter the bytes.
/// It had 32 bits in 0.1.0. Postcard gives a number the same bytes in either width.
pub type Units = u64;
pub type Subject = [u8; 16];
pub type KeyHash = [u8; 32];

/// A core type that can travel in a message.
pub trait HasForm: Copy {
    type Form: Serialize + DeserializeOwned;

    fn to_form(self) -> Self::Form;
    fn from_form(form: Self::Form) -> Self;
}

pub fn serialize<T: HasForm, S: Serializer>(value: &T, output: S) -> Result<S::Ok, S::Error> {
    value.to_form().serialize(output)
}

pub fn deserialize<'de, T: HasForm, D: Deserializer<'de>>(input: D) -> Result<T, D::Error> {
    T::Form::deserialize(input).map(T::from_form)
}

impl<T: HasForm> HasForm for Option<T> {
    type Form = Option<T::Form>;

    fn to_form(self) -> Self::Form {
        self.map(T::to_form)
    }

    fn from_form(form: Self::Form) -> Self {
        form.map(T::from_form)
    }
}

/// A lease: its units, and how long they may be spent.
impl HasForm for (Units, Millis) {
    type Form = (Units, u64);

    fn to_form(self) -> Self::Form {
        let (units, lifetime) = self;
        (units, lifetime.to_form())
    }

    fn from_form((units, lifetime): Self::Form) -> Self {
        (units, Millis::from_form(lifetime))
    }
}

impl HasForm for Millis {
    type Form = u64;

    fn to_form(self) -> u64 {
        self.0
    }

    fn from_form(milliseconds: u64) -> Millis {
        Millis(milliseconds)
    }
}

impl HasForm for Timestamp {
    type Form = u64;

    fn to_form(self) -> u64 {
        self.0
    }

    fn from_form(unix_milliseconds: u64) -> Timestamp {
        Timestamp(unix_milliseconds)
    }
}

impl HasForm for AccountId {
    type Form = Subject;

    fn to_form(self) -> Subject {
        self.0
    }

    fn from_form(hash: Subject) -> AccountId {
        AccountId(hash)
    }
}

#[derive(Serialize, Deserialize)]
pub struct AccountForm {
    id: Subject,
    tier: u64,
}

impl HasForm for Account {
    type Form = AccountForm;

    fn to_form(self) -> AccountForm {
        AccountForm { id: self.id.to_form(), tier: self.tier.0 }
    }

    fn from_form(form: AccountForm) -> Account {
        Account { id: AccountId::from_form(form.id), tier: TierId(form.tier) }
    }
}

#[derive(Serialize, Deserialize)]
pub struct IdentityForm {
    account: Option<AccountForm>,
    access: AccessForm,
}

#[derive(Serialize, Deserialize)]
enum AccessForm {
    Limited,
    Exempt,
    Denied,
}

impl HasForm for Identity {
    type Form = IdentityForm;

    fn to_form(self) -> IdentityForm {
        let access = match self.access {
            Access::Limited => AccessForm::Limited,
            Access::Exempt => AccessForm::Exempt,
            Access::Denied => AccessForm::Denied,
        };
        IdentityForm { account: self.account.to_form(), access }
    }

    fn from_form(form: IdentityForm) -> Identity {
        let access = match form.access {
            AccessForm::Limited => Access::Limited,
            AccessForm::Exempt => Access::Exempt,
            AccessForm::Denied => Access::Denied,
        };
        Identity { account: form.account.map(Account::from_form), access }
    }
}

#[derive(Serialize, Deserialize)]
pub struct OffencesForm {
    count: u16,
    blocked_for: Option<u64>,
    is_new: bool,
}

/// A subject's offences, and whether this hit was the latest of them.
impl HasForm for (Offences, bool) {
    type Form = OffencesForm;

    fn to_form(self) -> OffencesForm {
        let (offences, is_new) = self;
        OffencesForm { count: offences.count, blocked_for: offences.blocked_for.to_form(), is_new }
    }

    fn from_form(form: OffencesForm) -> Self {
        let blocked_for = form.blocked_for.map(Millis::from_form);
        (Offences { count: form.count, blocked_for }, form.is_new)
    }
}

#[derive(Serialize, Deserialize)]
pub struct StatusForm {
    policy: usize,
    action: ActionForm,
    limit: Units,
    window: WindowForm,
    remaining: Units,
    reset: u64,
    wait: Option<u64>,
    delay: u64,
    is_blocked: bool,
}

#[derive(Serialize, Deserialize)]
enum ActionForm {
    Refuse,
    Tag,
    Shadow,
    /// Refuse, but only once this overage is used up.
    RefuseAfter {
        cap: Units,
        used: Units,
        is_needed: bool,
    },
}

#[derive(Serialize, Deserialize)]
pub enum WindowForm {
    Milliseconds(NonZeroU64),
    Month,
    Period { start: u64, end: u64, cadence: CadenceForm, utc_offset: i16 },
}

#[derive(Serialize, Deserialize)]
pub enum CadenceForm {
    Days(NonZeroU16),
    Month,
    BillingMonth,
}

impl HasForm for Window {
    type Form = WindowForm;

    fn to_form(self) -> WindowForm {
        match self {
            Window::Every(length) => WindowForm::Milliseconds(length),
            Window::Month | Window::BillingMonth => WindowForm::Month,
            Window::Period(Period { start, end, cadence, utc_offset }) => {
                let cadence = match cadence {
                    Cadence::Days(days) => CadenceForm::Days(days),
                    Cadence::Month => CadenceForm::Month,
                    Cadence::BillingMonth => CadenceForm::BillingMonth,
                };
                WindowForm::Period { start: start.0, end: end.0, cadence, utc_offset }
            }
        }
    }

    fn from_form(form: WindowForm) -> Window {
        match form {
            WindowForm::Milliseconds(length) => Window::Every(length),
            WindowForm::Month => Window::Month,
            WindowForm::Period { start, end, cadence, utc_offset } => {
                let cadence = match cadence {
                    CadenceForm::Days(days) => Cadence::Days(days),
                    CadenceForm::Month => Cadence::Month,
                    CadenceForm::BillingMonth => Cadence::BillingMonth,
                };
                Window::Period(Period {
                    start: Timestamp(start),
                    end: Timestamp(end),
                    cadence,
                    utc_offset,
                })
            }
        }
    }
}

impl HasForm for LimitStatus {
    type Form = StatusForm;

    fn to_form(self) -> StatusForm {
        let Overage { cap, used, is_needed } = self.overage;
        StatusForm {
            policy: self.policy,
            action: match self.action {
                Action::Refuse if cap > 0 => ActionForm::RefuseAfter { cap, used, is_needed },
                Action::Refuse => ActionForm::Refuse,
                Action::Tag => ActionForm::Tag,
                Action::Shadow => ActionForm::Shadow,
            },
            limit: self.limit,
            window: self.window.to_form(),
            remaining: self.remaining,
            reset: self.reset.to_form(),
            wait: self.wait.to_form(),
            delay: self.delay.to_form(),
            is_blocked: self.blocked_for.is_some(),
        }
    }

    fn from_form(form: StatusForm) -> LimitStatus {
        LimitStatus {
            policy: form.policy,
            action: match form.action {
                ActionForm::Refuse | ActionForm::RefuseAfter { .. } => Action::Refuse,
                ActionForm::Tag => Action::Tag,
                ActionForm::Shadow => Action::Shadow,
            },
            limit: form.limit,
            window: Window::from_form(form.window),
            remaining: form.remaining,
            reset: Millis::from_form(form.reset),
            wait: form.wait.map(Millis::from_form),
            delay: Millis::from_form(form.delay),
            // `CounterResult::whole_status` has the exact time.
            blocked_for: form.wait.filter(|_| form.is_blocked).map(Millis::from_form),
            overage: match form.action {
                ActionForm::RefuseAfter { cap, used, is_needed } => {
                    Overage { cap, used, is_needed }
                }
                ActionForm::Refuse | ActionForm::Tag | ActionForm::Shadow => Overage::default(),
            },
        }
    }
}

/// An account's [`Terms`]. They are too large to copy, so a message holds this form itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TermsForm {
    name: Option<String>,
    billing_day: Option<u8>,
    /// Each policy's name, and the bits of a floating-point number. Infinity is unlimited.
    limits: Vec<(String, u64)>,
    date: u64,
}

impl From<&Terms> for TermsForm {
    fn from(terms: &Terms) -> TermsForm {
        let limits = terms.limits().iter().map(|(policy, limit)| (policy.clone(), limit.to_bits()));
        TermsForm {
            name: terms.name().map(String::from),
            billing_day: terms.given_billing_day(),
            limits: limits.collect(),
            date: terms.date().0,
        }
    }
}

impl From<&TermsForm> for Terms {
    fn from(form: &TermsForm) -> Terms {
        let mut terms = Terms::default();
        terms.set_date(Timestamp(form.date));
        if let Some(name) = &form.name {
            terms.set_name(name.as_bytes());
        }
        if let Some(day) = form.billing_day {
            terms.set_billing_day(Some(day.into()));
        }
        for (policy, bits) in &form.limits {
            terms.add_limit(policy.as_bytes(), OwnLimit::from_bits(*bits));
        }
        terms
    }
}
