//! Whole programs against the allocator, judged by the simulator and ending in a drain.

#![no_main]

#[path = "../../core/tests/programs/machine/mod.rs"]
mod machine;

libfuzzer_sys::fuzz_target!(
    // Programs end with blocks live on purpose, and each would be reported.
    init: millpond_core::set_message_sink(Some(std::sync::Arc::new(|_| {}))),
    |program: &[u8]| machine::run(program, machine::Harness::default())
);
