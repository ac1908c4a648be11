//! Turning what the job saved into captures: held in the spool, named, and given their places in order.

use std::io;
use std::path::PathBuf;

use tender_checkpoints::{Listing, Naming, Site, Stored};
use tender_layouts::Candidate;
use tender_pool::{Capture, Checkpoint, Name, Result, State, remove_tree};

use super::hold::{Hold, Taken};
use super::places::Places;
use crate::store::held::HeldCheckpoint;
use crate::store::spool::{Record, Spool};

pub(crate) struct Capturer<'a> {
    site: &'a Site,
    captures: PathBuf,
    pub(crate) run: Name,
    pub(super) attempt: u32,
    pub(crate) lineage: u32,
    naming: Naming,
    pub(crate) places: Places,
    takings: u64,
}

impl<'a> Capturer<'a> {
    pub(crate) fn new(site: &'a Site, state: &State, spool: &Spool, record: &Record) -> Self {
        let mut places = Places::of(state, &record.run, record.attempt);
        for held in spool.held().iter().filter(|held| !held.is_output) {
            places.note(held.capture.number, &held.checkpoint, held.step);
        }
        Self {
            site,
            captures: spool.captures(),
            run: record.run.clone(),
            attempt: record.attempt,
            lineage: record.lineage,
            naming: Naming::of(&Stored::of(state, &record.run)),
            places,
            takings: 0,
        }
    }

    /// A folder in the spool that nothing else uses.
    pub(super) fn new_folder(&mut self) -> PathBuf {
        self.takings += 1;
        let folder = self.captures.join(format!("taking-{}", self.takings));
        // A Tender that was killed may have left a folder of this name.
        let _ = remove_tree(&folder);
        folder
    }

    /// See [`Hold::take`].
    pub(crate) fn take(
        &mut self,
        candidate: &Candidate,
        listing: &Listing,
        must_copy: bool,
    ) -> io::Result<Option<Taken>> {
        Hold { site: self.site, candidate, listing, must_copy }.take(self.new_folder())
    }

    pub(crate) fn name_for(&mut self, checkpoint: &Checkpoint) -> Result<Name> {
        self.naming.name_for(checkpoint, self.attempt)
    }

    /// Makes a capture of what was taken. It counts once it is sealed.
    pub(crate) fn capture(
        &self,
        mut taken: Taken,
        name: Name,
        capture: Capture,
        checkpoint: Checkpoint,
    ) -> HeldCheckpoint {
        let folder = self.captures.join(capture.number.to_string());
        let is_moved = !taken.is_borrowed
            && remove_tree(&folder).and_then(|()| std::fs::rename(&taken.folder, &folder)).is_ok();
        HeldCheckpoint {
            folder,
            name,
            order: capture.number,
            capture,
            step: None,
            checkpoint,
            share: None,
            is_output: false,
            is_borrowed: !is_moved,
            files: std::mem::take(&mut taken.files),
            stamps: std::mem::take(&mut taken.stamps),
        }
    }
}
