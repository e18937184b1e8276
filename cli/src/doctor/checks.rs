//! The self-test: a few real allocations and copies, with each ability that the device has.

use anyhow::{Result, bail, ensure};
use millpond_core::{Backing, DeviceInfo, Error, Limit, Memory, Options, Policy, Pool, Stream};

const BLOCK_BYTES: usize = 1 << 20;
const LIMIT_BYTES: usize = 32 << 20;

type Check = fn(&Pool, Stream) -> Result<()>;

/// Each check's name and result.
pub fn run_all(
    in_force: &Options,
    ordinal: u32,
    device: &DeviceInfo,
) -> Vec<(&'static str, Result<()>)> {
    let plain = || Options::new().driver(in_force.driver_kind()).device(ordinal);
    // The user's recording must not be replaced by one of this test.
    let unrecorded = in_force.clone().trace("/dev/null");
    let limited = plain().limit(Limit::Bytes(LIMIT_BYTES as u64));
    let mut checks: Vec<(&str, Options, Check)> = vec![
        ("data survives a round trip, with the options in force", unrecorded, round_trip),
        ("a freed block is reused without the driver", plain(), reuse),
        ("a limit holds, and freed memory reaches another stream", limited, hand_over),
        ("pinned memory", plain().memory(Memory::Pinned), round_trip),
    ];
    if device.expandable_backing {
        checks.push(("backing=expandable", plain().backing(Backing::Expandable), round_trip));
    }
    if device.async_policy {
        checks.push(("policy=async", plain().policy(Policy::Async), round_trip));
    }
    checks.into_iter().map(|(name, options, check)| (name, run(&options, check))).collect()
}

/// Runs a check on a new allocator, which must then be able to give everything back.
fn run(options: &Options, check: Check) -> Result<()> {
    let pool = Pool::new(options)?;
    let stream = pool.create_stream()?;
    let result = check(&pool, stream);
    // SAFETY: the stream is this function's own, and is not used again.
    unsafe { pool.destroy_stream(stream)? };
    result?;
    pool.synchronize()?;
    pool.trim(0)?;
    let reserved = pool.stats()?.reserved_bytes;
    ensure!(reserved == 0, "{reserved} bytes are still reserved after a trim");
    Ok(())
}

/// Allocates a block for the length of `work`, which may use it only on `stream`.
fn with_block<T>(
    pool: &Pool,
    bytes: usize,
    stream: Stream,
    work: impl FnOnce(u64) -> T,
) -> Result<T, Error> {
    let address = pool.allocate(bytes, stream)?;
    let result = work(address);
    // SAFETY: the block is live, and was used only on this stream.
    unsafe { pool.free(address, stream)? };
    Ok(result)
}

fn round_trip(pool: &Pool, stream: Stream) -> Result<()> {
    // A prime period, so that a copy to the wrong offset shows.
    let sent: Vec<u8> = (1..=251).cycle().take(BLOCK_BYTES).collect();
    let mut received = vec![0; BLOCK_BYTES];
    // SAFETY: the block is as long as both slices, and only this stream uses it.
    with_block(pool, BLOCK_BYTES, stream, |address| unsafe {
        pool.upload_to(address, &sent, stream)?;
        pool.download(&mut received, address, stream)
    })??;
    ensure!(received == sent, "the data came back changed");
    Ok(())
}

fn reuse(pool: &Pool, stream: Stream) -> Result<()> {
    with_block(pool, BLOCK_BYTES, stream, drop)?;
    let cold = pool.stats()?;
    for _ in 0..1000 {
        with_block(pool, BLOCK_BYTES, stream, drop)?;
    }
    let warm = pool.stats()?;
    ensure!(warm.driver_allocations == cold.driver_allocations, "the driver was asked again");
    ensure!(warm.host_waits == 0, "the host waited for the GPU");
    Ok(())
}

fn hand_over(pool: &Pool, stream: Stream) -> Result<()> {
    let one_more = |_| with_block(pool, BLOCK_BYTES, Stream::LEGACY, drop);
    match with_block(pool, LIMIT_BYTES, stream, one_more)? {
        Err(Error::OutOfMemory(_)) => {}
        Err(error) => return Err(error.into()),
        Ok(()) => bail!("a request beyond the limit was served"),
    }
    Ok(with_block(pool, LIMIT_BYTES, Stream::LEGACY, drop)?)
}
