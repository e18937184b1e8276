//! What must hold of the log reader whatever it is fed, for the fuzz target to check.

use crate::log::Action;
use crate::trace::Trace;

/// Reads arbitrary bytes as a log.
///
/// # Panics
///
/// If the steps would mislead a replay, or a message could steer a terminal.
pub fn fuzz_reader(bytes: &[u8]) {
    let Trace { facts, mut steps } = match Trace::read(bytes) {
        Ok(trace) => trace,
        Err(error) => return assert!(!format!("{error:#}").contains(char::is_control)),
    };
    assert!(!facts.stream_names.concat().contains(char::is_control));
    let mut sizes: Vec<Option<u64>> = Vec::new();
    let (mut live, mut peak) = (0, 0);
    for step in steps.iter().expect("the spool can be read") {
        let step = step.expect("the spool holds every step");
        assert!(step.stream < facts.stream_names.len());
        match step.action {
            Action::Allocate { slot } => {
                if slot == sizes.len() {
                    sizes.push(None);
                }
                assert_eq!(sizes[slot].replace(step.bytes), None, "the slot is in use");
                live += step.bytes;
                peak = live.max(peak);
            }
            Action::Free { slot } => {
                assert_eq!(sizes[slot].take(), Some(step.bytes), "the block is not live");
                live -= step.bytes;
            }
            Action::Nothing | Action::Failure => {}
        }
    }
    assert_eq!(peak, facts.peak_live_bytes());
}
