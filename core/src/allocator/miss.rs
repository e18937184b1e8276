//! A miss, from top to bottom: search, tidy up, keep to the budget, grow, and then each step that
//! might still serve the request under pressure, the least harmful first.

use super::{Address, Allocator, Done};
use crate::backing::{self, HeapLock, Need};
use crate::central::{Caller, Locked};
use crate::driver::{BlockEvent, Driver};
use crate::heap::{Fit, GRANULE, Kind};
use crate::order::{CLEAN, Timeline, Wanted};
use crate::policy::{
    BORROW_REACH, FRUITLESS_POLLS, LANES_A_MISS, MAX_BINNED, MAX_ROUNDED, POLL_BATCH, POLL_ROUNDS,
    POLLS_FOR_FIT, PRESSURE_ROUNDS, class_of, kind_of,
};
use crate::{api::Error, base::vectors::Id, cache::LaneGuard};

pub(super) struct Request {
    caller: Caller,
    pub(super) need: Need,
    /// For `reserve`: the memory is found, and left idle on this timeline.
    pub(super) reserves_for: Option<Timeline>,
}

impl Request {
    #[inline(always)]
    fn serve<D: Driver>(&self, heap: &mut Locked<D>, (range, start): (Id, u64)) -> Address {
        if let Some(owner) = self.reserves_for {
            heap.set_aside(range);
            if owner != CLEAN {
                heap.order_mut().heap_mut().reserve(2)?;
                heap.order_mut().take_span(owner, range, start, start + self.need.size);
            }
            return Ok(start);
        }
        Ok(heap.hand_out((range, start), &self.need)?)
    }
}

/// Whether one question has a fair chance of finding another stream's memory for a better fit.
fn polls_for_fit(fenced: &[Timeline], own: Timeline) -> bool {
    fenced.len() <= BORROW_REACH && fenced.iter().any(|&other| other != own)
}

/// How far one request has got under pressure.
#[derive(Default)]
struct Pressure {
    rounds: u32,
    /// The clock when this round gathered the bins. Later frees are left to the next round, so
    /// that other threads cannot keep this one waiting for ever.
    cutoff: Option<u64>,
    /// What the caller borrows or moves joins its own timeline, later than the cutoff.
    has_waited_for_own: bool,
    /// The totals when the last round ran out of steps. If they stand still, so does the answer.
    last_totals: Option<[u64; 4]>,
    has_asked_handler: bool,
    has_asked_siblings: bool,
    has_fenced_contexts: bool,
    has_blocked: bool,
}

impl<D: Driver> Allocator<D> {
    #[inline]
    pub(super) fn request(&self, caller: Caller, bytes: u64, alignment: u64) -> Request {
        let source = self.central.source();
        let size =
            if source.is_exact() { bytes } else { self.central.block_size(source.with_gap(bytes)) };
        let stream = if let Caller::Stream(named) = caller { Some(named.stream) } else { None };
        let kind = kind_of(size.saturating_add(alignment - GRANULE));
        let need = Need {
            bytes,
            size,
            alignment,
            kind,
            stream,
            slack: 0,
            is_pressed: false,
            may_grow: true,
            has_waited: false,
            was_refused: false,
            is_for_pool: false,
        };
        Request { caller, need, reserves_for: None }
    }

    #[inline]
    pub(super) fn obtain(&self, mut request: Request, lane: Option<LaneGuard>) -> Address {
        self.gateway().check_home()?;
        let mut heap = match lane {
            Some(lane) => self.central.lock_with(lane, request.caller),
            None => self.central.lock_for(request.caller)?,
        };
        let (usage, need) = (heap.usage(), &mut request.need);
        let result = if need.bytes > usage.most() || need.alignment > usage.total {
            drop(heap);
            Err(self.out_of_memory(&request))
        } else {
            let own = heap.timeline();
            if heap.order().is_for_graph(own) {
                heap = self.prepare_for_graph(heap, &mut request)?;
            } else if heap.is_loose()
                && need.bytes <= MAX_BINNED
                && self.central.source().has_bins()
            {
                need.size = class_of(need.bytes).1;
                heap.trade_in(need.size);
            } else if need.size > MAX_ROUNDED && polls_for_fit(heap.order().fenced(), own) {
                // A poor fit for a large block is costly, so others' finished frees should be seen.
                // A frugal stream's are too, or it would spread over all that it once needed.
                let skipped = if heap.order().is_frugal(own) { CLEAN } else { own };
                drop(heap);
                self.central.poll(POLLS_FOR_FIT, skipped)?;
                heap = self.central.lock_for(request.caller)?;
            }
            heap.shed_bins();
            let found = self.search(&mut heap, &request);
            drop(heap);
            match found {
                Ok(None) | Err(Error::Capacity(_)) => self.obtain_or_undo(&mut request),
                result => result.map(Option::unwrap_or_default),
            }
        };
        if self.is_observed && request.reserves_for.is_none() {
            let (bytes, stream) = (request.need.bytes, request.caller.named().map(|it| it.stream));
            match result {
                Ok(address) => {
                    if let Caller::InPool(_, own) = request.caller {
                        let heap = self.central.lock();
                        let pool =
                            heap.order().pool_of(own).and_then(|it| heap.order().pool_id(it));
                        drop(heap);
                        pool.inspect(|&pool| {
                            self.observe(BlockEvent::TakenFromPool { pool, address })
                        });
                    }
                    self.observe_new(address, bytes, request.caller)
                }
                Err(Error::OutOfMemory(_)) => self.observe(BlockEvent::Refused { bytes, stream }),
                Err(_) => {}
            }
        }
        result
    }

    /// What other branches have freed comes before clean memory, which the graph would then keep.
    #[cold]
    fn prepare_for_graph<'a>(
        &'a self,
        mut heap: Locked<'a, D>,
        request: &mut Request,
    ) -> Result<Locked<'a, D>, Error> {
        let need = &mut request.need;
        heap.suit_to_pool(need);
        let fit = Fit::aligned(need.size, need.alignment);
        match request.caller {
            Caller::Branch(named) if heap.place_for_graph(fit, need).is_none() => {
                drop(heap);
                self.central.ask_lenders(named, need.size)?;
                self.central.lock_for(request.caller)
            }
            _ => Ok(heap),
        }
    }

    /// Serves the request from what the caller may have now, if that is possible.
    #[inline]
    fn search(&self, heap: &mut Locked<D>, request: &Request) -> Result<Option<u64>, Error> {
        let (need, source) = (&request.need, self.central.source());
        if source.is_exact() && !need.is_for_pool || source.delegates(need) && !need.is_pressed {
            return Ok(None);
        }
        if need.size > MAX_ROUNDED && !need.is_for_pool {
            heap.flush_large();
            let own = heap.timelines().1;
            if heap.should_regroup(own, heap.binned_bytes()) && !heap.is_loose() {
                heap.empty_bins(own);
                heap.regroup(own)?;
            }
        }
        if heap.order().idle_bytes() < need.size {
            return Ok(None);
        }
        let is_stale = |address| self.central.knows(address);
        let avoid = heap.has_stale_blocks().then_some(&is_stale as &dyn Fn(u64) -> bool);
        let fit = Fit { size: need.size, alignment: need.alignment, avoid };
        let mut own = heap.reusable();
        if heap.order().is_for_graph(heap.timeline()) {
            if let Some(place) = heap.place_for_graph(fit, need) {
                let place = heap.take_place(place, need.size)?;
                return request.serve(heap, place).map(Some);
            }
            own = CLEAN;
        }
        let (kind, thorough, order) = (need.kind, need.is_pressed, heap.order_mut());
        let other_kind = if kind == Kind::Small { Kind::Large } else { Kind::Small };
        let has_reserved = self.has_reserved.get() != 0;
        let may_cross = thorough || has_reserved && kind == Kind::Small;
        let found = (order.find(own, kind, &fit, thorough))
            .or_else(|| may_cross.then(|| order.find(own, other_kind, &fit, thorough))?)
            .or_else(|| order.join_run(own, kind, &fit, thorough));
        // A segment of its own, or a better fit that the GPU has yet to finish with.
        let has_choice = || {
            heap.usage().has_room_to_spare(need.size)
                || !need.has_waited && heap.is_past_budget(need.size)
        };
        let is_choosy = !thorough && request.reserves_for.is_none();
        let found =
            found.filter(|&(range, _)| !(is_choosy && heap.pins(range, need.size) && has_choice()));
        found.map(|place| request.serve(heap, place)).transpose()
    }

    #[inline(never)]
    fn obtain_or_undo(&self, request: &mut Request) -> Address {
        let before =
            self.central.source().is_mapped().then(|| self.central.lock().usage().reserved);
        let mut result = self.obtain_with_effort(request);
        if matches!(result, Err(Error::Capacity(_))) {
            // Idle blocks use up records too, until they are joined.
            self.gather(request)?;
            self.central.fence_contexts(false)?;
            result = self.obtain_with_effort(request);
        }
        if let (Err(Error::OutOfMemory(_)), Some(before)) = (&result, before) {
            // Pages made for a request that failed would leave the card full for nothing.
            let made = self.central.lock().usage().reserved.saturating_sub(before);
            if backing::shrink(&mut self.central.lock(), made)? {
                return Err(self.out_of_memory(request));
            }
        }
        result
    }

    /// The steps after a miss, the cheapest first, with a search after each.
    fn obtain_with_effort(&self, request: &mut Request) -> Address {
        let (central, caller) = (&self.central, request.caller);
        // Past the budget the alternative is a stream wait, which costs less than many questions.
        let would_borrow = request.need.stream.is_some()
            && !central.is_pinned()
            && central.lock().is_past_budget(request.need.size);
        let (batch, mut misses) = (if would_borrow { 1 } else { POLL_BATCH }, 0);
        for _ in 0..POLL_ROUNDS {
            if !central.poll(batch, CLEAN)? {
                misses += 1;
            } else if let Some(address) = self.search(&mut central.lock_for(caller)?, request)? {
                return Ok(address);
            }
            if misses == FRUITLESS_POLLS || central.lock().order().fenced().len() <= batch * misses
            {
                break;
            }
        }
        for step in
            [Self::ask_branches, Self::empty_own_bins, Self::take_others_bins, Self::fence_backlog]
        {
            if step(self, request)?
                && let Some(address) = self.search(&mut central.lock_for(caller)?, request)?
            {
                return Ok(address);
            }
        }
        let (mut pressure, mut cutoff) = (Pressure::default(), None);
        loop {
            let mut heap = central.lock_for(caller)?;
            if let Some(address) = self.search(&mut heap, request)? {
                return Ok(address);
            }
            let need = &mut request.need;
            let is_exempt = need.is_pressed
                || request.reserves_for.is_some()
                || central.source().delegates(need);
            // Past the budget it first tries without new memory, unless nothing is left to wait for.
            need.may_grow = is_exempt || need.has_waited || !heap.is_past_budget(need.size);
            let Some(range) = backing::grow(&mut heap, need)? else {
                if need.may_grow {
                    drop(heap);
                    self.relieve(request, &mut pressure)?;
                } else {
                    let before = *cutoff.get_or_insert_with(|| heap.order_mut().tick());
                    request.need.has_waited = !self.wait_for_lender(heap, request, before)?;
                }
                continue;
            };
            heap.check_caller()?;
            // The range was made for this request, which is served before anyone else can be.
            let is_stale = |address| central.knows(address);
            let fit = Fit { size: need.size, alignment: need.alignment, avoid: Some(&is_stale) };
            match fit.start_in(heap.order()[range].address, heap.order()[range].end()) {
                Some(start) => return request.serve(&mut heap, (range, start)),
                None => need.slack = need.slack.saturating_mul(2).max(need.alignment),
            }
        }
    }

    /// In a capture, even the least that another branch has freed may complete a run.
    fn ask_branches(&self, request: &Request) -> Result<bool, Error> {
        let Caller::Branch(named) = request.caller else { return Ok(false) };
        self.central.ask_lenders(named, 0)
    }

    /// Lets the caller's own idle blocks join their neighbours before any growth.
    fn empty_own_bins(&self, request: &Request) -> Result<bool, Error> {
        let mut heap = self.central.lock_for(request.caller)?;
        if !self.central.is_pinned() {
            return Ok(heap.empty_bins_for(request.need.size));
        }
        heap.fence(false);
        drop(heap);
        self.central.poll(POLL_BATCH, CLEAN)?;
        self.central.lock_for(request.caller)?.empty_bins_for(request.need.size);
        Ok(true)
    }

    fn take_others_bins(&self, request: &Request) -> Result<bool, Error> {
        let (heap, size) = (self.central.lock_for(request.caller)?, request.need.size);
        let is_urgent = !heap.usage().keeps_bins(size) || heap.is_past_budget(size);
        let claimant = heap.claimant(is_urgent);
        drop(heap);
        self.central.sweep(LANES_A_MISS, claimant, true)
    }

    /// Only a request that names no stream may record the context-wide fence while it could grow.
    fn fence_backlog(&self, request: &Request) -> Result<bool, Error> {
        let (heap, size) = (self.central.lock(), request.need.size);
        if request.caller.named().is_some() || heap.backlog() < size {
            return Ok(false);
        }
        let may_block = heap.is_past_budget(size);
        drop(heap);
        self.central.fence_backlog(may_block)?;
        Ok(self.central.poll(POLL_BATCH, CLEAN)? || may_block)
    }

    /// Waits for memory that was freed before `cutoff` and could serve: on the caller's stream if
    /// that can borrow it, else on the host. Returns false if there is none.
    fn wait_for_lender(
        &self,
        mut heap: Locked<D>,
        request: &Request,
        cutoff: u64,
    ) -> Result<bool, Error> {
        let (need, own) = (&request.need, heap.reusable());
        let (kind, reach) =
            if need.is_pressed { (None, usize::MAX) } else { (Some(need.kind), BORROW_REACH) };
        let (fit, any_range) =
            (Fit::aligned(need.size, need.alignment), self.central.source().is_mapped());
        let respects_needs = !need.is_pressed && own != CLEAN && heap.budget_covers_needs();
        let fence = heap
            .order_mut()
            .fence_to_borrow(own, &Wanted { fit, kind, cutoff, any_range, reach, respects_needs });
        match (fence, request.caller) {
            (None, _) => Ok(false),
            (Some(fence), Caller::Stream(named)) if own != CLEAN => heap.borrow(fence, named),
            (Some(fence), _) => heap.wait_for(fence).map(|()| true),
        }
    }

    /// Takes one step towards serving the request, or fails when none is left.
    fn relieve(&self, request: &mut Request, pressure: &mut Pressure) -> Done {
        let Some(cutoff) = pressure.cutoff else {
            return self.gather(request).map(|cutoff| pressure.cutoff = Some(cutoff));
        };
        let (central, need, source) = (&self.central, &request.need, self.central.source());
        let heap = central.lock_for(request.caller)?;
        let is_hopeless =
            heap.order().taken_bytes().saturating_add(need.size) > heap.usage().most();
        let may_wait = self.config.wait && !is_hopeless;
        let may_borrow =
            may_wait && need.stream.is_some() && !central.is_pinned() && !source.is_exact();
        if Some(heap)
            .filter(|_| may_borrow)
            .map_or(Ok(false), |heap| self.wait_for_lender(heap, request, cutoff))?
        {
            pressure.has_waited_for_own = false;
            return Ok(());
        }
        // All of them, since the wait is the same and the room lets later blocks fit exactly.
        if may_wait && !source.is_mapped() && backing::shrink(&mut central.lock(), u64::MAX)? {
            return backing::trim_pool(&mut central.lock(), 0);
        }
        if !is_hopeless && !core::mem::replace(&mut pressure.has_fenced_contexts, true) {
            // An older driver waits here, which is worth putting off while there are fences.
            central.fence_contexts(false)?;
            central.poll_all()?;
            return backing::trim_pool(&mut central.lock(), 0);
        }
        if may_wait && self.wait_on_host(request, pressure, cutoff)? {
            return Ok(());
        }
        if let Some(siblings) = self.siblings.as_ref().filter(|_| need.was_refused && !is_hopeless)
            && !core::mem::replace(&mut pressure.has_asked_siblings, true)
            && siblings(&self.config)
        {
            return Ok(());
        }
        // It throws data away, so it comes after all that idle memory can do.
        if !core::mem::replace(&mut pressure.has_asked_handler, true) {
            let handler = self.handler.lock().clone();
            if handler.is_some_and(|handler| handler(&self.shortage(need))) {
                *pressure = Pressure::default();
                return Ok(());
            }
        }
        self.start_over(request, pressure)
    }

    /// Waits for one more fence, or on an older driver for the context. Returns whether it did.
    fn wait_on_host(
        &self,
        request: &Request,
        pressure: &mut Pressure,
        cutoff: u64,
    ) -> Result<bool, Error> {
        let mut fence = self.central.lock().order_mut().fence_before(cutoff);
        if fence.is_none() && !core::mem::replace(&mut pressure.has_waited_for_own, true) {
            self.central.lock_for(request.caller)?.fence(false);
            let mut heap = self.central.lock_for(request.caller)?;
            let own = heap.timeline();
            fence = heap.order_mut().newest_fence(own);
        }
        match fence {
            Some(fence) => self.central.lock().wait_for(fence).map(|()| true),
            None if core::mem::replace(&mut pressure.has_blocked, true) => Ok(false),
            None => self.central.fence_contexts(true).map(|()| true),
        }
    }

    /// Stops rounding, empties every lane's bins, and cleans what can be cleaned.
    fn gather(&self, request: &mut Request) -> Result<u64, Error> {
        let (bytes, need) = (request.need.bytes, &mut request.need);
        need.is_pressed = true;
        if need.size > bytes {
            // The last few bytes under a limit need not be a whole granule.
            let whole = bytes.next_multiple_of(GRANULE);
            need.size = if whole <= self.central.lock().usage().most() { whole } else { bytes };
            need.kind =
                if request.reserves_for.is_some() { need.kind } else { kind_of(need.span()) };
        }
        let own = self.central.lock_for(request.caller)?.timeline();
        self.central.empty_all_bins(own);
        self.central.lock_for(request.caller)?.fence(false);
        self.central.poll_all()?;
        Ok(self.central.lock().order_mut().tick())
    }

    /// The last step: whatever other threads have in hand.
    fn start_over(&self, request: &Request, pressure: &mut Pressure) -> Done {
        // One of them may be a free that is waiting for the GPU.
        if self.config.wait {
            self.central.lock().await_driver_calls();
        }
        self.central.empty_all_bins(CLEAN);
        let heap = self.central.lock();
        let (clean, taken) = (heap.order().heap().list_bytes(CLEAN), heap.order().taken_bytes());
        let last_totals = Some([clean, taken, heap.usage().reserved, heap.fences_recorded()]);
        drop(heap);
        if pressure.rounds >= PRESSURE_ROUNDS || pressure.last_totals == last_totals {
            return Err(self.out_of_memory(request));
        }
        let rounds = pressure.rounds + 1;
        *pressure = Pressure { rounds, last_totals, has_asked_handler: true, ..Default::default() };
        Ok(())
    }

    fn out_of_memory(&self, request: &Request) -> Error {
        Error::OutOfMemory(self.shortage(&request.need))
    }
}
