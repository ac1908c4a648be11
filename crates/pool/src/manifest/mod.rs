//! A version's list of files: a tree of pages, in path order, each page a chunk.

mod links;
mod page;
mod reader;
mod writer;

use std::cmp::Ordering;

use jiff::Timestamp;
use tender_codec::Hash;

pub(crate) use links::follow_links;
pub(crate) use page::{Child, ManifestPage, is_safe};
pub(crate) use writer::ManifestWriter;

use crate::chunk_set::Stretch;
use crate::ids::Address;
use crate::{Error, Result, Version};

/// One file, folder or symbolic link.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Entry {
    /// The entry's path: parts joined by `/`, in any encoding. The root folder's is empty.
    pub path: Vec<u8>,
    /// The twelve permission bits.
    pub mode: u32,
    pub modified: Mtime,
    pub content: Content,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Content {
    Folder,
    Link(Vec<u8>),
    File(FileContent),
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct FileContent {
    pub size: u64,
    /// The start of a hash over the file's chunks' hashes. Equal digests mean equal bytes.
    pub digest: [u8; 16],
    pub(crate) extents: Vec<Extent>,
}

/// Consecutive chunks of a file that are consecutive on a shelf.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Extent {
    pub(crate) chunks: Stretch,
    pub(crate) bytes: u64,
    pub(crate) role: Role,
}

/// What a chunk is to a checkpoint.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Role {
    #[default]
    Other,
    Weights,
    Optimizer,
}

/// A file's time, which may lie outside any calendar.
#[derive(
    Debug,
    Clone,
    Copy,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    serde::Serialize,
    serde::Deserialize,
)]
pub struct Mtime {
    pub seconds: i64,
    pub nanos: u32,
}

impl Mtime {
    pub fn timestamp(self) -> Option<Timestamp> {
        Timestamp::new(self.seconds, self.nanos as i32).ok()
    }
}

impl Entry {
    pub fn file(&self) -> Option<&FileContent> {
        match &self.content {
            Content::File(file) => Some(file),
            _ => None,
        }
    }

    pub fn as_file(&self, version: &Version) -> Result<&FileContent> {
        let other = || format!("{} in {version} is not a file", show_path(&self.path));
        self.file().ok_or_else(|| Error::Refused(other()))
    }

    /// The last part of the entry's path.
    pub fn name(&self) -> &[u8] {
        self.path.rsplit(|&byte| byte == b'/').next().unwrap_or_default()
    }
}

/// Builds a [`FileContent`] from its chunks, in order.
#[derive(Default)]
pub(crate) struct FileBuilder {
    file: FileContent,
    digest: Hash,
}

impl FileBuilder {
    pub(crate) fn push(&mut self, address: Address, hash: &Hash, size: u32, role: Role) {
        self.digest = Hash::of([self.digest.0, hash.0].as_flattened());
        self.file.size += u64::from(size);
        match self.file.extents.last_mut() {
            Some(last)
                if (last.chunks.0, last.chunks.ordinals().end, last.role)
                    == (address.shelf, address.ordinal, role) =>
            {
                last.chunks.2 += 1;
                last.bytes += u64::from(size);
            }
            _ => self.file.extents.push(Extent {
                chunks: Stretch::of(address),
                bytes: size.into(),
                role,
            }),
        }
    }

    /// Shows that the tables give the size and digest that the manifest committed.
    pub(crate) fn check_against(self, file: &FileContent) -> Result<()> {
        let rebuilt = self.finish();
        if (rebuilt.size, rebuilt.digest) != (file.size, file.digest) {
            return Err(Error::Damaged("its chunks are not the ones that were committed".into()));
        }
        Ok(())
    }

    pub(crate) fn finish(self) -> FileContent {
        FileContent { digest: self.digest.prefix(), ..self.file }
    }
}

/// Compares paths part by part, so that a folder's contents come straight after it.
pub fn path_order(a: &[u8], b: &[u8]) -> Ordering {
    let rank = |&byte: &u8| if byte == b'/' { 0 } else { byte };
    a.iter().map(rank).cmp(b.iter().map(rank))
}

/// Whether `path` lies somewhere inside `folder`.
pub fn is_below(path: &[u8], folder: &[u8]) -> bool {
    path.strip_prefix(folder)
        .is_some_and(|rest| rest.starts_with(b"/") || folder.is_empty() && !rest.is_empty())
}

/// A path as messages show it: on one line, with bytes that are not text written as `\xNN`.
pub fn show_path(path: &[u8]) -> String {
    let mut shown = String::with_capacity(path.len());
    for piece in path.utf8_chunks() {
        for c in piece.valid().chars() {
            if c.is_control() { shown.extend(c.escape_default()) } else { shown.push(c) }
        }
        shown.extend(piece.invalid().iter().map(|byte| format!("\\x{byte:02x}")));
    }
    shown
}
