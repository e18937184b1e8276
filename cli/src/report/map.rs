//! The map of reserved memory: every segment end to end, wrapped into rows, to scale.

use std::collections::HashMap;

use millpond_core::{Bytes, RangeInfo, RangeState, Snapshot};

use super::counted;
use super::markup::{Markup, key, markup};
use crate::replay::Pictures;

const WIDTH: f64 = 1000.0;
const ROWS: u32 = 8;
const ROW_PITCH: f64 = 24.0;
const ROW_HEIGHT: f64 = 17.0;
/// Narrower ranges are drawn together, which bounds the page's size however many there are.
const MIN_WIDTH: f64 = 3.0;
const STATES: [(RangeState, &str); 4] = [
    (RangeState::Live, "Live"),
    (RangeState::Cached, "Cached"),
    (RangeState::Waiting, "Waiting on streams"),
    (RangeState::Graph, "Held by graphs"),
];

pub fn memory_map(pictures: &Pictures, stream_names: &[String]) -> Markup {
    let snapshot = &pictures.map;
    let total: u64 = snapshot.segments.iter().map(|segment| segment.bytes).sum();
    if total == 0 {
        return markup!("<p>Millpond holds no segment at this point.</p>");
    }
    let handles = pictures.stream_handles.iter().zip(stream_names);
    let mut canvas = Canvas {
        stream_names: handles.filter_map(|(handle, name)| Some(((*handle)?, &**name))).collect(),
        bytes_per_unit: total as f64 / (WIDTH * f64::from(ROWS)),
        ..Canvas::default()
    };
    for segment in &snapshot.segments {
        canvas.begin_segment(segment.bytes);
        segment.blocks.iter().for_each(|range| canvas.add(range));
    }
    canvas.draw_crowd();
    markup!(
        r#"<ul class="legend">{}</ul><svg class="map" viewBox="0 0 {} {}" role="img" aria-label="Map of reserved memory">{}<path class="edge" d="{}"/></svg><p>{} in {}, laid end to end; a row is {}. Point at a block for its size and stream.</p>"#,
        legend(snapshot),
        WIDTH,
        ROW_PITCH * f64::from(ROWS),
        canvas.ranges,
        canvas.edges,
        Bytes(total),
        counted(snapshot.segments.len() as u64, "segment"),
        Bytes(total / u64::from(ROWS)),
    )
}

fn legend(snapshot: &Snapshot) -> Markup {
    let entry = |(state, label): (RangeState, &str)| {
        let ranges = snapshot.segments.iter().flat_map(|segment| &segment.blocks);
        let bytes: u64 = ranges.filter(|range| range.state == state).map(|range| range.bytes).sum();
        (bytes > 0).then(|| key(state.name(), format!("{label} {}", Bytes(bytes))))
    };
    STATES.into_iter().filter_map(entry).chain([key("edge", "Start of a segment".into())]).collect()
}

#[derive(Default)]
struct Canvas<'a> {
    stream_names: HashMap<u64, &'a str>,
    bytes_per_unit: f64,
    /// How far the drawing has come, along all the rows.
    position: f64,
    /// The count and bytes of the narrow ranges not yet drawn, in the order of [`STATES`].
    crowd: [(u64, u64); STATES.len()],
    ranges: Markup,
    edges: Markup,
}

impl Canvas<'_> {
    fn is_wide(&self, bytes: u64) -> bool {
        bytes as f64 >= MIN_WIDTH * self.bytes_per_unit
    }

    fn begin_segment(&mut self, bytes: u64) {
        if self.is_wide(bytes) {
            self.draw_crowd();
            let (x, y) = place(self.position);
            self.edges.push(markup!("M{} {}v{}", x.max(0.7), y - 2.0, ROW_HEIGHT + 4.0));
        }
    }

    fn add(&mut self, range: &RangeInfo) {
        let Some(kind) = STATES.iter().position(|(state, _)| *state == range.state) else { return };
        if self.is_wide(range.bytes) {
            self.draw_crowd();
            let stream = range.stream.and_then(|handle| self.stream_names.get(&handle));
            let stream = stream.map_or(String::new(), |name| format!(", stream {name}"));
            let title = format!("{}: {}{stream}", STATES[kind].1, Bytes(range.bytes));
            return self.draw(range.state, range.bytes, title);
        }
        self.crowd[kind].0 += 1;
        self.crowd[kind].1 += range.bytes;
        if self.is_wide(self.crowd.iter().map(|(_, bytes)| bytes).sum::<u64>() / 2) {
            self.draw_crowd();
        }
    }

    fn draw_crowd(&mut self) {
        for ((count, bytes), (state, label)) in
            std::mem::take(&mut self.crowd).into_iter().zip(STATES)
        {
            if count > 0 {
                let title =
                    format!("{label}: {} in {}", Bytes(bytes), counted(count, "small block"));
                self.draw(state, bytes, title);
            }
        }
    }

    fn draw(&mut self, state: RangeState, bytes: u64, title: String) {
        let end = self.position + bytes as f64 / self.bytes_per_unit;
        let mut outline = Markup::default();
        while self.position < end {
            let (x, y) = place(self.position);
            let next = end.min(((self.position / WIDTH).floor() + 1.0) * WIDTH);
            let width = next - self.position;
            // A hairline between blocks, but none that would hide a narrow one.
            let width = width - (width / 5.0).min(0.8);
            outline.push(markup!("M{} {}h{}v{}h-{}z", x, y, width, ROW_HEIGHT, width));
            self.position = next;
        }
        let class = state.name();
        self.ranges.push(markup!(
            r#"<path class="{}" d="{}"><title>{}</title></path>"#,
            class,
            outline,
            title
        ));
    }
}

/// The top left corner at a distance along the rows.
fn place(position: f64) -> (f64, f64) {
    (position % WIDTH, (position / WIDTH).floor() * ROW_PITCH + 3.0)
}
