//! Another thread, which takes its turn inside one of the allocator's driver calls.
//!
//! That is where the allocator holds no lock (promise 6), so this reaches the interleavings of long
//! programs, and repeatably: only one thread runs at a time. A lock held there shows as a hang.
//!
//! A request that finds no memory ends by waiting for other threads' driver calls. So the intruder
//! stops in the out-of-memory handler, which comes before that, until the program's call is over.

use std::cell::Cell;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;

use millpond_core::Stream;
use millpond_core::driver::Context;
use millpond_core::sim::{Call, Simulator};

use super::judge::Subject;
use super::{Machine, log, pick};

const THREAD: u32 = 100;

thread_local! {
    /// On the intruder's thread: dropping the first lets the program run, and the second closes
    /// when the program's call is over.
    static TURN: Cell<Option<(Sender<()>, Receiver<()>)>> = const { Cell::new(None) };
}

#[derive(Clone, Copy, PartialEq, Debug)]
enum Deed {
    Allocate,
    AllocateAndFree,
    FreeAll,
    Trim,
    RunTheGpu,
}

struct Plan {
    calls_to_skip: u8,
    deed: Deed,
    bytes: u64,
    /// One of the program's streams, to share its lane.
    shared: Option<Stream>,
}

/// An address and a size.
type Held = (u64, u64);

pub struct Intruder {
    verbose: bool,
    sim: Simulator,
    home: Context,
    pub allocator: Weak<Subject>,
    plan: Option<Plan>,
    stream: Option<Stream>,
    /// Its own stream comes after each one's only use.
    pub blocks: Vec<Held>,
    /// The program's thread, while that is inside the allocator.
    host: Option<u32>,
    request: Option<(Sender<()>, JoinHandle<Option<Held>>)>,
    pub turns: u64,
}

impl Intruder {
    pub fn new(sim: Simulator, home: Context, verbose: bool) -> Self {
        let (allocator, plan, stream, blocks, host, request, turns) = Default::default();
        Self { verbose, sim, home, allocator, plan, stream, blocks, host, request, turns }
    }

    pub fn notice(&mut self, call: Call) {
        // The calls that only set the thread up come in runs with no lock taken between them.
        use Call::{CurrentContext, ExchangeCaptureMode, PushContext};
        let is_set_up = matches!(call, CurrentContext | ExchangeCaptureMode | PushContext);
        let (Some(plan), Some(_), false) = (&mut self.plan, self.host, is_set_up) else { return };
        if let Some(fewer) = plan.calls_to_skip.checked_sub(1) {
            plan.calls_to_skip = fewer;
        } else if let Some(Plan { deed, bytes, shared, .. }) = self.plan.take() {
            if self.verbose {
                println!("  inside {call:?}, another thread: {deed:?}, {bytes} bytes, {shared:x?}");
            }
            self.take_turn(|this, allocator| match deed {
                Deed::FreeAll => this.free_all(&allocator),
                Deed::Trim => _ = allocator.trim(0),
                Deed::RunTheGpu => while this.sim.step_any(0) {},
                _ => this.start_request(allocator, bytes, shared, deed == Deed::Allocate),
            });
        }
    }

    fn take_turn(&mut self, deed: impl FnOnce(&mut Self, Arc<Subject>)) {
        if let (Some(host), Some(allocator)) = (self.host, self.allocator.upgrade()) {
            self.sim.act_as(THREAD);
            deed(self, allocator);
            self.sim.act_as(host);
            self.turns += 1;
        }
    }

    /// Failures are the program's to judge; a block that cannot be freed stays on the list.
    fn start_request(
        &mut self,
        allocator: Arc<Subject>,
        bytes: u64,
        shared: Option<Stream>,
        keep: bool,
    ) {
        let sim = self.sim.clone();
        let own = *self.stream.get_or_insert_with(|| sim.create_stream_in(self.home, false));
        let ((running, stopped), (resume, resumed)) = (channel(), channel());
        let request = move || {
            let stream = shared.unwrap_or(own);
            let address = allocator.allocate(bytes as usize, stream).ok()?;
            sim.write(stream, address, bytes, "intruder");
            // SAFETY: the block was used only on this stream.
            let is_live = keep || unsafe { allocator.free(address, stream) }.is_err();
            is_live.then(|| (sim.order(stream, own), (address, bytes)).1)
        };
        let thread = std::thread::spawn(move || {
            TURN.set(Some((running, resumed)));
            request()
        });
        _ = stopped.recv();
        self.request = Some((resume, thread));
    }

    /// On the intruder's own thread, lets the program's call finish first, and returns true.
    pub fn stand_aside() -> bool {
        let Some((running, resumed)) = TURN.take() else { return false };
        drop(running);
        resumed.recv().is_err()
    }

    /// The program's out-of-memory handler: whether it could free something.
    pub fn make_room(&mut self) -> bool {
        let count = self.blocks.len();
        if count > 0 {
            self.take_turn(|this, allocator| this.free_all(&allocator));
        }
        self.blocks.len() < count
    }

    fn free_all(&mut self, allocator: &Subject) {
        if let Some(own) = self.stream {
            // SAFETY: that stream comes after each block's only use.
            self.blocks.retain(|&(address, _)| unsafe { allocator.free(address, own) }.is_err());
        }
    }

    pub fn begin_call(&mut self, thread: u32) {
        self.host = Some(thread);
    }

    pub fn end_call(&mut self) {
        self.host = None;
        if let Some((resume, thread)) = self.request.take() {
            drop(resume);
            self.blocks.extend(thread.join().unwrap_or_else(|p| std::panic::resume_unwind(p)));
        }
    }
}

impl Machine {
    pub(super) fn arm_intruder(&mut self, when: u8, deed: u8, size: u8) {
        use Deed::*;
        let shared = Some(self.queue(when)).filter(|&queue| {
            let is_plain = queue.context == self.home && !queue.handle.is_default();
            deed & 0x80 != 0 && is_plain && !self.is_captured(queue)
        });
        let plan = Plan {
            calls_to_skip: when % 12,
            deed: pick(
                deed,
                &[Allocate, AllocateAndFree, AllocateAndFree, FreeAll, Trim, RunTheGpu],
            ),
            bytes: self.size(size),
            shared: shared.map(|queue| queue.handle),
        };
        log!(self, "another thread will cut in after {} calls", plan.calls_to_skip);
        self.intruder.lock().unwrap().plan = Some(plan);
    }

    /// Keeps the intruder off a stream that is about to be captured or destroyed.
    pub(super) fn withdraw_from_intruder(&self, stream: Stream) {
        self.intruder.lock().unwrap().plan.take_if(|plan| plan.shared == Some(stream));
    }

    pub(super) fn dismiss_intruder(&mut self) {
        self.sim.clear_faults();
        let mut intruder = self.intruder.lock().unwrap();
        intruder.plan = None;
        intruder.free_all(&self.allocator);
        assert!(intruder.blocks.is_empty(), "a block could not be freed");
        intruder.stream.take().inspect(|&stream| self.sim.destroy_stream(stream));
    }
}
