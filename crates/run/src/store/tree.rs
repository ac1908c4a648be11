//! The files of one version of the output: some from the job's folder, and some from elsewhere.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tender_codec::ReadAt;
use tender_layouts::is_by_product;
use tender_pool::{
    Content, Entry, Error, FolderSource, LocalFile, Mtime, PathContext, Result, Role, Source,
    SourceEntry, SourceEntryKind, SourceFile, Stamp, path_order, show_path,
};

pub(super) fn local(out: &Path, path: &[u8]) -> PathBuf {
    out.join(OsStr::from_bytes(path))
}

pub(super) fn is_log(path: &[u8]) -> bool {
    let path = String::from_utf8_lossy(path);
    is_by_product(&path) || [".txt", ".out", ".err", ".wandb"].iter().any(|end| path.ends_with(end))
}

/// What a version has besides, or instead of, what a walk of the folder finds.
#[derive(Default)]
pub(super) struct Extras {
    /// The extra entries by path, each with its local file if it is on this machine.
    items: BTreeMap<Vec<u8>, (SourceEntry, Option<PathBuf>)>,
}

impl Extras {
    pub(super) fn paths(&self) -> impl Iterator<Item = &Vec<u8>> {
        self.items.keys()
    }

    pub(super) fn has(&self, path: &[u8]) -> bool {
        self.items.contains_key(path)
    }

    /// Adds a file or a link, unless it no longer has this stamp. Returns whether it did.
    pub(super) fn add_local(&mut self, path: &[u8], file: PathBuf, stamp: Option<Stamp>) -> bool {
        let Some(found) = fs::symlink_metadata(&file)
            .ok()
            .filter(|found| stamp.is_none_or(|stamp| Stamp::of(found) == stamp))
        else {
            return false;
        };
        let kind = match fs::read_link(&file) {
            Ok(target) => SourceEntryKind::Link(target.into_os_string().into_vec()),
            Err(_) if found.is_file() => {
                SourceEntryKind::File { size: found.len(), role: Role::Other, stamp: None }
            }
            Err(_) => return false,
        };
        let item = SourceEntry {
            path: path.into(),
            mode: found.mode() & 0o7777,
            modified: Stamp::of(&found).modified,
            kind,
        };
        self.items.insert(path.into(), (item, Some(file)));
        true
    }

    pub(super) fn add_stored(&mut self, Entry { path, mode, modified, content }: Entry) {
        let kind = match content {
            Content::Folder => SourceEntryKind::Folder,
            Content::Link(target) => SourceEntryKind::Link(target),
            Content::File(file) => SourceEntryKind::Stored(file),
        };
        self.items.insert(path.clone(), (SourceEntry { path, mode, modified, kind }, None));
    }

    /// The entries in the order of a version, with a folder for each that is above one. A link
    /// gives way to such a folder.
    fn in_order(mut self, out: &Path) -> Vec<(SourceEntry, Option<PathBuf>)> {
        let ends = |path: &Vec<u8>| {
            Vec::from_iter(
                (0..path.len())
                    .filter(|at| *at == 0 || path[*at] == b'/')
                    .map(|at| path[..at].to_vec()),
            )
        };
        for path in std::collections::BTreeSet::from_iter(self.items.keys().flat_map(ends)) {
            if !matches!(
                self.items.get(&path),
                Some((SourceEntry { kind: SourceEntryKind::Folder, .. }, _))
            ) {
                let found = fs::metadata(local(out, &path)).ok().filter(fs::Metadata::is_dir);
                let (mode, modified) = found.map_or((0o755, Mtime::default()), |found| {
                    (found.mode() & 0o7777, Stamp::of(&found).modified)
                });
                self.items.insert(
                    path.clone(),
                    (SourceEntry { path, mode, modified, kind: SourceEntryKind::Folder }, None),
                );
            }
        }
        let mut items = Vec::from_iter(self.items.into_values());
        items.sort_by(|(a, _), (b, _)| path_order(&a.path, &b.path));
        items
    }
}

/// The files of one version of the output. A log may grow while it is read, and is stored as far as
/// it went when it was listed.
pub(super) struct Tree<'a> {
    folder: Option<&'a FolderSource<'a>>,
    extras: Vec<(SourceEntry, Option<PathBuf>)>,
    out: &'a Path,
}

impl<'a> Tree<'a> {
    pub(super) fn new(folder: Option<&'a FolderSource<'a>>, extras: Extras, out: &'a Path) -> Self {
        Self { folder, extras: extras.in_order(out), out }
    }
}

impl Source for Tree<'_> {
    fn items(&self) -> Box<dyn Iterator<Item = Result<SourceEntry>> + '_> {
        let mut walked = self.folder.into_iter().flat_map(Source::items).peekable();
        let mut extras = self.extras.iter().map(|(item, _)| item).peekable();
        Box::new(std::iter::from_fn(move || {
            let order = match (walked.peek(), extras.peek()) {
                (Some(Ok(found)), Some(extra)) => path_order(&found.path, &extra.path),
                (Some(_), _) => return walked.next(),
                (None, _) => return extras.next().cloned().map(Ok),
            };
            if order.is_eq() {
                let (found, extra) = (walked.next()?, extras.next()?);
                // What is in a folder follows it, so a folder is never replaced.
                return Some(found.map(|found| {
                    if matches!(found.kind, SourceEntryKind::Folder) {
                        found
                    } else {
                        extra.clone()
                    }
                }));
            }
            if order.is_lt() { walked.next() } else { extras.next().cloned().map(Ok) }
        }))
    }

    fn open(&self, item: &SourceEntry) -> Result<Box<dyn SourceFile>> {
        let extra = self.extras.binary_search_by(|(extra, _)| path_order(&extra.path, &item.path));
        let extra = extra.ok().and_then(|at| self.extras[at].1.clone());
        let may_grow = extra.is_none() && is_log(&item.path);
        let path = extra.unwrap_or_else(|| local(self.out, &item.path));
        let file = match File::open(&path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
                return Err(Error::Changed(self.describe(&item.path)));
            }
            file => file.at(&path)?,
        };
        let size = if let SourceEntryKind::File { size, .. } = item.kind { size } else { 0 };
        let file = LocalFile { file, stamp: Stamp { size, modified: item.modified } };
        Ok(if may_grow { Box::new(Log(file)) } else { Box::new(file) })
    }

    fn describe(&self, path: &[u8]) -> String {
        show_path(local(self.out, path).as_os_str().as_bytes())
    }
}

struct Log(LocalFile);

impl ReadAt for Log {
    fn size(&self) -> u64 {
        self.0.size()
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> std::io::Result<()> {
        self.0.read_at(offset, buffer)
    }
}

impl SourceFile for Log {
    fn is_unchanged(&self) -> bool {
        self.0.is_unchanged() || self.0.file.metadata().is_ok_and(|now| now.len() > self.size())
    }
}
