//! A candidate's files as they are on disk at one moment, and what its layout makes of them.

use std::fs::{self, Metadata};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tender_codec::ReadAt;
use tender_layouts::{Candidate, Facts, File, Holds, Verdict};
use tender_pool::{Checkpoint, LocalFile, Mtime, Role, Stamp};

/// Far above any framework's checkpoint on one node.
const FILES_MAX: usize = 100_000;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Listing {
    /// The candidate's folder, or the one that holds its file.
    pub(crate) root: PathBuf,
    /// By path, so a folder comes before what is in it. A candidate's own folder has the empty path.
    pub(crate) items: Vec<Listed>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Listed {
    pub(crate) path: PathBuf,
    pub(crate) shape: Shape,
    pub(crate) inode: u64,
    pub(crate) stamp: Stamp,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Shape {
    Folder,
    File,
    Link,
}

impl Listing {
    pub(crate) fn of(out: &Path, candidate: &Candidate) -> io::Result<Self> {
        let path = out.join(&candidate.path);
        let (root, first) = match (path.parent(), path.file_name()) {
            (Some(parent), Some(name)) if !candidate.is_folder() => (parent.into(), name.into()),
            _ => (path, PathBuf::new()),
        };
        let mut listing = Self { root, items: Vec::new() };
        listing.add(first)?;
        listing.items.sort_by(|a, b| a.path.cmp(&b.path));
        let expected = if candidate.is_folder() { Shape::Folder } else { Shape::File };
        match listing.items.first() {
            Some(first) if first.shape == expected => Ok(listing),
            _ => Err(io::ErrorKind::NotFound.into()),
        }
    }

    fn add(&mut self, path: PathBuf) -> io::Result<()> {
        let local: PathBuf = self.root.join(&path).components().collect();
        let mut metadata = fs::symlink_metadata(&local)?;
        if metadata.is_dir() {
            fs::read_dir(&local)?.try_for_each(|entry| self.add(path.join(entry?.file_name())))?;
            // After its contents, so that its time shows a delete that they may reflect.
            metadata = fs::symlink_metadata(&local)?;
        }
        if self.items.len() >= FILES_MAX {
            return Err(io::Error::other(format!("it has over {FILES_MAX} files")));
        }
        let listed =
            |shape| Listed { path, shape, inode: metadata.ino(), stamp: Stamp::of(&metadata) };
        self.items.extend(shape_of(&metadata).map(listed));
        Ok(())
    }

    pub(crate) fn files(&self) -> impl Iterator<Item = &Listed> {
        self.items.iter().filter(|item| item.shape == Shape::File)
    }

    /// The time of the latest write to any file.
    pub(crate) fn written(&self) -> Option<Mtime> {
        self.files().map(|file| file.stamp.modified).max()
    }

    /// Whether each of its files is in `other`, unchanged.
    pub(crate) fn is_within(&self, other: &Self) -> bool {
        self.files().all(|file| {
            other
                .items
                .binary_search_by(|item| item.path.cmp(&file.path))
                .is_ok_and(|at| other.items[at] == *file)
        })
    }

    /// With `in_order`, the files' times are taken for the order in which the job wrote them.
    pub(crate) fn for_layout(&self, in_order: bool) -> Vec<File> {
        let file = |Listed { path, stamp, .. }: &Listed| {
            let nanos = i128::from(stamp.modified.seconds) * 1_000_000_000
                + i128::from(stamp.modified.nanos);
            Some(File {
                path: path.to_str()?.into(),
                size: stamp.size,
                modified: in_order.then_some(nanos),
            })
        };
        self.files().filter_map(file).collect()
    }

    /// Judges the files as they are under `root`: the listing's own, or a copy's.
    pub(crate) fn judge(
        &self,
        candidate: &Candidate,
        root: &Path,
        in_order: bool,
    ) -> io::Result<Verdict> {
        let open =
            |file: &File| Ok(Box::new(LocalFile::open(&root.join(&file.path))?) as Box<dyn ReadAt>);
        candidate.judge(&self.for_layout(in_order), &open)
    }
}

fn shape_of(metadata: &Metadata) -> Option<Shape> {
    let shapes = [
        (metadata.is_dir(), Shape::Folder),
        (metadata.is_file(), Shape::File),
        (metadata.is_symlink(), Shape::Link),
    ];
    shapes.into_iter().find_map(|(is, shape)| is.then_some(shape))
}

pub(crate) fn record_of(candidate: &Candidate, facts: Facts) -> Checkpoint {
    Checkpoint {
        layout: candidate.layout().into(),
        resumable: facts.resumable,
        path: candidate.path.clone(),
        series: candidate.series(),
        lineage: 1,
        companions: facts.companions,
        metrics: facts.metrics,
    }
}

/// The step and the record of a file or folder that is a whole checkpoint.
pub fn describe(path: &Path) -> Option<(Option<u64>, Checkpoint)> {
    let path = path.canonicalize().ok()?;
    let candidate = Candidate::at(path.file_name()?.to_str()?, path.is_dir())?;
    let listing = Listing::of(path.parent()?, &candidate).ok()?;
    match listing.judge(&candidate, &listing.root, false).ok()? {
        Verdict::Whole(facts) => Some((facts.step, record_of(&candidate, facts))),
        _ => None,
    }
}

/// The role of the chunks of a checkpoint's file.
pub fn role_of(path: &[u8]) -> Role {
    match tender_layouts::holds(&std::ffi::OsStr::from_bytes(path).to_string_lossy()) {
        Holds::Weights => Role::Weights,
        Holds::Optimizer => Role::Optimizer,
        Holds::Other => Role::Other,
    }
}
