//! Datasets: the highest folders that hold little but data.

use rayon::prelude::*;
use tender_layouts::is_by_product;

use super::{FileKind, Sorting, What, names};
use crate::FolderId;

/// The smallest dataset. Anything smaller is a project's settings and notes.
const BYTES_MIN: u64 = 64 << 10;
/// A folder with more parts than this is one dataset, by class or by date.
const PARTS_MAX: usize = 64;

/// What a folder holds, counting only the files that no item has taken.
#[derive(Clone, Copy, Default)]
struct Mix {
    bytes: u64,
    data: u64,
    arrays: u64,
    /// Folders that are named for something derived.
    derived: u32,
    /// Folders that are the top of some artifacts.
    artifacts: u32,
    code: u32,
}

impl Mix {
    fn is_data(&self) -> bool {
        self.data >= BYTES_MIN && self.data >= self.bytes - self.bytes / 10
    }
}

impl Sorting<'_> {
    pub(super) fn take_datasets(&mut self) {
        let tree = self.tree;
        let own: Vec<Mix> =
            tree.all_folders().into_par_iter().map(|folder| self.mix_in(folder)).collect();
        let mut below = own.clone();
        for folder in tree.all_folders().rev() {
            if let Some(parent) = tree.folder(folder).parent {
                let (mix, sum) = (below[folder as usize], &mut below[parent as usize]);
                sum.bytes += mix.bytes;
                sum.data += mix.data;
                sum.arrays += mix.arrays;
                sum.derived += mix.derived;
                sum.artifacts += mix.artifacts;
                sum.code += mix.code;
            }
        }
        for folder in tree.all_folders() {
            let (own, below) = (own[folder as usize], below[folder as usize]);
            if !self.is_open(folder) || below.data == 0 {
                continue;
            }
            let sort = |mix: Mix| {
                let is_named = own.derived > 0
                    || names::is_derived(&String::from_utf8_lossy(tree.folder_path(folder)));
                if names::artifact_folder_around(tree, folder).is_some() {
                    (What::Artifacts, FileKind::Artifact)
                } else if is_named || mix.arrays > mix.data / 2 {
                    (What::Derived, FileKind::Derived)
                } else {
                    (What::Dataset, FileKind::Dataset)
                }
            };
            if below.is_data()
                && !self.has_landmark(folder)
                && !self.holds_several(folder, own, below)
            {
                let (what, kind) = sort(below);
                self.take_folder(what, kind, folder);
            } else if own.is_data() && !self.runs.contains(&folder) {
                let (what, kind) = sort(own);
                self.take(
                    what,
                    kind,
                    folder,
                    None,
                    self.free(tree.own(folder).filter(|&id| !names::is_code(&tree.name_text(id)))),
                );
            }
        }
    }

    fn mix_in(&self, folder: FolderId) -> Mix {
        let tree = self.tree;
        let mut mix =
            Mix { derived: names::is_derived(&tree.folder_name(folder)).into(), ..Mix::default() };
        mix.artifacts = (tender_policy::is_artifact_folder(&tree.folder_name(folder))
            && names::artifact_folder_around(tree, folder) == Some(folder))
        .into();
        let (is_runs, holds_logs) =
            (self.run_around(folder).is_some(), names::holds_logs(tree.folder_path(folder)));
        let is_shelved = is_runs
            && String::from_utf8_lossy(tree.folder_path(folder)).split('/').any(names::is_shelf);
        for id in tree.own(folder).filter(|&id| self.is_free(id)) {
            let (name, size) = (tree.name_text(id), tree.allocated(id));
            mix.bytes += size;
            mix.code += u32::from(names::is_code(&name));
            let is_output =
                is_runs && !is_shelved && (is_by_product(&name) || names::is_weights(&name));
            if names::is_data(&name) && !holds_logs && !is_output {
                mix.data += size;
                mix.arrays += if names::is_array(&name) { size } else { 0 };
            }
        }
        mix
    }

    fn holds_several(&self, folder: FolderId, own: Mix, below: Mix) -> bool {
        let (tree, parts) = (self.tree, self.tree.children(folder).take(PARTS_MAX + 1));
        let is_shelf =
            tree.folder(folder).parent.is_none() || names::is_shelf(&tree.folder_name(folder));
        match parts.clone().count() {
            // A project, whose code is not to be stored or removed with its data.
            _ if below.code > 0 => true,
            _ if below.artifacts > own.artifacts => true,
            _ if own.artifacts > 0 => false,
            count if count == 0 || count > PARTS_MAX => false,
            _ if own.derived == 0 && below.derived > 0 => true,
            _ if parts.clone().any(|part| names::is_split(&tree.folder_name(part))) => false,
            count => (is_shelf || count == 1 && own.bytes == 0) && own.data < below.data,
        }
    }
}
