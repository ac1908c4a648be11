//! The chunks in a folder that a `get` is about to replace, so that it fetches only the others.
//!
//! Its large files are cut and hashed as a `put` would, so nothing need be known of where they came
//! from. Each chunk is checked again when it is used, since the files may be changing.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;

use rustix::fs::OFlags;
use tender_codec::Hash;

use super::join;
use crate::table::Slot;

pub(crate) struct Earlier {
    pub(super) folder: PathBuf,
    pub(super) files: Vec<PathBuf>,
    /// Where each chunk is, by the start of its hash: an index into `files`, and an offset.
    pub(super) chunks: HashMap<u128, (usize, u64)>,
}

pub(super) fn key(hash: &Hash) -> u128 {
    u128::from_le_bytes(hash.prefix())
}

impl Earlier {
    /// Reads a chunk into `buffer`, and returns whether it could. `place` is the chunk's path and
    /// offset in the new version.
    pub(crate) fn read(
        &self,
        place: Option<(&[u8], u64)>,
        slot: &Slot,
        buffer: &mut Vec<u8>,
    ) -> bool {
        let known = self
            .chunks
            .get(&key(&slot.hash))
            .map(|(file, offset)| (self.files[*file].clone(), *offset));
        let small = || {
            place.filter(|(_, offset)| *offset == 0).map(|(path, _)| (join(&self.folder, path), 0))
        };
        known.or_else(small).is_some_and(|(path, offset)| {
            // A pipe in the file's place must not make this wait.
            let flags = OFlags::NONBLOCK | OFlags::NOFOLLOW;
            let file = File::options().read(true).custom_flags(flags.bits() as i32).open(path);
            file.is_ok_and(|file| holds(&file, offset, slot, buffer))
        })
    }
}

/// Whether the file has this chunk at this offset.
pub(crate) fn holds(file: &File, offset: u64, slot: &Slot, buffer: &mut Vec<u8>) -> bool {
    buffer.resize(slot.size as usize, 0);
    file.read_exact_at(buffer, offset).is_ok() && Hash::of(buffer) == slot.hash
}
