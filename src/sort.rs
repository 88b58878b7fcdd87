//! Sorting for the code that reads a policy file, where size matters more than speed.

use alloc::collections::BinaryHeap;

use crate::prelude::*;

/// The standard sorts add about 10 KB to the module for each type of item, and this adds about 1 KB.
pub fn sort<T: Ord>(items: &mut Vec<T>) {
    *items = BinaryHeap::from(core::mem::take(items)).into_sorted_vec();
}
