//! Keeping the cache, which holds plain copies of stored data, from users whom nobody meant to share it with.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tender_storage::{create_private_folder, is_private};

const SETGID_AND_GROUP_WRITES: u32 = 0o2020;
/// All the folders that Tender puts in a cache.
const CACHE_FOLDERS: [&str; 10] = [
    "bases",
    "chunks",
    "copies",
    "folders",
    "mounts",
    "stamps",
    "states",
    "suspects",
    "uploads",
    "lost+found",
];

fn user() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// Whether a folder is set up as the manual says to share one.
pub(crate) fn is_for_a_group(folder: &Path) -> bool {
    fs::metadata(folder)
        .is_ok_and(|found| found.mode() & SETGID_AND_GROUP_WRITES == SETGID_AND_GROUP_WRITES)
}

/// Whether others can write both in a folder and in what this user makes there. `/tmp` is writable
/// by all, and so is not shared unless the umask lets them in too.
fn is_shared(folder: &Path) -> bool {
    let Ok(found) = fs::metadata(folder) else { return false };
    // Many systems give each user a group of their own, and the umask 002.
    let writers = found.mode() & if found.gid() == found.uid() { 0o002 } else { 0o022 };
    if writers == 0 || is_for_a_group(folder) {
        return is_for_a_group(folder);
    }
    let trial = folder.join(format!(".tender-trial-{}-{}", user(), std::process::id()));
    let made = fs::create_dir(&trial).and_then(|()| fs::metadata(&trial));
    let _ = fs::remove_dir(&trial);
    made.is_ok_and(|made| made.mode() & writers != 0)
}

/// The folder, closed to others. `None` if it is another user's, who could read what went into it.
pub(crate) fn private(folder: PathBuf) -> Option<PathBuf> {
    // A cache that cannot be made only goes unused.
    let _ = create_private_folder(&folder);
    let is_foreign = fs::metadata(&folder).is_ok_and(|found| found.uid() != user());
    // Root is often given a user's home, and a disk with no owners shows one for every file.
    (!is_foreign
        || is_private(&folder)
        || folder.parent().is_some_and(|above| has_one_owner(above, &folder)))
    .then_some(folder)
}

fn has_one_owner(a: &Path, b: &Path) -> bool {
    fs::metadata(a).is_ok_and(|a| fs::metadata(b).is_ok_and(|b| a.uid() == b.uid()))
}

/// Where the cache is, given the folder that the user has named for it.
pub(crate) fn named_cache(folder: &Path) -> Option<PathBuf> {
    if folder.ancestors().find(|above| above.exists()).is_some_and(is_shared) {
        let _ = fs::create_dir_all(folder);
        return Some(folder.into());
    }
    let Ok(found) = fs::metadata(folder) else { return private(folder.into()) };
    let is_only_a_cache = || {
        let mut inside = fs::read_dir(folder).into_iter().flatten().flatten();
        found.mode() & 0o1002 == 0
            && inside.all(|entry| CACHE_FOLDERS.iter().any(|name| entry.file_name() == *name))
    };
    if !found.is_dir() || found.uid() == user() && (is_private(folder) || is_only_a_cache()) {
        private(folder.into())
    } else {
        // The folder has other uses or other users, so its own mode is left alone.
        private(folder.join(format!("tender-{}", user())))
    }
}
