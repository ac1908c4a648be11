//! The files of one version, opened as they are needed.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io;
use std::sync::Arc;

use tender_codec::ReadAt;
use tender_pool::{Content, Error, FileContent, Reader, Result, StoredFile, Version};

/// A version with more files than this is taken for a dataset.
const FILES_MAX: u64 = 200_000;
/// The limit on the size of an index or a header. safetensors itself stops at 100 MB.
const INDEX_BYTES_MAX: u64 = 200_000_000;

pub(crate) struct CheckpointFiles {
    pub(crate) reader: Reader,
    pub(crate) version: Version,
    /// Each file's content, by path. A link to a file of the version is that file.
    contents: BTreeMap<String, FileContent>,
}

pub(crate) struct CheckpointFile {
    pub(crate) path: String,
    pub(crate) stored: StoredFile,
}

/// A path's folder, which is empty for the root, and its name.
pub(crate) fn split(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or(("", path))
}

pub(crate) fn beside(path: &str, name: &str) -> String {
    match split(path) {
        ("", _) => name.into(),
        (folder, _) => format!("{folder}/{name}"),
    }
}

impl CheckpointFiles {
    pub(crate) fn of(reader: &Reader, version: &Version) -> Result<Self> {
        if version.files > FILES_MAX {
            return Err(Error::Refused(format!(
                "{version} has {} files, and a checkpoint can have {FILES_MAX}",
                version.files
            )));
        }
        reader.fetch_tables(version);
        let mut contents = BTreeMap::new();
        for entry in reader.entries(version) {
            let entry = reader.naming(version, b"", entry)?;
            let content = match entry.content {
                Content::Link(_) => match reader.find(version, &entry.path) {
                    Err(Error::Missing(_)) => continue,
                    target => target?.content,
                },
                content => content,
            };
            if let (Ok(path), Content::File(content)) = (String::from_utf8(entry.path), content) {
                contents.insert(path, content);
            }
        }
        Ok(Self { reader: reader.clone(), version: version.clone(), contents })
    }

    pub(crate) fn paths(&self) -> impl Iterator<Item = &str> + Clone {
        self.contents.keys().map(String::as_str)
    }

    pub(crate) fn refuse<T>(&self, what: impl Display, cause: impl Display) -> Result<T> {
        Err(Error::Refused(format!("{what} in {} {cause}", self.version)))
    }

    pub(crate) fn open(&self, path: &str) -> Result<Arc<CheckpointFile>> {
        let Some(content) = self.contents.get(path) else { return self.refuse(path, "is missing") };
        let stored =
            self.reader.naming(&self.version, path.as_bytes(), self.reader.open_file(content))?;
        Ok(Arc::new(CheckpointFile { path: path.into(), stored }))
    }

    /// Gives a failed read the file's name.
    pub(crate) fn checked<T>(&self, file: &CheckpointFile, read: io::Result<T>) -> Result<T> {
        match read {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                self.refuse(&file.path, "is cut short")
            }
            read => self.reader.naming(
                &self.version,
                file.path.as_bytes(),
                read.map_err(StoredFile::cause),
            ),
        }
    }

    /// Fetches together the chunks that a parser is about to read, and lets go of those before.
    pub(crate) fn expect(
        &self,
        file: &CheckpointFile,
        offsets: impl IntoIterator<Item = u64>,
    ) -> Result<()> {
        self.reader.naming(&self.version, file.path.as_bytes(), file.stored.expect(offsets))
    }

    pub(crate) fn read(&self, file: &CheckpointFile, offset: u64, length: u64) -> Result<Vec<u8>> {
        if length > INDEX_BYTES_MAX {
            return self.refuse(
                &file.path,
                format_args!("has an index of {length} bytes, and the limit is {INDEX_BYTES_MAX}"),
            );
        }
        // No chunk is smaller than this, but for the last before a tensor.
        self.expect(file, (offset..offset + length).step_by(512 << 10))?;
        let bytes = self.checked(file, file.stored.read_vec(offset, length as usize))?;
        self.expect(file, []).map(|()| bytes)
    }

    pub(crate) fn read_all(&self, path: &str) -> Result<Vec<u8>> {
        let file = self.open(path)?;
        self.read(&file, 0, file.stored.size())
    }

    /// Does `work` for several jobs at a time. The results are in order.
    pub(crate) fn map<J: Send, R: Send>(
        &self,
        jobs: impl IntoIterator<Item = J>,
        work: impl Fn(J) -> Result<R> + Sync,
    ) -> Result<Vec<R>> {
        let mut results = Vec::new();
        self.reader.for_each(jobs, work, |result| {
            results.push(result);
            Ok(())
        })?;
        Ok(results)
    }
}
