//! Whether two lists of files, of the same sizes, have the same content.

use std::ffi::OsStr;
use std::hash::{DefaultHasher, Hash as _, Hasher};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;

use rayon::prelude::*;
use tender_codec::Hash;

use crate::reach::Allowance;
use crate::{FileId, FileKind, SourceKind, Survey};

const FILES_SAMPLED: usize = 8;
const WINDOW_BYTES: u64 = 4 << 10;
/// How many windows of a model file are sampled. A fine-tune may differ from its base in only a few
/// tensors.
const WINDOWS_OF_MODEL: u64 = 32;
const WINDOWS_OF_DATA: u64 = 4;
const BLOCK_BYTES: u64 = 8 << 20;

impl Survey {
    /// Whether two entries are the same file, seen in two listings or below two mounts of one disk.
    pub(super) fn is_seen_twice(&self, one: FileId, other: FileId) -> bool {
        let paths = [one, other].map(|id| self.tree.full_path(id));
        let identity = |id: FileId, path: &[u8]| {
            let source = &self.sources[self.tree.source_of(self.tree.file(id).folder)];
            if source.format != SourceKind::Folder {
                return None;
            }
            let found = std::fs::metadata(OsStr::from_bytes(path)).ok()?;
            Some((found.ino(), found.ctime(), found.ctime_nsec(), found.nlink() == 1))
        };
        paths[0] == paths[1]
            || identity(one, &paths[0])
                .is_some_and(|own| own.3 && Some(own) == identity(other, &paths[1]))
    }

    /// A fingerprint from the listed hashes, if each file has one.
    pub(super) fn listed_print(&self, files: &[FileId]) -> Option<u64> {
        let mut hasher = DefaultHasher::new();
        for &id in files.iter().filter(|&&id| self.tree.file(id).size > 0) {
            self.tree.digest(id)?.hash(&mut hasher);
        }
        Some(hasher.finish())
    }

    /// A fingerprint from a few places in the largest file, and in some others.
    pub(super) fn sampled_print(&self, files: &[FileId], allowance: &Allowance) -> io::Result<u64> {
        let (mut hasher, size) = (DefaultHasher::new(), |id: FileId| self.tree.file(id).size);
        let largest = files.iter().max_by_key(|&&id| size(id));
        let others = files
            .iter()
            .step_by(files.len().div_ceil(FILES_SAMPLED).max(1))
            .filter(|id| Some(*id) != largest);
        for &id in largest.into_iter().chain(others).filter(|&&id| size(id) > 0) {
            let (file, length) = (self.open(id, allowance)?, size(id).min(WINDOW_BYTES));
            let windows = if self.kinds[id as usize] == FileKind::Model {
                WINDOWS_OF_MODEL
            } else {
                WINDOWS_OF_DATA
            };
            let windows = windows.min(size(id).div_ceil(WINDOW_BYTES));
            for window in 0..windows {
                let offset = (size(id) - length) * window / (windows - 1).max(1);
                hasher.write(&file.read_vec(offset, length as usize)?);
            }
        }
        Ok(hasher.finish())
    }

    /// A fingerprint from every byte.
    pub(super) fn full_print(&self, files: &[FileId]) -> io::Result<Hash> {
        let blocks = files.iter().flat_map(|&id| {
            (0..self.tree.file(id).size)
                .step_by(BLOCK_BYTES as usize)
                .map(move |offset| (id, offset))
        });
        let hash = |(id, offset): (FileId, u64)| {
            let length = BLOCK_BYTES.min(self.tree.file(id).size - offset);
            Ok(Hash::of(&self.open_freely(id)?.read_vec(offset, length as usize)?).0)
        };
        let hashes =
            Vec::from_iter(blocks).into_par_iter().map(hash).collect::<io::Result<Vec<_>>>()?;
        Ok(Hash::of(hashes.as_flattened()))
    }
}
