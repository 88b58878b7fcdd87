//! Sorting, for the few places that need it.

use alloc::collections::BinaryHeap;

use crate::prelude::*;

/// The slice's own sort adds 4 KB to the module for each type, and a heap a tenth of that.
pub fn sorted<T: Ord>(items: Vec<T>) -> Vec<T> {
    BinaryHeap::from(items).into_sorted_vec()
}
