//! Finds all patterns that match a path in one walk, however many there are.

use alloc::collections::BTreeMap;

use super::path;
use super::pattern::{Segment, Shape, Tail};
use crate::prelude::*;

#[derive(Clone, Debug)]
pub struct Tree<T> {
    literals: BTreeMap<Vec<u8>, Tree<T>>,
    any: Option<Box<Tree<T>>>,
    /// The patterns whose segments end here.
    tails: Vec<(Tail, T)>,
}

impl<T> Default for Tree<T> {
    fn default() -> Tree<T> {
        Tree { literals: BTreeMap::new(), any: None, tails: Vec::new() }
    }
}

impl<T> Tree<T> {
    pub fn insert(&mut self, shape: &Shape, value: T) {
        let node = shape.segments.iter().fold(self, |node, segment| match segment {
            Segment::Any => node.any.get_or_insert_default(),
            Segment::Literal(name) => node.literals.entry(name.clone()).or_default(),
        });
        node.tails.push((shape.tail.clone(), value));
    }

    pub fn find(&self, path: &[u8], found: &mut impl FnMut(&T)) {
        self.walk(path, path::segments(path), found);
    }

    /// Recursion is no deeper than the longest pattern, whatever the path.
    fn walk<'p>(
        &self,
        path: &[u8],
        mut rest: impl Iterator<Item = &'p [u8]> + Clone,
        found: &mut impl FnMut(&T),
    ) {
        let next = rest.next();
        for (tail, value) in &self.tails {
            let matches = match tail {
                Tail::Nothing => next.is_none(),
                Tail::Anything => true,
                Tail::Ending(ending) => next.is_some() && path.ends_with(ending),
            };
            if matches {
                found(value);
            }
        }
        let Some(segment) = next else { return };
        let any = self.any.as_deref().filter(|_| !segment.is_empty());
        for child in self.literals.get(segment).into_iter().chain(any) {
            child.walk(path, rest.clone(), found);
        }
    }
}
