//! What the random programs have found, each reduced to its cause.

use millpond_core::driver::CaptureMode;
use millpond_core::sim::{SimDriver, Simulator};
use millpond_core::{Allocator, Backing, Config, Stream};

use crate::machine::{self, Harness};

const MIB: usize = 1 << 20;

fn cycle(allocator: &Allocator<SimDriver>, bytes: usize, stream: Stream) {
    let block = allocator.allocate(bytes, stream).unwrap();
    // SAFETY: nothing else has seen the block.
    unsafe { allocator.free(block, stream) }.unwrap();
}

#[test]
fn per_thread_branches_stay_apart_when_the_driver_cannot_name_threads() {
    let sim = Simulator::builder().thread_serials(false).build();
    let allocator = Allocator::new(sim.driver(0), &Config::new()).unwrap();
    sim.act_as(0);
    sim.begin_capture(Stream::PER_THREAD, CaptureMode::RELAXED).unwrap();
    let fork = sim.record(Stream::PER_THREAD);
    sim.act_as(1);
    sim.wait(Stream::PER_THREAD, &fork);
    cycle(&allocator, 4 * MIB, Stream::PER_THREAD);
    sim.act_as(0);
    cycle(&allocator, 4 * MIB, Stream::PER_THREAD);
    sim.assert_clean();
}

#[test]
fn every_page_can_be_given_back_at_a_fixed_capacity() {
    let sim = Simulator::builder().real_memory(false).build();
    let config = Config::new().backing(Backing::Expandable).capacity(8);
    let allocator = Allocator::new(sim.driver(0), &config).unwrap();
    let blocks: Vec<_> =
        (0..100).map_while(|_| allocator.allocate(24 * MIB, Stream::LEGACY).ok()).collect();
    for block in blocks {
        // SAFETY: nothing has used the block.
        unsafe { allocator.free(block, Stream::LEGACY) }.unwrap();
    }
    allocator.trim(0).unwrap();
    assert_eq!(sim.outstanding().device_bytes, 0);
}

#[test]
fn the_whole_card_is_served_when_a_page_is_partly_clean_and_partly_pending() {
    let program = [
        1, 55, 22, 0, 119, 214, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 37, 77, 193, 101, 12, 94, 231, 22,
        65, 205, 229, 124, 10, 207, 157, 138, 44, 240, 62, 139, 24, 102, 202, 222, 86, 30, 76, 77,
        91, 90, 59, 152, 103, 38, 47, 219, 112, 170, 138, 119, 243, 175, 231, 19, 30, 58, 126, 233,
        121, 14, 78, 76, 112, 150, 77, 230, 163, 214, 227, 225, 105, 164, 133, 56, 10, 207, 245,
        135,
    ];
    machine::run(&program, Harness::default());
}

#[test]
fn the_whole_limit_is_served_when_old_mappings_stand_in_every_run_of_addresses() {
    let program = [
        1, 59, 0, 0, 90, 162, 0, 0, 217, 0, 0, 0, 0, 0, 0, 0, 155, 54, 126, 89, 159, 143, 254, 77,
        151, 86, 83, 90, 150, 247, 201, 52, 151, 245, 238, 211, 159, 60, 236, 190, 156, 208, 111,
        198, 153, 199, 150, 117, 153, 227, 151, 105, 63, 198, 144, 34, 50, 165, 150, 253, 120, 177,
        69, 99, 159, 102, 254, 114, 60, 155, 248, 193, 241, 133, 184, 224, 165, 230, 214, 28, 26,
        161, 203, 113, 134, 137, 21, 143, 114, 105, 171, 247, 172, 151, 67, 142, 112, 154, 2, 0,
        63, 228, 220, 238, 152, 62, 190, 85, 122, 129, 239, 152, 150, 21, 46, 152, 221, 120, 250,
        41,
    ];
    machine::run(&program, Harness::default());
}

#[test]
fn a_request_ends_when_its_only_aligned_address_is_a_pointer_from_before_a_reset() {
    let program = [
        0, 162, 149, 0, 0, 0, 0, 54, 0, 0, 0, 67, 0, 0, 0, 0, 30, 227, 124, 223, 24, 13, 200, 72,
        239, 103, 240, 43, 52, 142, 78, 238,
    ];
    machine::run(&program, Harness::default());
}

#[test]
fn a_pinned_block_waits_for_its_origins_context_after_that_lane_has_been_retired() {
    let program = [
        7, 0, 0, 45, 0, 0, 0, 0, 0, 0, 0, 0, 0, 145, 0, 0, 69, 42, 145, 202, 15, 128, 170, 180, 69,
        157, 12, 244, 198, 61, 34, 178, 126, 76, 196, 55, 112, 8, 34, 239, 16, 223, 24, 192, 215,
        199, 178, 20, 204, 196, 39, 178, 141, 34, 64, 166, 127, 160, 149, 86, 113, 34, 73, 6,
    ];
    machine::run(&program, Harness::default());
}

#[test]
fn a_pointer_from_before_a_reset_outlives_a_free_that_fails() {
    let program = [
        0, 0, 0, 255, 0, 0, 0, 71, 0, 71, 0, 71, 0, 0, 0, 0, 0, 108, 71, 71, 71, 71, 71, 71, 71,
        71, 71, 71, 71, 71, 71, 71, 71, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0,
        0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 238, 238, 238, 46, 238, 238, 238, 238, 238, 236, 238,
        248, 248, 248, 0, 7, 217, 217, 217, 217, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0,
        0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 217, 0, 0, 0, 0, 0, 248, 248, 248, 248, 248, 248, 248,
        248, 248, 248, 248, 248, 248, 248, 120, 248, 248, 248, 248, 248, 248, 248, 248, 238, 238,
        238, 238, 0, 0, 0, 0, 238, 238, 46, 238, 0, 0, 0, 0, 248, 238, 238, 238,
    ];
    machine::run(&program, Harness::default());
}
