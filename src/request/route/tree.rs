//! Finds all patterns that match a path in one walk, however many there are.

use super::pattern::{Segment, Shape, Tail, has_stem};
use crate::prelude::*;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tree<T> {
    /// Sorted by [`digest`], which nearly always tells segments apart without comparing them.
    literals: Vec<(u64, Vec<u8>, Tree<T>)>,
    any: Option<Box<Tree<T>>>,
    stems: Vec<(Vec<u8>, Tree<T>)>,
    /// The patterns whose segments end here.
    tails: Vec<(Tail, T)>,
}

impl<T> Default for Tree<T> {
    fn default() -> Tree<T> {
        Tree { literals: Vec::new(), any: None, stems: Vec::new(), tails: Vec::new() }
    }
}

impl<T> Tree<T> {
    pub fn insert(&mut self, shape: &Shape, value: T) {
        let node = shape.segments.iter().try_fold(self, |node, segment| match segment {
            Segment::Any => Some(&mut **node.any.get_or_insert_default()),
            Segment::Stem(stem) => {
                node.stems.push((stem.clone(), Tree::default()));
                node.stems.last_mut().map(|(_, child)| child)
            }
            Segment::Literal(name) => {
                let index = node.position(name).unwrap_or_else(|index| {
                    node.literals.insert(index, (digest(name), name.clone(), Tree::default()));
                    index
                });
                node.literals.get_mut(index).map(|(_, _, child)| child)
            }
        });
        node.into_iter()
            .zip([value])
            .for_each(|(node, value)| node.tails.push((shape.tail.clone(), value)));
    }

    pub fn find(&self, path: &[u8], found: &mut dyn FnMut(&T)) {
        let relative = path.strip_prefix(b"/").unwrap_or(path);
        self.walk(Some(relative).filter(|relative| !relative.is_empty()), found);
    }

    /// `rest` is `None` once no segment is left. Recursion is no deeper than the longest pattern.
    fn walk(&self, mut rest: Option<&[u8]>, found: &mut dyn FnMut(&T)) {
        let mut node = self;
        loop {
            for (tail, value) in &node.tails {
                let matches = match tail {
                    Tail::Nothing => rest.is_none(),
                    Tail::Anything => true,
                    Tail::Ending(ending) => rest.is_some_and(|rest| rest.ends_with(ending)),
                };
                if matches {
                    found(value);
                }
            }
            let Some(path) = rest else { return };
            let end = path.iter().position(|&byte| byte == b'/').unwrap_or(path.len());
            let segment = path.get(..end).unwrap_or_default();
            rest = path.get(end + 1..);
            if let Some(any) = node.any.as_ref().filter(|_| !segment.is_empty()) {
                any.walk(rest, found);
            }
            for (stem, child) in &node.stems {
                if has_stem(segment, stem) {
                    child.walk(rest, found);
                }
            }
            let Some((_, _, child)) =
                node.position(segment).ok().and_then(|index| node.literals.get(index))
            else {
                return;
            };
            node = child;
        }
    }

    /// Finds every pattern that overlaps the one with these segments and this tail. Endings are not
    /// compared, so it may find more.
    pub fn find_near(&self, segments: &[Segment], tail: &Tail, found: &mut dyn FnMut(&T)) {
        for (own_tail, value) in &self.tails {
            if segments.is_empty() || *own_tail != Tail::Nothing {
                found(value);
            }
        }
        let (segment, rest) = match segments.split_first() {
            Some(split) => split,
            None if *tail == Tail::Nothing => return,
            None => (&Segment::Any, segments),
        };
        let mut visit = |child: &Tree<T>| child.find_near(rest, tail, found);
        self.any.iter().for_each(|any| visit(any));
        for (stem, child) in &self.stems {
            let is_near = match segment {
                Segment::Any => true,
                Segment::Literal(name) => has_stem(name, stem),
                Segment::Stem(other) => has_stem(other, stem) || has_stem(stem, other),
            };
            if is_near {
                visit(child);
            }
        }
        let literals = match segment {
            Segment::Literal(name) => {
                self.position(name).ok().and_then(|index| self.literals.get(index..=index))
            }
            Segment::Any | Segment::Stem(_) => Some(self.literals.as_slice()),
        };
        literals.into_iter().flatten().for_each(|(_, _, child)| visit(child));
    }

    /// Where the literal is, or else where it belongs.
    fn position(&self, segment: &[u8]) -> Result<usize, usize> {
        let wanted = digest(segment);
        let first = self.literals.partition_point(|(digest, ..)| *digest < wanted);
        let mut alike =
            self.literals.iter().skip(first).take_while(|(digest, ..)| *digest == wanted);
        let is_same =
            |name: &[u8]| name.len() == segment.len() && (name.len() <= 7 || name == segment);
        alike.position(|(_, name, _)| is_same(name)).map(|offset| first + offset).ok_or(first)
    }
}

/// Up to seven bytes it is the segment itself.
fn digest(segment: &[u8]) -> u64 {
    segment.iter().fold(0, |digest: u64, &byte| digest.rotate_left(8) ^ u64::from(byte))
}
