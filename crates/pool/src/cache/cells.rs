//! Cells: a shelf's chunks in runs of a few megabytes, each fetched together and cached as one file.
//!
//! A file for each chunk would make a dataset of small files as slow to cache as to copy. A cell's
//! file has a place for each of its chunks, decoded, and holes where nobody has wanted one.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use super::CacheKey;
use super::disk::touch;
use super::layout::{ChunkRun, Layout, Layouts};
use crate::ids::Address;
use crate::local::holds;
use crate::table::Slot;
use crate::want::Want;
use crate::{ChunkSet, Error, Pool, Reader, Result, ShelfId};

/// A shuffled pass needs every table of its version at hand. Each slot takes 80 bytes.
const SLOTS_MAX: usize = 16 << 20;
/// A chunk smaller than this is quicker to read than to check for a hole.
const HOLE_CHECK_BYTES: u32 = 64 << 10;
const TOUCH_EVERY_SECONDS: i64 = 60;

#[derive(Clone)]
pub(crate) struct Cell {
    layout: Arc<Layout>,
    index: usize,
}

impl Cell {
    fn run(&self) -> &ChunkRun {
        &self.layout.runs[self.index]
    }

    pub(crate) fn key(&self) -> CacheKey {
        self.run().key
    }

    /// The family of the cell's shelf, and the cell's index on that shelf.
    pub(super) fn place(&self) -> (u64, usize) {
        (self.key().family, self.index)
    }

    pub(crate) fn shelf(&self) -> ShelfId {
        self.layout.table.shelf
    }

    pub(crate) fn ordinals(&self) -> Range<u32> {
        self.run().ordinals.clone()
    }

    pub(crate) fn contains(&self, address: Address) -> bool {
        address.shelf == self.shelf() && self.ordinals().contains(&address.ordinal)
    }

    /// The offset of one of the cell's chunks within the whole shelf.
    pub(crate) fn position(&self, ordinal: u32) -> u64 {
        self.layout.starts[ordinal as usize]
    }

    pub(super) fn offset(&self, ordinal: u32) -> u64 {
        self.position(ordinal) - self.position(self.ordinals().start)
    }

    pub(super) fn bytes(&self) -> u64 {
        self.offset(self.ordinals().end)
    }

    pub(crate) fn slot(&self, ordinal: u32) -> Result<&Slot> {
        let address = Address { shelf: self.shelf(), ordinal };
        self.layout.table.slot(ordinal).ok_or_else(|| not_held(address))
    }

    /// The cell's chunks that are in `set`.
    pub(crate) fn wants(&self, set: &ChunkSet) -> Vec<Want<()>> {
        let (shelf, own) = (self.shelf(), self.ordinals());
        let ranges = set.on(shelf).into_iter().flat_map(|ordinals| ordinals.overlapping(&own));
        let ordinals = ranges.flat_map(|range| range.start.max(own.start)..range.end.min(own.end));
        let want = |ordinal| {
            Some(Want::new(Address { shelf, ordinal }, self.layout.table.slot(ordinal)?.clone()))
        };
        ordinals.filter_map(want).collect()
    }

    /// The next cell on this shelf that has a chunk in `set`.
    pub(crate) fn next(&self, set: &ChunkSet) -> Option<Self> {
        let rest = self.ordinals().end..u32::MAX;
        let first = set.on(self.shelf())?.overlapping(&rest).next()?.start.max(rest.start);
        self.layout.cell(first)
    }

    /// Reads a chunk from the cell's file into `buffer`, if it is there.
    pub(super) fn read(&self, file: &File, want: &Want<impl Sized>, buffer: &mut Vec<u8>) -> bool {
        let offset = self.offset(want.address.ordinal);
        let is_hole = want.slot.size >= HOLE_CHECK_BYTES && is_hole(file, offset..offset + 1);
        let is_there = !is_hole && holds(file, offset, &want.slot, buffer);
        let now = jiff::Timestamp::now().as_second();
        if is_there && (now - self.run().touched.load(Relaxed)).abs() >= TOUCH_EVERY_SECONDS {
            self.run().touched.store(now, Relaxed);
            touch(file);
        }
        is_there
    }
}

/// Whether a range of the file is a hole. Reading a hole and hashing its zeros would cost as much
/// as a hit. False where the file system cannot say.
pub(super) fn is_hole(file: &File, range: Range<u64>) -> bool {
    match rustix::fs::seek(file, rustix::fs::SeekFrom::Data(range.start)) {
        Ok(data) => data >= range.end,
        Err(error) => error == rustix::io::Errno::NXIO,
    }
}

fn not_held(address: Address) -> Error {
    Error::Damaged(format!("{address} is no longer held"))
}

impl Reader {
    /// The cell that a chunk is in, unless its table has yet to be read.
    pub(crate) fn known_cell(&self, address: Address) -> Option<Cell> {
        let table = self.state().shelves.get(&address.shelf)?.table.hash;
        self.cache_view()?.layouts.lock().known.get(&table)?.cell(address.ordinal)
    }

    pub(crate) fn cell_of(&self, address: Address) -> Result<Cell> {
        match self.cache_view() {
            Some(view) => self.cell_among(&view.layouts, address),
            None => self.cell_among(&Mutex::default(), address),
        }
    }

    fn cell_among(&self, layouts: &Mutex<Layouts>, address: Address) -> Result<Cell> {
        let current = self.state().shelves.get(&address.shelf).map(|shelf| shelf.table.hash);
        if let Some(cell) =
            current.and_then(|table| layouts.lock().known.get(&table)?.cell(address.ordinal))
        {
            return Ok(cell);
        }
        let (shelf, table) = self.shelf_and_table(address.shelf)?;
        let cell_bytes = self.options().limits.read_bytes as u64;
        let layout = Arc::new(Layout::new(table, self.family_of(shelf.id), cell_bytes));
        let Layouts { known, slots } = &mut *layouts.lock();
        *slots += layout.starts.len();
        *slots -= known.put(shelf.table.hash, layout.clone()).map_or(0, |old| old.starts.len());
        while *slots > SLOTS_MAX {
            *slots -= known.pop_lru().map_or(*slots, |(_, old)| old.starts.len());
        }
        layout.cell(address.ordinal).ok_or_else(|| not_held(address))
    }
}

/// Lets a writer take chunks that a mount has left in the cache. It fetches nothing, and finds them by the pool's own tables.
pub(crate) struct CachedChunks<'a> {
    pool: &'a Pool,
    layouts: Mutex<Layouts>,
}

impl<'a> CachedChunks<'a> {
    pub(crate) fn new(pool: &'a Pool) -> Self {
        Self { pool, layouts: Mutex::default() }
    }

    pub(crate) fn get(&self, want: &Want<()>) -> Option<Vec<u8>> {
        self.pool.cached(&self.pool.cell_among(&self.layouts, want.address).ok()?, want)
    }
}

impl Layout {
    fn cell(self: &Arc<Self>, ordinal: u32) -> Option<Cell> {
        let index = self.runs.partition_point(|run| run.ordinals.end <= ordinal);
        (index < self.runs.len()).then(|| Cell { layout: self.clone(), index })
    }
}
