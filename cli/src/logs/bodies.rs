//! Puts written bodies into requests, and finds the policies for which a log has any.

use std::collections::HashSet;

use levee::matching::{Caller, Matcher};
use levee::{Config, Policy, Timestamp};
use levee_host_test::Request;

use super::record::{Body, Record};
use crate::peaks::Presented;

impl Body<'_> {
    /// Makes this the request's body. Call it once the request has its headers.
    pub fn sent_in(&self, request: Request) -> Request {
        match self {
            Body::Json(json) if request.value("content-type").is_none() => {
                request.header("content-type", "application/json").body(&**json)
            }
            Body::Json(text) | Body::Text(text) => request.body(&**text),
        }
    }

    /// Makes this the origin's body. Call it once the origin's response has its headers.
    pub fn answering(&self, mut request: Request) -> Request {
        let (Body::Json(text) | Body::Text(text)) = self;
        // JSON cannot hold compressed bytes, so whoever wrote the body down has decoded it.
        request.origin_headers.retain(|(name, _)| name != "content-encoding");
        request.origin_body(&**text)
    }
}

/// The policies that match at least one logged request with a body. A server may log the bodies of
/// some routes and not of others.
#[derive(Default)]
pub struct BodyCoverage {
    /// The policy files that read a body.
    files: Vec<(Config, Matcher)>,
    with_request_body: HashSet<String>,
    with_response_body: HashSet<String>,
}

impl BodyCoverage {
    pub fn new<'c>(configs: impl Iterator<Item = &'c Config>) -> BodyCoverage {
        let readers = configs.filter(|config| config.policies.iter().any(Policy::reads_body));
        let files = readers.map(|config| (config.clone(), Matcher::new(&config.policies)));
        BodyCoverage { files: files.collect(), ..BodyCoverage::default() }
    }

    /// Notes a record's bodies. Returns whether any policy reads them.
    pub fn note(&mut self, record: &Record) -> bool {
        let Some(bodies) = &record.bodies else { return false };
        let (request, now) = (Presented::new(record), Timestamp(record.time.as_millis() as u64));
        let (mut matches, mut is_read) = (Vec::new(), false);
        for (config, matcher) in &mut self.files {
            matcher.find(&config.policies, &Caller::new(&request, config), now, &mut matches);
            let policies = matches.iter().map(|matched| &config.policies[matched.policy]);
            for policy in policies.filter(|policy| policy.reads_body()) {
                is_read = true;
                if bodies.request.is_some() {
                    self.with_request_body.insert(policy.name.clone());
                }
                if bodies.response.is_some() {
                    self.with_response_body.insert(policy.name.clone());
                }
            }
        }
        is_read
    }

    /// Returns the bodies that the policy needs and the log lacks, if any.
    pub fn gap(&self, policy: &Policy) -> Option<&'static str> {
        if policy.reads_body() && !self.with_request_body.contains(&policy.name) {
            Some("the bodies of its requests")
        } else if policy.cost.llm().is_some() && !self.with_response_body.contains(&policy.name) {
            Some("the bodies of its responses")
        } else {
            None
        }
    }
}
