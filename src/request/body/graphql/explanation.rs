//! A request's price, field by field. Nothing in the module calls this, so the linker drops it.

use super::document::{Document, Selection, siblings};
use super::envelope::for_each_query;
use super::pricing::{Level, Pricer};
use super::{GraphQlCost, parser};
use crate::prelude::*;
use crate::request::body::{Content, Unreadable};

/// Fragments that spread each other can stand for more fields than could ever be listed.
const MAX_LISTED: usize = 1_000;

/// The price of one query.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExplainedQuery {
    /// The name of the operation that was priced.
    pub operation: Option<String>,
    /// The sum of the fields' costs, and at least 1, or the cost of a persisted query.
    pub cost: u64,
    pub depth: usize,
    /// In the order of the text, with each fragment's fields at each of its spreads. A persisted
    /// query has none.
    pub fields: Vec<ExplainedField>,
    /// Whether fields after the first 1,000 are left out. They still count in `cost`.
    pub is_cut_short: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExplainedField {
    pub name: String,
    pub alias: Option<String>,
    /// 1 at the top level.
    pub depth: usize,
    pub weight: u64,
    pub page: u64,
    /// The product of its own page size and those of its ancestors.
    pub times: u64,
    /// `weight` × `times`, without the fields below it.
    pub cost: u64,
}

impl GraphQlCost {
    /// Explains each query of a request, also those that `max` or `max_depth` would refuse.
    pub fn explain(&self, content: &Content<'_>) -> Result<Vec<ExplainedQuery>, Unreadable> {
        let mut queries = Vec::new();
        for_each_query(content, &mut |query| {
            let mut explained = ExplainedQuery {
                operation: query.operation_name.as_deref().map(String::from),
                cost: 0,
                depth: 0,
                fields: Vec::new(),
                is_cut_short: false,
            };
            if let Some(text) = &query.text {
                let document = parser::parse(text)?;
                let mut pricer = Pricer::new(self, &document, &query)?;
                let (operation, total) = pricer.dearest()?;
                explained.operation = operation.name.map(String::from);
                (explained.cost, explained.depth) = (total.cost, total.depth);
                let top = Parent { level: Level::top_of(operation), depth: 0, times: 1 };
                Listing { document: &document, pricer, query: &mut explained }
                    .add(document.selections_in(&operation.selections), top)?;
            }
            explained.cost = self.charge(&query, explained.cost);
            queries.push(explained);
            Ok(())
        })?;
        Ok(queries)
    }
}

/// What a selection set takes from the fields above it.
#[derive(Clone, Copy)]
struct Parent {
    level: Level,
    depth: usize,
    times: u64,
}

struct Listing<'d, 'q> {
    document: &'d Document<'d>,
    pricer: Pricer<'d>,
    query: &'q mut ExplainedQuery,
}

impl Listing<'_, '_> {
    fn add(&mut self, set: &[Selection<'_>], parent: Parent) -> Result<(), Unreadable> {
        for (selection, below) in siblings(set) {
            if self.query.fields.len() == MAX_LISTED {
                self.query.is_cut_short = true;
                break;
            }
            match selection {
                Selection::Spread(number) => {
                    self.add(self.document.fragment(*number).unwrap_or_default(), parent)?;
                }
                Selection::Field(field) => {
                    let price = self.pricer.field(field, below, parent.level)?;
                    let (depth, times) =
                        (parent.depth + 1, parent.times.saturating_mul(price.page));
                    self.query.fields.push(ExplainedField {
                        name: field.name.into(),
                        alias: field.alias.map(String::from),
                        depth,
                        weight: price.weight,
                        page: price.page,
                        times,
                        cost: price.weight.saturating_mul(times),
                    });
                    self.add(below, Parent { level: Level::Nested, depth, times })?;
                }
            }
        }
        Ok(())
    }
}
