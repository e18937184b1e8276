use std::thread;

use millpond_core::buffer::{DeviceBuffer, DeviceVec};
use millpond_core::driver::CaptureMode;
use millpond_core::sim::{Outstanding, Simulator};
use millpond_core::{Error, Stream};

use crate::child::in_child;
use crate::{MIB, pattern, pool_on};

#[test]
fn an_upload_needs_neither_its_source_nor_its_stream_nor_a_wait() {
    for options in ["", "policy=async", "policy=direct"] {
        let sim = Simulator::new();
        let (pool, busy) = (pool_on(&sim, options), sim.create_stream(0));
        sim.hold(busy);
        sim.launch(busy);
        sim.set_lag(1000);

        let mut source = pattern(MIB);
        let upload = pool.upload(&source).unwrap();
        source.fill(0);
        let buffer = DeviceBuffer::from_upload(upload, &busy).unwrap();
        sim.read(busy, buffer.address(), MIB as _, "kernel");
        assert!(!sim.is_idle(busy), "{options}: the host waited for unrelated work");
        assert!(buffer.to_vec().unwrap() == pattern(MIB));
        sim.assert_clean();
    }
}

#[test]
fn a_stream_that_skips_the_wait_is_caught() {
    let sim = Simulator::new();
    let (pool, stream) = (pool_on(&sim, ""), sim.create_stream(0));
    let upload = pool.upload(&[1_u8; 64]).unwrap();
    sim.read(stream, upload.address(), 64, "kernel");
    assert_eq!(sim.take_hazards().len(), 1);
}

#[test]
fn large_and_many_transfers_share_bounded_staging() {
    let sim = Simulator::new();
    let (pool, stream) = (pool_on(&sim, ""), sim.create_stream(0));
    sim.set_lag(1000);
    let sources = [1, 300, 2 * MIB - 1, 2 * MIB, 21 * MIB + 5, 77].map(pattern);
    let buffers =
        sources.each_ref().map(|data| DeviceBuffer::from_host(&pool, data, &stream).unwrap());
    for (buffer, source) in buffers.iter().zip(&sources) {
        assert!(buffer.to_vec().unwrap() == *source, "{} bytes", source.len());
    }
    assert_eq!(sim.outstanding().pinned_bytes, 8 << 20);
    pool.trim(0).unwrap();
    assert_eq!(sim.outstanding().pinned_bytes, 0);
    sim.assert_clean();
}

#[test]
fn threads_transfer_side_by_side() {
    let sim = Simulator::new();
    let pool = pool_on(&sim, "");
    thread::scope(|scope| {
        for seed in 0..8_u32 {
            let (pool, stream) = (&pool, sim.create_stream(0));
            scope.spawn(move || {
                for round in 0..20 {
                    let data = vec![seed * 100 + round; 50_000];
                    assert!(
                        DeviceVec::from_host(pool, &data, &stream).unwrap().to_vec().unwrap()
                            == data
                    );
                }
            });
        }
    });
    assert!(sim.outstanding().pinned_bytes <= 32 << 20);
    sim.assert_clean();
}

#[test]
fn an_upload_into_existing_memory_keeps_stream_order() {
    // With a bounce; too large for one; and with no room for one.
    for (options, bytes, waits) in
        [("", MIB, false), ("", 17 * MIB, true), ("limit=4MiB", 4 * MIB, true)]
    {
        let sim = Simulator::new();
        let (pool, stream) = (pool_on(&sim, options), sim.create_stream(0));
        let mut buffer = DeviceBuffer::new(&pool, bytes, &stream).unwrap();
        sim.hold(stream);
        sim.read(stream, buffer.address(), bytes as _, "earlier kernel");
        let earlier = sim.record(stream);
        buffer.copy_from_host(&pattern(bytes)).unwrap();
        sim.read(stream, buffer.address(), bytes as _, "later kernel");
        assert_eq!(sim.query(&earlier), waits, "{options} {bytes}");
        assert!(buffer.to_vec().unwrap() == pattern(bytes));
        sim.assert_clean();
    }
}

#[test]
fn uploads_leave_a_capture_intact_and_downloads_refuse_it() {
    let sim = Simulator::new();
    let (pool, stream) = (pool_on(&sim, ""), sim.create_stream(0));
    let mut output = DeviceVec::<u32>::new(&pool, 4, &stream).unwrap();

    sim.begin_capture(stream, CaptureMode::GLOBAL).unwrap();
    let input = DeviceVec::from_host(&pool, &[1_u32, 2], &stream).unwrap();
    output.slice_mut(..2).unwrap().copy_from(&input).unwrap();
    output.slice_mut(2..).unwrap().copy_from_host(&[3, 4]).unwrap();
    assert!(
        matches!(output.to_vec(), Err(Error::InvalidArgument(why)) if why.contains("captured"))
    );
    drop(input);
    let graph = sim.end_capture(stream).unwrap().instantiate();

    for _ in 0..2 {
        output.copy_from_host(&[9; 4]).unwrap();
        graph.launch(stream);
        assert_eq!(output.to_vec().unwrap(), [1, 2, 3, 4]);
    }
    sim.assert_clean();
}

#[test]
fn transfers_start_afresh_after_a_reset() {
    let sim = Simulator::new();
    let pool = pool_on(&sim, "");
    let stale = pool.upload(&[1_u8; 10]).unwrap();
    sim.reset(pool.context());
    let fresh = DeviceVec::from_host(&pool, &[5_u8, 6], &Stream::LEGACY).unwrap();
    drop(stale);
    assert_eq!(fresh.to_vec().unwrap(), [5, 6]);
    sim.assert_clean();
}

#[test]
fn a_failure_of_any_driver_call_gives_an_error_or_the_right_data_and_loses_no_memory() {
    // Alone, to keep the reports of the failures out of the test run's output.
    in_child(&[], fail_each_call_in_turn);
}

fn fail_each_call_in_turn() {
    for nth in 0.. {
        let sim = Simulator::new();
        let (pool, streams) = (pool_on(&sim, ""), [0, 0].map(|device| sim.create_stream(device)));
        sim.fail_nth(None, nth, 999);
        let round_trip = || {
            let mut vector = DeviceVec::from_host(&pool, &[1_u16, 2], &streams[0])?;
            vector.view().read_on(&streams[1], |at| sim.read(streams[1], at, 4, "kernel"))?;
            vector.slice_mut(1..)?.copy_from_host(&[3])?;
            vector.reserve(100)?;
            vector.to_vec()
        };
        if let Ok(data) = round_trip() {
            assert_eq!(data, [1, 3]);
        }
        let was_injected = sim.injected_faults() > 0;
        sim.clear_faults();
        assert_eq!(round_trip(), Ok(vec![1, 3]), "after failing call {nth}");
        assert_eq!(pool.stats().unwrap().live_blocks, 0, "after failing call {nth}");
        drop(pool);
        let Outstanding { device_bytes, pinned_bytes, .. } = sim.outstanding();
        assert_eq!((device_bytes, pinned_bytes), (0, 0), "after failing call {nth}");
        assert!(sim.hazards().is_empty(), "after failing call {nth}: {}", sim.hazards()[0]);
        if !was_injected {
            return assert!(nth > 20);
        }
    }
}
