//! Binding the pieces of a save that has ended, and queueing them to be stored.
//!
//! The output's files are committed first and the checkpoint with the run's name last, so that a
//! save counts only once all of it is in the pool.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use tender_checkpoints::{Listing, Site, numbering_record};
use tender_layouts::{Candidate, Facts, is_progress_note, rank_of};
use tender_pool::{Capture, Checkpoint, Name, OUTPUT, Result, Save, Stamp};
use tender_saves::{Ended, Grouper, SaveEnd};

use super::capturer::Capturer;
use super::hold::Taken;
use super::wanted::Wanted;
use crate::store::backlog::Backlog;
use crate::store::held::HeldCheckpoint;
use crate::store::settled::{FileState, Settled};

/// A piece that has been taken hold of.
pub(crate) struct HeldPiece {
    pub(crate) candidate: Candidate,
    pub(crate) taken: Taken,
    /// The piece's step and record, if it is a checkpoint.
    pub(crate) checkpoint: Option<(Option<u64>, Checkpoint)>,
    /// The stamp of a file or a link that is not a checkpoint.
    pub(crate) stamp: Option<Stamp>,
    pub(crate) is_note: bool,
}

impl HeldPiece {
    pub(crate) fn new(
        candidate: &Candidate,
        listing: &Listing,
        taken: Taken,
        facts: Option<&Facts>,
        lineage: u32,
    ) -> Self {
        let checkpoint = facts.map(|facts| {
            (facts.step, Checkpoint { lineage, ..listing.record(candidate, facts.clone()) })
        });
        let stamp = listing.items.first().map(|item| item.stamp).filter(|_| facts.is_none());
        Self { candidate: candidate.clone(), taken, checkpoint, stamp, is_note: false }
    }
}

/// What has been queued of one save.
#[derive(Default)]
struct Queued {
    id: Option<u32>,
    checkpoints: BTreeSet<String>,
    has_output: bool,
}

pub(crate) struct Publisher<'a> {
    site: &'a Site,
    backlog: &'a Backlog<'a>,
    settled: &'a Settled,
    pub(crate) capturer: Capturer<'a>,
    pub(super) wanted: Wanted,
    /// Files that are the first of their kind, and so cannot displace a better one.
    pub(super) firsts: BTreeSet<String>,
    /// What has been queued of each save, by the grouper's id.
    queued: BTreeMap<u64, Queued>,
}

impl<'a> Publisher<'a> {
    pub(crate) fn new(
        site: &'a Site,
        backlog: &'a Backlog<'a>,
        settled: &'a Settled,
        capturer: Capturer<'a>,
        wanted: Wanted,
    ) -> Self {
        let (firsts, queued) = Default::default();
        Self { site, backlog, settled, capturer, wanted, firsts, queued }
    }

    /// Queues saves that have ended. `saves` must be oldest first.
    pub(crate) fn publish<T>(
        &mut self,
        mut saves: Vec<Ended<HeldPiece>>,
        grouper: &mut Grouper<T>,
    ) {
        for ended in &mut saves {
            self.drop_unusable(ended);
            match &ended.fate {
                SaveEnd::Doubtful(reason) => self.backlog.warn(&format!(
                    "the job may have crashed in its last save, though its shell exited with 0: {reason}; that save is stored as incomplete, and the one before it stands"
                )),
                SaveEnd::Unusual(reason) => self.backlog.warn(&format!(
                    "the job's last save is unlike those before it: {reason}; it is stored as the run's result, and the one before it is kept in case the job's shell hid a crash"
                )),
                _ => {}
            }
        }
        // Names go by rank, so that they never depend on which file was seen first.
        let mut records = Vec::from_iter(
            saves
                .iter()
                .flat_map(|ended| &ended.pieces)
                .filter_map(|(_, piece)| Some(&piece.checkpoint.as_ref()?.1)),
        );
        records.sort_by_key(|record| std::cmp::Reverse(rank_of(&record.path, record.resumable)));
        for record in records {
            let _ = self.capturer.name_for(record);
        }
        let saves =
            Vec::from_iter(saves.into_iter().flat_map(|ended| self.put_newcomers_last(ended)));
        for ended in saves {
            let labels = Vec::from_iter(ended.pieces.iter().map(|(path, _)| path.clone()));
            if let Err(error) = self.queue(ended, grouper) {
                labels.into_iter().for_each(|label| self.backlog.skip(label, &error.to_string()));
            }
        }
    }

    /// Splits off files that no earlier save had, such as a final model, so that they do not hold
    /// up the checkpoints beside them.
    fn put_newcomers_last(&self, mut ended: Ended<HeldPiece>) -> Vec<Ended<HeldPiece>> {
        let is_new = |(path, _): &(String, HeldPiece)| self.firsts.contains(path);
        if !ended.pieces.iter().all(|piece| is_new(piece) == piece.1.checkpoint.is_none()) {
            return vec![ended];
        }
        let pieces = Vec::from_iter(ended.pieces.extract_if(.., |piece| is_new(piece)));
        let newcomers = Ended { id: ended.id, fate: ended.fate.clone(), pieces, time: ended.time };
        vec![ended, newcomers]
    }

    /// Leaves only what is to be stored with the save.
    fn drop_unusable(&self, ended: &mut Ended<HeldPiece>) {
        let is_only_notes = ended.pieces.iter().all(|(_, piece)| piece.is_note)
            && !self.queued.contains_key(&ended.id);
        let is_urgent = |path: &str| is_progress_note(path) || self.wanted.is_pointer(path);
        let can_wait = is_only_notes && !ended.pieces.iter().any(|(path, _)| is_urgent(path));
        ended.pieces.retain(|(path, piece)| {
            let leave_to_snapshot = || {
                self.settled.set(
                    path,
                    FileState::Saved { stamp: piece.stamp, output: self.settled.last_output() },
                )
            };
            match (&ended.fate, &piece.checkpoint) {
                (SaveEnd::Doubtful(_) | SaveEnd::Unusual(_), _) => return true,
                (SaveEnd::Whole, _) if !can_wait => return true,
                (SaveEnd::Whole, _) => leave_to_snapshot(),
                (SaveEnd::Partial, Some(_)) => return ended.fate.stores(&piece.candidate),
                (SaveEnd::Partial, None) if ended.fate.stores(&piece.candidate) => {
                    leave_to_snapshot()
                }
                (SaveEnd::CutShort(reason), Some(_)) => self.backlog.skip(path.clone(), reason),
                (SaveEnd::CutShort(_), None) if self.firsts.contains(path) => leave_to_snapshot(),
                (SaveEnd::CutShort(reason), None) if !piece.is_note => {
                    self.backlog.skip(path.clone(), reason)
                }
                _ => {}
            }
            false
        });
    }

    fn queue<T>(&mut self, ended: Ended<HeldPiece>, grouper: &mut Grouper<T>) -> Result<()> {
        let Some((first, _)) = ended.pieces.first() else { return Ok(()) };
        let targets = self.wanted.beside(&self.site.out, first);
        let (mut held, mut loose) = (Vec::new(), Vec::new());
        for (_, mut piece) in ended.pieces {
            let Some((step, mut record)) = piece.checkpoint.take() else {
                loose.push(piece);
                continue;
            };
            record.numbering = Some(numbering_record(grouper.numbering_of(&piece.candidate, step)));
            let (name, capture) =
                (self.capturer.name_for(&record)?, self.capturer.places.take(&record, step)?);
            held.push(HeldCheckpoint {
                step,
                ..self.capturer.capture(piece.taken, name, capture, record)
            });
        }
        let main = held
            .iter()
            .enumerate()
            .max_by_key(|(_, held)| held.name == held.capture.run)
            .map(|(at, _)| at);
        let first = held.first().map(|first| first.capture.number);
        let main = main.map(|at| held.remove(at));
        held.extend(main);
        if !loose.is_empty() {
            let output = self.gather(loose, self.capturer.run.join(OUTPUT)?);
            held.insert(0, output);
        }
        let queued = self.queued.entry(ended.id).or_default();
        let replaces = matches!(&held[..], [only] if !queued.has_output && queued.checkpoints.iter().eq([&only.checkpoint.path]));
        queued.has_output |= held[0].is_output;
        queued.checkpoints.extend(
            held.iter().filter(|held| !held.is_output).map(|held| held.checkpoint.path.clone()),
        );
        let id = *queued.id.get_or_insert(first.unwrap_or(held[0].capture.number));
        let last = held[held.len() - 1].capture.number;
        let save = Save {
            id,
            size: queued.checkpoints.len() as u32,
            closing: if ended.fate == SaveEnd::Whole { last } else { 0 },
            is_result: matches!(ended.fate, SaveEnd::Unusual(_)),
            ..Save::default()
        };
        for held in &mut held {
            let files = if held.is_output { held.files.clone() } else { Vec::new() };
            let targets = if held.is_output || held.capture.number == last {
                targets.clone()
            } else {
                Vec::new()
            };
            held.checkpoint.save = Some(Save { files, targets, ..save.clone() });
            held.order = first.unwrap_or(self.capturer.places.last());
            held.seal();
        }
        self.backlog.push(held, replaces);
        Ok(())
    }

    /// Makes one capture of a save's files that are not checkpoints. Any that cannot be moved into
    /// it is borrowed.
    fn gather(&mut self, pieces: Vec<HeldPiece>, name: Name) -> HeldCheckpoint {
        let number = self.settled.next_output();
        let mut all = Taken {
            folder: self.capturer.new_folder(),
            is_borrowed: false,
            files: Vec::new(),
            stamps: Vec::new(),
        };
        for HeldPiece { candidate, taken, stamp, .. } in pieces {
            let (from, to) = (
                taken.folder.join("tree").join(candidate.name()),
                all.folder.join("tree").join(&candidate.path),
            );
            let _ =
                to.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::rename(from, &to));
            self.settled.set(&candidate.path, FileState::Saved { stamp, output: number });
            all.stamps.extend(fs::symlink_metadata(to).ok().map(|held| Stamp::of(&held)).or(stamp));
            all.files.push(candidate.path);
        }
        let capture =
            Capture { run: self.capturer.run.clone(), attempt: self.capturer.attempt, number };
        HeldCheckpoint {
            is_output: true,
            ..self.capturer.capture(all, name, capture, Checkpoint::default())
        }
    }

    /// Queues saves that are in the output folder and that no watcher saw.
    pub(crate) fn adopt<T>(
        &mut self,
        saves: &[Ended<(Candidate, Option<Facts>)>],
        grouper: &mut Grouper<T>,
    ) {
        let mut taken = Vec::new();
        for (at, save) in saves.iter().enumerate() {
            let mut ended = Ended {
                id: u64::MAX - at as u64,
                fate: save.fate.clone(),
                pieces: Vec::new(),
                time: save.time,
            };
            for (path, (candidate, facts)) in &save.pieces {
                let piece = Listing::of(self.site, candidate).and_then(|listing| {
                    let taken =
                        self.capturer.take(candidate, &listing, candidate.is_overwritten())?;
                    let taken = taken.ok_or_else(|| {
                        std::io::Error::other("it changed while it was being read")
                    })?;
                    Ok(HeldPiece::new(
                        candidate,
                        &listing,
                        taken,
                        facts.as_ref(),
                        self.capturer.lineage,
                    ))
                });
                match piece {
                    Ok(mut piece) => {
                        piece.checkpoint.iter_mut().for_each(|(_, record)| record.was_found = true);
                        ended.pieces.push((path.clone(), piece))
                    }
                    Err(error) => {
                        self.backlog.lose(
                            path.clone(),
                            candidate.series(),
                            &format!("it could not be captured: {error}"),
                        );
                        ended.fate = SaveEnd::Partial;
                    }
                }
            }
            taken.push(ended);
        }
        self.publish(taken, grouper);
    }
}
