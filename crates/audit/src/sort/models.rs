//! Models: a folder with a configuration beside weights, or one file of weights.

use std::collections::BTreeMap;

use tender_layouts::shard_in;

use super::{FileKind, Sorting, What, names};
use crate::FolderId;

/// More files of weights than this, with no configuration, are features.
const LOOSE_MAX: usize = 64;

impl Sorting<'_> {
    pub(super) fn take_models(&mut self) {
        let tree = self.tree;
        for folder in tree.all_folders() {
            if self.is_open(folder)
                && tree.find(folder, b"model_index.json").is_some()
                && !self.has_landmark(folder)
            {
                self.take_folder(What::Model, FileKind::Model, folder);
                self.landmarks.insert(folder);
            }
        }
        // Go from the bottom, so that a model inside another's folder is one of its own.
        for folder in tree.all_folders().rev() {
            if self.is_open(folder) && !self.runs.contains(&folder) {
                self.take_models_in(folder);
            }
        }
    }

    fn take_models_in(&mut self, folder: FolderId) {
        let tree = self.tree;
        let weights =
            self.free(tree.own(folder).filter(|&id| names::is_weights(&tree.name_text(id))));
        if weights.is_empty() {
            return;
        }
        if tree.own(folder).any(|id| names::is_config(&tree.name_text(id)))
            && !self.is_project(folder)
        {
            let parts = tree.children(folder).filter(|&child| {
                !self.has_landmark(child) && !names::is_shelf(&tree.folder_name(child))
            });
            let files =
                self.free(tree.own(folder).chain(parts.flat_map(|child| tree.below(child))));
            self.take(What::Model, FileKind::Model, folder, None, files);
        } else if weights.len() <= LOOSE_MAX && self.run_around(folder).is_none() {
            let mut models = BTreeMap::<Vec<u8>, Vec<_>>::new();
            for id in weights.into_iter().filter(|&id| !tree.file(id).is_link()) {
                let pattern = shard_in(&tree.name_text(id)).map(|shard| shard.pattern.into());
                models.entry(pattern.unwrap_or_else(|| tree.name(id).into())).or_default().push(id);
            }
            for (name, files) in models {
                self.take(What::Model, FileKind::Model, folder, Some(name), files);
            }
        } else {
            return;
        }
        self.landmarks.insert(folder);
    }
}
