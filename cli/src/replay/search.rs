//! The search for the smallest limit under which a log finishes.

use anyhow::Result;

use super::Job;

/// The search stops at steps of about this fraction of the live peak.
const RESOLUTION: u64 = 512;
/// No allocator hands out less.
const MIN_STEP_BYTES: u64 = 256;
/// Past the card's size a higher limit changes nothing, so the search upwards has to end.
const MAX_DOUBLINGS: u32 = 32;
/// The evenly spaced limits that are tried, lowest first, before the search narrows.
const PROBES: u64 = 8;

/// A limit that was seen to finish, or `None` if none did. A run with a hazard ends the search
/// at its limit, so that the hazard is the thing reported.
pub fn smallest_limit(job: &mut Job) -> Result<Option<u64>> {
    let mut hazard_at = None;
    let found = search(job.facts.peak_live_bytes(), |limit| {
        if hazard_at.is_some() {
            return Ok(true);
        }
        let outcome = job.run(Some(limit), false)?;
        hazard_at = Some(limit).filter(|_| outcome.hazards > 0);
        Ok(outcome.shortage.is_none())
    })?;
    Ok(hazard_at.or(found))
}

/// A higher limit changes where blocks go, and can fail where a lower one finished. So this climbs
/// from the live peak, and probes the range that it finds before bisecting the lowest part.
fn search(live_peak: u64, mut finishes: impl FnMut(u64) -> Result<bool>) -> Result<Option<u64>> {
    let unit = 1 << (live_peak / RESOLUTION).max(MIN_STEP_BYTES).ilog2();
    let mut finishes = |units: u64| finishes(units.saturating_mul(unit));
    // In units. No limit below the live peak can do.
    let floor = live_peak.saturating_sub(1) / unit;

    let mut low = floor;
    let mut high = None;
    for doublings in 0..MAX_DOUBLINGS {
        let candidate = floor + ((floor / 4).max(1) << doublings);
        if finishes(candidate)? {
            high = Some(candidate);
            break;
        }
    }
    let Some(mut high) = high else { return Ok(None) };

    let stride = (high - floor).div_ceil(PROBES);
    while high - low > 1 {
        let candidate = low + stride.min((high - low) / 2);
        if finishes(candidate)? {
            high = candidate;
        } else {
            low = candidate;
        }
    }
    Ok(Some(high.saturating_mul(unit)))
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    fn found(live_peak: u64, finishes: impl Fn(u64) -> bool) -> Option<u64> {
        search(live_peak, |limit| Ok(finishes(limit))).unwrap()
    }

    #[test]
    fn a_sharp_threshold_is_found_to_the_step() {
        for needed in [1000, 1001, 1249, 1250, 1251, 9000] {
            assert_eq!(found(1000 * MIB, |limit| limit >= needed * MIB), Some(needed * MIB));
        }
        assert_eq!(found(1, |limit| limit >= 2 * MIB), Some(2 * MIB));
        assert_eq!(found(0, |_| true), Some(256));
    }

    #[test]
    fn failures_above_a_limit_that_finishes_do_not_hide_it() {
        let finishes = |limit| (1050..1100).contains(&(limit / MIB)) || limit >= 1240 * MIB;
        assert_eq!(found(1000 * MIB, finishes), Some(1050 * MIB));
    }

    #[test]
    fn the_answer_was_seen_to_finish() {
        for period in 2..40 {
            let finishes = |limit: u64| (limit / MIB) % period == 1 || limit > 3000 * MIB;
            assert!(finishes(found(1000 * MIB, finishes).unwrap()));
        }
        assert_eq!(found(u64::MAX, |_| false), None);
    }
}
