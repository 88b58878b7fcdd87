//! `levee cost`: explains the price of a GraphQL query under each policy that has `cost.graphql`.

mod query;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, anyhow, ensure};
use levee::Policy;
use levee::config::{Action, quoted, suggestion};
use levee::request::body::{Content, ExplainedQuery, GraphQlCost, GraphQlRefusal, Unreadable};
use serde::Serialize;
use serde_json::{Value, json};

use crate::input_file::PolicyFile;
use crate::terminal::{printable, printable_json, table};

#[derive(clap::Args)]
pub struct Arguments {
    /// The policy file
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    /// GraphQL, or a request's JSON: a file, - for standard input, or the text itself
    query: String,
    /// The query's variables as a JSON object: a file, - or the text itself
    #[arg(long, value_name = "JSON")]
    variables: Option<String>,
    /// The operation to price [default: the dearest]
    #[arg(long, value_name = "NAME")]
    operation: Option<String>,
    /// Only the policy of this name
    #[arg(long, value_name = "NAME")]
    policy: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// What one policy makes of the request.
struct Quote<'a> {
    policy: &'a Policy,
    cost: u64,
    queries: Vec<ExplainedQuery>,
    /// Why the policy would refuse it, even from a client that has used nothing.
    refusal: Option<Refusal>,
}

#[derive(Serialize)]
struct Refusal {
    /// The setting that the request is over.
    by: &'static str,
    status: u16,
    message: String,
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let config = PolicyFile::load(&arguments.config)?.config;
    let mut priced: Vec<(&Policy, &GraphQlCost)> = (config.policies.iter())
        .filter_map(|policy| Some((policy, policy.cost.graphql()?)))
        .collect();
    ensure!(!priced.is_empty(), "no policy in {} has cost.graphql", arguments.config.display());
    if let Some(name) = &arguments.policy {
        let names: Vec<&str> = priced.iter().map(|(policy, _)| &*policy.name).collect();
        priced.retain(|(policy, _)| policy.name == *name);
        ensure!(
            !priced.is_empty(),
            "no policy named {} has cost.graphql; {}",
            quoted(name),
            suggestion(name, &names)
        );
    }
    let operation = arguments.operation.as_deref();
    let body = query::request_body(&arguments.query, arguments.variables.as_deref(), operation)?;
    let quotes: Vec<Quote> = (priced.into_iter())
        .map(|(policy, rules)| Quote::new(policy, rules, &body, config.max_body))
        .collect::<Result<_>>()?;
    if let Some(name) = operation {
        // The proxy would charge the dearest operation, which is not what was asked for.
        let mut queries = quotes.iter().flat_map(|quote| &quote.queries);
        let is_found = queries.any(|query| query.operation.as_deref() == operation);
        ensure!(is_found, "the query has no operation named {}", quoted(name));
    }

    let text = if arguments.json {
        let policies: Vec<Value> = quotes.iter().map(Quote::to_json).collect();
        printable_json(&json!({ "policies": policies }).to_string()) + "\n"
    } else {
        quotes.iter().map(Quote::to_text).collect::<Vec<_>>().join("\n")
    };
    std::io::stdout().write_all(text.as_bytes())?;
    let is_refused = |quote: &Quote| quote.refusal.is_some() && quote.policy.is_enforced();
    Ok(if quotes.iter().any(is_refused) { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

impl<'a> Quote<'a> {
    fn new(policy: &'a Policy, rules: &GraphQlCost, body: &str, max_body: usize) -> Result<Self> {
        let content = Content {
            content_types: &[b"application/json"],
            body: body.as_bytes(),
            ..Content::default()
        };
        let queries = rules.explain(&content).map_err(|fault| {
            anyhow!("the request has no price, and would get {}: {fault}", fault.status())
        })?;
        let priced = rules.price(&content);
        let cost = priced.unwrap_or_else(|refusal| refusal.cost().unwrap_or_default());
        let refusal = if body.len() > max_body {
            let message = format!(
                "The request has {} bytes, and the most allowed is {max_body}.",
                body.len()
            );
            Some(Refusal { by: "max_body", status: Unreadable::TooLarge.status(), message })
        } else if let Err(refusal) = priced {
            let is_too_deep = matches!(refusal, GraphQlRefusal::TooDeep { .. });
            let by = if is_too_deep { "max_depth" } else { "max" };
            Some(Refusal { by, status: refusal.status(), message: refusal.to_string() })
        } else {
            let refusing = capacity(policy).filter(|_| policy.action == Action::Refuse);
            refusing.filter(|capacity| cost > *capacity).map(|capacity| Refusal {
                by: "limit",
                status: 429,
                message: format!(
                    "The request costs {cost}, and the limit allows at most {capacity} at once."
                ),
            })
        };
        Ok(Quote { policy, cost, queries, refusal })
    }

    fn to_text(&self) -> String {
        let tiers = self.policy.tiers.names().join(", ");
        let tiers = if tiers.is_empty() { tiers } else { format!(" (on {})", printable(&tiers)) };
        let mut text = format!("{}{tiers}: costs {}\n", self.policy.name, self.cost);
        for (number, query) in (1..).zip(&self.queries) {
            let title = match (&query.operation, self.queries.len()) {
                (None, 1) => String::new(),
                (Some(name), 1) => format!("  Operation {}", printable(name)),
                (None, _) => format!("  Query {number}: costs {}", query.cost),
                (Some(name), _) => {
                    format!("  Query {number}, {}: costs {}", printable(name), query.cost)
                }
            };
            text += &fields_table(&title, query);
        }
        text + &format!("\n  {}\n", self.verdict())
    }

    fn verdict(&self) -> String {
        let shadow = if self.policy.is_enforced() {
            ""
        } else {
            " The policy is in shadow, so it refuses nothing."
        };
        match (&self.refusal, capacity(self.policy)) {
            (Some(Refusal { by, status, message }), _) => {
                format!("Refused with {status} by {by}. {message}{shadow}")
            }
            (None, Some(capacity)) => {
                format!("The limit has room for {} of these at once.{shadow}", capacity / self.cost)
            }
            (None, None) => "The policy admits it.".into(),
        }
    }

    fn to_json(&self) -> Value {
        let query = |query: &ExplainedQuery| {
            let fields = query.fields.iter().map(|field| {
                json!({"name": field.name, "alias": field.alias, "depth": field.depth, "weight": field.weight,
                    "page": field.page, "times": field.times, "cost": field.cost})
            });
            json!({"operation": query.operation, "cost": query.cost, "depth": query.depth,
                "fields": fields.collect::<Vec<_>>(), "is_cut_short": query.is_cut_short})
        };
        json!({"policy": self.policy.name, "tiers": self.policy.tiers.names(), "cost": self.cost,
            "refusal": self.refusal, "queries": self.queries.iter().map(query).collect::<Vec<_>>()})
    }
}

/// The most that one request can spend. A queue takes any cost, and an unlimited policy counts none.
fn capacity(policy: &Policy) -> Option<u64> {
    policy.rule().filter(|rule| !rule.queues()).map(|rule| rule.ceiling())
}

fn fields_table(title: &str, query: &ExplainedQuery) -> String {
    if query.fields.is_empty() {
        let title = if title.is_empty() { String::new() } else { format!("{title}\n") };
        return format!("\n{title}  It has no \"query\", so it is priced as a persisted query.\n");
    }
    let rows = query.fields.iter().map(|field| {
        let alias = field.alias.as_ref().map_or(String::new(), |alias| format!("{alias}: "));
        [
            format!("{}{alias}{}", "  ".repeat(field.depth - 1), field.name),
            field.weight.to_string(),
            field.page.to_string(),
            field.times.to_string(),
            field.cost.to_string(),
        ]
    });
    let rest =
        if query.is_cut_short { "  Further fields are charged, and not listed.\n" } else { "" };
    table(title, ["Field", "Weight", "Page", "Times", "Cost"], rows) + rest
}
