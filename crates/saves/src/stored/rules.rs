//! What a keep rule counts together, and what else stays because of what it keeps.

use std::collections::{BTreeMap, BTreeSet};

use tender_layouts::{is_auxiliary, occasion_of};

use super::history::History;
use super::resume::group;

/// How much of a member stays. The variants go from least to most.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Vote {
    Nothing,
    Weights,
    Whole,
    /// Something other than a rule holds the member, and so all of its save.
    Pinned,
}

impl History {
    /// Sorts members into the lines that a rule judges, each oldest first. In a line, each member
    /// supersedes those before it. One whose save was never closed is in a line of its own.
    pub fn lines(&self, members: &[usize]) -> Vec<Vec<usize>> {
        let (closed, open): (Vec<_>, Vec<_>) = members.iter().partition(|&&at| self.is_closed(at));
        let mut lines = Vec::from_iter(open.into_iter().map(|at| vec![at]));
        for mut strand in group(&closed, &self.strand).into_values() {
            strand.sort_by_key(|&at| self.members[at].lineage);
            let goes_on = |a: &usize, b: &usize| {
                self.members[*a].lineage == self.members[*b].lineage && !self.goes_back(*a, *b)
            };
            lines.extend(strand.chunk_by(goes_on).map(Vec::from));
        }
        lines
    }

    /// Whether a later member's step is below an earlier one's. A count within each epoch is not.
    fn goes_back(&self, earlier: usize, later: usize) -> bool {
        let (old, new) = (&self.members[earlier], &self.members[later]);
        let is_next_epoch = self.numbers[later].progress().gt(self.numbers[earlier].progress());
        new.attempt.is_some()
            && old.step.zip(new.step).is_some_and(|(old, new)| new < old)
            && !is_next_epoch
    }

    /// What a resume would restore of each lineage, with what that needs. No rule may take these.
    pub fn resume_points(&self) -> BTreeSet<usize> {
        let lineages = BTreeSet::from_iter(self.members.iter().map(|member| member.lineage));
        let mut points = BTreeSet::new();
        for lineage in lineages {
            let resume = self.resume(|at| self.members[at].lineage == lineage, false);
            let newest = resume
                .skipped
                .iter()
                .filter(|(at, _)| self.is_whole(*at))
                .map(|(at, _)| (self.strand[*at], *at));
            let unfinished = resume.points.iter().filter(|at| !self.members[**at].has_succeeded);
            points.extend(unfinished.flat_map(|at| self.contenders(*at, &resume.points)));
            for at in resume.points.into_iter().chain(BTreeMap::from_iter(newest).into_values()) {
                points.extend(self.fellows(at).iter().copied().chain(self.needs(at)));
            }
        }
        points
    }

    /// The members that a resume of the newest lineage would want, and that are no longer intact.
    /// A job may name a checkpoint as its best only after a rule has let that go.
    pub fn wanted_back(&self) -> BTreeSet<usize> {
        let lineage = self.members.iter().map(|member| member.lineage).max();
        let mut wanted = BTreeSet::new();
        for at in self.resume(|at| Some(self.members[at].lineage) == lineage, false).points {
            let (own, end) = (&self.members[at], self.fellows(at).last().map_or(at, |last| *last));
            let last_at = |path: &String| {
                self.members[..=end].iter().rposition(|other| other.candidate.path == *path)
            };
            let named = own.targets.iter().filter_map(last_at).filter(|named| {
                let named = &self.members[*named];
                !named.is_intact && (!own.is_afresh || named.lineage == own.lineage)
            });
            wanted.extend(named.flat_map(|named| self.fellows(named)));
        }
        wanted
    }

    /// Turns what rules say of each member into what stays of it, so that a save stays or goes as
    /// one and what it names stays with it. `None` is for a member that no rule has judged.
    pub fn spread(&self, votes: &[Option<Vote>]) -> Vec<Vote> {
        let mut spread =
            Vec::from_iter(votes.iter().map(|vote| vote.unwrap_or(Vote::Nothing).min(Vote::Whole)));
        for save in &self.saves {
            let is_auxiliary = |at: usize| is_auxiliary(&self.members[at].candidate.path);
            let has_weights = save.iter().any(|&at| !is_auxiliary(at));
            let best = |is_asked: &dyn Fn(usize) -> bool| {
                save.iter().filter(|&&at| is_asked(at)).filter_map(|&at| votes[at]).max()
            };
            let any = best(&|_| true).unwrap_or(Vote::Nothing);
            // Weights have no optimizer state to lose, so only the members that have some decide that.
            let whole = best(&|at| self.members[at].is_resumable)
                .map_or(any, |vote| vote.max(any.min(Vote::Weights)));
            let whole = if any == Vote::Pinned { Vote::Whole } else { whole };
            for &at in save.iter().filter(|_| save.len() > 1) {
                spread[at] = match whole {
                    Vote::Weights if is_auxiliary(at) && has_weights => Vote::Nothing,
                    Vote::Weights if !self.members[at].is_resumable => Vote::Whole,
                    vote => vote,
                };
            }
        }
        let kept = Vec::from_iter(
            (0..votes.len()).filter(|&at| spread[at] == Vote::Whole && self.members[at].is_intact),
        );
        for at in kept {
            // Nothing resumes from a save of weights alone, so it holds on to no optimizer state.
            let is_resumable = self.fellows(at).iter().any(|own| self.members[*own].is_resumable);
            for &needed in self.needs(at).into_iter().flat_map(|target| self.fellows(target)) {
                let member = &self.members[needed];
                let least = if is_resumable {
                    Vote::Whole
                } else if is_auxiliary(&member.candidate.path) {
                    Vote::Nothing
                } else if member.is_resumable {
                    Vote::Weights
                } else {
                    Vote::Whole
                };
                spread[needed] = spread[needed].max(least);
            }
        }
        spread
    }

    /// For each series that a rule leaves alone only for lack of evidence, the pattern that would describe its layout.
    pub fn unproven(&self, members: &[usize]) -> Vec<String> {
        /// The fewest strands that suggest a series. Two files that differ by a number are more
        /// often two things than two saves.
        const STRANDS_MIN: usize = 3;
        let mut unproven = Vec::new();
        for kin in group(members, &self.kin).into_values() {
            let (at, strands) =
                (kin[kin.len() - 1], BTreeSet::from_iter(kin.iter().map(|&at| self.strand[at])));
            let is_lone = kin.len() == strands.len()
                && occasion_of(&self.members[at].candidate.path).is_none();
            if strands.len() >= STRANDS_MIN && is_lone {
                unproven.extend(self.numbers[at].pattern(&self.numbers[kin[0]]));
            }
        }
        unproven
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Member;

    #[test]
    fn only_a_resumable_save_holds_on_to_the_optimizer_state_of_what_it_names() {
        let vote_for_named = |path| {
            let naming = Member { targets: vec!["ckpt_1.pt".into()], ..Member::at(path, Some(2)) };
            let history = History::new(vec![Member::at("ckpt_1.pt", Some(1)), naming]);
            history.spread(&[Some(Vote::Nothing), Some(Vote::Whole)])[0]
        };
        assert_eq!(["ckpt_2.pt", "weights_2.pt"].map(vote_for_named), [Vote::Whole, Vote::Weights]);
    }
}
