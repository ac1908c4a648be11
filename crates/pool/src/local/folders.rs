//! Versions as plain folders in this machine's cache.
//!
//! Each has a lock file beside it. Whoever uses the folder shares that lock, so that it is not
//! evicted, and the file's time says when it was last asked for.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::walk::{Links, Walk};
use super::{Occupied, Restore, Stamp, free_bytes, join, remove_tree};
use crate::{Content, Error, PathContext, Progress, Reader, Result, Version};

const LOOK_EVERY: Duration = Duration::from_millis(100);

/// A version's folder, which stays in the cache until this is dropped.
pub struct CachedFolder {
    pub path: PathBuf,
    _in_use: File,
}

fn open_lock(path: &Path) -> Result<File> {
    File::options().read(true).write(true).create(true).truncate(false).open(path).at(path)
}

/// Waits for a lock, and goes on without it on a file system that has none.
fn wait_for(
    lock: impl Fn() -> std::result::Result<(), fs::TryLockError>,
    progress: &Progress,
) -> Result<()> {
    while let Err(fs::TryLockError::WouldBlock) = lock() {
        progress.advance(0)?;
        std::thread::sleep(LOOK_EVERY);
    }
    Ok(())
}

impl Reader {
    /// A version's folder in the cache. `label` tells apart the folders of one version. `fill` is
    /// called, by one process at a time, unless the folder `is_whole`. It should make the folder
    /// appear in one step.
    pub fn cached_folder(
        &self,
        version: &Version,
        label: &str,
        progress: &Progress,
        is_whole: impl Fn(&Path) -> Result<bool>,
        fill: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<CachedFolder> {
        // Each user has their own, since a version's files may be closed to others.
        let user = rustix::process::geteuid().as_raw().to_le_bytes();
        let key = [&version.root.hash.0[..], &user, label.as_bytes()].concat();
        let path = self.pool().cache_file("folders", &key).ok_or_else(|| {
            Error::Refused(
                "there is no cache that can be written; set TENDER_CACHE to a folder".into(),
            )
        })?;
        let in_use = open_lock(&path.with_extension("used"))?;
        wait_for(|| in_use.try_lock_shared(), progress)?;
        _ = in_use.set_modified(SystemTime::now());
        let turn = open_lock(&path.with_extension("filling"))?;
        wait_for(|| turn.try_lock(), progress)?;
        if !is_whole(&path)? {
            fill(&path)?;
        }
        Ok(CachedFolder { path, _in_use: in_use })
    }

    /// Whether each chosen file is in the folder, with the size and time that a `get` gave it.
    pub fn looks_copied_in(
        &self,
        version: &Version,
        folder: &Path,
        restore: &Restore<'_>,
    ) -> Result<bool> {
        for entry in self.selected(version, restore) {
            let entry = self.naming(version, b"", entry)?;
            let Ok(found) = fs::symlink_metadata(join(folder, &entry.path)) else {
                return Ok(false);
            };
            let Stamp { size, modified, .. } = Stamp::of(&found);
            if let Content::File(file) = &entry.content
                && (size, modified.seconds) != (file.size, entry.modified.seconds)
            {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Writes or mends one of the cache's folders, after evicting those that were used longest ago to make room.
    pub fn get_into_cache(
        &self,
        version: &Version,
        folder: &Path,
        restore: &Restore<'_>,
        progress: &Progress,
    ) -> Result<()> {
        if let Some(all) = folder.parent() {
            _ = evict(all, version.bytes, self.options().cache_bytes);
        }
        self.get(version, folder, &Restore { occupied: Occupied::Replace, ..*restore }, progress)
            .map(drop)
    }
}

/// Evicts cached folders to make room. By default the folders take up to half of the room that
/// there would be without them.
fn evict(all: &Path, wanted_bytes: u64, limit: Option<u64>) -> io::Result<()> {
    let size_of = |folder: &Path| {
        Walk::new(folder, Links::None, &|_, _| true)
            .map_while(Result::ok)
            .map(|(_, found)| found.len())
            .sum::<u64>()
    };
    let mut folders = Vec::new();
    for lock in fs::read_dir(all)?
        .flatten()
        .filter(|entry| entry.path().extension().is_some_and(|end| end == "used"))
    {
        let folder = lock.path().with_extension("");
        folders.push((lock.metadata()?.modified()?, size_of(&folder), folder, lock.path()));
    }
    folders.sort();
    let mut held = folders.iter().map(|(_, bytes, ..)| bytes).sum::<u64>();
    let limit = limit.map_or_else(|| free_bytes(all).map(|free| (free + held) / 2), Ok)?;
    for (_, bytes, folder, lock) in folders {
        if held.saturating_add(wanted_bytes) > limit
            && let Ok(lock) = open_lock(&lock)
            && lock.try_lock().is_ok()
            && remove_tree(&folder).is_ok()
        {
            held -= bytes;
        }
    }
    Ok(())
}
