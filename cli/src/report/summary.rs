//! The few lines that a replay prints for a person.

use millpond_core::Bytes;

use super::{Report, counted, grouped, limit_option};

const LINE_WIDTH: usize = 96;

pub fn summary(report: &Report) -> String {
    let mut lines = vec![format!("Replayed {} on {}", report.name, report.place()), String::new()];
    lines.extend(figures(report).iter().map(|(label, value)| format!("  {label:<16}{value}")));
    let shortage = report.shortage().map(|parts| parts.join("\n"));
    for paragraph in [report.logged_failure(), shortage, report.hazard()].into_iter().flatten() {
        lines.push(String::new());
        lines.extend(paragraph.lines().flat_map(wrap));
    }
    lines.join("\n") + "\n"
}

/// Breaks lines at spaces, but not between a size and its unit.
fn wrap(text: &str) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in text.split(' ') {
        let is_unit = word.trim_end_matches([',', ';', '.', ')']).ends_with('B');
        match lines.last_mut().filter(|line| is_unit || line.len() + word.len() < LINE_WIDTH) {
            Some(line) => line.extend([" ", word]),
            None => lines.push(word.to_owned()),
        }
    }
    lines
}

fn figures(report: &Report) -> Vec<(&'static str, String)> {
    let (outcome, stats) = (report.outcome, &report.outcome.stats);
    let (live, reserved) = (outcome.peak_live_bytes, outcome.peak_reserved_bytes);
    let at_line = match (&outcome.shortage, report.facts.peak) {
        (None, Some(peak)) => format!(", at line {}", peak.step.line),
        _ => String::new(),
    };
    let mut rows = vec![
        ("Log", report.extent()),
        ("Peak live", format!("{} ({} bytes){at_line}", Bytes(live), grouped(live))),
        ("Peak reserved", format!("{}, {}", Bytes(reserved), report.times_live_peak(reserved))),
    ];
    if let Some(limit) = report.smallest_limit {
        let (times, option) = (report.times_live_peak(limit), limit_option(limit));
        rows.push(("Smallest limit", format!("{}, {times}: {option}", Bytes(limit))));
    } else if let Some(limit) = stats.limit_bytes {
        rows.push(("Limit", Bytes(limit).to_string()));
    }
    let mut driver = [(stats.driver_allocations, "allocation"), (stats.driver_frees, "free")]
        .map(|(number, noun)| counted(number, noun))
        .to_vec();
    driver.extend((stats.mappings > 0).then(|| counted(stats.mappings, "mapping")));
    driver.push(counted(stats.fences, "fence"));
    rows.push(("Driver", driver.join(", ")));
    let (host, streams) = (grouped(stats.host_waits), grouped(stats.stream_waits));
    rows.push(("Waits", format!("{host} by the host, {streams} by streams")));
    if outcome.shortage.is_none() && stats.live_blocks > 0 {
        let blocks = counted(stats.live_blocks, "block");
        rows.push(("Never freed", format!("{} in {blocks}", Bytes(stats.requested_bytes))));
    }
    let hazards = match outcome.hazards {
        _ if !report.checks_hazards() => "not checked on a GPU".to_owned(),
        0 => "none".to_owned(),
        count => grouped(count),
    };
    rows.push(("Hazards", hazards));
    rows
}
