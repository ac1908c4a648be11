//! Evaluation output, samples and logs that have outlived their use.

use std::collections::BTreeMap;

use tender_policy::show_duration;

use super::{Claims, FindingEntry, Waste};
use crate::sort::artifact_folder_around;
use crate::{FileId, FileKind};

impl Claims<'_> {
    pub(super) fn claim_artifacts(&mut self) {
        let (survey, tree, kept_for) = (self.survey, self.tree, self.rules.keep_artifacts);
        let mut folders = BTreeMap::<_, Vec<FileId>>::new();
        for folder in tree.all_folders() {
            let is_old = |&id: &FileId| {
                let file = tree.file(id);
                matches!(survey.kinds[id as usize], FileKind::Artifact | FileKind::Logs)
                    && file.modified != 0
                    && self.age_of(file.modified.max(file.used)) >= kept_for
                    && !survey.secrets.contains(&id)
            };
            let mut old = tree.own(folder).filter(is_old).peekable();
            if old.peek().is_some()
                && let Some(top) = artifact_folder_around(tree, folder)
            {
                folders.entry(top).or_default().extend(old);
            }
        }
        for (folder, files) in folders {
            if !tree.is_linked_within(&files, tree.range_below(folder)) {
                let all = tree.below(folder).count();
                let reason = format!(
                    "{} of its {all} files were not written or read for {}",
                    files.len(),
                    show_duration(kept_for)
                );
                let entry = self.delete(tree.shown_folder(folder), &files, reason);
                self.add(Waste::Artifacts, FindingEntry { is_estimated: true, ..entry });
            }
        }
    }
}
