//! Describes in plain words how a policy follows its origin and its clients: fair queues, pauses,
//! distinct values and reputation.

use levee::algorithm::Reputation;
use levee::config::FairQueue;
use levee::{Config, Millis, Policy};

use crate::describe::subject;

pub fn describe_adaptation(policy: &Policy, config: &Config) -> Vec<String> {
    let mut sentences = Vec::new();
    if let Some(part) = policy.distinct.as_ref().and_then(|value| value.parts.first()) {
        sentences.push(format!(
            "Each value of {part} costs a unit only the first time in a window, and a request without one always does."
        ));
    }
    if let Some(queue) = &policy.fair_queue {
        sentences.extend(describe_queue(queue, config));
    }
    if let Some(obedience) = policy.obedience {
        sentences.push(format!(
            "When the origin answers 429 or 503 with Retry-After, the counter pauses for that long, and at most {}.",
            obedience.longest
        ));
    }
    if let Some(Reputation { max_limit, multiple, memory, .. }) = policy.reputation {
        sentences.push(format!(
            "A client earns up to {max_limit}: {multiple} times its usual use of a window, learnt over {memory}."
        ));
    }
    sentences
}

fn describe_queue(queue: &FairQueue, config: &Config) -> Vec<String> {
    let wait = match queue.max_wait {
        None => "A request waits briefly for a permit".into(),
        Some(Millis::ZERO) => "No request waits for a permit".into(),
        Some(wait) => format!("A request waits up to {wait} for a permit"),
    };
    let mut sentences =
        vec![format!("{wait}. A fair share of them goes to {}.", subject(&queue.fair_by, config))];
    if !queue.priority.is_empty() {
        let tiers: Vec<&str> = queue.priority.iter().map(|(_, name)| name.as_str()).collect();
        sentences.push(format!("Serves in this order: {}, other callers.", tiers.join(", ")));
    }
    if !queue.weights.is_empty() {
        let weights: Vec<String> =
            queue.weights.iter().map(|(_, name, weight)| format!("{name} {weight}")).collect();
        sentences.push(format!("The weights are {}, and 1 for other callers.", weights.join(", ")));
    }
    sentences
}
