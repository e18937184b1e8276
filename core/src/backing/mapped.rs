//! The driver's half of expandable backing: reserving addresses, and mapping and releasing pages.

use super::{HeapLock, Need, Store};
use crate::driver::{Driver, DriverError, DriverResult};
use crate::order::{CLEAN, Order, Timeline};
use crate::pages::{Creation, Donor, Number, Pages, Plan, Progress, Step, Window};
use crate::policy::{MOST_SLOTS, Usage, room_aside};
use crate::{api::Error, base::vectors::Id};

impl Store {
    fn pages_and_order(&mut self) -> (&mut Pages, &mut Order) {
        (self.pages.as_mut().expect("the backing is expandable"), &mut self.order)
    }

    /// Whether the heap has drained since its pages last moved, if `binned` bytes count as idle.
    #[inline]
    pub(crate) fn should_regroup(&self, own: Timeline, binned: u64) -> bool {
        self.is_scattered
            && self.has_moved_pages
            && self.usage.has_drained(self.usable_bytes(own) + binned)
    }

    pub(crate) fn regroup(&mut self, own: Timeline) -> Result<(), Error> {
        self.has_moved_pages = false;
        let (pages, order) = self.pages_and_order();
        pages.regroup(order, own)
    }

    /// Makes addresses that a pool has had one of its free ranges, if their memory is idle.
    pub(crate) fn recall(
        &mut self,
        pool: Timeline,
        address: u64,
        size: u64,
    ) -> Result<Option<Id>, Error> {
        if let Some(pages) = &mut self.pages
            && !pages.recall(&mut self.order, pool, address, size)?
        {
            return Ok(None);
        }
        self.order.heap_mut().reserve(2)?;
        Ok(self.order.isolate(pool, address, size))
    }

    pub(super) fn pages(&mut self) -> &mut Pages {
        self.pages_and_order().0
    }
}

pub(super) fn at_home<H: HeapLock, T>(
    heap: &mut H,
    call: impl FnOnce(&H::Driver) -> DriverResult<T>,
) -> DriverResult<T> {
    heap.call_driver(|gateway| gateway.at_home(call))
}

/// Reserves addresses in proportion to the limit, unless there are enough.
pub(super) fn reserve_addresses(heap: &mut impl HeapLock) -> Result<(), Error> {
    let geometry = heap.order.geometry();
    if heap.pages.is_none() {
        let (granularity, device) =
            match at_home(heap, |it| Ok((it.page_granularity()?, it.device()))) {
                Err(error) if error.code() == DriverError::NOT_SUPPORTED => {
                    return Err(Error::Unsupported("backing=expandable (mapped memory)"));
                }
                result => result?,
            };
        heap.pages = Some(Pages::new(heap.usage.page_size(granularity), device, geometry)?);
    }
    let page = heap.page_bytes();
    // A fixed capacity has no record to spare for a second range, so its first is for any limit.
    let for_card = Usage { limit: None, ..heap.usage }.slots(page).min(geometry.slots as u64);
    let wish = if geometry.fixed { for_card } else { heap.usage.slots(page) };
    if wish > heap.slots { reserve_slots(heap, wish) } else { Ok(()) }
}

fn reserve_slots(heap: &mut impl HeapLock, wish: u64) -> Result<(), Error> {
    let (page, mut slots) = (heap.page_bytes(), wish);
    let base = loop {
        match at_home(heap, |driver| driver.reserve_addresses(slots * page, page)) {
            Err(_) if slots > 2 * heap.slots + 1 => slots /= 2,
            // A raised limit makes do with the addresses that there are.
            Err(_) if heap.slots != 0 => return Ok(()),
            result => break result?,
        }
    };
    if base == 0 {
        at_home(heap, |driver| driver.free_addresses(base, slots * page))?;
        return Err(Error::Unsupported("backing=expandable at address 0, which means no block"));
    }
    let (pages, order) = heap.pages_and_order();
    let adopted = pages.adopt_range(order, base, slots * page);
    if adopted.is_err() {
        at_home(heap, |driver| driver.free_addresses(base, slots * page))?;
    }
    adopted.map(|()| heap.slots = wish)
}

/// Frees the addresses, once no page is mapped in them.
pub(super) fn free_addresses(heap: &mut impl HeapLock) -> Result<(), Error> {
    while heap.usage.reserved == 0
        && let Some((base, bytes)) = heap.pages.as_mut().and_then(Pages::pop_range)
    {
        at_home(heap, |driver| driver.free_addresses(base, bytes))?;
    }
    Ok(())
}

/// Moves idle pages, and new ones if need be, to adjacent addresses.
pub(super) fn grow(heap: &mut impl HeapLock, need: &Need) -> Result<Option<Id>, Error> {
    if need.is_for_pool && !need.goes_aside() {
        let (own, page) = (heap.timelines().1, heap.page_bytes());
        heap.order.gather_pages(own, need.span().saturating_add(page), page, need.is_pressed);
    }
    let (page, usable) =
        (heap.page_bytes(), heap.usable_bytes(heap.timelines().1) + heap.loose_bytes());
    let lacking = need.size.saturating_sub(usable).next_multiple_of(page);
    let most = |heap: &Store| if need.may_grow { heap.usage.headroom() } else { 0 };
    if lacking > most(heap) {
        return Ok(None);
    }
    let peak = heap.peak_needed.max(heap.order.taken_bytes().saturating_add(need.size));
    if lacking != 0 || prefers_new_page(heap, need, peak) {
        let card_query = heap.card_query();
        let card_free = heap.call_driver(card_query);
        heap.note_card(card_free);
    }
    if lacking > page && lacking > heap.usage.spare() {
        // Page by page, a request that cannot fit would first fill the card.
        at_home(heap, |driver| driver.release_page(driver.create_page(lacking)?))?;
    }
    heap.check_caller()?;
    let (movable, headroom) = (heap.timelines().1, most(heap));
    let (pages, order) = heap.pages_and_order();
    let span = if need.goes_aside() { room_aside(need.span(), page) } else { need.span() };
    let fits = |plan: &Plan| plan.new_pages * page <= headroom;
    let mut plan = pages.plan(order, movable, need.kind, span)?;
    if need.is_pressed
        && movable != CLEAN
        && !order.is_for_graph(movable)
        && !plan.is_some_and(|it| fits(&it))
    {
        // A page moves only as one range, and the caller may have borrowed just a part of it.
        order.join_since(movable, 0, CLEAN);
        plan = pages.plan(order, movable, need.kind, span)?;
    }
    if plan.is_none() && need.is_for_pool && !order.geometry().fixed && heap.slots < MOST_SLOTS {
        // Each of a pool's graphs keeps the addresses that it was captured with.
        let slots = heap.slots;
        reserve_slots(heap, 2 * slots)?;
        if heap.slots > slots {
            return grow(heap, need);
        }
    }
    if plan.is_none() && need.is_pressed {
        // Addresses are short. Idle pages' old mappings can be what blocks every window.
        shrink(heap, u64::MAX)?;
        return if heap.order.geometry().fixed { Err(Error::Capacity("pages")) } else { Ok(None) };
    }
    let Some(plan) = plan.filter(fits) else { return Ok(None) };
    let (pages, order) = heap.pages_and_order();
    let mut window = pages.open_window(order, movable, need.kind, plan)?;
    heap.has_moved_pages |= need.size > page;
    if plan.new_pages != 0 {
        let unusable = (usable + plan.new_pages * page).saturating_sub(need.size);
        heap.is_scattered = heap.usage.is_scattered(unusable.max(2 * page));
        heap.note_growth();
    } else if plan.has_mappings {
        heap.note_remapping();
    }
    let (mut may_go_on, mut may_spend) = (Ok(true), true);
    while may_go_on == Ok(true) && !heap.pages().is_filled(&mut window) {
        may_spend &= prefers_new_page(heap, need, peak);
        may_go_on = match fill_hole(heap, &mut window, may_spend) {
            // The card is fuller than we knew, but idle pages may still serve.
            Err(Error::Driver(error))
                if may_spend && error.code() == DriverError::OUT_OF_MEMORY =>
            {
                (may_spend, heap.grown) = (false, u64::MAX);
                Ok(true)
            }
            filled => filled,
        };
    }
    if may_go_on == Ok(true) {
        heap.peak_needed = heap.peak_needed.max(peak);
    }
    let timeline = heap.timelines().0;
    let (pages, order) = heap.pages_and_order();
    let range = pages.close_window(order, timeline, window);
    let range = may_go_on?.then_some(range);
    if let Some((range, pool)) = range.zip(order.pool_of(timeline))
        && (need.goes_aside() && span > page && order.timeline_of(range) == CLEAN)
        && order.heap_mut().reserve(2).is_ok()
    {
        // While they are clean, the next large block would take the pages that are for outputs.
        let start = order[range].address;
        return Ok(Some(order.take_span(pool, range, start, start + span)));
    }
    Ok(range)
}

/// Whether the need's next hole gets a new page even if there are idle ones.
fn prefers_new_page(heap: &impl HeapLock, need: &Need, peak: u64) -> bool {
    let is_short = !need.may_grow || need.is_pressed || need.is_for_pool;
    !is_short && heap.usage.grows_rather_than_moves(heap.budget(), heap.page_bytes(), peak)
}

/// Returns false if the limit has no room for the page.
fn fill_hole(
    heap: &mut impl HeapLock,
    window: &mut Window,
    prefers_new: bool,
) -> Result<bool, Error> {
    let (movable, page) = (heap.timelines().1, heap.page_bytes());
    let creation = match heap.usage.headroom() >= page {
        true if prefers_new => Creation::Preferred,
        true => Creation::IfNoneIsIdle,
        false => Creation::Never,
    };
    let (pages, order) = heap.pages_and_order();
    let Some(step) = pages.next_step(order, movable, window, creation)? else { return Ok(false) };
    let arriving = if step.donor == Donor::New { page } else { 0 };
    let mut progress = Progress::default();
    heap.usage.arriving += arriving;
    let result = at_home(heap, |driver| run(driver, &step, page, &mut progress));
    heap.usage.arriving -= arriving;
    heap.stats.mappings += u64::from(progress.has_mapped);
    progress.created.inspect(|_| heap.count_arrival(page));
    let timeline = heap.timelines().0;
    let (pages, order) = heap.pages_and_order();
    pages.end_step(order, timeline, window, step, progress);
    result.map_err(Error::from).and(heap.check_caller()).map(|()| true)
}

/// Gives back clean pages, wherever they lie. It never waits.
pub(super) fn shrink(heap: &mut impl HeapLock, bytes: u64) -> Result<bool, Error> {
    let mut left = bytes;
    while left != 0 && heap.pages.is_some() {
        let (pages, order) = heap.pages_and_order();
        let Some(page) = pages.evict_page(order)? else { break };
        let released = unmap_and_release(heap, page);
        heap.pages().end_eviction(page, released == Ok(true));
        if !released? {
            break;
        }
        heap.usage.reserved -= heap.page_bytes();
        // Whoever asks for memory back does not want it spent on speed.
        heap.peak_needed = 0;
        heap.stats.driver_frees += 1;
        left = left.saturating_sub(heap.page_bytes());
    }
    Ok(left != bytes)
}

/// Returns false if another thread is changing one of the page's mappings, or exporting it.
fn unmap_and_release(heap: &mut impl HeapLock, page: Number) -> DriverResult<bool> {
    let (handle, bytes) = (heap.pages().handle_of(page), heap.page_bytes());
    while let Ok(slot) = heap.pages().claim_mapping(page) {
        let Some(slot) = slot else {
            return at_home(heap, |it| it.release_page(handle).map(|()| true));
        };
        let address = heap.pages().address_of(slot);
        let unmapped = at_home(heap, |driver| driver.unmap_page(address, bytes));
        let (pages, order) = heap.pages_and_order();
        pages.end_unmapping(order, slot, unmapped.is_ok());
        unmapped?;
    }
    Ok(false)
}

/// Lets a device use every mapping, now and from now on.
pub(crate) fn grant_access(heap: &mut impl HeapLock, device: u32) -> DriverResult<()> {
    let had_access = heap.pages().begin_grant(device);
    // The second pass finds the mappings that were begun before the first had ended.
    let granted = grant_to_mapped_pages(heap, device).and_then(|()| {
        heap.pages().admit(device, true);
        grant_to_mapped_pages(heap, device)
    });
    heap.pages().end_grant();
    granted.inspect_err(|_| heap.pages().admit(device, had_access))
}

fn grant_to_mapped_pages(heap: &mut impl HeapLock, device: u32) -> DriverResult<()> {
    heap.await_driver_calls();
    let mut from = 0;
    while let Some(slot) =
        heap.pages.as_ref().and_then(|it| it.next_without_access(&heap.order, from, device))
    {
        let (address, bytes) = (heap.pages().address_of(slot), heap.page_bytes());
        at_home(heap, |driver| driver.grant_access(address, bytes, device))?;
        heap.pages().note_access(slot, device);
        from = slot + 1;
    }
    Ok(())
}

fn run(driver: &impl Driver, step: &Step, bytes: u64, progress: &mut Progress) -> DriverResult<()> {
    let handle = match step.donor {
        Donor::New => *progress.created.insert(driver.create_page(bytes)?),
        Donor::Idle(..) | Donor::Loose => step.handle,
    };
    if step.must_unmap {
        driver.unmap_page(step.address, bytes)?;
        progress.has_unmapped = true;
    }
    driver.map_page(step.address, bytes, handle)?;
    progress.has_mapped = true;
    for device in (0..u64::BITS).filter(|device| step.access & (1 << device) != 0) {
        driver.grant_access(step.address, bytes, device)?;
        progress.access |= 1 << device;
    }
    Ok(())
}
