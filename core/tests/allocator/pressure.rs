//! What happens at the limit, and when the card is full.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Barrier, Mutex};
use std::thread;

use millpond_core::sim::{Call, Simulator};
use millpond_core::{Config, Error, Limit, Memory};

use crate::rig::{KIB, MIB, Rig, both_backings, limited};

fn small_card(bytes: usize) -> Simulator {
    Simulator::builder().real_memory(false).device_bytes(bytes as u64).build()
}

#[test]
fn neighbours_freed_on_two_streams_serve_their_combined_size() {
    for config in both_backings(limited(32 * MIB)) {
        let rig = Rig::new(&config);
        rig.reserve(32 * MIB as u64).unwrap();
        let (a, b, c) = (rig.busy_stream(), rig.busy_stream(), rig.stream());
        let (left, right) = (rig.get(16 * MIB, a), rig.get(16 * MIB, b));
        rig.put(left, a);
        rig.put(right, b);
        rig.cycle(32 * MIB, c);
        let stats = rig.totals();
        assert_eq!((stats.stream_waits, stats.host_waits), (2, 0));
        rig.finish();
    }
}

#[test]
fn with_nothing_live_the_whole_limit_is_served_whatever_was_cached() {
    let odd = [limited(64 * MIB + 1_000), limited(64 * MIB + 1_000).memory(Memory::Pinned)];
    let whole = both_backings(limited(64 * MIB));
    for (config, limit) in
        odd.map(|c| (c, 64 * MIB + 1_000)).into_iter().chain(whole.map(|c| (c, 64 * MIB)))
    {
        let rig = Rig::new(&config);
        let (a, b, dead) = (rig.busy_stream(), rig.stream(), rig.busy_stream());
        rig.warm(100 * KIB, b);
        (0..20).for_each(|_| _ = rig.cycle(700 * KIB, dead));
        rig.sim.destroy_stream(dead);
        for bytes in [1, 3 * MIB, 300 * KIB, 20 * MIB] {
            rig.cycle(bytes, a);
        }
        rig.cycle(limit, b);
        rig.cycle(limit, a);
        assert_eq!(rig.totals().peak_reserved_bytes, limit as u64);
        rig.finish();
    }
}

#[test]
fn memory_left_on_a_dead_stream_is_served_behind_its_work() {
    for has_context_event in [true, false] {
        for config in both_backings(Config::new()) {
            let card = Simulator::builder().real_memory(false).device_bytes(1024 * MIB as u64);
            let rig = Rig::on(card.record_context(has_context_event).build(), &config);
            let dead = rig.busy_stream();
            rig.cycle(1024 * MIB, dead);
            rig.warm(16 * MIB, dead);
            rig.sim.destroy_stream(dead);
            rig.cycle(1024 * MIB, rig.stream());
            assert_eq!(rig.totals().host_waits == 0, has_context_event);
            rig.finish();
        }
    }
}

#[test]
fn sizes_that_creep_upwards_stay_within_a_factor_of_the_live_peak() {
    let [plain, expandable] = both_backings(Config::new());
    for (config, factor) in [(plain, 7.0), (expandable, 1.1), (limited(600 * MIB), 1.5)] {
        for count in [1, 8] {
            let rig = Rig::new(&config);
            let stream = rig.busy_stream();
            let mut bytes = MIB / count;
            while bytes * count < 400 * MIB {
                let blocks: Vec<_> = (0..count).map(|_| rig.get(bytes, stream)).collect();
                blocks.into_iter().for_each(|block| rig.put(block, stream));
                bytes += bytes / 100;
            }
            let stats = rig.totals();
            let ratio = stats.peak_reserved_bytes as f64 / (400 * MIB) as f64;
            assert!(ratio <= factor, "{config:?}, {count} blocks: {ratio}");
            rig.finish();
        }
    }
}

#[test]
fn streams_that_churn_large_blocks_do_not_come_to_hoard_them() {
    let rig = Rig::new(&Config::new());
    let streams = [(); 4].map(|()| rig.stream());
    let mut state = 1_usize;
    let mut below = |bound: usize| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 33) % bound
    };
    // Each stream in turn needs nearly all the memory, and then none of it.
    for stream in streams.into_iter().cycle().take(2_000) {
        let blocks = [(); 8].map(|()| rig.get(5 * MIB + below(20 * MIB), stream));
        blocks.into_iter().for_each(|block| rig.put(block, stream));
        rig.cycle(5 * MIB + below(MIB), stream);
    }
    let stats = rig.totals();
    assert!(stats.peak_reserved_bytes <= 3 * stats.peak_live_bytes, "{stats:?}");
    rig.finish();
}

#[test]
fn a_large_request_just_over_a_power_of_two_wastes_at_most_a_page() {
    for memory in [Memory::Device, Memory::Pinned] {
        for bytes in (21..33).map(|power| (1 << power) + 1) {
            let rig = Rig::new(&Config::new().memory(memory));
            rig.cycle(bytes, rig.stream());
            assert!(rig.totals().reserved_bytes <= (bytes + 2 * MIB) as u64);
            rig.finish();
        }
    }
}

#[test]
fn a_full_card_says_where_the_bytes_are_and_serves_a_smaller_request() {
    for config in both_backings(Config::new()) {
        let rig = Rig::on(small_card(64 * MIB), &config);
        let stream = rig.stream();
        let kept = rig.get(40 * MIB - 100, stream);
        let report = rig.refusal(30 * MIB, stream);
        assert_eq!((report.request, report.limit), (30 * MIB as u64, None));
        assert_eq!((report.live, report.rounding), (40 * MIB as u64 - 100, 100));
        assert_eq!((report.driver_free, report.cached), (24 * MIB as u64, 0));
        let words = report.to_string();
        for part in
            ["31457280 bytes", "no limit", "free on the card", "held by graphs", "Try: free"]
        {
            assert!(words.contains(part), "{words}");
        }
        rig.cycle(20 * MIB, stream);
        rig.put(kept, stream);
        rig.finish();
    }
}

#[test]
fn a_request_beyond_the_limit_or_the_card_fails_at_once() {
    let rig = Rig::on(small_card(64 * MIB), &limited(32 * MIB));
    let stream = rig.busy_stream();
    rig.cycle(16 * MIB, stream);
    rig.set_out_of_memory_handler(Some(Arc::new(|_| unreachable!("nothing could help"))));
    assert!(rig.refusal(32 * MIB + 1, stream).to_string().contains("higher limit"));
    rig.set_limit(None).unwrap();
    assert!(rig.refusal(64 * MIB + 1, stream).to_string().contains("all the memory there is"));
    assert_eq!((rig.totals().reserved_bytes, rig.sim.host_waits()), (16 * MIB as u64, 0));
    rig.finish();
}

#[test]
fn fragmentation_names_expandable_backing_which_then_cures_it() {
    let [plain, expandable] = both_backings(limited(64 * MIB));
    for config in [plain.clone(), expandable] {
        let rig = Rig::new(&config);
        let stream = rig.stream();
        rig.reserve(64 * MIB as u64).unwrap();
        let blocks: Vec<_> = (0..8).map(|_| rig.get(8 * MIB, stream)).collect();
        blocks.iter().step_by(2).for_each(|&block| rig.put(block, stream));
        if config == plain {
            let report = rig.refusal(32 * MIB, stream);
            assert_eq!((report.cached, report.largest_free), (32 * MIB as u64, 8 * MIB as u64));
            assert!(report.to_string().contains("backing=expandable"));
        } else {
            rig.cycle(32 * MIB, stream);
        }
        blocks.iter().skip(1).step_by(2).for_each(|&block| rig.put(block, stream));
        rig.finish();
    }
}

#[test]
fn a_handler_can_free_something_and_have_the_request_retried() {
    let rig = Arc::new(Rig::new(&limited(16 * MIB)));
    let stream = rig.stream();
    let spillable = Mutex::new(vec![rig.get(8 * MIB, stream), rig.get(8 * MIB, stream)]);
    let (weak, calls) = (Arc::downgrade(&rig), Arc::new(AtomicU32::new(0)));
    let counter = calls.clone();
    rig.set_out_of_memory_handler(Some(Arc::new(move |report| {
        assert_eq!(report.limit, Some(16 * MIB as u64));
        counter.fetch_add(1, Ordering::Relaxed);
        let block = spillable.lock().unwrap().pop();
        block.map(|block| weak.upgrade().unwrap().put(block, stream)).is_some()
    })));
    let whole = rig.get(16 * MIB, stream);
    let while_spilling = calls.load(Ordering::Relaxed);
    assert!(while_spilling >= 2);
    rig.refusal(MIB, stream);
    assert_eq!(calls.load(Ordering::Relaxed), while_spilling + 1, "a refusal is taken as final");
    rig.put(whole, stream);
    Arc::into_inner(rig).unwrap().finish();
}

#[test]
fn the_limit_can_change_while_blocks_are_live() {
    for config in both_backings(Config::new()) {
        let rig = Rig::on(small_card(100 * MIB), &config);
        let stream = rig.busy_stream();
        let kept = rig.get(16 * MIB, stream);
        rig.cycle(32 * MIB, stream);
        rig.set_limit(Some(Limit::Percent(20.0))).unwrap();
        assert_eq!(rig.totals().limit_bytes, Some(20 * MIB as u64));
        assert!(rig.totals().reserved_bytes <= 20 * MIB as u64);
        assert!(rig.refusal(8 * MIB, stream).to_string().contains("raise the limit"));
        assert!(matches!(
            rig.set_limit(Some(Limit::Percent(f64::NAN))),
            Err(Error::InvalidArgument(_))
        ));
        rig.set_limit(Some(Limit::Bytes(64 * MIB as u64))).unwrap();
        rig.cycle(48 * MIB, stream);
        rig.put(kept, stream);
        rig.finish();
    }
}

#[test]
fn reserved_memory_serves_later_requests_of_any_size() {
    for config in both_backings(Config::new()) {
        let rig = Rig::new(&config);
        rig.reserve(64 * MIB as u64).unwrap();
        let (stream, before) = (rig.stream(), rig.totals());
        assert_eq!((before.cached_bytes, before.allocations), (64 * MIB as u64, 0));
        let blocks = [1, 100 * KIB, 3 * MIB, 50 * MIB].map(|bytes| rig.get(bytes, stream));
        assert_eq!(rig.totals().driver_allocations, before.driver_allocations);
        blocks.into_iter().for_each(|block| rig.put(block, stream));
        rig.finish();
    }
}

#[test]
fn with_waiting_off_a_wait_becomes_the_error() {
    for config in both_backings(limited(16 * MIB).wait(false)) {
        let rig = Rig::new(&config);
        let (a, b) = (rig.busy_stream(), rig.stream());
        rig.cycle(16 * MIB, a);
        let report = rig.refusal(16 * MIB, b);
        assert_eq!(report.waiting, 16 * MIB as u64);
        assert!(report.to_string().contains("wait=off"));
        assert_eq!((rig.sim.calls(Call::WaitEvent), rig.sim.host_waits()), (0, 0));
        rig.sim.release(a);
        rig.cycle(16 * MIB, b);
        rig.finish();
    }
}

#[test]
fn with_the_context_fence_off_dead_streams_strand_little_until_a_synchronize() {
    let rig = Rig::new(&limited(256 * MIB).context_fence(false));
    for _ in 0..50 {
        let stream = rig.stream();
        (0..300).for_each(|_| _ = rig.cycle(2 * MIB, stream));
        rig.sim.destroy_stream(stream);
    }
    rig.trim(0).unwrap();
    assert!((1..=8 * MIB as u64).contains(&rig.totals().reserved_bytes), "{:?}", rig.totals());
    let stream = rig.stream();
    assert!(rig.refusal(256 * MIB, stream).to_string().contains("millpond_synchronize"));
    assert_eq!(rig.sim.calls(Call::RecordContext) + rig.sim.calls(Call::SynchronizeContext), 0);
    rig.synchronize().unwrap();
    rig.cycle(256 * MIB, stream);
    rig.finish();
}

#[test]
fn a_large_block_with_a_declared_use_is_fenced_even_on_a_warm_lane() {
    let rig = Rig::new(&limited(1024 * MIB).context_fence(false));
    let (a, b) = (rig.stream(), rig.stream());
    rig.warm(KIB, a);
    let block = rig.get(800 * MIB, a);
    rig.declare_use(block, b).unwrap();
    rig.put(block, a);
    rig.sim.destroy_stream(a);
    rig.cycle(800 * MIB, b);
    rig.finish();
}

#[test]
fn trim_keeps_what_it_is_asked_to() {
    for config in both_backings(limited(1024 * MIB)) {
        let rig = Rig::new(&config);
        let stream = rig.stream();
        let blocks: Vec<_> = (0..8).map(|_| rig.get(8 * MIB, stream)).collect();
        blocks.into_iter().for_each(|block| rig.put(block, stream));
        rig.trim(16 * MIB as u64).unwrap();
        assert_eq!(rig.totals().reserved_bytes, 16 * MIB as u64);
        rig.finish();
    }
}

/// Promise 6. A lock held across the driver call would hang this test.
#[test]
fn other_threads_go_on_while_one_is_inside_the_driver() {
    for slow_call in [Call::Allocate, Call::Free] {
        let rig = Rig::new(&Config::new());
        let (a, b) = (rig.stream(), rig.stream());
        let anchor = rig.get(KIB, a);
        rig.warm(KIB, a);
        let (barrier, is_armed) = (Arc::new(Barrier::new(2)), AtomicBool::new(true));
        let inside = barrier.clone();
        rig.sim.set_hook(Some(Arc::new(move |call| {
            if call == slow_call && is_armed.swap(false, Ordering::Relaxed) {
                inside.wait();
                inside.wait();
            }
        })));
        thread::scope(|scope| {
            scope.spawn(|| {
                rig.cycle(64 * MIB, b);
                rig.trim(0).unwrap();
            });
            barrier.wait();
            rig.warm(KIB, a);
            barrier.wait();
        });
        rig.put(anchor, a);
        rig.finish();
    }
}
