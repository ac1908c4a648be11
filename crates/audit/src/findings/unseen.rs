//! What a bucket bills for and does not show: older versions, deleted objects and unfinished uploads.

use std::collections::BTreeMap;

use jiff::SignedDuration;
use tender_storage::ObjectState;

use super::{Claims, FindingEntry, Waste};
use crate::{FileGroup, FileId, SourceKind};

/// A run that has missed this many saves has stopped.
const SAVES_MISSED_MAX: u32 = 3;

impl Claims<'_> {
    pub(super) fn claim_unseen(&mut self) {
        let (tree, mut unseen) = (self.tree, BTreeMap::<_, Vec<FileId>>::new());
        for (file, id) in tree.files.iter().zip(0..).filter(|(file, _)| !file.is_current()) {
            unseen.entry((tree.source_of(file.folder), file.standing)).or_default().push(id);
        }
        for (&(source, standing), files) in &unseen {
            let (waste, reason) = match standing {
                ObjectState::SoftDeleted => (
                    Waste::SoftDeleted,
                    "deleted objects are billed until the bucket's policy lets them go",
                ),
                ObjectState::Unfinished => {
                    (Waste::Unfinished, "the parts of an upload are billed until it is aborted")
                }
                _ => (
                    Waste::Noncurrent,
                    "what was overwritten or deleted is billed until a rule expires it",
                ),
            };
            let entry =
                self.delete(self.survey.sources[source].label().into(), files, reason.into());
            self.add(waste, FindingEntry { to_delete: Vec::new(), ..entry });
        }
        let Some(window) = self.rules.soft_delete else { return };
        let listed = tree.files.iter().map(|file| file.modified).max().unwrap_or(0);
        for lineage in self.survey.items.chunk_by(FileGroup::is_related_to) {
            let source = tree.source_of(lineage[0].folder);
            if self.survey.sources[source].format != SourceKind::Folder
                && !unseen.contains_key(&(source, ObjectState::SoftDeleted))
            {
                self.infer_deleted(lineage, window, listed);
            }
        }
    }

    /// Infers what soft delete holds of a lineage. A run that keeps its last few checkpoints
    /// deletes one with each save.
    fn infer_deleted(
        &mut self,
        lineage: &[FileGroup],
        window: SignedDuration,
        listed: u32,
    ) -> Option<()> {
        let mark = |item: &FileGroup| {
            let step = item.checkpoint().filter(|own| !own.is_torn())?.facts.step?;
            Some((
                step,
                self.tree.newest(&item.files),
                item.files.iter().map(|&id| self.tree.held(id)).sum::<u64>(),
            ))
        };
        let marks = Vec::from_iter(lineage.iter().filter_map(mark));
        let [.., (step_before, time_before, _), (step, time, bytes)] = marks[..] else {
            return None;
        };
        let (stride, pace) = (step.checked_sub(step_before)?, time.checked_sub(time_before)?);
        if stride == 0 || pace == 0 || (listed - time) / pace >= SAVES_MISSED_MAX {
            return None;
        }
        let in_window = u64::try_from(window.as_secs()).ok()? / u64::from(pace);
        let gone = (step / stride).saturating_sub(marks.len() as u64);
        let (count, newest) = (in_window.min(gone), lineage.last()?);
        let at = usize::from(self.tree.file(*newest.files.first()?).tier);
        let (tier, bytes) = (&self.survey.tiers[at], bytes.saturating_mul(count));
        if count == 0 {
            return None;
        }
        let sum = tier.sum(0, bytes, tier.marginal.of(bytes));
        self.source = tier.source;
        self.findings.unlisted.push((at, sum));
        let reason = format!(
            "it deletes a checkpoint with each save, and {count} of those are within the window"
        );
        self.add(
            Waste::SoftDeleted,
            FindingEntry {
                path: self.tree.shown_folder(newest.run?),
                sum,
                reason,
                is_estimated: true,
                ..FindingEntry::default()
            },
        );
        Some(())
    }
}
