//! Taking hold of a checkpoint, so that the job can delete or overwrite its own.
//!
//! A hard link is instant and survives a delete, but not a write in place. So a path that is saved
//! to again and again is copied, and a linked capture is checked for change once it has been read.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::time::{Duration, SystemTime};

use tender_layouts::{Candidate, Form};
use tender_pool::{Mtime, Stamp};

use super::listing::{Listed, Listing, Shape};
use crate::job::processes::is_being_written;
use crate::site::Site;

/// `open` makes a file before the job has a descriptor for it, and a busy machine can stop it between the two.
const OPENING: Duration = Duration::from_millis(100);

pub(crate) enum Attempted<T, Why> {
    Held(T),
    Refused(Why),
    /// It changed, or may be about to. Look again later.
    Busy,
}

pub(crate) struct Hold<'a> {
    pub(crate) site: &'a Site,
    pub(crate) candidate: &'a Candidate,
    pub(crate) listing: &'a Listing,
    pub(crate) must_copy: bool,
}

impl Hold<'_> {
    /// Builds the listing's twin at `tree`. `judge` is given a folder that has its files, once.
    pub(crate) fn take<T, Why>(
        &self,
        tree: &Path,
        judge: impl Fn(&Path) -> io::Result<Result<T, Why>>,
    ) -> io::Result<Attempted<T, Why>> {
        match self.try_take(tree, judge) {
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::NotFound | io::ErrorKind::UnexpectedEof
                ) =>
            {
                Ok(Attempted::Busy)
            }
            attempted => attempted,
        }
    }

    fn try_take<T, Why>(
        &self,
        tree: &Path,
        judge: impl Fn(&Path) -> io::Result<Result<T, Why>>,
    ) -> io::Result<Attempted<T, Why>> {
        let listing = self.listing;
        // Files' times move in ticks. Once this has passed, any further write or delete shows in one.
        let unsettled = listing.items.iter().map(time_to_settle).max().unwrap_or_default();
        let settled = std::time::Instant::now() + unsettled;
        fs::create_dir_all(tree)?;
        let mut to_copy = Vec::new();
        for item in &listing.items {
            let (from, to) = (listing.root.join(&item.path), tree.join(&item.path));
            match item.shape {
                Shape::Folder => fs::create_dir_all(to)?,
                Shape::Link => std::os::unix::fs::symlink(fs::read_link(from)?, to)?,
                Shape::File if !self.must_copy && fs::hard_link(&from, &to).is_ok() => {}
                Shape::File => to_copy.push((item, File::open(from)?)),
            }
        }
        std::thread::sleep(settled.saturating_duration_since(std::time::Instant::now()));
        // A delete that began in the tick of the last write may have taken files before they were listed.
        if !unsettled.is_zero()
            && self.candidate.form == Form::Folder
            && !listing.is_within(&Listing::of(self.site, self.candidate)?)
        {
            return Ok(Attempted::Busy);
        }
        let inodes: BTreeSet<_> = listing.files().map(|file| file.inode).collect();
        if is_being_written(&listing.root, &inodes) {
            return Ok(Attempted::Busy);
        }
        // What is not a checkpoint is not worth copying.
        let judged = match judge(if to_copy.is_empty() { tree } else { &listing.root })? {
            Ok(judged) => judged,
            Err(why) => return Ok(Attempted::Refused(why)),
        };
        check_room(tree, to_copy.iter().map(|(item, _)| item.stamp.size).sum())?;
        for (item, file) in to_copy {
            if !copy(item, file, &tree.join(&item.path))? {
                return Ok(Attempted::Busy);
            }
        }
        self.finish_folders(tree);
        let is_unchanged = |file: &Listed| {
            fs::metadata(tree.join(&file.path)).is_ok_and(|held| {
                held.len() == file.stamp.size && (self.must_copy || Stamp::of(&held) == file.stamp)
            })
        };
        Ok(if listing.files().all(is_unchanged) {
            Attempted::Held(judged)
        } else {
            Attempted::Busy
        })
    }

    /// Gives the twin's folders the times and modes of the job's.
    fn finish_folders(&self, tree: &Path) {
        for item in self.listing.items.iter().rev().filter(|item| item.shape == Shape::Folder) {
            let twin = tree.join(&item.path);
            let _ = File::open(&twin)
                .and_then(|folder| folder.set_modified(system_time(item.stamp.modified)));
            let _ = fs::metadata(self.listing.root.join(&item.path))
                .and_then(|own| fs::set_permissions(twin, own.permissions()));
        }
    }
}

/// The job's next save needs as much room as this one.
fn check_room(tree: &Path, bytes: u64) -> io::Result<()> {
    if free_bytes(tree) / 2 < bytes {
        return Err(io::Error::other(
            "a copy would leave the job too little disk; free some, or set TENDER_SPOOL to another disk",
        ));
    }
    Ok(())
}

pub(crate) fn free_bytes(folder: &Path) -> u64 {
    tender_pool::free_bytes(folder).unwrap_or(u64::MAX)
}

/// Returns whether the file stayed as it was listed.
fn copy(item: &Listed, mut from: File, to: &Path) -> io::Result<bool> {
    let mut twin = File::create_new(to)?;
    // The kernel does this, and shares the blocks where the file system can.
    io::copy(&mut from, &mut twin)?;
    let metadata = from.metadata()?;
    twin.set_permissions(metadata.permissions())?;
    twin.set_modified(system_time(item.stamp.modified))?;
    Ok(Stamp::of(&metadata) == item.stamp)
}

pub(crate) fn age_of(stamp: &Stamp) -> Duration {
    system_time(stamp.modified).elapsed().unwrap_or_default()
}

fn time_to_settle(Listed { stamp, shape, .. }: &Listed) -> Duration {
    let opening = if *shape == Shape::File && stamp.size == 0 { OPENING } else { Duration::ZERO };
    stamp.resolution().max(opening).saturating_sub(age_of(stamp))
}

fn system_time(time: Mtime) -> SystemTime {
    time.timestamp().and_then(|time| time.try_into().ok()).unwrap_or(SystemTime::UNIX_EPOCH)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_file_that_is_empty_is_given_time_to_be_opened() {
        let wait = |size, seconds| {
            let stamp = Stamp { size, modified: Mtime { seconds, nanos: 1 } };
            time_to_settle(&Listed { path: "a".into(), shape: Shape::File, inode: 1, stamp })
        };
        // A time to come has no age, however slowly the test runs.
        let (old, new) = (1, i64::from(u32::MAX));
        assert_eq!(wait(0, new), OPENING);
        assert!(wait(1, new) < OPENING);
        assert_eq!(wait(0, old), Duration::ZERO);
    }
}
