//! Describes in words what a request costs under a policy, and what the policy needs of its body.

use levee::config::{BodyCost, LlmCost};
use levee::request::body::GraphQlCost;
use levee::request::body::llm::Measure;
use levee::{Config, Policy};
use levee_central::usage::{counted_thing, unit};

use crate::describe::listed;
use crate::terminal::counted;

pub fn describe(policy: &Policy, config: &Config) -> Vec<String> {
    let cost = &policy.cost;
    let by_route = || {
        let priced =
            cost.routes.iter().map(|(route, cost)| format!("; {} costs {cost}", route.text));
        format!("{}{}", cost.default, priced.collect::<String>())
    };
    let mut sentences = match &cost.body {
        None if unit(policy) == counted_thing(policy) => Vec::new(),
        None => vec![format!("A {} costs {}.", counted_thing(policy), by_route())],
        Some(BodyCost::Items(field)) => {
            let array =
                field.as_ref().map_or("the body".into(), |name| format!("the body's field {name}"));
            vec![
                format!("Each element of the JSON array in {array} costs {}.", by_route()),
                "A request with no such element counts as one.".into(),
            ]
        }
        Some(BodyCost::GraphQl(graphql)) => describe_graphql(graphql),
        Some(BodyCost::Llm(llm)) => describe_llm(llm, config),
    };
    if let Some(header) = &cost.response_header {
        sentences.push(format!(
            "The origin's header {header} then gives the real cost, and is removed."
        ));
    }
    sentences
}

/// Says what becomes of a body that is larger than `max_body`, if the policy reads the body.
pub fn describe_max_body(policy: &Policy, config: &Config) -> Option<String> {
    let size = counted(config.max_body as u64, "byte");
    if policy.needs_whole_body() {
        Some(format!("Reads the whole body, and refuses one of over {size} with 413."))
    } else {
        policy
            .reads_body()
            .then(|| format!("Takes a body of any size, and estimates from its first {size}."))
    }
}

fn describe_graphql(graphql: &GraphQlCost) -> Vec<String> {
    let mut sentences = vec![format!(
        "A GraphQL query costs the objects that it can return, and a list of unknown size counts as {}.",
        graphql.default_page
    )];
    if !graphql.weights.is_empty() {
        let weights =
            graphql.weights.iter().map(|(field, weight)| format!("{field} weighs {weight}"));
        sentences.push(format!("The field {}.", listed(weights, "and")));
    }
    sentences.push(format!("A persisted query costs {}.", graphql.persisted_cost()));
    let too_costly = graphql.max.map(|max| format!("costs more than {max}"));
    let too_deep = graphql
        .max_depth
        .map(|depth| format!("is more than {} deep", counted(depth as u64, "field")));
    let bounds = listed(too_costly.into_iter().chain(too_deep), "or");
    if !bounds.is_empty() {
        sentences.push(format!("A query gets 400 if it {bounds}."));
    }
    sentences
}

fn describe_llm(llm: &LlmCost, config: &Config) -> Vec<String> {
    let charge = match llm.measure {
        Measure::Tokens => "the tokens of input and output".into(),
        Measure::InputTokens => "the tokens of input, cached ones included,".into(),
        Measure::OutputTokens => "the tokens of output, reasoning included,".into(),
        Measure::Money => "the price of the tokens".to_owned(),
    };
    let mut sentences = vec![format!(
        "A call to a language model reserves an estimate, and then costs {charge} that its response reports."
    )];
    if llm.measure != Measure::InputTokens {
        sentences.push(format!(
            "A call that names no maximum reserves {} of output.",
            counted(llm.default_output, "token")
        ));
    }
    if llm.measure == Measure::Money {
        sentences.push(format!(
            "There are prices for {}. Any other model is charged the highest of them.",
            listed(config.prices.models().map(|model| model.escape_debug().to_string()), "and")
        ));
    }
    sentences.push(if llm.asks_for_usage {
        "Adds include_usage to a streamed call that lacks it.".into()
    } else {
        "Does not add include_usage, so a stream that reports no usage is charged an estimate."
            .into()
    });
    sentences
}

/// A phrase for a published table of limits, if the cost comes from the body.
pub fn published(policy: &Policy) -> Option<String> {
    let cost = &policy.cost;
    Some(match cost.body.as_ref()? {
        BodyCost::Items(_) => format!("each item of a batch costs {}", cost.default),
        BodyCost::GraphQl(graphql) => {
            let max = graphql.max.map(|max| format!(", up to {max}"));
            let depth = graphql.max_depth.map(|depth| format!(", and may be {depth} fields deep"));
            format!(
                "a query costs the objects that it can return{}{}",
                max.unwrap_or_default(),
                depth.unwrap_or_default()
            )
        }
        BodyCost::Llm(llm) if llm.measure == Measure::Money => {
            "a call costs the price of its tokens".into()
        }
        BodyCost::Llm(_) => format!("a call costs its {}s", unit(policy)),
    })
}
