//! Mapped pages, and the checker's pursuit of them through every mapping.

use millpond_core::driver::{DriverError, Page};
use millpond_core::sim::HazardKind::*;

use super::*;

/// Maps one page at the first two places of a reservation of four.
fn aliased(t: &Bench) -> (u64, Page) {
    let range = t.driver.reserve_addresses(4 * PAGE, 0).unwrap();
    let page = t.driver.create_page(PAGE).unwrap();
    t.driver.map_page(range, PAGE, page).unwrap();
    t.driver.map_page(range + PAGE, PAGE, page).unwrap();
    t.driver.grant_access(range, 2 * PAGE, 0).unwrap();
    (range, page)
}

#[test]
fn two_mappings_show_the_same_bytes_and_outlive_a_reset() {
    let t = Bench::new();
    let (range, _) = aliased(&t);
    // SAFETY: the simulator's mapped addresses are host memory.
    unsafe { (range as *mut u64).write_volatile(7) };
    t.sim.reset(t.sim.primary_context(0));
    // SAFETY: as above.
    assert_eq!(unsafe { ((range + PAGE) as *const u64).read_volatile() }, 7);
    assert_eq!(t.sim.outstanding().device_bytes, PAGE);
}

#[test]
fn overlap_and_reuse_are_seen_through_an_alias() {
    let t = Bench::new();
    let (range, _) = aliased(&t);
    t.cycle(range, t.a);
    t.cycle(range + PAGE, t.b);
    t.hand_out(range + 4096, 256, t.a);
    t.hand_out(range + PAGE + 4096, 256, t.a);
    t.expect(&[UnorderedReuse, Overlap]);
}

#[test]
fn an_unmap_needs_only_the_work_through_that_mapping_to_have_finished() {
    let t = Bench::new();
    let (range, page) = aliased(&t);
    t.cycle(range, t.a);
    let fence = t.fence(t.a);
    t.cycle(range + PAGE, t.a);
    t.driver.synchronize_event(fence).unwrap();
    t.driver.unmap_page(range, PAGE).unwrap();
    t.expect(&[]);
    t.driver.unmap_page(range + PAGE, PAGE).unwrap();
    t.driver.release_page(page).unwrap();
    t.expect(&[ReleasedInUse, ReleasedInUse]);
}

#[test]
fn a_block_needs_a_mapping_and_access_throughout() {
    let t = Bench::new();
    let (range, _) = aliased(&t);
    t.hand_out(range + 2 * PAGE - 256, 512, None);
    t.driver.map_page(range + 3 * PAGE, PAGE, t.driver.create_page(PAGE).unwrap()).unwrap();
    t.hand_out(range + 3 * PAGE, 512, None);
    t.hand_out(range, 512, None);
    let far = t.sim.create_stream(1);
    t.sim.read(far, range, 8, "peer");
    t.expect(&[Inaccessible; 3]);
    t.driver.grant_access(range, PAGE, 1).unwrap();
    t.sim.read(far, range, 8, "peer");
    t.expect(&[]);
}

#[test]
fn the_rules_of_mapping_are_enforced() {
    let t = Bench::new();
    let (range, page) = aliased(&t);
    let refusals = [
        t.driver.map_page(range, PAGE, page),
        t.driver.map_page(range + 4 * PAGE, PAGE, page),
        t.driver.map_page(range + 2 * PAGE + 4096, PAGE, page),
        t.driver.map_page(range + 2 * PAGE, 2 * PAGE, page),
        t.driver.grant_access(range, 3 * PAGE, 0),
        t.driver.unmap_page(range, 2 * PAGE),
        t.driver.release_page(page),
        t.driver.free_addresses(range, 4 * PAGE),
    ];
    assert!(refusals.iter().all(Result::is_err));
    t.expect(&[Misuse; 8]);
}

#[test]
fn abilities_can_be_taken_away() {
    let code = |error: DriverError| error.code();
    let driver = Simulator::builder().pages(false).build().driver(0);
    assert_eq!(driver.page_granularity().map_err(code), Err(DriverError::NOT_SUPPORTED));

    let driver =
        Simulator::builder().aliases(false).largest_reservation(2 * PAGE).build().driver(0);
    assert_eq!(
        driver.reserve_addresses(3 * PAGE, 0).map_err(code),
        Err(DriverError::OUT_OF_MEMORY)
    );
    let (range, page) = (driver.reserve_addresses(2 * PAGE, 0).unwrap(), driver.create_page(PAGE));
    driver.map_page(range, PAGE, page.unwrap()).unwrap();
    assert!(driver.map_page(range + PAGE, PAGE, page.unwrap()).is_err());
}
