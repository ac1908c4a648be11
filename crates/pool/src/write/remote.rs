//! A bucket's objects or a Hub repository as a source, read as they are stored, with no local copy.

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use tender_codec::{Hash, ReadAt};
use tender_storage::{Bytes, Origin, OriginFile, Pace};

use super::{Source, SourceEntry, SourceEntryKind, SourceFile};
use crate::manifest::{is_below, is_safe, path_order};
use crate::{Error, Mtime, Result, Role};

/// A part of a header is read with this much on each side, since a parser goes on to what is near.
const AROUND_BYTES: u64 = 32 << 10;

pub struct RemoteSource {
    shared: Arc<RemoteFiles>,
    items: Vec<SourceEntry>,
    by_path: HashMap<Vec<u8>, usize>,
}

struct RemoteFiles {
    origin: Box<dyn Origin>,
    files: Vec<OriginFile>,
}

impl RemoteSource {
    /// A source of `files`, which are some or all of the origin's.
    pub fn new(
        origin: Box<dyn Origin>,
        mut files: Vec<OriginFile>,
        role_of: impl Fn(&[u8]) -> Role,
    ) -> Result<Self> {
        files.sort_by(|a, b| path_order(a.path.as_bytes(), b.path.as_bytes()));
        let time_of = |file: &OriginFile| Mtime { seconds: file.modified.as_second(), nanos: 0 };
        let modified = files.iter().map(time_of).max().unwrap_or_default();
        let folder = |path: &[u8]| SourceEntry {
            path: path.into(),
            mode: 0o755,
            modified,
            kind: SourceEntryKind::Folder,
        };
        let (mut items, mut last) = (vec![folder(b"")], &b""[..]);
        for file in &files {
            let path = file.path.as_bytes();
            let fault = if path.is_empty() || !is_safe(path) {
                Some("its name cannot be a file's")
            } else {
                let is_under_file = path == last || !last.is_empty() && is_below(path, last);
                is_under_file.then_some("it lies below something that is also a file")
            };
            if let Some(fault) = fault {
                let name = origin.describe(&file.path);
                return Err(Error::Refused(format!("{name} cannot be stored: {fault}")));
            }
            let above = (0..path.len()).filter(|&end| path[end] == b'/').map(|end| &path[..end]);
            items.extend(above.filter(|above| !is_below(last, above)).map(folder));
            let stamp = file
                .tag
                .as_ref()
                .map(|tag| Hash::of_parts(&[tag.as_bytes(), &file.size.to_le_bytes()]));
            let kind = SourceEntryKind::File { size: file.size, role: role_of(path), stamp };
            items.push(SourceEntry {
                path: path.into(),
                mode: 0o644,
                modified: time_of(file),
                kind,
            });
            last = path;
        }
        let by_path = files.iter().map(|file| file.path.clone().into()).zip(0..).collect();
        Ok(Self { shared: Arc::new(RemoteFiles { origin, files }), items, by_path })
    }
}

impl Source for RemoteSource {
    fn items(&self) -> Box<dyn Iterator<Item = Result<SourceEntry>> + '_> {
        Box::new(self.items.iter().cloned().map(Ok))
    }

    fn open(&self, item: &SourceEntry) -> Result<Box<dyn SourceFile>> {
        let missing = || Error::Missing(format!("{} is not a file", self.describe(&item.path)));
        let index = *self.by_path.get(&item.path).ok_or_else(missing)?;
        Ok(Box::new(RemoteFile { shared: self.shared.clone(), index, last: Mutex::default() }))
    }

    fn describe(&self, path: &[u8]) -> String {
        self.shared.origin.describe(&String::from_utf8_lossy(path))
    }

    fn pace(&self) -> Option<Pace> {
        Some(self.shared.origin.pace())
    }
}

struct RemoteFile {
    shared: Arc<RemoteFiles>,
    index: usize,
    /// The last small read, and its offset.
    last: Mutex<(u64, Bytes)>,
}

impl ReadAt for RemoteFile {
    fn size(&self) -> u64 {
        self.shared.files[self.index].size
    }

    fn is_far(&self) -> bool {
        true
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let end = offset.checked_add(buffer.len() as u64).filter(|&end| end <= self.size());
        let end = end.ok_or(io::ErrorKind::UnexpectedEof)?;
        if buffer.is_empty() {
            return Ok(());
        }
        let (at, bytes) = &mut *self.last.lock();
        if offset < *at || end > *at + bytes.len() as u64 {
            let start = offset.saturating_sub(AROUND_BYTES);
            (*at, *bytes) = (start, self.read_range(start..self.size().min(end + AROUND_BYTES))?);
        }
        buffer.copy_from_slice(&bytes[(offset - *at) as usize..(end - *at) as usize]);
        Ok(())
    }
}

impl SourceFile for RemoteFile {
    fn read_range(&self, range: Range<u64>) -> io::Result<Bytes> {
        self.shared.origin.read(&self.shared.files[self.index], range).map_err(io::Error::other)
    }

    /// Always true: an origin fails any read of a file that has changed since it was listed.
    fn is_unchanged(&self) -> bool {
        true
    }
}
