//! Taking idle blocks out of lanes' bins, so that other streams can have them.

use super::{Caller, Central, Locked};
use crate::base::vectors::NIL;
use crate::cache::{CLASSES, Cover, Mark};
use crate::order::{CLEAN, Timeline};
use crate::policy::{MAX_ROUNDED, bins_kept_in_growth};
use crate::{api::Error, driver::Driver};

/// A request for which other lanes are looked at.
#[derive(Clone, Copy)]
pub(crate) struct Claimant {
    pub(super) lane: Option<usize>,
    pub(super) timeline: Timeline,
    needs_memory: bool,
    /// Whether growing for it would cost more than the misses of a lane that is still in use.
    pub(super) is_urgent: bool,
}

impl Claimant {
    pub(super) const NONE: Self =
        Self { lane: None, timeline: CLEAN, needs_memory: false, is_urgent: false };
}

impl<D: Driver> Central<D> {
    /// Looks at a few of the recent lanes, and takes the bins of those that have gone quiet.
    /// Returns whether it took any. With `polls`, it cleans what it can of them.
    pub(crate) fn sweep(
        &self,
        lanes: usize,
        claimant: Claimant,
        polls: bool,
    ) -> Result<bool, Error> {
        let (mut has_taken, mut heap) = (false, self.lock());
        for _ in 0..lanes.min(heap.shared().roster.recent().len()) {
            let Some(index) = heap.shared_mut().roster.next_recent() else { break };
            let Some(timeline) = heap.look_at(index, claimant) else { continue };
            has_taken = true;
            if self.lanes.is_bound(index) {
                heap.unlocked(|_| self.fence_if_bound(index));
            }
            if polls {
                heap.poll_timeline(timeline)?;
            }
        }
        Ok(has_taken)
    }

    /// As [`empty_all_bins`](Self::empty_all_bins), and the streams' peaks no longer count.
    pub(super) fn start_lanes_afresh(&self) {
        self.each_recent_lane(|lane| {
            let (index, mut heap) = (lane.index(), self.lock_with(lane, Caller::Anyone));
            heap.put_lane_to_sleep(CLEAN);
            heap.forget_lane(index);
            drop(heap);
            self.fence_if_bound(index);
        });
    }

    /// Empties every lane's bins. The stream of `reuser` can have its own again with no fence.
    pub(crate) fn empty_all_bins(&self, reuser: Timeline) {
        self.each_recent_lane(|lane| {
            let index = lane.index();
            self.lock_with(lane, Caller::Anyone).put_lane_to_sleep(reuser);
            self.fence_if_bound(index);
        });
    }
}

impl<D: Driver> Locked<'_, D> {
    pub(crate) fn claimant(&self, is_urgent: bool) -> Claimant {
        Claimant {
            lane: self.lane.as_ref().map(|lane| lane.index()),
            timeline: self.timeline,
            needs_memory: true,
            is_urgent,
        }
    }

    /// Returns where the lane's blocks went, if they were taken.
    fn look_at(&mut self, index: usize, claimant: Claimant) -> Option<Timeline> {
        let (lanes, roster) = (&self.central.lanes, &mut self.shared_mut().roster);
        if !roster[index].is_awake {
            let account = &roster[index];
            if !account.patience.has_called_lately(roster.ticks - account.last_seen) {
                self.forget_lane(index);
            }
            return None;
        }
        let (lane, is_bound) = (lanes.at(index), lanes.is_bound(index));
        // A new stream is no sign that a bound one has died.
        if claimant.lane == Some(index) || is_bound && !claimant.needs_memory {
            return None;
        }
        if let Some(is_busy) = lane.is_busy_by_bias() {
            if is_busy {
                roster[index].last_seen = roster.ticks;
            }
            self.has_gone_quiet(index, claimant, false).then_some(())?;
            self.unlocked(|_| drop(lane.lock()));
        }
        // This is against the order of the locks, so it must not wait. A lane in use is not quiet.
        let lane = lane.try_lock().filter(|lane| lane.is_awake())?;
        let is_at_rest = !is_bound && lane.live() == 0 && lane.is_all_marked();
        self.take_lane(lane);
        let is_quiet = self.has_gone_quiet(index, claimant, is_at_rest);
        let taken = is_quiet.then(|| self.put_lane_to_sleep(claimant.timeline));
        self.leave_lane();
        taken
    }

    /// Whether the lane should lose its bins to the claimant. If not, it may be asked to fence.
    fn has_gone_quiet(&mut self, index: usize, claimant: Claimant, is_at_rest: bool) -> bool {
        let roster = &self.shared().roster;
        let away = roster.ticks - roster[index].last_seen;
        let is_urgent = claimant.is_urgent && !roster[index].history.is_contended;
        let is_quiet =
            roster[index].patience.loses_bins(away, is_at_rest) || is_urgent && away != 0;
        if is_urgent && !is_quiet {
            self.summon(index);
        }
        is_quiet
    }

    /// Empties the lane's bins, and has it visit at its next call. Returns where its marked blocks
    /// went.
    pub(super) fn put_lane_to_sleep(&mut self, reuser: Timeline) -> Timeline {
        let (own, marked) = (self.timeline, self.empty_bins(reuser));
        let Some(index) = self.lane.as_ref().map(|lane| lane.index()) else { return marked };
        let (account, unfenced) = (self.shared().roster[index], self.order().unfenced_on(own));
        if account.is_awake {
            // A bound stream is fenced next.
            let unfenced = if self.central.lanes.is_bound(index) { 0 } else { unfenced };
            let overrun =
                self.central.fencing.overrun(self.usage(), unfenced, account.allowance.grant);
            self.shared_mut().roster.put_to_sleep(index, unfenced, overrun);
            self.order_mut().attend(own, false);
        }
        marked
    }

    /// Empties the caller's own bins, unless growing for a request of this size is better. Returns
    /// whether it did.
    pub(crate) fn empty_bins_for(&mut self, size: u64) -> bool {
        let (own, binned, usage) = (self.timeline, self.binned_bytes(), *self.usage());
        let budget = self.central.budget;
        let Some((lane, shared)) = self.lane_and_shared() else { return false };
        let account = &mut shared.roster[lane.index()];
        if binned == 0
            || account.history.keeps_own_blocks()
            || usage.keeps_bins(size) && binned <= bins_kept_in_growth(budget, account.emptied)
        {
            return false;
        }
        account.emptied = if size <= MAX_ROUNDED { account.emptied + 1 } else { 0 };
        self.empty_bins(own);
        true
    }

    /// Moves the lane's idle blocks to the heap, where they can be joined. Those that its mark
    /// covers keep that as their fence. Returns their timeline.
    pub(crate) fn empty_bins(&mut self, reuser: Timeline) -> Timeline {
        let (blocks, own) = (&self.central.blocks, self.timeline);
        let (mut marked, mut unfenced) = (NIL, NIL);
        while let Some((id, cover)) =
            self.lane.as_mut().and_then(|lane| lane.evict(blocks, 0..CLASSES))
        {
            match cover {
                Cover::Clean => self.give_back(id, CLEAN),
                Cover::Marked => blocks.get(id).set_below(core::mem::replace(&mut marked, id)),
                Cover::Unfenced => blocks.get(id).set_below(core::mem::replace(&mut unfenced, id)),
            }
        }
        let mark = self.lane.as_mut().and_then(|lane| lane.begin_mark().1);
        let covered =
            mark.filter(|_| marked != NIL).and_then(|mark| self.timeline_under(mark, reuser));
        self.give_back_all(marked, covered.unwrap_or(own));
        if let Some(Mark { id, .. }) = mark {
            let order = self.order_mut();
            covered.inspect(|&timeline| order.cover_all(timeline, id));
            order.events().release(id);
        }
        self.give_back_all(unfenced, own);
        covered.unwrap_or(own)
    }

    /// A timeline all of whose entries the mark covers: the lane's own, or else a new orphan.
    fn timeline_under(&mut self, mark: Mark, reuser: Timeline) -> Option<Timeline> {
        let own = self.timeline;
        if self.order().has_only_entries_up_to(own, mark.epoch) {
            return Some(own);
        }
        (reuser != own).then(|| self.order_mut().open_orphan_like(own))?
    }

    fn give_back_all(&mut self, mut id: crate::base::vectors::Id, timeline: Timeline) {
        while id != NIL {
            let below = self.central.blocks.get(id).below();
            self.give_back(core::mem::replace(&mut id, below), timeline);
        }
    }
}
