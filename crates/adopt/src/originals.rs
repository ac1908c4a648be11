//! Some of the source's files, to read or to delete.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use jiff::Timestamp;
use tender_pool::{
    FolderSource, PathContext, RemoteSource, Role, Source, SourceEntry, SourceEntryKind,
};
use tender_storage::Location;

pub(crate) struct Originals {
    /// The location of the folder that the files' paths start from.
    location: Location,
    /// The files' paths. `None` means everything in the folder.
    paths: Option<BTreeSet<Vec<u8>>>,
}

impl Originals {
    pub(crate) fn new(
        source: &Location,
        folder: &[u8],
        paths: Option<BTreeSet<Vec<u8>>>,
    ) -> Result<Self> {
        let location = match source {
            Location::Folder(root) => Location::Folder(root.join(OsStr::from_bytes(folder))),
            Location::Bucket(url) => {
                let prefix = format!(
                    "{}{}",
                    url.prefix,
                    str::from_utf8(folder).context("its key is not text")?
                );
                Location::Bucket(url.with_prefix(prefix))
            }
        };
        Ok(Self { location, paths })
    }

    pub(crate) fn folder(&self) -> Option<&Path> {
        self.location.folder()
    }

    pub(crate) fn local(&self, path: &[u8]) -> Option<PathBuf> {
        self.folder().map(|root| root.join(OsStr::from_bytes(path)))
    }

    /// Whether a path is one of the originals, or a folder above one.
    fn has(&self, path: &[u8]) -> bool {
        self.paths.as_ref().is_none_or(|paths| {
            let inside = [path, b"/"].concat();
            path.is_empty()
                || paths.contains(path)
                || paths
                    .range(inside.clone()..)
                    .next()
                    .is_some_and(|next| next.starts_with(&inside))
        })
    }

    /// The path of the original, if it is one local file. This avoids a search among the thousands
    /// that may be beside it.
    fn only_file(&self) -> Option<PathBuf> {
        let only = self.paths.as_ref().filter(|paths| paths.len() == 1)?.first()?;
        let local = self.local(only).filter(|_| !only.contains(&b'/'))?;
        local.symlink_metadata().ok()?.is_file().then_some(local)
    }

    /// Lists the originals as they are now. `started` is a time before any of them was last looked
    /// at.
    pub(crate) fn list<'a>(
        &'a self,
        started: Timestamp,
        role_of: impl Fn(&[u8]) -> Role + Sync + 'a,
    ) -> Result<Box<dyn Source + 'a>> {
        Ok(match &self.location {
            Location::Folder(root) => Box::new(
                FolderSource::new(self.only_file().as_ref().unwrap_or(root), started)?
                    .keeping(|path, _| self.has(path))
                    .with_roles(role_of),
            ),
            Location::Bucket(url) => {
                let origin = tender_storage::open_origin(url)?;
                let mut files = origin.files()?;
                files.retain(|file| {
                    self.paths.as_ref().is_none_or(|paths| paths.contains(file.path.as_bytes()))
                });
                Box::new(RemoteSource::new(origin, files, role_of)?)
            }
        })
    }

    /// Deletes the originals, smallest files first. They are a checkpoint's markers, so what an
    /// interruption leaves does not look whole. A folder goes only if it is then empty, and never
    /// the source itself.
    pub(crate) fn delete(&self, source: &Location, mut items: Vec<SourceEntry>) -> Result<()> {
        items.sort_by_key(|item| match item.kind {
            SourceEntryKind::Link(_) | SourceEntryKind::Stored(_) => (0, 0),
            SourceEntryKind::File { size, .. } => (0, size),
            SourceEntryKind::Folder => (1, u64::MAX - item.path.len() as u64),
        });
        let store = tender_storage::open(&self.location)?;
        let remove_if_empty = |folder: &Path| {
            let mut above =
                folder.ancestors().take_while(|folder| Some(*folder) != source.folder());
            _ = above.try_for_each(std::fs::remove_dir);
        };
        for SourceEntry { path, kind, .. } in items {
            match (self.local(&path), kind) {
                (Some(local), SourceEntryKind::Folder) => remove_if_empty(&local),
                (Some(local), _) => match std::fs::remove_file(&local) {
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                    removed => removed.at(&local)?,
                },
                (None, SourceEntryKind::Folder) => {}
                (None, _) => store.delete(str::from_utf8(&path)?)?,
            }
        }
        self.folder().into_iter().for_each(remove_if_empty);
        Ok(())
    }
}
