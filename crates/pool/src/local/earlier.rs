//! The chunks in a folder that a `get` is about to replace, so that it fetches only the others.
//!
//! Its large files are cut and hashed as a `put` would, so nothing need be known of where they came
//! from. Each chunk is checked again when it is used, since the files may be changing.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;
use tender_codec::{Cutter, Hash, Outline, ReadAt};

use super::staging::STAGING;
use super::walk::{Links, Walk};
use super::{LocalFile, holds, join};
use crate::table::Slot;
use crate::{Progress, Reader, Result, Version};

/// A smaller file is looked for only under its own path.
const FILE_BYTES_MIN: u64 = 256 << 10;
/// 33 bytes each.
const CHUNKS_MAX: usize = 2_000_000;
/// A folder with much more in it than the version has is not read to its end.
const TIMES_THE_VERSION: u64 = 4;
const CUTS_PER_JOB: usize = 16;

pub(crate) struct Earlier {
    folder: PathBuf,
    files: Vec<PathBuf>,
    /// By the start of their hashes, a place in `files` and an offset.
    chunks: HashMap<u128, (usize, u64)>,
}

fn key(hash: &Hash) -> u128 {
    u128::from_le_bytes(hash.prefix())
}

impl Earlier {
    /// What cannot be read is left out, and so is fetched.
    pub(super) fn in_folder(
        pool: &Reader,
        folder: &Path,
        version: &Version,
        progress: &Progress,
    ) -> Result<Self> {
        let (mut files, mut chunks, mut bytes) = (Vec::new(), HashMap::new(), 0);
        let is_wanted = |path: &[u8], _: &_| path != STAGING.as_bytes();
        for (path, metadata) in Walk::new(folder, Links::None, &is_wanted).map_while(Result::ok) {
            bytes += metadata.len();
            if !metadata.is_file() || metadata.len() < FILE_BYTES_MIN {
                continue;
            }
            let local = join(folder, &path);
            let Ok(file) = LocalFile::open(&local) else { continue };
            let mut cutter = Cutter::new(
                Outline::of(&file).unwrap_or_default().tensors,
                pool.options().limits.cut,
            );
            let jobs = std::iter::from_fn(|| {
                let cuts = Vec::from_iter(
                    std::iter::from_fn(|| cutter.next(&file).ok()?).take(CUTS_PER_JOB),
                );
                (!cuts.is_empty()).then(|| progress.advance(0).map(|()| cuts))
            });
            let hash = |cuts: Vec<tender_codec::Cut>| {
                let hashed = |cut: tender_codec::Cut| {
                    Some((key(&Hash::of(&file.read_vec(cut.offset, cut.length).ok()?)), cut.offset))
                };
                Ok(Vec::from_iter(cuts.into_iter().filter_map(hashed)))
            };
            pool.computations().in_any_order().run(jobs, hash, |hashed| {
                chunks.extend(hashed.into_iter().map(|(key, offset)| (key, (files.len(), offset))));
                Ok(())
            })?;
            files.push(local);
            if chunks.len() > CHUNKS_MAX || bytes / TIMES_THE_VERSION > version.bytes {
                break;
            }
        }
        Ok(Self { folder: folder.into(), files, chunks })
    }

    /// Whether it has put the chunk in `buffer`. `place` is its path and offset in the new version.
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
            // A pipe in its place must not make this wait.
            let flags = OFlags::NONBLOCK | OFlags::NOFOLLOW;
            let file = File::options().read(true).custom_flags(flags.bits() as i32).open(path);
            file.is_ok_and(|file| holds(&file, offset, slot, buffer))
        })
    }
}
