//! The few bytes that are sampled from each tensor of a remote file, where each read is a request.
//!
//! The sampling is first run against nothing, to learn which bytes it wants. Those are then asked for
//! all at once, or picked up as the file goes by.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;

use parking_lot::Mutex;
use tender_codec::ReadAt;

/// Samples that are this close come in one request.
const GAP_BYTES_MAX: u64 = 16 << 10;
const REQUEST_BYTES_MAX: u64 = 1 << 20;

/// A file that has only its samples. They are zeros until they have been given.
pub(super) struct Samples {
    size: u64,
    /// The sampled bytes, by offset.
    pieces: Mutex<BTreeMap<u64, Vec<u8>>>,
    longest: u64,
}

impl Samples {
    /// Finds which bytes `sample` reads. Where `sample` reads must not depend on what it finds.
    pub(super) fn wanted_by(size: u64, sample: impl FnOnce(&dyn ReadAt)) -> Self {
        let samples = Self { size, pieces: Mutex::default(), longest: 0 };
        sample(&samples);
        let longest = samples.pieces.lock().values().map(Vec::len).max().unwrap_or(0) as u64;
        Self { longest, ..samples }
    }

    pub(super) fn requests(&self) -> Vec<Range<u64>> {
        let mut requests = Vec::<Range<u64>>::new();
        for (&start, piece) in self.pieces.lock().iter() {
            let end = start + piece.len() as u64;
            match requests.last_mut() {
                Some(last)
                    if start <= last.end + GAP_BYTES_MAX
                        && end - last.start <= REQUEST_BYTES_MAX =>
                {
                    last.end = last.end.max(end)
                }
                _ => requests.push(start..end),
            }
        }
        requests
    }

    /// Keeps what is wanted of the file's bytes from `offset`.
    pub(super) fn absorb(&self, offset: u64, bytes: &[u8]) {
        let end = offset + bytes.len() as u64;
        for (&start, piece) in
            self.pieces.lock().range_mut(offset.saturating_sub(self.longest)..end)
        {
            let (from, to) = (start.max(offset), end.min(start + piece.len() as u64));
            if from < to {
                piece[(from - start) as usize..(to - start) as usize]
                    .copy_from_slice(&bytes[(from - offset) as usize..(to - offset) as usize]);
            }
        }
    }
}

impl ReadAt for Samples {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let mut pieces = self.pieces.lock();
        let piece = pieces.entry(offset).or_default();
        piece.resize(piece.len().max(buffer.len()), 0);
        buffer.copy_from_slice(&piece[..buffer.len()]);
        Ok(())
    }
}
