//! Reading a stored file at any offset.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use tender_codec::{Hash, ReadAt};

use crate::want::Want;
use crate::{Error, FileContent, Reader, Result, Role};

/// Enough for a parser that goes back and forth between a file's header and its end.
const CHUNKS_KEPT: usize = 4;

/// A stored file, readable at any offset. A failed read carries the pool's [`Error`], which
/// [`StoredFile::cause`] takes out again.
pub struct StoredFile {
    pool: Reader,
    size: u64,
    chunks: Vec<Want<(u64, Role)>>,
    /// The chunks read lately, by index in `chunks`, the last used last.
    recent: Mutex<Vec<(usize, Arc<[u8]>)>>,
    /// The chunks that were fetched ahead, by index in `chunks`.
    expected: Mutex<BTreeMap<usize, Arc<[u8]>>>,
}

impl Reader {
    pub fn open_file(&self, file: &FileContent) -> Result<StoredFile> {
        let chunks = self.chunks_of(file)?.collect::<Result<_>>()?;
        Ok(StoredFile {
            pool: self.clone(),
            size: file.size,
            chunks,
            recent: Mutex::default(),
            expected: Mutex::default(),
        })
    }

    /// Visits each chunk that has part of a range, once, on many threads and in any order. A range and
    /// a chunk are each given with their file's place in `files`, and a chunk also with its offset.
    pub fn read_ranges(
        &self,
        files: &[&StoredFile],
        ranges: impl IntoIterator<Item = (usize, Range<u64>)>,
        visit: impl Fn(usize, u64, std::result::Result<&[u8], String>) -> Result<()> + Sync,
    ) -> Result<()> {
        let places = ranges
            .into_iter()
            .flat_map(|(file, range)| files[file].places(&range).map(move |at| (file, at)));
        let places = std::collections::BTreeSet::from_iter(places);
        let want = |&(file, at): &(usize, usize)| {
            let Want { address, slot, tag: (offset, _) } = files[file].chunks[at].clone();
            Want { address, slot, tag: (file, offset) }
        };
        let bytes =
            places.iter().map(|&(file, at)| u64::from(files[file].chunks[at].slot.size)).sum();
        let read = |wants| {
            self.read_chunks(wants, &mut |Want { tag: (file, offset), .. }, chunk| {
                visit(file, offset, chunk)
            })
        };
        self.in_any_order(places.iter().map(want).map(Ok), bytes, read, drop)
    }
}

impl StoredFile {
    pub fn cause(error: io::Error) -> Error {
        Error::of_read("a stored file", error)
    }

    /// The indexes in `chunks` of the chunks that overlap a range.
    fn places(&self, range: &Range<u64>) -> Range<usize> {
        let end = self.chunks.partition_point(|want| want.tag.0 < range.end);
        let start = self.chunks.partition_point(|want| want.tag.0 <= range.start).saturating_sub(1);
        if range.is_empty() { 0..0 } else { start..end }
    }

    /// Fetches the chunks at these offsets together, and holds them in place of those that it held.
    pub fn expect(&self, offsets: impl IntoIterator<Item = u64>) -> Result<()> {
        let mut held = std::mem::take(&mut *self.expected.lock());
        held.extend(self.recent.lock().drain(..));
        let mut ranges = Vec::new();
        for offset in offsets {
            let range = offset..offset.saturating_add(1);
            let at = self.places(&range).start;
            match held.get(&at) {
                Some(bytes) => _ = self.expected.lock().insert(at, Arc::clone(bytes)),
                None => ranges.push((0, range)),
            }
        }
        drop(held);
        self.pool.read_ranges(&[self], ranges, |_, offset, chunk| {
            let at = self.places(&(offset..offset + 1)).start;
            self.expected.lock().insert(at, chunk.map_err(Error::Damaged)?.into());
            Ok(())
        })
    }

    /// If the range is made of whole chunks, their hashes.
    pub fn hashes_of(&self, range: &Range<u64>) -> Option<Vec<Hash>> {
        let chunks = &self.chunks[self.places(range)];
        let bytes = chunks.iter().map(|want| u64::from(want.slot.size)).sum::<u64>();
        (bytes == range.end - range.start)
            .then(|| chunks.iter().map(|want| want.slot.hash).collect())
    }

    fn chunk(&self, index: usize) -> Result<Arc<[u8]>> {
        if let Some(bytes) = self.expected.lock().get(&index) {
            return Ok(bytes.clone());
        }
        let recent = &mut *self.recent.lock();
        let mut bytes =
            recent.iter().position(|(at, _)| *at == index).map(|found| recent.remove(found).1);
        if bytes.is_none() {
            self.pool.read_chunks(vec![self.chunks[index].clone()], &mut |_, chunk| {
                bytes = Some(chunk.map_err(Error::Damaged)?.into());
                Ok(())
            })?;
        }
        let bytes = bytes.ok_or(Error::Internal("a chunk was not read"))?;
        recent.drain(..(recent.len() + 1).saturating_sub(CHUNKS_KEPT));
        recent.push((index, bytes.clone()));
        Ok(bytes)
    }
}

impl ReadAt for StoredFile {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, mut offset: u64, mut buffer: &mut [u8]) -> io::Result<()> {
        if offset.checked_add(buffer.len() as u64).is_none_or(|end| end > self.size) {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        while !buffer.is_empty() {
            let index = self.chunks.partition_point(|want| want.tag.0 <= offset) - 1;
            let chunk = self.chunk(index).map_err(io::Error::other)?;
            let rest = &chunk[(offset - self.chunks[index].tag.0) as usize..];
            let (filled, unfilled) = buffer.split_at_mut(rest.len().min(buffer.len()));
            filled.copy_from_slice(&rest[..filled.len()]);
            (offset, buffer) = (offset + filled.len() as u64, unfilled);
        }
        Ok(())
    }
}
