//! Getting a writer's whole files onto the disk, which also times the disk.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use parking_lot::Mutex;

use super::arena::{Arena, Word, now};
use super::marks::Marks;

/// The fewest bytes that are timed, since less says little of the disk's rate.
const TIMED_BYTES_MIN: u64 = 64 << 20;
/// A file that the job has deleted is let go within this time.
const LET_GO_WITHIN: Duration = Duration::from_millis(120);
const KEPT_MAX: usize = 32;

/// A whole file that may not be on the disk yet.
pub(super) struct Unsynced {
    pub(super) file: File,
    pub(super) path: String,
    pub(super) mark: Option<PathBuf>,
    pub(super) began: u64,
}

/// Files that were on their way to the disk together, each of which waited for those before.
#[derive(Default)]
struct Burst {
    began: u64,
    ended: u64,
    bytes: u64,
}

impl Burst {
    /// Adds a synced file to the burst. Returns the disk's rate, if there are bytes enough to tell.
    fn add(&mut self, bytes: u64, began: u64, ended: u64) -> Option<u64> {
        if began > self.ended {
            *self = Self { began, ..Self::default() };
        }
        (self.ended, self.bytes) = (ended, self.bytes + bytes);
        let seconds = ended.saturating_sub(self.began).max(1) as f64 / 1e9;
        (self.bytes >= TIMED_BYTES_MIN).then(|| (self.bytes as f64 / seconds) as u64)
    }
}

pub(super) struct Syncer {
    arena: Arena,
    marks: Marks,
    unsynced: Mutex<u64>,
}

impl Syncer {
    pub(super) fn new(arena: Arena, marks: Marks) -> Self {
        arena.set(Word::Unsynced, 0);
        Self { arena, marks, unsynced: Mutex::default() }
    }

    /// Syncs whole files, and keeps them open while the disk has room. Freeing a file takes a third of the
    /// time of writing it, and so falls to this thread when the job rotates its saves.
    pub(super) fn follow(&self, whole: Receiver<Unsynced>) {
        let (mut kept, mut burst) = (Vec::new(), Burst::default());
        loop {
            let next = match whole.recv_timeout(LET_GO_WITHIN) {
                Err(RecvTimeoutError::Disconnected) => return,
                next => next.ok(),
            };
            let is_new = next.is_some();
            kept.extend(next.map(|next| self.sync(next, &mut burst)));
            kept.retain(|file| file.metadata().is_ok_and(|found| found.nlink() > 0));
            let bytes = kept.iter().flat_map(File::metadata).map(|found| found.len()).sum::<u64>();
            let disk = kept.last().and_then(|file| rustix::fs::fstatvfs(file).ok());
            let has_room = disk.is_some_and(|disk| disk.f_bavail * disk.f_frsize > 2 * bytes);
            kept.drain(..kept.len().saturating_sub(if has_room { KEPT_MAX } else { 0 }));
            self.count(-i64::from(is_new));
        }
    }

    /// Syncs one file, and times the disk. A plain save is not synced, so an error here is not the
    /// job's.
    fn sync(&self, Unsynced { file, path, mark, began }: Unsynced, burst: &mut Burst) -> File {
        let bytes = file.metadata().ok().filter(|found| found.nlink() > 0).map(|found| found.len());
        if let Some(Err(error)) = bytes.map(|_| file.sync_data()) {
            self.arena.set(Word::HasFailed, 1);
            self.marks
                .note_failure(&format!("the disk may not have kept the save {path}: {error}"));
        } else if let Some(mark) = mark {
            let _ = fs::remove_file(mark);
        }
        if let Some(rate) = burst.add(bytes.unwrap_or(0), began, now()) {
            self.arena.set(Word::DiskRate, rate);
        }
        file
    }

    /// Changes the number of files that have been sent to `follow` and are not synced.
    pub(super) fn count(&self, change: i64) {
        let mut count = self.unsynced.lock();
        *count = count.saturating_add_signed(change);
        self.arena.set(Word::Unsynced, *count);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_file_that_waited_behind_a_large_one_does_not_make_the_disk_seem_slow() {
        let (mut burst, second, gigabyte) = (Burst::default(), 1_000_000_000, 1_000_000_000);
        assert_eq!(burst.add(9 * gigabyte, second, 10 * second), Some(gigabyte));
        assert_eq!(burst.add(gigabyte, 2 * second, 11 * second), Some(gigabyte));
        assert_eq!(burst.add(gigabyte, 50 * second, 52 * second), Some(gigabyte / 2));
        assert_eq!(burst.add(1000, 60 * second, 61 * second), None);
    }
}
