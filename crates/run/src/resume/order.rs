//! Putting restored files in their original order by change time, by which some trainers find their newest.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// The kernel's clock ticks every few milliseconds, so only this many of the newest wait for a tick each.
const DISTINCT_MAX: usize = 64;
const TICK_MAX: Duration = Duration::from_millis(25);

fn add_tree(path: &Path, found: &mut Vec<((i64, i64), PathBuf)>) {
    let Ok(metadata) = fs::symlink_metadata(path) else { return };
    if metadata.is_dir() {
        fs::read_dir(path)
            .into_iter()
            .flatten()
            .flatten()
            .for_each(|entry| add_tree(&entry.path(), found));
    }
    if !metadata.is_symlink() {
        found.push(((metadata.mtime(), metadata.mtime_nsec()), path.into()));
    }
}

/// Touches these checkpoints, with all that is in them, and these files, oldest first. Nothing here
/// can fail a resume: a file that cannot be touched keeps its place.
pub(super) fn put_in_order(checkpoints: &[PathBuf], files: &[PathBuf]) {
    let mut found = Vec::new();
    checkpoints.iter().for_each(|path| add_tree(path, &mut found));
    for path in files {
        let metadata = fs::symlink_metadata(path).ok().filter(|metadata| !metadata.is_symlink());
        found.extend(
            metadata.map(|metadata| ((metadata.mtime(), metadata.mtime_nsec()), path.clone())),
        );
    }
    found.sort();
    // Files are compared with those beside them, so each folder has its own last time.
    let mut last = std::collections::BTreeMap::new();
    for (at, (_, path)) in found.iter().enumerate() {
        let patience = if found.len() - at <= DISTINCT_MAX { TICK_MAX } else { Duration::ZERO };
        let (start, before) = (Instant::now(), last.get(&path.parent()).copied().flatten());
        let mut changed = touch(path);
        while changed.is_some() && changed <= before && start.elapsed() < patience {
            std::thread::sleep(Duration::from_millis(1));
            changed = touch(path);
        }
        last.insert(path.parent(), changed);
    }
}

/// Updates a file's change time, and returns the new one.
fn touch(path: &Path) -> Option<(i64, i64)> {
    fs::set_permissions(path, fs::metadata(path).ok()?.permissions()).ok()?;
    fs::metadata(path).ok().map(|metadata| (metadata.ctime(), metadata.ctime_nsec()))
}
