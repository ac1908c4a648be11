//! Finding the saves of checkpoints that have no record of one: those that were adopted, joined
//! from several nodes' disks, or stored in format 1.
//!
//! A job writes its series in the same order each time, so a save lasts until a series comes round
//! again, or the step changes.

use std::collections::{BTreeMap, BTreeSet};

use tender_layouts::{is_auxiliary, occasion_of, training_of};

use super::member::Member;
use crate::loose::NEARER;
use crate::numbering::Numbers;

/// A run's checkpoints, with what the history has worked out for each.
pub(super) struct Sorted<'a> {
    pub(super) members: &'a [Member],
    pub(super) strand: &'a [usize],
    pub(super) kin: &'a [usize],
    pub(super) numbers: &'a [Numbers],
}

pub(super) struct Unrecorded {
    /// For each member, the first of its save.
    pub(super) leaders: Vec<usize>,
    /// The first members of the saves that lack a checkpoint which the job always wrote.
    pub(super) cut_short: Vec<usize>,
}

impl Sorted<'_> {
    pub(super) fn unrecorded(&self) -> Unrecorded {
        let mut found =
            Unrecorded { leaders: (0..self.members.len()).collect(), cut_short: Vec::new() };
        for sequence in self.sequences() {
            let mut saves = Vec::<Vec<usize>>::new();
            let attempt = |at: &usize| self.members[*at].attempt;
            for own in sequence.chunk_by(|a, b| attempt(a) == attempt(b)) {
                for (place, &at) in own.iter().enumerate() {
                    match saves.last_mut() {
                        Some(save) if place > 0 && self.joins(at, save, &own[place + 1..]) => {
                            found.leaders[at] = save[0];
                            save.push(at);
                        }
                        _ => saves.push(vec![at]),
                    }
                }
                if let [earlier @ .., last] = &saves[..]
                    && self.is_cut_short(last, earlier)
                {
                    found.cut_short.push(last[0]);
                    saves.pop();
                }
            }
        }
        found
    }

    /// The members that were written for each thing being trained, in order.
    fn sequences(&self) -> Vec<Vec<usize>> {
        let mut strands = BTreeMap::<_, BTreeSet<_>>::new();
        for (kin, strand) in self.kin.iter().zip(self.strand) {
            strands.entry(kin).or_default().insert(strand);
        }
        let mut sequences = BTreeMap::<_, Vec<_>>::new();
        for (at, member) in self.members.iter().enumerate() {
            // Results that differ by a number are no part of a save.
            let is_series = member.written.is_some() && strands[&self.kin[at]].len() == 1;
            let has_place = match member.attempt {
                Some(_) => member.step.is_some() || is_series,
                None => member.is_adopted && self.count_of(at).is_some(),
            };
            let path = &member.candidate.path;
            if has_place && member.binding.is_none() && occasion_of(path).is_none() {
                sequences.entry(training_of(path)).or_default().push(at);
            }
        }
        // A checkpoint that waited for a slow node was committed after later ones, and an adopted
        // folder that had been copied has no true times.
        let order = |&at: &usize| match self.members[at].attempt {
            None => (None, self.count_of(at).map(i128::from)),
            attempt => (attempt, self.members[at].written),
        };
        sequences.values_mut().for_each(|sequence| sequence.sort_by_key(order));
        sequences.into_values().collect()
    }

    /// How far an adopted job had got. An optimizer's file has no step in it, so the name comes first.
    fn count_of(&self, at: usize) -> Option<u64> {
        self.numbers[at].count().or(self.members[at].step)
    }

    /// Whether the member at `at` belongs to `save`. `later` are the members that follow it.
    fn joins(&self, at: usize, save: &[usize], later: &[usize]) -> bool {
        let own = &self.members[at];
        let is_repeat = |new: usize| save.iter().any(|&old| self.strand[old] == self.strand[new]);
        if is_repeat(at) {
            return false;
        }
        if own.attempt.is_none() {
            return self.count_of(save[0]) == self.count_of(at);
        }
        let step = save.iter().find_map(|&other| self.members[other].step);
        if let Some((own, step)) = own.step.zip(step) {
            return own == step;
        }
        let apart = |other: &usize| Some((self.members[*other].written? - own.written?).abs());
        let next = later.iter().find(|&&other| is_repeat(other));
        let pauses = save.last().and_then(apart).zip(next.and_then(apart));
        pauses.is_none_or(|(before, after)| before <= after.saturating_mul(NEARER))
    }

    fn is_cut_short(&self, last: &[usize], earlier: &[Vec<usize>]) -> bool {
        let first = &self.members[last[0]];
        let Some((before, older)) = earlier.split_last().filter(|_| !first.has_succeeded) else {
            return false;
        };
        let has =
            |save: &[usize], at: usize| save.iter().any(|&own| self.strand[own] == self.strand[at]);
        let is_auxiliary = |at: usize| is_auxiliary(&self.members[at].candidate.path);
        let stands_alone =
            last.iter().any(|&at| self.members[at].is_resumable && !is_auxiliary(at));
        let is_usual = |at: usize| {
            // Weights that were exported once are not needed beside a whole checkpoint.
            let is_needed = !stands_alone || is_auxiliary(at) || self.members[at].is_resumable;
            // A job may have rotated one series of an adopted folder away, so older saves show less there.
            match older.last() {
                Some(older) => has(older, at) || first.attempt.is_none() && is_needed,
                None => is_needed,
            }
        };
        last.iter().all(|&at| has(before, at))
            && before.iter().any(|&at| !has(last, at) && is_usual(at))
    }
}

#[cfg(test)]
mod tests {

    use crate::{History, Member};

    /// The write times of what a resume restores. Each file is a path, its step, and the second at
    /// which it was written.
    fn resumed(attempt: Option<u32>, files: &[(&str, Option<u64>, i128)]) -> Vec<i128> {
        let member = |&(path, step, second): &(&str, Option<u64>, i128)| Member {
            attempt,
            is_adopted: attempt.is_none(),
            written: Some(second),
            ..Member::at(path, step)
        };
        let history = History::new(files.iter().map(member).collect());
        history.resume(|_| true, false).points.into_iter().map(|at| files[at].2).collect()
    }

    fn stepless(files: &[(&str, i128)]) -> Vec<i128> {
        resumed(Some(1), &Vec::from_iter(files.iter().map(|&(path, second)| (path, None, second))))
    }

    #[test]
    fn files_with_no_step_are_resumed_from_one_save() {
        let saves = [("a.pt", 0), ("b.pt", 1), ("a.pt", 100), ("b.pt", 101), ("a.pt", 200)];
        assert_eq!(stepless(&saves[..3]), [0, 1]);
        assert_eq!(stepless(&saves[..4]), [100, 101]);
        assert_eq!(stepless(&saves), [100, 101]);
        // The job's first save had only its second file.
        assert_eq!(stepless(&saves[1..4]), [100, 101]);
        assert_eq!(stepless(&saves[1..]), [100, 101]);
    }

    #[test]
    fn a_file_that_is_committed_late_stays_in_its_own_save() {
        assert_eq!(stepless(&[("a.pt", 0), ("a.pt", 100), ("b.pt", 1)]), [0, 1]);
    }

    #[test]
    fn a_file_that_comes_only_sometimes_is_not_waited_for() {
        let saves = [("a.pt", 0), ("a.pt", 100), ("b.pt", 101), ("a.pt", 200)];
        assert_eq!(stepless(&saves), [101, 200]);
    }

    #[test]
    fn one_export_does_not_hold_an_adopted_run_back() {
        let files =
            [("ckpt_2.pt", Some(2), 20), ("weights_2.pt", Some(2), 21), ("ckpt_3.pt", Some(3), 30)];
        assert_eq!(resumed(None, &files), [21, 30]);
    }

    #[test]
    fn adopted_series_are_matched_by_number_whatever_their_times() {
        let files = [
            ("D_epoch2.pt", Some(2), 50),
            ("G_epoch2.pt", Some(2000), 40),
            ("G_epoch3.pt", Some(3000), 30),
        ];
        assert_eq!(resumed(None, &files), [50, 40]);
    }
}
