//! Choosing, for each file of the output, the copy that a new version gets.
//!
//! A file that is part of a save is stored only as some finished save left it. One that is being
//! written, or was cut short, keeps the copy that the version before had.

use std::collections::{BTreeMap, BTreeSet, BinaryHeap};
use std::fs::{self, Metadata};
use std::path::{Path, PathBuf};
use std::time::Duration;

use tender_checkpoints::{Outputs, Site, era_of};
use tender_layouts::{Content as Shown, End, Secrecy, may_hold_state};
use tender_pool::{Capture, Content, Entry, LocalFile, Pool, Result, SourceEntry, Stamp, is_below};
use tender_saves::series_of;

use super::held::{HeldCheckpoint, stamp_of};
use super::settled::{FileState, OutputView};
use super::sqlite::{self, SIDECARS};
use super::tree::{Extras, is_log, local};
use crate::capture::hold::{age_of, system_time};

/// A job may delete its last save before it writes the next, so a deleted file stays for this long.
const BETWEEN_SAVES: Duration = Duration::from_secs(60);
/// Only a file that was written last can be unfinished, so no more than this many are opened to see.
const RECENT_FILES: usize = 256;
/// A file written within this time may be written again before it has been read.
const BUSY: Duration = Duration::from_secs(5);
const BUSY_BYTES_MAX: u64 = 64 << 20;

pub(super) struct Composer<'a> {
    pub(super) pool: &'a Pool,
    pub(super) site: &'a Site,
    pub(super) view: &'a OutputView,
    pub(super) capture: &'a Capture,
    /// Whether the job has finished everything that it wrote.
    pub(super) has_succeeded: bool,
    /// By path, what the versions before have.
    pub(super) before: BTreeMap<Vec<u8>, Entry>,
    pub(super) extras: Extras,
    /// The paths that a walk of the folder must leave out.
    pub(super) withheld: BTreeSet<Vec<u8>>,
}

/// The files of the last snapshot before a capture, and any newer state of the last save before it.
/// With `inside`, those of that folder of them.
pub(super) fn entries_before(
    pool: &Pool,
    capture: &Capture,
    inside: &[u8],
) -> BTreeMap<Vec<u8>, Entry> {
    let state = pool.state();
    let outputs = Outputs::of(&state, &capture.run, era_of(&state, &capture.run)).0;
    let earlier = || outputs.iter().filter(|output| output.capture.as_ref() < Some(capture));
    let [snapshot, saved] = [false, true]
        .map(|is_saved| earlier().rfind(|output| output.output_of.is_some() == is_saved));
    let mut entries = BTreeMap::<_, Entry>::new();
    for (version, is_saved) in [(snapshot, false), (saved, true)] {
        // What cannot be read cannot be carried on.
        for mut entry in version.into_iter().flat_map(|version| pool.entries(version)).flatten() {
            if !inside.is_empty() {
                if !is_below(&entry.path, inside) {
                    continue;
                }
                entry.path.drain(..=inside.len());
            }
            let is_wanted = !is_saved
                || snapshot.is_none()
                || std::str::from_utf8(&entry.path).is_ok_and(may_hold_state);
            if is_wanted
                && entries.get(&entry.path).is_none_or(|other| other.modified < entry.modified)
            {
                entries.insert(entry.path.clone(), entry);
            }
        }
    }
    entries
}

fn stored_stamp(entry: &Entry) -> Option<Stamp> {
    entry.file().map(|file| Stamp { size: file.size, modified: entry.modified })
}

impl Composer<'_> {
    /// Keeps the copy that the version before had, if there is one.
    pub(super) fn carry(&mut self, path: &[u8]) -> Result<bool> {
        self.withheld.insert(path.into());
        let is_secret = Secrecy::of_path(&String::from_utf8_lossy(path)) == Secrecy::Secret;
        let Some(entry) =
            self.before.get(path).filter(|entry| entry.content != Content::Folder && !is_secret)
        else {
            return Ok(false);
        };
        let is_there = entry.file().map_or(Ok(true), |file| self.pool.can_share(file))?;
        if is_there && !self.extras.has(path) {
            self.extras.add_stored(entry.clone());
        }
        Ok(is_there)
    }

    /// Adds a capture's files. Returns false if the job has written over one that the spool has no
    /// copy of.
    pub(super) fn add_held(&mut self, held: &HeldCheckpoint) -> bool {
        held.files.iter().zip(&held.stamps).all(|(file, stamp)| {
            let mut places = [held.tree(), self.site.out.clone()].into_iter();
            places.any(|root| self.extras.add_local(file.as_bytes(), root.join(file), Some(*stamp)))
        })
    }

    /// Adds each file that is part of a save. Those in `restless` have changed while they were being read.
    pub(super) fn add_saved(&mut self, restless: &BTreeSet<Vec<u8>>) -> Result<()> {
        for (path, standing) in &self.view.files {
            if *standing == FileState::CutShort {
                self.withheld.insert(path.as_bytes().into());
                self.carry(path.as_bytes())?;
            }
            let (FileState::Saved { stamp, output }, bytes) = (*standing, path.as_bytes()) else {
                continue;
            };
            let file = self.site.out.join(path);
            let Some(found) = fs::symlink_metadata(&file)
                .ok()
                .filter(|found| !found.is_dir() && !self.extras.has(bytes))
                // The file may have been empty when it was first seen, and have had a key written
                // in it since.
                .filter(|_| !self.site.excludes(&file, false))
            else {
                continue;
            };
            let found = Stamp::of(&found);
            // A linked folder may hold a dataset. Only what the job writes there is its output.
            let is_foreign =
                output == 0 && stamp == Some(found) && self.site.link_above(path).is_some();
            let is_finished =
                self.has_succeeded || stamp == Some(found) && output <= self.capture.number;
            let is_stored = self.before.get(bytes).and_then(stored_stamp) == Some(found);
            self.withheld.insert(bytes.into());
            if is_foreign || !is_finished || restless.contains(bytes) {
                self.carry(bytes)?;
            } else if !(is_stored && self.carry(bytes)?) {
                self.extras.add_local(bytes, file, Some(found));
            }
        }
        Ok(())
    }

    /// Keeps all other files as they were, since a version stored with a save must not wait for
    /// logs.
    pub(super) fn carry_the_rest(&mut self) -> Result<()> {
        let is_left = |path: &&Vec<u8>| {
            let is_state = std::str::from_utf8(path).is_ok_and(may_hold_state);
            !self.extras.has(path)
                && (!is_state || fs::symlink_metadata(local(&self.site.out, path)).is_ok())
        };
        Vec::from_iter(self.before.keys().filter(is_left).cloned())
            .iter()
            .try_for_each(|path| self.carry(path).map(drop))
    }

    /// Keeps the state that the job has deleted, until a finished save takes its place.
    pub(super) fn carry_deleted(&mut self) -> Result<()> {
        let series = |path: &Vec<u8>| series_of(&String::from_utf8_lossy(path));
        let is_gone = |path: &str| {
            may_hold_state(path) && fs::symlink_metadata(self.site.out.join(path)).is_err()
        };
        let gone = Vec::from_iter(
            self.before
                .keys()
                .filter_map(|path| std::str::from_utf8(path).ok())
                .filter(|path| is_gone(path))
                .map(String::from),
        );
        if gone.is_empty() || self.has_succeeded {
            return Ok(());
        }
        let unfinished = BTreeSet::from_iter(
            self.withheld.iter().filter(|path| !self.extras.has(path)).map(series),
        );
        let replaced = BTreeSet::from_iter(self.extras.paths().map(series));
        for path in gone.iter().filter(|path| !replaced.contains(&series_of(path))) {
            let is_recent = match self.view.files.get(path) {
                Some(FileState::Gone(since)) => {
                    since.elapsed() < BETWEEN_SAVES && !tender_layouts::is_note(path)
                }
                Some(FileState::Saved { .. }) => true,
                _ => false,
            };
            if is_recent || unfinished.contains(&series_of(path)) {
                self.carry(path.as_bytes())?;
            }
        }
        Ok(())
    }

    /// Deals with the files that a walk finds and that may be in the middle of a write. Private
    /// copies go in `scratch`.
    pub(super) fn check_recent(
        &mut self,
        walk: impl Iterator<Item = SourceEntry>,
        scratch: &Path,
    ) -> Result<()> {
        let mut recent = BinaryHeap::new();
        for item in walk.filter(|item| !is_log(&item.path)) {
            let Some(stamp) = stamp_of(&item) else { continue };
            let database = SIDECARS.iter().find_map(|end| item.path.strip_suffix(end.as_bytes()));
            recent.push(std::cmp::Reverse((
                database.is_some(),
                stamp.modified,
                database.unwrap_or(&item.path).to_vec(),
            )));
            if recent.len() > RECENT_FILES {
                recent.pop();
            }
        }
        let paths = BTreeSet::from_iter(recent.into_iter().map(|found| found.0.2));
        for (at, path) in paths.iter().enumerate() {
            self.check(path, scratch.join(at.to_string()))?;
        }
        Ok(())
    }

    fn check(&mut self, path: &[u8], copy: PathBuf) -> Result<()> {
        let (original, name) = (local(&self.site.out, path), String::from_utf8_lossy(path));
        let Ok((stamp, shown)) =
            LocalFile::open(&original).and_then(|file| Ok((file.stamp, Shown::of(&name, &file)?)))
        else {
            return Ok(());
        };
        let is_busy = age_of(&stamp) < BUSY && !self.has_succeeded;
        let has_room = || {
            copy.parent().is_some_and(|scratch| {
                fs::create_dir_all(scratch).is_ok()
                    && crate::capture::hold::free_bytes(scratch) / 2 > stamp.size
            })
        };
        let is_copied = if shown.is_database
            && (is_busy || SIDECARS.iter().any(|end| sqlite::beside(&original, end).exists()))
        {
            self.withheld.extend(SIDECARS.map(|end| [path, end.as_bytes()].concat()));
            has_room() && sqlite::copy(&original, &copy).is_ok()
        } else if shown.end == End::Missing && !self.has_succeeded {
            // With no better copy, what the job left is all that there is.
            if !self.before.contains_key(path)
                && self.view.seen_until.is_none()
                && !may_hold_state(&name)
            {
                return Ok(());
            }
            false
        } else if is_busy && stamp.size <= BUSY_BYTES_MAX && has_room() {
            copy_if_unchanged(&original, &copy, stamp)
        } else {
            return Ok(());
        };
        self.withheld.insert(path.into());
        if !(is_copied && self.extras.add_local(path, copy, None)) {
            self.carry(path)?;
        }
        Ok(())
    }
}

fn copy_if_unchanged(from: &Path, to: &Path, stamp: Stamp) -> bool {
    let dated = |_| fs::File::open(to)?.set_modified(system_time(stamp.modified));
    fs::copy(from, to).and_then(dated).is_ok()
        && fs::metadata(from).is_ok_and(|now| Stamp::of(&now) == stamp)
}

/// Whether a file that a walk finds may be the start of a save which the watcher has yet to see.
pub(super) fn is_unseen(view: &OutputView, path: &[u8], metadata: &Metadata) -> bool {
    let is_new = view.seen_until.is_some_and(|seen| {
        metadata.modified().is_ok_and(|written| written > seen && written.elapsed().is_ok())
    });
    is_new
        && !metadata.is_dir()
        && std::str::from_utf8(path)
            .is_ok_and(|path| may_hold_state(path) && !view.files.contains_key(path))
}
