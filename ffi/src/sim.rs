//! The race checker: calls on the process's simulator, the one behind `driver=sim`.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::ptr::null_mut;

use millpond_core::Stream;
use millpond_core::driver::DriverError;
use millpond_core::sim::{Call, Simulator};

use crate::boundary::{c_string, guard, handle_of, ordinal_of, produce, range_start};
use crate::boundary::{stream_of, to_c_string};
use crate::status::{Failed, Outcome};
use crate::{millpond_status, millpond_stream};

/// For `millpond_sim_stream_create`, as `cudaStreamNonBlocking`.
pub const MILLPOND_SIM_NON_BLOCKING: c_uint = 1;

fn existing_device(device: c_int) -> Outcome<u32> {
    let (device, count) = (ordinal_of(device)?, Simulator::shared().device_count());
    if device >= count {
        return Err(Failed::invalid(format_args!(
            "there is no device {device}: the simulator has {count}, numbered from 0"
        )));
    }
    Ok(device)
}

fn existing_stream(handle: millpond_stream) -> Outcome<Stream> {
    // SAFETY: only the simulator sees it, which checks every handle.
    let stream = unsafe { stream_of(handle) };
    if !Simulator::shared().is_stream(stream) {
        let call = "finding the simulated stream";
        return Err(DriverError::new(call, DriverError::INVALID_HANDLE).into());
    }
    Ok(stream)
}

fn on_stream(handle: millpond_stream, act: fn(&Simulator, Stream)) -> millpond_status {
    guard(|| existing_stream(handle).map(|stream| act(Simulator::shared(), stream)))
}

/// Checks the arguments that every kind of access has.
unsafe fn access(
    ptr: *const c_void,
    bytes: usize,
    label: *const c_char,
    declare: impl FnOnce(&Simulator, u64, u64, &str) -> Outcome,
) -> millpond_status {
    guard(|| {
        // SAFETY: the caller's contract.
        let label = unsafe { c_string(label) }.unwrap_or(c"unlabelled").to_string_lossy();
        declare(Simulator::shared(), range_start("ptr", ptr, bytes)?, bytes as u64, &label)
    })
}

/// Makes a simulated device current on this thread, as `cudaSetDevice`.
#[unsafe(no_mangle)]
pub extern "C" fn millpond_sim_set_device(device: c_int) -> millpond_status {
    guard(|| {
        let simulator = Simulator::shared();
        simulator.set_current(Some(simulator.primary_context(existing_device(device)?)));
        Ok(())
    })
}

/// Creates a simulated stream. `flags` is 0 or `MILLPOND_SIM_NON_BLOCKING`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millpond_sim_stream_create(
    device: c_int,
    flags: c_uint,
    out: *mut millpond_stream,
) -> millpond_status {
    let create = || {
        let (simulator, device) = (Simulator::shared(), existing_device(device)?);
        match flags {
            0 => Ok(handle_of(simulator.create_blocking_stream(device))),
            MILLPOND_SIM_NON_BLOCKING => Ok(handle_of(simulator.create_stream(device))),
            _ => Err(Failed::invalid(format_args!(
                "flags {flags} are neither 0 nor MILLPOND_SIM_NON_BLOCKING"
            ))),
        }
    };
    // SAFETY: the crate's contract.
    unsafe { produce("out", out, null_mut(), create) }
}

/// Destroys a simulated stream. Its work goes on, and its handle will be used again.
#[unsafe(no_mangle)]
pub extern "C" fn millpond_sim_stream_destroy(stream: millpond_stream) -> millpond_status {
    guard(|| {
        let stream = existing_stream(stream)?;
        if stream.is_default() {
            return Err(Failed::invalid(format_args!("a default stream cannot be destroyed")));
        }
        Simulator::shared().destroy_stream(stream);
        Ok(())
    })
}

/// Keeps a stream's work pending, until `millpond_sim_run` or until the host waits for it.
/// Without this, simulated work finishes at once.
#[unsafe(no_mangle)]
pub extern "C" fn millpond_sim_hold(stream: millpond_stream) -> millpond_status {
    on_stream(stream, Simulator::hold)
}

/// Undoes `millpond_sim_hold`. It orders nothing, since the host has not waited.
#[unsafe(no_mangle)]
pub extern "C" fn millpond_sim_run(stream: millpond_stream) -> millpond_status {
    on_stream(stream, Simulator::release)
}

/// Makes the host wait for a stream, as `cudaStreamSynchronize`.
#[unsafe(no_mangle)]
pub extern "C" fn millpond_sim_synchronize(stream: millpond_stream) -> millpond_status {
    on_stream(stream, Simulator::synchronize_stream)
}

/// Makes `waiter` wait for the work queued on `awaited`, as an event between them would.
#[unsafe(no_mangle)]
pub extern "C" fn millpond_sim_wait(
    waiter: millpond_stream,
    awaited: millpond_stream,
) -> millpond_status {
    guard(|| {
        Simulator::shared().order(existing_stream(awaited)?, existing_stream(waiter)?);
        Ok(())
    })
}

/// Queues a kernel or a copy that reads these bytes. Reports name it by `label`, which may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millpond_sim_read(
    stream: millpond_stream,
    ptr: *const c_void,
    bytes: usize,
    label: *const c_char,
) -> millpond_status {
    // SAFETY: the crate's contract.
    unsafe {
        access(ptr, bytes, label, |simulator, address, bytes, label| {
            existing_stream(stream).map(|stream| simulator.read(stream, address, bytes, label))
        })
    }
}

/// Queues a kernel or a copy that writes these bytes. Only the checker sees it: no byte changes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millpond_sim_write(
    stream: millpond_stream,
    ptr: *const c_void,
    bytes: usize,
    label: *const c_char,
) -> millpond_status {
    // SAFETY: the crate's contract.
    unsafe {
        access(ptr, bytes, label, |simulator, address, bytes, label| {
            existing_stream(stream).map(|stream| simulator.write(stream, address, bytes, label))
        })
    }
}

/// Declares that the host reads these bytes now.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millpond_sim_host_read(
    ptr: *const c_void,
    bytes: usize,
    label: *const c_char,
) -> millpond_status {
    // SAFETY: the crate's contract.
    unsafe {
        access(ptr, bytes, label, |simulator, address, bytes, label| {
            simulator.host_read(address, bytes, label);
            Ok(())
        })
    }
}

/// Declares that the host writes these bytes now.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millpond_sim_host_write(
    ptr: *const c_void,
    bytes: usize,
    label: *const c_char,
) -> millpond_status {
    // SAFETY: the crate's contract.
    unsafe {
        access(ptr, bytes, label, |simulator, address, bytes, label| {
            simulator.host_write(address, bytes, label);
            Ok(())
        })
    }
}

/// Takes the hazards found since the last call, at most the first 100. Unless `report` is NULL, it
/// receives their descriptions: free that with `millpond_string_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millpond_sim_take_hazards(
    count: *mut usize,
    report: *mut *mut c_char,
) -> millpond_status {
    // SAFETY: the crate's contract.
    unsafe {
        if !report.is_null() {
            report.write(null_mut());
        }
        produce("count", count, 0, || {
            let hazards = Simulator::shared().take_hazards();
            if !report.is_null() {
                let lines: String = hazards.iter().map(|hazard| format!("{hazard}\n")).collect();
                report.write(to_c_string(&lines).into_raw());
            }
            Ok(hazards.len())
        })
    }
}

/// Counts the calls that allocators have made to one function of the simulated driver, such as
/// "allocate", "record_event" or "push_context"; with NULL, to all of them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millpond_sim_driver_calls(
    function: *const c_char,
    out: *mut u64,
) -> millpond_status {
    // SAFETY: the crate's contract.
    let function = unsafe { c_string(function) };
    let count = || {
        let Some(name) = function else { return Ok(Simulator::shared().total_calls()) };
        let call = Call::ALL.iter().find(|call| call.name().as_bytes() == name.to_bytes());
        call.map(|&call| Simulator::shared().calls(call)).ok_or_else(|| {
            let names = Call::ALL.iter().map(|call| call.name()).collect::<Vec<_>>().join(", ");
            Failed::invalid(format_args!("the driver has no function {name:?}; it has {names}"))
        })
    };
    // SAFETY: the crate's contract.
    unsafe { produce("out", out, 0, count) }
}
