//! One capture in the spool: a checkpoint, or the output files of a save.
//!
//! It outlives its process once its `capture.json` exists, so a crash leaves it whole or absent.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tender_checkpoints::candidate_of;
use tender_pool::{
    Capture, Checkpoint, FolderSource, Name, Result, Source, SourceEntry, SourceEntryKind, Stamp,
    remove_tree,
};

use crate::json::{read_json, write_json};
use crate::nodes::share::Share;
use crate::observer::list_some;

const CAPTURE: &str = "capture.json";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct HeldCheckpoint {
    #[serde(skip)]
    pub(crate) folder: PathBuf,
    pub(crate) name: Name,
    pub(crate) capture: Capture,
    /// The capture's place in the queue. Captures queued together share it, and later ones have a
    /// higher one.
    #[serde(default)]
    pub(crate) order: u32,
    pub(crate) step: Option<u64>,
    /// The checkpoint's record. For a capture of the output's files, it has only the save.
    pub(crate) checkpoint: Checkpoint,
    /// Set if the capture is some of one node's files, and not the whole.
    pub(crate) share: Option<Share>,
    #[serde(default)]
    pub(crate) is_output: bool,
    /// Set if the spool has no copy, and the capture's files are read where the job left them.
    #[serde(default)]
    pub(crate) is_borrowed: bool,
    #[serde(default)]
    pub(crate) files: Vec<String>,
    /// A stamp for each file. The job can write to a file that is linked or borrowed, and these
    /// show that.
    pub(crate) stamps: Vec<Stamp>,
}

impl HeldCheckpoint {
    pub(crate) fn read(folder: PathBuf) -> Option<Self> {
        let held: Self = read_json(&folder.join(CAPTURE))?;
        Some(Self {
            folder,
            order: if held.order == 0 && !held.is_output {
                held.capture.number
            } else {
                held.order
            },
            ..held
        })
    }

    pub(crate) fn tree(&self) -> PathBuf {
        self.folder.join("tree")
    }

    /// The job's own folder that the capture's file paths start from.
    pub(crate) fn origin(&self, out: &Path) -> PathBuf {
        if self.is_output { out.into() } else { out.join(candidate_of(&self.checkpoint).root()) }
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.stamps.iter().map(|stamp| stamp.size).sum()
    }

    /// Whether the job still has every file as it was captured.
    pub(crate) fn is_on_disk(&self, out: &Path) -> bool {
        let origin = self.origin(out);
        let is_there = |(file, stamp): (&String, &Stamp)| {
            fs::symlink_metadata(origin.join(file)).is_ok_and(|found| Stamp::of(&found) == *stamp)
        };
        self.files.len() == self.stamps.len() && self.files.iter().zip(&self.stamps).all(is_there)
    }

    /// Whether the capture takes room that the job's own files do not.
    pub(crate) fn takes_room(&self) -> bool {
        let largest = self.files.iter().zip(&self.stamps).max_by_key(|(_, stamp)| stamp.size);
        !self.is_borrowed
            && largest.is_none_or(|(file, _)| {
                fs::symlink_metadata(self.tree().join(file)).is_ok_and(|held| held.nlink() == 1)
            })
    }

    /// Gives up the spool's copy for the job's own files.
    pub(crate) fn borrow(&mut self) {
        self.is_borrowed = true;
        self.seal();
        let _ = remove_tree(&self.tree());
    }

    /// Whether the capture is the last of its save to be committed.
    pub(crate) fn is_closing(&self) -> bool {
        self.checkpoint.save.as_ref().is_none_or(|save| save.closing == self.capture.number)
    }

    /// Whether the capture is a save by itself, of files that are not checkpoints.
    pub(crate) fn is_only_output(&self) -> bool {
        self.is_output && self.checkpoint.save.as_ref().is_some_and(|save| save.size == 0)
    }

    /// How messages name the capture.
    pub(crate) fn label(&self) -> String {
        match self.step {
            _ if self.is_output => list_some(&self.files),
            Some(step) if self.checkpoint.path == self.checkpoint.series => {
                format!("{} at step {step}", self.checkpoint.path)
            }
            _ => self.checkpoint.path.clone(),
        }
    }

    /// Writes `capture.json`. On a full disk the capture is known only to this process, and a
    /// `flush` finds it in the output folder.
    pub(crate) fn seal(&self) {
        let _ =
            fs::create_dir_all(&self.folder).map(|()| write_json(&self.folder.join(CAPTURE), self));
    }

    /// Removes the capture from the spool. What cannot be removed now goes with the spool.
    pub(crate) fn release(&self) {
        let _ = fs::remove_file(self.folder.join(CAPTURE));
        let _ = remove_tree(&self.folder);
    }
}

pub(crate) fn stamp_of(item: &SourceEntry) -> Option<Stamp> {
    match item.kind {
        SourceEntryKind::File { size, .. } => Some(Stamp { size, modified: item.modified }),
        _ => None,
    }
}

/// The stamps of the files in a folder, in path order.
pub(crate) fn stamps_of(folder: &Path) -> Result<Vec<Stamp>> {
    let source = FolderSource::new(folder, Default::default())?;
    source.items().filter_map(|item| item.map(|item| stamp_of(&item)).transpose()).collect()
}
