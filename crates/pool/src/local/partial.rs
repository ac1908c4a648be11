//! A local copy of a stored file that has only what has been read of it, and a little more.
//!
//! A rank reads all of its own shard, and a few bytes of the others'. So a miss also fetches ahead,
//! until the copy holds twice what has been read. A reader of the whole file then waits a few times,
//! each for twice as much at the link's full speed, and a glance costs only the chunks that it touches.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use rustix::fs::FallocateFlags;

use crate::want::Want;
use crate::{Error, FileContent, PathContext, Reader, Result};

/// The most that is fetched ahead, since a read waits for all that is fetched with it.
const AHEAD_BYTES_MAX: u64 = 2 << 30;

/// A file with no name, which holds the chunks of many copies. Its space is freed however the process ends.
pub struct Scratch {
    file: File,
    folder: PathBuf,
    end: AtomicU64,
}

impl Scratch {
    pub fn in_folder(folder: &Path) -> Result<Arc<Self>> {
        let file = tempfile::tempfile_in(folder).at(folder)?;
        Ok(Arc::new(Self { file, folder: folder.into(), end: AtomicU64::new(0) }))
    }
}

pub struct PartialCopy {
    content: FileContent,
    /// The reader for chunks that are wanted without their neighbours. `streaming` reads the rest.
    glancing: Reader,
    streaming: Reader,
    scratch: Arc<Scratch>,
    held: Mutex<FetchedChunks>,
    held_bytes: AtomicU64,
}

#[derive(Default)]
struct FetchedChunks {
    /// The file's chunks. Empty until the first read.
    chunks: Vec<Chunk>,
    read_bytes: u64,
}

struct Chunk {
    want: Want<()>,
    range: Range<u64>,
    /// Where the chunk is in the scratch file.
    place: Option<u64>,
}

impl Chunk {
    fn bytes(&self) -> u64 {
        self.want.slot.size.into()
    }
}

impl PartialCopy {
    pub fn new(
        content: FileContent,
        glancing: Reader,
        streaming: Reader,
        scratch: Arc<Scratch>,
    ) -> Self {
        Self { content, glancing, streaming, scratch, held: Mutex::default(), held_bytes: 0.into() }
    }

    pub fn held_bytes(&self) -> u64 {
        self.held_bytes.load(Relaxed)
    }

    /// Reads `length` bytes from `offset`, or fewer where the file ends.
    pub fn read(&self, offset: u64, length: u64) -> Result<Vec<u8>> {
        let end = offset.saturating_add(length).min(self.content.size);
        if offset >= end {
            return Ok(Vec::new());
        }
        let FetchedChunks { chunks, read_bytes } = &mut *self.held.lock();
        if chunks.is_empty() {
            *chunks = self.list_chunks()?;
        }
        let first = chunks.partition_point(|chunk| chunk.range.end <= offset);
        let wanted = first..chunks.partition_point(|chunk| chunk.range.start < end);
        self.fetch(chunks, wanted.clone(), *read_bytes)?;
        *read_bytes += end - offset;
        let mut bytes = vec![0; (end - offset) as usize];
        for Chunk { range, place, .. } in &chunks[wanted] {
            let (from, to) = (range.start.max(offset), range.end.min(end));
            let place =
                place.ok_or(Error::Internal("a chunk was not fetched"))? + from - range.start;
            let part = &mut bytes[(from - offset) as usize..(to - offset) as usize];
            self.scratch.file.read_exact_at(part, place).at(&self.scratch.folder)?;
        }
        Ok(bytes)
    }

    /// Gives the copy's space back. What is read afterwards is fetched again.
    pub fn release(&self) {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let mut held = self.held.lock();
        let places =
            held.chunks.iter().filter_map(|chunk| chunk.place.map(|at| at..at + chunk.bytes()));
        // Only whole blocks are freed, so neighbours go together.
        for range in rangemap::RangeSet::from_iter(places.filter(|range| !range.is_empty())) {
            let _ = rustix::fs::fallocate(
                &self.scratch.file,
                flags,
                range.start,
                range.end - range.start,
            );
        }
        *held = FetchedChunks::default();
        self.held_bytes.store(0, Relaxed);
    }

    fn list_chunks(&self) -> Result<Vec<Chunk>> {
        let chunk = |Want { address, slot, tag: (offset, _) }: Want<(u64, _)>| Chunk {
            range: offset..offset + u64::from(slot.size),
            want: Want::new(address, slot),
            place: None,
        };
        self.glancing.chunks_of(&self.content)?.map(|want| want.map(chunk)).collect()
    }

    fn fetch(&self, chunks: &mut [Chunk], wanted: Range<usize>, read_bytes: u64) -> Result<()> {
        let is_missing = |at: &usize| chunks[*at].place.is_none();
        let mut missing = Vec::from_iter(wanted.clone().filter(is_missing));
        if missing.is_empty() {
            return Ok(());
        }
        let (count, needed_bytes) =
            (missing.len(), missing.iter().map(|&at| chunks[at].bytes()).sum::<u64>());
        let mut room =
            (2 * read_bytes).saturating_sub(self.held_bytes() + needed_bytes).min(AHEAD_BYTES_MAX);
        let others = (wanted.end..chunks.len()).chain(0..wanted.start).filter(is_missing);
        missing.extend(others.take_while(|&at| {
            room.checked_sub(chunks[at].bytes()).map(|left| room = left).is_some()
        }));

        let bytes = missing.iter().map(|&at| chunks[at].bytes()).sum();
        let mut place = self.scratch.end.fetch_add(bytes, Relaxed);
        let wants = Vec::from_iter(missing.iter().map(|&at| {
            let (Want { address, slot, .. }, own) = (chunks[at].want.clone(), place);
            place += u64::from(slot.size);
            Ok(Want { address, slot, tag: (at, own) })
        }));
        let reader = if missing.len() == count { &self.glancing } else { &self.streaming };
        let write = |wants| {
            let mut written = Vec::new();
            reader.read_chunks(wants, &mut |Want { tag: (at, place), .. }, chunk| {
                let chunk = chunk.map_err(Error::Damaged)?;
                self.scratch.file.write_all_at(chunk, place).at(&self.scratch.folder)?;
                written.push((at, place));
                Ok(())
            })?;
            Ok(written)
        };
        reader.in_any_order(wants.into_iter(), bytes, write, |written: Vec<(usize, u64)>| {
            for (at, place) in written {
                chunks[at].place = Some(place);
                self.held_bytes.fetch_add(chunks[at].bytes(), Relaxed);
            }
        })
    }
}

#[cfg(all(test, feature = "testing"))]
mod tests {
    use tender_storage::MemoryStore;

    use super::*;
    use crate::testing::{MemoryFiles, TINY};
    use crate::{Draft, Kind, Options, Pool, Progress, System};

    fn copy_of(bytes: &[u8], folder: &Path) -> Result<PartialCopy> {
        let options =
            Options { limits: TINY, ..Options::new(Arc::new(System(|_| {})), "test".into()) };
        let (pool, _) = Pool::init(Arc::new(MemoryStore::default()), options)?;
        let files = MemoryFiles([(b"file".into(), bytes.to_vec())].into());
        let version =
            pool.put(&files, &Draft::new("name".parse()?, Kind::Dataset), &Progress::default())?;
        let content = pool.find(&version, b"file")?.as_file(&version)?.clone();
        Ok(PartialCopy::new(
            content,
            pool.reading(&version),
            pool.reading(&version),
            Scratch::in_folder(folder)?,
        ))
    }

    #[test]
    fn it_gives_any_range_and_holds_about_twice_what_was_read_at_most() -> Result<()> {
        let hashes = (0..4000_u32).map(|at| tender_codec::Hash::of(&at.to_le_bytes()).0);
        let (bytes, folder) = (Vec::from_iter(hashes.flatten()), tempfile::tempdir().unwrap());
        let (copy, size) = (copy_of(&bytes, folder.path())?, bytes.len() as u64);
        for offset in [size - 5, 0, size / 3] {
            assert_eq!(copy.read(offset, 5)?, bytes[offset as usize..][..5]);
        }
        assert!(copy.held_bytes() < size / 10, "three glances fetched {}", copy.held_bytes());
        assert_eq!(copy.read(size - 2, 9)?, bytes[bytes.len() - 2..]);
        assert!(copy.read(size + 1, 9)?.is_empty());

        copy.release();
        let (mut read, mut waits) = (Vec::new(), 0);
        while read.len() < bytes.len() {
            let before = copy.held_bytes();
            read.extend(copy.read(read.len() as u64, 777)?);
            waits += usize::from(copy.held_bytes() > before);
            assert!(copy.held_bytes() <= 2 * read.len() as u64 + size / 20);
        }
        assert_eq!((read, copy.held_bytes()), (bytes, size));
        assert!(waits < 15, "a reader of the whole file waited {waits} times");
        Ok(())
    }
}
