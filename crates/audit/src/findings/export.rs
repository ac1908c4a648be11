//! The paths to delete, in an order that is safe to stop in.

use std::collections::{BTreeSet, HashMap};

use super::{Findings, Waste};
use crate::{SourceKind, Survey};

impl Findings {
    pub fn paths_to_move(&self, survey: &Survey) -> Vec<Vec<u8>> {
        self.to_move.iter().cloned().flatten().map(|id| rooted(survey.tree.full_path(id))).collect()
    }

    /// The paths to delete, in order. Each entry's small files, its markers, come first, so what an
    /// interrupted delete leaves does not look whole. Folders that are then empty come last,
    /// deepest first, ending in `/`.
    pub fn paths_to_delete(&self, survey: &Survey, wastes: &[Waste]) -> Vec<Vec<u8>> {
        let (tree, mut files) = (&survey.tree, Vec::new());
        for entry in self
            .found
            .iter()
            .filter(|finding| wastes.contains(&finding.waste))
            .flat_map(|finding| &finding.entries)
        {
            let start = files.len();
            files.extend(&entry.to_delete);
            files[start..].sort_by_key(|&id| tree.file(id).size);
        }
        let going = BTreeSet::from_iter(files.iter().copied());
        let (mut emptied, mut known) = (BTreeSet::new(), HashMap::new());
        for folder in BTreeSet::from_iter(files.iter().map(|&id| tree.file(id).folder)) {
            let above = std::iter::successors(Some(folder), |&folder| tree.folder(folder).parent);
            let is_emptied = |&folder: &_| {
                *known.entry(folder).or_insert_with(|| {
                    tree.folder(folder).parent.is_some()
                        && tree.below(folder).all(|id| going.contains(&id))
                        && tree.subtree(folder).all(|below| !tree.folder(below).is_unread)
                })
            };
            if survey.sources[tree.source_of(folder)].format == SourceKind::Folder
                && !emptied.contains(&folder)
            {
                emptied.extend(
                    above
                        .take_while(is_emptied)
                        .last()
                        .into_iter()
                        .flat_map(|top| tree.subtree(top)),
                );
            }
        }
        let folders = emptied.into_iter().rev().map(|folder| tree.full_folder(folder));
        files.into_iter().map(|id| tree.full_path(id)).chain(folders).map(rooted).collect()
    }
}

/// Puts `./` before a path that starts with `-`, so that it is not taken for an option.
fn rooted(path: Vec<u8>) -> Vec<u8> {
    if path.starts_with(b"-") { [b"./", &path[..]].concat() } else { path }
}
