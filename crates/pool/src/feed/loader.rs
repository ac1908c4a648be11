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

use crate::cache::{Cell, Key};
use crate::ids::Address;
use crate::read::Want;
use crate::{ChunkSet, Error, Pool, Result};

/// 320 MiB at the default size of a cell.
pub(super) const CELLS_HELD: usize = 40;
/// Chunks that were read singly. The kernel asks for one in several pieces.
const CHUNKS_HELD: NonZeroUsize = NonZeroUsize::new(64).expect("not zero");
/// A chunk smaller than this is cheaper to read again than to hold.
const HELD_BYTES_MIN: usize = 64 << 10;
const SETTLE_PATIENCE: Duration = Duration::from_secs(5);

pub(super) struct Loader {
    pub(super) pool: Pool,
    pub(super) needs: ChunkSet,
    board: Mutex<Board>,
}

struct Board {
    /// Cells that are in memory, or on their way there.
    held: LruCache<Key, Arc<Load>>,
    /// Cells that are on their way to the disk alone.
    filling: HashMap<Key, Arc<Load>>,
    /// Every cell that was ever sent for, so that a guess is made once.
    seen: HashSet<Key>,
    chunks: LruCache<Hash, Bytes>,
    /// Chunks that are on their way without their cells.
    alone: HashMap<Hash, Arc<OnceLock<Option<Bytes>>>>,
    soon: VecDeque<Job>,
    /// These wait while any cell is on its way to memory, since a reader is about to want that.
    later: VecDeque<Job>,
    threads: usize,
    holding: usize,
}

enum Job {
    Load(Arc<Load>),
    Fill(Cell),
    Table(Address),
}

/// The fetch of what the version needs of one cell.
struct Load {
    cell: Cell,
    /// Whether its chunks are held in memory as well.
    holds: bool,
    has_begun: AtomicBool,
    arrivals: Mutex<Arrivals>,
    changed: Condvar,
}

#[derive(Default)]
struct Arrivals {
    chunks: HashMap<u32, Bytes>,
    /// What has yet to be read of it, once it is known.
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

    /// Whether the caller is the one to do it.
    fn begin(&self) -> bool {
        !self.has_begun.swap(true, Relaxed)
    }
}

/// A chunk, and whether it had to be sent for.
pub(super) struct Got {
    pub(super) bytes: Bytes,
    pub(super) was_missed: bool,
}

impl Loader {
    pub(super) fn new(pool: Pool, needs: ChunkSet) -> Arc<Self> {
        let (filling, seen, alone, soon, later) = Default::default();
        let (held, chunks) = (LruCache::unbounded(), LruCache::new(CHUNKS_HELD));
        let board = Mutex::new(Board {
            held,
            filling,
            seen,
            chunks,
            alone,
            soon,
            later,
            threads: 0,
            holding: 0,
        });
        Arc::new(Self { pool, needs, board })
    }

    /// The caller will use `used` bytes of it. With `holds`, a miss brings its whole cell into memory.
    pub(super) fn chunk(
        self: &Arc<Self>,
        cell: &Cell,
        ordinal: u32,
        used: usize,
        holds: bool,
    ) -> Result<Got> {
        let address = Address { shelf: cell.shelf(), ordinal };
        let want = Want::new(address, cell.slot(ordinal)?.clone());
        let hit = |bytes| Ok(Got { bytes, was_missed: false });
        let held = {
            let mut board = self.board.lock();
            if let Some(bytes) = board.chunks.get(&want.slot.hash) {
                return hit(bytes.clone());
            }
            board.held.get(&cell.key()).cloned()
        };
        let awaited = held.map(|load| self.wait(&load, ordinal, used)).transpose();
        if let Ok(Some(Some(bytes))) = awaited {
            return hit(bytes);
        }
        if let Some(bytes) = self.pool.cached(cell, &want) {
            return hit(self.hold(&want, bytes, used));
        }
        awaited?;
        // With no room in the cache, its neighbours would be fetched for nothing.
        if self.pool.makes_room_for(cell) {
            let load = self.board.lock().send_for(cell, holds);
            let cached =
                || self.pool.cached(cell, &want).map(|bytes| self.hold(&want, bytes, used));
            if let Some(bytes) = self.wait(&load, ordinal, used)?.or_else(cached) {
                return Ok(Got { bytes, was_missed: true });
            }
        }
        Ok(Got { bytes: self.fetch_alone(&want, used)?, was_missed: true })
    }

    /// The kernel asks for the parts of a chunk at once, and one fetch answers them all.
    fn fetch_alone(&self, want: &Want<()>, used: usize) -> Result<Bytes> {
        let (hash, mut own) = (want.slot.hash, None);
        let fetch =
            || self.pool.gather(vec![want.clone()]).map(|bytes| self.hold(want, bytes, used));
        let shared = self.board.lock().alone.entry(hash).or_default().clone();
        let bytes = shared.get_or_init(|| {
            let held = self.board.lock().chunks.get(&hash).cloned();
            let bytes = held.or_else(|| own.insert(fetch()).as_ref().ok().cloned());
            self.board.lock().alone.remove(&hash);
            bytes
        });
        bytes.clone().map(Ok).or(own).unwrap_or_else(fetch)
    }

    fn hold(&self, want: &Want<()>, bytes: Vec<u8>, used: usize) -> Bytes {
        let bytes = Bytes::from(bytes);
        if used < bytes.len() && bytes.len() >= HELD_BYTES_MIN {
            self.board.lock().chunks.put(want.slot.hash, bytes.clone());
        }
        bytes
    }

    /// `None` if the load has ended without it.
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
        is_spent.then(|| self.board.lock().held.pop(&load.cell.key()));
        Ok(Some(bytes))
    }

    fn carry_out(&self, load: &Arc<Load>, is_guess: bool) {
        let (cell, wants) = (&load.cell, load.cell.wants(&self.needs));
        load.arrivals.lock().unread_bytes =
            wants.iter().map(|want| u64::from(want.slot.size)).sum();
        self.board.lock().holding += usize::from(load.holds);
        let visit = &mut |want: Want<()>, chunk: std::result::Result<&[u8], String>| {
            if let Some(chunk) = chunk.ok().filter(|_| load.holds) {
                let bytes = Bytes::copy_from_slice(chunk);
                load.arrivals.lock().chunks.insert(want.address.ordinal, bytes);
                load.changed.notify_all();
            }
            Ok(())
        };
        let done = match () {
            _ if load.holds => self.pool.read_cell(cell, wants, visit),
            _ if is_guess && self.pool.seems_filled(cell, &wants) => Ok(()),
            _ => self.pool.fill(cell, wants, visit).map(drop),
        };
        let mut board = self.board.lock();
        board.holding -= usize::from(load.holds);
        match (load.holds, done.is_ok()) {
            (true, true) => {}
            (true, false) => _ = board.held.pop(&cell.key()),
            (false, _) => _ = board.filling.remove(&cell.key()),
        }
        done.is_err().then(|| board.forget_plans());
        drop(board);
        let mut arrivals = load.arrivals.lock();
        arrivals.is_over = true;
        if let Err(Error::Storage(error)) = done {
            arrivals.silence = Some(error).filter(|error| error.kind == ErrorKind::Unreachable);
        }
        load.changed.notify_all();
    }

    pub(super) fn is_held(&self, cell: &Cell) -> bool {
        self.board.lock().held.contains(&cell.key())
    }

    /// Brings cells into memory.
    pub(super) fn load_soon(self: &Arc<Self>, cells: impl IntoIterator<Item = Cell>) {
        for cell in cells {
            let mut board = self.board.lock();
            if board.held.get(&cell.key()).is_none() {
                let load = board.hold(&cell);
                board.soon.push_back(Job::Load(load));
                drop(board);
                self.spawn(None);
            }
        }
    }

    /// Brings into the cache up to `count` of these that were never sent for, if it has room.
    pub(super) fn fill_later(
        self: &Arc<Self>,
        cells: impl IntoIterator<Item = Cell>,
        count: usize,
    ) {
        let is_new = |cell: &Cell| self.board.lock().seen.insert(cell.key());
        for cell in cells.into_iter().filter(is_new).take(count) {
            self.board.lock().later.push_back(Job::Fill(cell));
            self.spawn(None);
        }
    }

    /// The cells that the version needs after this one, in the order that they were stored. They
    /// end early at a table that has yet to be read, which is then sent for.
    pub(super) fn after(self: &Arc<Self>, cell: &Cell) -> impl Iterator<Item = Cell> {
        let next = |cell: &Cell| {
            cell.next(&self.needs).or_else(|| {
                let (shelf, ordinals) = (self.needs.shelves_after(cell.shelf()))
                    .find(|(shelf, _)| !self.pool.holds_pages(*shelf))?;
                let first = Address { shelf, ordinal: ordinals.first()?.start };
                let known = self.pool.known_cell(first);
                let mut board = self.board.lock();
                if known.is_none() && board.seen.insert(Key::of_table(shelf)) {
                    board.soon.push_back(Job::Table(first));
                    drop(board);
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
        let threads_max = self.pool.options().limits.transfer_threads;
        let mut board = self.board.lock();
        if first.is_none() && board.threads >= threads_max {
            return false;
        }
        board.threads += 1;
        drop(board);
        let loader = self.clone();
        let work = move || {
            first.inspect(|load| loader.carry_out(load, false));
            while let Some(job) = loader.next_job(threads_max) {
                match job {
                    Job::Load(load) => _ = load.begin().then(|| loader.carry_out(&load, true)),
                    Job::Fill(cell) => {
                        // Threads left while the queue had to wait.
                        let has_more = !loader.board.lock().later.is_empty();
                        has_more.then(|| loader.spawn(None));
                        let load = loader.board.lock().send_for(&cell, false);
                        load.begin().then(|| loader.carry_out(&load, true));
                    }
                    Job::Table(address) => _ = loader.pool.cell_of(address),
                }
            }
        };
        let spawned = std::thread::Builder::new().name("feed".into()).spawn(work);
        spawned.inspect_err(|_| self.board.lock().threads -= 1).is_ok()
    }

    fn next_job(&self, threads_max: usize) -> Option<Job> {
        let board = &mut *self.board.lock();
        let job = (board.threads <= threads_max).then(|| {
            board.soon.pop_front().or_else(|| board.later.pop_front_if(|_| board.holding == 0))
        });
        let job = job.flatten();
        board.threads -= usize::from(job.is_none());
        job
    }

    pub(super) fn forget_plans(&self) {
        self.board.lock().forget_plans();
    }

    pub(super) fn settle(&self) {
        self.forget_plans();
        let start = Instant::now();
        while self.board.lock().threads > 0 && start.elapsed() < SETTLE_PATIENCE {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

impl Board {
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
        if self.held.len() > CELLS_HELD {
            self.held.pop_lru();
            let held = &self.held;
            self.soon
                .retain(|job| !matches!(job, Job::Load(load) if !held.contains(&load.cell.key())));
        }
        load
    }

    /// A load that stays in `held` is begun by whoever wants it.
    fn forget_plans(&mut self) {
        self.soon.clear();
        for job in self.later.drain(..) {
            if let Job::Fill(cell) = job {
                self.seen.remove(&cell.key());
            }
        }
    }
}
