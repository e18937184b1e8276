//! Bad input gets an error that names the cause, and changes nothing.

use millpond_core::sim::Simulator;
use millpond_core::{Allocator, Backing, Config, Error, Memory, Policy};

use crate::rig::{KIB, MIB, Rig, both_backings, simulator};

fn every_kind() -> impl Iterator<Item = Config> {
    let policies = [Policy::Async, Policy::Direct].map(|policy| Config::new().policy(policy));
    both_backings(Config::new()).into_iter().chain(policies)
}

#[test]
fn sizes_near_the_top_are_refused_with_any_alignment() {
    for config in every_kind() {
        let rig = Rig::new(&config);
        let stream = rig.stream();
        rig.cycle(KIB, stream);
        let huge = [
            usize::MAX,
            usize::MAX - 254,
            usize::MAX - 4096,
            usize::MAX - 2 * MIB,
            1 << 63,
            1 << 50,
        ];
        let aligned =
            huge.into_iter().flat_map(|bytes| [0, 4096, 2 * MIB, 1 << 63].map(|to| (bytes, to)));
        for (bytes, alignment) in aligned.chain([(1, 1 << 63)]) {
            for result in [
                rig.allocate_aligned(bytes, alignment, stream),
                rig.allocate_sync(bytes, alignment),
            ] {
                assert!(
                    matches!(result, Err(Error::OutOfMemory(report)) if report.request == bytes as u64)
                );
            }
        }
        rig.finish();
    }
}

#[test]
fn every_power_of_two_alignment_is_met_and_any_other_refused() {
    for config in every_kind() {
        let rig = Rig::on(Simulator::builder().real_memory(false).misalign(true).build(), &config);
        let stream = rig.stream();
        let mut blocks = Vec::new();
        for bytes in [1, 1_000, 3 * MIB + 1] {
            for alignment in [1, 256, 4096, 2 * MIB, 64 * MIB] {
                (0..8).for_each(|_| _ = rig.cycle(bytes, stream));
                let block = rig.allocate_aligned(bytes, alignment, stream).unwrap();
                assert_eq!(block % alignment.max(256) as u64, 0);
                blocks.push(block);
            }
        }
        for bytes in [0, 1] {
            assert_eq!(rig.allocate_aligned(bytes, 3, stream), Err(Error::InvalidAlignment(3)));
        }
        blocks.into_iter().for_each(|block| rig.put(block, stream));
        rig.finish();
    }
}

#[test]
fn zero_bytes_is_address_zero_and_freeing_that_does_nothing() {
    let rig = Rig::new(&Config::new());
    let stream = rig.stream();
    assert_eq!(rig.cycle(0, stream), 0);
    rig.put_on_origin(0);
    assert_eq!((rig.totals().allocations, rig.totals().reserved_bytes), (0, 0));
    rig.finish();
}

#[test]
fn a_pointer_that_is_not_live_is_named_for_what_it_is() {
    let sim = simulator();
    let (rig, other) = (Rig::on(sim.clone(), &Config::new()), Rig::on(sim, &Config::new()));
    let (a, b) = (rig.stream(), rig.stream());
    let (live, foreign) = (rig.get(64 * KIB, a), other.get(KIB, a));
    let in_heap = rig.cycle(8 * MIB, b);
    let in_bin = rig.warm(KIB, a);
    let before = rig.totals();
    for stream in [a, b] {
        assert_eq!(rig.try_put(in_bin, stream), Err(Error::DoubleFree(in_bin)));
        assert_eq!(rig.try_put(in_heap, stream), Err(Error::DoubleFree(in_heap)));
        assert_eq!(rig.try_put(foreign, stream), Err(Error::UnknownPointer(foreign)));
        assert_eq!(rig.declare_use(in_bin, stream), Err(Error::DoubleFree(in_bin)));
        let error = rig.try_put(live + 256, stream).unwrap_err();
        assert!(matches!(error, Error::InteriorPointer { block, .. } if block == live));
        assert!(error.to_string().contains("256 bytes into"));
    }
    assert_eq!(rig.totals(), before);
    rig.put(live, a);
    other.put(foreign, a);
    drop(other);
    rig.finish();
}

#[test]
fn settings_that_contradict_each_other_are_refused_by_name() {
    let expandable = Config::new().backing(Backing::Expandable);
    for (config, name) in [
        (expandable.clone().memory(Memory::Pinned), "pinned"),
        (expandable.policy(Policy::Direct), "policy=cache"),
        (Config::new().wait(false).policy(Policy::Direct), "wait=off"),
        (Config::new().wait(false).keep(0), "keep"),
        (Config::new().capacity(0), "capacity"),
    ] {
        let error = Allocator::new(simulator().driver(0), &config).err().unwrap();
        assert!(
            matches!(error, Error::InvalidArgument(reason) if reason.contains(name)),
            "{error}"
        );
    }
}
