//! What the standard library would otherwise supply: a heap, output and a panic handler.

use core::alloc::{GlobalAlloc, Layout};
use core::cell::UnsafeCell;
use core::ffi::c_int;
use core::fmt::{self, Write};
use core::panic::PanicInfo;
use core::ptr;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

#[link(name = "c")]
unsafe extern "C" {
    safe fn putchar(byte: c_int) -> c_int;
    safe fn exit(status: c_int) -> !;
}

const HEAP_BYTES: usize = 1 << 20;

/// A heap that never reuses memory, so `used` shows every allocation.
pub struct Heap {
    bytes: UnsafeCell<[u8; HEAP_BYTES]>,
    used: AtomicUsize,
}

#[global_allocator]
pub static HEAP: Heap = Heap { bytes: UnsafeCell::new([0; HEAP_BYTES]), used: AtomicUsize::new(0) };

impl Heap {
    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }
}

// SAFETY: the bytes are reached only through `alloc`, which gives each range out once.
unsafe impl Sync for Heap {}

// SAFETY: each block is aligned inside a range of the array that no other call is given.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let padded = layout.size() + layout.align() - 1;
        let grow = |used: usize| used.checked_add(padded).filter(|&end| end <= HEAP_BYTES);
        let Ok(offset) = self.used.fetch_update(Relaxed, Relaxed, grow) else {
            return ptr::null_mut();
        };
        let start = self.bytes.get().cast::<u8>().wrapping_add(offset);
        start.map_addr(|address| address.next_multiple_of(layout.align()))
    }

    unsafe fn dealloc(&self, _: *mut u8, _: Layout) {}
}

struct Console;

impl Write for Console {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        text.bytes().all(|byte| putchar(byte.into()) >= 0).then_some(()).ok_or(fmt::Error)
    }
}

pub fn say(line: impl fmt::Display) {
    // There is nowhere else to report a failure to.
    let _ = writeln!(Console, "{line}");
}

// The standard library has one too, so the build fails if any dependency links it.
#[panic_handler]
fn panic(info: &PanicInfo) -> ! {
    say(info);
    exit(101)
}

// The prebuilt `core` and `alloc` name these two, though nothing here unwinds.
#[unsafe(no_mangle)]
extern "C" fn rust_eh_personality() -> ! {
    exit(101)
}

#[unsafe(no_mangle)]
extern "C" fn _Unwind_Resume() -> ! {
    exit(101)
}
