//! Whether local files hold what a version does, by hashing them at its chunk boundaries.

use std::fs;
use std::fs::Metadata;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use tender_codec::{Hash, ReadAt};

use super::join;
use crate::error::catch_damage;
use crate::transfer::batches;
use crate::{Content, Entry, Error, FileContent, LocalFile, Reader, Result, Version};

impl Reader {
    /// Whether everything in the version is in `folder` with the same content. Other things may be there too.
    pub fn is_copied_in(&self, version: &Version, folder: &Path) -> Result<bool> {
        for entry in self.entries(version) {
            let entry = entry?;
            let local = join(folder, &entry.path);
            let metadata = if entry.path.is_empty() {
                fs::metadata(&local)
            } else {
                fs::symlink_metadata(&local)
            };
            if !metadata.map_or(Ok(false), |metadata| self.is_same(&entry, &local, &metadata))? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Whether the version is one file, with the same content as this one.
    pub fn is_copied_as(&self, version: &Version, file: &Path) -> Result<bool> {
        let (Ok(metadata), 1) = (fs::symlink_metadata(file), version.files) else {
            return Ok(false);
        };
        self.entries(version)
            .nth(1)
            .map_or(Ok(false), |entry| self.is_same(&entry?, file, &metadata))
    }

    pub(super) fn is_same(&self, entry: &Entry, local: &Path, metadata: &Metadata) -> Result<bool> {
        let content = match &entry.content {
            Content::Folder => return Ok(metadata.is_dir()),
            Content::Link(target) => {
                return Ok(
                    fs::read_link(local).is_ok_and(|link| link.as_os_str().as_bytes() == target)
                );
            }
            Content::File(content) if metadata.is_file() && metadata.len() == content.size => {
                content
            }
            Content::File(_) => return Ok(false),
        };
        LocalFile::open(local).map_or(Ok(false), |file| self.is_content_of(content, &file))
    }

    /// Whether a stored file has these very bytes. Bytes that cannot be read differ.
    pub fn is_content_of(&self, content: &FileContent, file: &dyn ReadAt) -> Result<bool> {
        if content.size != file.size() {
            return Ok(false);
        }
        let jobs = batches(self.chunks_of(content)?, self.options().limits.read_bytes, |want| {
            want.slot.size as usize
        });
        let compare = |wants: Vec<crate::want::Want<(u64, _)>>| {
            let mut buffer = Vec::new();
            let same = wants.iter().all(|want| {
                buffer.resize(want.slot.size as usize, 0);
                file.read_at(want.tag.0, &mut buffer).is_ok() && Hash::of(&buffer) == want.slot.hash
            });
            if same { Ok(()) } else { Err(Error::Damaged(String::new())) }
        };
        Ok(catch_damage(self.computations().in_any_order().run(jobs, compare, Ok))?.is_ok())
    }
}
