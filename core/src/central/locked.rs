//! The heap's lock, with a lane's if the caller has one, and the one way to call the driver from it.

use core::ops::{Deref, DerefMut};

use super::{Caller, Central, Shared, in_flight::InFlight};
use crate::api::{Budget, Error};
use crate::backing::{HeapLock, Store};
use crate::base::sync::{Backoff, Guard};
use crate::cache::LaneGuard;
use crate::driver::{Driver, DriverError, gateway::Gateway};
use crate::order::{CLEAN, CONTEXT, Timeline};

pub(crate) struct Locked<'a, D: Driver> {
    pub(super) central: &'a Central<D>,
    /// `None` only during a driver call.
    guard: Option<Guard<'a, Shared>>,
    pub(super) lane: Option<LaneGuard<'a>>,
    /// Where the caller's frees go.
    pub(super) timeline: Timeline,
    pub(super) caller: Caller,
    /// From the first driver call to the drop, since memory may be in transit between calls.
    in_flight: Option<InFlight>,
    /// Why the caller's timeline could not be had again after a driver call.
    lost: Option<Result<DriverError, &'static str>>,
}

impl<D: Driver> Central<D> {
    #[inline(always)]
    pub(crate) fn lock(&self) -> Locked<'_, D> {
        let at_once = self.heap.0.try_lock();
        let (had_to_wait, mut guard) =
            (at_once.is_none(), at_once.unwrap_or_else(|| self.heap.0.lock()));
        guard.roster.contention.note(had_to_wait);
        let (guard, lane, caller) = (Some(guard), None, Caller::Anyone);
        Locked { central: self, guard, lane, timeline: CLEAN, caller, in_flight: None, lost: None }
    }

    /// Locks the heap beside a lane: for the lane's own stream, or with `Anyone` on its behalf.
    #[inline(always)]
    pub(crate) fn lock_with<'a>(&'a self, lane: LaneGuard<'a>, caller: Caller) -> Locked<'a, D> {
        let mut heap = self.lock();
        heap.caller = caller;
        heap.take_lane(lane);
        heap
    }
}

impl<'a, D: Driver> Locked<'a, D> {
    #[inline(always)]
    pub(super) fn shared(&self) -> &Shared {
        self.guard.as_ref().expect("the heap is locked")
    }

    #[inline(always)]
    pub(super) fn shared_mut(&mut self) -> &mut Shared {
        self.guard.as_mut().expect("the heap is locked")
    }

    #[inline(always)]
    pub(super) fn lane_and_shared(&mut self) -> Option<(&mut LaneGuard<'a>, &mut Shared)> {
        self.lane.as_mut().zip(self.guard.as_deref_mut())
    }

    /// Ends the visit early. Nothing but the drop may follow.
    pub(super) fn unlock(&mut self) {
        self.leave_lane();
        self.end_calls();
        self.guard = None;
    }

    pub(crate) fn timeline(&self) -> Timeline {
        self.timeline
    }

    /// Unlocks the lane, and goes on with the heap alone.
    pub(super) fn leave_lane(&mut self) {
        self.settle_lane();
        (self.lane, self.timeline, self.caller) = (None, CLEAN, Caller::Anyone);
    }

    /// Unlocks, makes the call (promise 6), and locks again. If the caller's timeline cannot be had
    /// again, it goes on with one that covers the caller's stream, so that memory can be put away.
    pub(super) fn unlocked<T>(&mut self, call: impl FnOnce(&'a Gateway<D>) -> T) -> T {
        self.settle_lane();
        let pool = self.pool();
        (self.guard, self.lane) = (None, None);
        let result = call(&self.central.gateway);
        let mut again = self.central.lock_for(self.caller).unwrap_or_else(|error| {
            self.lost = Some(match error {
                Error::Driver(error) => Ok(error),
                _ => Err("streams and graphs"),
            });
            let mut heap = self.central.lock();
            heap.timeline = pool.unwrap_or(CONTEXT);
            heap
        });
        (self.guard, self.lane) = (again.guard.take(), again.lane.take());
        self.timeline = again.timeline;
        if let Some((lane, shared)) = self.lane_and_shared() {
            shared.roster.resume_visit(lane.index());
        }
        result
    }

    pub(super) fn begin_call(&mut self) {
        if self.in_flight.is_none() {
            self.in_flight = Some(self.shared_mut().in_flight.begin());
        }
    }

    /// After a panic in the driver the heap is unlocked, and other threads may be waiting for us.
    fn end_calls(&mut self) {
        let Some(call) = self.in_flight.take() else { return };
        let shared = self.guard.get_or_insert_with(|| self.central.heap.0.lock());
        shared.in_flight.end(call);
        self.central.rounds_up_to.set(shared.store.usage().rounds_up_to());
    }
}

impl<D: Driver> HeapLock for Locked<'_, D> {
    type Driver = D;

    fn timelines(&self) -> (Timeline, Timeline) {
        // A graph keeps the addresses of each page that moves, which only a pool makes worthwhile.
        let may_move = self.lane.is_some() || self.pool().is_some();
        (self.timeline, if may_move { self.timeline } else { CLEAN })
    }

    fn budget(&self) -> Budget {
        self.central.budget
    }

    fn call_driver<T>(&mut self, call: impl FnOnce(&Gateway<D>) -> T) -> T {
        self.begin_call();
        self.unlocked(call)
    }

    fn await_driver_calls(&mut self) {
        self.end_calls();
        let generation = self.shared().in_flight.generation();
        let mut backoff = Backoff::default();
        while !self.shared_mut().in_flight.have_ended(generation) {
            self.unlocked(|_| backoff.wait());
        }
    }

    fn note_growth(&mut self) {
        let (timeline, lane) = (self.timeline, self.lane.as_ref().map(LaneGuard::index));
        let roster = &mut self.shared_mut().roster;
        roster.note_need(timeline);
        lane.into_iter().for_each(|lane| roster[lane].revise().calm = 0);
    }

    fn note_remapping(&mut self) {
        if let Some((lane, shared)) = self.lane_and_shared() {
            shared.roster[lane.index()].history.count_remapping();
        }
    }

    fn check_caller(&self) -> Result<(), Error> {
        self.lost.map_or(Ok(()), |cause| Err(cause.map_or_else(Error::Capacity, Error::Driver)))
    }
}

impl<D: Driver> Deref for Locked<'_, D> {
    type Target = Store;

    #[inline(always)]
    fn deref(&self) -> &Store {
        &self.shared().store
    }
}

impl<D: Driver> DerefMut for Locked<'_, D> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Store {
        &mut self.shared_mut().store
    }
}

impl<D: Driver> Drop for Locked<'_, D> {
    #[inline]
    fn drop(&mut self) {
        if self.lane.is_some() {
            self.settle_lane();
        }
        if self.in_flight.is_some() {
            self.end_calls();
        }
    }
}
