//! Walking a folder in manifest order, holding only the names in the folders that are open.

use std::fs::{self, Metadata};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::join;
use crate::{Error, PathContext, Result};

/// Which symbolic links a walk follows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Links {
    None,
    /// Those by which a snapshot in a Hugging Face cache names its files, unless the cache is walked too.
    ToHubBlobs,
    All,
}

/// The file that `REPO/snapshots/COMMIT/NAME` stands for, in `REPO/blobs`, if that is outside the root.
fn hub_blob(root: &Path, link: &Path) -> Option<Metadata> {
    let (blob, root) = (link.canonicalize().ok()?, root.canonicalize().ok()?);
    let repository = blob.parent().filter(|blobs| blobs.ends_with("blobs"))?.parent()?;
    let is_snapshot = root.starts_with(repository.join("snapshots"));
    fs::metadata(&blob).ok().filter(|found| is_snapshot && found.is_file())
}

pub(super) struct Walk<'a> {
    root: &'a Path,
    links: Links,
    /// Says whether to visit a path, and so anything below it.
    keep: &'a dyn Fn(&[u8], &Metadata) -> bool,
    open: Vec<OpenFolder>,
    started: bool,
}

struct OpenFolder {
    /// The folder's path: empty, or ending in `/`.
    prefix: Vec<u8>,
    identity: (u64, u64),
    /// The names in the folder, end to end, since a folder may have millions.
    names: Vec<u8>,
    /// Where each name is in `names`. The last is visited next.
    places: Vec<Range<usize>>,
}

impl<'a> Walk<'a> {
    pub(super) fn new(
        root: &'a Path,
        links: Links,
        keep: &'a dyn Fn(&[u8], &Metadata) -> bool,
    ) -> Self {
        Self { root, links, keep, open: Vec::new(), started: false }
    }

    fn visit(&mut self, path: Vec<u8>) -> Result<Option<(Vec<u8>, Metadata)>> {
        let local = join(self.root, &path);
        let followed = (self.links == Links::All || path.is_empty())
            .then(|| fs::metadata(&local).ok())
            .flatten();
        let metadata = match followed.map_or_else(|| fs::symlink_metadata(&local), Ok) {
            // The entry was listed and has gone, as temporary files do.
            Err(error) if error.kind() == std::io::ErrorKind::NotFound && !path.is_empty() => {
                return Ok(None);
            }
            metadata => metadata.at(&local)?,
        };
        let metadata = if metadata.is_symlink() && self.links == Links::ToHubBlobs {
            hub_blob(self.root, &local).unwrap_or(metadata)
        } else {
            metadata
        };
        if !path.is_empty() && !(self.keep)(&path, &metadata) {
            return Ok(None);
        }
        if metadata.is_dir() {
            let identity = (metadata.dev(), metadata.ino());
            if self.open.iter().any(|folder| folder.identity == identity) {
                return Err(Error::Refused(format!(
                    "{}: it leads back to a folder that holds it",
                    local.display()
                )));
            }
            let (mut names, mut places) = (Vec::new(), Vec::new());
            for entry in fs::read_dir(&local).at(&local)? {
                let start = names.len();
                names.extend(entry.at(&local)?.file_name().as_bytes());
                places.push(start..names.len());
            }
            places.sort_unstable_by(|a, b| names[b.clone()].cmp(&names[a.clone()]));
            let prefix = if path.is_empty() { Vec::new() } else { [&path[..], b"/"].concat() };
            self.open.push(OpenFolder { prefix, identity, names, places });
        }
        Ok(Some((path, metadata)))
    }

    fn next_path(&mut self) -> Option<Vec<u8>> {
        if !std::mem::replace(&mut self.started, true) {
            return Some(Vec::new());
        }
        loop {
            let folder = self.open.last_mut()?;
            match folder.places.pop() {
                Some(name) => return Some([&folder.prefix[..], &folder.names[name]].concat()),
                None => _ = self.open.pop(),
            }
        }
    }
}

impl Iterator for Walk<'_> {
    type Item = Result<(Vec<u8>, Metadata)>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let path = self.next_path()?;
            if let Some(visited) = self.visit(path).transpose() {
                return Some(visited);
            }
        }
    }
}
