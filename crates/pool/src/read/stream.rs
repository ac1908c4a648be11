//! Reading one file from start to end.

use super::held_bytes;
use crate::manifest::follow_links;
use crate::transfer::batches_of;
use crate::want::Want;
use crate::{Entry, Error, Reader, Result, Version};

impl Reader {
    /// Passes a file's bytes to `sink` in order, fetching ahead. It stops before any damaged byte.
    pub fn read_file(
        &self,
        version: &Version,
        entry: &Entry,
        mut sink: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let file = entry.as_file(version)?;
        let read = self
            .chunks_of(file)
            .and_then(|chunks| self.stream_chunks(chunks, file.size, |bytes| sink(&bytes)));
        self.naming(version, &entry.path, read)
    }

    /// Reads a whole file, whose size the caller has checked.
    pub fn read_to_vec(&self, version: &Version, entry: &Entry) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.read_file(version, entry, |more| {
            bytes.extend_from_slice(more);
            Ok(())
        })?;
        Ok(bytes)
    }

    /// Passes on chunks of about `bytes` in all, in order and a few at a time.
    fn stream_chunks<T: Send>(
        &self,
        chunks: impl Iterator<Item = Result<Want<T>>>,
        bytes: u64,
        sink: impl FnMut(Vec<u8>) -> Result<()>,
    ) -> Result<()> {
        let limit = |passed| self.held_job_bytes(bytes.saturating_sub(passed));
        let jobs = batches_of(chunks, limit, |want| want.slot.size as usize);
        self.transfers().run_weighed(
            jobs,
            |wants| held_bytes(wants),
            |wants| self.gather(wants),
            sink,
        )
    }

    /// Reads chunks, and joins them end to end.
    pub(crate) fn gather<T>(&self, wants: Vec<Want<T>>) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(wants.iter().map(|want| want.slot.size as usize).sum());
        self.read_chunks(wants, &mut |_, chunk| {
            bytes.extend_from_slice(chunk.map_err(Error::Damaged)?);
            Ok(())
        })?;
        Ok(bytes)
    }

    /// The entry that a path leads to, through any links that stay in the version.
    pub fn find(&self, version: &Version, path: &[u8]) -> Result<Entry> {
        let lookup = |path: &[u8]| self.naming(version, b"", self.lookup(version, path));
        follow_links(version, path, |path| Ok(lookup(path)?.map(Box::new))).map(|entry| *entry)
    }
}
