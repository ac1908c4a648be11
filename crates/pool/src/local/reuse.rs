//! Finding the chunks in a folder that a `get` is about to replace.

use std::collections::HashMap;
use std::path::Path;

use tender_codec::{Cutter, Hash, Outline, ReadAt};

use super::earlier::{Earlier, key};
use super::staging::STAGING;
use super::walk::{Links, Walk};
use super::{LocalFile, join};
use crate::{Progress, Reader, Result, Version};

/// A file smaller than this is looked for only under its own path.
const FILE_BYTES_MIN: u64 = 256 << 10;
/// The most chunks that are indexed, at 33 bytes each.
const CHUNKS_MAX: usize = 2_000_000;
/// Reading a folder stops after this many times the version's size.
const TIMES_THE_VERSION: u64 = 4;
const CUTS_PER_JOB: usize = 16;

impl Earlier {
    /// Indexes the chunks in a folder. What cannot be read is left out, and so is fetched.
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
}
