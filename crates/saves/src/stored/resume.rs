//! Choosing what a resume restores: the newest sound save of each thing being trained.

use std::collections::{BTreeMap, BTreeSet};

use tender_layouts::{Form, is_unknown};

use super::history::History;
use crate::top_k::{KEPT_MAX, is_displaced, names_series_of, scored_series};

/// Why a newer checkpoint is passed over.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Skip {
    /// Some of the checkpoint's save was never stored, or has been removed.
    Incomplete,
    Diverged,
    WeightsOnly,
}

#[derive(Debug, Default)]
pub struct Resume {
    /// The resume points: one member of each strand, oldest first.
    pub points: Vec<usize>,
    /// The members that are newer than their strand's point, or that leave it with none.
    pub skipped: Vec<(usize, Skip)>,
}

impl History {
    /// Chooses what to restore among the members that `may_be` allows. With `is_asked`, the user
    /// has named the last of them, so NaN is no reason to go back.
    pub fn resume(&self, may_be: impl Fn(usize) -> bool, is_asked: bool) -> Resume {
        let allowed = Vec::from_iter(
            (0..self.members.len()).filter(|&at| self.members[at].is_intact && may_be(at)),
        );
        let mut skips = BTreeMap::new();
        // Even without evidence that checkpoints supersede each other, a job looks for the highest
        // number.
        for kin in group(&allowed, &self.kin).values() {
            let whole = Vec::from_iter(kin.iter().copied().filter(|&at| self.is_whole(at)));
            let finite = whole.iter().copied().rfind(|&at| self.nans(at) == Some(0));
            for &at in kin {
                let has_diverged =
                    finite.is_some_and(|finite| finite < at) && self.nans(at) > Some(0);
                if whole
                    .last()
                    .map_or(self.members[at].binding.is_some() && !self.is_closed(at), |last| {
                        *last < at
                    })
                {
                    skips.insert(at, Skip::Incomplete);
                } else if has_diverged && !is_asked {
                    skips.insert(at, Skip::Diverged);
                }
            }
        }
        let strands = group(&allowed, &self.strand);
        for strand in strands.values() {
            let sound = || strand.iter().copied().filter(|at| !skips.contains_key(at));
            if let Some(resumable) = sound()
                .rfind(|&at| has_optimizer(&self.members[at].layout, self.members[at].is_resumable))
            {
                let later = Vec::from_iter(
                    sound().filter(|&at| at > resumable && !self.members[at].is_resumable),
                );
                skips.extend(later.into_iter().map(|at| (at, Skip::WeightsOnly)));
            }
        }
        // A save is passed over as a whole. A member that joined a save late and was never stored
        // spoils nothing.
        for (at, skip) in skips.clone().into_iter().filter(|(at, _)| self.is_closed(*at)) {
            for &fellow in self.fellows(at) {
                skips.entry(fellow).or_insert(skip);
            }
        }
        let mut resume = Resume::default();
        for strand in strands.values() {
            let mut sound = strand.iter().copied().filter(|at| !skips.contains_key(at));
            let point = sound.clone().rfind(|&at| self.is_whole(at)).or(sound.next_back());
            resume.points.extend(point);
            let later = strand.iter().filter(|&&at| Some(at) > point);
            resume.skipped.extend(later.filter_map(|at| Some((*at, *skips.get(at)?))));
        }
        // Where two strands have a checkpoint at one path, only the later can be restored.
        resume.points.sort_unstable_by(|a, b| b.cmp(a));
        let mut paths = BTreeSet::new();
        resume.points.retain(|&at| paths.insert(&self.members[at].candidate.path));
        resume.points.reverse();
        resume.skipped.sort_unstable_by_key(|(at, _)| *at);
        resume
    }

    /// Whether the job has since deleted a member that the point `at` needs. A save may have been
    /// seen just before the job deleted the worst of its best few, so later points have the last word.
    pub fn is_dropped(&self, need: usize, at: usize, points: &[usize]) -> bool {
        let mut later = points.iter().filter(|other| **other > at);
        let path = &self.members[need].candidate.path;
        later.any(|point| is_displaced(path, &self.members[*point].targets))
    }

    /// The earlier files of a point's scored series, while they are few and no point from it on
    /// says which of them the job keeps.
    pub fn contenders(&self, at: usize, points: &[usize]) -> Vec<usize> {
        let own = &self.members[at];
        let path = &own.candidate.path;
        let is_early = own.candidate.form == Form::File
            && own.attempt.is_some()
            && own.ordinal <= KEPT_MAX as u64
            && scored_series(path).is_some();
        let mut later = points.iter().filter(|other| **other >= at);
        if !is_early || later.any(|point| names_series_of(path, &self.members[*point].targets)) {
            return Vec::new();
        }
        let mut paths = BTreeSet::from([path]);
        let is_contender = |other: &usize| {
            self.strand[*other] == self.strand[at]
                && self.members[*other].lineage == own.lineage
                && self.is_whole(*other)
                && paths.insert(&self.members[*other].candidate.path)
        };
        (0..at).rev().filter(is_contender).collect()
    }

    /// Whether a member was there when another was saved, as a rollback to that other needs.
    pub fn is_of_its_time(&self, at: usize, origin: usize) -> bool {
        let (own, other) = (&self.members[at], &self.members[origin]);
        if self.save[at] == self.save[origin] {
            return true;
        }
        let end = self.fellows(origin).last().map_or(origin, |last| *last);
        let is_fellows =
            self.fellows(origin).iter().any(|fellow| self.kin[*fellow] == self.kin[at]);
        let is_no_later = match own.step.zip(other.step) {
            Some((step, limit)) if !is_fellows => {
                // What was saved later at a lower step is of a later stage.
                let is_beside = step == limit || own.binding.is_none();
                step <= limit && (at < end || own.attempt == other.attempt && is_beside)
            }
            _ => at < end,
        };
        is_no_later && own.lineage == other.lineage && other.attempt.is_some()
    }
}

/// Whether a checkpoint is known to have optimizer state. One in a format that Tender cannot read
/// is only presumed to be resumable.
pub fn has_optimizer(layout: &str, is_resumable: bool) -> bool {
    is_resumable && !is_unknown(layout)
}

pub(super) fn group(members: &[usize], by: &[usize]) -> BTreeMap<usize, Vec<usize>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    members.iter().for_each(|&at| groups.entry(by[at]).or_default().push(at));
    groups
}
