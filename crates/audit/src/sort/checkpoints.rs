//! Finding checkpoints, and having `layouts` judge them.

use std::collections::{BTreeMap, HashMap};
use std::io;

use rayon::prelude::*;
use tender_codec::Splice;
use tender_layouts::{
    Candidate, Condition, Facts, File, Form, Holds, Layouts, Open, Sibling, is_tensors, join, strip,
};

use super::{FileGroup, FileKind, Sorting, What, names};
use crate::reach::Allowance;
use crate::{FileId, FolderId, Survey, Tree};

/// With more tensor files than this, a folder is tried in a few places before each is opened.
const FILES_TRIED_MAX: usize = 16;
const ENTRIES_TRIED_MAX: usize = 4096;
const SIBLING_BYTES_MAX: u64 = 4096;

#[derive(Debug)]
pub struct Checkpoint {
    /// The checkpoint's name, with `*` for the rank if it is only some of a folder's files.
    pub name: String,
    pub form: Form,
    /// The folder that holds the checkpoint. `None` if the checkpoint is a whole source.
    pub parent: Option<FolderId>,
    pub condition: Condition,
    pub facts: Facts,
    /// What the checkpoint's name shares with its predecessors' names.
    pub lineage: String,
    /// The files that can go without harm to the weights.
    pub(crate) optimizer_files: Vec<FileId>,
    /// The bytes of optimizer state in files that would have to be rewritten.
    pub(crate) optimizer_inside: Vec<(FileId, u64)>,
}

impl Checkpoint {
    pub(crate) fn is_torn(&self) -> bool {
        matches!(self.condition, Condition::Torn(_))
    }

    /// The checkpoint's sort key within its lineage.
    pub(super) fn place(&self) -> (Option<u64>, Vec<u64>) {
        (self.facts.step, self.candidate().position())
    }

    pub fn candidate(&self) -> Candidate {
        Candidate { path: self.name.clone(), form: self.form }
    }
}

/// An item, and the kind of each of its files.
type SortedItem = (FileGroup, Vec<FileKind>);

struct CheckpointSearch<'a> {
    survey: &'a Survey,
    tree: &'a Tree,
    layouts: &'a Layouts,
    allowance: &'a Allowance,
    sorting: &'a Sorting<'a>,
    /// For each folder, how many folders before it hold tensors. The last element is the total.
    tensors_before: Vec<u32>,
}

pub(super) fn find(
    survey: &Survey,
    layouts: &Layouts,
    allowance: &Allowance,
    sorting: &Sorting<'_>,
) -> Vec<SortedItem> {
    let tree = &survey.tree;
    let has_tensors = |folder| tree.own(folder).any(|id| layouts.may_concern(&tree.name_text(id)));
    let has_tensors: Vec<bool> = tree.all_folders().into_par_iter().map(has_tensors).collect();
    let mut tensors_before = vec![0];
    tensors_before.extend(has_tensors.iter().scan(0, |count, &has| {
        *count += u32::from(has);
        Some(*count)
    }));
    let search = CheckpointSearch { survey, tree, layouts, allowance, sorting, tensors_before };
    let mut level =
        Vec::from_iter(tree.all_folders().filter(|&folder| tree.folder(folder).parent.is_none()));
    let mut found = Vec::new();
    while !level.is_empty() {
        level.retain(|&folder| sorting.is_open(folder));
        let look = |&folder: &FolderId| match search.as_folder(folder) {
            Some(found) => (vec![found], Vec::new()),
            None if has_tensors[folder as usize] => {
                (search.files_in(folder), tree.children(folder).collect())
            }
            None => (Vec::new(), tree.children(folder).collect()),
        };
        let (more, next): (Vec<_>, Vec<_>) = level.par_iter().map(look).unzip();
        found.extend(more.into_iter().flatten());
        level = next.concat();
    }
    found.sort_by_cached_key(|(item, _)| {
        item.checkpoint().map(|own| (own.parent, own.lineage.clone(), own.facts.step))
    });
    let lineages = found.chunk_by(|a, b| a.0.is_related_to(&b.0));
    let is_kept = Vec::from_iter(
        lineages.flat_map(|lineage| std::iter::repeat_n(!is_numbered_data(lineage), lineage.len())),
    );
    found.into_iter().zip(is_kept).filter_map(|(found, is_kept)| is_kept.then_some(found)).collect()
}

/// Whether these items are merely numbered one by one, with no sign of training in their contents
/// or names.
fn is_numbered_data(lineage: &[SortedItem]) -> bool {
    let all = || lineage.iter().filter_map(|(item, _)| item.checkpoint());
    let is_trained = |own: &Checkpoint| {
        own.facts.resumable && (own.condition == Condition::Whole || own.form != Form::File)
            || own.candidate().may_count_by_one()
            || !["", "torch-save", "lightning", "weights"].contains(&&*own.facts.layout)
    };
    let mut pairs = all().zip(all().skip(1)).map(|(a, b)| a.facts.step.zip(b.facts.step));
    pairs.any(|steps| steps.is_some_and(|(a, b)| b - a == 1)) && !all().any(is_trained)
}

impl CheckpointSearch<'_> {
    /// The last two parts of a folder's path. A layout is shown no more, since a job's output
    /// folder could be any of those above.
    fn path_of(&self, folder: FolderId) -> String {
        let above = self.tree.folder(folder).parent.map(|parent| self.tree.folder_name(parent));
        join(above.as_deref().unwrap_or_default(), &self.tree.folder_name(folder))
    }

    fn named(&self, folder: FolderId) -> Option<String> {
        let name = self.tree.folder_name(folder);
        if self.layouts.is_named_folder(&name) {
            Some(name.into())
        } else if self.layouts.0.is_empty() {
            None
        } else {
            Some(self.path_of(folder)).filter(|path| self.layouts.is_named_folder(path))
        }
    }

    fn is_told(&self, folder: FolderId) -> bool {
        let (tree, below) = (self.tree, self.tree.subtree(folder));
        self.tensors_before[below.end as usize] > self.tensors_before[below.start as usize] && {
            let name = tree.folder_name(folder);
            let files = tree.own(folder).take(ENTRIES_TRIED_MAX).map(|id| tree.name_text(id));
            let folders =
                tree.children(folder).take(ENTRIES_TRIED_MAX).map(|child| tree.folder_name(child));
            files.chain(folders).any(|entry| self.layouts.is_telling(&join(&name, &entry)))
        }
    }

    fn as_folder(&self, folder: FolderId) -> Option<SortedItem> {
        let (tree, named) = (self.tree, self.named(folder));
        if named.is_none() && !self.is_told(folder) {
            return None;
        }
        // A run may be named like a checkpoint. Only DeepSpeed puts one such folder inside another.
        let inside = || tree.subtree(folder).skip(1);
        match &Vec::from_iter(inside().filter_map(|below| self.named(below)).take(2))[..] {
            [] => {}
            [only] if only.starts_with("global_step") => {}
            _ => return None,
        }
        let mut lineages =
            Vec::from_iter(self.claims(folder, &[""]).iter().map(|(file, _)| file.lineage("")));
        lineages.sort_unstable();
        if !lineages.windows(2).all(|pair| pair[0] != pair[1] || !has_progress(&pair[0])) {
            return None;
        }
        let candidate = Candidate {
            path: named.clone().unwrap_or_else(|| tree.folder_name(folder).into()),
            form: Form::Folder,
        };
        let found = self.judge(&candidate, folder, self.sorting.free(tree.below(folder)))?;
        let is_whole = found.0.checkpoint()?.condition == Condition::Whole;
        (named.is_some()
            || is_whole
            || !inside().any(|below| self.is_told(below) && !self.is_part_of(&found, below)))
        .then_some(found)
    }

    /// Whether `below` is a part of an Orbax checkpoint. In Orbax and DCP, each part looks like a
    /// checkpoint too.
    fn is_part_of(&self, (item, _): &SortedItem, below: FolderId) -> bool {
        self.tree.folder(below).parent == Some(item.folder)
            && item.checkpoint().is_some_and(|own| own.facts.layout == "orbax")
    }

    fn tensors_in(&self, folder: FolderId) -> impl Iterator<Item = FileId> {
        let is_tensors = |&id: &FileId| {
            !self.tree.file(id).is_link() && self.layouts.may_concern(&self.tree.name_text(id))
        };
        self.tree.own(folder).filter(|&id| self.sorting.is_free(id)).filter(is_tensors)
    }

    /// The checkpoint that a file may be. It is tried below each of `parents`, since a folder's
    /// name can show what its files are.
    fn claim(&self, id: FileId, parents: &[&str]) -> Option<Candidate> {
        parents
            .iter()
            .find_map(|parent| self.layouts.kept_file(&join(parent, &self.tree.name_text(id))))
    }

    fn claims(&self, folder: FolderId, parents: &[&str]) -> Vec<(Candidate, Vec<FileId>)> {
        let mut claims = BTreeMap::new();
        for (candidate, id) in
            self.tensors_in(folder).filter_map(|id| Some((self.claim(id, parents)?, id)))
        {
            claims.entry(candidate.name().to_owned()).or_insert((candidate, Vec::new())).1.push(id);
        }
        claims.into_values().collect()
    }

    fn files_in(&self, folder: FolderId) -> Vec<SortedItem> {
        let (name, tensors) =
            (self.tree.folder_name(folder), Vec::from_iter(self.tensors_in(folder)));
        let is_checkpoint = |id: FileId| {
            let candidate = self.claim(id, &[&name, ""]);
            candidate.is_some_and(|own| {
                own.form != Form::File || self.judge(&own, folder, vec![id]).is_some()
            })
        };
        let count = tensors.len();
        let is_likely = count <= FILES_TRIED_MAX
            || [0, count / 2, count - 1].iter().any(|&at| is_checkpoint(tensors[at]));
        let claims =
            if is_likely { self.claims(folder, &[&name, ""]) } else { self.claims(folder, &["-"]) };
        let judge = |(candidate, files): (Candidate, Vec<FileId>)| match candidate.form {
            Form::Files => {
                let own =
                    self.tree.own(folder).filter(|&id| candidate.owns(&self.tree.name_text(id)));
                self.judge(&candidate, folder, self.sorting.free(own))
            }
            _ => self.judge(&candidate, folder, files),
        };
        let mut found: Vec<SortedItem> = claims.into_par_iter().filter_map(judge).collect();
        // A file that is part of a larger save is no checkpoint of its own.
        found.sort_by_key(|(item, _)| std::cmp::Reverse(item.files.len()));
        let mut taken = std::collections::HashSet::new();
        found.retain(|(item, _)| {
            let is_apart = !item.files.iter().any(|id| taken.contains(id));
            taken.extend(item.files.iter().copied().filter(|_| is_apart));
            is_apart
        });
        found
    }

    fn judge(&self, candidate: &Candidate, root: FolderId, ids: Vec<FileId>) -> Option<SortedItem> {
        let tree = self.tree;
        let path_of = |id| String::from_utf8_lossy(&tree.path_from(root, id)).into_owned();
        let regular = Vec::from_iter(ids.iter().copied().filter(|&id| !tree.file(id).is_link()));
        let file = |&id: &FileId| File {
            path: path_of(id),
            size: tree.file(id).size,
            modified: None,
            survey: None,
        };
        let files = Vec::from_iter(regular.iter().map(file));
        let by_path: HashMap<&str, FileId> =
            files.iter().map(|file| &file.path[..]).zip(regular.iter().copied()).collect();
        let open = |file: &File| {
            self.survey
                .open(*by_path.get(&file.path[..]).ok_or(io::ErrorKind::NotFound)?, self.allowance)
        };
        let is_folder = candidate.form == Form::Folder;
        let parent = if is_folder { tree.folder(root).parent } else { Some(root) };
        let siblings = parent.map(|parent| self.siblings(candidate, parent)).unwrap_or_default();
        if files.is_empty() {
            return None;
        }
        let (mut condition, facts) =
            self.layouts.judge_kept(candidate, &files, &siblings, &open)?;
        if let Condition::Torn(reason) = &condition {
            let is_unread = tree
                .subtree(root)
                .take(if is_folder { usize::MAX } else { 1 })
                .any(|below| tree.folder(below).is_unread);
            let doubt = (regular.len() < ids.len()).then_some("some of its files are links");
            if let Some(doubt) = doubt.or(is_unread.then_some("some of it could not be listed")) {
                condition = Condition::Unknown(format!("{reason}, but {doubt}"));
            }
        }
        let (name, form, lineage) =
            (candidate.name().into(), candidate.form, candidate.lineage(&facts.layout));
        let (optimizer_files, optimizer_inside) = Default::default();
        let mut checkpoint = Checkpoint {
            name,
            form,
            parent,
            condition,
            facts,
            lineage,
            optimizer_files,
            optimizer_inside,
        };
        if checkpoint.facts.resumable && !checkpoint.is_torn() {
            find_optimizer(&mut checkpoint, &files, &regular, &open);
        }
        let largest = files.iter().map(|file| file.size).max().unwrap_or(0);
        let holds = |path: &str| self.layouts.holds(&candidate.path, path);
        let is_plain = checkpoint.condition == Condition::Whole
            && files.iter().all(|file| holds(&file.path) != Holds::Weights)
            && (!checkpoint.facts.resumable || !checkpoint.optimizer_files.is_empty());
        let kind = |&id: &FileId| match holds(&path_of(id)) {
            _ if checkpoint.optimizer_inside.binary_search_by_key(&id, |(id, _)| *id).is_ok() => {
                FileKind::Weights
            }
            _ if checkpoint.optimizer_files.binary_search(&id).is_ok() => FileKind::Optimizer,
            Holds::Optimizer => FileKind::Optimizer,
            Holds::Weights => FileKind::Weights,
            Holds::Other
                if is_plain
                    && is_tensors(&tree.name_text(id))
                    && tree.file(id).size >= largest / 10 =>
            {
                FileKind::Weights
            }
            Holds::Other => FileKind::Checkpoint,
        };
        let kinds = ids.iter().map(kind).collect();
        let name = match candidate.form {
            Form::Folder => None,
            Form::File => Some(tree.name(ids[0]).into()),
            Form::Files => Some(candidate.name().into()),
        };
        let mut run = parent.unwrap_or(root);
        while let Some(above) =
            tree.folder(run).parent.filter(|_| names::is_for_checkpoints(&tree.folder_name(run)))
        {
            run = above;
        }
        Some((
            FileGroup {
                what: What::Checkpoint(checkpoint.into()),
                folder: root,
                name,
                files: ids,
                run: Some(run),
            },
            kinds,
        ))
    }

    /// The files beside a candidate that its layout asks for. An unreadable file still counts,
    /// since for some, existing is enough.
    fn siblings(&self, candidate: &Candidate, parent: FolderId) -> Vec<Sibling> {
        let sibling = |name: String| {
            let id = self.tree.find(parent, name.as_bytes())?;
            let size = self.tree.file(id).size.min(SIBLING_BYTES_MAX) as usize;
            let text = self
                .survey
                .open(id, self.allowance)
                .and_then(|file| file.read_vec(0, size))
                .unwrap_or_default();
            Some(Sibling { name, text: String::from_utf8_lossy(&text).into(), modified: None })
        };
        self.layouts.siblings(candidate).into_iter().filter_map(sibling).collect()
    }
}

/// Finds the optimizer state that `tidy` would strip. Where files cannot be read, it goes by their
/// names.
fn find_optimizer(checkpoint: &mut Checkpoint, files: &[File], ids: &[FileId], open: &Open<'_>) {
    let Ok(Ok(stripping)) = strip(files, open).or_else(|_| strip(files, &|_| Ok(Box::new([]))))
    else {
        return;
    };
    // A shard cannot go while its index still names it.
    let is_indexed = stripping.rewritten.keys().any(|path| path.ends_with(".metadata"));
    for (file, &id) in files.iter().zip(ids) {
        match stripping.rewritten.get(&file.path) {
            Some(splices) => checkpoint
                .optimizer_inside
                .push((id, file.size.saturating_sub(splices.iter().map(Splice::size).sum()))),
            None if !stripping.drops(&file.path) => {}
            None if is_indexed && file.path.ends_with(".distcp") => {
                checkpoint.optimizer_inside.push((id, file.size))
            }
            None => checkpoint.optimizer_files.push(id),
        }
    }
}

/// Whether a lineage's names count steps, and not the parts of one save, as `optimizer_1.bin` does.
fn has_progress(lineage: &str) -> bool {
    ["step", "epoch", "iter", "ckpt", "checkpoint"]
        .iter()
        .any(|word| lineage.to_lowercase().contains(word))
}
