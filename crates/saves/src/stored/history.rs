//! A run's stored checkpoints, sorted into saves and strands.

use std::collections::{BTreeMap, BTreeSet};

use tender_layouts::{Candidate, is_auxiliary, training_of};

use super::member::Member;
use super::unrecorded::{Sorted, Unrecorded};
use crate::numbering::{Learner, Numbering, Numbers, Recent};

/// The weights that an optimizer was saved for are among this many checkpoints before it.
const NEIGHBOURS: usize = 64;

/// A run's stored checkpoints, sorted into saves and strands. A member is referred to by its index
/// in `members`.
#[derive(Default)]
pub struct History {
    /// The stored checkpoints, oldest first.
    pub members: Vec<Member>,
    /// What is known of each series' numbers, by [`Numbers::family`].
    numberings: BTreeMap<String, Numbering>,
    strand_names: Vec<String>,
    /// For each member: its strand, its save, and the series that it would be of without evidence.
    pub(super) strand: Vec<usize>,
    pub(super) save: Vec<usize>,
    pub(super) kin: Vec<usize>,
    pub(super) numbers: Vec<Numbers>,
    /// The members of each save.
    pub(super) saves: Vec<Vec<usize>>,
    /// The intact members that were saved at each path.
    at_path: BTreeMap<String, Vec<usize>>,
    /// Saves with no record, which are taken to lack a checkpoint that the save before had.
    lacking: BTreeSet<usize>,
}

/// Gives each distinct key the next number.
fn number<K: Ord>(known: &mut BTreeMap<K, usize>, key: K) -> usize {
    let next = known.len();
    *known.entry(key).or_insert(next)
}

impl History {
    pub fn new(members: Vec<Member>) -> Self {
        let numbers = Vec::from_iter(members.iter().map(|member| Numbers::of(&member.candidate)));
        let series = Vec::from_iter(numbers.iter().map(Numbers::family));
        let mut history =
            Self { numberings: learn(&members, &series, &numbers), ..Self::default() };
        let (mut strands, mut kins) = (BTreeMap::new(), BTreeMap::new());
        for ((member, series), numbers) in members.iter().zip(&series).zip(&numbers) {
            let numbering = &history.numberings[series];
            let continues = member.numbering.as_ref().and_then(|own| own.continues.clone());
            // Checkpoints that were put by hand form one line, whatever their folders were called.
            let strand = match member.attempt {
                Some(_) => continues
                    .clone()
                    .unwrap_or_else(|| numbers.strand(numbering, &member.layout, member.step)),
                None => member.candidate.series(),
            };
            let kin = continues.map_or_else(
                || (numbers.key(numbering), training_of(&member.candidate.path)),
                |strand| (strand, String::new()),
            );
            history.kin.push(number(&mut kins, kin));
            let at = number(&mut strands, strand.clone());
            history.strand_names.extend(Some(strand).filter(|_| at == history.strand_names.len()));
            history.strand.push(at);
        }
        // All members of a strand get the same `kin`, even if several launches share the strand.
        let mut first_kin = BTreeMap::new();
        for (strand, kin) in history.strand.iter().zip(&mut history.kin) {
            *kin = *first_kin.entry(strand).or_insert(*kin);
        }
        for (at, member) in members.iter().enumerate().filter(|(_, member)| member.is_intact) {
            history.at_path.entry(member.candidate.path.clone()).or_default().push(at);
        }
        (history.members, history.numbers) = (members, numbers);
        history.find_saves();
        history
    }

    fn find_saves(&mut self) {
        let Self { members, strand, kin, numbers, .. } = &*self;
        let Unrecorded { leaders, cut_short } =
            Sorted { members, strand, kin, numbers }.unrecorded();
        let mut known = BTreeMap::new();
        for (at, member) in self.members.iter().enumerate() {
            let recorded = member.binding.map(|binding| (member.attempt, binding.id));
            let save = number(&mut known, recorded.ok_or(leaders[at]));
            self.saves.resize(known.len(), Vec::new());
            self.saves[save].push(at);
            self.save.push(save);
        }
        self.lacking = cut_short.into_iter().map(|at| self.save[at]).collect();
    }

    pub(crate) fn numberings(&self) -> &BTreeMap<String, Numbering> {
        &self.numberings
    }

    /// The path that a member shares with those that it supersedes, with `#` for what differs.
    pub fn strand_name(&self, at: usize) -> &str {
        &self.strand_names[self.strand[at]]
    }

    /// The strand that a checkpoint which is not stored would belong to.
    pub fn strand_of(&self, candidate: &Candidate, layout: &str, step: Option<u64>) -> String {
        let series = candidate.series();
        let is_beside = |member: &&Member| {
            member.candidate.parent() == candidate.parent() && member.candidate.series() == series
        };
        let heirs =
            self.members.iter().rev().filter(|member| {
                member.numbering.as_ref().is_some_and(|own| own.continues.is_some())
            });
        let continued =
            heirs.filter(is_beside).find_map(|member| member.numbering.as_ref()?.continues.clone());
        let numbering =
            self.numberings.get(&Numbers::of(candidate).family()).cloned().unwrap_or_default();
        continued.unwrap_or_else(|| Numbers::of(candidate).strand(&numbering, layout, step))
    }

    /// The newest member of each strand, oldest first.
    pub(crate) fn newest_of_each_strand(&self) -> BTreeSet<usize> {
        let newest =
            BTreeMap::from_iter(self.strand.iter().enumerate().map(|(at, strand)| (strand, at)));
        newest.into_values().collect()
    }

    /// The members of a member's save, itself among them.
    pub fn fellows(&self, at: usize) -> &[usize] {
        &self.saves[self.save[at]]
    }

    /// Whether all of a member's save was committed, whatever has become of it since.
    pub fn is_closed(&self, at: usize) -> bool {
        self.members[at]
            .binding
            .map_or(!self.lacking.contains(&self.save[at]), |binding| binding.is_closed)
    }

    /// Whether all of a member's save is there to be restored.
    pub fn is_whole(&self, at: usize) -> bool {
        let fellows = self.fellows(at).iter().map(|at| &self.members[*at]);
        let size = fellows
            .clone()
            .filter_map(|member| member.binding)
            .filter(|binding| binding.is_closed)
            .map(|binding| binding.size)
            .max();
        let intact = BTreeSet::from_iter(
            fellows.filter(|member| member.is_intact).map(|member| &member.candidate.path),
        );
        self.members[at].is_intact
            && self.is_closed(at)
            && intact.len() >= size.unwrap_or(1) as usize
    }

    /// How many of the weights of a member's save are NaN, if any could be read.
    pub fn nans(&self, at: usize) -> Option<u64> {
        let fellows = self.fellows(at).iter().map(|at| &self.members[*at]);
        let weights = fellows.clone().filter(|member| !is_auxiliary(&member.candidate.path));
        let output = fellows.filter_map(|member| member.binding?.output_nans).max();
        weights.filter_map(|member| member.nans).chain(output).reduce(u64::saturating_add)
    }

    /// The other members that one member needs: what it names, and the weights that an optimizer
    /// was saved for. Each is the last that was at its path by then.
    pub fn needs(&self, at: usize) -> Vec<usize> {
        let own = &self.members[at];
        let end = self.fellows(at).last().map_or(at, |last| *last);
        let earlier = || (0..=end).rev().filter(|other| self.members[*other].is_intact);
        let is_at =
            |path: &String| self.at_path.get(path)?.iter().copied().rfind(|other| *other <= end);
        let mut needs = Vec::from_iter(own.targets.iter().filter_map(is_at));
        needs.retain(|other| !own.is_afresh || self.members[*other].lineage == own.lineage);
        let path = &own.candidate.path;
        if own.step.is_some() && self.fellows(at).len() == 1 && is_auxiliary(path) {
            let is_weights = |other: &usize| {
                let Member { candidate, step, lineage, .. } = &self.members[*other];
                (*step, *lineage) == (own.step, own.lineage)
                    && !is_auxiliary(&candidate.path)
                    && !candidate.is_overwritten()
                    && training_of(&candidate.path) == training_of(path)
            };
            needs.extend(earlier().take(NEIGHBOURS).find(is_weights));
        }
        needs.retain(|other| *other != at);
        needs
    }
}

/// Each series' numbering: what was recorded, and what can be learnt from the checkpoints that have
/// no record.
fn learn(
    members: &[Member],
    series: &[String],
    numbers: &[Numbers],
) -> BTreeMap<String, Numbering> {
    let mut learners = BTreeMap::<_, Learner>::new();
    for ((member, series), numbers) in members.iter().zip(series).zip(numbers) {
        let learner = learners.entry(series).or_default();
        match &member.numbering {
            Some(recorded) => {
                learner.numbering.counting |= recorded.counting;
                learner.numbering.separating |= recorded.separating;
            }
            // A step that is in the path may have been taken from there, which shows nothing.
            None => {
                let inner_step =
                    member.step.filter(|step| member.is_resumable || !numbers.has(*step));
                learner.note(
                    Recent { numbers: numbers.clone(), time: 0, inner_step, inner_epoch: None },
                    true,
                );
            }
        }
    }
    learners.into_iter().map(|(series, learner)| (series.clone(), learner.numbering)).collect()
}
