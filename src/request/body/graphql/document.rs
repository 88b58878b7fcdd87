//! What pricing needs of a GraphQL document.

use alloc::collections::BTreeMap;
use core::ops::Range;

use super::page::Page;
use crate::prelude::*;

/// The most selection sets that may be open at once, counting through fragment spreads. It bounds
/// the recursion of parsing and pricing.
pub(super) const MAX_NESTING: usize = 200;

#[derive(Default)]
pub(super) struct Document<'a> {
    /// Every selection in the order of the text, so that a field is followed by all that is below
    /// it. The selections of an inline fragment stand in its place.
    pub selections: Vec<Selection<'a>>,
    pub operations: Vec<Operation<'a>>,
    /// The selections of each fragment, by its number. There are none if it is never defined.
    pub fragments: Vec<Option<Range<usize>>>,
    /// The number of each variable.
    pub variables: BTreeMap<&'a str, usize>,
}

pub(super) struct Operation<'a> {
    pub name: Option<&'a str>,
    pub is_mutation: bool,
    /// The number and the default of each variable that it declares.
    pub defaults: Vec<(usize, Page)>,
    pub selections: Range<usize>,
}

pub(super) enum Selection<'a> {
    Field(Field<'a>),
    /// A fragment's number.
    Spread(usize),
}

pub(super) struct Field<'a> {
    pub alias: Option<&'a str>,
    pub name: &'a str,
    pub page: Option<Box<PageArguments>>,
    /// How many of the selections that follow are below this field.
    pub descendants: usize,
}

/// A field's `first`, `last` and `limit`.
#[derive(Default)]
pub(super) struct PageArguments {
    pub literals: Page,
    pub variables: Vec<usize>,
}

impl<'a> Document<'a> {
    pub fn selections_in(&self, range: &Range<usize>) -> &[Selection<'a>] {
        self.selections.get(range.clone()).unwrap_or_default()
    }

    pub fn fragment(&self, number: usize) -> Option<&[Selection<'a>]> {
        Some(self.selections_in(self.fragments.get(number)?.as_ref()?))
    }
}

/// Each selection of one set, with the selections below it.
pub(super) fn siblings<'d, 'a>(
    mut rest: &'d [Selection<'a>],
) -> impl Iterator<Item = (&'d Selection<'a>, &'d [Selection<'a>])> {
    core::iter::from_fn(move || {
        let (selection, after) = rest.split_first()?;
        let descendants = match selection {
            Selection::Field(field) => field.descendants,
            Selection::Spread(_) => 0,
        };
        let (below, later) = after.split_at_checked(descendants)?;
        rest = later;
        Some((selection, below))
    })
}
