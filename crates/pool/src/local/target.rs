//! A file that a restore is writing, from many threads and in any order.

use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rustix::fs::{AtFlags, CWD, OFlags, Timespec, Timestamps};

use super::reserved::{self, Mapped};
use crate::Mtime;

const BLOCK_BYTES: usize = 4096;

/// The mode bits that are restored. A pool is shared, and one user's file must not come back setuid
/// for another.
const FILE_MODE_BITS: u32 = 0o1777;

/// A file being restored. Whoever writes its last byte gives it its mode and time.
pub(super) struct Target {
    pub(super) path: Vec<u8>,
    pub(super) local: PathBuf,
    mode: u32,
    modified: Mtime,
    size: u64,
    written: AtomicU64,
    /// Held to `write`. The kernel lets one thread at a time `write` a file, and would have the
    /// others spin.
    turn: Mutex<()>,
    /// The mapping that a thread writes through while another holds `turn`.
    mapped: Option<Mapped>,
    kept: Option<OnceLock<Arc<File>>>,
}

impl Target {
    pub(super) fn new(
        path: Vec<u8>,
        local: PathBuf,
        mode: u32,
        modified: Mtime,
        size: u64,
    ) -> Self {
        let (written, turn) = Default::default();
        Self { path, local, mode, modified, size, written, turn, mapped: None, kept: None }
    }

    /// Keeps the file open from its first piece to its last. Small files are too many for that.
    pub(super) fn keep_open(&mut self) {
        self.kept = Some(OnceLock::new());
    }

    /// Reserves the file's blocks at once, which makes each write cheaper. Not every file system
    /// can.
    pub(super) fn reserve(&mut self, has_many_writers: bool) {
        let Ok(file) = self.open_anew() else { return };
        if reserved::reserve(&file, self.size).is_ok() && has_many_writers {
            self.mapped = Mapped::new(&file, self.size);
        }
    }

    /// Writes a chunk at `offset`. With `may_be_written`, the file may have other bytes there.
    pub(super) fn write(&self, chunk: &[u8], offset: u64, may_be_written: bool) -> io::Result<()> {
        let (file, turn) = (self.open()?, self.turn.try_lock());
        let mapped = self.mapped.as_ref().filter(|_| turn.is_none());
        if mapped.is_none_or(|mapped| mapped.write(chunk, offset).is_err()) {
            let _turn = turn.unwrap_or_else(|| self.turn.lock());
            write_sparse(&file, chunk, offset, may_be_written)?;
        }
        if self.completes(chunk.len() as u64) { self.finish(&file) } else { Ok(()) }
    }

    /// Counts bytes that are in the file already as written.
    pub(super) fn count(&self, bytes: u64) -> io::Result<()> {
        if self.completes(bytes) { self.finish(&*self.open()?) } else { Ok(()) }
    }

    fn completes(&self, bytes: u64) -> bool {
        self.written.fetch_add(bytes, Ordering::AcqRel) + bytes >= self.size
    }

    pub(super) fn open(&self) -> io::Result<Arc<File>> {
        if let Some(file) = self.kept.as_ref().and_then(OnceLock::get) {
            return Ok(file.clone());
        }
        let file = Arc::new(self.open_anew()?);
        Ok(self.kept.as_ref().map_or(file.clone(), |kept| kept.get_or_init(|| file).clone()))
    }

    fn open_anew(&self) -> io::Result<File> {
        let mut options = File::options();
        options
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .mode(0o600)
            .custom_flags(OFlags::NOFOLLOW.bits() as i32);
        options.open(&self.local)
    }

    fn finish(&self, file: &File) -> io::Result<()> {
        // The file may end in a hole.
        if self.size >= BLOCK_BYTES as u64 && file.metadata()?.len() != self.size {
            file.set_len(self.size)?;
        }
        file.set_permissions(Permissions::from_mode(self.mode & FILE_MODE_BITS))?;
        Ok(rustix::fs::futimens(file, &timestamps(self.modified))?)
    }
}

/// Writes a chunk, leaving a hole for each whole block of zeros.
fn write_sparse(file: &File, chunk: &[u8], offset: u64, may_be_written: bool) -> io::Result<()> {
    const ZEROS: [u8; BLOCK_BYTES] = [0; BLOCK_BYTES];
    let is_blank = |at: usize, length: usize| {
        let mut there = ZEROS;
        !may_be_written
            || file.read_at(&mut there[..length], offset + at as u64).is_ok() && there == ZEROS
    };
    let (mut unwritten, mut at) = (0, 0);
    while at < chunk.len() {
        // Chunks are not cut at blocks, so a block of zeros may lie in two of them.
        let length = (BLOCK_BYTES - (offset as usize + at) % BLOCK_BYTES).min(chunk.len() - at);
        let is_hole = chunk[at..at + length] == ZEROS[..length]
            && offset as usize + chunk.len() >= BLOCK_BYTES;
        if is_hole && is_blank(at, length) {
            file.write_all_at(&chunk[unwritten..at], offset + unwritten as u64)?;
            unwritten = at + length;
        }
        at += length;
    }
    file.write_all_at(&chunk[unwritten..], offset + unwritten as u64)
}

/// Sets a path's modification time, without following a link.
pub(super) fn set_modified(path: &Path, modified: Mtime) -> io::Result<()> {
    Ok(rustix::fs::utimensat(CWD, path, &timestamps(modified), AtFlags::SYMLINK_NOFOLLOW)?)
}

fn timestamps(modified: Mtime) -> Timestamps {
    Timestamps {
        last_access: Timespec { tv_sec: 0, tv_nsec: rustix::fs::UTIME_OMIT },
        last_modification: Timespec { tv_sec: modified.seconds, tv_nsec: modified.nanos.into() },
    }
}

#[cfg(test)]
#[cfg(target_os = "linux")]
mod tests {
    use super::*;

    #[test]
    fn a_writer_whose_turn_it_is_not_goes_on_through_the_mapping() {
        let folder = tempfile::tempdir().unwrap();
        let content = Vec::from_iter((0..100_000u32).flat_map(u32::to_le_bytes));
        let modified = Mtime { seconds: 1_000_000, nanos: 5 };
        let mut target =
            Target::new(Vec::new(), folder.path().join("file"), 0o444, modified, 400_000);
        target.reserve(true);
        if target.mapped.is_none() {
            assert!(std::env::var_os("CI").is_none(), "the temporary folder cannot be mapped");
            return eprintln!("skipped: the temporary folder's file system is not mapped");
        }
        let pieces = Vec::from_iter((0..).step_by(30_011).zip(content.chunks(30_011)));
        for (offset, piece) in pieces.iter().step_by(2) {
            target.write(piece, *offset, false).unwrap();
        }
        let turn = target.turn.lock();
        for (offset, piece) in pieces.iter().skip(1).step_by(2) {
            target.write(piece, *offset, false).unwrap();
        }
        drop(turn);
        let local = target.local.clone();
        drop(target);
        assert!(std::fs::read(&local).unwrap() == content);
        let found = std::fs::metadata(&local).unwrap();
        assert_eq!(found.permissions().mode() & 0o777, 0o444);
        assert_eq!(std::os::unix::fs::MetadataExt::mtime(&found), 1_000_000);
    }
}
