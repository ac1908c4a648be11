//! What is known of one stored checkpoint.

use tender_layouts::Candidate;

use crate::numbering::Numbering;

/// One stored checkpoint, or one twin of it.
#[derive(Debug, Clone)]
pub struct Member {
    pub candidate: Candidate,
    pub layout: String,
    pub step: Option<u64>,
    /// `None` if no job stored it.
    pub attempt: Option<u32>,
    /// Whether `adopt` took it from the folder of an earlier job.
    pub is_adopted: bool,
    /// In nanoseconds.
    pub written: Option<i128>,
    pub lineage: u32,
    pub is_resumable: bool,
    /// False once it is in the trash, or stripped.
    pub is_intact: bool,
    /// How many of its weights are NaN, if they could be read.
    pub nans: Option<u64>,
    pub binding: Option<Binding>,
    pub numbering: Option<Numbering>,
    /// The paths of the checkpoints that it, or a pointer of its save, names.
    pub targets: Vec<String>,
    /// Whether its attempt ended in success.
    pub has_succeeded: bool,
}

/// What was recorded of a checkpoint's save.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Binding {
    /// Within its attempt.
    pub id: u32,
    /// How many checkpoints the save has.
    pub size: u32,
    /// Whether all of them were committed.
    pub is_closed: bool,
    /// How many weights in the save's output files are NaN, if any could be read.
    pub output_nans: Option<u64>,
}
