//! Records `traces/pipeline.csv`: a made-up batch pipeline on the simulator, which runs no kernel.
//!
//! `cargo run --example record_pipeline -- cli/traces/pipeline.csv`
//!
//! A loader stream fills a batch, and three worker streams take turns to sort one, reduce it and
//! free it. The sizes are the same on every run; addresses, threads and times are not.

use std::collections::VecDeque;

use anyhow::{Context, Result};
use millpond_core::{DriverKind, Options, Pool, Stream};

const BATCHES: usize = 48;
const WORKERS: usize = 3;
const TABLE_BYTES: usize = 96 << 20;

/// Blocks that a worker frees when its next batch comes.
struct InFlight {
    stream: Stream,
    blocks: Vec<u64>,
}

fn main() -> Result<()> {
    let path = std::env::args_os().nth(1).context("name the file to write")?;
    let pool = Pool::new(&Options::new().driver(DriverKind::Sim).trace(path))?;
    let loader = pool.create_stream()?;
    let workers = (0..WORKERS).map(|_| pool.create_stream()).collect::<Result<Vec<_>, _>>()?;
    let free = |InFlight { stream, blocks }| {
        // SAFETY: each block is live and no work touches it.
        blocks.into_iter().try_for_each(|block| unsafe { pool.free(block, stream) })
    };

    let mut results =
        InFlight { stream: loader, blocks: vec![pool.allocate(TABLE_BYTES, loader)?] };
    let mut in_flight = VecDeque::new();
    for batch in 0..BATCHES {
        // Batches swell towards the middle of the run, with some scatter.
        let rows = 600_000 + 4_000 * batch * (BATCHES - batch) + batch * 7_919 % 13 * 60_001;
        let input = [pool.allocate(8 * rows, loader)?, pool.allocate(16 * rows, loader)?];
        pool.synchronize_stream(loader)?;

        let stream = workers[batch % WORKERS];
        let allocate = |sizes: &[usize]| -> Result<Vec<u64>> {
            sizes.iter().map(|&bytes| Ok(pool.allocate(bytes, stream)?)).collect()
        };
        let sorted = allocate(&[8 * rows, 4 * rows])?;
        free(InFlight { stream, blocks: allocate(&[12 * rows + 1_279, 8_192])? })?;
        free(InFlight { stream, blocks: allocate(&[rows / 128, 8])? })?;
        results.blocks.extend(allocate(&[rows / 2])?);
        in_flight.push_back(InFlight { stream, blocks: [&input[..], &sorted].concat() });
        if in_flight.len() == WORKERS {
            in_flight.pop_front().into_iter().try_for_each(free)?;
        }
    }
    workers.iter().try_for_each(|&stream| pool.synchronize_stream(stream))?;
    Ok(in_flight.into_iter().chain([results]).try_for_each(free)?)
}
