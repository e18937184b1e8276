//! A stream-ordered caching allocator for CUDA device and pinned host memory.

#![no_std]

extern crate alloc;
#[cfg(any(feature = "std", test, loom))]
extern crate std;

mod allocator;
mod cache;
mod config;
pub mod driver;
mod error;
mod gateway;
mod heap;
mod message;
mod order;
mod pages;
mod process;
#[cfg(feature = "sim")]
pub mod sim;
mod stats;
mod sync;

pub use allocator::{Allocator, OutOfMemoryHandler};
pub use config::{Backing, Config, Limit, Policy};
pub use driver::{Memory, Stream};
pub use error::{Bytes, Error, OutOfMemory};
pub use message::{MessageSink, report, set_message_sink};
pub use stats::{RangeInfo, RangeState, SegmentInfo, Snapshot, Stats, StreamInfo};

#[cfg(feature = "std")]
pub mod buffer;
#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "std")]
mod options;
#[cfg(feature = "std")]
mod pool;
#[cfg(feature = "std")]
mod trace;
#[cfg(feature = "std")]
mod transfer;

#[cfg(feature = "std")]
pub use {
    options::{DriverKind, Options, OptionsError},
    pool::{DeviceInfo, DriverInfo, Pool, PoolError},
    transfer::Upload,
};

/// The manual's Rust snippets, as tests. The files are links, which `cargo package` follows.
#[cfg(all(doctest, feature = "cudarc-0-19", feature = "sim"))]
#[doc = concat!(include_str!("../tests/manual/rust.md"), include_str!("../tests/manual/options.md"))]
struct Manual;
