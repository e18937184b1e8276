//! The heap against a plain model.

#![no_main]

extern crate alloc;

#[allow(dead_code)]
#[path = "../../core/src/heap/mod.rs"]
mod heap;
#[path = "../../core/tests/programs/heap_model.rs"]
mod heap_model;

// The heap's source names its error as `crate::error::Error`.
use millpond_core as error;

libfuzzer_sys::fuzz_target!(|program: &[u8]| heap_model::run(program));
