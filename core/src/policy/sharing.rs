//! When one stream's idle memory goes to another, and when threads are kept out of each other's way.
//!
//! Time here is counted in *ticks*: one for each visit to the heap, and many for each new stream.

use super::{GIB, IS_MODEL, MIB};
use crate::api::Budget;

/// A new stream is a sign that an old one has died.
pub(crate) const TICKS_A_NEW_STREAM: u64 = 64;
/// A stream has called lately for this long: about as long as sixteen new ones take.
const LATELY: u64 = 16 * TICKS_A_NEW_STREAM;
/// A lane in the middle of a burst is left alone for this long.
const GRACE: u64 = if IS_MODEL { 4 } else { 2 * TICKS_A_NEW_STREAM };

/// How long a stream has been known to stay away. It starts at zero, so the bins of a stream that
/// has died go to others at once, and one that comes back loses them only once or twice.
#[derive(Clone, Copy, Default)]
pub(crate) struct Patience(u64);

impl Patience {
    /// For a stream that lost its bins, and came back after `away` ticks.
    pub(crate) fn after_return(self, away: u64) -> Self {
        Self((2 * away.max(self.0)).clamp(GRACE, 1 << 16))
    }

    pub(crate) fn loses_bins(self, away: u64, is_at_rest: bool) -> bool {
        away >= if is_at_rest { self.0 } else { self.0.max(GRACE) }
    }

    pub(crate) fn has_called_lately(self, away: u64) -> bool {
        away < self.0.max(LATELY)
    }
}

/// The reserved bytes past which a request borrows or waits rather than grows. `needed` is the
/// bytes in blocks, and what the streams that have called lately need beyond them at their peaks.
pub(crate) fn budget_bytes(budget: Budget, needed: u64, ceiling: u64) -> u64 {
    match budget {
        // They will have to take turns, and had better do so while the heap has room to choose.
        Budget::Auto if needed > ceiling => ceiling / 3 * 2,
        // Enough to keep a GPU that is behind supplied with work.
        Budget::Auto => needed.saturating_add(GIB),
        Budget::Bytes(bytes) => bytes,
        Budget::Unlimited => u64::MAX,
    }
}

/// Whether a stream with this `peak` leaves clean memory to others, which need `rivals` bytes to
/// reach theirs. All that it touches is its own until the GPU catches up, so with no budget to stop
/// them, streams that took the best fit would each spread over the heap and make the next one grow.
/// A poorer fit costs some mappings, which a minor stream beside a main one is not worth.
pub(crate) fn is_frugal(budget: Budget, peak: u64, rivals: u64) -> bool {
    budget == Budget::Unlimited && rivals > peak / 4
}

/// The bytes that a lane may leave idle in its bins while the heap grows for it. They are surely in
/// use if small requests alone have had them `emptied` again and again. With no budget, as under a
/// framework, a miss is lost in the caller's own cost, and the memory is worth more than the hits.
pub(crate) fn bins_kept_in_growth(budget: Budget, emptied: u64) -> u64 {
    if budget == Budget::Unlimited { 0 } else { (2 + emptied) * 32 * MIB }
}

/// The bytes that a lane may keep in its bins at a miss, if it must shed the rest, when its live
/// blocks have risen or fallen in number by `swing` since it last did. Idle blocks keep ranges
/// from joining, and the blocks that are placed around them stay scattered, which costs about as
/// much memory as the bins hold. A loop over a few temporaries has no such swing, and ends in hits.
#[inline]
pub(crate) fn bins_kept_at_miss(budget: Budget, taken: u64, swing: u64) -> Option<u64> {
    let is_due = swing >= if IS_MODEL { 2 } else { 16 };
    (budget == Budget::Unlimited && is_due).then_some(taken / 256)
}

/// How often threads have lately found the heap's lock taken.
#[derive(Clone, Copy, Default)]
pub(crate) struct Contention(u32);

impl Contention {
    /// It rises fast and falls slowly, because its cure takes away its cause.
    #[inline]
    pub(crate) fn note(&mut self, had_to_wait: bool) {
        self.0 = if had_to_wait { (self.0 + 32).min(4096) } else { self.0.saturating_sub(1) };
    }

    pub(crate) fn is_high(self, was_high: bool) -> bool {
        self.0 > if was_high { 0 } else { 1024 }
    }
}

/// A loose lane serves a request from a block of up to four times its size, rather than go to
/// the heap, while its live blocks waste less than [`MAX_LOOSE_WASTE`].
pub(crate) const LOOSE_CLASSES: usize = 16;
pub(crate) const MAX_LOOSE_WASTE: u64 = 256 * MIB;

/// After threads have taken turns to wait for a lane this often, each gets a lane of its own on
/// that stream, out of [`LANES_A_STREAM`].
pub(crate) const COLLISIONS_TO_SPLIT: u32 = 32;
pub(crate) const LANES_A_STREAM: u64 = 32;

/// After another thread has needed a binding's lane, the binding takes the lock for this many
/// calls. That costs about as much as interrupting it did, so neither cost can swamp the other.
pub(crate) const CALLS_TO_REBIAS: u32 = if IS_MODEL { 2 } else { 1024 };

/// A lane that has made this many allocations with no other in between has the heap to itself, and
/// harms nobody by joining ranges eagerly.
pub(crate) const SOLO_STREAK: u32 = if IS_MODEL { 2 } else { 16 };

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_stream_that_came_back_keeps_its_bins_and_its_budget_for_as_long_again() {
        let new = Patience::default();
        assert!(new.loses_bins(0, true) && !new.loses_bins(0, false));
        assert!(new.has_called_lately(15 * TICKS_A_NEW_STREAM) && !new.has_called_lately(5_000));
        let known = new.after_return(5_000);
        assert!(!known.loses_bins(5_000, true) && known.has_called_lately(5_000));
        assert!(known.after_return(u64::MAX / 4).loses_bins(1 << 20, false));
    }

    #[test]
    fn only_the_automatic_budget_follows_the_need() {
        assert_eq!(budget_bytes(Budget::Auto, 3 * GIB, 80 * GIB), 4 * GIB);
        assert_eq!(budget_bytes(Budget::Bytes(GIB), 3 * GIB, 80 * GIB), GIB);
    }

    #[test]
    fn streams_whose_peaks_cannot_all_fit_take_turns_early() {
        assert!(budget_bytes(Budget::Auto, 3 * GIB, 3 * GIB) >= 3 * GIB);
        assert!(budget_bytes(Budget::Auto, 4 * GIB, 3 * GIB) <= 2 * GIB);
    }

    #[test]
    fn more_bins_are_kept_once_they_have_proved_their_use_and_none_with_no_budget() {
        assert!(bins_kept_in_growth(Budget::Auto, 0) < bins_kept_in_growth(Budget::Auto, 9));
        assert_eq!(bins_kept_in_growth(Budget::Unlimited, 9), 0);
    }

    #[test]
    fn an_occasional_wait_is_not_contention_and_a_run_of_them_is_remembered() {
        let mut contention = Contention::default();
        (0..10_000).for_each(|visit| contention.note(visit % 50 == 0));
        assert!(!contention.is_high(false));
        (0..100).for_each(|_| contention.note(true));
        assert!(contention.is_high(false));
        (0..3_000).for_each(|_| contention.note(false));
        assert!(contention.is_high(true) && !contention.is_high(false));
    }
}
