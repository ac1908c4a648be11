//! Reading one file from start to end.

use crate::pipeline::batches;
use crate::{Entry, Error, Pool, Result, Version, show_path};

impl Pool {
    /// Passes a file's bytes to `sink` in order, fetching ahead. It stops before any damaged byte.
    pub fn read_file(
        &self,
        version: &Version,
        entry: &Entry,
        mut sink: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let file = entry.file().ok_or_else(|| {
            Error::Refused(format!("{} in {version} is not a file", show_path(&entry.path)))
        })?;
        let decode = |wants| {
            let mut bytes = Vec::new();
            self.fetch(wants, &mut |_, fetched| {
                bytes.extend_from_slice(fetched.map_err(Error::Damaged)?.chunk);
                Ok(())
            })?;
            Ok(bytes)
        };
        let read = self.chunks_of(file).and_then(|chunks| {
            let jobs =
                batches(chunks, self.options().limits.read_bytes, |want| want.slot.size as usize);
            self.downloads().run(jobs, decode, |bytes| sink(&bytes))
        });
        self.naming(version, &entry.path, read)
    }

    /// The entry at a path, or an error that says how to find the right one.
    pub fn entry(&self, version: &Version, path: &[u8]) -> Result<Entry> {
        let missing = || {
            Error::Missing(format!(
                "{version} has no '{}'; `tender files {version}` lists what it has",
                show_path(path)
            ))
        };
        self.naming(version, b"", self.lookup(version, path))?.ok_or_else(missing)
    }
}
