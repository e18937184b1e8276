//! How much to take from the driver, and when memory may be spent on speed.
//!
//! The card is a limit too: every rule goes by the lower of the limit and what the card can give.

use super::sizes::{ALWAYS_ROUNDED, MAX_ROUNDED};
use super::{GIB, MIB, room_aside};
use crate::{api::Budget, heap::GRANULE};

/// What the driver rounds its own allocations to.
pub(crate) const DRIVER_PAGE: u64 = 2 * MIB;
/// The most pages that one reservation has addresses for.
pub(crate) const MOST_SLOTS: u64 = 1 << 24;

/// What an allocator has taken from the driver, and may take.
#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    pub(crate) reserved: u64,
    /// How much has been fetched for small blocks, at most the reserved bytes.
    pub(crate) small: u64,
    /// Being fetched from the driver, and so already counted towards the limit.
    pub(crate) arriving: u64,
    pub(crate) limit: Option<u64>,
    pub(crate) keep: Option<u64>,
    /// The size of the card, or of the host's memory.
    pub(crate) total: u64,
    /// What others had of the card when the driver was last asked. It guides, and never refuses.
    pub(crate) elsewhere: u64,
}

impl Usage {
    /// The most that could ever be reserved.
    pub(crate) fn most(&self) -> u64 {
        self.limit.unwrap_or(u64::MAX).min(self.total)
    }

    /// The most that can be reserved as the card is now.
    #[inline]
    pub(crate) fn ceiling(&self) -> u64 {
        self.limit.unwrap_or(u64::MAX).min(self.total - self.elsewhere)
    }

    /// The bytes that the limit still allows.
    pub(crate) fn headroom(&self) -> u64 {
        self.limit.unwrap_or(u64::MAX).saturating_sub(self.reserved + self.arriving)
    }

    /// The bytes that both the limit and the card still have room for.
    pub(crate) fn spare(&self) -> u64 {
        self.ceiling().saturating_sub(self.reserved + self.arriving)
    }

    /// Whether some memory may be spent on speed.
    #[inline]
    pub(crate) fn is_roomy(&self) -> bool {
        self.reserved + MAX_ROUNDED <= self.ceiling() / 3
    }

    pub(crate) fn rounds_up_to(&self) -> u64 {
        if self.is_roomy() { MAX_ROUNDED } else { ALWAYS_ROUNDED }
    }

    /// Whether a request may grow the heap while bins have idle blocks. Emptying bins that are in
    /// use would only trade one miss for many.
    pub(crate) fn keeps_bins(&self, request: u64) -> bool {
        self.is_roomy() && request <= MAX_ROUNDED
    }

    /// Whether pages are worth regrouping, if `unusable` free bytes lay in parts of pages when it
    /// last had to grow. Each run of free pages ends in such a part, and moves make ever more runs.
    /// But regrouped pages must be moved again.
    pub(crate) fn is_scattered(&self, unusable: u64) -> bool {
        unusable > self.reserved / 48
    }

    /// Whether a hole gets a new page although an idle one could move there, in a job whose blocks
    /// come to `peak` bytes. A move breaks up the run that the page leaves, which takes more moves
    /// later, and with nothing to spare they never end. A few percent are enough for most loops,
    /// and parts of pages add about one more.
    pub(crate) fn grows_rather_than_moves(&self, budget: Budget, page: u64, peak: u64) -> bool {
        let then = self.reserved + self.arriving + page;
        let (extra, has_room) = match budget {
            // Under a framework the host often sets the pace, so a move delays the job, and most
            // of the card is there to be used. The rest is left to libraries that call the driver.
            Budget::Unlimited => (peak / 16, then <= self.ceiling() / 8 * 7),
            _ => (peak / 32, self.is_roomy()),
        };
        then <= peak.saturating_add(extra) && has_room && self.keep.is_none()
    }

    /// Whether a job has come to the end of a pass, when `taken` bytes are left of its `peak`.
    pub(crate) fn ends_pass(taken: u64, peak: u64) -> bool {
        taken <= peak / 8
    }

    /// Whether so little is in use that the heap may as well start afresh.
    pub(crate) fn has_drained(&self, idle: u64) -> bool {
        idle >= self.reserved - self.reserved / 64
    }

    /// Whether to ask the driver about the card, after `grown` bytes since the last time. Asking
    /// costs about as much as a small allocation.
    pub(crate) fn is_card_worth_asking(&self, grown: u64) -> bool {
        grown >= (self.spare() / 16).min(GIB)
    }

    /// How large a segment to fetch for `need` bytes, which the headroom must allow, while `idle`
    /// bytes could not serve it.
    pub(crate) fn segment_size(&self, need: u64, idle: u64, is_repeat: bool) -> u64 {
        // One thread at a time grows ahead, and only while a segment need not be given back.
        let may_grow_ahead = self.is_roomy() && self.keep.is_none() && self.arriving == 0;
        let ahead = match need {
            _ if !may_grow_ahead => 0,
            // Small blocks come in numbers, and the driver is slow.
            ..=MAX_ROUNDED => (self.reserved / 16).min(16 * MIB).max(self.small / 32),
            // A job that has ended a pass, and needs no more than before, has no rising sizes.
            _ if is_repeat => 0,
            // Idle memory that was too small is evidence of them.
            _ => idle.min(2 * need).min(need + self.ceiling() / 32),
        };
        self.whole_pages(need, ahead)
    }

    /// The same for a graph pool, which would keep for good whatever it took ahead of need.
    pub(crate) fn pool_segment_size(&self, need: u64, is_aside: bool) -> u64 {
        let is_worthwhile = is_aside && self.ceiling() >= 16 * DRIVER_PAGE;
        self.whole_pages(need, if is_worthwhile { room_aside(need, DRIVER_PAGE) } else { 0 })
    }

    fn whole_pages(&self, need: u64, ahead: u64) -> u64 {
        // A tiny limit or `keep` would be used up by a single page.
        let page = DRIVER_PAGE.min(self.ceiling() / 16).min(self.keep.unwrap_or(u64::MAX) / 2);
        let size = need.max(ahead).next_multiple_of(1 << page.max(GRANULE).ilog2());
        size.min(self.headroom() / GRANULE * GRANULE).max(need)
    }

    /// Whether a block would pin this segment at too high a price, since an empty one can be traded
    /// for another size. `peak` is the most that the job's blocks have come to.
    #[inline]
    pub(crate) fn pins(&self, segment: u64, is_empty: bool, block: u64, peak: u64) -> bool {
        let is_loose = segment > 2 * block + 16 * MIB;
        // Keeping out of segments makes the heap grow, which is no use to a job that fits twice.
        let fits_twice = || peak <= self.ceiling() / 2 && self.reserved <= self.ceiling() / 3 * 2;
        let is_costly = || match (is_empty, self.is_roomy() || fits_twice()) {
            (true, true) => {
                segment - block > self.ceiling() / 16
                    || segment > self.ceiling() / 64 && block < segment / 32
            }
            (true, false) => true,
            (false, true) => segment > self.ceiling() / 8 && block < segment / 16,
            (false, false) => segment > self.ceiling() / 16 && block < segment / 4,
        };
        is_loose && is_costly()
    }

    /// Whether such a block may get a segment of its own. Half of what is spare is left for smaller
    /// blocks, which pin at a higher price.
    pub(crate) fn has_room_to_spare(&self, block: u64) -> bool {
        2 * block + DRIVER_PAGE <= self.spare()
    }

    /// Mapping costs by the page, and part of a page is lost at each edge of a run of blocks.
    pub(crate) fn page_size(&self, granularity: u64) -> u64 {
        let wish = (self.ceiling() / 4096).clamp(1, 4 * MIB);
        (1 << wish.ilog2()).max(granularity.next_power_of_two())
    }

    /// How many pages to reserve addresses for. Holes use up addresses, not memory.
    pub(crate) fn slots(&self, page: u64) -> u64 {
        (self.most().saturating_mul(8) / page).clamp(256, MOST_SLOTS).next_power_of_two()
    }

    #[cfg(all(test, not(loom)))]
    pub(super) fn of_card(total: u64) -> Self {
        Self { total, ..Self::default() }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    fn holding(reserved: u64, limit: Option<u64>) -> Usage {
        Usage { reserved, limit, ..Usage::of_card(80 * GIB) }
    }

    #[test]
    fn a_segment_grows_ahead_only_on_evidence_and_on_one_thread() {
        let usage = holding(GIB, None);
        assert_eq!(usage.segment_size(100 * MIB, 0, false), 100 * MIB);
        assert_eq!(usage.segment_size(100 * MIB, 150 * MIB, false), 150 * MIB);
        assert_eq!(usage.segment_size(100 * MIB, GIB, false), 200 * MIB);
        assert_eq!(usage.segment_size(100 * MIB, GIB, true), 100 * MIB);
        assert_eq!(Usage { arriving: MIB, ..usage }.segment_size(100 * MIB, GIB, false), 100 * MIB);
        assert_eq!(holding(MIB, Some(100 * MIB)).segment_size(99 * MIB, MIB, false), 99 * MIB);
    }

    #[test]
    fn a_full_card_counts_as_a_limit() {
        let (limited, far) = (holding(900 * MIB, Some(GIB)), holding(900 * MIB, None));
        for near in [limited, Usage { elsewhere: 79 * GIB, ..far }] {
            assert!(near.rounds_up_to() < far.rounds_up_to());
            assert!(near.pins(500 * MIB, true, 2 * MIB, 800 * MIB));
            assert!(near.has_room_to_spare(2 * MIB) && !near.has_room_to_spare(200 * MIB));
        }
        assert!(!far.pins(500 * MIB, true, 2 * MIB, 800 * MIB));
    }

    #[test]
    fn a_small_block_keeps_out_of_a_huge_segment_even_with_room_to_spare() {
        let usage = holding(20 * GIB, None);
        assert!(usage.pins(20 * GIB, true, GIB, 0) && usage.pins(20 * GIB, false, MIB, 0));
        assert!(!usage.pins(20 * GIB, true, 18 * GIB, 0));
    }

    #[test]
    fn a_poor_fit_is_costly_only_once_the_job_or_the_heap_nears_the_ceiling() {
        let pins =
            |reserved, peak| holding(reserved * GIB, None).pins(GIB, true, GIB / 4, peak * GIB);
        assert!(!pins(45, 30) && pins(45, 42) && pins(60, 30));
    }

    #[test]
    fn bins_are_kept_only_for_a_small_request_far_from_the_ceiling() {
        let usage = holding(GIB, None);
        assert!(usage.keeps_bins(MIB) && !usage.keeps_bins(5 * MIB));
        assert!(!holding(GIB, Some(2 * GIB)).keeps_bins(MIB));
        assert!(usage.is_scattered(GIB / 20) && !usage.is_scattered(GIB / 100));
        assert!(Usage::ends_pass(MIB, GIB) && !Usage::ends_pass(GIB / 2, GIB));
        assert!(usage.has_drained(GIB - MIB) && !usage.has_drained(GIB / 2));
    }

    #[test]
    fn new_pages_are_preferred_only_near_the_peak_and_far_from_the_ceiling() {
        let grows = |usage: Usage, peak| usage.grows_rather_than_moves(Budget::Auto, 4 * MIB, peak);
        let usage = holding(GIB, None);
        assert!(grows(usage, GIB) && !grows(usage, GIB - 30 * MIB));
        assert!(!grows(holding(GIB, Some(2 * GIB)), GIB));
        assert!(!grows(Usage { keep: Some(GIB), ..usage }, GIB));
    }

    #[test]
    fn pages_and_addresses_follow_the_limit() {
        let (card, small) = (holding(0, None), holding(0, Some(GIB)));
        assert_eq!((card.page_size(2 * MIB), small.page_size(2 * MIB)), (4 * MIB, 2 * MIB));
        assert_eq!(small.slots(2 * MIB) * 2 * MIB, 8 * GIB);
    }
}
