//! Writing one deferred file from the arena.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::{Duration, SystemTime};

use serde::Deserialize;
use tender_codec::{ReadAt, TorchChecksums};

/// A block this small stays in the processor's cache between the read, the CRC and the write.
const BLOCK_BYTES: u64 = 512 << 10;
/// Files' times come from a clock that may be this far behind.
const TICK: Duration = Duration::from_millis(20);

/// An order to write one deferred file, as `draft.py` posts it.
#[derive(Deserialize)]
pub(super) struct Order {
    /// The file's path, for messages. The job may have renamed it since.
    pub(super) path: String,
    pub(super) size: u64,
    /// In file order, each run of bytes that is in the arena: its offset in the file, its length,
    /// and its place. The job has written the rest itself.
    pieces: Vec<(u64, u64, u64)>,
    archive_ends: Vec<u64>,
    /// The start and end of the bytes without which the file does not parse.
    index: (u64, u64),
    has_checksums: bool,
    /// Whether a plain save would have synced the file.
    pub(super) must_sync: bool,
    /// When the job began the file, by the monotonic clock.
    pub(super) began: u64,
    /// The file's time when the job let it go, in nanoseconds.
    pub(super) modified: u64,
}

impl Order {
    fn time(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_nanos(self.modified)
    }
}

/// The file as it is to be, but for its checksums.
pub(super) struct Image<'a> {
    pub(super) order: &'a Order,
    pub(super) arena: &'a File,
    pub(super) file: &'a File,
}

/// A file that has all but its index.
pub(super) struct Unsealed<'a> {
    file: TimedFile<'a>,
    index: (u64, Vec<u8>),
    /// The CRC of the whole file.
    pub(super) crc: u32,
}

impl<'a> Image<'a> {
    /// The range from `offset` to the end of its run, and the place of those bytes if they are in
    /// the arena.
    fn run_at(&self, offset: u64) -> (Range<u64>, Option<u64>) {
        let pieces = &self.order.pieces;
        match pieces.get(pieces.partition_point(|(start, length, _)| start + length <= offset)) {
            Some(&(start, length, place)) if start <= offset => {
                (offset..start + length, Some(place + offset - start))
            }
            next => (offset..next.map_or(self.order.size, |next| next.0), None),
        }
    }

    /// Writes all of the file but its index. It may be done again after a death at any point.
    /// `pause` is called before each block.
    pub(super) fn write(&self, mut pause: impl FnMut()) -> io::Result<Unsealed<'a>> {
        let Order { size, archive_ends, has_checksums, index: (first, last), .. } = self.order;
        let mut checksums = TorchChecksums::of(self, archive_ends, *has_checksums)?;
        let (mut buffer, mut crc) = (vec![0; BLOCK_BYTES as usize], crc32fast::Hasher::new());
        let file = TimedFile(self.file, *size);
        let (mut offset, mut index) = (0, Vec::new());
        while offset < *size {
            pause();
            let (run, place) = self.run_at(offset);
            let edges = [*first, *last, run.end, (offset + 1).next_multiple_of(BLOCK_BYTES)];
            let end = edges.into_iter().filter(|&edge| edge > offset).fold(*size, u64::min);
            let block = &mut buffer[..(end - offset) as usize];
            self.read_at(offset, block)?;
            checksums.fill(offset, block);
            crc.update(block);
            if (*first..*last).contains(&offset) {
                index.extend_from_slice(block);
            } else if place.is_some() {
                file.write(block, offset)?;
            }
            offset = end;
        }
        Ok(Unsealed { file, index: (*first, index), crc: crc.finalize() })
    }
}

impl Unsealed<'_> {
    pub(super) fn seal(self) -> io::Result<()> {
        self.file.write(&self.index.1, self.index.0)
    }
}

impl ReadAt for Image<'_> {
    fn size(&self) -> u64 {
        self.order.size
    }

    fn read_at(&self, mut offset: u64, mut buffer: &mut [u8]) -> io::Result<()> {
        while !buffer.is_empty() {
            let (run, place) = self.run_at(offset);
            let length = buffer.len().min(run.end.saturating_sub(offset) as usize);
            let (part, rest) = buffer.split_at_mut(length);
            match place {
                _ if length == 0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                Some(place) => self.arena.read_exact_at(part, place)?,
                None => self.file.read_exact_at(part, offset)?,
            }
            (offset, buffer) = (offset + length as u64, rest);
        }
        Ok(())
    }
}

/// A file whose time is put back after each write, since jobs rotate and resume by time, and its
/// size.
struct TimedFile<'a>(&'a File, u64);

impl TimedFile<'_> {
    fn write(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let (found, began) = (self.0.metadata()?, SystemTime::now() - TICK);
        // The kernel breaks the lease of a writer that is stopped for long enough.
        if found.len() != self.1 {
            return Err(io::Error::other("it was written over meanwhile"));
        }
        self.0.write_all_at(bytes, offset)?;
        // Any other time is one that the job has just given it.
        if (began..=SystemTime::now()).contains(&self.0.metadata()?.modified()?) {
            self.0.set_modified(found.modified()?)?;
        }
        Ok(())
    }
}

/// Puts a file's time back, if a writer died after a write and before it could do so.
pub(super) fn mend_time(order: &Order, file: &File) -> io::Result<()> {
    let found = file.metadata()?;
    if (found.mtime(), found.mtime_nsec()) == (found.ctime(), found.ctime_nsec()) {
        file.set_modified(order.time())?;
    }
    Ok(())
}

/// Truncates a file that cannot be finished. Whatever its format, it then shows that it is not
/// whole.
pub(super) fn cut_short(order: &Order, file: &File) -> io::Result<()> {
    file.set_len(order.size / 2)?;
    file.set_modified(order.time())
}
