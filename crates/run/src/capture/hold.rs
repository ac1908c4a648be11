//! Taking hold of a piece, so that the job can delete or overwrite its own.
//!
//! A hard link is instant and survives a delete, but not a write in place. So a path that is saved
//! to again and again is copied, and a linked piece is checked for change once it has been read.
//! Where the disk has room for neither, the piece is borrowed: it is read where the job left it.

use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use tender_checkpoints::{FileShape, ListedFile, Listing, Site};
use tender_layouts::{Candidate, Form};
use tender_pool::{Mtime, Stamp, remove_tree, show_path};

use crate::store::held::stamps_of;

/// How long an empty file is given to finish opening. `open` makes a file before the job has a
/// descriptor for it, and a busy machine can stop it between the two.
const OPENING: Duration = Duration::from_millis(100);

/// A piece's files as they were listed. Dropping it lets them go.
pub(crate) struct Taken {
    /// The piece's folder in the spool. Its `tree` has the files, unless they are borrowed.
    pub(crate) folder: PathBuf,
    pub(crate) is_borrowed: bool,
    /// The files' paths from the piece's root, in path order.
    pub(crate) files: Vec<String>,
    pub(crate) stamps: Vec<Stamp>,
}

impl Drop for Taken {
    fn drop(&mut self) {
        let _ = remove_tree(&self.folder);
    }
}

/// How long until any further write or delete would show in a file's time, which moves in ticks.
pub(crate) fn time_to_settle(listing: &Listing) -> Duration {
    listing.items.iter().map(time_for_item).max().unwrap_or_default()
}

/// Whether an error means only that the job changed the piece while it was being read.
pub(crate) fn is_change(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::UnexpectedEof)
}

pub(crate) struct Hold<'a> {
    pub(crate) site: &'a Site,
    pub(crate) candidate: &'a Candidate,
    pub(crate) listing: &'a Listing,
    pub(crate) must_copy: bool,
}

impl Hold<'_> {
    /// Takes hold of the piece. Call it once the listing has settled, and no file of it is open.
    /// `None` if it has changed since.
    pub(crate) fn take(&self, folder: PathBuf) -> io::Result<Option<Taken>> {
        let listing = self.listing;
        let files =
            listing.files().map(|file| show_path(file.path.as_os_str().as_bytes())).collect();
        let stamps = listing.files().map(|file| file.stamp).collect();
        let mut taken = Taken { folder, is_borrowed: false, files, stamps };
        let tree = &taken.folder.join("tree");
        match self.build(tree).and_then(|()| stamps_of(tree).map_err(io::Error::other)) {
            Ok(stamps) => taken.stamps = stamps,
            Err(error) if is_change(&error) => return Ok(None),
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => return Err(error),
            Err(_) => {
                let _ = remove_tree(&taken.folder);
                taken.is_borrowed = true;
            }
        }
        // A delete that began in the tick of the last write may have taken files before they were listed.
        let is_recent =
            listing.items.iter().any(|item| age_of(&item.stamp) < Duration::from_secs(1));
        if is_recent
            && self.candidate.form == Form::Folder
            && !Listing::of(self.site, self.candidate).is_ok_and(|now| listing.is_within(&now))
        {
            return Ok(None);
        }
        Ok(Some(taken))
    }

    fn build(&self, tree: &Path) -> io::Result<()> {
        let listing = self.listing;
        fs::create_dir_all(tree)?;
        // The job's next save needs as much room as this one.
        let has_room = free_bytes(tree) / 2 >= listing.files().map(|file| file.stamp.size).sum();
        for item in &listing.items {
            let (from, to) = (listing.root.join(&item.path), tree.join(&item.path));
            match item.shape {
                FileShape::Folder => fs::create_dir_all(to)?,
                FileShape::Link => std::os::unix::fs::symlink(fs::read_link(from)?, to)?,
                // A file that is fetched on demand is listed as a file, and is a link.
                FileShape::File
                    if !(from.is_symlink() || self.must_copy && has_room)
                        && fs::hard_link(&from, &to).is_ok() =>
                {
                    check_unchanged(item, &fs::metadata(to)?)?
                }
                FileShape::File if has_room => copy(item, &from, &to)?,
                FileShape::File => return Err(io::ErrorKind::StorageFull.into()),
            }
        }
        self.finish_folders(tree);
        Ok(())
    }

    /// Gives the held copy's folders the times and modes of the job's.
    fn finish_folders(&self, tree: &Path) {
        for item in self.listing.items.iter().rev().filter(|item| item.shape == FileShape::Folder) {
            let twin = tree.join(&item.path);
            let _ = File::open(&twin)
                .and_then(|folder| folder.set_modified(system_time(item.stamp.modified)));
            let _ = fs::metadata(self.listing.root.join(&item.path))
                .and_then(|own| fs::set_permissions(twin, own.permissions()));
        }
    }
}

fn check_unchanged(item: &ListedFile, now: &fs::Metadata) -> io::Result<()> {
    if Stamp::of(now) == item.stamp { Ok(()) } else { Err(io::ErrorKind::NotFound.into()) }
}

pub(crate) fn free_bytes(folder: &Path) -> u64 {
    tender_pool::free_bytes(folder).unwrap_or(u64::MAX)
}

fn copy(item: &ListedFile, from: &Path, to: &Path) -> io::Result<()> {
    let (mut from, mut twin) = (File::open(from)?, File::create_new(to)?);
    // The kernel does the copy, and shares the blocks where the file system can.
    io::copy(&mut from, &mut twin)?;
    let metadata = from.metadata()?;
    twin.set_permissions(metadata.permissions())?;
    twin.set_modified(system_time(item.stamp.modified))?;
    check_unchanged(item, &metadata)
}

pub(crate) fn age_of(stamp: &Stamp) -> Duration {
    system_time(stamp.modified).elapsed().unwrap_or_default()
}

fn time_for_item(ListedFile { stamp, shape, .. }: &ListedFile) -> Duration {
    let opening =
        if *shape == FileShape::File && stamp.size == 0 { OPENING } else { Duration::ZERO };
    stamp.resolution().max(opening).saturating_sub(age_of(stamp))
}

pub(crate) fn system_time(time: Mtime) -> SystemTime {
    time.timestamp().and_then(|time| time.try_into().ok()).unwrap_or(SystemTime::UNIX_EPOCH)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_file_that_is_empty_is_given_time_to_be_opened() {
        let wait = |size, seconds| {
            let stamp = Stamp { size, modified: Mtime { seconds, nanos: 1 } };
            time_for_item(&ListedFile { path: "a".into(), shape: FileShape::File, inode: 1, stamp })
        };
        // A future time has no age, however slowly the test runs.
        let (old, new) = (1, i64::from(u32::MAX));
        assert_eq!(wait(0, new), OPENING);
        assert!(wait(1, new) < OPENING);
        assert_eq!(wait(0, old), Duration::ZERO);
    }
}
