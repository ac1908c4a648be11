//! Showing a version as ordinary files, where FUSE does not work.
//!
//! The files are copies, so a job that writes into them harms neither the cache nor the pool. They
//! stay for the next job. A marker beside their folder says which version they are, and its lock
//! makes the nodes that share the folder take turns.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File, TryLockError};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tender_codec::Hash;
use tender_pool::{
    Content, Error, Occupied, PathContext, Pool, Progress, Reader, Restore, Result, Stamp, Version,
    VersionId, show_path,
};

const MARKER: &str = tender_pool::STAGED_MARK;
const ASIDE: &str = ".tender-aside";
/// The disk space to allow for each file's overhead. Each file wastes about half a block, and takes
/// an inode.
const BYTES_PER_FILE: u64 = 4096;

/// A staged version. While this is held, no other job here stages another version in its place.
pub struct Staged {
    pub bytes: u64,
    pub was_there: bool,
    _folder: File,
}

fn beside(folder: &Path, end: &str) -> PathBuf {
    let name = [".".as_ref(), folder.file_name().unwrap_or_default(), end.as_ref()];
    folder.with_file_name(OsString::from_iter(name))
}

/// Opens a staged folder's marker: beside the folder, or else in the cache.
fn open_marker(pool: &Pool, folder: &Path) -> Option<File> {
    let open = |path: PathBuf| {
        fs::create_dir_all(path.parent()?).ok()?;
        File::options().read(true).write(true).create(true).truncate(false).open(path).ok()
    };
    let elsewhere = format!("mounts/{:.24}{MARKER}", Hash::of(folder.as_os_str().as_bytes()));
    open(beside(folder, MARKER)).or_else(|| open(pool.options().cache.as_ref()?.join(elsewhere)))
}

/// Stages a version in `folder`, which exists and has no link in its path.
pub fn stage(pool: &Pool, version: &Version, folder: &Path, progress: &Progress) -> Result<Staged> {
    let (marker, mut text) = (open_marker(pool, folder), String::new());
    marker
        .iter()
        .for_each(|mut marker| _ = marker.lock().and_then(|()| marker.read_to_string(&mut text)));
    let in_use = File::open(folder).at(folder)?;
    let heading = format!("{} {} ", pool.state().pool, in_use.metadata().at(folder)?.ino());
    let marked = |text: &str| -> Option<Arc<Version>> {
        let (name, number) = text.strip_prefix(&heading)?.trim_end().split_once('@')?;
        let state = pool.state();
        let held =
            state.held_now(VersionId { name: name.parse().ok()?, number: number.parse().ok()? })?;
        held.trashed_in.is_none().then(|| held.version.clone())
    };
    let mut inside = fs::read_dir(folder).at(folder)?.flatten();
    let has_files = inside.any(|entry| entry.file_name() != "lost+found");
    let old = marked(&text).filter(|_| has_files);
    // Files that Tender did not put there stay their owner's, even if they are the version's.
    let is_own = old.is_some() || !has_files || Reader::is_part_way(folder);
    let mark = |line: &str| {
        let write = |marker: &File| {
            marker.set_len(0).and_then(|()| marker.write_all_at(line.as_bytes(), 0))
        };
        marker.iter().for_each(|marker| _ = write(marker))
    };
    let was_there = match old {
        Some(old) if old.id() == pool.state().id_now(version.id()) => {
            !mend(pool, version, folder, progress)?
        }
        Some(old) => {
            if matches!(in_use.try_lock(), Err(TryLockError::WouldBlock)) {
                return Err(Error::Refused(format!(
                    "another job is reading {old} in {}; give --data another folder",
                    folder.display()
                )));
            }
            let reader =
                reader_for(pool, version, folder, version.bytes.saturating_sub(old.bytes), 0)?;
            pool.remove_copy(&old, folder).map_err(reworded)?;
            mark("");
            reader.get(version, folder, &Restore::default(), progress).map(|_| false)?
        }
        None => {
            let (lacking, bytes) = lacking(pool, version, folder)?;
            let reader = reader_for(pool, version, folder, bytes, lacking.len())?;
            reader.get(version, folder, &Restore::default(), progress).map_err(reworded)?;
            has_files && lacking.is_empty()
        }
    };
    let _ = in_use.lock_shared();
    mark(&if is_own { format!("{heading}{version}\n") } else { String::new() });
    Ok(Staged { bytes: version.bytes, was_there, _folder: in_use })
}

/// Rewords an error of `get`, whose advice is about its own flags.
fn reworded(error: Error) -> Error {
    match error {
        Error::Refused(ref cause)
            if let Some((fact, _)) = cause.split_once("; choose an empty") =>
        {
            Error::Refused(format!("{fact}; remove that, or give --data another folder"))
        }
        other => other,
    }
}

/// Puts back what has been changed or removed, and leaves what has been added. Changed files are moved aside.
/// Returns whether there was any.
fn mend(pool: &Pool, version: &Version, folder: &Path, progress: &Progress) -> Result<bool> {
    let (lacking, bytes) = lacking(pool, version, folder)?;
    let Some(first) = lacking.first() else { return Ok(false) };
    let reader = reader_for(pool, version, folder, bytes, lacking.len())?;
    let others =
        if lacking.len() > 1 { format!(" and {} more", lacking.len() - 1) } else { String::new() };
    pool.warn(&format!(
        "staging {}{others} again in {}: changed or removed since last time",
        show_path(first),
        folder.display()
    ));
    let aside =
        beside(folder, ASIDE).join(pool.options().environment.now().as_millisecond().to_string());
    for path in lacking.iter().map(|path| Path::new(OsStr::from_bytes(path))) {
        let (changed, kept) = (folder.join(path), aside.join(path));
        if fs::symlink_metadata(&changed).is_ok() {
            let moved = tender_storage::create_private_folder(&beside(folder, ASIDE))
                .and_then(|()| kept.parent().map_or(Ok(()), fs::create_dir_all))
                .and_then(|()| fs::rename(&changed, &kept));
            moved.map_err(|error| {
                Error::Refused(format!(
                    "{} has changed, and cannot be moved aside ({error}); remove it",
                    changed.display()
                ))
            })?;
        }
    }
    if aside.exists() {
        pool.warn(&format!("the changed files are in {}", aside.display()));
    }
    let only = |path: &[u8]| lacking.contains(path);
    let restore = Restore { only: Some(&only), occupied: Occupied::Merge, ..Restore::default() };
    reader.get(version, folder, &restore, progress).map(|_| true)
}

/// The paths that are not there with their size and time, and their bytes.
fn lacking(pool: &Pool, version: &Version, folder: &Path) -> Result<(BTreeSet<Vec<u8>>, u64)> {
    let (mut paths, mut bytes, reader) = (BTreeSet::new(), 0, pool.reading(version));
    for entry in reader.entries(version) {
        let entry = entry?;
        let local = folder.join(OsStr::from_bytes(&entry.path));
        let is_there = fs::symlink_metadata(&local).is_ok_and(|found| match &entry.content {
            Content::Folder => found.is_dir(),
            Content::Link(target) => {
                fs::read_link(&local).is_ok_and(|own| own.as_os_str().as_bytes() == target)
            }
            Content::File(file) => {
                // Some file systems keep no fractions of a second.
                let Stamp { size, modified } = Stamp::of(&found);
                (size, modified.seconds) == (file.size, entry.modified.seconds)
                    && [0, entry.modified.nanos].contains(&modified.nanos)
            }
        });
        if !is_there {
            bytes += entry.file().map_or(0, |file| file.size);
            paths.insert(entry.path);
        }
    }
    Ok((paths, bytes))
}

/// Checks the space, and returns a reader that also fills the cache, unless the cache would compete
/// for that space.
fn reader_for(
    pool: &Pool,
    version: &Version,
    folder: &Path,
    bytes: u64,
    files: usize,
) -> Result<Reader> {
    let free = tender_pool::free_bytes(folder).at(folder)?;
    let needed = bytes + BYTES_PER_FILE * files as u64;
    // What an interrupted try left has its space already.
    if needed > free && !Reader::is_part_way(folder) {
        let [needed, free] = [needed, free].map(|bytes| bytes as f64 / 1e9);
        return Err(Error::Refused(format!(
            "staging {version} needs {needed:.3} GB, and {} has {free:.3} GB free; free some, give --data another folder, or allow FUSE",
            folder.display()
        )));
    }
    let device =
        |path: &Path| path.ancestors().find_map(|above| Some(fs::metadata(above).ok()?.dev()));
    let shares_disk =
        pool.options().cache.as_deref().is_none_or(|cache| device(cache) == device(folder));
    if shares_disk && free / 3 < needed {
        Ok(pool.reading(version))
    } else {
        Ok(Reader::clone(&*pool.caching(version)?))
    }
}
