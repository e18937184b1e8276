//! The workings of the `millpond` tool. This library exists for the binary and the fuzz target,
//! and is not an API: any release may change it.

mod command;
mod doctor;
mod fuzz;
mod log;
mod progress;
mod replay;
mod report;
mod trace;

#[doc(hidden)]
pub use {command::main, fuzz::fuzz_reader};
