//! Another Rust archive, with a standard library, an allocator and an unwinder of its own.

#[unsafe(no_mangle)]
extern "C" fn other_catches_its_panic() -> std::ffi::c_int {
    let payload = String::from("on the heap");
    std::panic::catch_unwind(|| std::panic::resume_unwind(Box::new(payload))).is_err().into()
}
