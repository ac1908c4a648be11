//! What `put` reads from.

use std::hash::{DefaultHasher, Hash as _, Hasher};
use std::io;
use std::ops::Range;
use std::path::PathBuf;

use tender_codec::{Hash, ReadAt};
use tender_storage::{Bytes, Pace};

use crate::{FileContent, Mtime, Result, Role};

/// A tree of files.
pub trait Source: Sync {
    /// The root folder, whose path is empty, then everything in it: depth first, and by name within a folder.
    fn items(&self) -> Box<dyn Iterator<Item = Result<SourceEntry>> + '_>;

    fn open(&self, item: &SourceEntry) -> Result<Box<dyn SourceFile>>;

    /// The folder in which these files may be found later, to serve as bases.
    fn home(&self) -> Option<PathBuf> {
        None
    }

    /// The pace to read at, if each read is a request.
    fn pace(&self) -> Option<Pace> {
        None
    }

    /// How messages name a path in this source.
    fn describe(&self, path: &[u8]) -> String;
}

pub trait SourceFile: ReadAt {
    /// Exactly these bytes, of which there are some, in one read.
    fn read_range(&self, range: Range<u64>) -> io::Result<Bytes> {
        self.read_vec(range.start, (range.end - range.start) as usize).map(Bytes::from)
    }

    /// Whether the file is still as it was listed. Asked after its last byte is read.
    fn is_unchanged(&self) -> bool;

    /// Whether the file's stamp will differ after any later change. Asked before its first byte is
    /// read.
    fn will_show_changes(&self) -> bool {
        true
    }
}

#[derive(Debug, Clone)]
pub struct SourceEntry {
    pub path: Vec<u8>,
    pub mode: u32,
    pub modified: Mtime,
    pub kind: SourceEntryKind,
}

#[derive(Debug, Clone)]
pub enum SourceEntryKind {
    Folder,
    Link(Vec<u8>),
    File {
        size: u64,
        role: Role,
        /// Something that will differ if the file is written again. `None` if that cannot be promised.
        stamp: Option<Hash>,
    },
    /// A file whose bytes the pool has already. See [`crate::Pool::can_share`].
    Stored(FileContent),
}

/// Tells whether two listings had the same files, with the same sizes and times.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct ListingDigest(u64);

impl ListingDigest {
    pub(super) fn count(&mut self, item: &SourceEntry) {
        if let SourceEntryKind::File { size, .. } = item.kind {
            let mut hasher = DefaultHasher::new();
            (self.0, &item.path, size, item.modified.seconds, item.modified.nanos)
                .hash(&mut hasher);
            self.0 = hasher.finish();
        }
    }
}

impl SourceEntry {
    pub(super) fn role(&self) -> Role {
        if let SourceEntryKind::File { role, .. } = self.kind { role } else { Role::Other }
    }

    pub(super) fn size(&self) -> u64 {
        match self.kind {
            SourceEntryKind::File { size, .. } => size,
            _ => 0,
        }
    }
}
