//! The overview of the fleet's traffic, for `/api/top` and `/api/dashboard`.

use std::sync::Arc;
use std::time::Instant;

use levee::account::TierId;
use levee::wire::Purpose;

use super::lookups::STORE_TIMEOUT;
use super::{HttpResponse, failure};
use crate::frontend::service::Service;
use crate::summary::TrafficSummary;
use crate::summary::overview::{MAX_LIMIT, Overview};
use crate::usage::{UsageQuery, Who};

/// `limit` is the query's parameter, and `present` turns the overview into the response.
pub(super) async fn respond(
    service: Arc<Service>,
    limit: Option<String>,
    present: fn(&Service, &TrafficSummary, Overview) -> HttpResponse,
) -> HttpResponse {
    let limit = match limit.map(|text| text.parse()) {
        None => None,
        Some(Ok(limit @ 1..=MAX_LIMIT)) => Some(limit),
        Some(_) => return failure(400, &format!("limit must be a number from 1 to {MAX_LIMIT}")),
    };
    service.review_quotas().await;
    let made = service.off_thread(async move |service| {
        let summary = service.limiter().traffic(service.now());
        present(service, &summary, service.overview(&summary).limited_to(limit))
    });
    made.await.unwrap_or_else(|| failure(500, "the answer could not be made"))
}

impl Service {
    fn overview(&self, summary: &TrafficSummary) -> Overview {
        let directory = self.directory();
        let name_of = |id| Some(directory.holder(id)?.0.into());
        let mut overview = summary.overview(self.limiter().digest(), &name_of, self.now());

        let mut problems = Vec::from_iter(self.limiter().backend().health().problem());
        if directory.health().is_failing {
            problems.push("the key directory does not answer".into());
        }
        problems.extend(self.rejected_files().iter().map(|file| {
            format!("the last save of {file} was turned down; the limiter's log says why")
        }));
        overview.problems.splice(..0, problems);
        overview
    }

    /// An account that has run out may send nothing more. So after a change of the policy file, the live
    /// rules or the keys file, this asks the store how each account that is listed as near a quota stands now.
    async fn review_quotas(&self) {
        let (limiter, directory) = (self.limiter(), self.directory());
        let rules = limiter.own_rules();
        if !self.quota_review().take_due(&rules.own) {
            return;
        }
        let fleet = limiter.summary().fleet(self.now());
        let mut items = Vec::new();
        let accounts = fleet.accounts_near_quota();
        for (account, listed_tier) in &accounts {
            let current_tier = directory.holder(*account).and_then(|(_, tier)| tier);
            let tier = current_tier.unwrap_or(TierId::of(listed_tier.as_bytes()));
            let who = Who::Account(*account, Some(tier));
            items.extend(UsageQuery::new(rules.clone(), who, Purpose::Look).items);
        }
        if items.is_empty() {
            return;
        }
        let results = self.decide(&rules, &items, Instant::now(), STORE_TIMEOUT).await;
        for (account, result) in accounts.keys().zip(&results) {
            match result {
                Ok(result) => limiter.summary().replace_quotas(
                    &fleet,
                    *account,
                    &rules.file,
                    result,
                    self.now(),
                ),
                Err(_) => self.quota_review().make_due(),
            }
        }
    }
}
