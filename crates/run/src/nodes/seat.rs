//! One node's place in an attempt.

use serde::{Deserialize, Serialize};

use super::ranks::FolderRanks;
use super::status::NodeStatus;
use crate::launch::Node;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Seat {
    pub(crate) node: Node,
    /// The purpose of the attempt's lease, by which the nodes find it.
    pub(super) purpose: String,
    pub(super) keepers: Vec<u32>,
    /// The other nodes that may write in this node's folder.
    #[serde(default)]
    pub(super) guests: Vec<u32>,
    #[serde(default)]
    pub(crate) ranks: Option<FolderRanks>,
    /// Whether this node's guests can use its mounts.
    #[serde(default)]
    pub(crate) shares_mounts: bool,
    /// Nanoseconds that turn this node's clock into node 0's. Zero if they agree as far as the store can tell.
    pub(super) correction: i128,
    /// The node's last status, set once its job has ended.
    pub(super) last_status: Option<NodeStatus>,
}

impl Seat {
    pub(crate) fn is_keeper(&self) -> bool {
        self.keepers.contains(&self.node.index)
    }

    pub(crate) fn is_scattered(&self) -> bool {
        self.keepers.len() > 1
    }

    pub(crate) fn folders(&self) -> u32 {
        self.keepers.len() as u32
    }
}
