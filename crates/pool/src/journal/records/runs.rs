//! Attempts, and what they measure.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::*;
use crate::Name;

/// One launch of a run.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attempt {
    pub run: Name,
    /// The attempt's number within its run, from 1.
    pub number: u32,
    pub owner: String,
    pub started: Timestamp,
    /// How long node 0 took to restore, before `started`.
    #[serde(default)]
    pub restore_micros: u64,
    /// The version that the attempt resumed from, as a ref.
    pub resumed_from: Option<String>,
    /// The attempt that began the line of descent that this one continues: its own number after a
    /// rollback, a fork or a fresh start.
    pub lineage: u32,
    /// What the user asked to start from, as it was typed.
    pub asked_from: Option<String>,
    pub asked_fresh: bool,
    /// The scheduler's name for the job, which a restart keeps.
    pub job: Option<String>,
    /// The attempt's `tender run` process, by which a launch on the same machine can tell that it
    /// has ended.
    #[serde(default)]
    pub process: Option<String>,
    /// The job's command. Empty unless the first release wrote it. See [`crate::Pool::command_of`].
    pub command: Vec<String>,
    pub git_commit: Option<String>,
    /// Whether the code differed from its git commit.
    #[serde(default)]
    pub git_dirty: Option<bool>,
    /// The output folder.
    pub out: String,
    /// How many nodes share the attempt, and how many different output folders they have.
    pub nodes: u32,
    pub folders: u32,
    pub accelerators: Option<u32>,
    /// The GPU or other accelerator, as the driver or the user spells it.
    pub accelerator_type: Option<String>,
    /// Dollars for one accelerator for one hour, as a decimal.
    pub accelerator_price: Option<String>,
    /// The rules for the run's checkpoints, from this attempt on.
    pub keep: Option<String>,
    pub keep_optimizer: Option<String>,
    #[serde(default)]
    pub inputs: Vec<Input>,
    #[serde(default)]
    pub foreign_inputs: Vec<ForeignInput>,
    /// What the run was called when the attempt began, if it has been renamed. No entry has it.
    #[serde(default)]
    pub first_name: Option<Name>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct AttemptId {
    pub run: Name,
    pub number: u32,
}

/// A version that an attempt was given to read. No rule prunes or moves it while the run is open.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Input {
    pub version: VersionId,
    /// The ref as it was typed, and the whole path of the folder that shows it.
    pub asked: String,
    pub path: String,
}

/// A version in another pool that an attempt was given to read. That pool knows nothing of it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ForeignInput {
    /// The pool's id, and where node 0 found it.
    pub pool: String,
    pub location: String,
    pub input: Input,
}

impl ForeignInput {
    /// The version, in the form that `--data` takes.
    pub fn reference(&self) -> String {
        format!("{}#{}", self.location, self.input.version)
    }
}

impl Attempt {
    pub fn id(&self) -> AttemptId {
        AttemptId { run: self.run.clone(), number: self.number }
    }

    /// The version that the attempt resumed from.
    pub fn origin(&self) -> Option<VersionId> {
        let (name, number) = self.resumed_from.as_ref()?.split_once('@')?;
        Some(VersionId { name: name.parse().ok()?, number: number.parse().ok()? })
    }

    /// An attempt on one node, with nothing else known. The pool numbers it, and begins a lineage
    /// with it unless given one.
    pub fn new(run: Name, owner: String, started: Timestamp) -> Self {
        Self {
            run,
            number: 0,
            owner,
            started,
            restore_micros: 0,
            resumed_from: None,
            lineage: 0,
            asked_from: None,
            asked_fresh: false,
            job: None,
            process: None,
            command: Vec::new(),
            git_commit: None,
            git_dirty: None,
            out: String::new(),
            nodes: 1,
            folders: 1,
            accelerators: None,
            accelerator_type: None,
            accelerator_price: None,
            keep: None,
            keep_optimizer: None,
            inputs: Vec::new(),
            foreign_inputs: Vec::new(),
            first_name: None,
        }
    }
}

/// What an attempt has measured since it began. Each report replaces the one before.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    pub run: Name,
    pub attempt: u32,
    pub time: Timestamp,
    /// How the attempt ended. `None` until the attempt ends.
    pub outcome: Option<Outcome>,
    /// How many ranks the job had, if it said.
    pub world_size: Option<u32>,
    /// How long the job has run. `None` if it died unseen.
    pub job_micros: Option<u64>,
    pub waits: Waits,
    /// The decoded bytes that the nodes have fetched for the inputs, from the pool or a zone.
    #[serde(default)]
    pub fetched_bytes: u64,
    /// What was read of each of the attempt's inputs, and then of its foreign inputs, once the job
    /// has started.
    #[serde(default)]
    pub reads: Vec<InputRead>,
}

/// What an attempt's nodes have read of an input, together.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct InputRead {
    /// The bytes read through a mount, or into staged files. `None` where only another job's mount
    /// was used.
    pub bytes: Option<u64>,
    /// How long the job's start waited for the input to be staged.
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
    /// The part of `data_micros` that was not decoding.
    pub data_storage_micros: Option<u64>,
    pub checkpoint_micros: Option<u64>,
    pub restore_micros: Option<u64>,
    /// The wait from the job's end until all was stored.
    pub drain_micros: Option<u64>,
    /// About how much longer the job's saves would have taken, had they not been deferred.
    #[serde(default)]
    pub avoided_micros: Option<u64>,
}
