//! How far the allocator grows, for device and pinned memory, with a limit or without.

use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use millpond_core::sim::{Call, Simulator};
use millpond_core::{Backing, Budget, Config, Limit};

use crate::rig::{GIB, KIB, MIB, Rig, both_backings, card_of, every_memory, limited};

/// Pages so large that tens of gibibytes are few of them.
fn large_card() -> Simulator {
    let (bytes, builder) = (80 * GIB as u64, Simulator::builder().real_memory(false));
    builder.device_bytes(bytes).host_bytes(bytes).page_bytes(32 * MIB as u64).build()
}

#[test]
fn threads_that_miss_together_do_not_all_grow_ahead() {
    const THREADS: usize = 16;
    for config in every_memory(Config::new()) {
        let rig = Rig::on(large_card(), &config);
        let weights = rig.get(16 * GIB, rig.stream());
        // Each thread stays in the driver until all are there, unless some wait for another's growth.
        let arrivals = Arc::new((Mutex::new(0), Condvar::new()));
        rig.sim.set_hook(Some(Arc::new(move |call| {
            if matches!(call, Call::Allocate | Call::CreatePage) {
                let mut count = arrivals.0.lock().unwrap();
                *count += 1;
                arrivals.1.notify_all();
                let patience = Duration::from_millis(200);
                drop(arrivals.1.wait_timeout_while(count, patience, |count| *count < THREADS));
            }
        })));
        let blocks = std::thread::scope(|scope| {
            let threads = [(); THREADS].map(|()| scope.spawn(|| rig.get(2 * MIB, rig.stream())));
            threads.map(|thread| thread.join().unwrap())
        });
        rig.sim.set_hook(None);
        rig.assert_held_at_most(17 * GIB);
        rig.finish_with(blocks.into_iter().chain([weights]));
    }
}

#[test]
fn a_small_or_long_lived_block_does_not_pin_a_huge_segment() {
    for config in every_memory(Config::new()).into_iter().chain(every_memory(limited(70 * GIB))) {
        for small in [256, 2 * MIB, GIB] {
            let rig = Rig::on(large_card(), &config);
            let stream = rig.stream();
            rig.cycle(50 * GIB, stream);
            let live = [small, 51 * GIB].map(|bytes| rig.get(bytes, stream));
            rig.finish_with(live);
        }
    }
}

#[test]
fn with_no_budget_a_small_job_does_not_keep_blocks_of_every_size_that_it_has_had() {
    for config in both_backings(Config::new().budget(Budget::Unlimited)) {
        let rig = Rig::new(&config);
        let stream = rig.stream();
        let weights = rig.get(64 * MIB, stream);
        for step in 0..300 {
            let activations = [(); 48].map(|()| rig.get((16 + step * 37 % 113) * 8 * KIB, stream));
            activations.into_iter().for_each(|block| rig.put(block, stream));
        }
        rig.assert_held_at_most((64 + 48) * MIB * 5 / 4);
        rig.finish_with([weights]);
    }
}

#[test]
fn with_no_budget_idle_blocks_do_not_scatter_a_job_of_many_layers() {
    let rig = Rig::new(&Config::new().budget(Budget::Unlimited).backing(Backing::Expandable));
    let stream = rig.stream();
    let weights = rig.get(64 * MIB, stream);
    for step in 0..200 {
        let unit = (16 + step * 37 % 113) * 8 * KIB;
        let mut saved = Vec::new();
        for _layer in 0..12 {
            for width in [1, 3, 1, 4, 4] {
                let scratch = rig.get(width * unit / 2, stream);
                saved.push((width, rig.get(width * unit, stream)));
                rig.put(scratch, stream);
            }
        }
        for (width, activation) in saved.into_iter().rev() {
            let gradient = rig.get(width * unit / 4, stream);
            [activation, gradient].into_iter().for_each(|block| rig.put(block, stream));
        }
    }
    rig.assert_held_at_most((64 + 12 * 13) * MIB * 11 / 10);
    rig.finish_with([weights]);
}

#[test]
fn with_no_budget_a_loop_over_temporaries_still_ends_in_hits() {
    for config in both_backings(Config::new().budget(Budget::Unlimited)) {
        let rig = Rig::new(&config);
        let stream = rig.stream();
        let weights = [(); 40].map(|()| rig.get(MIB, stream));
        // With nothing to spare, the bins would be emptied in place of growth.
        rig.burst(&[MIB; 8], stream);
        let pass = || (1..=8).for_each(|size| _ = rig.cycle(size * 100 * KIB, stream));
        (0..10).for_each(|_| pass());
        let before = rig.totals().hits;
        pass();
        assert_eq!(rig.totals().hits - before, 8);
        rig.finish_with(weights);
    }
}

#[test]
fn a_job_that_fits_the_card_twice_holds_no_more_there_than_on_a_huge_one() {
    let held = |card| {
        let rig = Rig::on(card_of(card), &Config::new());
        let stream = rig.stream();
        for step in 0..200 {
            let size = (640 - step * 37 % 577) * MIB;
            rig.burst(&[size; 48], stream);
        }
        let held = rig.totals().reserved_bytes;
        rig.finish();
        held
    };
    assert!(held(80 * GIB) <= held(1024 * GIB));
}

#[test]
fn weights_that_are_never_freed_leave_little_idle() {
    for config in every_memory(Config::new()).into_iter().chain(every_memory(limited(70 * GIB))) {
        let rig = Rig::on(large_card(), &config);
        let (stream, mut live) = (rig.stream(), Vec::new());
        for count in 1..=200 {
            live.push(rig.get(128 * MIB, stream));
            rig.assert_held_at_most(count * 128 * MIB + 256 * MIB);
        }
        rig.finish_with(live);
    }
}

fn rising_sizes(config: &Config) {
    let rig = Rig::new(config);
    let stream = rig.stream();
    (1..=128).for_each(|step| rig.burst(&[step * 16 * MIB; 2], stream));
    rig.assert_held_at_most(7 * 4 * GIB);
    rig.finish();
}

#[test]
fn rising_sizes_hold_a_bounded_multiple_with_no_limit_or_a_generous_one() {
    for config in [Config::new(), limited(64 * GIB)] {
        every_memory(config).iter().for_each(rising_sizes);
    }
}

fn expandable_within(bytes: usize) -> Config {
    limited(bytes).backing(Backing::Expandable)
}

#[test]
fn an_expandable_allocator_reserves_addresses_in_proportion_to_its_limit() {
    let sim = Simulator::builder().real_memory(false).build();
    let config = expandable_within(64 * MIB);
    let rigs: Vec<_> = (0..300).map(|_| Rig::on(sim.clone(), &config)).collect();
    let stream = sim.create_stream(0);
    let blocks: Vec<_> = rigs.iter().map(|rig| rig.get(MIB, stream)).collect();
    let span = blocks.iter().max().unwrap() - blocks.iter().min().unwrap();
    assert!(span <= 300 * GIB as u64, "their addresses span {} GiB", span >> 30);
    rigs.into_iter().zip(blocks).for_each(|(rig, block)| rig.put(block, stream));
    sim.assert_clean();
    assert_eq!(sim.outstanding(), Default::default());
}

#[test]
fn an_expandable_limit_can_be_raised_far_above_the_first() {
    let rig = Rig::on(card_of(16 * GIB), &expandable_within(16 * MIB));
    let (stream, busy, mut live) = (rig.stream(), rig.busy_stream(), Vec::new());
    for (limit, bytes) in [(Some(GIB), 900 * MIB), (Some(6 * GIB), 5 * GIB), (None, 10 * GIB)] {
        live.push(rig.get(MIB, stream));
        rig.cycle(4 * MIB, busy);
        rig.refusal(bytes, stream);
        rig.set_limit(limit.map(|bytes| Limit::Bytes(bytes as u64))).unwrap();
        live.push(rig.get(bytes, stream));
        live.iter().for_each(|&block| rig.sim.write(stream, block, MIB as u64, "still mapped"));
    }
    rig.finish_with(live);
}
