//! Storing the nodes' loose files with the checkpoint that they were saved with.
//!
//! They are bound to the series that has the run's name. Their notes stay until a later checkpoint
//! is stored, since they show what the next one must wait for.

use std::collections::{BTreeMap, BTreeSet};

use tender_checkpoints::{Kept, OTHER_NODES, Stored, loose_folder_of};
use tender_layouts::parent_of;
use tender_pool::{Draft, Error, Form, Kind, Result};
use tender_saves::{Ending, LooseCopy, Span, Timeline};

use super::crew::{Crew, Sent};
use super::save::Save;
use crate::observer::Observer;

/// Checkpoints are known here by when they began.
pub(super) struct Binder<'a> {
    crew: &'a Crew,
    observer: &'a dyn Observer,
    ended: BTreeMap<i128, i128>,
    /// The notes that each has been stored with.
    bound: BTreeMap<i128, BTreeSet<String>>,
    /// Those before this one may have lost their notes.
    oldest: Option<i128>,
}

/// What is known, at one moment, of the run's main series and its loose files.
pub(super) struct Scene<'s> {
    series: &'s str,
    timeline: Timeline<'s>,
    /// For each of the timeline's checkpoints. `None` until it is stored.
    stored: Vec<Option<&'s Kept>>,
    /// For each of its copies.
    notes: Vec<(&'s String, &'s Sent)>,
}

impl<'a> Binder<'a> {
    pub(super) fn new(crew: &'a Crew, observer: &'a dyn Observer) -> Self {
        let (ended, bound) = Default::default();
        Self { crew, observer, ended, bound, oldest: None }
    }

    /// `None` while there is nothing to bind. `open` are the saves that may not be stored yet.
    pub(super) fn survey<'s>(
        &mut self,
        stored: &'s Stored,
        attempt: u32,
        open: &[&Save<'_>],
        sent: &'s BTreeMap<String, Sent>,
    ) -> Option<Scene<'s>> {
        let mut checkpoints = BTreeMap::new();
        let is_own = |kept: &&Kept| kept.capture.as_ref().is_some_and(|own| own.attempt == attempt);
        let main = stored
            .kept
            .iter()
            .filter(is_own)
            .rfind(|kept| kept.version.name == stored.run && !kept.is_twin());
        // Other nodes' copies of a single file, and late parts of a checkpoint, are not more checkpoints.
        let owner = open.iter().map(|save| save.shares[0].node).min();
        for save in open.iter().filter(|save| save.shares.iter().any(|sent| sent.share.index == 0))
        {
            let (first, record) = (save.shares[0], save.record());
            self.ended.extend(
                save.shares
                    .iter()
                    .map(|sent| sent.share.taken)
                    .max()
                    .map(|ended| (first.share.began, ended)),
            );
            let is_copy = record.form == Form::File
                && (Some(first.node) != owner
                    || save.fellow_among(stored.kept.iter().filter(is_own)).is_some());
            if !is_copy && main.is_some_and(|main| main.record.series == record.series) {
                checkpoints.insert(first.share.began, None);
            }
        }
        let series = main.map_or("", |main| &main.record.series);
        let dated = |kept: &'s Kept| Some((kept.record.written?.as_nanosecond(), Some(kept)));
        checkpoints.extend(stored.in_series(series).filter(is_own).filter_map(dated));
        let newest = checkpoints.iter().rfind(|(_, kept)| kept.is_some());
        self.oldest.get_or_insert(newest.map_or(i128::MIN, |(began, _)| *began));

        let mut notes = Vec::from_iter(sent.iter().filter(|(_, sent)| sent.share.is_loose));
        notes.sort_by_key(|(_, sent)| sent.share.began);
        let span = |&began: &i128| Span {
            began,
            ended: self.ended.get(&began).map_or(began, |ended| began.max(*ended)),
        };
        let copy = |&(_, sent): &(_, &'s Sent)| LooseCopy {
            node: sent.node,
            path: &sent.record.path,
            written: sent.share.began,
        };
        let timeline = Timeline {
            checkpoints: checkpoints.keys().map(span).collect(),
            copies: notes.iter().map(copy).collect(),
        };
        let scene = Scene { series, timeline, stored: checkpoints.into_values().collect(), notes };
        Some(scene).filter(|scene| main.is_some() && !scene.notes.is_empty())
    }

    /// A node that may still have a loose file of this save to write or to send.
    pub(super) fn awaited(&self, scene: &Scene<'_>, save: &Save<'_>) -> Result<Option<u32>> {
        let is_it = |span: &Span| span.began == save.shares[0].share.began;
        let place = scene.timeline.checkpoints.iter().position(is_it);
        let Some(place) = place.filter(|_| save.record().series == scene.series) else {
            return Ok(None);
        };
        let awaited = scene.timeline.awaited(place);
        let heard = self.crew.hear(&Vec::from_iter(awaited.keys().copied()))?;
        let mut nodes = awaited.into_iter().zip(heard);
        let unfinished = nodes.find(|((node, until), (status, _))| {
            let has_written_all = status.quiet_until > *until
                || matches!(status.ending, Some(Ending::Succeeded | Ending::Stopped));
            let has_sent_all =
                scene.copies_sent_by(*node) >= status.loose_copies || status.is_drained;
            !(has_written_all && has_sent_all)
        });
        Ok(unfinished.map(|((node, _), _)| node))
    }

    /// Stores each checkpoint's loose files, again if more have come, and withdraws the notes that are done with.
    pub(super) fn bind(&mut self, scene: &Scene<'_>) -> Result<()> {
        let Scene { timeline, stored, notes, .. } = scene;
        for (place, (span, kept)) in timeline.checkpoints.iter().zip(stored).enumerate() {
            let Some(kept) =
                kept.filter(|kept| Some(span.began) >= self.oldest && !kept.is_retired())
            else {
                continue;
            };
            let chosen =
                Vec::from_iter(timeline.copies_with(place).into_iter().map(|at| notes[at]));
            let names = BTreeSet::from_iter(chosen.iter().map(|(name, _)| String::clone(name)));
            if !names.is_subset(self.bound.entry(span.began).or_default()) {
                self.store(kept, chosen.iter().map(|(_, sent)| *sent))?;
                self.bound.insert(span.began, names);
            }
        }
        let first_open = stored.iter().position(Option::is_none).unwrap_or(stored.len());
        let floor = first_open.saturating_sub(1);
        let Some(oldest) = timeline.checkpoints.get(floor).map(|span| span.began) else {
            return Ok(());
        };
        self.bound.retain(|began, _| *began >= oldest);
        self.oldest = self.oldest.max(Some(oldest));
        // A node's last note shows how many it has sent.
        let done = notes.iter().zip(&timeline.copies).filter(|((_, sent), copy)| {
            timeline.nearest_to(copy) < Some(floor)
                && sent.share.index + 1 < scene.copies_sent_by(sent.node)
        });
        self.crew
            .tenancy
            .lease()
            .withdraw(&Vec::from_iter(done.map(|((name, _), _)| String::clone(name))))
    }

    fn store<'s>(&self, kept: &Kept, copies: impl Iterator<Item = &'s Sent>) -> Result<()> {
        let place = |sent: &'s Sent| {
            let folder = format!("{}/{}", loose_folder_of(sent.node), parent_of(&sent.record.path));
            (folder.trim_end_matches('/').to_owned(), &sent.part)
        };
        let placed = Vec::from_iter(copies.map(place));
        let parts = Vec::from_iter(placed.iter().map(|(folder, part)| (&**folder, *part)));
        let Kept { version: checkpoint, capture: Some(capture), .. } = kept else { return Ok(()) };
        let draft = Draft {
            step: checkpoint.step,
            derived_from: vec![checkpoint.id()],
            ..Draft::new(capture.run.join(OTHER_NODES)?, Kind::Artifact)
        };
        match self
            .crew
            .tenancy
            .under_lease(|lease| lease.commit_parts(&lease.join_parts(&parts)?, &draft))
        {
            Err(error @ (Error::Conflict(_) | Error::Damaged(_))) => {
                self.observer.warn(&format!(
                    "{checkpoint} lacks the loose files that were saved with it: {error}"
                ));
                Ok(())
            }
            stored => stored.map(drop),
        }
    }
}

impl Scene<'_> {
    fn copies_sent_by(&self, node: u32) -> u32 {
        let own = self.notes.iter().filter(|(_, sent)| sent.node == node);
        own.map(|(_, sent)| sent.share.index + 1).max().unwrap_or(0)
    }
}
