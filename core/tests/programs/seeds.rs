//! Programs from seeds, and a failing program made small and printed.

use std::cell::Cell;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Once};

use crate::machine::setup::HEADER_BYTES;
use crate::machine::{self, Harness, STEP_BYTES};

thread_local! {
    static QUIET: Cell<bool> = const { Cell::new(false) };
}

fn setting(name: &str) -> Option<u64> {
    let text = std::env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} must be a number, not {text:?}")))
}

pub fn seeds(usual: u64) -> Range<u64> {
    match setting("MILLPOND_SEED") {
        Some(seed) => seed..seed + 1,
        None => 0..setting("MILLPOND_SEEDS").unwrap_or(usual),
    }
}

pub fn program(seed: u64) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut program = vec![0; HEADER_BYTES + STEP_BYTES * random.usize(20..300)];
    random.fill(&mut program);
    program[0] = (seed % 8) as u8;
    program
}

/// The message with which a run fails, with its numbers left out.
fn failure(program: &[u8], harness: Harness) -> Option<String> {
    QUIET.set(true);
    let outcome = catch_unwind(AssertUnwindSafe(|| machine::run(program, harness)));
    QUIET.set(false);
    let payload = outcome.err()?;
    let text = payload.downcast_ref::<String>().map_or("", String::as_str);
    Some(text.chars().filter(|c| !c.is_ascii_hexdigit()).take(36).collect())
}

fn shrink(mut program: Vec<u8>, still_fails: impl Fn(&[u8]) -> bool) -> Vec<u8> {
    for steps in [64, 16, 4, 1, 0, 2, 1, 0, 1] {
        // A length of 0 tries the default for each setting instead.
        let places = if steps == 0 {
            (1..HEADER_BYTES).step_by(1)
        } else {
            (HEADER_BYTES..program.len()).step_by(steps * STEP_BYTES)
        };
        for at in places.rev() {
            let mut smaller = program.clone();
            match steps {
                0 => smaller[at] = 0,
                _ => _ = smaller.drain(at..program.len().min(at + steps * STEP_BYTES)),
            }
            if still_fails(&smaller) {
                program = smaller;
            }
        }
    }
    program
}

/// Runs a program. If it fails, prints the seed and the calls of a smaller one that fails alike.
pub fn check(seed: u64, program: &[u8], harness: impl Fn(bool) -> Harness) {
    static SET_UP: Once = Once::new();
    SET_UP.call_once(|| {
        // Programs end with blocks live on purpose, and each would be reported.
        millpond_core::set_message_sink(Some(Arc::new(|_| {})));
        let usual = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |info| _ = (!QUIET.get()).then(|| usual(info))));
    });
    let Some(message) = failure(program, harness(false)) else { return };
    let small = shrink(program.to_vec(), |smaller| {
        failure(smaller, harness(false)).as_ref() == Some(&message)
    });
    println!("Replay with MILLPOND_SEED={seed}. Shrunk to {small:?}:");
    machine::run(&small, harness(true));
    panic!("seed {seed} failed, but not when it was run again");
}
