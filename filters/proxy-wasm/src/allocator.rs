//! Keeps small freed blocks for reuse.
//!
//! A request allocates a handful of small values. With cold caches the general allocator's code
//! costs more than they do, while taking a block from a list is a few instructions.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ptr;

/// Blocks of 16 bytes, 32, and so on up to 2 KiB.
const CLASSES: usize = 8;
const SMALLEST: usize = 16;
/// For each size, so that a burst's blocks go back to the general allocator.
const MOST_KEPT: usize = 128;

/// The first free block, which holds the address of the next, and how many there are.
type FreeList = Cell<(*mut u8, usize)>;

struct Recycler([FreeList; CLASSES]);

// SAFETY: a proxy-wasm module has one thread.
unsafe impl Sync for Recycler {}

#[global_allocator]
static RECYCLER: Recycler = Recycler([const { Cell::new((ptr::null_mut(), 0)) }; CLASSES]);

impl Recycler {
    /// The list for such blocks if they are small, and the layout that the system knows them by.
    #[inline(always)]
    fn class(&self, layout: Layout) -> (Option<&FreeList>, Layout) {
        let class =
            (usize::BITS - (layout.size().saturating_sub(1) / SMALLEST).leading_zeros()) as usize;
        match self.0.get(class).filter(|_| layout.align() <= 8) {
            // SAFETY: the size is at most 2 KiB, and 8 is a power of two.
            Some(list) => {
                (Some(list), unsafe { Layout::from_size_align_unchecked(SMALLEST << class, 8) })
            }
            None => (None, layout),
        }
    }
}

// SAFETY: a block is always taken from and given to the system under its class's layout, which is
// at least as large and as aligned as what was asked for, and has room for an address.
unsafe impl GlobalAlloc for Recycler {
    #[inline(never)]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        match self.class(layout) {
            (Some(list), _) if let (block, kept @ 1..) = list.get() => {
                list.set((unsafe { block.cast::<*mut u8>().read() }, kept - 1));
                block
            }
            (_, layout) => unsafe { System.alloc(layout) },
        }
    }

    #[inline(never)]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        match self.class(layout) {
            (Some(list), _) if let (next, kept @ ..MOST_KEPT) = list.get() => {
                unsafe { block.cast::<*mut u8>().write(next) };
                list.set((block, kept + 1));
            }
            (_, layout) => unsafe { System.dealloc(block, layout) },
        }
    }
}
