//! Expandable backing: holes cost addresses, not memory.

use millpond_core::driver::DriverError;
use millpond_core::sim::{Call, Simulator};
use millpond_core::{Allocator, Backing, Budget, Config, Error, Stream};

use crate::rig::{GIB, MIB, Rig, limited};

fn expandable(config: Config) -> Config {
    config.backing(Backing::Expandable)
}

fn comb(rig: &Rig, stream: Stream) -> Vec<u64> {
    comb_of(8, 8 * MIB, rig, stream)
}

/// A row of blocks, of which every other one has been freed. Returns the live ones.
fn comb_of(count: usize, bytes: usize, rig: &Rig, stream: Stream) -> Vec<u64> {
    let blocks: Vec<_> = (0..count).map(|_| rig.get(bytes, stream)).collect();
    blocks.iter().step_by(2).for_each(|&block| rig.put(block, stream));
    blocks.into_iter().skip(1).step_by(2).collect()
}

#[test]
fn a_busy_stream_moves_its_own_idle_pages_without_unmapping_or_waiting() {
    let rig = Rig::new(&expandable(Config::new()));
    let stream = rig.busy_stream();
    let live = comb(&rig, stream);
    let joined = rig.get(32 * MIB - 4096, stream);
    assert_eq!(rig.totals().reserved_bytes, 64 * MIB as u64);
    assert_eq!((rig.sim.calls(Call::UnmapPage), rig.sim.host_waits()), (0, 0));
    // The rest of the last page is still behind that stream's work.
    let other = rig.stream();
    rig.cycle(2 * MIB, other);
    live.into_iter().chain([joined]).for_each(|block| rig.put(block, stream));
    rig.finish();
}

#[test]
fn a_pattern_that_repeats_stops_mapping() {
    let rig = Rig::new(&expandable(Config::new()));
    let stream = rig.stream();
    let pass = || {
        let live = comb(&rig, stream);
        rig.cycle(32 * MIB, stream);
        live.into_iter().for_each(|block| rig.put(block, stream));
        rig.totals().mappings
    };
    let settled = (0..20).map(|_| pass()).max();
    assert_eq!((0..20).map(|_| pass()).max(), settled);
    assert_eq!(rig.totals().peak_reserved_bytes, 64 * MIB as u64);
    rig.finish();
}

#[test]
fn a_large_job_takes_a_few_new_pages_before_it_moves_any() {
    let rig = Rig::new(&expandable(Config::new()));
    let stream = rig.stream();
    let weights = rig.get(GIB / 2, stream);
    let live = comb(&rig, stream);
    let joined = rig.get(32 * MIB, stream);
    // A thirty-second of the peak has room for four pages.
    assert_eq!(rig.totals().reserved_bytes, (GIB / 2 + (64 + 16) * MIB) as u64);
    rig.finish_with(live.into_iter().chain([weights, joined]));
}

#[test]
fn with_no_budget_it_takes_twice_as_many_until_an_eighth_of_the_ceiling_is_left() {
    for (limit, extra) in [(64 * GIB, 288 * MIB), (6 * GIB, 288 * MIB), (5 * GIB, 0)] {
        let rig = Rig::new(&expandable(limited(limit)).budget(Budget::Unlimited));
        let stream = rig.stream();
        let live = comb_of(36, 128 * MIB, &rig, stream);
        let joined = rig.get(GIB, stream);
        let reserved = 36 * 128 * MIB + extra;
        assert_eq!(rig.totals().reserved_bytes, reserved as u64, "under {limit} bytes");
        rig.finish_with(live.into_iter().chain([joined]));
    }
}

#[test]
fn a_page_that_was_only_preferred_may_be_refused_with_no_wait() {
    let rig = Rig::new(&expandable(Config::new()));
    let (stream, other) = (rig.busy_stream(), rig.busy_stream());
    let (weights, theirs) = (rig.get(GIB, stream), rig.get(64 * MIB, other));
    let live = comb(&rig, stream);
    rig.put(theirs, other);
    let reserved = rig.totals().reserved_bytes;
    rig.sim.fail_always(Call::CreatePage, DriverError::OUT_OF_MEMORY);
    let joined = rig.filled(32 * MIB, stream);
    assert_eq!((rig.sim.injected_faults(), rig.waits()), (1, (0, 0)));
    assert_eq!(rig.totals().reserved_bytes, reserved);
    live.into_iter().chain([weights, joined]).for_each(|block| rig.put(block, stream));
    rig.finish();
}

#[test]
fn neither_a_peak_before_a_trim_nor_a_refused_request_buys_new_pages() {
    let rig = Rig::new(&expandable(Config::new()));
    let stream = rig.stream();
    rig.cycle(4 * GIB, stream);
    rig.sim.synchronize();
    rig.trim(0).unwrap();
    rig.sim.fail_always(Call::CreatePage, DriverError::OUT_OF_MEMORY);
    rig.refusal(4 * GIB, stream);
    rig.sim.clear_faults();
    let live = comb(&rig, stream);
    rig.cycle(32 * MIB, stream);
    assert_eq!(rig.totals().reserved_bytes, 64 * MIB as u64);
    rig.finish_with(live);
}

#[test]
fn a_training_loop_stops_mapping_within_a_twentieth_of_its_peak() {
    let rig = Rig::new(&expandable(Config::new()));
    let stream = rig.stream();
    // Four stages of ten layers, each with activations of half the size before.
    let layers = Vec::from_iter((0..40).map(|layer| (196 * MIB) >> (layer / 10)));
    let weights = Vec::from_iter((0..40).map(|layer| rig.get((1 + layer / 4) * MIB, stream)));
    let step = || {
        let forward = |&bytes: &usize| {
            let (workspace, saved) = (rig.get(bytes / 2 * 3, stream), rig.get(bytes, stream));
            rig.put(workspace, stream);
            (bytes, saved)
        };
        let saved = Vec::from_iter(layers.iter().map(forward));
        let mut gradient = rig.get(layers[39], stream);
        for (bytes, saved) in saved.into_iter().rev() {
            let (workspace, next) = (rig.get(2 * bytes, stream), rig.get(bytes, stream));
            [workspace, gradient, saved].into_iter().for_each(|block| rig.put(block, stream));
            gradient = next;
        }
        rig.put(gradient, stream);
        rig.totals().mappings
    };
    let settled = (0..10).map(|_| step()).max();
    assert_eq!((0..20).map(|_| step()).max(), settled);
    rig.assert_held_at_most(rig.totals().peak_requested_bytes as usize / 20 * 21);
    rig.finish_with(weights);
}

#[test]
fn training_on_varying_lengths_moves_far_fewer_pages_with_no_budget() {
    let moves = |budget, seed: usize| {
        let rig = Rig::new(&expandable(Config::new()).budget(budget));
        let stream = rig.stream();
        let weights = rig.get(GIB / 2, stream);
        for step in 0..60 {
            let unit = (32 + (seed + 37 * step) % 97) * MIB / 8;
            let mut saved = Vec::from_iter((0..100).map(|_| rig.get(unit, stream)));
            // The scores leave a hole that their wider copy and its gradient do not fit.
            let scores = rig.get(20 * unit, stream);
            saved.push(rig.get(20 * unit, stream));
            rig.put(scores, stream);
            saved.extend([rig.get(40 * unit, stream), rig.get(40 * unit, stream)]);
            saved.into_iter().rev().for_each(|block| rig.put(block, stream));
        }
        let totals = rig.totals();
        rig.assert_held_at_most(totals.peak_requested_bytes as usize / 14 * 15);
        rig.finish_with([weights]);
        totals.mappings - totals.driver_allocations
    };
    let [with, without]: [u64; 2] = [Budget::Auto, Budget::Unlimited]
        .map(|budget| (0..4).map(|seed| moves(budget, 23 * seed)).sum());
    assert!(3 * without < 2 * with, "{without} moves against {with}");
}

#[test]
fn trim_returns_pages_between_live_blocks_and_never_waits() {
    let rig = Rig::new(&expandable(Config::new()));
    let stream = rig.busy_stream();
    let live = comb(&rig, stream);
    rig.trim(0).unwrap();
    assert_eq!(rig.totals().reserved_bytes, 64 * MIB as u64, "their work is still pending");
    rig.sim.release(stream);
    rig.trim(0).unwrap();
    assert_eq!((rig.sim.outstanding().device_bytes, rig.sim.host_waits()), (32 * MIB as u64, 0));
    live.into_iter().for_each(|block| rig.put(block, stream));
    rig.finish();
}

#[test]
fn a_refused_address_range_is_tried_smaller_and_old_mappings_then_make_way() {
    let sim = Simulator::builder().real_memory(false).largest_reservation(256 * MIB as u64).build();
    let rig = Rig::on(sim, &expandable(limited(64 * MIB)));
    assert!(rig.sim.calls(Call::ReserveAddresses) > 1);
    let stream = rig.busy_stream();
    let mut live = std::collections::VecDeque::new();
    for round in 0..500 {
        live.push_back(rig.get((2 + round * 7 % 17) * MIB, stream));
        if live.len() == 3 {
            rig.put(live.remove(round % 3).unwrap(), stream);
        }
    }
    live.into_iter().for_each(|block| rig.put(block, stream));
    rig.finish();
}

#[test]
fn a_device_that_cannot_map_pages_says_so() {
    let sim = Simulator::builder().real_memory(false).pages(false).build();
    let error = Allocator::new(sim.driver(0), &expandable(Config::new())).err().unwrap();
    assert!(matches!(error, Error::Unsupported(what) if what.contains("backing=expandable")));
}

#[test]
fn another_device_can_be_granted_access_to_old_and_new_pages() {
    let rig = Rig::new(&expandable(Config::new()));
    let (home, away) = (rig.stream(), rig.sim.create_stream(1));
    assert!(matches!(rig.grant_access(7), Err(Error::Driver(_))), "there is no such device");
    let mut blocks = comb(&rig, home);
    rig.grant_access(1).unwrap();
    blocks.push(rig.get(48 * MIB, home));
    rig.sim.order(home, away);
    for block in blocks {
        rig.sim.read(away, block, 8 * MIB as u64, "peer");
        rig.put(block, away);
    }
    rig.finish();
    assert!(matches!(Rig::new(&Config::new()).grant_access(1), Err(Error::InvalidArgument(_))));
}
