//! What each node tells the others about itself.

use std::collections::{BTreeSet, VecDeque};

use serde::{Deserialize, Serialize};
use tender_pool::Report;
use tender_saves::Ending;

/// All that a node tells the others about itself. Each note replaces the one before.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct NodeStatus {
    /// A random number that tells this process from an earlier one with the same node number.
    pub(super) nonce: u64,
    pub(super) beat: u64,
    pub(super) is_keeper: bool,
    /// The keeper of the node's folder, if it could see which node that is.
    #[serde(default)]
    pub(super) keeper: Option<u32>,
    /// The job's ranks that the node will run, if that is known.
    #[serde(default)]
    pub(super) ranks: Option<std::ops::Range<u64>>,
    /// See [`crate::job::whereabouts::mount_view`].
    #[serde(default)]
    pub(super) view: u64,
    pub(super) is_ready: bool,
    /// Why the node's job cannot start.
    pub(super) refusal: Option<String>,
    /// The attempt's number, which node 0 sets once all are ready.
    pub(super) attempt: Option<u32>,
    /// Until this time the node's job was alive and in no save, and all that it had written is in
    /// `saves`.
    pub(super) quiet_until: i128,
    /// The last few saves that the node has seen begin, oldest first.
    pub(super) saves: VecDeque<Announced>,
    /// The series that the node has ever had a share of.
    pub(super) series: BTreeSet<String>,
    /// How many copies of loose files the node has taken.
    #[serde(default)]
    pub(super) loose_copies: u32,
    pub(super) ending: Option<Ending>,
    pub(super) report: Option<Report>,
    /// What the node has asked of the pool, for node 0 to record.
    pub(super) used: tender_pool::Used,
    /// Whether all the node's shares and its output are in the pool.
    pub(super) is_drained: bool,
    /// Node 0's last word: whether the newest checkpoint is stored.
    pub(super) is_stored: Option<bool>,
}

/// A save that a node has seen begin.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Announced {
    pub(super) path: String,
    pub(super) series: String,
    pub(super) began: i128,
    /// How many shares of the save the node has or is waiting to take.
    pub(super) shares: u32,
}
