//! Reading files for their headers and for samples, within a cap on the bytes read.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use parking_lot::Mutex;
use rustix::fd::{AsFd, OwnedFd};
use rustix::fs::{CWD, Mode, OFlags, openat};
use tender_codec::ReadAt;
use tender_storage::{Bytes, Census};

use crate::Survey;
use crate::source::Access;
use crate::tree::FileId;

/// The size of a small read from a bucket. It reads extra, since the next read is likely to be
/// nearby.
const GLIMPSE_BYTES: u64 = 16 << 10;

/// What one stage of an audit may read. Its clones spend together.
#[derive(Debug, Clone, Default)]
pub(crate) struct Allowance {
    /// The value of `spent` at which the allowance ends.
    cap: u64,
    spent: Arc<AtomicU64>,
    ran_out: Arc<AtomicBool>,
}

impl Allowance {
    pub(crate) fn of(cap: u64) -> Self {
        Self { cap, ..Self::default() }
    }

    /// An allowance for a fraction of what is left.
    pub(crate) fn share(&self, part: f64) -> Self {
        let cap = self.spent().saturating_add((self.left() as f64 * part) as u64).min(self.cap);
        Self { cap, spent: self.spent.clone(), ran_out: Arc::default() }
    }

    pub(crate) fn spent(&self) -> u64 {
        self.spent.load(Relaxed)
    }

    pub(crate) fn left(&self) -> u64 {
        self.cap.saturating_sub(self.spent())
    }

    pub(crate) fn ran_out(&self) -> bool {
        self.ran_out.load(Relaxed)
    }

    fn spend(&self, bytes: u64) -> io::Result<()> {
        let more = |spent: u64| spent.checked_add(bytes).filter(|total| *total <= self.cap);
        self.spent.try_update(Relaxed, Relaxed, more).map(drop).map_err(|_| {
            self.ran_out.store(true, Relaxed);
            io::Error::other("the cap on reading was reached")
        })
    }
}

/// Opens a file without changing its access time, if this user may, since the next audit goes by
/// that time. Also returns whether it could.
pub(crate) fn open_quietly(
    folder: impl AsFd,
    path: &[u8],
    flags: OFlags,
) -> io::Result<(OwnedFd, bool)> {
    let flags = flags | OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NOFOLLOW | OFlags::NONBLOCK;
    let open = |flags| openat(&folder, OsStr::from_bytes(path), flags, Mode::empty());
    match open(flags | OFlags::NOATIME) {
        Err(rustix::io::Errno::PERM) => Ok((open(flags)?, false)),
        opened => Ok((opened?, true)),
    }
}

impl Survey {
    /// Why a file is not read, if it is not.
    pub fn out_of_reach(&self, id: FileId) -> Option<&'static str> {
        let (file, tree) = (self.tree.file(id), &self.tree);
        let class = self.tiers[usize::from(file.tier)].class;
        match self.sources[tree.source_of(file.folder)].access {
            Access::None => Some("a listing does not show what is in a file"),
            _ if class.is_some_and(|class| class.is_archive) => Some("it is in an archive class"),
            _ if !self.may_warm && class.is_some_and(|class| class.is_warmed_by_reading()) => {
                Some("a read would move it to a more expensive tier")
            }
            _ => None,
        }
    }

    /// Whether a read may have renewed an access time, as it does for another user's file.
    pub fn has_left_traces(&self) -> bool {
        self.has_left_traces.load(Relaxed)
    }

    pub(crate) fn is_far(&self, id: FileId) -> bool {
        let source = self.tree.source_of(self.tree.file(id).folder);
        matches!(self.sources[source].access, Access::Bucket { .. })
    }

    /// Opens a file with no cap on the bytes read.
    pub(crate) fn open_freely(&self, id: FileId) -> io::Result<Box<dyn ReadAt>> {
        self.open(id, &Allowance::of(u64::MAX))
    }

    pub(crate) fn open(&self, id: FileId, allowance: &Allowance) -> io::Result<Box<dyn ReadAt>> {
        if let Some(reason) = self.out_of_reach(id) {
            return Err(io::Error::other(reason));
        }
        let (file, allowance) = (self.tree.file(id), allowance.clone());
        let size = file.size;
        if let Access::Bucket { census, prefix } =
            &self.sources[self.tree.source_of(file.folder)].access
        {
            let path = [self.tree.folder_path(file.folder), self.tree.name(id)].concat();
            let key = format!("{prefix}{}", String::from_utf8_lossy(&path));
            return Ok(Box::new(Far {
                census: census.clone(),
                key,
                size,
                allowance,
                glimpse: Mutex::default(),
            }));
        }
        let (file, is_quiet) = open_quietly(CWD, &self.tree.full_path(id), OFlags::empty())?;
        self.has_left_traces.fetch_or(!is_quiet, Relaxed);
        let file = File::from(file);
        if file.metadata()?.len() == size {
            Ok(Box::new(Near { file, size, allowance }))
        } else {
            Err(changed())
        }
    }
}

fn changed() -> io::Error {
    io::Error::other("it changed during the audit")
}

/// Checks a read against the listed size. A parser blames an early end on the file, so only the
/// listed end may give that error.
fn check_within(size: u64, offset: u64, buffer: &[u8]) -> io::Result<u64> {
    let end = offset.checked_add(buffer.len() as u64).filter(|end| *end <= size);
    end.ok_or(io::ErrorKind::UnexpectedEof.into())
}

struct Near {
    file: File,
    size: u64,
    allowance: Allowance,
}

impl ReadAt for Near {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        check_within(self.size, offset, buffer)?;
        self.allowance.spend(buffer.len() as u64)?;
        self.file.read_exact_at(buffer, offset).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => changed(),
            _ => error,
        })
    }
}

struct Far {
    census: Arc<Census>,
    key: String,
    size: u64,
    allowance: Allowance,
    /// The last read, and its offset.
    glimpse: Mutex<(u64, Bytes)>,
}

impl ReadAt for Far {
    fn size(&self) -> u64 {
        self.size
    }

    fn is_far(&self) -> bool {
        true
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let end = check_within(self.size, offset, buffer)?;
        if buffer.is_empty() {
            return Ok(());
        }
        let (at, bytes) = &mut *self.glimpse.lock();
        if offset < *at || end > *at + bytes.len() as u64 {
            // Zip archives are read from their ends backwards, and other containers forwards.
            let margin = GLIMPSE_BYTES.saturating_sub(end - offset) / 2;
            let range = offset.saturating_sub(margin)..self.size.min(end + margin);
            self.allowance.spend(range.end - range.start)?;
            let start = range.start;
            (*at, *bytes) =
                (start, self.census.read(&self.key, Some(range)).map_err(io::Error::other)?);
        }
        buffer.copy_from_slice(&bytes[(offset - *at) as usize..][..buffer.len()]);
        Ok(())
    }
}
