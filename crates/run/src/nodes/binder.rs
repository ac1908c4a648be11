//! Storing the nodes' loose files with the checkpoint that they were saved with.
//!
//! They are bound to the series that has the run's name. The notes of the last few saves stay,
//! since they show what the next must wait for.

use std::collections::{BTreeMap, BTreeSet};

use tender_checkpoints::{Kept, LooseFiles, OTHER_NODES, Stored, loose_folder_of, nanos_of};
use tender_layouts::parent_of;
use tender_pool::{Draft, Error, Form, Kind, Lease, Parts, Result};
use tender_saves::{Ending, LooseCopy, SaveTimeline, UsualLooseFiles, WriteSpan};

use super::crew::{Crew, Sent};
use super::save::SharedSave;
use crate::observer::Observer;
use crate::store::spool::Record;

/// A checkpoint waits for what this many before it had.
const SAVES_COMPARED: usize = 2;

/// Binds loose files to checkpoints, each of which is known here by when it began.
pub(super) struct Binder<'a> {
    crew: &'a Crew,
    record: &'a Record,
    observer: &'a dyn Observer,
    /// The series and the loose files of the save that the attempt resumed from, once they have been read.
    inherited: Option<(String, UsualLooseFiles)>,
    ended: BTreeMap<i128, i128>,
    /// The notes that each checkpoint has been stored with.
    bound: BTreeMap<i128, BTreeSet<String>>,
    /// When the oldest checkpoint that may still gain loose files began.
    oldest: Option<i128>,
}

/// What is known, at one moment, of the run's main series and its loose files.
pub(super) struct Scene<'s> {
    timeline: SaveTimeline<'s>,
    /// The stored form of each of the timeline's checkpoints. `None` until it is stored.
    stored: Vec<Option<&'s Kept>>,
    /// The note of each of the timeline's copies.
    notes: Vec<(&'s String, &'s Sent)>,
}

/// The loose files that go with one checkpoint.
#[derive(Default)]
pub(super) struct Bundle<'s> {
    began: i128,
    notes: Vec<(&'s String, &'s Sent)>,
}

impl<'a> Binder<'a> {
    pub(super) fn new(crew: &'a Crew, record: &'a Record, observer: &'a dyn Observer) -> Self {
        let (ended, bound) = Default::default();
        Self { crew, record, observer, inherited: None, ended, bound, oldest: None }
    }

    fn inherit(&self) -> Result<(String, UsualLooseFiles)> {
        let pool = self.crew.run_lease.pool();
        let (state, mut usual) = (pool.state(), UsualLooseFiles::default());
        let origin = || {
            let attempt = state.runs.get(&self.record.run)?.attempts.get(&self.record.attempt)?;
            let version = state.resolve(&attempt.resumed_from.as_ref()?.parse().ok()?).ok()?;
            Some((version.checkpoint.clone()?, version))
        };
        let Some((record, version)) = origin() else { return Ok(Default::default()) };
        let written = record.written.unwrap_or(version.time).as_nanosecond();
        for (node, path, stamp) in
            LooseFiles::of(pool, &version)?.into_iter().flat_map(|own| own.files)
        {
            usual.note(node, &path, nanos_of(stamp.modified) - written);
        }
        Ok((record.series, usual))
    }

    /// Builds the current scene. `open` are the saves that may not be stored yet.
    pub(super) fn survey<'s>(
        &mut self,
        stored: &'s Stored,
        open: &[&SharedSave<'_>],
        sent: &'s BTreeMap<String, Sent>,
    ) -> Scene<'s> {
        // The job has resumed from that save, so only a passing fault can keep it from being read.
        self.inherited = self.inherited.take().or_else(|| self.inherit().ok());
        let (inherited_series, usual) = self.inherited.clone().unwrap_or_default();
        let attempt = self.record.attempt;
        let own = || {
            stored.kept.iter().filter(move |kept| kept.save().is_some_and(|save| save.0 == attempt))
        };
        let main = own().rfind(|kept| kept.version.name == stored.run && !kept.is_twin());
        let first =
            open.first().map(|save| &save.record().series).filter(|_| inherited_series.is_empty());
        let series = main.map(|main| &main.record.series).or(first).unwrap_or(&inherited_series);

        // Other nodes' copies of a single file, and late parts of a checkpoint, are not more checkpoints.
        let open = Vec::from_iter(open.iter().filter(|save| save.record().series == *series));
        let owner = open.iter().map(|save| save.shares[0].node).min();
        let is_copy = |save: &SharedSave<'_>| {
            save.record().form == Form::File
                && (Some(save.shares[0].node) != owner || save.fellow_among(own()).is_some())
        };
        let mut checkpoints = BTreeMap::new();
        for save in open.iter().filter(|save| !save.is_late() && !is_copy(save)) {
            let (began, taken) =
                (save.shares[0].share.began, save.shares.iter().map(|sent| sent.share.taken));
            self.ended.insert(began, taken.fold(began, i128::max));
            checkpoints.insert(began, None);
        }
        for kept in own().filter(|kept| kept.record.series == *series) {
            checkpoints
                .extend(kept.record.written.map(|began| (began.as_nanosecond(), Some(kept))));
        }
        let newest = checkpoints.iter().rfind(|(_, kept)| kept.is_some());
        self.oldest.get_or_insert(newest.map_or(i128::MIN, |(began, _)| *began));

        let mut notes = Vec::from_iter(sent.iter().filter(|(_, sent)| sent.share.is_loose));
        notes.sort_by_key(|(_, sent)| sent.share.began);
        let span =
            |&began: &i128| WriteSpan { began, ended: *self.ended.get(&began).unwrap_or(&began) };
        let copy = |&(_, sent): &(_, &'s Sent)| LooseCopy {
            node: sent.node,
            path: &sent.record.path,
            written: sent.share.began,
            is_removal: sent.share.files.is_empty(),
        };
        let timeline = SaveTimeline::new(
            checkpoints.keys().map(span).collect(),
            notes.iter().map(copy).collect(),
            usual,
        );
        Scene { timeline, stored: checkpoints.into_values().collect(), notes }
    }

    /// A node that may still have a loose file of this save to write or to send.
    pub(super) fn awaited(&self, scene: &Scene<'_>, save: &SharedSave<'_>) -> Result<Option<u32>> {
        let mut awaited =
            scene.place_of(save).map(|at| scene.timeline.awaited(at)).unwrap_or_default();
        awaited.retain(|node, _| self.crew.seat.keepers.contains(node));
        let heard = self.crew.hear(&Vec::from_iter(awaited.keys().copied()))?;
        let unfinished = awaited.into_iter().zip(heard).find(|((node, until), (status, _))| {
            let has_written_all = status.quiet_until > *until
                || matches!(status.ending, Some(Ending::Succeeded | Ending::Stopped));
            let has_sent_all =
                scene.copies_sent_by(*node) >= status.loose_copies || status.is_drained;
            !(has_written_all && has_sent_all)
        });
        Ok(unfinished.map(|((node, _), _)| node))
    }

    pub(super) fn note_stored(&mut self, bundle: &Bundle<'_>) {
        let names = bundle.notes.iter().map(|(name, _)| String::clone(name));
        self.bound.entry(bundle.began).or_default().extend(names);
    }

    /// Stores a checkpoint's loose files again if more have come, and withdraws the notes that are done with.
    pub(super) fn catch_up(&mut self, scene: &Scene<'_>) -> Result<()> {
        let (spans, stored) = (scene.timeline.checkpoints(), &scene.stored);
        for (place, kept) in stored.iter().enumerate() {
            let Some(kept) =
                kept.filter(|kept| Some(spans[place].began) >= self.oldest && !kept.is_retired())
            else {
                continue;
            };
            let bundle = scene.bundle(place);
            let bound = self.bound.entry(bundle.began).or_default();
            if bundle.notes.iter().any(|(name, _)| !bound.contains(*name)) {
                self.store(kept, &bundle)?;
                self.note_stored(&bundle);
            }
        }
        let first_open = stored.iter().position(Option::is_none).unwrap_or(stored.len());
        let Some(last) = first_open.checked_sub(1) else { return Ok(()) };
        self.oldest = self.oldest.max(Some(spans[last].began));
        self.bound.retain(|began, _| *began >= spans[last].began);
        let needed = scene.timeline.copies_from(first_open.saturating_sub(SAVES_COMPARED));
        // A node's last note shows how many it has sent.
        let done = scene.notes.iter().enumerate().filter(|(at, (_, sent))| {
            !needed.contains(at) && sent.share.index + 1 < scene.copies_sent_by(sent.node)
        });
        let names = Vec::from_iter(done.map(|(_, (name, _))| String::clone(name)));
        self.crew.run_lease.current().withdraw(&names)
    }

    fn store(&self, Kept { version: checkpoint, .. }: &Kept, bundle: &Bundle<'_>) -> Result<()> {
        let store = |lease: &Lease| {
            let Some((parts, draft)) = bundle.join(lease, self.record, checkpoint.step)? else {
                return Ok(());
            };
            lease
                .commit_parts(&parts, &Draft { derived_from: vec![checkpoint.id()], ..draft })
                .map(drop)
        };
        match self.crew.run_lease.under_lease(store) {
            Err(error @ (Error::Conflict(_) | Error::Damaged(_))) => {
                self.observer.warn(&format!(
                    "{checkpoint} lacks some of the files that were saved beside it: {error}"
                ));
                Ok(())
            }
            stored => stored,
        }
    }
}

impl<'s> Scene<'s> {
    fn place_of(&self, save: &SharedSave<'_>) -> Option<usize> {
        self.timeline.checkpoints().iter().position(|span| span.began == save.shares[0].share.began)
    }

    fn bundle(&self, place: usize) -> Bundle<'s> {
        let notes = self.timeline.copies_with(place).into_iter().map(|at| self.notes[at]).collect();
        Bundle { began: self.timeline.checkpoints()[place].began, notes }
    }

    pub(super) fn bundle_for(&self, save: &SharedSave<'_>) -> Bundle<'s> {
        self.place_of(save).map(|place| self.bundle(place)).unwrap_or_default()
    }

    fn copies_sent_by(&self, node: u32) -> u32 {
        let own = self.notes.iter().filter(|(_, sent)| sent.node == node);
        own.map(|(_, sent)| sent.share.index + 1).max().unwrap_or(0)
    }
}

impl Bundle<'_> {
    pub(super) fn is_empty(&self) -> bool {
        self.notes.is_empty()
    }

    /// Joins the loose files as a version of `RUN/other-nodes`. `None` if there are no files.
    pub(super) fn join(
        &self,
        lease: &Lease,
        record: &Record,
        step: Option<u64>,
    ) -> Result<Option<(Parts, Draft)>> {
        if self.is_empty() {
            return Ok(None);
        }
        let folder = |(_, sent): &(_, &Sent)| {
            format!("{}/{}", loose_folder_of(sent.node), parent_of(&sent.record.path))
        };
        let folders = Vec::from_iter(self.notes.iter().map(folder));
        let placed = folders.iter().zip(&self.notes);
        let parts = Vec::from_iter(
            placed.map(|(folder, (_, sent))| (folder.trim_end_matches('/'), &sent.part)),
        );
        let draft = Draft { step, ..Draft::new(record.run.join(OTHER_NODES)?, Kind::Artifact) };
        Ok(Some((lease.join_parts(&parts)?, draft)))
    }
}
