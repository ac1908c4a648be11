//! Some of one node's files of one save.

use serde::{Deserialize, Serialize};
use tender_checkpoints::loose_folder_of;
use tender_layouts::{File, Sibling, parent_of};
use tender_pool::Checkpoint;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Share {
    /// When the save began. With the node and the path, that names the save. `pairing::Sighted`
    /// describes this, `gap` and `error`.
    pub(crate) began: i128,
    pub(super) gap: Option<i128>,
    pub(super) error: i128,
    /// Whether the share is one loose file, and not part of a checkpoint.
    #[serde(default)]
    pub(super) is_loose: bool,
    /// The share's index among this node's shares of the save, or among its loose files, from 0.
    pub(super) index: u32,
    /// When the share was taken.
    pub(super) taken: i128,
    pub(super) files: Vec<File>,
    /// The files of an earlier save to the same path that were still there, and had not been
    /// written again.
    #[serde(default)]
    pub(super) unchanged: Vec<String>,
    pub(super) siblings: Vec<Sibling>,
    /// Whether an earlier save to the same path may have gone unseen.
    pub(super) is_late: bool,
    /// Whether the node has now written all that it did in the save before. `None` if that shows nothing.
    pub(super) is_as_before: Option<bool>,
    pub(super) world: usize,
    /// Whether the job has been seen in a container, or as another user.
    #[serde(default)]
    pub(super) is_from_elsewhere: bool,
}

impl Share {
    /// Where the share's files will be in their version. Empty for the root.
    pub(crate) fn folder(&self, node: u32, record: &Checkpoint) -> String {
        match parent_of(&record.path) {
            _ if !self.is_loose => String::new(),
            "" => loose_folder_of(node),
            parent => format!("{}/{parent}", loose_folder_of(node)),
        }
    }
}
