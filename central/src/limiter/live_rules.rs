//! Reads and changes the live rules in the store, follows them, and passes them on to proxies.

use std::sync::Arc;

use levee::wire::live::RulesQuestion;
use levee::{Config, Timestamp, wire};

use super::{Limiter, Rejection};
use crate::backend::{Backend, RecordSet, change_set};
use crate::live::{self, RuleBook, RuleEdit};
use crate::{StoreError, locked};

/// On the embedded backend these futures are ready at once. Await only one of them at a time.
impl<B: Backend + ?Sized> Limiter<B> {
    /// Answers a proxy's question from the rules that were last read, and returns the response's body.
    pub fn answer_rules(&self, body: &[u8], now: Timestamp) -> Result<Vec<u8>, Rejection> {
        let question: RulesQuestion = wire::decode(body).ok_or(Rejection::Malformed)?;
        self.summary.note_proxy(&question, now);
        let book = locked(&self.known_rules).book_for(question.version);
        let book = book.ok_or(Rejection::RulesUnknown)?;
        Ok(wire::encode(wire::RESPONSE_MARK, &live::response(&book, question.version, now)))
    }

    /// Makes the limiter's own decisions follow the rules that hold now. Call it often, so that a rule
    /// that has ended is dropped. It is cheap when nothing has changed, and does not ask the store.
    pub fn follow_rules(&self, now: Timestamp) {
        let mut applied_rules = locked(&self.applied_rules);
        if let Some(own) = self.known_rules().and_then(|book| applied_rules.update(&book, now)) {
            let _former = locked(&self.files).update_own(own);
        }
    }

    /// Reads the rules from the store, and follows them.
    pub async fn read_rules(&self, now: Timestamp) -> Result<Arc<RuleBook>, StoreError> {
        let set = self.backend.read_set(live::SET).await.inspect_err(|_| self.doubt_rules())?;
        Ok(self.adopt_rules(&set, now))
    }

    /// Stores the edit that `plan` makes, follows the new rules, and returns the edit. `plan` is called
    /// again if another replica has changed the rules meanwhile.
    pub async fn edit_rules<E: From<StoreError>>(
        &self,
        now: Timestamp,
        mut plan: impl FnMut(&RuleBook) -> Result<RuleEdit, E>,
    ) -> Result<RuleEdit, E> {
        let plan_set =
            |set: &RecordSet| plan(&self.book_of(set)).map(|edit| (edit.to_set_edit(), edit));
        let (set, edit) = change_set(&*self.backend, live::SET, now, plan_set).await?;
        self.adopt_rules(&set, now);
        Ok(edit)
    }

    /// Notes that the store is not answering, so that the rules may have changed unseen.
    pub fn doubt_rules(&self) {
        locked(&self.known_rules).doubt();
    }

    /// `None` until the store has been read.
    pub fn known_rules(&self) -> Option<Arc<RuleBook>> {
        locked(&self.known_rules).book()
    }

    /// A copy of the limiter's policy file, without live rules.
    pub fn policy_file(&self) -> Config {
        locked(&self.applied_rules).file().clone()
    }

    fn adopt_rules(&self, set: &RecordSet, now: Timestamp) -> Arc<RuleBook> {
        let book = self.book_of(set);
        locked(&self.known_rules).confirm(Arc::clone(&book));
        self.follow_rules(now);
        book
    }

    fn book_of(&self, set: &RecordSet) -> Arc<RuleBook> {
        let known = self.known_rules().filter(|book| book.version() == set.version());
        known.unwrap_or_else(|| Arc::new(RuleBook::read(set)))
    }
}
