//! The memory that one of the job's processes shares with its writer.
//!
//! It keeps its pages from one save to the next, since faulting them in takes longer than the copy.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;

use rustix::fs::{FallocateFlags, FlockOperation, MemfdFlags};

const DATA_START: u64 = 4096;
/// The arena grows by this much at a time, between looks at the memory that is left.
const STEP_BYTES: u64 = 16 << 20;

/// The numbers at the arena's start, which `mailbox.py` also knows. Times are nanoseconds of the
/// monotonic clock.
#[derive(Clone, Copy)]
pub(super) enum Word {
    IsReady,
    /// The most bytes that the job may put in the arena.
    Allowance,
    /// When the last file became whole.
    FinishedAt,
    /// The time spent writing files that nobody waited for.
    Busy,
    /// How many whole files the writer still has open, to sync them.
    Unsynced,
    /// The time until which the job asks the writer to stand still.
    QuietUntil,
    /// How many ranks may be saving to the same disk.
    Sharers,
    /// The size that would have held the job's largest save.
    Wanted,
    /// How many bytes that the job has written itself the writer can read back in time.
    Readable,
    /// Set once the disk has failed a write or a sync. Saves are plain from then on.
    HasFailed,
    /// The number of a write's error, until the job has raised it.
    Unraised,
    /// The disk's rate in bytes a second, or zero until the disk has been timed.
    DiskRate,
    /// When the job began the file that a writer last set to work on.
    Begun,
}

#[derive(Clone)]
pub(super) struct Arena(pub(super) Arc<File>);

impl Arena {
    pub(super) fn create() -> io::Result<Self> {
        let file = File::from(rustix::fs::memfd_create("tender-saves", MemfdFlags::CLOEXEC)?);
        file.set_len(DATA_START).map(|()| Self(file.into()))
    }

    pub(super) fn get(&self, word: Word) -> u64 {
        let mut bytes = [0; 8];
        self.0.read_exact_at(&mut bytes, 8 * word as u64).map_or(0, |()| u64::from_ne_bytes(bytes))
    }

    pub(super) fn set(&self, word: Word, value: u64) {
        let _ = self.0.write_all_at(&value.to_ne_bytes(), 8 * word as u64);
    }

    /// The memory that saves take in the arena.
    pub(super) fn bytes(&self) -> u64 {
        self.0.metadata().map_or(0, |found| (found.blocks() * 512).saturating_sub(DATA_START))
    }

    /// Grows the arena by one step towards this many bytes. Its pages are all at its start.
    pub(super) fn grow(&self, bytes: u64, is_needed: impl FnOnce() -> bool) -> io::Result<()> {
        self.unless_in_use(|| {
            if is_needed() {
                return Err(io::ErrorKind::ResourceBusy.into());
            }
            let held = self.bytes();
            let zeros = vec![0; bytes.saturating_sub(held).min(STEP_BYTES) as usize];
            self.0.write_all_at(&zeros, DATA_START + held)
        })
    }

    /// Gives the arena's memory back, unless `is_needed` says so once the job cannot be filling it.
    pub(super) fn free(&self, is_needed: impl FnOnce() -> bool) -> io::Result<()> {
        self.unless_in_use(|| {
            if !is_needed() {
                self.set(Word::Wanted, 0);
                let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                rustix::fs::fallocate(&self.0, hole, DATA_START, self.0.metadata()?.len())?;
            }
            Ok(())
        })
    }

    fn unless_in_use(&self, change: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        rustix::fs::fcntl_lock(&self.0, FlockOperation::NonBlockingLockExclusive)?;
        let changed = change();
        rustix::fs::fcntl_lock(&self.0, FlockOperation::Unlock)?;
        changed
    }
}

pub(super) fn now() -> u64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}
