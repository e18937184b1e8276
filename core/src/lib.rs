//! A stream-ordered caching allocator for CUDA device and pinned host memory.

#![no_std]

extern crate alloc;
#[cfg(any(feature = "std", test, loom))]
extern crate std;

mod config;
pub mod driver;
mod error;
#[cfg(feature = "sim")]
pub mod sim;
mod stats;
mod sync;

pub use config::{Backing, Config, Limit, Policy};
pub use driver::{Memory, Stream};
pub use error::{Bytes, Error, OutOfMemory};
pub use stats::{RangeInfo, RangeState, SegmentInfo, Snapshot, Stats, StreamInfo};
