//! Turns bytes into numbered lines of bounded length: gzip, byte-order marks and line endings.

use std::io::{self, BufRead, BufReader, Cursor, ErrorKind, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

/// A real row has under 100 bytes. This leaves room for extra columns, such as a stack trace.
const MAX_ROW_BYTES: usize = 64 * 1024;

const GZIP_MAGIC: &[u8] = b"\x1f\x8b";
const OTHER_ARCHIVES: [(&[u8], &str); 4] = [
    (b"PK\x03\x04", "a zip archive or a workbook: unpack it, or save it as CSV"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd: pipe it in from `zstd -dc`"),
    (b"\xfd7zXZ", "compressed with xz: pipe it in from `xz -dc`"),
    (b"BZh9", "compressed with bzip2: pipe it in from `bzip2 -dc`"),
];

/// The text of a log. Every line ends in `\n`, however the file ends it.
///
/// A `read` never passes the end of a line, so that [`number`](Self::number) stays true of the
/// record that a buffering CSV parser has just returned.
pub struct Lines<'a> {
    text: BufReader<Box<dyn Read + 'a>>,
    line: Vec<u8>,
    /// How much of `line` has been handed on.
    taken: usize,
    number: u64,
    after_carriage_return: bool,
    /// Where the row being read began, and its bytes so far. Quotes let a row span lines.
    row_start: u64,
    row_bytes: usize,
    unterminated: bool,
    archive_cut_short: bool,
}

impl<'a> Lines<'a> {
    pub fn new(mut source: impl Read + 'a) -> io::Result<Self> {
        let mut magic = Vec::new();
        source.by_ref().take(8).read_to_end(&mut magic)?;
        if let Some((_, what)) = OTHER_ARCHIVES.iter().find(|(start, _)| magic.starts_with(start)) {
            return Err(io::Error::other(format!("the file is {what}")));
        }
        let is_gzip = magic.starts_with(GZIP_MAGIC);
        let source = Cursor::new(magic).chain(source);
        let bytes: Box<dyn Read> =
            if is_gzip { Box::new(MultiGzDecoder::new(source)) } else { Box::new(source) };
        let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);
        Ok(Self {
            text: BufReader::with_capacity(MAX_ROW_BYTES, Box::new(text)),
            line: Vec::new(),
            taken: 0,
            number: 0,
            after_carriage_return: false,
            row_start: 0,
            row_bytes: 0,
            unterminated: false,
            archive_cut_short: false,
        })
    }

    /// The last line read, from 1.
    pub fn number(&self) -> u64 {
        self.number
    }

    /// The first line of the last row.
    pub fn row_start(&self) -> u64 {
        self.row_start
    }

    /// Whether the input ended inside the last line read.
    pub fn is_unterminated(&self) -> bool {
        self.unterminated
    }

    /// Whether gzip data stopped before its trailer.
    pub fn is_archive_cut_short(&self) -> bool {
        self.archive_cut_short
    }

    /// Starts a new allowance of [`MAX_ROW_BYTES`].
    pub fn begin_row(&mut self) {
        self.row_bytes = 0;
    }

    /// Takes the next line as a row of its own.
    pub fn next_line(&mut self) -> io::Result<Option<&[u8]>> {
        self.begin_row();
        self.load_line()?;
        self.taken = self.line.len();
        Ok(self.line.strip_suffix(b"\n"))
    }

    /// Makes `read` begin with the line that `next_line` has just returned.
    pub fn put_back(&mut self) {
        self.taken = 0;
    }

    /// Leaves `line` empty at the end of the input.
    fn load_line(&mut self) -> io::Result<()> {
        self.line.clear();
        self.taken = 0;
        if self.row_bytes == 0 {
            self.row_start = self.number + 1;
        }
        while !self.take_some()? {}
        if !self.line.is_empty() {
            self.number += 1;
        }
        // The CSV parser passes over empty lines between rows, of which there may be any number.
        if self.line != b"\n" || self.row_bytes > 0 {
            self.row_bytes += self.line.len();
        }
        Ok(())
    }

    /// Moves buffered text into `line`, and says whether the line or the input has ended.
    fn take_some(&mut self) -> io::Result<bool> {
        let buffered = match self.text.fill_buf() {
            Ok(buffered) => buffered,
            Err(error) if error.kind() == ErrorKind::Interrupted => return Ok(false),
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                self.archive_cut_short = true;
                &[]
            }
            Err(error) => return Err(error),
        };
        let Some(&first) = buffered.first() else {
            if !self.line.is_empty() {
                self.unterminated = true;
                self.line.push(b'\n');
            }
            return Ok(true);
        };
        if std::mem::take(&mut self.after_carriage_return) && first == b'\n' {
            self.text.consume(1);
            return Ok(false);
        }
        let end = buffered.iter().position(|byte| matches!(byte, b'\n' | b'\r'));
        let length = end.unwrap_or(buffered.len());
        if self.row_bytes + self.line.len() + length > MAX_ROW_BYTES {
            return Err(self.too_long());
        }
        self.line.extend_from_slice(&buffered[..length]);
        if end.is_some() {
            self.after_carriage_return = buffered[length] == b'\r';
            self.line.push(b'\n');
        }
        self.text.consume(length + usize::from(end.is_some()));
        Ok(end.is_some())
    }

    fn too_long(&self) -> io::Error {
        let cause = match self.row_bytes {
            0 => "the line is too long for a row of a log",
            _ => "a quote is never closed, which makes the row too long",
        };
        io::Error::other(format!("line {}: {cause} (over {MAX_ROW_BYTES} bytes)", self.row_start))
    }
}

impl Read for Lines<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.taken == self.line.len() {
            self.load_line()?;
        }
        let count = (&self.line[self.taken..]).read(buffer)?;
        self.taken += count;
        Ok(count)
    }
}
