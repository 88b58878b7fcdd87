//! The admin API for live rules: lists them, adds overrides, and removes rules.

mod block;
mod guards;
mod input;
mod unblock;
mod view;

use std::sync::Arc;

use hashbrown::HashSet;
use hyper::body::Incoming;
use levee::account::AccountId;
use levee::wire::live::{Effect, MAX_POLICIES, MAX_RULES, Target};
use levee::{Denomination, Millis, Timestamp};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;

pub use self::block::BlockRequest;
use self::input::Named;
pub use self::unblock::UnblockRequest;
pub use self::view::{Added, Removed, RulePage, RuleView};
use super::input::{read_json, whole_number};
use super::{HttpResponse, Operator, failure, in_json};
use crate::StoreError;
use crate::frontend::audit::{Change, checked_reason};
use crate::frontend::service::Service;
use crate::live::{Origin, RuleBook, RuleEdit, StoredRule};

const DEFAULT_PAGE: usize = 100;
const DEFAULT_OVERRIDE_LASTS: Millis = Millis::DAY;
/// How many things a sentence names before it says how many more there are.
const NAMES_SHOWN: usize = 3;

/// Why a request was not carried out.
pub(super) enum Refusal {
    /// A status and its reason.
    Failed(u16, String),
    /// The rule looks like a slip, and needs `force`.
    Guarded(String),
}

impl Refusal {
    fn invalid(problem: impl Into<String>) -> Refusal {
        Refusal::Failed(400, problem.into())
    }
}

impl From<(u16, String)> for Refusal {
    fn from((status, problem): (u16, String)) -> Refusal {
        Refusal::Failed(status, problem)
    }
}

impl From<StoreError> for Refusal {
    fn from(error: StoreError) -> Refusal {
        Refusal::Failed(503, error.to_string())
    }
}

/// Takes the query's `target`, `offset` and `limit`.
pub(super) async fn list(service: &Arc<Service>, query: [Option<String>; 3]) -> HttpResponse {
    let [target, offset, limit] = query;
    let list = async move |service: &Service| {
        let offset = whole_number("offset", offset, 0)?;
        let limit = whole_number("limit", limit, DEFAULT_PAGE)?;
        service.list_rules(target.as_deref(), offset, limit).await
    };
    respond_off_thread(service, list).await
}

/// Reads a request from the body, and has `handle` carry it out.
pub(super) async fn change<R: DeserializeOwned + Send + 'static, T: Serialize>(
    service: &Arc<Service>,
    operator: &Operator,
    body: Incoming,
    handle: impl AsyncFnOnce(&Service, &Operator, R) -> Result<T, Refusal> + Send + 'static,
) -> HttpResponse {
    let (request, operator) = (read_json(body).await, operator.clone());
    respond_off_thread(service, async move |service| handle(service, &operator, request?).await)
        .await
}

/// Thousands of rules take tens of milliseconds to read, check and write out.
async fn respond_off_thread<T: Serialize>(
    service: &Arc<Service>,
    handle: impl AsyncFnOnce(&Service) -> Result<T, Refusal> + Send + 'static,
) -> HttpResponse {
    let respond = async move |service: &Service| match handle(service).await {
        Ok(value) => in_json(200, &value),
        Err(Refusal::Failed(status, problem)) => failure(status, &problem),
        Err(Refusal::Guarded(problem)) => {
            in_json(409, &json!({ "error": problem, "needs_force": true }))
        }
    };
    let response = service.off_thread(respond).await;
    response.unwrap_or_else(|| failure(500, "the answer could not be made"))
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OverrideRequest {
    pub account: String,
    pub policy: String,
    pub limit: String,
    #[serde(rename = "for")]
    pub lasts: Option<String>,
    pub reason: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RemoveRequest {
    pub id: String,
    pub reason: Option<String>,
}

/// A rule that is yet to be stored: its effect and its label.
type Draft = (Effect, Option<String>);

impl Service {
    /// With a `client`, only the rules that cover it.
    async fn list_rules(
        &self,
        client: Option<&str>,
        offset: usize,
        limit: usize,
    ) -> Result<RulePage, Refusal> {
        let (book, now) = (self.read_rules().await?, self.now());
        let client = client.map(|text| self.targets(&book).read(text)).transpose()?;
        let rules = book.listed(now).rev().filter(|rule| {
            client.as_ref().is_none_or(|client| is_about(&rule.effect, &client.target))
        });
        let page = rules.clone().skip(offset).take(limit);
        Ok(RulePage { total: rules.count(), rules: page.map(RuleView::of).collect() })
    }

    pub(super) async fn add_override(
        &self,
        operator: &Operator,
        request: OverrideRequest,
    ) -> Result<Added, Refusal> {
        let lasts = input::duration(request.lasts.as_deref(), DEFAULT_OVERRIDE_LASTS)?;
        let (file, policy) = (self.limiter().policy_file(), request.policy.trim());
        let named = file.policies.iter().filter(|own| own.name == policy);
        let limit = input::new_limit(&request.limit, Denomination::of_namesakes(named))?;
        let origin = self.origin(operator, request.reason)?;
        let book = self.read_rules().await?;
        let Named { target: Target::Account(account), text, note } =
            self.targets(&book).read(&request.account)?
        else {
            return Err(Refusal::invalid("only an account can have an override, not an address"));
        };
        let effect = Effect::Override { account, policy: policy.into(), limit };
        levee::live::check(&file, &effect).map_err(Refusal::invalid)?;

        let drafts = [(effect, Some(text.clone()))];
        let edit = self.edit_rules(|book| plan_additions(book, &drafts, lasts, &origin)).await?;
        let details = format!("{policy} to {} for {lasts}", view::limit_text(limit));
        let change =
            Change { action: "override".into(), target: text, details, reason: origin.reason };
        self.record_change(operator, change);

        let mut notes: Vec<String> = note.into_iter().chain(replacement_note(&edit)).collect();
        if file.exempt.accounts.contains_key(&account) {
            notes.push(
                "The account is in the policy file's exempt, so no limit applies to it.".into(),
            );
        }
        Ok(Added { rules: edit.added.iter().map(RuleView::of).collect(), matched: None, notes })
    }

    pub(super) async fn remove_rule(
        &self,
        operator: &Operator,
        request: RemoveRequest,
    ) -> Result<Removed, Refusal> {
        let (id, origin) = (input::rule_id(&request.id)?, self.origin(operator, request.reason)?);
        let plan = |book: &RuleBook| match book.listed(origin.at).find(|rule| rule.id == id) {
            Some(rule) => Ok(RuleEdit { removed: vec![rule.clone()], added: Vec::new() }),
            None => Err(Refusal::Failed(
                404,
                format!("there is no live rule {id:08x}; it may have ended or been replaced"),
            )),
        };
        let removed: Vec<_> =
            self.edit_rules(plan).await?.removed.iter().map(RuleView::of).collect();
        for rule in &removed {
            let change = Change {
                action: "remove".into(),
                target: rule.target.clone(),
                details: format!("ended the {} {}", rule.kind, rule.id),
                reason: origin.reason.clone(),
            };
            self.record_change(operator, change);
        }
        Ok(Removed { removed, notes: Vec::new() })
    }

    fn origin(&self, operator: &Operator, reason: Option<String>) -> Result<Origin, Refusal> {
        Ok(Origin {
            at: self.now(),
            by: operator.name.clone(),
            reason: checked_reason(reason.as_deref())?,
        })
    }

    /// A note for when a change to the rules will reach no proxy.
    fn delivery_note(&self) -> Option<String> {
        let now = self.now();
        (!self.limiter().summary().fleet(now).has_polling_proxy(now)).then(|| {
            "No proxy is asking this limiter for live rules, so only callers over RLS follow them. A proxy \
             asks if its policy file has \"central\": {}, and its module is of release 0.2.0 or later."
                .into()
        })
    }

    async fn edit_rules(
        &self,
        plan: impl FnMut(&RuleBook) -> Result<RuleEdit, Refusal>,
    ) -> Result<RuleEdit, Refusal> {
        let _turn = self.rule_sync().take_turn().await;
        self.limiter().edit_rules(self.now(), plan).await
    }
}

/// The rules that cover a client, for its look-up.
pub(super) fn covering(book: &RuleBook, client: &Target, now: Timestamp) -> Vec<RuleView> {
    book.listed(now).rev().filter(|rule| is_about(&rule.effect, client)).map(RuleView::of).collect()
}

/// Whether a rule names this client, or a network that overlaps it.
fn is_about(effect: &Effect, client: &Target) -> bool {
    match (effect, client) {
        (Effect::Override { account, .. }, _) => *client == Target::Account(*account),
        (
            Effect::Block(Target::Network(own)) | Effect::Throttle(Target::Network(own), _),
            Target::Network(other),
        ) => own.contains(other) || other.contains(own),
        (Effect::Block(target) | Effect::Throttle(target, _), _) => target == client,
        (Effect::Unblock(_), _) => false,
    }
}

/// What a rule applies to. A new rule replaces the one that has the same.
#[derive(PartialEq, Eq, Hash)]
enum Subject<'a> {
    Traffic(&'a Target),
    Limit(AccountId, &'a str),
    Penalties(&'a Target),
}

impl Subject<'_> {
    fn of(effect: &Effect) -> Subject<'_> {
        match effect {
            Effect::Block(target) | Effect::Throttle(target, _) => Subject::Traffic(target),
            Effect::Override { account, policy, .. } => Subject::Limit(*account, policy),
            Effect::Unblock(target) => Subject::Penalties(target),
        }
    }
}

/// The edit that adds these rules in the place of any for the same subjects.
fn replace(book: &RuleBook, drafts: &[Draft], lasts: Millis, origin: &Origin) -> RuleEdit {
    // The id of a rule that has ended is taken too, until its record is dropped.
    let mut taken: HashSet<u32> = book.current(Timestamp(0)).map(|rule| rule.id).collect();
    let (mut subjects, mut edit) = (HashSet::new(), RuleEdit::default());
    for (effect, label) in drafts {
        if !subjects.insert(Subject::of(effect)) {
            continue;
        }
        let mut id = rand::random();
        while !taken.insert(id) {
            id = rand::random();
        }
        edit.added.push(StoredRule {
            id,
            expiry: origin.at + lasts,
            effect: effect.clone(),
            label: label.clone(),
            origin: origin.clone(),
        });
    }
    let replaced =
        book.current(origin.at).filter(|old| subjects.contains(&Subject::of(&old.effect)));
    edit.removed = replaced.cloned().collect();
    edit
}

/// Like [`replace`], but it refuses to go past the limits on live rules.
fn plan_additions(
    book: &RuleBook,
    drafts: &[Draft],
    lasts: Millis,
    origin: &Origin,
) -> Result<RuleEdit, Refusal> {
    let edit = replace(book, drafts, lasts, origin);
    let removed: HashSet<u32> = edit.removed.iter().map(|rule| rule.id).collect();
    let kept = book.listed(origin.at).filter(|rule| !removed.contains(&rule.id));
    let effects: Vec<&Effect> = kept.chain(&edit.added).map(|rule| &rule.effect).collect();
    if effects.len() > MAX_RULES {
        return Err(Refusal::invalid(format!(
            "that would make {} live rules, and the limit is {MAX_RULES}. Remove some, block networks \
             in place of their addresses, or use the policy file's deny",
            effects.len()
        )));
    }
    if levee::live::added_policies(effects) > MAX_POLICIES {
        return Err(Refusal::invalid(format!(
            "live rules can have at most {MAX_POLICIES} different conditions and rates. Remove one, or \
             move some to the policy file"
        )));
    }
    Ok(edit)
}

fn replacement_note(edit: &RuleEdit) -> Option<String> {
    match &edit.removed[..] {
        [] => None,
        [rule] => {
            let rule = RuleView::of(rule);
            Some(format!("It replaces the {} {} of {}.", rule.kind, rule.id, rule.target))
        }
        rules => Some(format!("They replace {} earlier rules for the same targets.", rules.len())),
    }
}

/// A change to these targets, for the audit log. Its details list the targets that its heading leaves out,
/// because nothing else tells who they were once their rules have ended.
fn change_to(targets: &[Named], action: &str, mut details: String, origin: &Origin) -> Change {
    let names: Vec<&str> = targets.iter().map(|named| &*named.text).collect();
    if let Some(others @ [_, ..]) = names.get(NAMES_SHOWN..) {
        details += &format!("; the other targets: {}", others.join(", "));
    }
    Change { action: action.into(), target: some_of(names), details, reason: origin.reason.clone() }
}

/// Names the first few of many things in a sentence.
fn some_of<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let names: Vec<&str> = names.into_iter().collect();
    match names.split_at_checked(NAMES_SHOWN) {
        Some((shown, rest @ [_, ..])) => format!("{} and {} more", shown.join(", "), rest.len()),
        _ => names.join(", "),
    }
}
