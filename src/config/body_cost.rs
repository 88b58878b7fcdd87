//! Parses the costs that a request's body sets: `items`, `graphql` and `llm`, and the file's `prices`.

use alloc::collections::BTreeMap;

use super::json::{Node, Object};
use super::key;
use crate::prelude::*;
use crate::request::body::llm::{Measure, Price, Prices, millionths};
use crate::request::body::{FieldName, GraphQlCost};
use crate::request::key::Part;
use crate::{Denomination, Rule};

pub const GRAPHQL_FIELDS: &[&str] = &["max", "max_depth", "default_page", "weights"];
pub const PRICE_FIELDS: &[&str] = &["input", "output", "cached_input", "cache_write"];
const DEFAULT_OUTPUT: u64 = 4_096;
const MAX_WEIGHTS: usize = 10_000;
const MAX_PRICES: usize = 2_000;

#[derive(Clone, Debug)]
pub enum BodyCost {
    /// The elements of the JSON array in this field, or of the whole body.
    Items(Option<FieldName>),
    GraphQl(GraphQlCost),
    Llm(LlmCost),
}

#[derive(Clone, Copy, Debug)]
pub struct LlmCost {
    pub measure: Measure,
    /// The tokens of output to reserve for a request that names no maximum.
    pub default_output: u64,
    pub asks_for_usage: bool,
}

/// Reads the one field of a policy's `cost` that depends on the body, if it has any.
pub fn read(cost: &Object, rule: Option<Rule>) -> Option<Option<BodyCost>> {
    let mut written = ["items", "graphql", "llm"]
        .into_iter()
        .filter_map(|field| Some((field, cost.get(field)?)))
        .filter(|(field, node)| *field != "graphql" || node.as_boolean() != Some(false));
    let first = written.next();
    if first.is_none_or(|(field, _)| field != "llm") {
        cost.useless("ask_for_usage", "the cost has no \"llm\"");
    }
    let Some((field, node)) = first else { return Some(None) };
    if let Some((_, second)) = written.next() {
        return second
            .fault(format_args!("cannot work with \"{field}\", as both say what a request costs"));
    }
    if field != "items" {
        cost.useless("routes", &format!("\"{field}\" sets the cost on every route"));
    }
    match field {
        "items" => node.parsed(items).map(Some),
        "graphql" => graphql(node, cost).map(|graphql| Some(BodyCost::GraphQl(graphql))),
        _ => llm(node, cost, rule).map(|llm| Some(BodyCost::Llm(llm))),
    }
}

/// The `llm` in a policy's `cost`, which says how to read the policy's numbers.
pub fn written_measure<'a>(policy: &Object<'a>) -> Option<Node<'a>> {
    policy.get("cost")?.peek("llm")
}

pub fn denomination(policy: &Object) -> Denomination {
    match written_measure(policy).and_then(Node::as_text) {
        Some(measure) if measure.trim().eq_ignore_ascii_case("money") => Denomination::Money,
        _ => Denomination::Count,
    }
}

fn items(text: &str) -> Result<BodyCost, String> {
    if text.trim().eq_ignore_ascii_case("body") {
        return Ok(BodyCost::Items(None));
    }
    match key::part(text) {
        Ok(Part::Body(name)) => Ok(BodyCost::Items(Some(name))),
        Err(problem) if text.trim().to_ascii_lowercase().starts_with("body:") => Err(problem),
        _ => Err("must be \"body\" or \"body:NAME\"".into()),
    }
}

fn graphql(node: Node, cost: &Object) -> Option<GraphQlCost> {
    let at_least = |least| move |node: Node| node.integer(least..=u32::MAX).map(u64::from);
    let persisted = cost.optional("default", None, |node| at_least(0)(node).map(Some))?;
    let default = GraphQlCost { persisted, ..GraphQlCost::default() };
    if node.as_boolean().is_some() {
        return Some(default);
    }
    if !node.is_object() {
        return node.fault("must be true, or an object such as {\"max\": 1000}");
    }
    let fields = node.object(GRAPHQL_FIELDS)?;
    let max = fields.optional("max", None, |node| at_least(1)(node).map(Some));
    let max_depth = fields.optional("max_depth", None, |node| {
        node.integer(1..=200).map(|depth| Some(depth as usize))
    });
    let default_page = fields.optional("default_page", default.default_page, at_least(1));
    let weights = fields.optional("weights", BTreeMap::new(), weights);
    Some(GraphQlCost {
        max: max?,
        max_depth: max_depth?,
        default_page: default_page?,
        weights: weights?,
        persisted,
    })
}

fn weights(node: Node) -> Option<BTreeMap<String, u64>> {
    let entries = node.entries()?;
    if entries.len() > MAX_WEIGHTS {
        return node.fault(format_args!("has more than the limit of {MAX_WEIGHTS} entries"));
    }
    let mut weights = BTreeMap::new();
    for (name, weight) in entries {
        let weight = weight.called("the weight");
        if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        {
            weight.reject(
                "must be for a field's bare name, such as \"search\", as Levee knows no schema",
            );
        }
        weights.insert(name.into(), weight.integer(0..=u32::MAX)?.into());
    }
    Some(weights)
}

fn llm(node: Node, cost: &Object, rule: Option<Rule>) -> Option<LlmCost> {
    if let Some(rule) = rule.filter(|rule| rule.queues() || rule.holds_permits()) {
        return node.fault(format_args!(
            "cannot work with \"{}\", which needs the cost before the request goes on",
            rule.algorithm.name()
        ));
    }
    cost.useless("response_header", "\"llm\" reads the cost from the response's body");
    let measure = node.choice(&[
        ("tokens", Measure::Tokens),
        ("input_tokens", Measure::InputTokens),
        ("output_tokens", Measure::OutputTokens),
        ("money", Measure::Money),
    ])?;
    let limit =
        rule.filter(|rule| measure != Measure::Money && rule.limit > 0).map(|rule| rule.limit);
    let usual = limit.map_or(DEFAULT_OUTPUT, |limit| limit.min(DEFAULT_OUTPUT));
    let default_output =
        cost.optional("default", usual, |node| node.integer(0..=u32::MAX).map(u64::from));
    let asks_for_usage = cost.optional("ask_for_usage", true, Node::boolean);
    Some(LlmCost { measure, default_output: default_output?, asks_for_usage: asks_for_usage? })
}

pub fn prices(node: Node) -> Option<Prices> {
    let entries = node.entries()?;
    if !(1..=MAX_PRICES).contains(&entries.len()) {
        return node.fault(format_args!("must have from 1 to {MAX_PRICES} models"));
    }
    // Every entry is read before any failure counts, so that one run finds all the errors.
    let read: Vec<_> = entries.iter().map(|(_, node)| price(node.called("the price"))).collect();
    let mut prices = Prices::default();
    for ((model, _), price) in entries.iter().zip(read) {
        prices.insert(model.trim(), price?);
    }
    Some(prices)
}

fn price(node: Node) -> Option<Price> {
    let fields = node.object(PRICE_FIELDS)?;
    let [input, output] = ["input", "output"].map(|field| fields.require(field).and_then(money));
    let [cached_input, cache_write] = ["cached_input", "cache_write"]
        .map(|field| fields.optional(field, None, |node| money(node).map(Some)));
    Some(Price::new(input?, output?, cached_input?, cache_write?))
}

/// Reads an amount of the prices' currency, as millionths.
pub fn money(node: Node) -> Option<u64> {
    millionths(node.number_as_written()?)
        .or_else(|| node.fault("must be a number that is not negative"))
}
