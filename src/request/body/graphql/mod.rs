//! The cost of a GraphQL request, from its text alone and with no schema.

mod document;
mod envelope;
mod explanation;
mod page;
mod parser;
mod pricing;
mod refusal;

use alloc::collections::BTreeMap;

use envelope::Query;
pub use explanation::{ExplainedField, ExplainedQuery};
use pricing::{Pricer, Subtotal};
pub use refusal::GraphQlRefusal;

use super::{Content, FieldName};
use crate::prelude::*;

/// The settings of `cost.graphql`.
///
/// A field costs its weight, times its own page size, times those of its ancestors. A fragment is
/// charged at every spread, and `@skip`, `@include` and type conditions take nothing off.
///
/// - The page size is the largest of `first`, `last` and `limit`, from a literal, a variable or the
///   variable's default. It is `default_page` if that is unknown or below 1, or if a field that
///   selects `edges` or `nodes` has no such argument. Otherwise it is 1.
/// - The default weight is 1 for a field with a selection, 0 for a scalar, and 10 for a top-level
///   mutation. `edges`, `node`, `nodes` and `pageInfo` weigh 0, except at the top level or with a
///   page argument.
/// - A query costs at least 1, and a batch costs its sum. Sums and products saturate.
///
/// A query may have 100,000 fields and spreads, nested 200 deep counting through its fragments. A
/// batch may have 10,000 queries.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GraphQlCost {
    /// The most that the queries of one request may cost together. Persisted queries are left out
    /// of that sum, since their cost is a guess.
    pub max: Option<u64>,
    /// The most fields on one path. `{ viewer { name } }` is 2 deep.
    pub max_depth: Option<usize>,
    pub default_page: u64,
    /// By the field's name, never its alias.
    pub weights: BTreeMap<String, u64>,
    /// `cost.default`, if it is written. A query with no text costs this, else `max`, else
    /// `default_page`.
    pub persisted: Option<u64>,
}

impl Default for GraphQlCost {
    fn default() -> Self {
        GraphQlCost {
            max: None,
            max_depth: None,
            default_page: 100,
            weights: BTreeMap::new(),
            persisted: None,
        }
    }
}

impl GraphQlCost {
    /// Prices the queries in the URL, in JSON, in a form, in an upload's `operations` or in a body
    /// of plain text.
    ///
    /// Where origins differ, the dearer reading counts. Unless `operationName` is beside the query
    /// and names an operation, the dearest one is charged. Variables that are not beside the query
    /// never cost less than their defaults, and text that is not beside a persisted query's
    /// id never costs less than a persisted query. A query or variables that differ between
    /// two places are refused.
    pub fn price(&self, content: &Content<'_>) -> Result<u64, GraphQlRefusal> {
        let (mut cost, mut written, mut depth) = (0_u64, 0_u64, 0);
        envelope::for_each_query(content, &mut |query| {
            let mut total = Subtotal::default();
            if let Some(text) = &query.text {
                (_, total) = Pricer::new(self, &parser::parse(text)?, &query)?.dearest()?;
            }
            cost = cost.saturating_add(self.charge(&query, total.cost));
            written = written.saturating_add(total.cost);
            depth = depth.max(total.depth);
            Ok(())
        })?;

        let cost = cost.max(1);
        match (self.max, self.max_depth) {
            (_, Some(max_depth)) if depth > max_depth => {
                Err(GraphQlRefusal::TooDeep { cost, depth, max_depth })
            }
            (Some(max), _) if written > max => Err(GraphQlRefusal::TooCostly { cost, max }),
            _ => Ok(cost),
        }
    }

    /// The fields that can hold a query, or name a persisted one.
    pub(crate) fn query_fields() -> impl Iterator<Item = &'static FieldName> {
        envelope::query_fields()
    }

    /// What a query is charged, given what its text costs.
    fn charge(&self, query: &Query<'_>, written: u64) -> u64 {
        if !query.may_be_persisted {
            return written;
        }
        written.max(self.persisted_cost())
    }

    /// What a query with no text costs.
    pub fn persisted_cost(&self) -> u64 {
        self.persisted.or(self.max).unwrap_or(self.default_page).max(1)
    }
}
