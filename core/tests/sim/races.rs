//! The race checker, as a user's test sees it.

use millpond_core::sim::HazardKind::*;

use super::*;

#[test]
fn a_default_stream_copy_races_with_a_non_blocking_stream_only() {
    let t = Bench::new();
    t.hand_out(t.base, 1024, None);
    t.sim.write(Stream::LEGACY, t.base, 1024, "upload");
    t.sim.read(t.sim.create_blocking_stream(0), t.base, 1024, "patient");
    t.sim.read(Stream::PER_THREAD, t.base, 1024, "also patient");
    t.sim.write(Stream::LEGACY, t.base, 1024, "second upload");
    t.expect(&[]);
    t.sim.read(t.a, t.base + 1000, 8, "kernel");
    let text = t.expect(&[Race]);
    assert!(text.contains("\"kernel\"") && text.contains("\"second upload\""), "{text}");
}

#[test]
fn blocking_streams_are_ordered_only_through_the_legacy_stream() {
    let t = Bench::new();
    let [first, second] = [(); 2].map(|()| t.sim.create_blocking_stream(0));
    t.sim.write(first, t.base, 16, "first");
    t.sim.read(second, t.base, 8, "early");
    t.expect(&[Race]);
    t.sim.launch(Stream::LEGACY);
    t.sim.read(second, t.base + 8, 8, "late");
    t.expect(&[]);
}

#[test]
fn reads_share_and_a_write_must_follow_every_one() {
    let t = Bench::new();
    t.sim.read(t.a, t.base, 64, "left");
    t.sim.read(t.b, t.base, 64, "right");
    t.sim.write(t.b, t.base + 64, 64, "beside");
    t.expect(&[]);
    t.sim.write(t.b, t.base, 64, "over");
    assert!(t.expect(&[Race]).contains("\"left\""));
}

#[test]
fn the_host_needs_a_wait_or_a_true_query() {
    let t = Bench::new();
    t.sim.read(t.a, t.base, 64, "copy");
    t.sim.host_read(t.base, 64, "look");
    t.expect(&[]);
    t.sim.host_write(t.base, 64, "refill");
    assert!(t.expect(&[Race]).contains("the host"));
    assert!(t.sim.query(&t.sim.record(t.a)));
    t.sim.host_write(t.base, 64, "refill");
    t.sim.write(t.b, t.base, 64, "next");
    t.expect(&[]);
}

#[test]
fn an_access_must_follow_the_allocation() {
    let t = Bench::new();
    t.hand_out(t.base, 1024, t.a);
    t.sim.read(t.b, t.base, 8, "eager");
    assert!(t.expect(&[Race]).contains("the allocation"));
}

#[test]
fn an_access_outside_a_live_block_is_a_use_after_free() {
    let t = Bench::new();
    t.hand_out(t.base + 1024, 100, t.a);
    t.sim.write(t.a, t.base + 1024, 101, "overrun");
    t.expect(&[UseAfterFree]);
    t.cycle(t.base, t.a);
    t.sim.read(t.a, t.base, 8, "late");
    let text = t.expect(&[UseAfterFree]);
    assert!(text.contains("\"late\"") && text.contains("the free on stream"), "{text}");

    let gone = t.driver.allocate(Memory::Device, MIB).unwrap();
    t.driver.free(Memory::Device, gone, MIB).unwrap();
    t.sim.host_read(gone, 8, "very late");
    t.expect(&[UseAfterFree]);
}

#[test]
fn a_free_must_follow_each_use_that_was_not_declared() {
    let t = Bench::new();
    for (address, declared) in [(t.base, true), (t.base + 1024, false)] {
        t.hand_out(address, 1024, None);
        t.sim.read(t.b, address, 8, "elsewhere");
        if declared {
            t.driver.observe(BlockEvent::Used { address, stream: t.b });
        }
        t.free_on(address, t.a);
        t.expect(if declared { &[] } else { &[UseAfterFree] });
    }
}

#[test]
fn a_free_that_overtakes_its_allocation_shows_as_a_race_between_the_users() {
    let t = Bench::new();
    t.hand_out(t.base, 1024, t.a);
    t.sim.write(t.a, t.base, 1024, "first user");
    t.free_on(t.base, t.a);
    t.hand_out(t.base, 1024, t.a);
    t.free_on(t.base, t.b);
    t.hand_out(t.base, 1024, t.b);
    t.sim.write(t.b, t.base, 1024, "third user");
    assert!(t.expect(&[Race]).contains("first user"));
}
