//! The older checkpoints that a job shows it still wants, by pointing to them or by keeping them
//! for their scores. Each save records them, so that a resume restores them and rules keep them.

use std::collections::BTreeSet;
use std::path::Path;

use tender_checkpoints::Pointers;
use tender_layouts::{Candidate, Form};
use tender_saves::{History, TopK, scored_series};

#[derive(Default)]
pub(crate) struct Wanted {
    pub(crate) pointers: Pointers,
    /// The paths of the checkpoints that are on the disk.
    pub(crate) on_disk: BTreeSet<String>,
    /// The single files among them that are named for a score.
    scored: BTreeSet<String>,
    top_k: TopK,
}

impl Wanted {
    /// Starts from what the run's earlier attempts learnt.
    pub(crate) fn after(history: &History) -> Self {
        let mut top_k = TopK::default();
        history.members.iter().for_each(|member| top_k.recall(&member.targets));
        Self { top_k, ..Self::default() }
    }

    /// Records that a checkpoint is on the disk. Returns whether that is news.
    pub(crate) fn note_checkpoint(&mut self, candidate: &Candidate) -> bool {
        let is_new = self.on_disk.insert(candidate.path.clone());
        if is_new && candidate.form == Form::File && scored_series(&candidate.path).is_some() {
            self.scored.insert(candidate.path.clone());
        }
        is_new
    }

    /// Records that the job has deleted or moved a checkpoint or a pointer.
    pub(crate) fn note_gone(&mut self, out: &Path, candidate: &Candidate) {
        self.scored.remove(&candidate.path);
        if self.on_disk.remove(&candidate.path) {
            self.top_k.note_deleted(candidate);
        }
        self.pointers.read(out, &candidate.path);
    }

    /// Whether the file at this path names a checkpoint that is on the disk.
    pub(crate) fn is_pointer(&self, path: &str) -> bool {
        !self.pointers.targets_of(path, &self.on_disk).is_empty()
    }

    /// The paths of the checkpoints that belong with a save at `path`, in order.
    pub(crate) fn beside(&mut self, out: &Path, path: &str) -> Vec<String> {
        // The watcher finds deletions only every few seconds, and a job deletes as it saves.
        for path in Vec::from_iter(self.scored.extract_if(.., |own| !out.join(own).exists())) {
            self.note_gone(out, &Candidate { path, form: Form::File });
        }
        let mut paths = BTreeSet::from_iter(self.pointers.targets_beside(path, &self.on_disk));
        paths.extend(self.top_k.kept_beside(path, &self.on_disk));
        paths.into_iter().collect()
    }
}
