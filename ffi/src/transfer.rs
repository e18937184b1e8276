//! Copies, uploads and downloads: what owning buffers are built from.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr::null_mut;
use std::slice;
use std::sync::atomic::{AtomicU64, Ordering};

use millpond_core::Upload;

use crate::boundary::{borrow, guard, pointer_to, produce, range_start, stream_of};
use crate::status::{Failed, Outcome};
use crate::{millpond_allocator, millpond_status, millpond_stream};

/// A block whose data is on its way to the device, and that no stream has taken yet.
pub struct millpond_upload(Upload);

unsafe fn host_bytes<'a>(from: *const c_void, bytes: usize) -> Outcome<&'a [u8]> {
    range_start("from", from, bytes)?;
    // SAFETY: the caller passed that many readable bytes.
    Ok(if bytes == 0 { &[] } else { unsafe { slice::from_raw_parts(from.cast(), bytes) } })
}

/// Queues a copy between device or pinned ranges, as `cudaMemcpyAsync` does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millpond_copy(
    allocator: *mut millpond_allocator,
    to: *mut c_void,
    from: *const c_void,
    bytes: usize,
    stream: millpond_stream,
) -> millpond_status {
    guard(|| {
        let (to, from) = (range_start("to", to, bytes)?, range_start("from", from, bytes)?);
        // SAFETY: the crate's contract.
        unsafe { Ok(borrow(allocator)?.copy(to, from, bytes, stream_of(stream))?) }
    })
}

/// Makes the work queued on `later` from now on wait for the work already queued on `earlier`.
/// The host does not wait.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millpond_order_streams(
    allocator: *mut millpond_allocator,
    earlier: millpond_stream,
    later: millpond_stream,
) -> millpond_status {
    // SAFETY: the crate's contract.
    guard(|| unsafe { Ok(borrow(allocator)?.order_streams(stream_of(earlier), stream_of(later))?) })
}

/// Copies ordinary host memory into an existing block, in stream order. `from` may be overwritten
/// as soon as the call returns. Above 16 MiB, or with no memory to spare, the host waits for the
/// stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millpond_upload_to(
    allocator: *mut millpond_allocator,
    to: *mut c_void,
    from: *const c_void,
    bytes: usize,
    stream: millpond_stream,
) -> millpond_status {
    // SAFETY: the crate's contract.
    guard(|| unsafe {
        let to = range_start("to", to, bytes)?;
        Ok(borrow(allocator)?.upload_to(to, host_bytes(from, bytes)?, stream_of(stream))?)
    })
}

/// Copies to host memory after the work queued on `stream`, and returns when the data is there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millpond_download(
    allocator: *mut millpond_allocator,
    to: *mut c_void,
    from: *const c_void,
    bytes: usize,
    stream: millpond_stream,
) -> millpond_status {
    guard(|| {
        range_start("to", to, bytes)?;
        let from = range_start("from", from, bytes)?;
        // SAFETY: the crate's contract. The bytes of `to` are only written.
        unsafe {
            let to = if bytes == 0 { &mut [] } else { slice::from_raw_parts_mut(to.cast(), bytes) };
            Ok(borrow(allocator)?.download(to, from, stream_of(stream))?)
        }
    })
}

/// Starts copying ordinary host memory into a new block, before the stream that will use it is
/// known. `from` may be overwritten as soon as the call returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millpond_upload_begin(
    allocator: *mut millpond_allocator,
    from: *const c_void,
    bytes: usize,
    out: *mut *mut millpond_upload,
) -> millpond_status {
    // SAFETY: the crate's contract.
    unsafe {
        produce("out", out, null_mut(), || {
            let upload = borrow(allocator)?.upload(host_bytes(from, bytes)?)?;
            Ok(Box::into_raw(Box::new(millpond_upload(upload))))
        })
    }
}

/// Makes `stream` wait for the copy, on the GPU, and gives the block. Success consumes `upload`.
/// Free the block with `millpond_free`: `stream` is not its origin.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millpond_upload_take(
    upload: *mut millpond_upload,
    stream: millpond_stream,
    out: *mut *mut c_void,
) -> millpond_status {
    // SAFETY: the crate's contract; `upload` is the box that `millpond_upload_begin` made.
    unsafe {
        produce("out", out, null_mut(), || {
            upload.as_ref().ok_or_else(|| Failed::null("upload"))?.0.wait_on(stream_of(stream))?;
            Ok(pointer_to(Box::from_raw(upload).0.into_address()))
        })
    }
}

/// Frees an upload that was never taken, and its block. NULL does nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millpond_upload_discard(upload: *mut millpond_upload) {
    guard(|| {
        if !upload.is_null() {
            // SAFETY: it is the box that `millpond_upload_begin` made.
            drop(unsafe { Box::from_raw(upload) });
        }
        Ok(())
    });
}

/// Runs `body` with the allocator's context current, so that the calls in it share one switch.
/// A pinned allocator switches nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millpond_with_context(
    allocator: *mut millpond_allocator,
    body: Option<unsafe extern "C" fn(user: *mut c_void)>,
    user: *mut c_void,
) -> millpond_status {
    guard(|| {
        let body = body.ok_or_else(|| Failed::null("body"))?;
        // SAFETY: the crate's contract; the user gave this function for this pointer.
        unsafe {
            Ok(borrow(allocator)?.with_context(|| {
                body(user);
                Ok(())
            })?)
        }
    })
}

/// A number, never 0, that no other thread has had or will have. Whoever keeps the per-thread
/// stream's handle can tell by it whether the handle still names the same stream.
#[unsafe(no_mangle)]
pub extern "C" fn millpond_thread_serial() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    thread_local!(static SERIAL: Cell<u64> = const { Cell::new(0) });
    if SERIAL.get() == 0 {
        SERIAL.set(NEXT.fetch_add(1, Ordering::Relaxed));
    }
    SERIAL.get()
}
