//! What journal entries say about shelves, versions and runs. The field names are the format.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tender_codec::{Hash, NonFinite};
use tender_storage::Requests;

use crate::chunk_set::Stretch;
use crate::ids::Address;
use crate::{LeaseId, Name, ObjectId, ShelfId};

/// The tier that holds the journal, and where packs are first written.
pub const HOME_TIER: &str = "home";

/// Where a tier other than home is.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct TierPlace {
    /// Drawn at random when it is set up, so that no other pool, nor an earlier copy of this one, has its folder.
    pub id: String,
    /// A bucket URL, or an absolute path.
    pub url: String,
    /// As the provider spells it.
    pub class: Option<String>,
    /// Whether its objects must be thawed to be read.
    pub is_archive: bool,
    /// The pool that may write and delete there. See [`crate::Pool::identity`].
    pub home: String,
}

/// A mirrored object, known by its hash.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pointer {
    pub object: ObjectId,
    pub hash: Hash,
    /// Of one copy.
    pub bytes: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shelf {
    pub id: ShelfId,
    /// Whether it holds manifest pages. Each of its packs then has a mirror.
    pub pages: bool,
    pub table: Pointer,
    /// How many ordinals the shelf has, how many of them still hold a chunk, and how many of those are damaged.
    pub slots: u32,
    pub held: u32,
    pub damaged: u32,
    /// How many are coded against other chunks.
    #[serde(default)]
    pub deltas: u32,
    pub packs: Vec<PackSpan>,
}

impl Shelf {
    /// What the shelf takes in the store, mirrors included.
    pub fn stored_bytes(&self) -> u64 {
        let packs = self.packs.iter().map(|span| span.bytes.saturating_mul(self.pack_copies()));
        packs.fold(self.table.bytes.saturating_mul(2), u64::saturating_add)
    }

    pub fn pack_copies(&self) -> u64 {
        1 + u64::from(self.pages)
    }

    /// `None` if its packs are on several.
    pub fn only_tier(&self) -> Option<&str> {
        let first = &self.packs.first()?.tier;
        self.packs.iter().all(|span| span.tier == *first).then_some(first)
    }

    /// The objects that the shelf names, each range with its first.
    pub(crate) fn objects(&self) -> impl Iterator<Item = (ObjectId, Range<u128>)> {
        let packs = self.packs.iter().map(|span| (span.first, span.positions()));
        packs
            .chain([(self.table.object, self.table.positions())])
            .filter(|(_, range)| !range.is_empty())
    }
}

impl Pointer {
    pub(crate) fn positions(&self) -> Range<u128> {
        self.object.position()..self.object.position() + 1
    }
}

/// Packs with consecutive names, on one tier.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PackSpan {
    pub tier: String,
    pub first: ObjectId,
    pub count: u32,
    pub bytes: u64,
}

impl PackSpan {
    pub(crate) fn positions(&self) -> Range<u128> {
        self.first.position()..self.first.position() + u128::from(self.count)
    }
}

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
    /// When it was stored, by its writer's clock.
    pub time: Timestamp,
    pub lease: LeaseId,
    pub files: u64,
    /// The sum of its files' sizes.
    pub bytes: u64,
    /// What storing it added to the pool.
    pub added_bytes: u64,
    pub(crate) root: PageRef,
    pub(crate) needs: Needs,
    /// The shelves in a list of needs that is an object, unless they are many.
    #[serde(default)]
    pub(crate) shelves: Vec<ShelfId>,
    /// The catalogue of its tensors, by which a later version finds bases.
    pub(crate) tensors: Option<PageRef>,
    /// A few fingerprints of its content, by which a later `put` finds it worth comparing with.
    pub(crate) sketch: Vec<u32>,
    pub capture: Option<Capture>,
    pub checkpoint: Option<Checkpoint>,
    /// If it is what a rule left of another version, the number of the first of that line.
    pub origin: Option<u64>,
    /// How many of its weights are NaN or infinite, if it has any that could be read.
    pub nonfinite: Option<NonFinite>,
    /// If it holds an adapter, the model that that needs.
    pub adapts: Option<VersionId>,
    /// The versions that it was made from.
    #[serde(default)]
    pub derived_from: Vec<VersionId>,
    /// The URL that it was put from. One on the Hub ends in its commit.
    pub source: Option<String>,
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

    /// The number by which it is ordered.
    pub fn place(&self) -> u64 {
        self.origin.unwrap_or(self.number)
    }

    /// What its list of needs takes in the store, apart from any shelf.
    pub fn list_bytes(&self) -> u64 {
        self.needs.stored_bytes()
    }

    pub fn has_tensors(&self) -> bool {
        self.tensors.is_some()
    }

    pub fn is_stripped(&self) -> bool {
        self.checkpoint.as_ref().is_some_and(|checkpoint| checkpoint.stripped)
    }

    /// The shelves that it needs, where those are known without a read. One may be repeated.
    pub(crate) fn known_shelves(&self) -> Option<Vec<ShelfId>> {
        match &self.needs {
            Needs::Inline(stretches) => Some(stretches.iter().map(|stretch| stretch.0).collect()),
            Needs::Object(_) => Some(self.shelves.clone()).filter(|shelves| !shelves.is_empty()),
        }
    }

    pub fn is_resumable(&self) -> bool {
        self.checkpoint.as_ref().is_some_and(|checkpoint| checkpoint.resumable)
    }
}

/// As a ref: `NAME@NUMBER`.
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
    /// The same list, as JSON, in an object.
    Object(Pointer),
}

impl Needs {
    pub(crate) fn stored_bytes(&self) -> u64 {
        self.pointer().map_or(0, |pointer| pointer.bytes.saturating_mul(2))
    }

    pub(crate) fn pointer(&self) -> Option<&Pointer> {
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
    /// Whether it holds optimizer state as well as weights.
    pub resumable: bool,
    /// Whether a rule has taken that out of it.
    #[serde(default)]
    pub stripped: bool,
    /// Where it lay in the job's output folder.
    pub path: String,
    pub form: Form,
    /// When its last file was written.
    pub written: Option<Timestamp>,
    /// What its successors and predecessors have in common: its path without the step.
    pub series: String,
    /// The attempt that began its line of descent.
    pub lineage: u32,
    /// The paths of other checkpoints that the framework expects to find beside it.
    pub companions: Vec<String>,
    pub signposts: Vec<Signpost>,
    pub metrics: BTreeMap<String, f64>,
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

/// One launch of a run.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attempt {
    pub run: Name,
    /// From 1.
    pub number: u32,
    pub owner: String,
    pub started: Timestamp,
    /// The version that it resumed from, as a ref.
    pub resumed_from: Option<String>,
    /// The attempt that began the line of descent that it goes on with: its own number after a
    /// rollback, a fork or a fresh start.
    pub lineage: u32,
    /// What the user asked to start from, as it was typed.
    pub asked_from: Option<String>,
    pub asked_fresh: bool,
    /// The scheduler's name for the job, which a restart keeps.
    pub job: Option<String>,
    /// With secrets masked.
    pub command: Vec<String>,
    pub git_commit: Option<String>,
    /// The output folder.
    pub out: String,
    /// How many nodes share it, and how many different output folders they have.
    pub nodes: u32,
    pub folders: u32,
    pub accelerators: Option<u32>,
    /// Dollars for one accelerator for one hour, as a decimal.
    pub accelerator_price: Option<String>,
    /// The rules for the run's checkpoints, from this attempt on.
    pub keep: Option<String>,
    pub keep_optimizer: Option<String>,
    #[serde(default)]
    pub inputs: Vec<Input>,
}

/// A version that an attempt was given to read. No rule prunes or moves it while the run is open.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Input {
    pub version: VersionId,
    /// The ref as it was typed, and the whole path of the folder that shows it.
    pub asked: String,
    pub path: String,
}

impl Attempt {
    /// The version that it resumed from.
    pub fn origin(&self) -> Option<VersionId> {
        let (name, number) = self.resumed_from.as_ref()?.split_once('@')?;
        Some(VersionId { name: name.parse().ok()?, number: number.parse().ok()? })
    }

    /// On one node, with nothing else known. The pool numbers it, and begins a lineage with it unless given one.
    pub fn new(run: Name, owner: String, started: Timestamp) -> Self {
        Self {
            run,
            number: 0,
            owner,
            started,
            resumed_from: None,
            lineage: 0,
            asked_from: None,
            asked_fresh: false,
            job: None,
            command: Vec::new(),
            git_commit: None,
            out: String::new(),
            nodes: 1,
            folders: 1,
            accelerators: None,
            accelerator_price: None,
            keep: None,
            keep_optimizer: None,
            inputs: Vec::new(),
        }
    }
}

/// What an attempt has measured since it began. Each report replaces the one before.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    pub run: Name,
    pub attempt: u32,
    pub time: Timestamp,
    /// `None` until the attempt ends.
    pub outcome: Option<Outcome>,
    /// How many ranks the job had, if it said.
    pub world_size: Option<u32>,
    pub waits: Waits,
    pub requests: Requests,
    /// One for each of the attempt's inputs, once the job has started.
    #[serde(default)]
    pub reads: Vec<InputRead>,
}

/// What an attempt's nodes have read of an input, together.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct InputRead {
    /// Through a mount, or into staged files. `None` where only another job's mount was used.
    pub bytes: Option<u64>,
    /// How long the job's start waited for it to be staged.
    pub staging_micros: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Succeeded,
    Failed,
    /// Ended by a signal, or after one, whatever its exit status.
    Preempted,
}

/// Microseconds for which a job waited. `None` is unknown, which is not zero.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Waits {
    pub data_micros: Option<u64>,
    pub checkpoint_micros: Option<u64>,
    pub restore_micros: Option<u64>,
}
