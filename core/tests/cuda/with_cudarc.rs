use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaFunction, CudaStream, LaunchConfig, PushKernelArg};
use millpond_core::buffer::{DeviceBuffer, DeviceScalar, DeviceVec, PinnedVec};
use millpond_core::sim::{Call, Simulator};
use millpond_core::{Error, Pool};

use crate::child::in_child;
use crate::counting::host_allocations;
use crate::fake::{Flaws, KERNEL_BYTES, from_cuda, load};

struct Bench {
    sim: &'static Simulator,
    context: Arc<CudaContext>,
    pool: &'static Pool,
    read: CudaFunction,
    write: CudaFunction,
}

macro_rules! launch {
    ($stream:expr, $kernel:expr, $argument:expr) => {{
        let (stream, argument) = (&$stream, $argument);
        let mut launch = stream.launch_builder(&$kernel);
        launch.arg(argument);
        // SAFETY: the stand-in's kernels take one pointer to KERNEL_BYTES bytes.
        unsafe { launch.launch(LaunchConfig::for_num_elems(1)) }.unwrap();
    }};
}

fn on_stand_in(test: impl FnOnce(&Bench)) {
    let errors = in_child(&[], || {
        let sim = load(Flaws::default());
        let context = CudaContext::new(0).unwrap();
        let module = context.load_module("".into()).unwrap();
        let [read, write] = ["read", "write"].map(|name| module.load_function(name).unwrap());
        let bench = Bench { sim, context, pool: Pool::default_for(0).unwrap(), read, write };
        test(&bench);
        sim.assert_clean();
        bench.context.check_err().unwrap();
    });
    assert_eq!(errors.unwrap_or_default(), "", "a use could not be tracked");
}

impl Bench {
    fn busy_stream(&self) -> Arc<CudaStream> {
        let stream = self.context.new_stream().unwrap();
        self.sim.hold(from_cuda(stream.cu_stream() as u64));
        stream
    }

    fn written(&self, stream: &Arc<CudaStream>) -> DeviceBuffer<Arc<CudaStream>> {
        let mut buffer = DeviceBuffer::new(self.pool, 2 * KERNEL_BYTES, stream).unwrap();
        launch!(stream, self.write, &mut buffer);
        launch!(stream, self.write, &mut buffer.slice_mut(KERNEL_BYTES..).unwrap());
        buffer
    }

    /// Drops the buffer, and overwrites its memory on its own stream.
    fn reuse(&self, buffer: DeviceBuffer<Arc<CudaStream>>) {
        let (address, stream) = (buffer.address(), buffer.stream().clone());
        drop(buffer);
        assert_eq!(self.written(&stream).address(), address);
    }
}

#[test]
fn a_launch_that_bypasses_the_buffer_is_caught() {
    on_stand_in(|bench| {
        let (home, other) = (bench.busy_stream(), bench.busy_stream());
        let buffer = bench.written(&home);
        other.join(&home).unwrap();
        launch!(other, bench.read, &buffer.address());
        bench.reuse(buffer);
        assert_eq!(bench.sim.take_hazards().len(), 1);
    });
}

#[test]
fn a_drop_comes_after_launches_on_every_other_stream() {
    on_stand_in(|bench| {
        let [home, second, third] = [(); 3].map(|()| bench.busy_stream());
        let waits = bench.sim.host_waits();
        let mut buffer = bench.written(&home);
        launch!(second, bench.write, &mut buffer);
        launch!(second, bench.read, &buffer.slice(KERNEL_BYTES..).unwrap());
        launch!(third, bench.read, &buffer);
        launch!(home, bench.read, &buffer);
        bench.reuse(buffer);
        assert_eq!(bench.sim.host_waits(), waits);
    });
}

#[test]
fn a_stream_may_be_dropped_before_the_buffers_that_it_used() {
    on_stand_in(|bench| {
        // With its last stream gone, cudarc stops ordering its own slices.
        let buffer = bench.written(&bench.context.default_stream());
        launch!(bench.busy_stream(), bench.read, &buffer);
        launch!(bench.busy_stream(), bench.read, &buffer);
        bench.reuse(buffer);

        let buffer = bench.written(&bench.busy_stream());
        launch!(bench.context.per_thread_stream(), bench.read, &buffer);
        bench.reuse(buffer);
    });
}

#[test]
fn a_launch_that_is_never_made_hides_no_earlier_use() {
    on_stand_in(|bench| {
        let [home, second, third] = [(); 3].map(|()| bench.busy_stream());
        let mut buffer = bench.written(&home);
        launch!(second, bench.read, &buffer);
        third.launch_builder(&bench.write).arg(&mut buffer);
        bench.reuse(buffer);
    });
}

#[test]
fn cudarcs_copies_are_waited_for_by_the_host_and_by_each_other() {
    on_stand_in(|bench| {
        let [home, up, down] = [(); 3].map(|()| bench.busy_stream());
        let pinned = Pool::default_pinned().unwrap();
        let mut source = PinnedVec::from_host(pinned, &[1_u32, 2, 3, 4], &home).unwrap();
        let mut device = DeviceVec::new(bench.pool, 4, &home).unwrap();
        let mut result = PinnedVec::from_host(pinned, &[0_u32; 4], &down).unwrap();

        up.memcpy_htod(&source, &mut device).unwrap();
        down.memcpy_dtoh(&device.slice(1..3).unwrap(), &mut result.slice_mut(2..).unwrap())
            .unwrap();
        source.fill_with(|_| 9).unwrap();
        assert_eq!(result.to_vec().unwrap(), [0, 0, 2, 3]);

        let scalar = DeviceScalar::from_host(bench.pool, 7_i64, &home).unwrap();
        assert_eq!(down.clone_dtoh(&scalar).unwrap(), [7]);
    });
}

#[test]
fn pinned_memory_is_waited_for_when_cudarc_records_no_events() {
    on_stand_in(|bench| {
        let stream = bench.context.default_stream();
        let device = DeviceVec::from_host(bench.pool, &[5_u8; 4], &stream).unwrap();
        let mut host =
            PinnedVec::from_host(Pool::default_pinned().unwrap(), &[0; 4], &stream).unwrap();
        bench.sim.hold(from_cuda(0));
        stream.memcpy_dtoh(&device, &mut host).unwrap();
        assert_eq!(host.to_vec().unwrap(), [5; 4]);
    });
}

#[test]
fn a_buffer_on_one_stream_costs_no_event_and_no_host_allocation() {
    on_stand_in(|bench| {
        let stream = bench.context.new_stream().unwrap();
        (0..100).for_each(|_| drop(bench.written(&stream)));
        let events = || {
            [Call::CreateEvent, Call::RecordEvent, Call::WaitEvent]
                .map(|call| bench.sim.calls(call))
        };
        let events_before = events();
        let allocations = host_allocations(|| {
            (0..100).for_each(|_| {
                drop(DeviceBuffer::new(bench.pool, 2 * KERNEL_BYTES, &stream).unwrap())
            });
        });
        assert_eq!(allocations, 0);
        (0..100).for_each(|_| drop(bench.written(&stream)));
        assert_eq!(events(), events_before);
    });
}

#[test]
fn repeated_launches_on_another_stream_keep_a_fixed_number_of_events() {
    on_stand_in(|bench| {
        let (home, other) = (bench.busy_stream(), bench.busy_stream());
        let mut buffer = bench.written(&home);
        let created = [2, 50].map(|rounds| {
            for _ in 0..rounds {
                launch!(other, bench.write, &mut buffer);
                launch!(other, bench.read, &buffer);
            }
            bench.sim.calls(Call::CreateEvent)
        });
        assert_eq!(created[0], created[1]);
    });
}

#[test]
fn another_devices_default_stream_is_refused() {
    on_stand_in(|bench| {
        let stream = CudaContext::new(1).unwrap().default_stream();
        assert_eq!(DeviceBuffer::new(bench.pool, 1, &stream).unwrap_err(), Error::ForeignStream);
        assert_eq!(Pool::default_on(&stream).unwrap().device(), 1);
    });
}
