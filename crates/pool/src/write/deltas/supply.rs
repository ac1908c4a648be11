//! Getting a base's bytes: from a copy on this machine, from the cache, or else from the pool.
//!
//! A delta is only as sound as the pool's own copy of its base, which is checked before the commit.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use lru::LruCache;
use parking_lot::Mutex;

use crate::cache::CachedChunks;
use crate::ids::Address;
use crate::local::Copies;
use crate::want::Want;
use crate::{HOME_TIER, Pool, Progress};

/// Egress to the internet costs about four months of storage, so a download pays back within a
/// year, even there, if it saves a third of its size.
const DOWNLOAD_PER_SAVED_MAX: usize = 3;

/// A tensor's chunks are coded alike, so one request brings this many of its bases.
pub(super) const RUN_CHUNKS: u32 = 4;

/// By ordinal, the bases of a run that nobody has taken yet.
type Unclaimed = Mutex<BTreeMap<u32, Vec<u8>>>;

const CACHE_BYTES_MAX: u64 = 64 << 30;
/// The cache takes at most one part in this many of the space that would be free without it.
const CACHE_SHARE: u64 = 10;
const CACHE_AGE_MAX: Duration = Duration::from_secs(7 * 24 * 3600);

pub(super) struct BaseReader<'a> {
    pool: &'a Pool,
    progress: &'a Progress,
    copies: Copies<'a>,
    /// For bases that a mount has left in the node cache.
    cells: CachedChunks<'a>,
    /// By the first address of each, the runs of bases that were asked for together.
    runs: Mutex<LruCache<Address, Arc<OnceLock<Unclaimed>>>>,
    /// The disk cache of bases, opened on first use.
    cache: OnceLock<Option<Cache>>,
    /// Whether a fetch has failed. A write goes on without bases rather than fail for them.
    has_failed: AtomicBool,
    has_warned: AtomicBool,
    has_downloaded: AtomicBool,
}

impl<'a> BaseReader<'a> {
    pub(super) fn new(pool: &'a Pool, progress: &'a Progress) -> Self {
        Self {
            pool,
            progress,
            copies: Copies::new(pool),
            cells: CachedChunks::new(pool),
            runs: LruCache::unbounded().into(),
            has_downloaded: false.into(),
            cache: OnceLock::new(),
            has_failed: false.into(),
            has_warned: false.into(),
        }
    }

    pub(super) fn has_downloaded(&self) -> bool {
        self.has_downloaded.load(Relaxed)
    }

    /// Gets a base's bytes. `saving` is how many stored bytes the base is expected to save. For
    /// `around`, see [`super::Offer`].
    pub(super) fn get(
        &self,
        base: &Want<()>,
        saving: usize,
        around: (u32, u32),
    ) -> Option<Vec<u8>> {
        // A base on a colder tier costs a retrieval to read, and would have to come home.
        if self.pool.state().tier_of(base.address.shelf, base.slot.place.pack) != HOME_TIER {
            return None;
        }
        let alone = |cache| self.fetch(vec![base.clone()], cache).into_values().next();
        if self.pool.location().folder().is_some() {
            return alone(None);
        }
        let cache = || self.cache.get_or_init(|| Cache::open(self.pool)).as_ref();
        if let Some(bytes) = self.copies.read(base) {
            return Some(bytes);
        }
        let (first, run) = self.run_of(base, around);
        let take = |unclaimed: &Unclaimed| unclaimed.lock().remove(&base.address.ordinal);
        let fetched = || take(self.runs.lock().peek(&first)?.get()?);
        let local = fetched().or_else(|| self.cells.get(base));
        if let Some(bytes) = local.or_else(|| cache()?.read(self.pool, base)) {
            return Some(bytes);
        }
        let pays = saving * DOWNLOAD_PER_SAVED_MAX >= base.slot.place.length as usize;
        if !pays || self.progress.is_hurried() {
            return None;
        }
        self.has_downloaded.store(true, Relaxed);
        if run.len() <= 1 {
            return alone(cache());
        }
        let shared = {
            let runs = &mut *self.runs.lock();
            let memory_allows =
                self.pool.budget().bytes() / 4 / (RUN_CHUNKS * base.slot.size).max(1) as usize;
            while runs.len() > (2 * self.pool.read_pace().requests).min(memory_allows) {
                runs.pop_lru();
            }
            runs.get_or_insert(first, Arc::default).clone()
        };
        take(shared.get_or_init(|| self.fetch(run, cache()).into())).or_else(|| alone(cache()))
    }

    /// A base and the neighbours in its tensor that are at home beside it, and the address of the
    /// first.
    fn run_of(&self, base: &Want<()>, (before, after): (u32, u32)) -> (Address, Vec<Want<()>>) {
        let (at, ordinal) = (|ordinal| Address { ordinal, ..base.address }, base.address.ordinal);
        let first = ordinal.saturating_sub(before % RUN_CHUNKS);
        let last = first.saturating_add(RUN_CHUNKS - 1).min(ordinal.saturating_add(after));
        let run = (first..=last)
            .filter_map(|ordinal| Some(Want::new(at(ordinal), self.pool.slot(at(ordinal)).ok()?)));
        let state = self.pool.state();
        let is_alike = |want: &Want<()>| {
            !want.slot.is_delta()
                && !want.slot.damaged
                && state.tier_of(want.address.shelf, want.slot.place.pack) == HOME_TIER
        };
        let run = Vec::from_iter(run.filter(is_alike));
        (run.first().map_or(base.address, |want| want.address), run)
    }

    /// Fetches bases, and returns by ordinal those that could be read.
    fn fetch(&self, bases: Vec<Want<()>>, cache: Option<&Cache>) -> BTreeMap<u32, Vec<u8>> {
        let mut read = BTreeMap::new();
        if self.has_failed.load(Relaxed) {
            return read;
        }
        let fetched = self.pool.fetch(bases, &mut |base, fetched| {
            match fetched {
                Ok(fetched) => {
                    cache.iter().for_each(|cache| cache.write(&base, fetched.frame));
                    read.insert(base.address.ordinal, fetched.chunk.into());
                }
                // A base that a tidy has taken is not suspected.
                Err(cause)
                    if self.pool.suspected().contains(&base.slot.place.pack)
                        && !self.has_warned.swap(true, Relaxed) =>
                {
                    self.pool.warn(&format!(
                        "an earlier version is damaged: {cause}; run `tender verify --deep`"
                    ))
                }
                Err(_) => {}
            }
            Ok(())
        });
        self.has_failed.fetch_or(fetched.is_err(), Relaxed);
        read
    }
}

/// Downloaded frames, by their chunks' hashes. One base serves a run's next checkpoints too.
struct Cache {
    folder: PathBuf,
    room: AtomicI64,
}

impl Cache {
    /// Evicts what is old, and what is over the limit. A full cache keeps what it has: a base is
    /// read in the same order each time, so replacing its start with its end would never hit.
    fn open(pool: &Pool) -> Option<Self> {
        let folder = pool.options().cache.as_ref()?.join("bases");
        fs::create_dir_all(&folder).ok()?;
        let describe = |entry: fs::DirEntry| {
            let metadata = entry.metadata().ok()?;
            Some((
                metadata.modified().ok()?.elapsed().unwrap_or_default(),
                metadata.len(),
                entry.path(),
            ))
        };
        let mut files: Vec<_> =
            fs::read_dir(&folder).ok()?.flatten().filter_map(describe).collect();
        files.sort();
        let free = crate::free_bytes(&folder).ok()?;
        let held: u64 = files.iter().map(|(_, bytes, _)| bytes).sum();
        let mut room = CACHE_BYTES_MAX.min(free.saturating_add(held) / CACHE_SHARE);
        for (age, bytes, path) in files {
            match room.checked_sub(bytes).filter(|_| age < CACHE_AGE_MAX) {
                Some(left) => room = left,
                None => _ = fs::remove_file(path),
            }
        }
        Some(Self { folder, room: AtomicI64::new(room as i64) })
    }

    fn path(&self, base: &Want<()>) -> PathBuf {
        self.folder.join(base.slot.hash.to_string())
    }

    fn read(&self, pool: &Pool, base: &Want<()>) -> Option<Vec<u8>> {
        let frame = fs::read(self.path(base)).ok()?;
        let _ = File::open(self.path(base)).and_then(|file| file.set_modified(SystemTime::now()));
        pool.with_codec(|codec| codec.decode(&frame, &[], &base.slot.hash).map(Vec::from).ok())
    }

    /// Keeps a base's frame, if there is room. A torn file only fails its hash.
    fn write(&self, base: &Want<()>, frame: &[u8]) {
        if self.room.fetch_sub(frame.len() as i64, Relaxed) >= frame.len() as i64 {
            let _ = fs::write(self.path(base), frame);
        }
    }
}
