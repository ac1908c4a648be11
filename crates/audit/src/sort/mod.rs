//! Dividing a tree into items, and giving each file a kind.
//!
//! Each step takes files that no earlier one has: folders that a tool owns, checkpoints, models,
//! datasets, and then what is left.

mod checkpoints;
mod datasets;
mod models;
mod names;
mod neighbours;
mod owned;

use std::collections::{BTreeMap, BTreeSet};

pub use checkpoints::Checkpoint;
pub(crate) use names::artifact_folder_around;
use tender_layouts::{Condition, Form, Layouts, is_by_product};
use tender_storage::ObjectState;

use crate::reach::Allowance;
use crate::{FileId, FolderId, Survey, Tree};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum FileKind {
    Dataset,
    Derived,
    Weights,
    Optimizer,
    /// The rest of a checkpoint, and files whose weights cannot be told from their optimizer state.
    Checkpoint,
    Model,
    HubCache,
    Cache,
    Logs,
    /// Evaluation output, samples and the like.
    Artifact,
    Pool,
    Other,
    Noncurrent,
    SoftDeleted,
    Unfinished,
}

impl FileKind {
    pub const ALL: [Self; 15] = {
        use FileKind::*;
        [
            Dataset,
            Derived,
            Weights,
            Optimizer,
            Checkpoint,
            Model,
            HubCache,
            Cache,
            Logs,
            Artifact,
            Pool,
            Other,
            Noncurrent,
            SoftDeleted,
            Unfinished,
        ]
    };
}

/// Files that belong together.
#[derive(Debug)]
pub struct FileGroup {
    pub what: What,
    /// The folder that all the group's files are below.
    pub folder: FolderId,
    /// The group's name. `None` if it is named by its folder.
    pub name: Option<Vec<u8>>,
    /// The group's files, in ascending order.
    pub files: Vec<FileId>,
    /// The folder of the run that the group is part of.
    pub run: Option<FolderId>,
}

#[derive(Debug)]
pub enum What {
    Checkpoint(Box<Checkpoint>),
    /// The rest of a run's folder.
    Output,
    Model,
    Dataset,
    Derived,
    Artifacts,
    HubCache,
    /// A cache, with the name of the tool that rebuilds it.
    Cache(&'static str),
    Pool,
    Other,
}

impl FileGroup {
    pub fn checkpoint(&self) -> Option<&Checkpoint> {
        match &self.what {
            What::Checkpoint(checkpoint) => Some(checkpoint),
            _ => None,
        }
    }

    /// The group's path, including its source's root.
    pub fn path(&self, tree: &Tree) -> Vec<u8> {
        match &self.name {
            Some(name) => [&tree.full_folder(self.folder), &name[..]].concat(),
            None => tree.shown_folder(self.folder),
        }
    }

    /// The group's path from its source's root. A folder's path ends in `/`, unless it is that
    /// root.
    pub fn path_in_source(&self, tree: &Tree) -> Vec<u8> {
        [tree.folder_path(self.folder), self.name.as_deref().unwrap_or_default()].concat()
    }

    /// Whether a symbolic link leads to the group, or into it.
    pub(crate) fn is_linked(&self, tree: &Tree) -> bool {
        let span = match (&self.name, self.files.first(), self.files.last()) {
            (Some(_), Some(&first), Some(&last)) => first..last + 1,
            _ => tree.range_below(self.folder),
        };
        tree.is_linked_within(&self.files, span)
    }

    /// Whether `adopt` stores this group.
    pub fn is_adopted(&self) -> bool {
        match &self.what {
            What::Checkpoint(checkpoint) => checkpoint.condition == Condition::Whole,
            what => matches!(
                what,
                What::Output | What::Model | What::Dataset | What::Derived | What::Artifacts
            ),
        }
    }

    /// Whether the two groups are checkpoints of one lineage.
    pub fn is_related_to(&self, other: &Self) -> bool {
        let pair = self.checkpoint().zip(other.checkpoint());
        pair.is_some_and(|(a, b)| (a.parent, &a.lineage) == (b.parent, &b.lineage))
    }
}

struct Sorting<'a> {
    tree: &'a Tree,
    secrets: &'a BTreeSet<FileId>,
    items: Vec<FileGroup>,
    /// The kind of each file. `None` until an item takes the file.
    kinds: Vec<Option<FileKind>>,
    /// By folder: whether all that is below it has been taken.
    closed: Vec<bool>,
    /// The folders that hold checkpoints, and no other such folder.
    runs: BTreeSet<FolderId>,
    /// The folders that hold a checkpoint or a model, or are one.
    landmarks: BTreeSet<FolderId>,
}

pub(crate) fn sort(
    survey: &Survey,
    layouts: &Layouts,
    allowance: &Allowance,
) -> (Vec<FileGroup>, Vec<FileKind>) {
    let Survey { tree, secrets, .. } = survey;
    let kinds = tree.files.iter().map(|file| match file.standing {
        ObjectState::Current => None,
        ObjectState::Noncurrent => Some(FileKind::Noncurrent),
        ObjectState::SoftDeleted => Some(FileKind::SoftDeleted),
        ObjectState::Unfinished => Some(FileKind::Unfinished),
    });
    let (items, runs, landmarks) = Default::default();
    let mut sorting = Sorting {
        tree,
        secrets,
        items,
        kinds: kinds.collect(),
        closed: vec![false; tree.folders.len()],
        runs,
        landmarks,
    };
    sorting.take_owned();
    for (mut item, kinds) in checkpoints::find(survey, layouts, allowance, &sorting) {
        for (&id, kind) in item.files.iter().zip(kinds).filter(|(id, _)| !secrets.contains(id)) {
            sorting.kinds[id as usize] = Some(kind);
        }
        item.files.retain(|id| !secrets.contains(id));
        if item.files.is_empty() {
            continue;
        }
        if item.checkpoint().is_some_and(|checkpoint| checkpoint.form == Form::Folder) {
            sorting.close(item.folder);
        }
        sorting.landmarks.insert(item.folder);
        sorting.items.push(item);
    }
    let runs = BTreeSet::from_iter(sorting.items.iter().filter_map(|item| item.run));
    let is_innermost = |&&run: &&FolderId| runs.range(tree.subtree(run)).nth(1).is_none();
    sorting.runs = runs.iter().filter(is_innermost).copied().collect();
    sorting.take_models();
    sorting.take_datasets();
    sorting.take_rest();
    let Sorting { mut items, kinds, .. } = sorting;
    neighbours::find_cut_off(tree, &mut items, &kinds);
    items.sort_by_cached_key(|item| {
        let place = item.checkpoint().map(|own| (own.parent, own.lineage.clone(), own.place()));
        let is_last = matches!(item.what, What::Output);
        (
            item.run,
            is_last,
            place.is_none(),
            place,
            tree.newest(&item.files),
            item.files.first().copied(),
        )
    });
    items
        .chunk_by_mut(FileGroup::is_related_to)
        .for_each(|lineage| neighbours::doubt_the_short(tree, lineage));
    (items, kinds.into_iter().map(|kind| kind.unwrap_or(FileKind::Other)).collect())
}

impl Sorting<'_> {
    fn is_free(&self, id: FileId) -> bool {
        self.kinds[id as usize].is_none()
    }

    fn free(&self, files: impl Iterator<Item = FileId>) -> Vec<FileId> {
        files.filter(|&id| self.is_free(id)).collect()
    }

    fn close(&mut self, folder: FolderId) {
        self.tree.subtree(folder).for_each(|below| self.closed[below as usize] = true);
    }

    fn is_open(&self, folder: FolderId) -> bool {
        !self.closed[folder as usize]
    }

    fn run_around(&self, folder: FolderId) -> Option<FolderId> {
        self.runs
            .range(..=folder)
            .next_back()
            .copied()
            .filter(|&run| self.tree.subtree(run).contains(&folder))
    }

    fn is_project(&self, folder: FolderId) -> bool {
        names::PROJECTS.iter().any(|name| self.tree.find(folder, name.as_bytes()).is_some())
    }

    /// Whether a run's folder can count as its output. A project or home folder holds more than the
    /// run.
    fn has_output(&self, run: FolderId) -> bool {
        let is_telling = |child| [".git", ".ssh"].contains(&&*self.tree.folder_name(child));
        !self.is_project(run) && !self.tree.children(run).any(is_telling)
    }

    fn has_landmark(&self, folder: FolderId) -> bool {
        self.landmarks.range(self.tree.subtree(folder)).next().is_some()
    }

    fn take(
        &mut self,
        what: What,
        kind: FileKind,
        folder: FolderId,
        name: Option<Vec<u8>>,
        mut files: Vec<FileId>,
    ) {
        if matches!(what, What::Model | What::Dataset | What::Derived | What::Artifacts) {
            files.retain(|id| !self.secrets.contains(id));
        }
        files.iter().for_each(|&id| self.kinds[id as usize] = Some(kind));
        if !files.is_empty() {
            self.items.push(FileGroup { what, folder, name, files, run: self.run_around(folder) });
        }
    }

    fn take_folder(&mut self, what: What, kind: FileKind, folder: FolderId) {
        self.take(what, kind, folder, None, self.free(self.tree.below(folder)));
        self.close(folder);
    }

    /// Makes items of the remaining files: one for each run, and one for each folder at the top of
    /// a source.
    fn take_rest(&mut self) {
        let (tree, mut rest, mut top) = (self.tree, BTreeMap::<_, Vec<FileId>>::new(), 0);
        let runs =
            BTreeSet::from_iter(self.runs.iter().copied().filter(|&run| self.has_output(run)));
        for folder in tree.all_folders() {
            if tree.folder(folder).parent.is_none_or(|parent| tree.folder(parent).parent.is_none())
            {
                top = folder;
            }
            let files = self.free(tree.own(folder));
            if files.is_empty() {
                continue;
            }
            let (run, holds_logs) =
                (self.run_around(folder), names::holds_logs(tree.folder_path(folder)));
            let holds_artifacts = artifact_folder_around(tree, folder).is_some();
            for &id in &files {
                let name = tree.name_text(id);
                self.kinds[id as usize] = Some(if names::is_weights(&name) {
                    FileKind::Model
                } else if holds_artifacts && names::is_code(&name) {
                    FileKind::Other
                } else if holds_logs || names::is_log(&name) {
                    FileKind::Logs
                } else if holds_artifacts && names::is_data(&name) {
                    FileKind::Artifact
                } else if run.is_some() && is_by_product(&name) {
                    FileKind::Logs
                } else {
                    FileKind::Other
                });
            }
            let run = run.filter(|run| runs.contains(run));
            for id in files {
                let is_output =
                    |_: &_| !self.secrets.contains(&id) && !names::is_code(&tree.name_text(id));
                let run = run.filter(is_output);
                rest.entry((run.unwrap_or(top), run)).or_default().push(id);
            }
        }
        self.items.extend(rest.into_iter().map(|((folder, run), files)| FileGroup {
            what: if run.is_some() { What::Output } else { What::Other },
            folder,
            name: None,
            files,
            run,
        }));
    }
}
