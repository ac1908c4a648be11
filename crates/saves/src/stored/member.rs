//! What is known of one stored checkpoint.

use tender_layouts::Candidate;

use crate::numbering::Numbering;

/// One stored checkpoint, or one twin of it.
#[derive(Debug, Clone)]
pub struct Member {
    pub candidate: Candidate,
    pub layout: String,
    pub step: Option<u64>,
    /// The attempt that stored the checkpoint. `None` if no job did.
    pub attempt: Option<u32>,
    /// Whether `adopt` took the checkpoint from the folder of an earlier job.
    pub is_adopted: bool,
    /// When the checkpoint was written, in nanoseconds.
    pub written: Option<i128>,
    /// How many versions the checkpoint's name had had by then, itself included.
    pub ordinal: u64,
    pub lineage: u32,
    /// Whether the lineage began from nothing, so that no earlier checkpoint is any part of it.
    pub is_afresh: bool,
    pub is_resumable: bool,
    /// False once the checkpoint is in the trash, or stripped.
    pub is_intact: bool,
    /// How many of the checkpoint's weights are NaN, if they could be read.
    pub nans: Option<u64>,
    pub binding: Option<Binding>,
    pub numbering: Option<Numbering>,
    /// The paths of the checkpoints that this one, or a pointer of its save, names.
    pub targets: Vec<String>,
    /// Whether the checkpoint's attempt ended in success.
    pub has_succeeded: bool,
}

/// What was recorded of a checkpoint's save.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Binding {
    /// The save's number within its attempt.
    pub id: u32,
    /// How many checkpoints the save has.
    pub size: u32,
    /// Whether all of the save's checkpoints were committed.
    pub is_closed: bool,
    /// How many weights in the save's output files are NaN, if any could be read.
    pub output_nans: Option<u64>,
}

#[cfg(test)]
impl Member {
    /// A `torch.save` file from a job's first attempt, which is resumable unless it is `weights…`.
    pub(crate) fn at(path: &str, step: Option<u64>) -> Self {
        Self {
            candidate: Candidate { path: path.into(), form: tender_layouts::Form::File },
            layout: "torch-save".into(),
            step,
            attempt: Some(1),
            is_adopted: false,
            written: None,
            ordinal: 1,
            lineage: 1,
            is_afresh: false,
            is_resumable: !path.starts_with("weights"),
            is_intact: true,
            nans: None,
            binding: None,
            numbering: None,
            targets: Vec::new(),
            has_succeeded: false,
        }
    }
}
