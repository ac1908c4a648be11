//! One file of a feed.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tender_storage::Bytes;

use super::ahead::{Guess, Space};
use super::{Feed, TreeNode};
use crate::cache::Cell;
use crate::manifest::FileBuilder;
use crate::{Kind, Result, Role};

/// After this many misses, each one sends for a few more cells, so a shuffled pass fills the cache
/// several times as fast, and a reader that takes a sample fetches at most that many times more.
const MISSES_BEFORE_GUESSING: u64 = 4;
const GUESSES_PER_MISS: usize = 3;
const GUESS_REACH: usize = 64;

pub struct FeedFile {
    feed: Feed,
    node: TreeNode,
    size: u64,
    digest: [u8; 16],
    /// The file's chunks, each as its offset, its index in `cells` and its ordinal.
    chunks: Vec<(u64, u32, u32)>,
    /// The file's cells, in file order. A cell may appear more than once.
    cells: Vec<Cell>,
    /// Whether to fetch the whole file. Weights are mapped and read all over, nearly always in
    /// full.
    is_wanted_whole: AtomicBool,
}

impl Feed {
    pub fn open(&self, node: &TreeNode) -> Result<FeedFile> {
        let file = node.as_file(self.version())?;
        let (mut chunks, mut cells, mut rebuilt) =
            (Vec::new(), Vec::<Cell>::new(), FileBuilder::default());
        let mut list = || {
            let mut offset = 0;
            for address in file.extents.iter().flat_map(|extent| extent.chunks.addresses()) {
                let cell = match cells.last().filter(|cell| cell.contains(address)) {
                    Some(cell) => cell,
                    None => cells.push_mut(self.reader().cell_of(address)?),
                };
                let slot = cell.slot(address.ordinal)?.clone();
                rebuilt.push(address, &slot.hash, slot.size, Role::Other);
                chunks.push((offset, cells.len() as u32 - 1, address.ordinal));
                offset += u64::from(slot.size);
            }
            std::mem::take(&mut rebuilt).check_against(file)
        };
        self.reader().naming(self.version(), &node.path, list())?;
        let is_weights = matches!(self.version().kind, Kind::Model | Kind::Checkpoint)
            || [&b".safetensors"[..], b".gguf"].iter().any(|end| node.path.ends_with(end));
        Ok(FeedFile {
            feed: self.clone(),
            node: node.clone(),
            size: file.size,
            digest: file.digest,
            chunks,
            cells,
            is_wanted_whole: is_weights.into(),
        })
    }
}

impl FeedFile {
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Whether the file is worth keeping open between reads.
    pub fn is_large(&self) -> bool {
        self.size > self.cell_bytes()
    }

    fn cell_bytes(&self) -> u64 {
        self.feed.reader().options().limits.read_bytes as u64
    }

    /// The bytes from `offset`, in pieces: `length` of them, unless the file ends first.
    pub fn read(&self, offset: u64, length: u64) -> Result<Vec<Bytes>> {
        let (mut pieces, end) = (Vec::new(), offset.saturating_add(length).min(self.size));
        if offset >= end {
            return Ok(pieces);
        }
        let first = self.chunks.partition_point(|chunk| chunk.0 <= offset) - 1;
        let guess = self.look_ahead(first, offset, end - offset);
        let (shared, mut position) = (&*self.feed.0, offset);
        for (index, &(start, cell, ordinal)) in self.chunks.iter().enumerate().skip(first) {
            let stop = self.chunks.get(index + 1).map_or(self.size, |next| next.0).min(end);
            let (cell, used) = (&self.cells[cell as usize], (stop - position) as usize);
            let got = shared.loader.chunk(cell, ordinal, used, self.is_large());
            let got = self.feed.reader().naming(&shared.version, &self.node.path, got)?;
            pieces.push(got.bytes.slice((position - start) as usize..(stop - start) as usize));
            if got.was_missed && !matches!(guess, Guess::Ahead { .. }) {
                self.note_miss(cell);
            }
            position = stop;
            if position == end {
                break;
            }
        }
        Ok(pieces)
    }

    fn look_ahead(&self, chunk: usize, offset: u64, length: u64) -> Guess {
        let ((start, place, ordinal), loader) = (self.chunks[chunk], &self.feed.0.loader);
        let (place, cell) = (place as usize, &self.cells[place as usize]);
        let (space, position) = if self.is_large() {
            (Space::File(self.digest), offset)
        } else {
            (Space::Shelf(cell.shelf()), cell.position(ordinal) + offset - start)
        };
        let guess = (self.feed.0.streams.lock()).read(
            space,
            (position, length),
            offset == 0,
            self.cell_bytes(),
            || loader.reach(),
            || loader.is_held(cell),
        );
        match guess {
            Guess::Ahead { cells, across_files } => {
                // Small files come from the cache one by one, unless it has no room for them.
                let is_uncached = !self.is_large() && !self.feed.reader().makes_room_for(cell);
                let own = self.cells[place + usize::from(!is_uncached)..].iter().cloned();
                let beyond = loader.after(self.cells.last().unwrap_or(cell));
                let next = own.chain(beyond.take(if across_files { cells } else { 1 })).take(cells);
                if self.is_large() || is_uncached {
                    loader.load_soon(next)
                } else {
                    loader.fill_later(next, cells)
                }
            }
            Guess::Jump if self.is_large() && self.is_wanted_whole.swap(false, Relaxed) => {
                let (before, after) = self.cells.split_at(place + 1);
                loader.fill_later(after.iter().chain(before).cloned(), usize::MAX);
            }
            _ => {}
        }
        guess
    }

    fn note_miss(&self, cell: &Cell) {
        let (loader, mut streams) = (&self.feed.0.loader, self.feed.0.streams.lock());
        streams.misses += 1;
        if streams.misses > MISSES_BEFORE_GUESSING {
            drop(streams);
            if self.feed.reader().makes_room_for(cell) {
                loader.fill_later(loader.after(cell).take(GUESS_REACH), GUESSES_PER_MISS);
            }
        }
    }
}
