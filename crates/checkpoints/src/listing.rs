//! A candidate's files as they are on disk at one moment, and what its layout makes of them.

use std::fs::{self, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tender_codec::{Floats, Outline, ReadAt};
use tender_layouts::{Candidate, Evidence, Facts, File, Form, Holds, Open, Sibling, Verdict};
use tender_pool::{Checkpoint, LocalFile, Mtime, Stamp, on_demand_target};

use crate::records::record_of;
use crate::site::{Site, holds_keys};

/// The most files that a listing may have: far above any framework's checkpoint on one node.
const FILES_MAX: usize = 100_000;
const SIBLING_BYTES_MAX: u64 = 4096;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Listing {
    /// The candidate's folder, or the one that holds its files.
    pub root: PathBuf,
    /// The entries, sorted by path, so a folder comes before what is in it. A candidate's own
    /// folder has the empty path.
    pub items: Vec<ListedFile>,
    pub siblings: Vec<Sibling>,
    /// The files and folders in the candidate that hold keys. They are left out of `items`.
    pub secrets: Vec<PathBuf>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ListedFile {
    pub path: PathBuf,
    pub shape: FileShape,
    pub inode: u64,
    pub stamp: Stamp,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FileShape {
    Folder,
    File,
    Link,
}

/// What is believed beside the files' own bytes.
#[derive(Clone, Copy)]
pub enum Belief {
    Nothing,
    /// The pointers and marks beside the checkpoint. Its times may be those of a copy.
    Siblings,
    /// The pointers and marks, and that a job of at least `world` ranks wrote the checkpoint there
    /// in the order of its times.
    Job {
        world: usize,
    },
}

impl Listing {
    pub fn of(site: &Site, candidate: &Candidate) -> io::Result<Self> {
        let root: PathBuf = site.out.join(candidate.root()).components().collect();
        let mut listing =
            Self { root, items: Vec::new(), siblings: Vec::new(), secrets: Vec::new() };
        // Read the siblings first, so that a pointer never seems to vouch for files older than
        // itself.
        let beside = site.out.join(candidate.parent());
        listing.siblings.extend(
            site.layouts
                .siblings(candidate)
                .into_iter()
                .filter_map(|name| read_sibling(&beside, name)),
        );
        match candidate.form {
            Form::Folder => listing.add(PathBuf::new())?,
            Form::File => listing.add(candidate.name().into())?,
            Form::Files => {
                let names = fs::read_dir(&listing.root)?
                    .flatten()
                    .filter_map(|entry| entry.file_name().into_string().ok());
                names
                    .filter(|name| candidate.owns(name))
                    .try_for_each(|name| listing.add(name.into()))?
            }
        }
        listing.items.sort_by(|a, b| a.path.cmp(&b.path));
        match (candidate.form, listing.items.first().map(|first| first.shape)) {
            (Form::Folder, Some(FileShape::Folder))
            | (Form::File, Some(FileShape::File | FileShape::Link))
            | (Form::Files, Some(_)) => Ok(listing),
            _ => Err(io::ErrorKind::NotFound.into()),
        }
    }

    fn add(&mut self, path: PathBuf) -> io::Result<()> {
        let local: PathBuf = self.root.join(&path).components().collect();
        // The candidate's own folder may be reached by a link.
        let stat = || {
            if path.as_os_str().is_empty() {
                fs::metadata(&local)
            } else {
                fs::symlink_metadata(&local)
            }
        };
        let mut metadata = stat()?;
        // The link stands for a restored file. If its Tender has been killed, that file is not
        // there.
        if metadata.is_symlink() && on_demand_target(&local).is_some() {
            let Ok(file) = fs::metadata(&local) else { return Ok(()) };
            metadata = file;
        }
        if !path.as_os_str().is_empty() && holds_keys(&local, metadata.is_dir()) {
            self.secrets.push(path);
            return Ok(());
        }
        if metadata.is_dir() {
            fs::read_dir(&local)?.try_for_each(|entry| self.add(path.join(entry?.file_name())))?;
            // Stat the folder after its contents, so that its time shows a delete that they may
            // reflect.
            metadata = stat()?;
        }
        if self.items.len() >= FILES_MAX {
            return Err(io::Error::other(format!("it has over {FILES_MAX} files")));
        }
        let listed =
            |shape| ListedFile { path, shape, inode: metadata.ino(), stamp: Stamp::of(&metadata) };
        self.items.extend(shape_of(&metadata).map(listed));
        Ok(())
    }

    pub fn files(&self) -> impl Iterator<Item = &ListedFile> {
        self.items.iter().filter(|item| item.shape == FileShape::File)
    }

    /// The time of the latest write to any file.
    pub fn written(&self) -> Option<Mtime> {
        self.files().map(|file| file.stamp.modified).max()
    }

    /// Whether each of the listed files is in `other`, unchanged.
    pub fn is_within(&self, other: &Self) -> bool {
        self.files().all(|file| other.find(&file.path) == Some(file))
    }

    pub fn find(&self, path: &Path) -> Option<&ListedFile> {
        self.items
            .binary_search_by(|item| item.path.as_path().cmp(path))
            .ok()
            .map(|at| &self.items[at])
    }

    /// The listed files that `before` does not have as they are now.
    pub fn since<'a>(&'a self, before: Option<&'a Self>) -> impl Iterator<Item = &'a ListedFile> {
        self.files()
            .filter(move |file| before.is_none_or(|before| before.find(&file.path) != Some(file)))
    }

    /// The paths in the output folder that make up the candidate.
    pub fn members(&self, candidate: &Candidate) -> Vec<String> {
        let names = self
            .items
            .iter()
            .filter_map(|item| item.path.to_str())
            .filter(|name| !name.contains('/'));
        match candidate.form {
            Form::Files => names
                .map(|name| Path::new(candidate.root()).join(name).to_string_lossy().into())
                .collect(),
            _ => vec![candidate.path.clone()],
        }
    }

    /// The files as a layout takes them. With `in_order`, the files' times are taken for the order
    /// in which the job wrote them.
    pub fn for_layout(&self, in_order: bool) -> Vec<File> {
        let file = |ListedFile { path, stamp, .. }: &ListedFile| {
            let modified = in_order.then(|| nanos_of(stamp.modified));
            Some(File { path: path.to_str()?.into(), size: stamp.size, modified, survey: None })
        };
        self.files().filter_map(file).collect()
    }

    /// Judges the files as they are under `root`: the listing's own, or a copy's.
    pub fn judge(
        &self,
        site: &Site,
        candidate: &Candidate,
        root: &Path,
        belief: Belief,
    ) -> io::Result<Verdict> {
        self.show(candidate, &opener(root), belief, |evidence| site.layouts.judge_saved(evidence))
    }

    /// Judges the files as if no built-in layout knew the candidate.
    pub fn judge_without_layout(&self, site: &Site, candidate: &Candidate) -> io::Result<Verdict> {
        let judge = |evidence: &Evidence<'_>| site.layouts.judge_without_layout(evidence);
        self.show(candidate, &opener(&self.root), Belief::Siblings, judge)
    }

    /// Whether any of the checkpoint's weights is NaN. This reads them all.
    pub fn has_nans(&self, site: &Site, candidate: &Candidate) -> io::Result<bool> {
        const BLOCK_BYTES: u64 = 4 << 20;
        for listed in self.files() {
            if site.layouts.holds(&candidate.path, &listed.path.to_string_lossy())
                == Holds::Optimizer
            {
                continue;
            }
            let file = LocalFile::open(&self.root.join(&listed.path))?;
            let floats = Floats::of(&file, &Outline::of(&file)?.tensors)?;
            for range in floats.ranges() {
                for start in range.clone().step_by(BLOCK_BYTES as usize) {
                    let block =
                        file.read_vec(start, BLOCK_BYTES.min(range.end - start) as usize)?;
                    if floats.count_nonfinite(start, &block).nans > 0 {
                        return Ok(true);
                    }
                }
            }
        }
        Ok(false)
    }

    /// The verdict that names and times give, if they are enough. It reads no file.
    pub fn glance(&self, site: &Site, candidate: &Candidate, belief: Belief) -> Option<Verdict> {
        let refuse = &|_: &File| Err(io::ErrorKind::WouldBlock.into());
        self.show(candidate, refuse, belief, |evidence| site.layouts.judge_saved(evidence)).ok()
    }

    pub(crate) fn show(
        &self,
        candidate: &Candidate,
        open: &Open<'_>,
        belief: Belief,
        judge: impl FnOnce(&Evidence<'_>) -> io::Result<Verdict>,
    ) -> io::Result<Verdict> {
        let world = if let Belief::Job { world } = belief { Some(world) } else { None };
        let timed = |sibling: &Sibling| Sibling {
            modified: world.and(sibling.modified),
            ..sibling.clone()
        };
        let siblings: Vec<_> = self.siblings.iter().map(timed).collect();
        judge(&Evidence {
            candidate,
            files: &self.for_layout(world.is_some()),
            siblings: (!matches!(belief, Belief::Nothing)).then_some(&siblings),
            world: world.unwrap_or(1),
            open,
        })
    }

    /// The record that is stored with the checkpoint.
    pub fn record(&self, candidate: &Candidate, facts: Facts) -> Checkpoint {
        record_of(candidate, facts, self.written().and_then(Mtime::timestamp))
    }
}

pub fn opener(root: &Path) -> impl Fn(&File) -> io::Result<Box<dyn ReadAt>> {
    move |file| Ok(Box::new(LocalFile::open(&root.join(&file.path))?) as Box<dyn ReadAt>)
}

pub fn nanos_of(time: Mtime) -> i128 {
    i128::from(time.seconds) * 1_000_000_000 + i128::from(time.nanos)
}

fn read_sibling(folder: &Path, name: String) -> Option<Sibling> {
    let metadata = fs::metadata(folder.join(&name)).ok().filter(Metadata::is_file)?;
    let mut text = Vec::new();
    fs::File::open(folder.join(&name)).ok()?.take(SIBLING_BYTES_MAX).read_to_end(&mut text).ok()?;
    let modified = Some(nanos_of(Stamp::of(&metadata).modified));
    Some(Sibling { name, text: String::from_utf8_lossy(&text).into(), modified })
}

fn shape_of(metadata: &Metadata) -> Option<FileShape> {
    let shapes = [
        (metadata.is_dir(), FileShape::Folder),
        (metadata.is_file(), FileShape::File),
        (metadata.is_symlink(), FileShape::Link),
    ];
    shapes.into_iter().find_map(|(is, shape)| is.then_some(shape))
}
