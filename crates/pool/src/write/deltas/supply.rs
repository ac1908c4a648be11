//! Getting a base's bytes: from a copy on this machine, from the cache, or else from the pool.
//!
//! A delta is only as sound as the pool's own copy of its base, which is checked before the commit.

use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64};
use std::time::{Duration, SystemTime};

use crate::local::Copies;
use crate::read::Want;
use crate::{HOME_TIER, Pool, Progress};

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
            return Some(bytes);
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
        bytes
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
