//! Empty files that stand for stored ones until those are fetched.

use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::Linked;

/// An empty file that stands for a stored one. It has the stored file's time, which tells it from
/// one that the job has emptied.
pub struct StandIn {
    place: PathBuf,
    file: Arc<Linked>,
    as_made: Metadata,
}

impl StandIn {
    pub(super) fn at(place: PathBuf, file: &Arc<Linked>) -> io::Result<Self> {
        let blank = file.blank_beside(&place)?;
        file.set_stored_time(blank.as_file())?;
        let as_made = blank.persist(&place)?.metadata()?;
        Ok(Self { place, file: file.clone(), as_made })
    }

    /// Puts the stored file in its place, unless the job has written to it or moved it.
    pub fn fill(&self, is_cancelled: &AtomicBool) -> io::Result<()> {
        let state = |found: &Metadata| (found.ino(), found.len(), found.modified().ok());
        let is_as_made = || {
            fs::symlink_metadata(&self.place).is_ok_and(|now| state(&now) == state(&self.as_made))
        };
        if is_as_made() {
            let real = self.file.copy_beside(&self.place, is_cancelled);
            self.file.copy.release();
            if is_as_made() {
                real?.persist(&self.place)?;
            }
        }
        Ok(())
    }
}
