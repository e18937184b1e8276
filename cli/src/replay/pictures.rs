//! What only the page needs from a run, in a size that does not grow with the log.

use millpond_core::{Error, Pool, Snapshot};

use crate::log::Step;
use crate::trace::Facts;

const MAX_SPANS: u64 = 900;

/// Some consecutive steps, and the highest figures among them.
pub struct Span {
    pub first_line: u64,
    pub live_bytes: u64,
    /// `None` once the run has ended.
    reserved_bytes: Option<u64>,
}

#[derive(Default)]
pub struct Pictures {
    pub spans: Vec<Span>,
    /// Memory at the shortage, or else at the live peak.
    pub map: Snapshot,
    /// The handle in `map` of each of the log's streams that was used.
    pub stream_handles: Vec<Option<u64>>,
    steps: u64,
    peak_index: Option<u64>,
    /// The index of the next step.
    index: u64,
    /// As the log has them, whether or not the run got that far.
    live_bytes: u64,
}

impl Pictures {
    pub fn new(facts: &Facts) -> Self {
        let peak_index = facts.peak.map(|peak| peak.index);
        Self { steps: facts.steps, peak_index, ..Self::default() }
    }

    /// The span that holds the step with this index.
    pub fn span_of(&self, index: u64) -> usize {
        (index * self.steps.min(MAX_SPANS) / self.steps) as usize
    }

    /// The reserved bytes of each span that the run reached.
    pub fn reserved(&self) -> impl Iterator<Item = u64> {
        self.spans.iter().map_while(|span| span.reserved_bytes)
    }

    /// Takes the next step, which the pool has just served or run out at.
    pub fn note(&mut self, step: Step, pool: &Pool, ran_out: bool) -> Result<(), Error> {
        if ran_out || self.peak_index == Some(self.index) {
            self.map = pool.snapshot()?;
        }
        let span = self.span_of(self.index);
        self.note_unreplayed(step);
        if ran_out || self.span_of(self.index) != span {
            self.spans[span].reserved_bytes = Some(pool.stats()?.peak_reserved_bytes);
            pool.reset_peaks()?;
        }
        Ok(())
    }

    /// Takes the next step for its live bytes alone.
    pub fn note_unreplayed(&mut self, step: Step) {
        self.live_bytes = step.live_bytes_after(self.live_bytes);
        let span = self.span_of(self.index);
        if span == self.spans.len() {
            self.spans.push(Span { first_line: step.line, live_bytes: 0, reserved_bytes: None });
        }
        self.spans[span].live_bytes = self.spans[span].live_bytes.max(self.live_bytes);
        self.index += 1;
    }
}
