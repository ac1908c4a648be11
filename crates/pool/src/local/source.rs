//! A local folder, or one file, as something to `put`.

use std::collections::BTreeSet;
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use parking_lot::Mutex;
use tender_codec::{Hash, ReadAt};

use super::staging::is_staging;
use super::walk::{Links, Walk};
use super::{Stamp, join};
use crate::{
    Error, Mtime, PathContext, Result, Role, Source, SourceEntry, SourceEntryKind, SourceFile,
    show_path,
};

type Keep<'a> = dyn Fn(&[u8], &Metadata) -> bool + Sync + 'a;

type RoleOf<'a> = dyn Fn(&[u8]) -> Role + Sync + 'a;

pub struct FolderSource<'a> {
    /// The folder, or for a single file the folder that it is in.
    root: PathBuf,
    /// The file's name, when the source is one file.
    only: Option<Vec<u8>>,
    links: Links,
    keep: Box<Keep<'a>>,
    role: Box<RoleOf<'a>>,
    started: Timestamp,
    notes: Mutex<Notes>,
}

#[derive(Default)]
struct Notes {
    special: BTreeSet<Vec<u8>>,
    staging: BTreeSet<Vec<u8>>,
    outward_links: BTreeSet<Vec<u8>>,
}

impl<'a> FolderSource<'a> {
    /// A source for a folder or a file. One file becomes a version that holds just that file, under
    /// its own name.
    pub fn new(path: &Path, now: Timestamp) -> Result<Self> {
        let metadata = fs::metadata(path).at(path)?;
        let (root, only) = match (path.parent(), path.file_name()) {
            _ if metadata.is_dir() => (path.into(), None),
            (Some(parent), Some(name)) if metadata.is_file() => {
                (Path::new(".").join(parent), Some(name.as_bytes().into()))
            }
            _ => {
                return Err(Error::Refused(format!(
                    "{} is neither a file nor a folder",
                    path.display()
                )));
            }
        };
        let (keep, role) =
            (Box::new(|_: &[u8], _: &Metadata| true), Box::new(|_: &[u8]| Role::Other));
        Ok(Self {
            root,
            only,
            links: Links::None,
            keep,
            role,
            started: now,
            notes: Mutex::default(),
        })
    }

    /// Stores what these symbolic links lead to, instead of the links.
    pub fn following(self, links: Links) -> Self {
        Self { links, ..self }
    }

    /// Leaves out each path that `keep` refuses, and all below it.
    pub fn keeping(self, keep: impl Fn(&[u8], &Metadata) -> bool + Sync + 'a) -> Self {
        Self { keep: Box::new(keep), ..self }
    }

    pub fn with_roles(self, role: impl Fn(&[u8]) -> Role + Sync + 'a) -> Self {
        Self { role: Box::new(role), ..self }
    }

    /// What the user should know about the items listed so far.
    pub fn warnings(&self) -> Vec<String> {
        let notes = self.notes.lock();
        let warning = |paths: &BTreeSet<Vec<u8>>, text: &str| {
            let more = if paths.len() > 1 {
                format!(" and {} more", paths.len() - 1)
            } else {
                String::new()
            };
            paths.first().map(|first| format!("{}{more}: {text}", show_path(first)))
        };
        let special = warning(&notes.special, "sockets, pipes and devices are not stored");
        let outward = warning(
            &notes.outward_links,
            "only the link is stored, and what it leads to is outside the folder",
        );
        let staging = warning(&notes.staging, "what an unfinished `get` left is not stored");
        [special, staging, outward].into_iter().flatten().collect()
    }

    fn item(&self, path: Vec<u8>, metadata: &Metadata) -> Result<Option<SourceEntry>> {
        let kind = if is_staging(&path) {
            let staging = &mut self.notes.lock().staging;
            if !staging.last().is_some_and(|last| path.starts_with(last)) {
                staging.insert(path);
            }
            return Ok(None);
        } else if metadata.is_dir() {
            SourceEntryKind::Folder
        } else if metadata.is_file() {
            SourceEntryKind::File {
                size: metadata.len(),
                role: (self.role)(&path),
                stamp: self.stamp(&path, metadata),
            }
        } else if metadata.is_symlink() {
            let local = join(&self.root, &path);
            if let (Ok(target), Ok(root)) = (local.canonicalize(), self.root.canonicalize())
                && !target.starts_with(root)
            {
                self.notes.lock().outward_links.insert(path.clone());
            }
            SourceEntryKind::Link(fs::read_link(&local).at(&local)?.into_os_string().into_vec())
        } else {
            self.notes.lock().special.insert(path);
            return Ok(None);
        };
        Ok(Some(SourceEntry {
            path,
            mode: metadata.mode() & 0o7777,
            modified: Stamp::of(metadata).modified,
            kind,
        }))
    }

    /// A hash of a file's metadata. The change time cannot be set back, so it shows a write even
    /// when the modification time was restored.
    fn stamp(&self, path: &[u8], metadata: &Metadata) -> Option<Hash> {
        let changed = Stamp {
            size: 0,
            modified: Mtime { seconds: metadata.ctime(), nanos: metadata.ctime_nsec() as u32 },
        };
        // A file changed this recently could change again and keep its times.
        let settled =
            changed.modified.timestamp()?.checked_add(changed.resolution()).ok()? < self.started;
        let facts = [
            metadata.ino() as i64,
            metadata.len() as i64,
            metadata.mtime(),
            metadata.mtime_nsec(),
            metadata.ctime(),
            metadata.ctime_nsec(),
        ];
        settled.then(|| Hash::of_parts(&[path, facts.map(i64::to_le_bytes).as_flattened()]))
    }
}

impl Source for FolderSource<'_> {
    fn items(&self) -> Box<dyn Iterator<Item = Result<SourceEntry>> + '_> {
        let Some(name) = &self.only else {
            let walk = Walk::new(&self.root, self.links, &*self.keep);
            return Box::new(walk.filter_map(|found| {
                found.and_then(|(path, metadata)| self.item(path, &metadata)).transpose()
            }));
        };
        let local = join(&self.root, name);
        let file = fs::metadata(&local)
            .at(&local)
            .and_then(|metadata| self.item(name.clone(), &metadata))
            .transpose();
        let modified = file.iter().flatten().map(|file| file.modified).next().unwrap_or_default();
        Box::new(
            [Ok(SourceEntry {
                path: Vec::new(),
                mode: 0o755,
                modified,
                kind: SourceEntryKind::Folder,
            })]
            .into_iter()
            .chain(file),
        )
    }

    fn open(&self, item: &SourceEntry) -> Result<Box<dyn SourceFile>> {
        let local = join(&self.root, &item.path);
        let size = if let SourceEntryKind::File { size, .. } = item.kind { size } else { 0 };
        match File::open(&local) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                Err(Error::Changed(self.describe(&item.path)))
            }
            file => Ok(Box::new(LocalFile {
                file: file.at(&local)?,
                stamp: Stamp { size, modified: item.modified },
            })),
        }
    }

    fn home(&self) -> Option<PathBuf> {
        std::path::absolute(&self.root).ok()
    }

    fn describe(&self, path: &[u8]) -> String {
        show_path(join(&self.root, path).as_os_str().as_bytes())
    }
}

/// An open file, with the stamp that it is expected to keep.
pub struct LocalFile {
    pub file: File,
    pub stamp: Stamp,
}

impl LocalFile {
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        Ok(Self { stamp: Stamp::of(&file.metadata()?), file })
    }
}

impl ReadAt for LocalFile {
    fn size(&self) -> u64 {
        self.stamp.size
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(buffer, offset)
    }
}

impl SourceFile for LocalFile {
    fn will_show_changes(&self) -> bool {
        super::mapping::will_show_changes(&self.file)
    }

    fn is_unchanged(&self) -> bool {
        self.file.metadata().is_ok_and(|metadata| Stamp::of(&metadata) == self.stamp)
    }
}
