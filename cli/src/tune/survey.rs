//! A first look at the traffic: which routes stand out, and whether it can be trusted.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use levee::client::{ClientIp, forwards_for_others};
use levee::route::Pattern;
use levee::{Config, address};

use crate::logs::Traffic;
use crate::peaks::Presented;
use crate::terminal::counted;

const SENSITIVE_WORDS: [&str; 14] = [
    "login",
    "signin",
    "logon",
    "auth",
    "authenticate",
    "token",
    "session",
    "sessions",
    "password",
    "reset",
    "register",
    "signup",
    "otp",
    "xmlrpc",
];
const MOST_ROUTES: usize = 5;
const FEWEST_REQUESTS: u64 = 20;
const MAX_PATHS: usize = 100_000;
/// A site with this few peers, all private, is behind them.
const MOST_BALANCERS: usize = 16;

#[derive(Default)]
pub struct Survey {
    /// For each path that is posted to: requests, and answers of 401 or 403.
    posts: HashMap<String, (u64, u64)>,
    private_peers: HashSet<std::net::IpAddr>,
    from_private_peers: u64,
    forwarded: u64,
    minutes_with_traffic: u64,
}

impl Survey {
    pub fn take(traffic: &mut Traffic) -> Result<Survey> {
        let (mut survey, mut last_minute) = (Survey::default(), None);
        traffic.for_each("Surveying", |_, record| {
            let minute = Some(record.time.as_secs() / 60);
            survey.minutes_with_traffic +=
                u64::from(std::mem::replace(&mut last_minute, minute) != minute);
            if address::is_private(record.peer) {
                survey.from_private_peers += 1;
                survey.private_peers.insert(record.peer);
            }
            let has_list =
                record.headers.iter().any(|header| header.name == levee::client::FORWARDED_FOR);
            survey.forwarded +=
                u64::from(has_list && forwards_for_others(&Presented::new(&record), record.peer));
            if record.method.eq_ignore_ascii_case("POST") {
                let path = record
                    .path
                    .split('?')
                    .next()
                    .unwrap_or_default()
                    .trim_end_matches('/')
                    .to_ascii_lowercase();
                // Only plain paths go into a proposal, so that no text from a log becomes a pattern.
                let is_plain = path.len() <= 100
                    && path.bytes().all(|b| b.is_ascii_alphanumeric() || b"/._-".contains(&b));
                if is_plain && (survey.posts.len() < MAX_PATHS || survey.posts.contains_key(&path))
                {
                    let (requests, failures) = survey.posts.entry(path).or_default();
                    *requests += u64::from(record.status != 404);
                    *failures += u64::from([401, 403].contains(&record.status));
                }
            }
            Ok(())
        })?;
        Ok(survey)
    }

    /// Paths that are posted to and that look like a login, or where callers are often turned away.
    pub fn guarded_routes(&self) -> Vec<&str> {
        let is_sensitive = |path: &str| {
            path.replace("sign-", "sign")
                .replace("sign_", "sign")
                .split(['/', '.', '-', '_'])
                .any(|word| SENSITIVE_WORDS.contains(&word))
        };
        let stands_out = |(path, (requests, failures)): &(&String, &(u64, u64))| {
            *requests >= FEWEST_REQUESTS
                && (is_sensitive(path) || failures * 3 >= *requests)
                && Pattern::parse(path).is_ok()
        };
        let mut routes: Vec<_> = self.posts.iter().filter(stands_out).collect();
        routes.sort_by_key(|(path, (requests, _))| (std::cmp::Reverse(*requests), *path));
        routes.into_iter().take(MOST_ROUTES).map(|(path, _)| path.as_str()).collect()
    }

    /// Reasons not to trust a proposal. `share` is that of clients who may be touched.
    pub fn cautions(
        &self,
        config: &Config,
        traffic: &Traffic,
        clients: usize,
        share: f64,
    ) -> Vec<String> {
        let mut cautions = Vec::new();
        let is_nearly_all = |requests: u64| requests * 10 >= traffic.requests * 9;
        let has_few_peers =
            is_nearly_all(self.from_private_peers) && self.private_peers.len() <= MOST_BALANCERS;
        if !matches!(config.client_ip, ClientIp::Forwarded { .. })
            && (has_few_peers || is_nearly_all(self.forwarded))
        {
            cautions.push(
                "Nearly every client is a load balancer, so these numbers are not for real clients. Log \
                 X-Forwarded-For, and pass a --config with client_ip.trusted_proxies."
                    .into(),
            );
        }
        let minutes = (*traffic.period().end() - *traffic.period().start()).as_secs() / 60 + 1;
        if minutes < 20 * 60 {
            cautions.push(format!(
                "The log is too short to trust: it covers {}, and may miss the day's peak.",
                counted(minutes, "minute")
            ));
        }
        if self.minutes_with_traffic * 10 < minutes {
            cautions.push(format!("The log is too sparse to trust: it has requests in only {} of its {minutes} minutes.", self.minutes_with_traffic));
        }
        let needed = (1.0 / share.max(0.001)).ceil();
        if (clients as f64) < needed {
            cautions.push(format!("The log is too sparse to trust: it has {}, and the share asked for needs {needed}.", counted(clients as u64, "client")));
        }
        cautions
    }
}
