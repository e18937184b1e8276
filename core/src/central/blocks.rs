//! Blocks on their way between the heap, the bins and their users.

use core::ops::Range;

use super::{Caller, Central, Locked, Shared};
use crate::base::vectors::{Full, Id};
use crate::cache::{Block, BlockState, CLASSES, COOLING, Cover, LaneGuard, Origin};
use crate::heap::{Fit, Kind};
use crate::order::{CLEAN, Role, Timeline};
use crate::policy::{
    BLOCKS_A_LANE, Class, LOOSE_CLASSES, MAX_BINNED, MAX_ROUNDED, REFILL, bins_kept_at_miss,
    class_of,
};
use crate::{api::Error, backing::Need, driver::Driver};

impl<D: Driver> Central<D> {
    /// The live block at `address`, as it was a moment ago.
    #[inline]
    pub(crate) fn find_live(&self, address: u64) -> Result<(Id, &Block), Error> {
        let id = self.table.find(&self.blocks, address).ok_or_else(|| self.diagnose(address))?;
        let block = self.blocks.get(id);
        block.state().lane().map(|_| (id, block)).ok_or(Error::DoubleFree(address))
    }

    /// The live block at `address`, with the lock that keeps it so.
    pub(crate) fn lock_live(&self, address: u64) -> Result<(Id, &Block, LaneGuard<'_>), Error> {
        let (id, block) = self.find_live(address)?;
        let lane = self.lanes.at(block.state().lane().ok_or(Error::DoubleFree(address))?).lock();
        if lane.guards(block, address) {
            Ok((id, block, lane))
        } else {
            Err(Error::DoubleFree(address))
        }
    }

    /// Whether the table has a block at this address. In a free range that is a stale pointer, and
    /// a new block there could not be told from it when the old one is freed.
    pub(crate) fn knows(&self, address: u64) -> bool {
        self.table.find(&self.blocks, address).is_some()
    }

    /// Why the table has no block at `address`.
    #[cold]
    fn diagnose(&self, address: u64) -> Error {
        let heap = self.lock();
        let order = heap.order();
        match heap.block_holding(address).map(|id| order[id]) {
            Some(block) if block.address < address => {
                Error::InteriorPointer { address, block: block.address }
            }
            _ if order.heap().segments().holding(address).is_some() => Error::DoubleFree(address),
            _ => Error::UnknownPointer(address),
        }
    }

    /// Unlocks a lane whose live blocks someone else has changed.
    pub(crate) fn unlock_lender(&self, lane: LaneGuard) {
        if !lane.is_awake() {
            self.lock_with(lane, Caller::Anyone);
        }
    }
}

impl<'a, D: Driver> Locked<'a, D> {
    /// The timeline whose ranges the caller may have, besides the clean ones (promise 2).
    #[inline]
    pub(crate) fn reusable(&self) -> Timeline {
        if self.central.is_pinned() { CLEAN } else { self.timeline }
    }

    #[inline]
    pub(crate) fn binned_bytes(&self) -> u64 {
        self.lane.as_ref().map_or(0, |lane| lane.binned().0)
    }

    #[inline]
    pub(crate) fn is_loose(&self) -> bool {
        self.lane.as_ref().is_some_and(LaneGuard::is_loose)
    }

    /// Cuts a block from a free range, and enters it in the table.
    #[inline(always)]
    fn carve(&mut self, range: Id, start: u64, size: u64) -> Result<(Id, &'a Block), Full> {
        let (central, order) = (self.central, self.order_mut());
        order.reserve_block()?;
        let timeline = order.timeline_of(range);
        let id = order.cut(range, start, size, Role::Taken);
        let block = central.blocks.prepare(id).inspect_err(|_| order.put(id, timeline, 0))?;
        block.describe(
            start,
            size,
            if central.is_pinned() { COOLING } else { class_of(size.min(MAX_BINNED)).0 },
        );
        central.table.insert(&central.blocks, id);
        Ok((id, block))
    }

    /// Gives the caller the part of a free range that begins at `start`, and ends the visit.
    #[inline]
    pub(crate) fn hand_out(&mut self, (range, start): (Id, u64), need: &Need) -> Result<u64, Full> {
        let (timeline, is_own) = (self.timeline, self.order().timeline_of(range) == self.timeline);
        let pool = self.pool();
        if pool.is_some() {
            // What `carve` reserves, and the pool's hold.
            self.order_mut().heap_mut().reserve(4)?;
        }
        let (id, block) = self.carve(range, start, need.size)?;
        pool.inspect(|&pool| self.keep_in_pool(id, pool));
        let named = self.caller.named();
        let origin =
            named.map_or(Origin::NONE, |it| Origin { handle: it.stream.raw(), key: it.key });
        let Shared { stats, roster, .. } = self.shared_mut();
        stats.allocations += 1;
        stats.live_blocks = stats.live_blocks.wrapping_add(1);
        roster.note_use(timeline, true);
        if need.size > MAX_ROUNDED && (!is_own || timeline == CLEAN) {
            roster.note_need(timeline);
        }
        match &mut self.lane {
            Some(lane) => _ = lane.lend(id, block, need.bytes, origin),
            None => {
                // Nobody can free it before we return its address, so no lane's lock is needed.
                block.make_live(BlockState::STREAMLESS, need.bytes, origin);
                let requested = &mut self.shared_mut().stats.requested_bytes;
                *requested = requested.wrapping_add(need.bytes);
            }
        }
        if need.size > MAX_BINNED {
            block.set_state(block.state().unbinnable());
        }
        self.watch_peaks();
        if let Caller::Branch(_) = self.caller {
            self.order_mut().hold(id, timeline, Role::BirthHold);
        } else if need.size <= MAX_ROUNDED {
            self.refill(need);
        }
        self.fence_if_due(false);
        Ok(start)
    }

    /// A lane that is pinned, or whose blocks are freed elsewhere, cannot reuse what it allocates.
    /// Its hits come from clean blocks taken ahead.
    #[inline]
    fn refill(&mut self, need: &Need) -> Option<()> {
        let account = &self.shared().roster[self.lane.as_ref()?.index()];
        let count = if self.central.is_pinned() {
            account.history.age
        } else {
            account.exports.max(0) as u64
        };
        let (fit, half) = (Fit::aligned(need.size, need.alignment), account.allowance.capacity / 2);
        for _ in 0..REFILL.min(count) {
            let lane = self.lane.as_ref()?;
            (lane.binned().0 + need.size <= half && lane.has_room_for(need.size)).then_some(())?;
            let found = self.order().find(CLEAN, need.kind, &fit, false);
            let (range, start) = found
                .filter(|&(range, _)| !self.has_stale_blocks() && !self.pins(range, need.size))?;
            let (id, block) = self.carve(range, start, need.size).ok()?;
            self.lane.as_mut()?.stock(class_of(need.size).0, id, block);
        }
        None
    }

    /// Counts the free of a block that has been claimed, and that is not going into a bin.
    #[inline]
    pub(crate) fn count_free(&mut self, id: Id) {
        let (timeline, is_counted) = (self.timeline, self.order().role(id) != Role::Stale);
        let Shared { stats, roster, .. } = self.shared_mut();
        stats.live_blocks = stats.live_blocks.wrapping_sub(is_counted.into());
        roster.note_use(timeline, false);
    }

    /// Bins a claimed block that the lane had no room for, if it has or can make some now. Returns
    /// whether small blocks had to leave the bins.
    pub(crate) fn bin(&mut self, id: Id, block: &Block) -> Option<bool> {
        let is_small = block.size() <= MAX_ROUNDED;
        if !self.lane.as_ref()?.is_awake() {
            self.settle_lane();
        }
        let capacity = self.shared().roster[self.lane.as_ref()?.index()].allowance.capacity;
        let fits = |lane: &LaneGuard, quarters: u32| {
            let (bytes, blocks) = lane.binned();
            4 * (bytes + block.size()) <= capacity * u64::from(quarters)
                && 4 * blocks < BLOCKS_A_LANE * quarters
        };
        let mut has_lost_small = false;
        if !fits(self.lane.as_ref()?, 4) {
            (is_small && block.size() <= capacity).then_some(())?;
            // Many go, so that one visit and one fence serve for many frees.
            has_lost_small = self.send_back(block);
            let has_sent_many = has_lost_small && fits(self.lane.as_ref()?, 3);
            while !has_sent_many
                && !fits(self.lane.as_ref()?, 2)
                && let Some(size) = self.evict(0..CLASSES)
            {
                has_lost_small |= size <= MAX_ROUNDED;
            }
        }
        self.lane.as_mut()?.cache(id, block);
        Some(has_lost_small)
    }

    /// Whether the block is one of CUDA's pool, and may go straight back there.
    pub(crate) fn is_delegated(&self, id: Id) -> bool {
        let order = self.order();
        order[id].kind == Kind::Pooled && order.role(id) == Role::Taken && !order.is_held(id)
    }

    pub(crate) fn forget_block(&mut self, id: Id) {
        self.central.table.remove(&self.central.blocks, id);
        #[cfg(feature = "std")]
        self.shared_mut().exports.end(id);
    }

    /// Frees a block that is neither live nor in a bin onto a timeline, with no eager joining.
    pub(crate) fn give_back(&mut self, id: Id, timeline: Timeline) {
        self.forget_block(id);
        self.take_back(id, timeline, 0);
    }

    /// As [`give_back`](Self::give_back), onto the caller's timeline.
    #[inline]
    pub(crate) fn give_back_own(&mut self, id: Id) {
        let (timeline, order) = (self.timeline, self.order());
        let lane = self.lane.as_ref().filter(|_| self.is_solo());
        let burst = lane.map_or(0, |lane| self.shared().roster[lane.index()].allowance.burst);
        let merge_bytes = burst.saturating_sub(order.unfenced_on(timeline) + order[id].size);
        self.forget_block(id);
        self.take_back(id, timeline, merge_bytes);
    }

    /// Moves one of the largest blocks of these classes to the heap, and returns its size.
    #[inline]
    fn evict(&mut self, classes: Range<Class>) -> Option<u64> {
        let (id, cover) = self.lane.as_mut()?.evict(&self.central.blocks, classes)?;
        let (size, index) = (self.order()[id].size, self.lane.as_ref()?.index());
        self.shared_mut().roster[index].note_shed(size);
        if cover == Cover::Clean {
            self.give_back(id, CLEAN)
        } else {
            self.give_back_own(id)
        };
        Some(size)
    }

    #[inline]
    pub(super) fn flush(&mut self, classes: Range<Class>) {
        while self.evict(classes.clone()).is_some() {}
    }

    /// Large blocks lie in the bins only for a repeat of their size, unless the lane is loose.
    #[inline]
    pub(crate) fn flush_large(&mut self) {
        if self.binned_bytes() > MAX_ROUNDED && !self.is_loose() {
            self.flush(class_of(MAX_ROUNDED).0 + 1..CLASSES);
        }
    }

    /// Lets the largest idle blocks join their neighbours before a new block is placed, if that is due.
    #[inline]
    pub(crate) fn shed_bins(&mut self) {
        let (budget, taken) = (self.central.budget, self.order().taken_bytes());
        let Some((lane, shared)) = self.lane_and_shared() else { return };
        let (now, then) = (lane.live_blocks(), &mut shared.roster[lane.index()].blocks_at_shedding);
        if let Some(kept) = bins_kept_at_miss(budget, taken, now.abs_diff(*then))
            && !lane.is_loose()
        {
            *then = now;
            while self.binned_bytes() > kept && self.evict(0..CLASSES).is_some() {}
        }
    }

    /// Gives up the best block that was too small for a request, so that a loose lane's blocks
    /// grow in size and not in number.
    pub(crate) fn trade_in(&mut self, size: u64) {
        let class = class_of(size).0;
        self.evict(class.saturating_sub(LOOSE_CLASSES).max(1)..class + 1);
    }
}
