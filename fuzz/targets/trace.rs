//! The reader of allocation logs: any bytes give consistent rows or an error.

#![no_main]

libfuzzer_sys::fuzz_target!(|log: &[u8]| millpond_cli::fuzz_reader(log));
