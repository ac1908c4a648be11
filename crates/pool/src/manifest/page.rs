//! The bytes of a manifest page.

use tender_codec::Hash;
use tender_codec::wire::{WireReader, WireWriter};

use super::{Content, Entry, Extent, FileContent, Mtime, Role};
use crate::PageRef;
use crate::chunk_set::Stretch;
use crate::ids::Address;

/// The longest path, or link target. Linux stops at the same length.
pub(super) const PATH_BYTES_MAX: usize = 4096;
const LEVEL_MAX: u8 = 40;
const ROWS_MAX: usize = 1 << 16;

const FOLDER: u8 = 0;
const FILE: u8 = 1;
const LINK: u8 = 2;

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum ManifestPage {
    Leaf(Vec<Entry>),
    /// A page that lists other pages. Its level is one more than its children's, and a leaf's is 0.
    Branch(u8, Vec<Child>),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Child {
    pub(crate) first_path: Vec<u8>,
    pub(crate) page: PageRef,
}

impl ManifestPage {
    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        let mut reader = WireReader(bytes);
        let page = match reader.byte()? {
            0 => Self::Leaf(reader.list(ROWS_MAX, Entry::read)?),
            level @ ..=LEVEL_MAX => Self::Branch(level, reader.list(ROWS_MAX, Child::read)?),
            _ => return None,
        };
        reader.end().and(page.first_path()).is_some().then_some(page)
    }

    /// Decodes a child page. `level` is unknown for the root.
    pub(crate) fn decode_at(
        bytes: &[u8],
        child: &Child,
        level: Option<u8>,
    ) -> Result<Self, String> {
        let page = Self::decode(bytes).filter(|page| page.is_at(child, level));
        page.ok_or_else(|| "the page is malformed or has an unsafe path".into())
    }

    pub(crate) fn is_at(&self, child: &Child, level: Option<u8>) -> bool {
        level.is_none_or(|level| {
            level == self.level() && self.first_path() == Some(&child.first_path)
        })
    }

    /// The page's entries. A branch has none.
    pub(crate) fn entries(&self) -> &[Entry] {
        if let Self::Leaf(entries) = self { entries } else { &[] }
    }

    pub(super) fn encode(level: u8, count: usize, rows: &[u8]) -> Vec<u8> {
        let mut out = vec![level];
        out.put_count(count);
        out.extend_from_slice(rows);
        out
    }

    pub(super) fn level(&self) -> u8 {
        match self {
            Self::Leaf(_) => 0,
            Self::Branch(level, _) => *level,
        }
    }

    pub(super) fn first_path(&self) -> Option<&[u8]> {
        match self {
            Self::Leaf(entries) => entries.first().map(|entry| &entry.path[..]),
            Self::Branch(_, children) => children.first().map(|child| &child.first_path[..]),
        }
    }
}

impl Child {
    pub(super) fn write(&self, out: &mut Vec<u8>) {
        out.put_bytes(&self.first_path);
        self.page.address.write(out);
        out.extend(self.page.hash.0);
    }

    fn read(reader: &mut WireReader<'_>) -> Option<Self> {
        Some(Self {
            first_path: read_path(reader)?,
            page: PageRef { address: Address::read(reader)?, hash: Hash(reader.array()?) },
        })
    }
}

impl Entry {
    pub(super) fn write(&self, out: &mut Vec<u8>) {
        out.put_bytes(&self.path);
        out.put_uint(self.mode);
        out.put_int(self.modified.seconds);
        out.put_uint(self.modified.nanos);
        match &self.content {
            Content::Folder => out.push(FOLDER),
            Content::Link(target) => {
                out.push(LINK);
                out.put_bytes(target);
            }
            Content::File(file) => {
                out.push(FILE);
                out.extend(file.digest);
                out.put_count(file.extents.len());
                for Extent { chunks: Stretch(shelf, ordinal, count), bytes, role } in
                    file.extents.iter().copied()
                {
                    Address { shelf, ordinal }.write(out);
                    out.put_uint(count);
                    out.put_uint(bytes);
                    out.push(role as u8);
                }
            }
        }
    }

    fn read(reader: &mut WireReader<'_>) -> Option<Self> {
        let path = read_path(reader)?;
        let mode = reader.uint().filter(|&mode| mode <= 0o7777)?;
        let modified = Mtime {
            seconds: reader.int()?,
            nanos: reader.uint().filter(|&nanos| nanos < 1_000_000_000)?,
        };
        let content = match reader.byte()? {
            FOLDER => Content::Folder,
            LINK => Content::Link(
                reader.bytes().filter(|target| target.len() <= PATH_BYTES_MAX)?.into(),
            ),
            FILE => {
                let (digest, extents) = (reader.array()?, reader.list(usize::MAX, read_extent)?);
                let size =
                    extents.iter().try_fold(0u64, |size, extent| size.checked_add(extent.bytes))?;
                Content::File(FileContent { size, digest, extents })
            }
            _ => return None,
        };
        (content == Content::Folder || !path.is_empty()).then_some(Self {
            path,
            mode,
            modified,
            content,
        })
    }
}

fn read_extent(reader: &mut WireReader<'_>) -> Option<Extent> {
    let (Address { shelf, ordinal }, count, bytes) =
        (Address::read(reader)?, reader.uint()?, reader.uint()?);
    let role = match reader.byte()? {
        1 => Role::Weights,
        2 => Role::Optimizer,
        _ => Role::Other,
    };
    Some(Extent { chunks: Stretch(shelf, ordinal, count), bytes, role })
}

fn read_path(reader: &mut WireReader<'_>) -> Option<Vec<u8>> {
    reader.bytes().filter(|path| is_safe(path)).map(Into::into)
}

/// Whether a path, joined to a folder, names something inside it.
pub(crate) fn is_safe(path: &[u8]) -> bool {
    let part_is_safe = |part: &[u8]| !matches!(part, b"" | b"." | b"..") && !part.contains(&0);
    path.is_empty()
        || path.len() <= PATH_BYTES_MAX && path.split(|&byte| byte == b'/').all(part_is_safe)
}
