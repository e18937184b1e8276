//! The policies other than the cache, and the cap on idle bytes.

use millpond_core::sim::Call;
use millpond_core::{Config, Policy};

use crate::rig::{KIB, MIB, Rig, both_backings, limited};

#[test]
fn direct_makes_one_exact_driver_allocation_a_block_and_returns_it_after_its_work() {
    let rig = Rig::new(&Config::new().policy(Policy::Direct));
    let stream = rig.busy_stream();
    let blocks = [rig.get(1_001, stream), rig.get(1_001, stream)];
    assert_eq!((rig.totals().reserved_bytes, rig.sim.outstanding().allocations), (2_002, 2));
    blocks.into_iter().for_each(|block| rig.put(block, stream));
    assert_eq!(rig.sim.outstanding().allocations, 0);
    assert!(rig.totals().host_waits >= 2);
    rig.finish();
}

#[test]
fn async_goes_to_cudas_pool_and_keeps_the_limit_and_declared_uses() {
    let rig = Rig::new(&limited(8 * MIB).policy(Policy::Async));
    let (a, b) = (rig.stream(), rig.busy_stream());
    rig.cycle(8 * MIB, a);
    assert_eq!((rig.sim.calls(Call::PoolAllocate), rig.sim.calls(Call::PoolFree)), (1, 1));
    let block = rig.get(8 * MIB, a);
    assert_eq!(rig.totals().live_bytes, 8 * MIB as u64);
    rig.refusal(KIB, a);
    rig.declare_use(block, b).unwrap();
    rig.put(block, a);
    assert_eq!((rig.totals().waiting_bytes, rig.sim.calls(Call::PoolFree)), (8 * MIB as u64, 1));
    rig.cycle(8 * MIB, a);
    assert_eq!(rig.sim.calls(Call::Allocate), 0);
    rig.finish();
}

#[test]
fn keep_caps_the_idle_bytes_bins_included_and_still_allows_hits() {
    for config in both_backings(limited(1024 * MIB).keep(8 * MIB as u64)) {
        let rig = Rig::new(&config);
        let stream = rig.stream();
        rig.warm(100 * KIB, stream);
        let blocks: Vec<_> = (1..20).map(|step| rig.get(step * 2 * MIB, stream)).collect();
        for block in blocks {
            rig.put(block, stream);
            let stats = rig.totals();
            assert!(stats.reserved_bytes - stats.live_bytes <= 8 * MIB as u64, "{stats:?}");
        }
        rig.set_keep(Some(0)).unwrap();
        assert_eq!(rig.totals().reserved_bytes, 0);
        rig.finish();
    }
}
