//! Reading through the cache.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tender_codec::Hash;

use super::cells::is_hole;
use super::disk::{Linger, Lock, touch, write_at};
use super::view::CacheView;
use super::{CacheKey, CachingReader, Cell};
use crate::want::{Visit, Want};
use crate::{MetaRef, Reader, Result, ShelfId};

/// How long to wait for another process's fetch, before fetching the same.
const FETCH_PATIENCE: Duration = Duration::from_secs(20);

/// A mark after the chunks in a cell's file, saying which of them were last fetched in full. It
/// only saves read-ahead from reading them to find out.
type Seal = [u8; 16];

fn seal_of(wants: &[Want<()>]) -> Seal {
    let ordinals = Vec::from_iter(wants.iter().map(|want| want.address.ordinal.to_le_bytes()));
    Hash::of(ordinals.as_flattened()).prefix()
}

fn seal_in(cell: &Cell, file: &File) -> Option<Seal> {
    let mut seal = Seal::default();
    file.read_exact_at(&mut seal, cell.bytes()).ok().map(|()| seal)
}

impl Reader {
    /// Visits chunks in order. Only trouble with the store is an error; damage goes to `visit`.
    pub(crate) fn read_chunks<T>(&self, wants: Vec<Want<T>>, visit: Visit<'_, T>) -> Result<()> {
        let Some(disk) = self.cache_view().and(self.disk()) else {
            return self.fetch_chunks(wants, visit);
        };
        let (mut wants, mut uncached) = (wants.into_iter().peekable(), Vec::new());
        while let Some(first) = wants.peek() {
            // A tidy may have dropped the chunk. The read from the pool then says so.
            let Ok(cell) = self.cell_of(first.address) else { break };
            let own = std::iter::from_fn(|| wants.next_if(|want| cell.contains(want.address)));
            let own = Vec::from_iter(own);
            match self
                .admit(&cell)
                .map(|file| (file, true))
                .or_else(|| Some((disk.open(cell.key())?, false)))
            {
                Some((file, may_write)) => {
                    self.fetch_chunks(std::mem::take(&mut uncached), visit)?;
                    self.read_in(&cell, &file, may_write.then_some(Linger::Yes), own, visit)?;
                }
                None => uncached.extend(own),
            }
        }
        uncached.extend(wants);
        self.fetch_chunks(uncached, visit)
    }

    /// Reads chunks through a cell's file, and returns whether the file now has them all. The file
    /// is written only if `writes` is set.
    fn read_in<T>(
        &self,
        cell: &Cell,
        file: &File,
        writes: Option<Linger>,
        wants: Vec<Want<T>>,
        visit: Visit<'_, T>,
    ) -> Result<bool> {
        let (mut buffer, mut missing, mut is_whole) = (Vec::new(), Vec::new(), true);
        let mut fetch = |missing: Vec<Want<T>>, visit: Visit<'_, T>| {
            self.fetch_chunks(missing, &mut |want, chunk| {
                let offset = cell.offset(want.address.ordinal);
                is_whole &= (writes.zip(chunk.as_ref().ok()))
                    .is_some_and(|(linger, chunk)| self.write_in(file, offset, chunk, linger));
                visit(want, chunk)
            })
        };
        let may_write = writes.is_some();
        // A zone's server may share this cache, and would wait for the lock of the client that waits for it.
        let turn = (may_write && self.options().zone.is_some())
            .then(|| self.disk()?.zone_turn(cell.key()))
            .flatten();
        let (mut lock, mut is_blank) = (None, is_hole(file, 0..cell.bytes()));
        for want in wants {
            let mut is_there = !is_blank && cell.read(file, &want, &mut buffer);
            if !is_there && may_write && lock.is_none() {
                // Whoever had the lock was fetching, most likely the same chunks.
                lock = Some(Lock::take(turn.as_ref().unwrap_or(file), FETCH_PATIENCE));
                is_blank = is_hole(file, 0..cell.bytes());
                is_there = !is_blank && cell.read(file, &want, &mut buffer);
            }
            if is_there {
                fetch(std::mem::take(&mut missing), visit)?;
                self.traffic().cache.fetch_add(buffer.len() as u64, Relaxed);
                visit(want, Ok(&buffer))?;
            } else {
                missing.push(want);
            }
        }
        fetch(missing, visit).map(|()| is_whole)
    }

    fn write_in(&self, file: &File, offset: u64, bytes: &[u8], linger: Linger) -> bool {
        write_at(file, offset, bytes, linger)
            .inspect_err(|_| self.cache_claim().iter().for_each(|claim| claim.note_failure()))
            .is_ok()
    }

    fn admit(&self, cell: &Cell) -> Option<File> {
        self.disk()?.admit(cell.key(), cell.bytes() + size_of::<Seal>() as u64, self.cache_claim()?)
    }

    /// A chunk, if the cache has it. Any handle may ask.
    pub(crate) fn cached(&self, cell: &Cell, want: &Want<()>) -> Option<Vec<u8>> {
        let (file, mut bytes) = (self.disk()?.open(cell.key())?, Vec::new());
        if !cell.read(&file, want, &mut bytes) {
            return None;
        }
        self.traffic().cache.fetch_add(bytes.len() as u64, Relaxed);
        Some(bytes)
    }

    fn meta_key(&self, pointer: &MetaRef, shelf: Option<ShelfId>) -> CacheKey {
        let family = shelf.map_or(0, |shelf| self.family_of(shelf));
        CacheKey { family, name: u128::from_le_bytes(pointer.hash.prefix()) }
    }

    /// A table or a list of needs, if the cache has it.
    pub(crate) fn cached_meta(&self, pointer: &MetaRef, shelf: Option<ShelfId>) -> Option<Vec<u8>> {
        let file = self.cache_view().and(self.disk())?.open(self.meta_key(pointer, shelf))?;
        let mut bytes = Vec::new();
        (&file).take(pointer.bytes).read_to_end(&mut bytes).ok()?;
        (Hash::of(&bytes) == pointer.hash).then_some(bytes).inspect(|_| touch(&file))
    }

    pub(crate) fn keep_meta(&self, pointer: &MetaRef, shelf: Option<ShelfId>, bytes: &[u8]) {
        let admit = || {
            self.disk()?.admit(self.meta_key(pointer, shelf), pointer.bytes, self.cache_claim()?)
        };
        admit().inspect(|file| _ = self.write_in(file, 0, bytes, Linger::Yes));
    }
}

impl CachingReader {
    pub(crate) fn makes_room_for(&self, cell: &Cell) -> bool {
        self.admit(cell).is_some()
    }

    /// Puts chunks of one cell in the cache, and returns whether they are all there. With no room, it fetches nothing.
    pub(crate) fn fill(
        &self,
        cell: &Cell,
        wants: Vec<Want<()>>,
        visit: Visit<'_, ()>,
    ) -> Result<bool> {
        self.admit(cell)
            .map_or(Ok(false), |file| self.fill_in(cell, &file, Linger::Yes, wants, visit))
    }

    /// Visits chunks of one cell for a reader that is about to want them, and keeps them if there is room.
    pub(crate) fn read_cell(
        &self,
        cell: &Cell,
        wants: Vec<Want<()>>,
        visit: Visit<'_, ()>,
    ) -> Result<()> {
        let linger = self.cache_view().map_or(Linger::Yes, CacheView::linger);
        match self.admit(cell) {
            Some(file) => self.fill_in(cell, &file, linger, wants, visit).map(drop),
            None => self.read_chunks(wants, visit),
        }
    }

    fn fill_in(
        &self,
        cell: &Cell,
        file: &File,
        linger: Linger,
        wants: Vec<Want<()>>,
        visit: Visit<'_, ()>,
    ) -> Result<bool> {
        let seal = seal_of(&wants);
        let is_whole = self.read_in(cell, file, Some(linger), wants, visit)?;
        Ok(is_whole
            && (seal_in(cell, file) == Some(seal)
                || self.write_in(file, cell.bytes(), &seal, Linger::Yes)))
    }

    pub(crate) fn seems_filled(&self, cell: &Cell, wants: &[Want<()>]) -> bool {
        let file = self.disk().and_then(|disk| disk.open(cell.key()));
        file.is_some_and(|file| seal_in(cell, &file) == Some(seal_of(wants)))
    }
}

#[cfg(all(test, feature = "testing"))]
mod tests {
    use std::sync::Arc;

    use tender_storage::MemoryStore;

    use super::*;
    use crate::testing::{MemoryFiles, TINY};
    use crate::{Draft, Kind, Options, Pool, Progress, System};

    #[test]
    fn a_cell_that_a_mount_has_read_is_cached_and_needs_no_filling() -> Result<()> {
        let (cache, bytes) = (tempfile::tempdir().unwrap(), Vec::from_iter(0..200));
        let options = Options::new(Arc::new(System(|_| {})), "test".into());
        let options = Options { limits: TINY, cache: Some(cache.path().into()), ..options };
        let (pool, _) = Pool::init(Arc::new(MemoryStore::default()), options)?;
        let files = MemoryFiles([(b"file".into(), bytes.clone())].into());
        let draft = Draft::new("name".parse()?, Kind::Dataset);
        let version = pool.put(&files, &draft, &Progress::default())?;
        let feed = pool.feed(version.clone())?;
        feed.note_mounted();
        let (pool, node) = (feed.reader(), feed.find(b"file")?);
        let first = node.as_file(&version)?.extents[0].chunks.addresses().next().unwrap();
        let cell = pool.cell_of(first)?;
        let wants = cell.wants(&pool.needed_by([&*version])?);

        assert!(!pool.seems_filled(&cell, &wants));
        pool.read_cell(&cell, wants.clone(), &mut |_, _| Ok(()))?;
        assert!(pool.seems_filled(&cell, &wants));
        let cached = wants.iter().flat_map(|want| pool.cached(&cell, want).unwrap());
        assert_eq!(Vec::from_iter(cached), bytes);
        Ok(())
    }
}
