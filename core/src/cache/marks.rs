//! A lane's fences are marks: the blocks stay in the bins, so the next call is still a hit.
//!
//! A free stamps its block, and beginning a mark changes the stamp. The rule: **while a lane has a
//! [`Mark`], that event was recorded after the free of every binned block with another stamp.**
//! Whoever records takes the mark out first, and may put one back only if no other has begun since.

use super::bins::CLASSES;
use super::{Block, LaneGuard};
use crate::driver::Event;
use crate::order::EventId;
use crate::policy::{Allowance, MAX_ROUNDED, class_of};

/// The stamp of a block that has had no work since it was clean.
const CLEAN: u16 = 0;

/// An event that a lane is one user of.
#[derive(Clone, Copy)]
pub(crate) struct Mark {
    pub(crate) id: EventId,
    pub(crate) event: Event,
    /// It also covers the entries of the lane's timeline up to this epoch.
    pub(crate) epoch: u64,
    /// Whether it is the timeline's fence too, which recording it again would put off.
    pub(crate) is_shared: bool,
}

/// Stands for a mark that has begun.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct MarkTicket(u64);

/// What covers the work on a binned block.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Cover {
    Clean,
    Marked,
    Unfenced,
}

#[derive(Default)]
#[repr(C)]
pub(super) struct Marks {
    /// Odd, so that its low bits, the stamp, are never `CLEAN`. When those come round again, a
    /// marked block only counts as unfenced.
    serial: u64,
    unfenced: i64,
    /// The live blocks that the lane has lent: now, after its last free, and when this burst began.
    blocks: i64,
    after_free: i64,
    trough: i64,
    /// How far `unfenced` may rise at rest and in a burst.
    at_rest: i64,
    in_burst: i64,
    margin: Option<u64>,
    /// How many more marks the lane may record without the heap.
    credit: u64,
    mark: Option<Mark>,
}

impl Marks {
    pub(super) fn begin_anew(&mut self) {
        *self = Self { serial: (self.serial | 1) + 2, ..Self::default() };
    }

    #[inline(always)]
    pub(super) fn note_lent(&mut self) {
        self.blocks += 1;
        self.trough = self.after_free;
    }

    #[inline(always)]
    pub(super) fn note_freed(&mut self) {
        self.blocks -= 1;
        self.after_free = self.blocks;
    }

    pub(super) fn note_clean(block: &Block) {
        block.set_stamp(CLEAN);
    }

    #[inline(always)]
    pub(super) fn note_binned(&mut self, block: &Block) {
        block.set_stamp(self.serial as u16);
        self.unfenced += block.size() as i64;
    }

    #[inline(always)]
    pub(super) fn note_unbinned(&mut self, block: &Block) {
        if block.stamp() == self.serial as u16 {
            self.unfenced -= block.size() as i64;
        }
    }

    #[inline]
    pub(super) fn cover_of(&self, block: &Block) -> Cover {
        match block.stamp() {
            CLEAN => Cover::Clean,
            stamp if stamp != self.serial as u16 && self.mark.is_some() => Cover::Marked,
            _ => Cover::Unfenced,
        }
    }
}

impl LaneGuard<'_> {
    #[inline(always)]
    pub(crate) fn live_blocks(&self) -> i64 {
        self.state.marks.blocks
    }

    /// Whether this could well be the stream's last call.
    #[inline(always)]
    pub(crate) fn is_at_rest(&self) -> bool {
        let Marks { blocks, trough, margin, .. } = self.state.marks;
        blocks <= margin.map_or(0, |margin| trough + margin as i64)
    }

    #[inline(always)]
    pub(crate) fn owes_fence(&self) -> bool {
        let Marks { unfenced, at_rest, in_burst, .. } = self.state.marks;
        unfenced > at_rest && (unfenced > in_burst || self.is_at_rest())
    }

    /// Whether another stream could have all its binned blocks, once the GPU has caught up.
    pub(crate) fn is_all_marked(&self) -> bool {
        self.binned().1 == 0 || self.state.marks.mark.is_some() && self.state.marks.unfenced <= 0
    }

    /// `in_heap` is what its timeline has unfenced, which only a fence at the heap can cover.
    #[inline]
    pub(crate) fn allow(&mut self, allowance: &Allowance, in_heap: u64) {
        let at_rest = if self.name().is_bound() { allowance.burst } else { allowance.grant };
        let marks = &mut self.state.marks;
        marks.at_rest = at_rest as i64 - in_heap as i64;
        marks.in_burst = allowance.burst as i64 - in_heap as i64;
        marks.margin = allowance.margin;
        marks.credit = if in_heap == 0 { allowance.marks } else { 0 };
    }

    /// The lane's mark, and a ticket that is the same for as long as the mark is.
    pub(crate) fn mark(&self) -> Option<(MarkTicket, Mark)> {
        self.state.marks.mark.map(|mark| (MarkTicket(self.state.marks.serial), mark))
    }

    /// Takes the mark out. The caller releases its event, or records it again.
    pub(crate) fn begin_mark(&mut self) -> (MarkTicket, Option<Mark>) {
        let marks = &mut self.state.marks;
        (marks.serial, marks.unfenced) = (marks.serial + 2, 0);
        (MarkTicket(marks.serial), marks.mark.take())
    }

    /// Begins a mark that needs nothing of the heap, if this one can be such.
    pub(crate) fn begin_own_mark(&mut self) -> Option<(MarkTicket, Mark)> {
        let is_large = |class| class > class_of(MAX_ROUNDED).0;
        let has_large =
            !self.is_loose() && self.state.bins.last_below(CLASSES).is_some_and(is_large);
        let (is_at_rest, marks) = (self.is_at_rest(), &mut self.state.marks);
        let mark = marks.mark.filter(|mark| !mark.is_shared && !has_large && is_at_rest)?;
        marks.credit = marks.credit.checked_sub(1)?;
        Some((self.begin_mark().0, mark))
    }

    /// Ends a mark with the event that was recorded, if one was. Returns whether the lane kept it.
    pub(crate) fn end_mark(
        &mut self,
        ticket: MarkTicket,
        mark: Option<Mark>,
        is_own: bool,
    ) -> bool {
        let (binned, marks) = (self.binned().0, &mut self.state.marks);
        if ticket != MarkTicket(marks.serial) {
            return false;
        }
        marks.mark = mark;
        if mark.is_none() {
            marks.unfenced = binned as i64;
        }
        self.lane.counts.marks.add((is_own && mark.is_some()).into());
        mark.is_some()
    }
}
