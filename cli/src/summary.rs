//! Sums up what a policy file did to logged traffic.

use std::collections::HashMap;
use std::io::Write;
use std::time::Duration;

use levee::{Config, Policy};
use levee_host_test::Response;
use serde_json::{Value, json};

use crate::accounts::AccountNames;
use crate::logs::{self, Traffic, moment};
use crate::terminal::counted;

const UNNAMED: &str = "(refused by another too)";
const SHADOWS_OVERLAP: &str = "\
Shadow policies are counted as if all were enforced: a request that one would refuse uses up nothing \
of the others. So a policy may show fewer refusals than it would alone, or none.";
const CLIENTS_SHOWN: usize = 5;
/// The timeline cuts the log's period into at most this many steps. `STEPS` has their possible lengths
/// in seconds.
const MOST_STEPS: u64 = 240;
const STEPS: [u64; 9] = [1, 5, 15, 60, 300, 900, 3_600, 21_600, 86_400];

/// A number of refused requests, with the times of the first and the last.
#[derive(Clone, Copy)]
pub struct Spell {
    pub requests: u64,
    pub first: Duration,
    pub last: Duration,
}

/// Requests by client.
#[derive(Default)]
pub struct Clients(HashMap<String, Spell>);

impl Clients {
    pub fn add(&mut self, client: Option<&str>, time: Duration) {
        let client = client.unwrap_or(UNNAMED);
        let spell = match self.0.get_mut(client) {
            Some(spell) => spell,
            None => self.0.entry(client.into()).or_insert(Spell {
                requests: 0,
                first: time,
                last: time,
            }),
        };
        *spell = Spell {
            requests: spell.requests + 1,
            first: spell.first.min(time),
            last: spell.last.max(time),
        };
    }

    fn count(&self) -> u64 {
        self.0.keys().filter(|client| *client != UNNAMED && !is_in_body(client)).count() as u64
    }

    pub fn requests(&self) -> u64 {
        self.0.values().map(|spell| spell.requests).sum()
    }

    pub fn top<'a>(&'a self, most: usize, traffic: &'a Traffic) -> Vec<(&'a str, Spell)> {
        let mut clients: Vec<_> =
            self.0.iter().map(|(client, spell)| (traffic.name(client), *spell)).collect();
        clients
            .sort_unstable_by_key(|(client, spell)| (std::cmp::Reverse(spell.requests), *client));
        clients.truncate(most);
        clients
    }

    /// Returns the totals as text, such as "3 requests from 1 client".
    pub fn totals(&self) -> String {
        let requests = counted(self.requests(), "request");
        if self.0.keys().any(|client| is_in_body(client)) {
            return format!("{requests}; values from a body are not shown");
        }
        format!("{requests} from {}", counted(self.count(), "client"))
    }

    pub fn write_top(&self, out: &mut impl Write, traffic: &Traffic) -> std::io::Result<()> {
        self.top(CLIENTS_SHOWN, traffic).into_iter().try_for_each(|(client, spell)| {
            writeln!(
                out,
                "  {:>9}  {client:<24}  {} to {}",
                spell.requests,
                moment(spell.first),
                moment(spell.last)
            )
        })
    }

    pub fn to_json(&self, traffic: &Traffic) -> Value {
        let top = self.top(CLIENTS_SHOWN, traffic).into_iter().map(|(client, spell)| {
            json!({"client": client, "requests": spell.requests, "first": moment(spell.first), "last": moment(spell.last)})
        });
        json!({"requests": self.requests(), "clients": self.count(), "top": top.collect::<Vec<_>>()})
    }
}

/// Whether a label, such as `body:email`, stands for any number of clients.
fn is_in_body(label: &str) -> bool {
    label.split(',').all(|part| part.starts_with("body:"))
}

pub struct PolicySummary {
    pub name: String,
    key: levee::request::key::Key,
    is_shadow: bool,
    /// What the policy needs and the log lacks, if anything.
    pub gap: Option<String>,
    pub refused: Clients,
    pub shadow_refused: Clients,
    pub tagged: Clients,
}

pub struct Summary {
    pub allowed: u64,
    pub refused: u64,
    /// How many of the allowed requests a shadow policy would have refused.
    shadow_refused: u64,
    /// The requests that waited in a queue, and the longest wait.
    delayed: (u64, Duration),
    /// Policies that share a name share an entry.
    pub policies: Vec<PolicySummary>,
    by_name: HashMap<String, usize>,
    /// The requests that were refused by `deny`, for repeating a key, or for their bodies.
    pub others: Clients,
    reads_bodies: bool,
    pub start: Duration,
    pub step: Duration,
    /// For each step, the requests that were admitted, and those that an enforced or a shadow policy
    /// refused.
    pub timeline: Vec<[u64; 2]>,
}

impl Summary {
    pub fn new(config: &Config, traffic: &Traffic) -> Summary {
        let (first, last) = (traffic.period().start().as_secs(), traffic.period().end().as_secs());
        let shortest = (last - first) / MOST_STEPS + 1;
        let step = STEPS
            .into_iter()
            .find(|step| *step >= shortest)
            .unwrap_or(shortest.next_multiple_of(86_400));
        let (mut policies, mut by_name) = (Vec::new(), HashMap::new());
        for policy in &config.policies {
            by_name.entry(policy.name.clone()).or_insert_with(|| {
                let gap = logs::gap(policy, config, traffic);
                policies.push(PolicySummary {
                    name: policy.name.clone(),
                    key: policy.key.clone(),
                    is_shadow: (config.policies.iter())
                        .all(|other| other.name != policy.name || !other.is_enforced()),
                    gap,
                    refused: Clients::default(),
                    shadow_refused: Clients::default(),
                    tagged: Clients::default(),
                });
                policies.len() - 1
            });
        }
        Summary {
            allowed: 0,
            refused: 0,
            shadow_refused: 0,
            delayed: (0, Duration::ZERO),
            policies,
            by_name,
            others: Clients::default(),
            reads_bodies: config.policies.iter().any(Policy::reads_body),
            start: Duration::from_secs(first / step * step),
            step: Duration::from_secs(step),
            timeline: vec![[0; 2]; (last / step - first / step + 1) as usize],
        }
    }

    pub fn add(&mut self, time: Duration, response: &Response, accounts: &AccountNames) {
        let client = response.client.as_deref().map(|label| accounts.named(label));
        let client = client.as_deref();
        self.shadow_refused += u64::from(response.forwarded && would_refuse(response));
        *(if response.forwarded { &mut self.allowed } else { &mut self.refused }) += 1;
        match response.policy.as_ref().and_then(|name| self.by_name.get(name)) {
            Some(&index) => self.policies[index].refused.add(client, time),
            None if !response.forwarded => self.others.add(client, time),
            None => {}
        }
        // The filter names one client, by the key of the policy that refuses or else of the first shadow or tag.
        let named_by = response
            .policy
            .iter()
            .chain(&response.shadow)
            .chain(&response.tags)
            .find_map(|name| self.by_name.get(name));
        let lenient = response
            .shadow
            .iter()
            .map(|name| (name, false))
            .chain(response.tags.iter().map(|name| (name, true)));
        for (&index, is_tag) in
            lenient.filter_map(|(name, is_tag)| Some((self.by_name.get(name)?, is_tag)))
        {
            let is_own =
                named_by.is_some_and(|&other| self.policies[other].key == self.policies[index].key);
            let PolicySummary { tagged, shadow_refused, .. } = &mut self.policies[index];
            (if is_tag { tagged } else { shadow_refused }).add(client.filter(|_| is_own), time);
        }
        if !response.delay.is_zero() {
            self.delayed = (self.delayed.0 + 1, self.delayed.1.max(response.delay));
        }
        let step = (time - self.start).as_secs() / self.step.as_secs();
        self.timeline[step as usize][usize::from(would_refuse(response))] += 1;
    }

    pub fn headline(&self, traffic: &Traffic) -> String {
        let mut outcome = format!("{} allowed, {} refused", self.allowed, self.refused);
        if self.shadow_refused > 0 {
            outcome +=
                &format!("; {} more would be refused outside shadow mode", self.shadow_refused);
        }
        self.headline_with(&outcome, traffic)
    }

    /// Returns the headline for a proposal. It counts shadow refusals as refusals, because a proposal is
    /// in shadow mode and its reader wants to know what enforcing it would do.
    pub fn proposal_headline(&self, traffic: &Traffic) -> String {
        let refused = self.refused + self.shadow_refused;
        self.headline_with(&format!("the proposal would refuse {refused}"), traffic)
    }

    fn headline_with(&self, outcome: &str, traffic: &Traffic) -> String {
        let (first, last) = traffic.period().into_inner();
        let skipped = if traffic.skipped > 0 {
            format!("; {} skipped", counted(traffic.skipped, "unreadable line"))
        } else {
            String::new()
        };
        let delayed = match self.delayed {
            (0, _) => String::new(),
            (count, longest) => format!("; {count} waited in a queue, for up to {longest:?}"),
        };
        let requests = counted(traffic.requests, "request");
        format!(
            "{requests} from {} to {}: {outcome}{delayed}{skipped}",
            moment(first),
            moment(last)
        )
    }

    /// Returns each heading, with the clients to list under it.
    pub fn sections(&self) -> Vec<(String, &Clients)> {
        let mut sections = Vec::new();
        for PolicySummary { name, is_shadow, gap, refused, shadow_refused, tagged, .. } in
            &self.policies
        {
            let has_shadow = !shadow_refused.0.is_empty() || (*is_shadow && gap.is_none());
            match gap {
                Some(what) => sections
                    .push((format!("{name} is left out, because the log lacks {what}"), refused)),
                None if (has_shadow || !tagged.0.is_empty()) && refused.0.is_empty() => {}
                None => sections.push((format!("{name} refused {}", refused.totals()), refused)),
            }
            sections.extend(
                (!tagged.0.is_empty())
                    .then(|| (format!("{name} tagged {}", tagged.totals()), tagged)),
            );
            sections.extend(has_shadow.then(|| {
                (format!("{name} would have refused {}", shadow_refused.totals()), shadow_refused)
            }));
        }
        if !self.others.0.is_empty() {
            let causes = if self.reads_bodies {
                "deny, repeated keys and refused bodies"
            } else {
                "deny and repeated keys"
            };
            sections.push((format!("{causes} turned away {}", self.others.totals()), &self.others));
        }
        sections
    }

    pub fn write_sections(&self, out: &mut impl Write, traffic: &Traffic) -> std::io::Result<()> {
        for (heading, clients) in self.sections() {
            writeln!(out, "\n{heading}")?;
            clients.write_top(out, traffic)?;
        }
        if let Some(note) = self.shadow_note() {
            writeln!(out, "\n{note}")?;
        }
        Ok(())
    }

    /// Returns a warning if one shadow policy may have hidden another's refusals.
    pub fn shadow_note(&self) -> Option<&'static str> {
        let has_refused = |policy: &PolicySummary| !policy.shadow_refused.0.is_empty();
        let shadows = (self.policies.iter())
            .filter(|policy| policy.gap.is_none() && (policy.is_shadow || has_refused(policy)));
        (shadows.count() > 1 && self.policies.iter().any(has_refused)).then_some(SHADOWS_OVERLAP)
    }

    pub fn to_json(&self, traffic: &Traffic) -> Value {
        let policies = self.policies.iter().map(|policy| {
            let figures = match &policy.gap {
                Some(what) => json!({ "lacks": what }),
                None => json!({"refused": policy.refused.to_json(traffic), "shadow_refused": policy.shadow_refused.to_json(traffic),
                    "tagged": policy.tagged.to_json(traffic)}),
            };
            (policy.name.clone(), figures)
        });
        json!({"requests": traffic.requests, "allowed": self.allowed, "refused": self.refused, "skipped": traffic.skipped,
            "delayed": self.delayed.0, "policies": policies.collect::<serde_json::Map<_, _>>()})
    }
}

/// Whether the request was refused, or would have been by a shadow policy.
pub fn would_refuse(response: &Response) -> bool {
    !response.forwarded || !response.shadow.is_empty()
}
