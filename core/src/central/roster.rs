//! The heap's account of each lane, and the sums over them that the policy goes by.
//!
//! A lane is *awake* from a visit until its bins are taken away, and *recent* for longer. Only an
//! awake lane has blocks in its bins, so only it can serve a call without visiting.

use alloc::vec::Vec;

use crate::base::vectors::{Full, make_room, with_room};
use crate::cache::Counts;
use crate::order::Timeline;
use crate::policy::{Allowance, Contention, History, MAX_ROUNDED, Others, Patience, SOLO_STREAK};

#[derive(Clone, Copy, Default)]
pub(super) struct Account {
    pub(super) timeline: Timeline,
    pub(super) history: History,
    pub(super) allowance: Allowance,
    /// Until the allowance is worked out again.
    pub(super) visits_left: u8,
    pub(super) patience: Patience,
    /// The tick at which it was last seen to be in use.
    pub(super) last_seen: u64,
    /// The number of the last rivalry that it knows of.
    pub(super) rivalry: u64,
    /// Its counts at its last visit, and when they were last put in the statistics.
    pub(super) visited: Counts,
    pub(super) booked: Counts,
    /// Its requested bytes when they were last handed in.
    pub(super) requested: u64,
    /// What it needs at its peak beyond the blocks that it has.
    pub(super) shortfall: u64,
    /// What it left unfenced when it went to sleep: within its grant, and as overrun.
    left: u64,
    overrun: u64,
    /// Its blocks freed elsewhere, less those freed into its bins, of late.
    pub(super) exports: i64,
    /// How often in a row its own small requests have emptied its bins.
    pub(super) emptied: u64,
    /// How many blocks it had live when a miss last made it shed its bins.
    pub(super) blocks_at_shedding: i64,
    /// Someone else needs it to fence at its next call.
    pub(super) is_wanted: bool,
    pub(super) is_awake: bool,
    /// Its place among the recent lanes.
    position: Option<u16>,
}

impl Account {
    /// For a change that outdates the allowance.
    pub(super) fn revise(&mut self) -> &mut History {
        self.visits_left = 0;
        &mut self.history
    }

    /// Notes that a block has had to leave its bins.
    #[inline]
    pub(super) fn note_shed(&mut self, size: u64) {
        if size <= MAX_ROUNDED && size > self.history.largest_shed {
            self.revise().largest_shed = size;
        }
    }

    pub(super) fn is_recent(&self) -> bool {
        self.position.is_some()
    }
}

#[derive(Default)]
pub(super) struct Roster {
    accounts: Vec<Account>,
    recent: Vec<u16>,
    /// The lanes for bindings that have none.
    spare: Vec<u16>,
    cursor: usize,
    pub(super) ticks: u64,
    pub(super) contention: Contention,
    /// Over all lanes. `exposed` has only their grants.
    sums: Others,
    left: u64,
    shortfall: u64,
    /// How often the stream that needs memory has changed, and the latest such.
    rivalry: (u64, Timeline),
    /// The timeline that last used the heap, and its allocations since another did.
    streak: (Timeline, u32),
}

impl Roster {
    pub(super) fn new(lanes: usize, is_fixed: bool) -> Result<Self, Full> {
        let room = if is_fixed { 2 * lanes } else { lanes };
        let (mut accounts, recent, spare) = (with_room(room)?, with_room(room)?, with_room(room)?);
        accounts.resize(lanes, Account::default());
        Ok(Self { accounts, recent, spare, ..Self::default() })
    }

    pub(super) fn add_account(&mut self) -> Result<(), Full> {
        let count = self.accounts.len() + 1;
        for list in [&mut self.recent, &mut self.spare] {
            make_room(list, count - list.len(), false, "bound streams")?;
        }
        make_room(&mut self.accounts, 1, false, "bound streams")?;
        self.accounts.push(Account::default());
        Ok(())
    }

    pub(super) fn take_spare(&mut self) -> Option<usize> {
        self.spare.pop().map(usize::from)
    }

    pub(super) fn add_spare(&mut self, lane: usize) {
        self.spare.push(lane as u16);
    }

    pub(super) fn recent(&self) -> &[u16] {
        &self.recent
    }

    /// The recent lanes, in turn.
    pub(super) fn next_recent(&mut self) -> Option<usize> {
        self.cursor = self.cursor.min(self.recent.len());
        self.cursor = self.cursor.checked_sub(1).or(self.recent.len().checked_sub(1))?;
        Some(self.recent[self.cursor].into())
    }

    /// Gives an account to a new stream, or with `CLEAN` to none. The lane must not be recent.
    pub(super) fn assign(&mut self, lane: usize, timeline: Timeline) {
        let Account { requested, visited, booked, .. } = self[lane];
        self[lane] = Account {
            timeline,
            requested,
            visited,
            booked,
            last_seen: u64::MAX,
            ..Account::default()
        };
    }

    #[cold]
    pub(super) fn wake(&mut self, lane: usize) {
        let account = &mut self.accounts[lane];
        if let Some(away) = self.ticks.checked_sub(account.last_seen) {
            account.patience = account.patience.after_return(away);
        }
        (account.is_awake, account.visits_left) = (true, 0);
        self.sums.count += 1;
        self.sums.overrun = self.sums.overrun.saturating_sub(core::mem::take(&mut account.overrun));
        self.left = self.left.saturating_sub(core::mem::take(&mut account.left));
        if account.position.is_none() {
            account.position = Some(self.recent.len() as u16);
            self.recent.push(lane as u16);
        }
    }

    /// Takes back the tick of a visit that only goes on after a driver call. Otherwise the mapping
    /// of one large block would make every other stream look long gone.
    pub(super) fn resume_visit(&mut self, lane: usize) {
        self.ticks -= 1;
        self[lane].last_seen = self.ticks;
    }

    pub(super) fn put_to_sleep(&mut self, lane: usize, unfenced: u64, overrun: u64) {
        self[lane].left = unfenced.min(self[lane].allowance.grant);
        self.left += self[lane].left;
        self.set_allowance(lane, Allowance::default());
        let account = &mut self.accounts[lane];
        (account.is_awake, account.overrun, account.history.is_contended) = (false, overrun, false);
        self.sums.count -= 1;
        self.sums.overrun += overrun;
    }

    /// For a lane that is asleep, and has not called lately.
    pub(super) fn forget(&mut self, lane: usize) {
        self.set_shortfall(lane, 0);
        self[lane].history.peak = 0;
        let Some(position) = self[lane].position.take() else { return };
        self.recent.swap_remove(position.into());
        if let Some(&moved) = self.recent.get(usize::from(position)) {
            self[moved.into()].position = Some(position);
        }
    }

    /// What the lanes but this one, which must be awake, have, when so many bytes are stranded.
    #[inline]
    pub(super) fn others(&mut self, lane: usize, stranded: u64, idle_in_heap: u64) -> Others {
        // A context-wide fence may have covered what was stranded.
        (self.left, self.sums.overrun) = (self.left.min(stranded), self.sums.overrun.min(stranded));
        let (sums, own) = (self.sums, &self[lane].allowance);
        let (capacity, exposed) =
            (sums.capacity - own.capacity, sums.exposed - own.grant + self.left);
        Others { idle_in_heap, count: sums.count - 1, capacity, exposed, ..sums }
    }

    #[inline]
    pub(super) fn set_allowance(&mut self, lane: usize, allowance: Allowance) {
        let old = core::mem::replace(&mut self[lane].allowance, allowance);
        self.sums.capacity = self.sums.capacity - old.capacity + allowance.capacity;
        self.sums.exposed = self.sums.exposed - old.grant + allowance.grant;
    }

    #[inline]
    pub(super) fn set_shortfall(&mut self, lane: usize, bytes: u64) {
        self.shortfall =
            self.shortfall - core::mem::replace(&mut self[lane].shortfall, bytes) + bytes;
    }

    pub(super) fn shortfall(&self) -> u64 {
        self.shortfall
    }

    /// The bytes that all bins together may hold.
    pub(super) fn capacity(&self) -> u64 {
        self.sums.capacity
    }

    /// Notes that a stream needs memory that others may be keeping from it.
    #[inline]
    pub(super) fn note_need(&mut self, timeline: Timeline) {
        self.rivalry = (self.rivalry.0 + 1, timeline);
    }

    /// Whether a stream other than the lane's has needed memory since the last call.
    #[inline]
    pub(super) fn has_met_rival(&mut self, lane: usize) -> bool {
        let ((number, timeline), account) = (self.rivalry, &mut self.accounts[lane]);
        core::mem::replace(&mut account.rivalry, number) != number && timeline != account.timeline
    }

    #[inline]
    pub(super) fn note_use(&mut self, timeline: Timeline, is_allocation: bool) {
        let count = if self.streak.0 == timeline { self.streak.1 } else { 0 };
        self.streak = (timeline, count.saturating_add(is_allocation.into()));
    }

    #[inline]
    pub(super) fn is_solo(&self, timeline: Timeline) -> bool {
        self.streak.0 == timeline && self.streak.1 >= SOLO_STREAK
    }
}

impl core::ops::Index<usize> for Roster {
    type Output = Account;

    #[inline(always)]
    fn index(&self, lane: usize) -> &Account {
        &self.accounts[lane]
    }
}

impl core::ops::IndexMut<usize> for Roster {
    #[inline(always)]
    fn index_mut(&mut self, lane: usize) -> &mut Account {
        &mut self.accounts[lane]
    }
}
