//! What breaks a capture, and what a graph's memory may be used for.

use millpond_core::driver::{Capture, CaptureMode};
use millpond_core::sim::HazardKind::*;

use super::*;

const GLOBAL: CaptureMode = CaptureMode::GLOBAL;
const LOCAL: CaptureMode = CaptureMode::THREAD_LOCAL;
const RELAXED: CaptureMode = CaptureMode::RELAXED;

/// Whether `call`, made by `thread` in `thread_mode`, breaks thread 0's capture of stream A.
fn breaks(mode: CaptureMode, thread: u32, thread_mode: CaptureMode, call: Probe) -> bool {
    let t = Bench::new();
    let outside = t.fence(t.b);
    t.sim.act_as(0);
    t.sim.begin_capture(t.a, mode).unwrap();
    t.sim.act_as(thread);
    t.sim.set_current(Some(t.sim.primary_context(0)));
    t.sim.set_capture_mode(thread_mode);
    let succeeded = call(&t, outside);
    t.sim.act_as(0);
    assert_eq!(t.driver.capture(t.a) == Ok(Capture::Invalidated), !succeeded);
    assert_eq!(t.sim.end_capture(t.a).is_ok(), succeeded);
    !succeeded
}

type Probe = fn(&Bench, Event) -> bool;

#[test]
fn some_calls_break_a_capture_in_every_mode() {
    let calls: [Probe; 4] = [
        |t, _| t.driver.stream_id(t.a).is_ok(),
        |t, outside| t.driver.wait_event(t.a, outside).is_ok(),
        |t, event| t.driver.record_context(event, t.sim.primary_context(0)).is_ok(),
        |t, _| t.driver.synchronize_context().is_ok(),
    ];
    for call in calls {
        assert!([GLOBAL, LOCAL, RELAXED].iter().all(|&mode| breaks(mode, 1, RELAXED, call)));
    }
}

#[test]
fn unsafe_calls_break_a_capture_according_to_both_modes() {
    let calls: [Probe; 4] = [
        |t, _| t.driver.allocate(Memory::Device, MIB).is_ok(),
        |t, _| t.driver.allocate(Memory::Pinned, MIB).is_ok(),
        |t, _| t.driver.free(Memory::Device, t.base, MIB).is_ok(),
        |t, event| t.driver.query_event(event).is_ok(),
    ];
    for call in calls {
        assert!(breaks(GLOBAL, 1, GLOBAL, call) && breaks(LOCAL, 0, GLOBAL, call));
        assert!(!breaks(GLOBAL, 0, RELAXED, call) && !breaks(GLOBAL, 1, LOCAL, call));
        assert!(!breaks(LOCAL, 1, GLOBAL, call) && !breaks(RELAXED, 0, GLOBAL, call));
    }
}

#[test]
fn other_calls_leave_a_capture_alone() {
    let calls: [Probe; 6] = [
        |t, _| t.driver.stream_context(t.a).is_ok(),
        |t, _| t.driver.stream_id(t.b).and(t.driver.stream_id(Stream::LEGACY)).is_ok(),
        |t, event| t.driver.record_event(event, t.b).is_ok(),
        |t, event| t.driver.wait_event(t.b, event).is_ok(),
        |t, _| t.driver.create_event().is_ok(),
        |t, _| t.driver.create_page(PAGE).is_ok(),
    ];
    assert!(calls.into_iter().all(|call| !breaks(GLOBAL, 0, GLOBAL, call)));
}

#[test]
fn the_legacy_stream_is_untouchable_while_a_blocking_stream_captures() {
    let t = Bench::new();
    let blocking = t.sim.create_blocking_stream(0);
    t.sim.begin_capture(blocking, RELAXED).unwrap();
    assert_eq!(t.driver.capture(Stream::LEGACY), Ok(Capture::Implicit));
    assert_eq!(t.sim.broken_captures(), 0);
    assert!(t.driver.stream_id(Stream::LEGACY).is_err());
    assert_eq!(t.sim.end_capture(blocking).unwrap_err().call(), "stream_id");
    assert_eq!(t.sim.broken_captures(), 1);
}

#[test]
fn a_fork_shares_the_capture_and_must_be_joined() {
    let t = Bench::new();
    for joined in [false, true] {
        t.sim.begin_capture(t.a, GLOBAL).unwrap();
        t.sim.order(t.a, t.b);
        assert_eq!(t.driver.capture(t.b), t.driver.capture(t.a));
        t.sim.launch(t.b);
        if joined {
            t.sim.order(t.b, t.a);
        }
        assert_eq!(t.sim.end_capture(t.a).is_ok(), joined);
        assert_eq!(t.driver.capture(t.b), Ok(Capture::None));
    }
}

#[test]
fn a_capture_reuses_its_own_blocks_on_the_same_branch_only() {
    let t = Bench::new();
    t.sim.begin_capture(t.a, GLOBAL).unwrap();
    t.sim.order(t.a, t.b);
    t.cycle(t.base, t.a);
    t.cycle(t.base, t.a);
    t.expect(&[]);
    t.cycle(t.base, t.b);
    t.expect(&[HeldByGraph]);
}

#[test]
fn a_capture_gets_no_memory_with_work_pending_even_on_its_own_stream() {
    let t = Bench::new();
    t.cycle(t.base, t.a);
    t.sim.begin_capture(t.a, GLOBAL).unwrap();
    t.cycle(t.base, t.a);
    t.expect(&[PendingInCapture]);
}

#[test]
fn a_graph_holds_its_memory_until_its_last_launch_has_ended() {
    let t = Bench::new();
    t.sim.begin_capture(t.a, GLOBAL).unwrap();
    for address in (t.base..).step_by(1024).take(3) {
        t.hand_out(address, 1024, t.a);
        t.sim.write(t.a, address, 1024, "temporary");
        t.free_on(address, t.a);
    }
    let executable = t.sim.end_capture(t.a).unwrap().instantiate();
    t.sim.synchronize();
    t.cycle(t.base + 2048, t.a);
    t.expect(&[HeldByGraph]);

    t.sim.hold(t.b);
    executable.launch(t.b);
    t.expect(&[UseAfterFree]);
    drop(executable);
    t.cycle(t.base, t.a);
    t.expect(&[HeldByGraph]);
    t.sim.release(t.b);
    t.cycle(t.base + 1024, t.a);
    t.expect(&[]);
}

#[test]
fn an_older_block_freed_in_a_capture_waits_for_the_graph_and_for_outside_work() {
    let t = Bench::new();
    let blocks = [0, 1024, 2048].map(|offset| t.base + offset);
    blocks.iter().for_each(|&address| t.hand_out(address, 1024, t.a));
    t.sim.begin_capture(t.a, GLOBAL).unwrap();
    blocks.iter().for_each(|&address| t.free_on(address, t.a));
    t.cycle(blocks[0], t.a);
    drop(t.sim.end_capture(t.a).unwrap());
    t.cycle(blocks[1], t.b);
    t.expect(&[HeldByGraph, UnorderedReuse]);
    t.sim.synchronize_stream(t.a);
    t.cycle(blocks[2], t.b);
    t.expect(&[]);
}

#[test]
fn branches_race_and_a_launch_finds_its_input_freed() {
    let t = Bench::new();
    t.hand_out(t.base, 1024, None);
    t.sim.begin_capture(t.a, GLOBAL).unwrap();
    t.sim.order(t.a, t.b);
    t.sim.write(t.a, t.base, 8, "left");
    t.sim.read(t.b, t.base, 8, "right");
    t.sim.order(t.b, t.a);
    t.expect(&[Race]);

    let executable = t.sim.end_capture(t.a).unwrap().instantiate();
    executable.launch(t.b);
    executable.launch(t.a);
    t.free_on(t.base, t.a);
    t.hand_out(t.base, 1024, t.a);
    t.expect(&[]);
    executable.launch(t.a);
    t.expect(&[UseAfterFree; 2]);
}
