//! Segments that are one driver allocation each, and blocks of CUDA's own pool.

use super::{HeapLock, Need, Store, Supply};
use crate::api::Error;
use crate::base::vectors::Id;
use crate::driver::{Driver, DriverError, DriverResult, Stream, gateway::Gateway};
use crate::heap::{Extent, GRANULE, Kind};
use crate::order::{CLEAN, Role};
use crate::policy::{DRIVER_PAGE, MAX_ROUNDED};

impl Store {
    pub(crate) fn has_vacant_segment(&self) -> bool {
        let mut empty = self.order.heap().segments().empty().iter();
        !self.source.is_mapped() && empty.any(|&id| self.order.whole_and_clean(id).is_some())
    }

    /// Whether a block should keep out of this range's segment, if it has any choice.
    #[inline]
    pub(crate) fn pins(&self, range: Id, block: u64) -> bool {
        let segment = &self.order.heap().segments()[self.order[range].segment];
        let peak = self.peak_taken.max(self.order.taken_bytes().saturating_add(block));
        !self.source.is_mapped()
            && !segment.is_reserved
            && self.usage.pins(segment.size, segment.blocks == 0, block, peak)
    }

    /// Notes that `reserve` has chosen this range.
    pub(crate) fn set_aside(&mut self, range: Id) {
        let segment = self.order[range].segment;
        self.order.heap_mut().segments_mut().set_reserved(segment);
    }

    /// Forgets a whole segment that is in transit, and that the driver has taken back.
    fn forget_segment(&mut self, id: Id) {
        self.usage.reserved -= self.order[id].size;
        self.stats.driver_frees += 1;
        self.order.set_role(id, Role::Spare);
        self.order.heap_mut().discard_segment(id);
    }
}

fn on_pool<D: Driver, T>(
    gateway: &Gateway<D>,
    stream: Stream,
    call: impl FnOnce(&D) -> DriverResult<T>,
) -> DriverResult<T> {
    gateway.at_home(|_| gateway.on_stream(stream, gateway.home(), call))
}

pub(super) fn grow(heap: &mut impl HeapLock, need: &Need) -> Result<Option<Id>, Error> {
    if heap.source.0 == Supply::CudaPool {
        shrink(heap, |kind| kind == Kind::Pooled, u64::MAX)?;
    }
    heap.note_growth();
    // A block of the pool cannot start later to keep clear of a stale pointer.
    if let Some(stream) = need.stream.filter(|_| heap.source.delegates(need) && need.slack == 0) {
        let allocate = |gateway: &Gateway<_>, bytes| {
            on_pool(gateway, stream, |driver| Driver::pool_allocate(driver, bytes, stream))
        };
        match fetch(heap, Kind::Pooled, [need.size; 2], allocate) {
            Err(Error::Driver(error)) if error.code() == DriverError::CAPTURE_IMPLICIT => {}
            result => return result,
        }
    }
    // The driver may hand out a stale pointer's address again, and the block must then start later.
    let (bytes, headroom) = (need.span().saturating_add(need.slack), heap.usage.headroom());
    let padded = bytes.saturating_add((heap.stale_blocks * GRANULE).min(DRIVER_PAGE));
    let least = if padded <= headroom { padded } else { bytes };
    let idle = heap.usable_bytes(heap.timelines().1);
    let is_repeat = heap.order.taken_bytes().saturating_add(least) <= heap.earlier_peak;
    let is_exact = heap.source.is_exact() || least > headroom;
    let wish = match need.is_for_pool {
        _ if is_exact => least,
        true => heap.usage.pool_segment_size(least, need.goes_aside()),
        false => heap.usage.segment_size(least, idle, is_repeat),
    };
    if need.size <= MAX_ROUNDED {
        heap.usage.small = (heap.usage.small + wish).min(heap.usage.reserved);
    }
    fetch(heap, need.kind, [wish, wish.min(padded)], |gateway, bytes| {
        gateway.at_home(|driver| driver.allocate(gateway.memory(), bytes))
    })
}

fn fetch<H: HeapLock>(
    heap: &mut H,
    kind: Kind,
    [wish, least]: [u64; 2],
    allocate: impl Fn(&Gateway<H::Driver>, u64) -> DriverResult<u64>,
) -> Result<Option<Id>, Error> {
    if wish > heap.usage.headroom() {
        return Ok(None);
    }
    // The record is set aside first, so that new memory always has one.
    let segment = heap.order.heap_mut().prepare_segment(kind)?;
    heap.usage.arriving += wish;
    let card_query = heap.card_query();
    let (fetched, card_free) = heap.call_driver(|gateway| {
        // One switch serves all the calls; if it fails, they report it.
        let _scope = gateway.go_home();
        let card_free = card_query(gateway);
        match allocate(gateway, wish) {
            Err(error) if error.code() == DriverError::OUT_OF_MEMORY && least < wish => {
                (allocate(gateway, least).map(|address| (address, least)), card_free)
            }
            result => (result.map(|address| (address, wish)), card_free),
        }
    });
    heap.usage.arriving -= wish;
    heap.note_card(card_free);
    let (address, size) =
        fetched.inspect_err(|_| heap.order.heap_mut().discard_segment(segment))?;
    heap.order.heap_mut().create_segment(segment, address, size);
    heap.count_arrival(size);
    // A block from the pool is ready only in its stream's order.
    let timeline = if kind == Kind::Pooled { heap.timelines().0 } else { CLEAN };
    heap.order.put(segment, timeline, 0);
    Ok(Some(segment))
}

/// Gives back the segments that are no larger than what is still to go, and then one more.
pub(super) fn shrink(
    heap: &mut impl HeapLock,
    is_wanted: impl Fn(Kind) -> bool,
    bytes: u64,
) -> Result<bool, Error> {
    let releasable = |heap: &Store, position: usize| {
        let segment = *heap.order.heap().segments().empty().get(position)?;
        heap.order.whole_and_clean(segment).filter(|&id| is_wanted(heap.order[id].kind))
    };
    let places = |heap: &Store| (0..heap.order.heap().segments().empty().len()).rev();
    let mut left = bytes;
    for position in places(heap) {
        if left == 0 {
            break;
        }
        if let Some(id) = releasable(heap, position).filter(|&id| heap.order[id].size <= left) {
            left -= release(heap, id)?;
        }
    }
    let others =
        places(heap).take_while(|_| left != 0).filter_map(|position| releasable(heap, position));
    if let Some(id) = others.min_by_key(|&id| heap.order[id].size) {
        left = left.saturating_sub(release(heap, id)?);
    }
    Ok(left != bytes)
}

fn release(heap: &mut impl HeapLock, id: Id) -> DriverResult<u64> {
    let Extent { address, size, kind, .. } = heap.order[id];
    heap.order.cut(id, address, size, Role::Transit);
    // The driver waits for running kernels before it frees plain memory.
    heap.stats.host_waits += u64::from(kind != Kind::Pooled);
    heap.call_driver(|gateway| gateway.at_home(|it| it.free(gateway.memory(), address, size)))
        .inspect_err(|_| heap.order.put(id, CLEAN, 0))?;
    heap.forget_segment(id);
    Ok(size)
}

/// Gives a block back to CUDA's pool. Returns false if it lies on the caller's timeline instead.
pub(crate) fn free_to_pool(heap: &mut impl HeapLock, id: Id, stream: Stream) -> bool {
    let address = heap.order[id].address;
    heap.order.set_role(id, Role::Transit);
    let freed =
        heap.call_driver(|gateway| on_pool(gateway, stream, |it| it.pool_free(address, stream)));
    let timeline = heap.timelines().0;
    match freed {
        Ok(()) => heap.forget_segment(id),
        Err(_) => heap.take_back(id, timeline, 0),
    }
    freed.is_ok()
}

/// Lets CUDA's pool, if there is one, keep only `keep` beyond what is in use.
pub(crate) fn trim_pool(heap: &mut impl HeapLock, keep: u64) -> Result<(), Error> {
    let keep = keep.saturating_add(heap.usage.reserved);
    if heap.source.0 == Supply::CudaPool {
        heap.call_driver(|gateway| gateway.at_home(|driver| driver.pool_trim(keep)))?;
    }
    Ok(())
}

/// Waits for the context's work and breaks no capture. The driver does that when it frees plain
/// memory, however little, and not when it frees a block of its pool.
fn wait_without_fence<D: Driver>(gateway: &Gateway<D>) -> DriverResult<()> {
    gateway.check_home()?;
    let memory = gateway.memory();
    gateway.at_home(|driver| driver.free_in_use(memory, driver.allocate(memory, GRANULE)?, GRANULE))
}

/// Frees the segments with no blocks that no fence could be had for. The driver waits for them.
pub(super) fn close(heap: &mut impl HeapLock) -> Result<(), Error> {
    let mut result = Ok(());
    for position in 0..heap.order.heap().segments().empty().len() {
        let segments = heap.order.heap().segments();
        let id = segments.empty()[position];
        if heap.order.is_vacant(id) {
            let (address, size) = (segments[id].address, segments[id].size);
            let is_pooled = heap.order[segments[id].first].kind == Kind::Pooled;
            let freed = heap.call_driver(|gateway| {
                if is_pooled {
                    wait_without_fence(gateway)?;
                }
                gateway.at_home(|driver| driver.free_in_use(gateway.memory(), address, size))
            });
            heap.usage.reserved -= if freed.is_ok() { size } else { 0 };
            result = result.and(freed);
        }
    }
    Ok(result?)
}
