//! Where memory comes from: plain segments, one driver allocation a block, CUDA's own pool, or
//! mapped pages. The rooms above ask through [`grow`], [`shrink`] and [`Source`], and never which.

mod mapped;
mod segments;
mod sharing;

use crate::api::{Backing, Budget, Config, Error, Policy, Stats};
use crate::base::vectors::Id;
use crate::driver::{Driver, DriverError, Memory, Stream, gateway::Gateway};
use crate::heap::{GRANULE, Kind};
use crate::order::{CLEAN, FenceRef, Order, Timeline};
use crate::{pages::Pages, policy::Usage};
pub(crate) use mapped::grant_access;
pub(crate) use segments::{free_to_pool, trim_pool};
#[cfg(feature = "std")]
pub(crate) use sharing::export;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Supply {
    Segments,
    Direct,
    CudaPool,
    Pages,
}

/// What the rooms above may know about where memory comes from.
#[derive(Clone, Copy)]
pub(crate) struct Source(Supply, Gap);

/// The bytes to leave after each block, so that an overrun does not land in the next one.
#[derive(Clone, Copy)]
struct Gap(u64);

impl Source {
    pub(crate) fn of(config: &Config) -> Self {
        let supply = match (config.backing, config.policy) {
            (Backing::Expandable, _) => Supply::Pages,
            (_, Policy::Cache) => Supply::Segments,
            (_, Policy::Async) => Supply::CudaPool,
            (_, Policy::Direct) => Supply::Direct,
        };
        Self(supply, Gap(if config.sanitizer { GRANULE } else { 0 }))
    }

    /// The size to find room for, unless memory is short.
    pub(crate) fn with_gap(self, bytes: u64) -> u64 {
        bytes.saturating_add(self.1.0)
    }

    /// Whether freed blocks may lie in bins. A hit would leave no gap.
    pub(crate) fn has_bins(self) -> bool {
        self.caches() && self.1.0 == 0
    }

    /// Whether freed memory is kept for reuse, and memory may be reserved ahead.
    pub(crate) fn caches(self) -> bool {
        matches!(self.0, Supply::Segments | Supply::Pages)
    }

    /// Whether each block is a new allocation of exactly its size, as a sanitizer needs.
    pub(crate) fn is_exact(self) -> bool {
        self.0 == Supply::Direct
    }

    /// Whether idle memory serves, or goes back without a wait, wherever it lies. Such memory is
    /// not the context's, and so outlives a reset.
    pub(crate) fn is_mapped(self) -> bool {
        self.0 == Supply::Pages
    }

    /// Whether any blocks come from CUDA's pool, which belongs to no context either.
    pub(crate) fn has_pool(self) -> bool {
        self.0 == Supply::CudaPool
    }

    /// Whether CUDA's pool serves the need. In a capture its blocks would belong to the graph.
    pub(crate) fn delegates(self, need: &Need) -> bool {
        self.0 == Supply::CudaPool && need.stream.is_some() && need.alignment == GRANULE
    }
}

/// The memory that a request needs.
#[derive(Clone, Copy)]
pub(crate) struct Need {
    /// As requested, and as it will be carved.
    pub(crate) bytes: u64,
    pub(crate) size: u64,
    pub(crate) alignment: u64,
    pub(crate) kind: Kind,
    /// The caller's stream, unless that is being captured.
    pub(crate) stream: Option<Stream>,
    /// Extra bytes for a new segment, once one has had a stale pointer at every possible start.
    pub(crate) slack: u64,
    /// Set when memory is short: searches then miss nothing, whatever they cost.
    pub(crate) is_pressed: bool,
    /// Whether it may be met with more memory, and not only by moving pages.
    pub(crate) may_grow: bool,
    /// Set once no memory is left that it could wait for, past the budget.
    pub(crate) has_waited: bool,
    /// Set when the card, and not the limit, had no room.
    pub(crate) was_refused: bool,
    /// Whether a graph pool will keep the memory, and so keep any that is spent on speed.
    pub(crate) is_for_pool: bool,
}

impl Need {
    /// The size of a range that fits wherever it starts.
    pub(crate) fn span(&self) -> u64 {
        self.size.saturating_add(self.alignment - GRANULE)
    }

    /// Whether it is one of a pool's small blocks or likely outputs, which are packed together.
    fn goes_aside(&self) -> bool {
        self.is_for_pool && self.kind == Kind::Small && !self.is_pressed
    }
}

/// The heap's lock, as a backing needs it.
pub(crate) trait HeapLock: core::ops::DerefMut<Target = Store> {
    type Driver: Driver;
    /// The timeline that covers the caller's work, and the one whose pages it may move.
    fn timelines(&self) -> (Timeline, Timeline);
    fn budget(&self) -> Budget;
    /// Unlocks, makes the call, and locks again. A request that runs short waits for the call.
    fn call_driver<T>(&mut self, call: impl FnOnce(&Gateway<Self::Driver>) -> T) -> T;
    fn await_driver_calls(&mut self);
    /// Tells the policy that the caller takes new memory, or maps pages that it had.
    fn note_growth(&mut self);
    fn note_remapping(&mut self);
    /// Fails if the caller's timeline could not be had again after a call.
    fn check_caller(&self) -> Result<(), Error>;
}

/// All the memory that has been taken from the driver.
pub(crate) struct Store {
    order: Order,
    source: Source,
    pages: Option<Pages>,
    usage: Usage,
    /// Only the figures about the driver are kept here.
    stats: Stats,
    /// Blocks that were live at a reset and have not been freed.
    stale_blocks: u64,
    /// The bytes taken since the driver was last asked how full the card is.
    grown: u64,
    /// How many slots the last reservation of addresses asked for.
    slots: u64,
    /// The most bytes that have been in blocks: so far, and in earlier passes of the job.
    peak_taken: u64,
    earlier_peak: u64,
    /// The most that blocks and a request came to when no range could serve it. Unlike
    /// `peak_taken`, it does not rise as bins fill with memory that was to spare.
    peak_needed: u64,
    is_scattered: bool,
    has_moved_pages: bool,
}

impl Store {
    pub(crate) fn new(order: Order, source: Source, usage: Usage) -> Self {
        let stats = Stats::default();
        Self {
            order,
            source,
            pages: None,
            usage,
            stats,
            stale_blocks: 0,
            grown: u64::MAX,
            slots: 0,
            peak_taken: 0,
            earlier_peak: 0,
            peak_needed: 0,
            is_scattered: false,
            has_moved_pages: false,
        }
    }

    pub(crate) fn order(&self) -> &Order {
        &self.order
    }

    pub(crate) fn order_mut(&mut self) -> &mut Order {
        &mut self.order
    }

    pub(crate) fn usage(&self) -> &Usage {
        &self.usage
    }

    pub(crate) fn set_caps(&mut self, limit: Option<u64>, keep: Option<u64>) {
        self.usage.limit = limit;
        self.usage.keep = if self.source.is_exact() { Some(0) } else { keep };
    }

    pub(crate) fn stats(&self) -> Stats {
        Stats { reserved_bytes: self.usage.reserved, limit_bytes: self.usage.limit, ..self.stats }
    }

    pub(crate) fn reset_peak(&mut self) {
        self.stats.peak_reserved_bytes = self.usage.reserved;
    }

    /// The unit in which the limit can be used.
    pub(crate) fn page_bytes(&self) -> u64 {
        self.pages.as_ref().map_or(1, Pages::page_bytes)
    }

    /// The bytes that are reserved but neither live nor in a bin.
    pub(crate) fn idle_bytes(&self) -> u64 {
        self.order.idle_bytes() + self.loose_bytes()
    }

    fn loose_bytes(&self) -> u64 {
        self.pages.as_ref().map_or(0, Pages::loose_bytes)
    }

    /// The free bytes that the owner of a timeline may have.
    fn usable_bytes(&self, own: Timeline) -> u64 {
        let heap = self.order.heap();
        heap.list_bytes(CLEAN) + if own == CLEAN { 0 } else { heap.list_bytes(own) }
    }

    pub(crate) fn has_stale_blocks(&self) -> bool {
        self.stale_blocks != 0
    }

    /// Takes back a block, as [`Order::free`] does.
    #[inline]
    pub(crate) fn take_back(&mut self, id: Id, timeline: Timeline, merge_bytes: u64) {
        if self.order.role(id) == crate::order::Role::Stale {
            self.stale_blocks -= 1;
            return self.order.discard(id);
        }
        self.peak_taken = self.peak_taken.max(self.order.taken_bytes());
        self.order.free(id, timeline, merge_bytes);
        if Usage::ends_pass(self.order.taken_bytes(), self.peak_taken) {
            self.earlier_peak = self.peak_taken;
        }
    }

    /// Forgets what a reset has taken, and returns how many live blocks that was.
    pub(crate) fn forget_after_reset(&mut self, keeps_pool: bool) -> u64 {
        if self.source.is_mapped() {
            return 0;
        }
        let (blocks, kept) = self.order.forget_memory(|kind| keeps_pool && kind == Kind::Pooled);
        self.usage.reserved = kept;
        self.stale_blocks += blocks;
        blocks
    }

    /// Whether giving memory back could be possible, now or after a wait.
    pub(crate) fn may_shrink(&self) -> bool {
        self.source.is_mapped() || !self.order.heap().segments().empty().is_empty()
    }

    /// Whether a fence that has yet to be recorded would let more memory go back.
    pub(crate) fn needs_fence_to_shrink(&self) -> bool {
        self.source.is_mapped() || self.order.has_unfenced_vacancy()
    }

    /// A fence that keeps memory, freed before `cutoff`, from going back, and about how much. The
    /// search goes on from `place`.
    pub(crate) fn fence_to_shrink(
        &mut self,
        cutoff: u64,
        takes_all: bool,
        place: &mut usize,
    ) -> Option<(FenceRef, u64)> {
        match self.source.0 {
            Supply::Pages => self.order.fence_before(cutoff).map(|fence| (fence, u64::MAX)),
            _ => self.order.fence_to_vacate(cutoff, takes_all, place),
        }
    }

    /// For a driver call that is being made anyway: asks for the card's free bytes, if that is due.
    /// The host's free memory says too little to go by.
    fn card_query<D: Driver>(&self) -> impl Fn(&Gateway<D>) -> Option<u64> + use<D> {
        let is_due = self.usage.is_card_worth_asking(self.grown);
        move |gateway| {
            (is_due && gateway.memory() == Memory::Device).then_some(())?;
            Some(gateway.at_home(|driver| driver.memory_info(Memory::Device)).ok()?.0)
        }
    }

    fn note_card(&mut self, free: Option<u64>) {
        let Some(free) = free else { return };
        self.usage.elsewhere =
            self.usage.total.saturating_sub(free).saturating_sub(self.usage.reserved);
        self.grown = 0;
    }

    fn count_arrival(&mut self, bytes: u64) {
        self.usage.reserved += bytes;
        self.stats.peak_reserved_bytes = self.stats.peak_reserved_bytes.max(self.usage.reserved);
        self.stats.driver_allocations += 1;
        self.grown = self.grown.saturating_add(bytes);
    }
}

/// Readies a new store, or one whose limit has been raised.
pub(crate) fn open(heap: &mut impl HeapLock) -> Result<(), Error> {
    if heap.source.is_mapped() { mapped::reserve_addresses(heap) } else { Ok(()) }
}

/// Makes a free range for the need, or none if the limit or the driver has no room.
pub(crate) fn grow(heap: &mut impl HeapLock, need: &mut Need) -> Result<Option<Id>, Error> {
    let grown = match heap.source.0 {
        Supply::Pages => mapped::grow(heap, need),
        _ if need.may_grow => segments::grow(heap, need),
        _ => Ok(None),
    };
    match grown {
        Err(Error::Driver(error)) if error.code() == DriverError::OUT_OF_MEMORY => {
            (need.was_refused, heap.grown) = (true, u64::MAX);
            Ok(None)
        }
        grown => grown,
    }
}

/// Gives back clean memory until `bytes` have gone, and returns whether any did.
pub(crate) fn shrink(heap: &mut impl HeapLock, bytes: u64) -> Result<bool, Error> {
    match heap.source.0 {
        Supply::Pages => mapped::shrink(heap, bytes),
        _ => segments::shrink(heap, |_| true, bytes),
    }
}

/// Gives back what is left at the allocator's end, as far as that is safe.
pub(crate) fn close(heap: &mut impl HeapLock) -> Result<(), Error> {
    if heap.source.is_mapped() { mapped::free_addresses(heap) } else { segments::close(heap) }
}
