use std::sync::{Arc, Barrier};
use std::thread;

use millpond_core::buffer::DeviceVec;
use millpond_core::sim::{Call, Simulator};
use millpond_core::{Error, Limit, Memory, Options, Pool, PoolError, Stream};

use crate::MIB;
use crate::child::in_child;

const ON_SIM: &[(&str, &str)] = &[("MILLPOND_OPTIONS", "driver=sim")];

/// Runs `test` in a fork, which then exits as a program does, and checks that it passed.
pub fn in_fork(test: impl FnOnce()) {
    // SAFETY: the child runs only `test` and exits; the parent waits for it.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(60);
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(test));
            libc::exit(outcome.is_err().into());
        }
        let mut status = -1;
        libc::waitpid(child, &mut status, 0);
        assert_eq!(status, 0, "the forked child failed or hung");
    }
}

#[test]
fn there_is_one_default_for_each_context_and_one_pinned() {
    in_child(ON_SIM, || {
        let sim = Simulator::shared();
        let racers: Vec<_> =
            (0..8).map(|_| thread::spawn(|| Pool::default_for(1).unwrap())).collect();
        let second = Pool::default_for_stream(sim.create_stream(1)).unwrap();
        racers.into_iter().for_each(|racer| assert_eq!(racer.join().unwrap(), second));
        assert_eq!(Pool::default_current().unwrap(), Pool::default_for(0).unwrap());

        let own = sim.create_context(1);
        sim.set_current(Some(own));
        assert_eq!(Pool::current_device(), Ok(1));
        assert_eq!(Pool::default_for_stream(Stream::PER_THREAD).unwrap().context(), own);
        assert_eq!(Pool::default_for(1).unwrap(), second);
        assert_eq!(Pool::existing_defaults().count(), 3);

        let pinned = Pool::default_pinned().unwrap();
        assert_eq!((pinned.memory(), pinned.context()), (Memory::Pinned, sim.primary_context(1)));
        assert!(matches!(Pool::default_for(2), Err(PoolError::NoSuchDevice { .. })));
    });
}

#[test]
fn a_default_survives_any_number_of_drops() {
    in_child(ON_SIM, || {
        let pool = Pool::default_for(0).unwrap();
        let address = pool.allocate(MIB, Stream::LEGACY).unwrap();
        // SAFETY: a default may be dropped any number of times, and the block is unused.
        unsafe {
            (0..3).for_each(|_| drop(Pool::from_raw(pool.as_raw())));
            pool.free(address, Stream::LEGACY).unwrap();
        }
    });
}

#[test]
fn the_environment_is_laid_over_what_code_configured_before_first_use() {
    in_child(&[("MILLPOND_OPTIONS", "limit=64MiB,pinned_limit=32MiB")], || {
        Pool::configure_defaults(&"driver=sim,limit=1GiB,device=1".parse().unwrap()).unwrap();
        let limit = |pool: &Pool| pool.stats().unwrap().limit_bytes;
        assert_eq!(limit(Pool::default_current().unwrap()), Some(64 << 20));
        assert_eq!(Pool::default_current().unwrap().device(), 1);
        assert_eq!(limit(Pool::default_pinned().unwrap()), Some(32 << 20));
        assert_eq!(limit(&Pool::new(&"driver=sim".parse().unwrap()).unwrap()), None);

        let late = Pool::configure_defaults(&Options::new().limit(Limit::Bytes(1))).unwrap_err();
        assert!(late.to_string().contains("already in use"), "{late}");
    });
}

#[test]
fn device_settings_do_not_reach_the_pinned_default() {
    in_child(&[("MILLPOND_OPTIONS", "driver=sim,limit=2MiB,backing=expandable")], || {
        Pool::default_pinned().unwrap().allocate(8 * MIB, Stream::LEGACY).unwrap();
        assert!(Pool::configure_defaults(&Options::new().memory(Memory::Pinned)).is_err());
    });
}

#[test]
fn a_bad_variable_is_named_in_the_error() {
    in_child(&[("MILLPOND_OPTIONS", "driver=sim,limt=1")], || {
        let message = Pool::allocate_async(1, Stream::LEGACY).unwrap_err().to_string();
        assert!(message.starts_with("MILLPOND_OPTIONS: unknown option 'limt'"), "{message}");
    });
}

#[test]
fn the_twins_follow_the_stream_and_free_to_the_owner() {
    in_child(ON_SIM, || {
        let sim = Simulator::shared();
        let streams = [0, 1].map(|device| sim.create_stream(device));
        let blocks = streams.map(|stream| Pool::allocate_async(MIB, stream).unwrap());
        let live = || [0, 1].map(|n| Pool::default_for(n).unwrap().stats().unwrap().live_blocks);
        assert_eq!(live(), [1, 1]);
        sim.synchronize();
        // SAFETY: no work uses the blocks.
        unsafe {
            Pool::free_async(blocks[1], streams[0]).unwrap();
            assert_eq!(live(), [1, 0]);
            assert_eq!(
                Pool::free_async(blocks[1], streams[0]),
                Err(Error::DoubleFree(blocks[1]).into())
            );
            assert_eq!(Pool::free_async(256, streams[0]), Err(Error::UnknownPointer(256).into()));
            Pool::free_async(0, streams[0]).unwrap();
            Pool::free_async(blocks[0], streams[1]).unwrap();
        }
        assert_eq!(live(), [0, 0]);
        sim.assert_clean();
    });
}

#[test]
fn a_free_on_another_devices_default_stream_comes_after_that_streams_work() {
    in_child(ON_SIM, || {
        let sim = Simulator::shared();
        let address = Pool::allocate_async(MIB, Stream::LEGACY).unwrap();
        sim.synchronize();
        sim.set_current(Some(sim.primary_context(1)));
        sim.hold(Stream::LEGACY);
        sim.read(Stream::LEGACY, address, MIB as _, "peer kernel");
        // SAFETY: the freeing stream is the block's only user.
        unsafe { Pool::free_async(address, Stream::LEGACY) }.unwrap();

        sim.set_current(Some(sim.primary_context(0)));
        let next = Pool::allocate_async(MIB, Stream::LEGACY).unwrap();
        sim.write(Stream::LEGACY, next, MIB as _, "next kernel");
        sim.assert_clean();
    });
}

#[test]
fn a_child_forked_while_a_default_is_being_made_neither_hangs_nor_calls_the_driver() {
    in_child(ON_SIM, || {
        let sim = Simulator::shared();
        let address = Pool::allocate_async(MIB, Stream::LEGACY).unwrap();
        let pool = Pool::default_for(0).unwrap();
        let mut vector = Some(DeviceVec::from_host(pool, &[1_u8], &Stream::LEGACY).unwrap());
        vector.as_ref().unwrap().view().read_on(&sim.create_stream(0), drop).unwrap();

        // The other thread stops inside the driver, holding the lock under which defaults are made.
        let (gate, first) = (Arc::new(Barrier::new(2)), std::sync::Once::new());
        let inside = gate.clone();
        sim.set_hook(Some(Arc::new(move |call| {
            if call == Call::ContextId {
                first.call_once(|| (0..2).for_each(|_| _ = inside.wait()));
            }
        })));
        let maker = thread::spawn(|| Pool::default_for(1).map(drop));
        gate.wait();
        in_fork(|| {
            let (calls, forked) = (sim.total_calls(), Some(PoolError::from(Error::Forked)));
            assert_eq!(Pool::default_for(1).err(), forked);
            assert_eq!(Pool::default_pinned().err(), forked);
            assert_eq!(Pool::new(&"driver=sim".parse().unwrap()).err(), forked);
            assert_eq!(Pool::allocate_async(1, Stream::LEGACY).err(), forked);
            assert_eq!(vector.as_ref().unwrap().to_vec(), Err(Error::Forked));
            assert!(Pool::configure_defaults(&Options::new()).is_err());
            // SAFETY: no work uses the block. Only the lack of driver calls matters here.
            let _ = unsafe { Pool::free_async(address, Stream::LEGACY) };
            vector = None;
            assert_eq!(sim.total_calls(), calls);
        });
        gate.wait();
        maker.join().unwrap().unwrap();
    });
}

#[test]
fn a_child_forked_before_first_use_keeps_the_configuration_and_works() {
    in_child(&[], || {
        Pool::configure_defaults(&"driver=sim".parse().unwrap()).unwrap();
        in_fork(|| assert_ne!(Pool::allocate_async(1, Stream::LEGACY).unwrap(), 0));
    });
}
