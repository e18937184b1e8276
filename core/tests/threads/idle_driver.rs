//! A driver over the host heap whose GPU is always idle.
//!
//! It takes no lock, unlike the simulator, so it gives threads no order that could hide a race in
//! the allocator and no contention that could hide a slowdown.

use std::alloc::{Layout, alloc, dealloc};

use millpond_core::driver::{Driver, DriverError, DriverResult, Event};
use millpond_core::{Memory, Stream};

pub struct IdleDriver;

pub fn stream(number: usize) -> Stream {
    // SAFETY: every number names a stream of this driver.
    unsafe { Stream::from_raw(3 + number as u64) }
}

fn layout(bytes: u64) -> Layout {
    Layout::from_size_align(bytes as usize, 256).unwrap()
}

impl Driver for IdleDriver {
    fn allocate(&self, _: Memory, bytes: u64) -> DriverResult<u64> {
        // SAFETY: the allocator never asks for zero bytes.
        match unsafe { alloc(layout(bytes)) } as u64 {
            0 => Err(DriverError::new("allocate", DriverError::OUT_OF_MEMORY)),
            address => Ok(address),
        }
    }
    fn free(&self, _: Memory, address: u64, bytes: u64) -> DriverResult<()> {
        // SAFETY: it came from `allocate`, with this size.
        unsafe { dealloc(address as *mut u8, layout(bytes)) };
        Ok(())
    }
    fn memory_info(&self, _: Memory) -> DriverResult<(u64, u64)> {
        Ok((1 << 34, 1 << 34))
    }
    fn stream_id(&self, stream: Stream) -> DriverResult<u64> {
        Ok(stream.raw())
    }
    fn create_event(&self) -> DriverResult<Event> {
        Ok(Event(1))
    }
    fn destroy_event(&self, _: Event) -> DriverResult<()> {
        Ok(())
    }
    fn record_event(&self, _: Event, _: Stream) -> DriverResult<()> {
        Ok(())
    }
    fn query_event(&self, _: Event) -> DriverResult<bool> {
        Ok(true)
    }
    fn wait_event(&self, _: Stream, _: Event) -> DriverResult<()> {
        Ok(())
    }
    fn synchronize_event(&self, _: Event) -> DriverResult<()> {
        Ok(())
    }
    fn synchronize_context(&self) -> DriverResult<()> {
        Ok(())
    }
}
