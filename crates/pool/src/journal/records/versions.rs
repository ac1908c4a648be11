//! Versions, and what is known of a checkpoint.

use std::collections::BTreeMap;
use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tender_codec::{Hash, NonFinite};

use crate::chunk_set::Stretch;
use crate::ids::Address;
use crate::{LeaseId, Name, ShelfId};

use super::*;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Dataset,
    Derived,
    Checkpoint,
    Model,
    Artifact,
}

impl Kind {
    pub const ALL: [Self; 5] =
        [Self::Dataset, Self::Derived, Self::Checkpoint, Self::Model, Self::Artifact];

    pub fn as_str(self) -> &'static str {
        ["dataset", "derived", "checkpoint", "model", "artifact"][self as usize]
    }
}

impl std::str::FromStr for Kind {
    type Err = crate::Error;

    fn from_str(text: &str) -> crate::Result<Self> {
        let found = Self::ALL.into_iter().find(|kind| kind.as_str() == text);
        let all = Self::ALL.map(Self::as_str).join(", ");
        found.ok_or_else(|| {
            crate::Error::Refused(format!("{text:?} is not a kind; write one of {all}"))
        })
    }
}

/// An immutable tree of files under a name.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Version {
    pub name: Name,
    pub number: u64,
    pub kind: Kind,
    pub step: Option<u64>,
    /// When the version was stored, by its writer's clock, or when its files were written, if it
    /// was adopted.
    pub time: Timestamp,
    pub lease: LeaseId,
    pub files: u64,
    /// The sum of the version's files' sizes.
    pub bytes: u64,
    /// What storing the version added to the pool.
    pub added_bytes: u64,
    pub(crate) root: PageRef,
    pub(crate) needs: Needs,
    /// The shelves that the version needs, if its list of needs is an object, unless they are many.
    #[serde(default)]
    pub(crate) shelves: Vec<ShelfId>,
    /// The catalogue of the version's tensors, by which a later version finds bases.
    pub(crate) tensors: Option<PageRef>,
    /// A few fingerprints of the version's content, by which a later `put` finds it worth comparing
    /// with.
    pub(crate) sketch: Vec<u32>,
    pub capture: Option<Capture>,
    pub checkpoint: Option<Checkpoint>,
    /// The save that the version was stored with, if it is a run's output.
    #[serde(default)]
    pub output_of: Option<Save>,
    /// If this version is what a rule left of another version, the number of the first of that
    /// line.
    pub origin: Option<u64>,
    /// How many of the version's weights are NaN or infinite, if it has any that could be read.
    pub nonfinite: Option<NonFinite>,
    /// The base model, if the version holds an adapter such as a LoRA.
    pub adapts: Option<VersionId>,
    /// The versions that this one was made from.
    #[serde(default)]
    pub derived_from: Vec<VersionId>,
    /// The URL that the version was put or adopted from. One on the Hub ends in its commit.
    pub source: Option<String>,
    /// The attempt whose job stored the version itself, with `put`.
    #[serde(default)]
    pub put_by: Option<AttemptId>,
}

/// Scores and a message that were added to a version.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Note {
    pub time: Timestamp,
    pub by: String,
    pub message: Option<String>,
    pub metrics: BTreeMap<String, f64>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct VersionId {
    pub name: Name,
    pub number: u64,
}

impl fmt::Display for VersionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.name, self.number)
    }
}

impl Version {
    pub fn id(&self) -> VersionId {
        VersionId { name: self.name.clone(), number: self.number }
    }

    /// The number by which the version is ordered.
    pub fn place(&self) -> u64 {
        self.origin.unwrap_or(self.number)
    }

    /// What the version's list of needs takes in the store, apart from any shelf.
    pub fn list_bytes(&self) -> u64 {
        self.needs.stored_bytes()
    }

    pub fn has_tensors(&self) -> bool {
        self.tensors.is_some()
    }

    pub fn is_stripped(&self) -> bool {
        self.checkpoint.as_ref().is_some_and(|checkpoint| checkpoint.stripped)
    }

    /// The shelves that the version needs, where those are known without a read. One may be
    /// repeated.
    pub fn known_shelves(&self) -> Option<Vec<ShelfId>> {
        match &self.needs {
            Needs::Inline(stretches) => Some(stretches.iter().map(|stretch| stretch.0).collect()),
            Needs::Object(_) => Some(self.shelves.clone()).filter(|shelves| !shelves.is_empty()),
        }
    }

    /// The save that the version is a checkpoint or the output of.
    pub fn save(&self) -> Option<&Save> {
        self.checkpoint.as_ref().map_or(self.output_of.as_ref(), |record| record.save.as_ref())
    }

    pub fn nans(&self) -> u64 {
        self.nonfinite.map_or(0, |count| count.nans)
    }

    /// The run that saved the version, or else the version's own name.
    pub fn run_or_name(&self) -> &Name {
        self.capture.as_ref().map_or(&self.name, |capture| &capture.run)
    }

    /// Whether a name stands for the version: its own, or that of the run that saved it.
    pub fn belongs_to(&self, name: &Name) -> bool {
        self.name == *name || self.run_or_name() == name
    }

    pub fn is_resumable(&self) -> bool {
        self.checkpoint.as_ref().is_some_and(|checkpoint| checkpoint.resumable)
    }
}

/// Shows a version as a ref: `NAME@NUMBER`.
impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.name, self.number)
    }
}

/// A manifest page, or a catalogue. The hash ties the whole tree of pages to the entry that committed it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct PageRef {
    pub(crate) address: Address,
    pub(crate) hash: Hash,
}

/// The chunks that a version needs: its pages, their chunks, and those chunks' bases.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Needs {
    Inline(Vec<Stretch>),
    /// The list of stretches, as JSON, in an object.
    Object(MetaRef),
}

impl Needs {
    pub(crate) fn stored_bytes(&self) -> u64 {
        self.pointer().map_or(0, |pointer| pointer.bytes.saturating_mul(2))
    }

    pub(crate) fn pointer(&self) -> Option<&MetaRef> {
        match self {
            Self::Inline(_) => None,
            Self::Object(pointer) => Some(pointer),
        }
    }
}

/// Which of an attempt's captures a version is. Captures order a run's versions; numbers only identify.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Capture {
    pub run: Name,
    pub attempt: u32,
    pub number: u32,
}

/// What a framework's layout said about a checkpoint. The pool stores it and does not interpret it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub layout: String,
    /// Whether the checkpoint holds optimizer state as well as weights.
    pub resumable: bool,
    /// Whether a rule has removed the checkpoint's optimizer state.
    #[serde(default)]
    pub stripped: bool,
    /// Where the checkpoint lay in the job's output folder.
    pub path: String,
    pub form: Form,
    /// When the checkpoint's last file was written.
    pub written: Option<Timestamp>,
    /// What the checkpoint's successors and predecessors have in common: its path without the step.
    pub series: String,
    /// The attempt that began the checkpoint's line of descent.
    pub lineage: u32,
    /// The paths of other checkpoints that the framework expects to find beside it.
    pub companions: Vec<String>,
    pub signposts: Vec<Signpost>,
    pub metrics: BTreeMap<String, f64>,
    /// For each metric that was measured before the checkpoint's own step, the step of that
    /// measurement.
    #[serde(default)]
    pub metric_steps: BTreeMap<String, u64>,
    /// The save that the checkpoint is part of. `None` if it was stored by itself: by `put`, by
    /// several nodes, or by Tender 0.1.
    #[serde(default)]
    pub save: Option<Save>,
    /// What the numbers in the checkpoint's path mean. `None` if no job was watched writing it.
    #[serde(default)]
    pub numbering: Option<Numbering>,
    /// Whether the attempt found the checkpoint in the output folder, and did not see it saved.
    #[serde(default)]
    pub was_found: bool,
    /// A hash of the name of the job's program. Set if nodes with a folder each saw their job write
    /// the checkpoint, as Tender's user and with Tender's mounts.
    #[serde(default)]
    pub local_program: Option<u32>,
}

/// What binds the checkpoints and output files that a job wrote together. Each of them has it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Save {
    /// The number of the save's first capture, which names it within its attempt.
    pub id: u32,
    /// How many checkpoints the save has.
    pub size: u32,
    /// The number of the capture that is committed last. Until then the save is no place to resume
    /// from, and with 0 it never is.
    pub closing: u32,
    /// Whether the save is what its run's name means once the run has succeeded, though it is never
    /// closed.
    #[serde(default)]
    pub is_result: bool,
    /// The paths of the save's files in the run's output.
    pub files: Vec<String>,
    /// The paths of the checkpoints that the job's links and pointer files named at that moment.
    pub targets: Vec<String>,
}

/// What the job has shown the numbers in a checkpoint's path to mean. Bit 0 is the first number.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Numbering {
    /// A mask of the numbers that change from a checkpoint to the one that supersedes it.
    pub counting: u64,
    /// A mask of the numbers that tell separate things apart.
    pub separating: u64,
    /// If the checkpoint's folder is a new launch's, the line of checkpoints that it continues.
    pub continues: Option<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Form {
    /// The version's root is the folder at the checkpoint's path.
    #[default]
    Folder,
    /// The version holds the one file at that path.
    File,
    /// The version holds files of the folder above that path, which ends in a pattern.
    Files,
}

/// A small file or a link beside a checkpoint, by which the framework finds it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signpost {
    pub name: String,
    pub target: String,
    pub is_link: bool,
}

/// A second save of a version's very bytes, under another path.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Twin {
    pub capture: Capture,
    pub checkpoint: Checkpoint,
}
