//! The lines of a saved file, which may be gzipped.

use std::io::{self, BufRead, BufReader, PipeReader, Read};
use std::thread::JoinHandle;

use anyhow::{Result, bail};
use flate2::read::MultiGzDecoder;
use tender_policy::{Encoding, decoded};

const HEAD_BYTES: u64 = 64 << 10;
const BUFFER_BYTES: usize = 256 << 10;
/// The longest row allowed, so that a file with no line ends is refused before it fills memory.
const LINE_BYTES_MAX: usize = 1 << 20;

const REFUSED: [(&[u8], &str); 7] = [
    (b"ORC", "it is ORC, which Tender does not read; have it written as CSV or Parquet"),
    (b"PAR1", "Parquet is read from a file, and not from a pipe or from inside gzip"),
    (b"PK\x03\x04", "it is a zip archive or a workbook; unpack it, or save it as CSV"),
    (b"\xd0\xcf\x11\xe0", "it is a workbook; save it as CSV"),
    (b"\x28\xb5\x2f\xfd", "it is compressed with zstd; unpack it, or pipe it in from zstdcat"),
    (b"\xfd7zXZ", "it is compressed with xz; unpack it, or pipe it in from xzcat"),
    (b"BZh9", "it is compressed with bzip2; unpack it, or pipe it in from bzcat"),
];

pub(crate) struct Text {
    head: Vec<u8>,
    rest: Box<dyn Read + Send>,
    /// What ends a line. A `\r` before a `\n` is the reader's to drop.
    pub(crate) terminator: u8,
}

impl Text {
    pub(crate) fn open(
        bytes: Box<dyn Read + Send>,
        encoding: Option<&'static Encoding>,
    ) -> Result<Self> {
        let mut text = Self::peek(bytes)?;
        if text.head.starts_with(b"\x1f\x8b") {
            text = Self::peek(Box::new(Unzipped::of(text.whole())?))?;
        }
        if let Some((_, cause)) = REFUSED.iter().find(|(magic, _)| text.head.starts_with(magic)) {
            bail!("{cause}");
        }
        Self::peek(Box::new(decoded(text.whole(), encoding)))
    }

    fn peek(mut rest: Box<dyn Read + Send>) -> Result<Self> {
        let mut head = Vec::new();
        rest.by_ref().take(HEAD_BYTES).read_to_end(&mut head)?;
        let terminator =
            [0, b'\n', b'\r'].into_iter().find(|end| head.contains(end)).unwrap_or(b'\n');
        Ok(Self { head, rest, terminator })
    }

    fn whole(self) -> impl Read + Send {
        io::Cursor::new(self.head).chain(self.rest)
    }

    pub(crate) fn first_lines(&self) -> impl Iterator<Item = Vec<u8>> {
        let lines = self.head.split(|byte| *byte == self.terminator);
        lines.map(|line| line.strip_suffix(b"\r").unwrap_or(line).to_vec())
    }

    /// A reader that skips the first `lines` lines. With `is_lined`, a line that is too long is an
    /// error.
    pub(crate) fn below(self, lines: usize, is_lined: bool) -> Result<impl BufRead> {
        let (terminator, most) =
            (self.terminator, if is_lined { LINE_BYTES_MAX } else { usize::MAX });
        let bounded = Bounded { inner: self.whole(), terminator, run: 0, most };
        let mut reader = BufReader::with_capacity(BUFFER_BYTES, bounded);
        (0..lines).try_for_each(|_| reader.skip_until(terminator).map(drop))?;
        Ok(reader)
    }
}

/// A gzipped stream, unpacked on its own thread, which takes a third of the work off the reader.
struct Unzipped {
    pipe: PipeReader,
    thread: Option<JoinHandle<io::Result<u64>>>,
}

impl Unzipped {
    fn of(zipped: impl Read + Send + 'static) -> io::Result<Self> {
        let (pipe, mut writer) = io::pipe()?;
        let mut plain = BufReader::with_capacity(BUFFER_BYTES, MultiGzDecoder::new(zipped));
        let thread =
            std::thread::Builder::new().spawn(move || io::copy(&mut plain, &mut writer))?;
        Ok(Self { pipe, thread: Some(thread) })
    }
}

impl Read for Unzipped {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.pipe.read(buffer)?;
        match self.thread.take_if(|_| count == 0 && !buffer.is_empty()).map(JoinHandle::join) {
            None | Some(Ok(Ok(_))) => Ok(count),
            Some(_) => Err(io::Error::other("its gzip is damaged or cut short")),
        }
    }
}

struct Bounded<R> {
    inner: R,
    terminator: u8,
    /// Bytes since the last terminator.
    run: usize,
    most: usize,
}

impl<R: Read> Read for Bounded<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        let after_last = buffer[..count].iter().rev().position(|byte| *byte == self.terminator);
        self.run = after_last.unwrap_or(self.run.saturating_add(count));
        if self.run > self.most {
            return Err(io::Error::other(format!("a line is longer than {} bytes", self.most)));
        }
        Ok(count)
    }
}
