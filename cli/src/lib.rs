//! The workings of the `millpond` tool. This library exists for the binary and the fuzz target,
//! and is not an API: any release may change it.

mod fuzz;
mod log;
mod trace;

#[doc(hidden)]
pub use fuzz::fuzz_reader;
