//! Prices one query.
//!
//! A field multiplies all that is below it by its page size, so a selection set has one cost
//! wherever it stands. That is why a fragment needs pricing only once below the top level.

use super::GraphQlCost;
use super::document::{Document, Field, MAX_NESTING, Operation, Selection, siblings};
use super::envelope::Query;
use super::page::Page;
use crate::prelude::*;
use crate::request::body::Unreadable;
use crate::request::body::json::{Json, Kind};

const MUTATION_WEIGHT: u64 = 10;

/// Where a field stands, which decides its default weight.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Level {
    TopOfQuery,
    TopOfMutation,
    Nested,
}

impl Level {
    pub fn top_of(operation: &Operation<'_>) -> Level {
        if operation.is_mutation { Level::TopOfMutation } else { Level::TopOfQuery }
    }
}

/// What some selections come to, for one item of the field above them.
#[derive(Clone, Copy, Default)]
pub(super) struct Subtotal {
    pub cost: u64,
    /// The most fields on one path down.
    pub depth: usize,
    /// The most fields and spreads on one path down.
    nesting: usize,
    /// Whether `edges` or `nodes` is among them.
    has_list: bool,
}

pub(super) struct FieldPrice {
    pub weight: u64,
    pub page: u64,
    /// With all that is below the field.
    pub subtotal: Subtotal,
}

#[derive(Clone, Copy)]
enum Fragment {
    Unpriced,
    Open,
    Priced(Subtotal),
}

pub(super) struct Pricer<'d> {
    rules: &'d GraphQlCost,
    document: &'d Document<'d>,
    /// The operations that the origin may run.
    operations: Vec<&'d Operation<'d>>,
    /// By the variable's number.
    variables: Vec<Page>,
    /// By the fragment's number, and then by `Level`.
    fragments: Vec<[Fragment; 3]>,
    nesting: usize,
}

impl<'d> Pricer<'d> {
    pub fn new(
        rules: &'d GraphQlCost,
        document: &'d Document<'d>,
        query: &Query<'_>,
    ) -> Result<Self, Unreadable> {
        let name = query.operation_name.as_deref();
        let is_named = |operation: &Operation<'_>| name.is_some() && operation.name == name;
        let is_any_named = document.operations.iter().any(is_named);
        let operations: Vec<_> =
            document.operations.iter().filter(|one| !is_any_named || is_named(one)).collect();
        Ok(Pricer {
            rules,
            document,
            variables: variables(document, &operations, query)?,
            operations,
            fragments: vec![[Fragment::Unpriced; 3]; document.fragments.len()],
            nesting: 0,
        })
    }

    /// The dearest operation that the origin may run, with its cost and the greatest depth of any.
    pub fn dearest(&mut self) -> Result<(&'d Operation<'d>, Subtotal), Unreadable> {
        let mut dearest = None;
        let mut total = Subtotal { cost: 1, ..Subtotal::default() };
        for operation in self.operations.clone() {
            let selections = self.document.selections_in(&operation.selections);
            let subtotal = self.selections(selections, Level::top_of(operation))?;
            if dearest.is_none() || subtotal.cost > total.cost {
                dearest = Some(operation);
            }
            total.cost = total.cost.max(subtotal.cost);
            total.depth = total.depth.max(subtotal.depth);
        }
        // An origin validates the fragments that it does not run, and a cycle could stall it there.
        for number in 0..self.fragments.len() {
            self.fragment(number, Level::Nested)?;
        }
        Ok((dearest.ok_or(Unreadable::MalformedQuery)?, total))
    }

    fn selections(&mut self, set: &[Selection<'_>], level: Level) -> Result<Subtotal, Unreadable> {
        let mut sum = Subtotal::default();
        if set.is_empty() {
            return Ok(sum);
        }
        self.nesting += 1;
        if self.nesting > MAX_NESTING {
            return Err(Unreadable::QueryTooComplex);
        }
        for (selection, below) in siblings(set) {
            let one = match selection {
                Selection::Field(field) => self.field(field, below, level)?.subtotal,
                Selection::Spread(number) => self.fragment(*number, level)?,
            };
            sum.cost = sum.cost.saturating_add(one.cost);
            sum.depth = sum.depth.max(one.depth);
            sum.nesting = sum.nesting.max(one.nesting + 1);
            sum.has_list |= one.has_list;
        }
        self.nesting -= 1;
        // A chain of fragments that are priced already nests deeply with no recursion.
        if sum.nesting > MAX_NESTING { Err(Unreadable::QueryTooComplex) } else { Ok(sum) }
    }

    pub fn field(
        &mut self,
        field: &Field<'_>,
        below: &[Selection<'_>],
        level: Level,
    ) -> Result<FieldPrice, Unreadable> {
        let inner = self.selections(below, Level::Nested)?;
        let (weight, page) = (self.weight(field, level), self.page(field, inner.has_list));
        let subtotal = Subtotal {
            cost: weight.saturating_add(inner.cost).saturating_mul(page),
            depth: inner.depth + 1,
            nesting: inner.nesting,
            has_list: matches!(field.name, "edges" | "nodes"),
        };
        Ok(FieldPrice { weight, page, subtotal })
    }

    fn weight(&self, field: &Field<'_>, level: Level) -> u64 {
        if let Some(weight) = self.rules.weights.get(field.name) {
            return *weight;
        }
        let is_wrapper = matches!(field.name, "edges" | "node" | "nodes" | "pageInfo");
        match level {
            Level::TopOfMutation => MUTATION_WEIGHT,
            Level::Nested if is_wrapper && field.page.is_none() => 0,
            _ => u64::from(field.descendants > 0),
        }
    }

    fn page(&self, field: &Field<'_>, selects_list: bool) -> u64 {
        match &field.page {
            Some(arguments) => {
                let values = arguments.variables.iter().filter_map(|&at| self.variables.get(at));
                values.copied().fold(arguments.literals, Page::and).size(self.rules.default_page)
            }
            None if selects_list => self.rules.default_page,
            None => 1,
        }
    }

    fn fragment(&mut self, number: usize, level: Level) -> Result<Subtotal, Unreadable> {
        let state = self.fragment_state(number, level)?;
        match *state {
            Fragment::Priced(subtotal) => return Ok(subtotal),
            Fragment::Open => return Err(Unreadable::FragmentCycle),
            Fragment::Unpriced => *state = Fragment::Open,
        }
        let selections = self.document.fragment(number).ok_or(Unreadable::UnknownFragment)?;
        let subtotal = self.selections(selections, level)?;
        *self.fragment_state(number, level)? = Fragment::Priced(subtotal);
        Ok(subtotal)
    }

    fn fragment_state(&mut self, number: usize, level: Level) -> Result<&mut Fragment, Unreadable> {
        let levels = self.fragments.get_mut(number);
        levels.and_then(|levels| levels.get_mut(level as usize)).ok_or(Unreadable::UnknownFragment)
    }
}

/// Each variable as a page size. Where several operations may run, they share the largest default,
/// so that their fragments need not be priced again for each.
fn variables(
    document: &Document<'_>,
    operations: &[&Operation<'_>],
    query: &Query<'_>,
) -> Result<Vec<Page>, Unreadable> {
    fn merge(pages: &mut [Option<Page>], number: usize, page: Page) {
        if let Some(known) = pages.get_mut(number) {
            *known = Some(known.map_or(page, |known| known.or(page)));
        }
    }

    let mut defaults = vec![None; document.variables.len()];
    for &(number, default) in operations.iter().flat_map(|operation| &operation.defaults) {
        merge(&mut defaults, number, default);
    }
    let mut given = vec![None; document.variables.len()];
    if let Some(text) = &query.variables {
        let json = Json::new(text.as_bytes())?;
        // PHP clients write an empty object as `[]`, and some others send `null` as text.
        if json.kind() == Kind::Object {
            json.for_each(&mut |name, value| {
                if let Some(&number) = document.variables.get(name) {
                    merge(&mut given, number, Page::of_json(value));
                }
                Ok(())
            })?;
        } else {
            json.check()?;
        }
    }
    let value = |(given, default): (Option<Page>, Option<Page>)| match given {
        Some(given) if query.may_miss_variables => given.or(default.unwrap_or_default()),
        Some(given) => given,
        None => default.unwrap_or_default(),
    };
    Ok(given.into_iter().zip(defaults).map(value).collect())
}
