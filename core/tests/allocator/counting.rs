//! A host allocator that counts each thread's allocations, apart from the simulator's own.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use millpond_core::sim::is_inside_simulator;

thread_local!(static HOST_ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HOST_ALLOCATIONS.set(HOST_ALLOCATIONS.get() + u64::from(!is_inside_simulator()));
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static GLOBAL: Counting = Counting;

/// The allocations that this thread makes during `work`.
pub fn host_allocations(work: impl FnOnce()) -> u64 {
    let before = HOST_ALLOCATIONS.get();
    work();
    HOST_ALLOCATIONS.get() - before
}
