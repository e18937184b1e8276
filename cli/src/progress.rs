//! One line of progress on standard error, when that is a terminal and the work is long.

use std::io::{self, IsTerminal, Read, Stderr, Write};
use std::time::{Duration, Instant};

use millpond_core::Bytes;

const FIRST_DELAY: Duration = Duration::from_millis(250);
const INTERVAL: Duration = Duration::from_millis(100);
const ERASE_LINE: &str = "\r\x1b[K";

/// Erases its line when dropped.
pub struct Progress<W: Write = Stderr> {
    terminal: Option<W>,
    label: String,
    /// Without a total, the work is counted in bytes.
    total: Option<u64>,
    due: Instant,
    is_shown: bool,
}

impl Progress {
    pub fn new(label: &str, total: Option<u64>) -> Self {
        Self {
            terminal: Some(io::stderr()).filter(Stderr::is_terminal),
            label: label.to_owned(),
            total: total.filter(|&total| total > 0),
            due: Instant::now() + FIRST_DELAY,
            is_shown: false,
        }
    }

    /// Follows the bytes that are read from `source`.
    pub fn of_reading(self, source: impl Read) -> impl Read {
        Reading { source, done: 0, progress: self }
    }
}

impl<W: Write> Progress<W> {
    /// Skips the first delay, for one of many short runs that are long together.
    pub fn at_once(mut self) -> Self {
        self.due = Instant::now();
        self
    }

    pub fn update(&mut self, done: u64) {
        let Some(terminal) = self.terminal.as_mut().filter(|_| Instant::now() >= self.due) else {
            return;
        };
        let amount = match self.total {
            Some(total) => format!("{}%", (100 * done / total).min(100)),
            None => Bytes(done).to_string(),
        };
        // A terminal that has gone away must not stop the work.
        let _ = terminal.write_all(format!("{ERASE_LINE}{}: {amount}", self.label).as_bytes());
        self.due = Instant::now() + INTERVAL;
        self.is_shown = true;
    }
}

impl<W: Write> Drop for Progress<W> {
    fn drop(&mut self) {
        if let Some(terminal) = self.terminal.as_mut().filter(|_| self.is_shown) {
            let _ = terminal.write_all(ERASE_LINE.as_bytes());
        }
    }
}

struct Reading<R> {
    source: R,
    done: u64,
    progress: Progress,
}

impl<R: Read> Read for Reading<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        self.done += count as u64;
        self.progress.update(self.done);
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(total: Option<u64>, delay: Duration) -> String {
        let mut screen = Vec::new();
        let (label, due) = ("Work".to_owned(), Instant::now() + delay);
        Progress { terminal: Some(&mut screen), label, total, due, is_shown: false }.update(2048);
        String::from_utf8(screen).unwrap().replace(ERASE_LINE, "|")
    }

    #[test]
    fn long_work_shows_a_line_and_erases_it() {
        assert_eq!(shown(Some(8192), Duration::ZERO), "|Work: 25%|");
        assert_eq!(shown(None, Duration::ZERO), "|Work: 2.00 KiB|");
    }

    #[test]
    fn short_work_shows_nothing() {
        assert_eq!(shown(Some(8192), Duration::from_secs(3600)), "");
    }
}
