//! Walking a folder in manifest order, holding only the names in the folders that are open.

use std::ffi::OsString;
use std::fs::{self, Metadata};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::join;
use crate::{Error, PathContext, Result};

pub(super) struct Walk<'a> {
    root: &'a Path,
    follow_links: bool,
    /// Says whether to visit a path, and so anything below it.
    keep: &'a dyn Fn(&[u8], &Metadata) -> bool,
    open: Vec<OpenFolder>,
    started: bool,
}

struct OpenFolder {
    /// Empty, or ending in `/`.
    prefix: Vec<u8>,
    identity: (u64, u64),
    /// The last is the next.
    names: Vec<OsString>,
}

impl<'a> Walk<'a> {
    pub(super) fn new(
        root: &'a Path,
        follow_links: bool,
        keep: &'a dyn Fn(&[u8], &Metadata) -> bool,
    ) -> Self {
        Self { root, follow_links, keep, open: Vec::new(), started: false }
    }

    fn visit(&mut self, path: Vec<u8>) -> Result<Option<(Vec<u8>, Metadata)>> {
        let local = join(self.root, &path);
        let followed =
            (self.follow_links || path.is_empty()).then(|| fs::metadata(&local).ok()).flatten();
        let metadata = match followed.map_or_else(|| fs::symlink_metadata(&local), Ok) {
            // It was listed and has gone, as temporary files do.
            Err(error) if error.kind() == std::io::ErrorKind::NotFound && !path.is_empty() => {
                return Ok(None);
            }
            metadata => metadata.at(&local)?,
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
            let names = fs::read_dir(&local)
                .and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
            let mut names: Vec<OsString> = names.at(&local)?;
            names.sort_unstable_by(|a, b| b.as_bytes().cmp(a.as_bytes()));
            let prefix = if path.is_empty() { Vec::new() } else { [&path[..], b"/"].concat() };
            self.open.push(OpenFolder { prefix, identity, names });
        }
        Ok(Some((path, metadata)))
    }

    fn next_path(&mut self) -> Option<Vec<u8>> {
        if !std::mem::replace(&mut self.started, true) {
            return Some(Vec::new());
        }
        loop {
            let folder = self.open.last_mut()?;
            match folder.names.pop() {
                Some(name) => return Some([&folder.prefix[..], &name.into_vec()].concat()),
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
