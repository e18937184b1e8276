//! What every model shares: the set-up, two racing threads, and an ending that exposes faults.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use millpond_core::sim::{SimDriver, Simulator};
use millpond_core::{Allocator, Backing, Config, Error, Memory, Stream};

pub const SMALL: u64 = 1024;
pub const LARGE: u64 = 4 << 20;
/// The allocator's lanes under loom.
pub const LANES: usize = 2;
/// Enough new blocks to make the pointer table grow under loom.
pub const GROWTH: usize = 8;

const STACK_BYTES: usize = 1 << 17;

pub struct World {
    pub sim: Simulator,
    pub allocator: Allocator<SimDriver>,
    pub a: Stream,
    pub b: Stream,
    pub c: Stream,
    /// Blocks to free at the end. Loom need not see this lock, which is never held across a switch.
    kept: Mutex<Vec<u64>>,
}

impl World {
    /// No work runs unless the model says so.
    fn new(config: &Config) -> Self {
        let sim = Simulator::builder().real_memory(false).build();
        sim.set_lag(u64::MAX);
        let allocator = Allocator::new(sim.driver(0), config).unwrap();
        let [a, b, c] = [(); 3].map(|()| sim.create_stream(0));
        Self { sim, allocator, a, b, c, kept: Mutex::default() }
    }

    pub fn try_allocate(&self, bytes: u64, stream: Stream) -> Result<u64, Error> {
        self.allocator.allocate(bytes as usize, stream)
    }

    pub fn allocate(&self, bytes: u64, stream: Stream) -> u64 {
        self.try_allocate(bytes, stream).unwrap()
    }

    pub fn free(&self, block: u64, stream: Stream) {
        // SAFETY: a model frees each block on the stream that allocated it.
        unsafe { self.allocator.free(block, stream) }.unwrap();
    }

    pub fn cycle(&self, bytes: u64, stream: Stream) {
        self.free(self.allocate(bytes, stream), stream);
    }

    pub fn keep(&self, block: u64) {
        self.kept.lock().unwrap().push(block);
    }

    /// A stranger takes what it can after each step of the GPU, so that memory whose fence came too
    /// early is handed out before a later fence can cover up for it. Then everything must come back.
    fn finish(self) {
        let stranger = self.sim.create_stream(0);
        for _ in 0..4 {
            for bytes in [LARGE, LARGE, SMALL] {
                _ = self.try_allocate(bytes, stranger).map(|block| self.keep(block));
            }
            if !self.sim.step_any(0) {
                break;
            }
        }
        self.sim.assert_clean();
        self.sim.synchronize();
        for block in self.kept.into_inner().unwrap() {
            // SAFETY: all work has finished.
            unsafe { self.allocator.free_finished(block) }.unwrap();
        }
        let (stats, taken) = (self.allocator.stats().unwrap(), self.sim.outstanding());
        let held = if self.allocator.memory() == Memory::Pinned {
            taken.pinned_bytes
        } else {
            taken.device_bytes
        };
        assert_eq!((stats.live_bytes, stats.reserved_bytes), (0, held));
        assert_eq!(
            stats.reserved_bytes,
            stats.cached_bytes + stats.waiting_bytes + stats.graph_bytes
        );
        drop(self.allocator);
        self.sim.assert_clean();
        assert_eq!(self.sim.outstanding(), Default::default());
    }
}

pub fn spawn<T: Send + 'static>(
    body: impl FnOnce() -> T + Send + 'static,
) -> loom::thread::JoinHandle<T> {
    loom::thread::Builder::new().stack_size(STACK_BYTES).spawn(body).unwrap()
}

/// Runs `first` on a new thread and `second` on this one.
pub fn race<A: Send + 'static, B>(
    world: &Arc<World>,
    first: impl FnOnce(&World) -> A + Send + 'static,
    second: impl FnOnce(&World) -> B,
) -> (A, B) {
    let shared = world.clone();
    let other = spawn(move || first(&shared));
    let second = second(world);
    (other.join().unwrap(), second)
}

pub fn model_owned(config: Config, body: impl Fn(World) + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = builder.preemption_bound.or(Some(2));
    builder.max_branches = 100_000;
    let shared = Arc::new((config, body, AtomicU64::new(0)));
    let model = shared.clone();
    builder.check(move || {
        let model = model.clone();
        model.2.fetch_add(1, Relaxed);
        // Loom's own first thread has too small a stack.
        spawn(move || model.1(World::new(&model.0))).join().unwrap();
    });
    let executions = shared.2.load(Relaxed);
    println!("{executions} executions");
    assert!(executions > 1, "the threads never met");
}

pub fn model(config: Config, body: impl Fn(&Arc<World>) + Send + Sync + 'static) {
    model_owned(config, move |world| {
        let world = Arc::new(world);
        body(&world);
        Arc::into_inner(world).unwrap().finish();
    });
}

pub fn model_both_backings(
    config: Config,
    body: impl Fn(&Arc<World>) + Copy + Send + Sync + 'static,
) {
    model(config.clone(), body);
    model(config.backing(Backing::Expandable), body);
}
