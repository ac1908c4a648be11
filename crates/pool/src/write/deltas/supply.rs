//! Getting a base's bytes: from a copy on this machine, from the cache, or else from the pool.
//!
//! A delta is only as sound as the pool's own copy of its base. A bucket checks its bytes but can
//! lose a pack, so each pack is asked for once. A folder's bytes can rot, and are free to read.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use tender_storage::ErrorKind;

use crate::local::Copies;
use crate::read::Want;
use crate::{HOME_TIER, ObjectId, Pool, Progress};

/// Egress to the internet costs about four months of storage, so a download pays back within a
/// year, even there, if it saves a third of its size.
const DOWNLOAD_PER_SAVED_MAX: usize = 3;

const CACHE_BYTES_MAX: u64 = 64 << 30;
/// The cache takes at most one part in this many of the space that would be free without it.
const CACHE_SHARE: u64 = 10;
const CACHE_AGE_MAX: Duration = Duration::from_secs(7 * 24 * 3600);

pub(super) struct Supply<'a> {
    pool: &'a Pool,
    progress: &'a Progress,
    copies: Copies<'a>,
    /// For bases that a mount has left in the node cache.
    cells: Pool,
    /// Opened on first use.
    cache: OnceLock<Option<Cache>>,
    /// A write goes on without bases sooner than fail for them.
    has_failed: AtomicBool,
    /// For each pack that a base is in, whether it is there to its end.
    packs: Mutex<BTreeMap<ObjectId, bool>>,
    has_warned: AtomicBool,
}

impl<'a> Supply<'a> {
    pub(super) fn new(pool: &'a Pool, progress: &'a Progress) -> Self {
        Self {
            pool,
            progress,
            copies: Copies::new(pool),
            cells: pool.peeking(),
            cache: OnceLock::new(),
            has_failed: false.into(),
            packs: Mutex::default(),
            has_warned: false.into(),
        }
    }

    pub(super) fn is_remote(&self) -> bool {
        self.pool.location().folder().is_none()
    }

    /// `saving` is how many stored bytes the base is expected to save.
    pub(super) fn get(&self, base: &Want<()>, saving: usize) -> Option<Vec<u8>> {
        // A base on a colder tier costs a retrieval to read, and would have to come home.
        (self.pool.state().tier_of(base.address.shelf, base.slot.place.pack) == HOME_TIER)
            .then_some(())?;
        if !self.is_remote() {
            return self.fetch(base, None);
        }
        let cache = || self.cache.get_or_init(|| Cache::open(self.pool)).as_ref();
        let fed = || self.cells.cached(&self.cells.cell_of(base.address).ok()?, base);
        let local = self.copies.read(base).or_else(fed);
        if let Some(bytes) = local.or_else(|| cache()?.read(self.pool, base)) {
            return self.is_in_pool(base).then_some(bytes);
        }
        let pays = saving * DOWNLOAD_PER_SAVED_MAX >= base.slot.place.length as usize;
        (pays && !self.progress.is_hurried()).then(|| self.fetch(base, cache()))?
    }

    fn fetch(&self, base: &Want<()>, cache: Option<&Cache>) -> Option<Vec<u8>> {
        (!self.has_failed.load(Relaxed)).then_some(())?;
        let mut bytes = None;
        let fetched = self.pool.fetch(vec![base.clone()], &mut |_, fetched| {
            match fetched {
                Ok(fetched) => {
                    cache.iter().for_each(|cache| cache.write(base, fetched.frame));
                    bytes = Some(fetched.chunk.into());
                }
                Err(cause) => self.warn(base, &cause),
            }
            Ok(())
        });
        self.has_failed.fetch_or(fetched.is_err(), Relaxed);
        bytes
    }

    fn is_in_pool(&self, base: &Want<()>) -> bool {
        let pack = base.slot.place.pack;
        let ask = || {
            let end = self.pool.table(base.address.shelf).ok()?.packs.get(&pack)?.bytes;
            let last = self.pool.store().get_range(&pack.pack_key(), end.checked_sub(1)?..end);
            match last.map(|last| last.len()).map_err(|error| error.kind) {
                Ok(1) => return Some(()),
                Ok(_) | Err(ErrorKind::NotFound) => {
                    self.warn(base, &format!("{} is missing or cut short", pack.pack_key()))
                }
                Err(_) => self.has_failed.store(true, Relaxed),
            }
            None
        };
        // The lock is kept, since the other threads are about to ask for the same pack.
        let packs = &mut *self.packs.lock();
        *packs.entry(pack).or_insert_with(|| !self.has_failed.load(Relaxed) && ask().is_some())
    }

    /// Unless a tidy has taken the base.
    fn warn(&self, base: &Want<()>, cause: &str) {
        let now = self.pool.refresh().and_then(|_| self.pool.slot(base.address));
        if now.is_ok_and(|slot| slot.place == base.slot.place)
            && !self.has_warned.swap(true, Relaxed)
        {
            self.pool.warn(&format!(
                "an earlier version is damaged: {cause}; run `tender verify --deep`"
            ));
        }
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

    /// A torn file only fails its hash.
    fn write(&self, base: &Want<()>, frame: &[u8]) {
        if self.room.fetch_sub(frame.len() as i64, Relaxed) >= frame.len() as i64 {
            let _ = fs::write(self.path(base), frame);
        }
    }
}
