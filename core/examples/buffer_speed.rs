//! Times making and dropping a buffer, against cudarc's `CudaStream::alloc`.
//!
//! Prints the benchmark's CSV rows (the median, lowest and highest nanoseconds for one buffer) to
//! standard output, and the ratio to standard error.

use std::error::Error;
use std::hint::black_box;
use std::time::{Duration, Instant};

use cudarc::driver::{CudaContext, sys};
use millpond_core::buffer::DeviceBuffer;
use millpond_core::{DriverInfo, DriverKind, Pool};

const SIZES: [usize; 4] = [1_000, 40_000, 300_000, 2_000_000];
const SAMPLES: usize = 7;
const SAMPLE_TIME: Duration = Duration::from_millis(25);

type Outcome<T> = Result<T, Box<dyn Error>>;

fn sample(make_and_drop: &impl Fn(usize) -> Outcome<()>) -> Outcome<f64> {
    const BETWEEN_CLOCK_READS: usize = 256;
    let (start, mut buffers) = (Instant::now(), 0);
    while start.elapsed() < SAMPLE_TIME {
        SIZES.into_iter().cycle().take(BETWEEN_CLOCK_READS).try_for_each(make_and_drop)?;
        buffers += BETWEEN_CLOCK_READS;
    }
    Ok(start.elapsed().as_nanos() as f64 / buffers as f64)
}

/// Prints the row, and returns the median.
fn measure(name: &str, make_and_drop: impl Fn(usize) -> Outcome<()>) -> Outcome<f64> {
    let _warm_up = sample(&make_and_drop)?;
    let mut times = (0..SAMPLES).map(|_| sample(&make_and_drop)).collect::<Outcome<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    let (lowest, median, highest) = (times[0], times[SAMPLES / 2], times[SAMPLES - 1]);
    println!("rust-buffer,{name},ns,{median:.1},{lowest:.1},{highest:.1}");
    Ok(median)
}

/// Tunes the pool behind cudarc as a user would, so that it gives nothing back between calls.
fn keep_everything(context: &CudaContext) -> Outcome<()> {
    let (mut pool, mut threshold) = (std::ptr::null_mut(), u64::MAX);
    let attribute = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
    // SAFETY: the device is the context's, and the attribute's value is a u64.
    unsafe {
        sys::cuDeviceGetDefaultMemPool(&mut pool, context.cu_device()).result()?;
        sys::cuMemPoolSetAttribute(pool, attribute, (&raw mut threshold).cast()).result()?;
    }
    Ok(())
}

fn main() -> Outcome<()> {
    DriverInfo::query(DriverKind::Cuda).map_err(|reason| format!("this needs a GPU: {reason}"))?;
    let context = CudaContext::new(0)?;
    let stream = context.new_stream()?;
    let pool = Pool::default_on(&stream)?;
    keep_everything(&context)?;

    let ours = measure("millpond", |bytes| {
        black_box(DeviceBuffer::new(pool, bytes, &stream)?);
        Ok(())
    })?;
    let theirs = measure("cudarc", |bytes| {
        // SAFETY: the uninitialised memory is never read.
        black_box(unsafe { stream.alloc::<u8>(bytes) }?);
        Ok(())
    })?;
    eprintln!("the Rust buffer is {:.1} times as fast as cudarc's", theirs / ours);
    Ok(())
}
