//! Driver calls under way whose result another thread may be short of.
//!
//! A thread that waits for them must not be let through by errands that began later, nor be kept
//! for ever by them, so they are counted by generation.

/// The generation of an errand that has begun.
#[must_use]
pub(super) struct Errand(u64);

#[derive(Default)]
pub(super) struct Errands {
    generation: u64,
    /// The open errands of this generation and the last, by parity.
    open: [u32; 2],
}

impl Errands {
    pub(super) fn begin(&mut self) -> Errand {
        self.open[self.generation as usize % 2] += 1;
        Errand(self.generation)
    }

    pub(super) fn end(&mut self, Errand(generation): Errand) {
        self.open[generation as usize % 2] -= 1;
    }

    pub(super) fn generation(&self) -> u64 {
        self.generation
    }

    /// Whether every errand up to `generation` has ended.
    pub(super) fn have_ended(&mut self, generation: u64) -> bool {
        // A generation begins only when the one before the last has ended.
        while self.generation < generation + 2 && self.open[(self.generation + 1) as usize % 2] == 0
        {
            self.generation += 1;
        }
        self.generation >= generation + 2
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn later_errands_neither_stand_in_for_an_earlier_one_nor_hold_up_the_wait() {
        let mut errands = Errands::default();
        let (slow, generation) = (errands.begin(), errands.generation());
        assert!(!errands.have_ended(generation));
        let (quick, endless) = (errands.begin(), errands.begin());
        errands.end(quick);
        assert!(!errands.have_ended(generation));
        errands.end(slow);
        assert!(errands.have_ended(generation));
        errands.end(endless);
    }
}
