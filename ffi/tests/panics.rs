//! A panic stops at the boundary, and the allocator that it passed through refuses further work.
//! C has no way to cause one, so the calls are made from Rust.

use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::Arc;

use millpond::millpond_status::*;
use millpond::*;
use millpond_core::sim::{Call, Simulator};
use millpond_core::{Options, Pool};

fn last_error() -> String {
    // SAFETY: the last error is always a string.
    unsafe { CStr::from_ptr(millpond_last_error()) }.to_str().unwrap().to_owned()
}

/// Makes `trigger` meet a panic in the driver's `call`.
fn assert_refusal_after_panic_in(
    call: Call,
    trigger: fn(*mut millpond_allocator) -> millpond_status,
) {
    let simulator = Simulator::new();
    let (mut live, mut refused) = (null_mut(), null_mut());
    // SAFETY: every pointer is valid, and the legacy stream always exists.
    unsafe {
        let pool = Pool::with_driver(simulator.driver(0), &Options::new()).unwrap();
        let allocator = pool.into_raw().cast_mut().cast();
        assert_eq!(millpond_allocate(allocator, 1000, 0, null_mut(), &mut live), MILLPOND_OK);
        assert_eq!(millpond_reserve(allocator, 64 << 20), MILLPOND_OK);

        simulator.set_hook(Some(Arc::new(move |made| assert!(made != call, "a planted fault"))));
        assert_eq!(trigger(allocator), MILLPOND_INTERNAL_ERROR);
        assert_eq!(last_error(), "internal panic: a planted fault");
        simulator.set_hook(None);

        let status = millpond_allocate(allocator, 1000, 0, null_mut(), &mut refused);
        assert_eq!((status, refused), (MILLPOND_INTERNAL_ERROR, null_mut()));
        assert!(last_error().contains("refuses further work"), "{}", last_error());
        assert_eq!(millpond_free(allocator, live, null_mut()), MILLPOND_INTERNAL_ERROR);
        assert_eq!(millpond_trim(allocator, 0), MILLPOND_INTERNAL_ERROR);
        assert_eq!(millpond_destroy(allocator), MILLPOND_OK);
        // The records cannot be trusted, so the memory under the live block was not given back.
        live.write_bytes(1, 1000);
    }
    assert_ne!(simulator.outstanding().device_bytes, 0);
}

#[test]
fn a_panic_during_growth_is_an_error_and_then_a_refusal() {
    assert_refusal_after_panic_in(Call::Allocate, |allocator| {
        // SAFETY: the allocator is live.
        unsafe { millpond_allocate(allocator, 1 << 30, 0, null_mut(), &mut null_mut()) }
    });
}

#[test]
fn a_panic_during_a_trim_is_an_error_and_then_a_refusal() {
    // SAFETY: the allocator is live.
    assert_refusal_after_panic_in(Call::Free, |allocator| unsafe { millpond_trim(allocator, 0) });
}
