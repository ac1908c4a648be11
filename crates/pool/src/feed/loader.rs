//! Getting a version's chunks for many threads at once, each cell once, some before they are wanted.

use std::collections::{HashMap, HashSet, VecDeque};
use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use lru::LruCache;
use parking_lot::{Condvar, Mutex};
use tender_codec::Hash;
use tender_storage::{Bytes, ErrorKind};

use super::ahead::Reach;
use crate::cache::{CacheKey, Cell};
use crate::ids::Address;
use crate::transfer::{STREAM_BYTES, THREAD_BYTES};
use crate::want::Want;
use crate::{CachingReader, ChunkSet, Error, Result};

/// How many cells are usually held in memory: 320 MiB at the default size of a cell.
const CELLS_HELD_USUAL: usize = 40;
/// How many singly read chunks are held. The kernel asks for one in several pieces.
const CHUNKS_HELD: NonZeroUsize = NonZeroUsize::new(64).expect("not zero");
/// A chunk smaller than this is cheaper to read again than to hold.
const HELD_BYTES_MIN: usize = 64 << 10;
const SETTLE_PATIENCE: Duration = Duration::from_secs(5);

pub(super) struct Loader {
    pub(super) reader: CachingReader,
    pub(super) needs: ChunkSet,
    loads: Mutex<Loads>,
}

struct Loads {
    /// Cells that are in memory, or on their way there.
    held: LruCache<CacheKey, Arc<Load>>,
    /// Cells that are on their way to the disk alone.
    filling: HashMap<CacheKey, Arc<Load>>,
    /// Every cell that was ever sent for, so that a guess is made once.
    seen: HashSet<CacheKey>,
    chunks: LruCache<Hash, Bytes>,
    /// Chunks that are on their way without their cells.
    alone: HashMap<Hash, Arc<OnceLock<Option<Bytes>>>>,
    soon: VecDeque<LoaderTask>,
    /// Tasks that wait while any cell is on its way to memory, since a reader is about to want
    /// that.
    later: VecDeque<LoaderTask>,
    threads: usize,
    holding: usize,
    held_max: usize,
}

enum LoaderTask {
    Load(Arc<Load>),
    Fill(Cell),
    Table(Address),
}

/// The fetch of what the version needs of one cell.
struct Load {
    cell: Cell,
    /// Whether the cell's chunks are held in memory as well.
    holds: bool,
    has_begun: AtomicBool,
    arrivals: Mutex<Arrivals>,
    changed: Condvar,
}

#[derive(Default)]
struct Arrivals {
    chunks: HashMap<u32, Bytes>,
    /// How many of the cell's bytes have yet to be read, once that is known.
    unread_bytes: u64,
    is_over: bool,
    /// Set if the store gave no answer, so that those who waited need not wait again.
    silence: Option<tender_storage::Error>,
}

impl Load {
    fn new(cell: &Cell, holds: bool) -> Arc<Self> {
        let (has_begun, arrivals, changed) = Default::default();
        Arc::new(Self { cell: cell.clone(), holds, has_begun, arrivals, changed })
    }

    /// Marks the load as begun, and returns whether the caller is the one to carry it out.
    fn begin(&self) -> bool {
        !self.has_begun.swap(true, Relaxed)
    }
}

/// A chunk, and whether it had to be sent for.
pub(super) struct Loaded {
    pub(super) bytes: Bytes,
    pub(super) was_missed: bool,
}

impl Loader {
    pub(super) fn new(reader: CachingReader, needs: ChunkSet) -> Arc<Self> {
        let (filling, seen, alone, soon, later) = Default::default();
        let (held, chunks) = (LruCache::unbounded(), LruCache::new(CHUNKS_HELD));
        let loads = Mutex::new(Loads {
            held,
            filling,
            seen,
            chunks,
            alone,
            soon,
            later,
            threads: 0,
            holding: 0,
            held_max: cells_held(&reader),
        });
        Arc::new(Self { reader, needs, loads })
    }

    /// Gets a chunk, of which the caller will use `used` bytes. With `holds`, a miss brings its
    /// whole cell into memory.
    pub(super) fn chunk(
        self: &Arc<Self>,
        cell: &Cell,
        ordinal: u32,
        used: usize,
        holds: bool,
    ) -> Result<Loaded> {
        let address = Address { shelf: cell.shelf(), ordinal };
        let want = Want::new(address, cell.slot(ordinal)?.clone());
        let hit = |bytes| Ok(Loaded { bytes, was_missed: false });
        let held = {
            let mut loads = self.loads.lock();
            if let Some(bytes) = loads.chunks.get(&want.slot.hash) {
                return hit(bytes.clone());
            }
            loads.held.get(&cell.key()).cloned()
        };
        let awaited = held.map(|load| self.wait(&load, ordinal, used)).transpose();
        if let Ok(Some(Some(bytes))) = awaited {
            return hit(bytes);
        }
        if let Some(bytes) = self.reader.cached(cell, &want) {
            return hit(self.hold(&want, bytes, used));
        }
        awaited?;
        // With no room in the cache, the chunk's neighbours would be fetched for nothing.
        if self.reader.makes_room_for(cell) {
            let load = self.loads.lock().send_for(cell, holds);
            let cached =
                || self.reader.cached(cell, &want).map(|bytes| self.hold(&want, bytes, used));
            if let Some(bytes) = self.wait(&load, ordinal, used)?.or_else(cached) {
                return Ok(Loaded { bytes, was_missed: true });
            }
        }
        Ok(Loaded { bytes: self.fetch_alone(&want, used)?, was_missed: true })
    }

    /// Fetches a chunk without its cell. The kernel asks for a chunk's parts at once, and one fetch
    /// answers them all.
    fn fetch_alone(&self, want: &Want<()>, used: usize) -> Result<Bytes> {
        let (hash, mut own) = (want.slot.hash, None);
        let fetch =
            || self.reader.gather(vec![want.clone()]).map(|bytes| self.hold(want, bytes, used));
        let shared = self.loads.lock().alone.entry(hash).or_default().clone();
        let bytes = shared.get_or_init(|| {
            let held = self.loads.lock().chunks.get(&hash).cloned();
            let bytes = held.or_else(|| own.insert(fetch()).as_ref().ok().cloned());
            self.loads.lock().alone.remove(&hash);
            bytes
        });
        bytes.clone().map(Ok).or(own).unwrap_or_else(fetch)
    }

    fn hold(&self, want: &Want<()>, bytes: Vec<u8>, used: usize) -> Bytes {
        let bytes = Bytes::from(bytes);
        if used < bytes.len() && bytes.len() >= HELD_BYTES_MIN {
            self.loads.lock().chunks.put(want.slot.hash, bytes.clone());
        }
        bytes
    }

    /// Waits for a chunk of a load. `None` if the load has ended without it.
    fn wait(
        self: &Arc<Self>,
        load: &Arc<Load>,
        ordinal: u32,
        used: usize,
    ) -> Result<Option<Bytes>> {
        // What is wanted now waits in no queue, and its first chunks are of use before its last.
        if load.begin() && !(load.holds && self.spawn(Some(load.clone()))) {
            self.carry_out(load, false);
        }
        let mut arrivals = load.arrivals.lock();
        while !arrivals.is_over && !arrivals.chunks.contains_key(&ordinal) {
            load.changed.wait(&mut arrivals);
        }
        let Some(bytes) = arrivals.chunks.get(&ordinal).cloned() else {
            return arrivals.silence.clone().map_or(Ok(None), |error| Err(error.into()));
        };
        arrivals.unread_bytes = arrivals.unread_bytes.saturating_sub(used as u64);
        let is_spent = arrivals.unread_bytes == 0;
        drop(arrivals);
        if is_spent {
            self.loads.lock().held.pop(&load.cell.key());
        }
        Ok(Some(bytes))
    }

    fn carry_out(&self, load: &Arc<Load>, is_guess: bool) {
        let (cell, wants) = (&load.cell, load.cell.wants(&self.needs));
        load.arrivals.lock().unread_bytes =
            wants.iter().map(|want| u64::from(want.slot.size)).sum();
        self.loads.lock().holding += usize::from(load.holds);
        let visit = &mut |want: Want<()>, chunk: std::result::Result<&[u8], String>| {
            if let Some(chunk) = chunk.ok().filter(|_| load.holds) {
                let bytes = Bytes::copy_from_slice(chunk);
                load.arrivals.lock().chunks.insert(want.address.ordinal, bytes);
                load.changed.notify_all();
            }
            Ok(())
        };
        let done = if load.holds {
            self.reader.read_cell(cell, wants, visit)
        } else if is_guess && self.reader.seems_filled(cell, &wants) {
            Ok(())
        } else {
            self.reader.fill(cell, wants, visit).map(drop)
        };
        let mut loads = self.loads.lock();
        loads.holding -= usize::from(load.holds);
        match (load.holds, done.is_ok()) {
            (true, true) => {}
            (true, false) => _ = loads.held.pop(&cell.key()),
            (false, _) => _ = loads.filling.remove(&cell.key()),
        }
        if done.is_err() {
            loads.forget_plans();
        }
        drop(loads);
        let mut arrivals = load.arrivals.lock();
        arrivals.is_over = true;
        if let Err(Error::Storage(error)) = done {
            arrivals.silence = Some(error).filter(|error| error.kind == ErrorKind::Unreachable);
        }
        load.changed.notify_all();
    }

    /// How far ahead of its readers the loader may fetch.
    pub(super) fn reach(&self) -> Reach {
        let (pace, held) = (self.reader.read_pace(), cells_held(&self.reader));
        self.loads.lock().held_max = held;
        Reach { in_all: held * 3 / 4, each: pace.requests, is_slow: pace.is_slow }
    }

    pub(super) fn is_held(&self, cell: &Cell) -> bool {
        self.loads.lock().held.contains(&cell.key())
    }

    /// Brings cells into memory.
    pub(super) fn load_soon(self: &Arc<Self>, cells: impl IntoIterator<Item = Cell>) {
        for cell in cells {
            let mut loads = self.loads.lock();
            if loads.held.get(&cell.key()).is_none() {
                let load = loads.hold(&cell);
                loads.soon.push_back(LoaderTask::Load(load));
                drop(loads);
                self.spawn(None);
            }
        }
    }

    /// Brings into the cache up to `count` of `cells` that were never sent for, if it has room.
    pub(super) fn fill_later(
        self: &Arc<Self>,
        cells: impl IntoIterator<Item = Cell>,
        count: usize,
    ) {
        let is_new = |cell: &Cell| self.loads.lock().seen.insert(cell.key());
        for cell in cells.into_iter().filter(is_new).take(count) {
            self.loads.lock().later.push_back(LoaderTask::Fill(cell));
            self.spawn(None);
        }
    }

    /// The cells that the version needs after this one, in the order that they were stored. They
    /// end early at a table that has yet to be read, which is then sent for.
    pub(super) fn after(self: &Arc<Self>, cell: &Cell) -> impl Iterator<Item = Cell> {
        let next = |cell: &Cell| {
            cell.next(&self.needs).or_else(|| {
                let (shelf, ordinals) = (self.needs.shelves_after(cell.shelf()))
                    .find(|(shelf, _)| !self.reader.holds_pages(*shelf))?;
                let first = Address { shelf, ordinal: ordinals.first()?.start };
                let known = self.reader.known_cell(first);
                let mut loads = self.loads.lock();
                if known.is_none() && loads.seen.insert(CacheKey::of_table(shelf)) {
                    loads.soon.push_back(LoaderTask::Table(first));
                    drop(loads);
                    self.spawn(None);
                }
                known
            })
        };
        let mut last = cell.clone();
        std::iter::from_fn(move || next(&last).inspect(|cell| last = cell.clone())).fuse()
    }

    /// Starts a thread for `first`, or for the queue if that has too few. It ends when the queue is empty.
    fn spawn(self: &Arc<Self>, first: Option<Arc<Load>>) -> bool {
        let threads_max = self.threads_max();
        let mut loads = self.loads.lock();
        if first.is_none() && loads.threads >= threads_max {
            return false;
        }
        loads.threads += 1;
        drop(loads);
        let loader = self.clone();
        let work = move || {
            first.inspect(|load| loader.carry_out(load, false));
            while let Some(job) = loader.next_job() {
                // Threads left while the queue had to wait, or the link has room for more than it had.
                if loader.loads.lock().has_jobs() {
                    loader.spawn(None);
                }
                match job {
                    LoaderTask::Load(load) => {
                        _ = load.begin().then(|| loader.carry_out(&load, true))
                    }
                    LoaderTask::Fill(cell) => {
                        let load = loader.loads.lock().send_for(&cell, false);
                        if load.begin() {
                            loader.carry_out(&load, true);
                        }
                    }
                    LoaderTask::Table(address) => _ = loader.reader.cell_of(address),
                }
            }
        };
        let spawned = std::thread::Builder::new().name("feed".into()).spawn(work);
        spawned.inspect_err(|_| self.loads.lock().threads -= 1).is_ok()
    }

    fn threads_max(&self) -> usize {
        let memory_allows = self.reader.budget().bytes() / 2 / (STREAM_BYTES + THREAD_BYTES);
        if self.reader.is_threaded() {
            self.reader.read_pace().requests.min(memory_allows)
        } else {
            0
        }
    }

    fn next_job(&self) -> Option<LoaderTask> {
        let threads_max = self.threads_max();
        let loads = &mut *self.loads.lock();
        let job = (loads.threads <= threads_max).then(|| {
            loads.soon.pop_front().or_else(|| loads.later.pop_front_if(|_| loads.holding == 0))
        });
        let job = job.flatten();
        loads.threads -= usize::from(job.is_none());
        job
    }

    pub(super) fn forget_plans(&self) {
        self.loads.lock().forget_plans();
    }

    pub(super) fn settle(&self) {
        self.forget_plans();
        let start = Instant::now();
        while self.loads.lock().threads > 0 && start.elapsed() < SETTLE_PATIENCE {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

/// How many cells to hold: enough for every request that the link has room for, and for earlier
/// cells that are yet to be read.
fn cells_held(reader: &CachingReader) -> usize {
    let memory_allows = reader.budget().bytes() / reader.options().limits.read_bytes;
    CELLS_HELD_USUAL.max(reader.read_pace().requests * 5 / 2).min(memory_allows).max(4)
}

impl Loads {
    fn has_jobs(&self) -> bool {
        !self.soon.is_empty() || !self.later.is_empty() && self.holding == 0
    }

    /// The load that is under way, or a new one that nobody has begun.
    fn send_for(&mut self, cell: &Cell, holds: bool) -> Arc<Load> {
        self.seen.insert(cell.key());
        match self.held.peek(&cell.key()).or(self.filling.get(&cell.key())) {
            Some(load) => load.clone(),
            None if holds => self.hold(cell),
            None => self.filling.entry(cell.key()).or_insert(Load::new(cell, false)).clone(),
        }
    }

    fn hold(&mut self, cell: &Cell) -> Arc<Load> {
        let load = Load::new(cell, true);
        self.seen.insert(cell.key());
        self.held.put(cell.key(), load.clone());
        while self.held.len() > self.held_max {
            self.held.pop_lru();
            let held = &self.held;
            self.soon.retain(
                |job| !matches!(job, LoaderTask::Load(load) if !held.contains(&load.cell.key())),
            );
        }
        load
    }

    /// Drops the queued read-ahead. A load that stays in `held` is begun by whoever wants it.
    fn forget_plans(&mut self) {
        self.soon.clear();
        for job in self.later.drain(..) {
            if let LoaderTask::Fill(cell) = job {
                self.seen.remove(&cell.key());
            }
        }
    }
}
