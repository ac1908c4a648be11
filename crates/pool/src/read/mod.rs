//! Getting files back: finding their chunks, and naming what is damaged.

mod any_order;
mod bases;
mod export;
mod export_parts;
mod fetch;
mod file;
mod stream;

pub(crate) use fetch::{Fetched, open_frame};
pub use file::StoredFile;

use crate::error::catch_damage;
use crate::manifest::FileBuilder;
use crate::transfer::STREAM_BYTES;
use crate::want::Want;
use crate::{DamagedFile, Error, FileContent, Reader, Result, Role, Version};

/// What a job holds while it reads chunks and passes each on: its request, and the bases of its deltas.
pub(crate) fn streamed_bytes<'a, T: 'a>(wants: impl IntoIterator<Item = &'a Want<T>>) -> usize {
    let deltas = wants.into_iter().filter(|want| want.slot.is_delta());
    STREAM_BYTES + deltas.map(|want| want.slot.size as usize).sum::<usize>()
}

/// The bytes held by a job that keeps all the chunks that it reads.
pub(crate) fn held_bytes<'a, T: 'a>(wants: impl IntoIterator<Item = &'a Want<T>> + Clone) -> usize {
    streamed_bytes(wants.clone())
        + wants.into_iter().map(|want| want.slot.size as usize).sum::<usize>()
}

impl Reader {
    /// A file's chunks in order, each tagged with its offset and role. Before the first is
    /// returned, the tables are shown to give the size and digest that the manifest committed.
    pub(crate) fn chunks_of<'a>(
        &'a self,
        file: &FileContent,
    ) -> Result<impl Iterator<Item = Result<Want<(u64, Role)>>> + use<'a>> {
        let wants = |file: &FileContent| {
            let addresses = file.extents.clone().into_iter().flat_map(|extent| {
                extent.chunks.addresses().map(move |address| (address, extent.role))
            });
            let mut end = 0;
            addresses.map(move |(address, role)| {
                let (slot, offset) = (self.slot(address)?, end);
                end += u64::from(slot.size);
                Ok(Want { address, slot, tag: (offset, role) })
            })
        };
        let mut rebuilt = FileBuilder::default();
        for want in wants(file) {
            let Want { address, slot, tag: (_, role) }: Want<(u64, Role)> = want?;
            rebuilt.push(address, &slot.hash, slot.size, role);
        }
        rebuilt.check_against(file).map(|()| wants(file))
    }

    /// The error for damage met while reading a version, unless the version was simply removed meanwhile.
    pub(crate) fn blame(&self, version: &Version, files: Vec<DamagedFile>) -> Error {
        match self.state().held_now(version.id()) {
            Some(held) => Error::DamagedFiles { version: held.version.to_string(), files },
            None => Error::Missing(format!("{version} was removed while it was being read")),
        }
    }

    /// Gives damage the name of the file that it is in. An empty path means the manifest.
    pub fn naming<T>(&self, version: &Version, path: &[u8], result: Result<T>) -> Result<T> {
        catch_damage(result)?
            .map_err(|cause| self.blame(version, vec![DamagedFile::new(path, cause)]))
    }
}

const MANIFEST: &str = "(manifest)";

impl DamagedFile {
    pub fn is_manifest(&self) -> bool {
        self.path == MANIFEST
    }

    pub(crate) fn new(path: &[u8], cause: String) -> Self {
        Self { path: if path.is_empty() { MANIFEST.into() } else { crate::show_path(path) }, cause }
    }
}
