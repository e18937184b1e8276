//! The rules for handing memory out and giving it back.

use millpond_core::sim::HazardKind::*;

use super::*;

#[test]
fn live_blocks_may_touch_but_not_overlap() {
    let t = Bench::new();
    t.hand_out(t.base, 1024, t.a);
    t.hand_out(t.base + 1024, 1024, t.a);
    t.expect(&[]);
    t.hand_out(t.base + 2047, 1, t.a);
    t.expect(&[Overlap]);
}

#[test]
fn only_the_freeing_stream_may_reuse_at_once_even_when_the_work_has_run() {
    let t = Bench::new();
    t.cycle(t.base, t.a);
    t.cycle(t.base, t.a);
    t.expect(&[]);
    assert!(t.sim.is_idle(t.a));
    t.cycle(t.base + 512, t.b);
    let text = t.expect(&[UnorderedReuse]);
    assert!(text.contains(&format!("{:#x}", t.a.raw())), "{text}");
    assert!(text.contains(&format!("{:#x}", t.b.raw())), "{text}");
}

#[test]
fn a_fence_counts_once_it_has_been_seen_complete_or_waited_for() {
    let t = Bench::new();
    t.sim.hold(t.a);
    (0..3).for_each(|block| t.cycle(t.base + 1024 * block, t.a));
    let fence = t.fence(t.a);
    assert_eq!(t.driver.query_event(fence), Ok(false));
    t.cycle(t.base, t.b);
    t.expect(&[UnorderedReuse]);

    t.driver.wait_event(t.b, fence).unwrap();
    t.cycle(t.base + 1024, t.b);
    t.sim.release(t.a);
    assert_eq!(t.driver.query_event(fence), Ok(true));
    t.hand_out(t.base + 2048, 1024, None);
    t.expect(&[]);
}

#[test]
fn a_fence_recorded_before_the_free_does_not_cover_it() {
    let t = Bench::new();
    t.hand_out(t.base, 1024, t.a);
    let early = t.fence(t.a);
    t.free_on(t.base, t.a);
    t.driver.synchronize_event(early).unwrap();
    t.cycle(t.base, t.b);
    t.expect(&[UnorderedReuse]);
}

#[test]
fn order_passes_through_streams_and_contexts() {
    let t = Bench::new();
    let far = t.sim.create_stream(1);
    t.hand_out(t.base, 1024, t.a);
    t.free_on(t.base, far);
    t.sim.order(far, t.b);
    t.driver.synchronize_context().unwrap();
    t.cycle(t.base, t.a);
    t.expect(&[]);
}

#[test]
fn a_recycled_handle_is_a_stranger_until_the_context_is_fenced() {
    let t = Bench::new();
    t.sim.hold(t.a);
    t.cycle(t.base, t.a);
    t.cycle(t.base + 1024, t.a);
    t.sim.destroy_stream(t.a);
    assert_eq!(t.sim.create_stream(0), t.a);
    t.cycle(t.base, t.a);
    t.expect(&[UnorderedReuse]);

    let event = t.driver.create_event().unwrap();
    t.driver.record_context(event, t.sim.primary_context(0)).unwrap();
    assert_eq!(t.driver.query_event(event), Ok(false));
    t.driver.wait_event(t.b, event).unwrap();
    t.cycle(t.base + 1024, t.b);
    t.expect(&[]);
}

#[test]
fn a_declared_use_holds_back_even_the_freeing_stream() {
    let t = Bench::new();
    t.hand_out(t.base, 1024, t.a);
    t.driver.observe(BlockEvent::Used { address: t.base, stream: t.b });
    t.free_on(t.base, t.a);
    t.cycle(t.base, t.a);
    assert!(t.expect(&[UnorderedReuse]).contains("declared use"));
}

#[test]
fn a_fence_during_the_call_that_declares_a_use_covers_it() {
    let t = Bench::new();
    t.sim.act_as(0);
    t.hand_out(t.base, 1024, t.a);
    t.driver.capture(t.b).unwrap();
    t.sim.act_as(1);
    t.sim.synchronize_stream(t.b);
    t.sim.act_as(0);
    t.driver.observe(BlockEvent::Used { address: t.base, stream: t.b });
    t.free_on(t.base, t.a);
    t.cycle(t.base, t.a);
    t.expect(&[]);
}

#[test]
fn a_free_on_another_threads_origin_comes_after_both_threads() {
    for waiting_thread in [1, 2] {
        let t = Bench::new();
        t.sim.act_as(1);
        t.hand_out(t.base, 1024, Stream::PER_THREAD);
        t.sim.act_as(2);
        t.take_back(t.base, FreedAfter::Origin(Stream::PER_THREAD));
        t.sim.act_as(waiting_thread);
        t.cycle(t.base, Stream::PER_THREAD);
        t.expect(&[UnorderedReuse]);
    }
}

#[test]
fn a_free_after_everything_needs_the_whole_context() {
    let t = Bench::new();
    for address in [t.base, t.base + 1024] {
        t.hand_out(address, 1024, None);
        t.take_back(address, FreedAfter::Everything);
    }
    t.sim.synchronize_stream(t.a);
    t.cycle(t.base, t.a);
    t.expect(&[UnorderedReuse]);
    t.driver.synchronize_context().unwrap();
    t.cycle(t.base + 1024, t.a);
    t.expect(&[]);
}

#[test]
fn pinned_and_streamless_blocks_need_finished_work() {
    let t = Bench::new();
    let address = t.driver.allocate(Memory::Pinned, 1024).unwrap();
    for _ in 0..2 {
        let (stream, memory) = (Some(t.a), Memory::Pinned);
        t.driver.observe(BlockEvent::Allocated { address, bytes: 1024, stream, memory });
        t.free_on(address, t.a);
    }
    t.cycle(t.base, t.a);
    t.hand_out(t.base, 1024, None);
    t.expect(&[UnorderedReuse, UnorderedReuse]);
}

#[test]
fn a_plain_free_is_no_barrier_but_a_free_in_use_waits() {
    let t = Bench::new();
    let [second, third] = [(); 2].map(|()| t.driver.allocate(Memory::Device, MIB).unwrap());
    [t.base, second, third].into_iter().for_each(|address| t.cycle(address, t.a));
    t.driver.free_in_use(Memory::Device, third, MIB).unwrap();
    t.expect(&[]);
    t.driver.free(Memory::Device, second, MIB).unwrap();
    t.cycle(t.base, t.b);
    t.expect(&[ReleasedInUse, UnorderedReuse]);
}

#[test]
fn no_free_may_take_a_live_block() {
    let t = Bench::new();
    t.hand_out(t.base, 1024, None);
    t.driver.free_in_use(Memory::Device, t.base, MIB).unwrap();
    t.expect(&[ReleasedInUse]);
}

#[test]
fn a_block_lies_in_one_allocation_of_its_own_context() {
    let t = Bench::new();
    t.hand_out(t.base + MIB - 256, 512, t.a);
    t.sim.set_current(Some(t.sim.primary_context(1)));
    t.hand_out(t.driver.allocate(Memory::Device, MIB).unwrap(), 512, t.a);
    t.free_on(t.base, t.a);
    t.expect(&[Inaccessible, WrongContext, Misuse]);
}

#[test]
fn the_pools_memory_comes_and_goes_in_stream_order() {
    let t = Bench::new();
    let [own, other] = [(); 2].map(|()| t.driver.pool_allocate(1024, t.a).unwrap());
    t.cycle(own, t.a);
    t.driver.pool_free(own, t.a).unwrap();
    t.expect(&[]);
    t.cycle(other, t.b);
    t.driver.pool_free(other, t.a).unwrap();
    t.expect(&[UnorderedReuse, ReleasedInUse]);
    assert_eq!(t.sim.outstanding().allocations, 1);
}

#[test]
fn short_lived_streams_and_threads_leave_nothing_behind() {
    let t = Bench::new();
    let mut previous = t.sim.record(t.a);
    for _ in 0..100_000 {
        let stream = t.sim.create_stream(0);
        t.sim.wait(stream, &previous);
        t.cycle(t.base, stream);
        previous = t.sim.record(stream);
        t.sim.destroy_stream(stream);
    }
    for _ in 0..300 {
        let sim = t.sim.clone();
        std::thread::spawn(move || sim.launch(Stream::PER_THREAD)).join().unwrap();
    }
    t.expect(&[]);
    assert!(t.sim.footprint() < 200, "{}", t.sim.footprint());
}

#[test]
fn every_hazard_is_counted_and_the_first_hundred_are_kept() {
    let t = Bench::new();
    (0..150).for_each(|_| t.free_on(t.base, t.a));
    assert_eq!((t.sim.hazard_count(), t.sim.hazards().len()), (150, 100));
    let sim = std::panic::AssertUnwindSafe(&t.sim);
    assert!(std::panic::catch_unwind(|| sim.assert_clean()).is_err());
}
