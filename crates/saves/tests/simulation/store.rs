//! A pool that commits one piece at a time, and applies a keep rule after each.

use std::collections::{BTreeMap, BTreeSet};

use tender_layouts::{Candidate, Facts};
use tender_policy::{Candidate as Judged, Retention};
use tender_saves::{
    Ended, Grouper, History, Member, Numbering, SaveEnd, StoredOutput, Vote, outputs_to_undo,
};

use crate::trainer::Origin;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Binding {
    Saves,
    /// Each series is stored, pruned and restored by itself, and every number counts saves.
    Series,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Copy {
    pub(crate) origin: Origin,
    pub(crate) is_whole: bool,
}

pub(crate) struct Hold {
    pub(crate) candidate: Candidate,
    pub(crate) facts: Option<Facts>,
    pub(crate) files: Vec<Copy>,
}

struct Checkpoint {
    member: Member,
    files: Vec<Copy>,
    /// When it is committed, and when its save is.
    committed: u64,
    closed: u64,
}

struct Output {
    paths: Vec<String>,
    files: BTreeMap<String, Copy>,
    committed: u64,
    closed: u64,
}

pub(crate) struct Store {
    binding: Binding,
    retention: Retention,
    /// How long one commit takes, and when the last that is queued ends.
    pace: u64,
    busy_until: u64,
    checkpoints: Vec<Checkpoint>,
    outputs: Vec<Output>,
    paths_by_save: BTreeMap<u64, BTreeSet<String>>,
    left: Vec<(String, Hold)>,
    now: u64,
    pub(crate) pruned: Vec<Copy>,
}

impl Store {
    pub(crate) fn new(binding: Binding, keep_last: Option<usize>, pace: u64) -> Self {
        let keep = keep_last.map(|count| format!("last={count}").parse().unwrap());
        let (checkpoints, outputs, paths_by_save, pruned) = Default::default();
        let retention = Retention { keep, keep_optimizer: None, ..Retention::default() };
        Self {
            binding,
            retention,
            pace,
            busy_until: 0,
            checkpoints,
            outputs,
            paths_by_save,
            left: Vec::new(),
            now: 0,
            pruned,
        }
    }

    pub(crate) fn publish(
        &mut self,
        mut ended: Ended<Hold>,
        grouper: &mut Grouper<Hold>,
        now: u64,
    ) {
        let is_bound = self.binding == Binding::Saves;
        ended.pieces.retain(|(_, hold)| ended.fate.stores(&hold.candidate) || !is_bound);
        if ended.pieces.is_empty() {
            return;
        }
        let (members, mut loose): (Vec<_>, Vec<_>) =
            ended.pieces.into_iter().partition(|(_, hold)| hold.facts.is_some());
        // The other files of a partial save go into the pool with their successors.
        if ended.fate == SaveEnd::Partial && is_bound {
            self.left.append(&mut loose);
        }
        let kind =
            |(_, hold): &(String, Hold)| (hold.files[0].origin.training, hold.files[0].origin.role);
        let kinds = Vec::from_iter(loose.iter().map(kind));
        loose.extend(self.left.extract_if(.., |left| kinds.contains(&kind(left))));
        let paths = self.paths_by_save.entry(ended.id).or_default();
        paths.extend(members.iter().map(|(path, _)| path.clone()));
        let (size, start) = (paths.len() as u32, self.busy_until.max(now));
        self.busy_until = start + self.pace * (members.len() as u64 + 1);
        let closed = if ended.fate == SaveEnd::Whole { self.busy_until } else { u64::MAX };
        if !loose.is_empty() {
            let mut files = self.outputs.last().map(|last| last.files.clone()).unwrap_or_default();
            files.extend(loose.iter().map(|(path, hold)| (path.clone(), hold.files[0])));
            let paths = loose.into_iter().map(|(path, _)| path).collect();
            let committed = if members.is_empty() { self.busy_until } else { start + self.pace };
            self.outputs.push(Output {
                paths,
                files,
                committed,
                closed: if is_bound { closed } else { 0 },
            });
        }
        for (place, (_, Hold { candidate, facts, files })) in (2..).zip(members) {
            let facts = facts.unwrap();
            let every_number = Numbering { counting: u64::MAX, ..Numbering::default() };
            let binding = tender_saves::Binding {
                id: ended.id as u32,
                size,
                is_closed: false,
                output_nans: None,
            };
            let member = Member {
                numbering: Some(if is_bound {
                    grouper.numbering_of(&candidate, facts.step)
                } else {
                    every_number
                }),
                candidate,
                layout: facts.layout,
                step: facts.step.filter(|_| is_bound),
                attempt: Some(1),
                is_adopted: false,
                written: None,
                ordinal: self.checkpoints.len() as u64 + 1,
                lineage: 1,
                is_afresh: false,
                is_resumable: facts.resumable,
                is_intact: true,
                nans: Some(0),
                binding: Some(binding).filter(|_| is_bound),
                targets: Vec::new(),
                has_succeeded: false,
            };
            // One that is noticed late goes before its successor.
            let Origin { training, role, save, .. } = files[0].origin;
            let is_successor = |other: &Checkpoint| {
                let other = other.files[0].origin;
                (other.training, other.role) == (training, role) && other.save > save
            };
            let at =
                self.checkpoints.iter().position(is_successor).unwrap_or(self.checkpoints.len());
            self.checkpoints.insert(
                at,
                Checkpoint { member, files, committed: start + place * self.pace, closed },
            );
        }
    }

    /// Applies the rule after each commit up to this time.
    pub(crate) fn commit_until(&mut self, end: u64) {
        let times = self.checkpoints.iter().map(|checkpoint| checkpoint.committed);
        for time in
            BTreeSet::from_iter(times.filter(|time| *time <= end && self.retention.keep.is_some()))
        {
            self.now = time;
            self.prune();
        }
        self.now = end.min(u64::MAX - 1);
    }

    /// Also returns each member's place in `checkpoints`. What is pruned leaves no trace.
    fn history(&self) -> (History, Vec<usize>) {
        let places = Vec::from_iter(
            (0..self.checkpoints.len()).filter(|at| self.checkpoints[*at].committed <= self.now),
        );
        let member = |at: &usize| {
            let Checkpoint { member, closed, .. } = &self.checkpoints[*at];
            let binding = member
                .binding
                .map(|binding| tender_saves::Binding { is_closed: *closed <= self.now, ..binding });
            Member { binding, ..member.clone() }
        };
        (History::new(places.iter().map(member).collect()), places)
    }

    fn prune(&mut self) {
        let (history, places) = self.history();
        let (points, mut votes) = (history.resume_points(), vec![None; places.len()]);
        for line in history.lines(&Vec::from_iter(0..places.len())) {
            let judged = |at: &usize| Judged {
                step: history.members[*at].step,
                is_resumable: history.members[*at].is_resumable,
                pinned: Some(tender_policy::Stay::Unknown).filter(|_| points.contains(at)),
                ..Judged::default()
            };
            for (at, fate) in line
                .iter()
                .zip(self.retention.fates(&Vec::from_iter(line.iter().map(judged)), false))
            {
                votes[*at] = Some(if fate.weights.is_some() { Vote::Whole } else { Vote::Nothing });
            }
        }
        for (place, vote) in places.into_iter().zip(history.spread(&votes)).rev() {
            if vote == Vote::Nothing {
                self.pruned.extend(self.checkpoints.remove(place).files);
            }
        }
    }

    /// Every file that is in the pool.
    pub(crate) fn kept(&self) -> impl Iterator<Item = &Copy> {
        let committed =
            self.checkpoints.iter().filter(|checkpoint| checkpoint.committed <= self.now);
        committed.flat_map(|checkpoint| &checkpoint.files)
    }

    /// The files that a new machine gets.
    pub(crate) fn restored(&self) -> Vec<Copy> {
        let (history, places) = self.history();
        let points = history.resume(|_| true, false).points;
        let needed = points.iter().flat_map(|at| history.needs(*at)).chain(points.iter().copied());
        let mut files =
            Vec::from_iter(needed.flat_map(|at| self.checkpoints[places[at]].files.clone()));
        let outputs =
            Vec::from_iter(self.outputs.iter().filter(|output| output.committed <= self.now));
        let stored = outputs.iter().map(|output| StoredOutput {
            files: &output.paths,
            is_skipped: output.closed > self.now,
        });
        let undone = outputs_to_undo(&Vec::from_iter(stored));
        for (at, output) in outputs.iter().enumerate() {
            let is_source = |path: &String| {
                let series = tender_saves::series_of(path);
                undone.get(&series).map_or(at + 1 == outputs.len(), |source| *source == Some(at))
            };
            files.extend(
                output.files.iter().filter(|(path, _)| is_source(path)).map(|(_, file)| *file),
            );
        }
        files
    }
}
