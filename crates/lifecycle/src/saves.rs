//! A run's checkpoints as saves: which of them a rule counts together, and which stay with each other.

use std::collections::{BTreeMap, BTreeSet};

use tender_checkpoints::{Kept, Outputs, Stored, era_of};
use tender_policy::{Candidate, Fate, Stay};
use tender_pool::{Name, State, Version, VersionId};
use tender_saves::{History, Vote};

pub(crate) struct RunSaves {
    stored: Stored,
    history: History,
    /// By version: its place in the history, and the line that it is counted in.
    places: BTreeMap<VersionId, (usize, usize)>,
    /// By version: the twins that were saved after it in its line, if no other version was.
    later_twins: BTreeMap<VersionId, Vec<usize>>,
    /// What a resume of each lineage would restore, with that lineage.
    pub(crate) points: BTreeMap<VersionId, u32>,
    /// The versions of the output that a resume needs.
    outputs: BTreeSet<VersionId>,
}

/// What stays of a run once each save is kept or dropped as a whole.
#[derive(Default)]
pub(crate) struct Bound {
    pub(crate) fates: BTreeMap<VersionId, Fate>,
    /// The saves that are kept, by attempt and id.
    kept_saves: BTreeSet<(u32, u32)>,
}

impl RunSaves {
    pub(crate) fn of(state: &State, run: &Name) -> Self {
        let stored = Stored::of(state, run);
        let history = stored.history(state);
        let id = |at: usize| stored.kept[at].version.id();
        let lines = history.lines(&counted(&stored)).into_iter().enumerate();
        let places =
            lines.flat_map(|(line, members)| members.into_iter().map(move |at| (at, line)));
        let places = places.map(|(at, line)| (id(at), (at, line))).collect();
        let mut points = BTreeMap::from_iter(
            history.resume_points().into_iter().map(|at| (id(at), history.members[at].lineage)),
        );
        let choice =
            Outputs::of(state, run, era_of(state, run)).choose_for(state, &stored, &history);
        for path in choice.targets() {
            let named =
                stored.kept.iter().rfind(|kept| !kept.is_retired() && kept.record.path == *path);
            points.extend(named.map(|kept| (kept.version.id(), kept.record.lineage)));
        }
        let outputs = choice.needed().map(|output| output.id()).collect();
        let later_twins = later_twins(&stored, &history);
        Self { stored, history, places, later_twins, points, outputs }
    }

    /// The versions that hold what was saved after the last version of a line. Lightning's first
    /// `last.ckpt` is a version, and each later one only a twin, which supersedes it all the same.
    pub(crate) fn successors_of(&self, version: &Version) -> impl Iterator<Item = &Version> {
        let twins = self.later_twins.get(&version.id()).into_iter().flatten();
        // Another name may have another rule, which could prune them at the same time.
        twins.map(|at| &*self.stored.kept[*at].version).filter(|own| own.name == version.name)
    }

    /// The line that a version is counted in. Only the versions of one line supersede each other.
    pub(crate) fn line_of(&self, version: &Version) -> usize {
        self.places.get(&version.id()).map_or(usize::MAX, |(_, line)| *line)
    }

    /// The names that the run's checkpoints are stored under.
    pub(crate) fn names(&self) -> BTreeSet<&Name> {
        self.stored
            .kept
            .iter()
            .filter(|kept| !kept.is_trashed)
            .map(|kept| &kept.version.name)
            .collect()
    }

    /// The other checkpoints of a version's save.
    pub(crate) fn fellows(&self, version: &Version) -> impl Iterator<Item = &Kept> {
        let own = self.places.get(&version.id()).map(|(at, _)| *at);
        let all = own.into_iter().flat_map(|at| self.history.fellows(at));
        all.filter(move |at| Some(**at) != own).map(|at| &self.stored.kept[*at])
    }

    /// Fills in a candidate's step and metrics from its save, since an optimizer's file has none of
    /// its own.
    pub(crate) fn complete<'a>(
        &'a self,
        state: &'a State,
        version: &Version,
        mut candidate: Candidate<'a>,
    ) -> Candidate<'a> {
        for Kept { version, record, .. } in self.fellows(version) {
            candidate.step = candidate.step.or(version.step);
            if candidate.metrics.is_none_or(BTreeMap::is_empty) {
                candidate.metrics = Some(&record.metrics);
                candidate.metric_steps = Some(&record.metric_steps);
            }
            if candidate.scores.is_none_or(BTreeMap::is_empty) {
                candidate.scores =
                    state.find(&version.name, version.number).map(|held| &held.scores);
            }
        }
        candidate
    }

    /// Decides each save as a whole, from each version's own fate and whether it is pinned.
    pub(crate) fn bind(&self, own: &BTreeMap<VersionId, (Fate, bool)>) -> Bound {
        let fate_of = |kept: &Kept| own.get(&kept.version.id()).filter(|_| !kept.is_trashed);
        let vote = |kept: &Kept| {
            Some(match fate_of(kept).filter(|_| !kept.is_twin())? {
                (_, true) => Vote::Pinned,
                (Fate { optimizer: Some(_), .. }, _) => Vote::Whole,
                (Fate { weights: Some(_), .. }, _) => Vote::Weights,
                _ => Vote::Nothing,
            })
        };
        let votes = self.history.spread(&Vec::from_iter(self.stored.kept.iter().map(vote)));
        let mut bound = Bound::default();
        for (at, (kept, vote)) in self.stored.kept.iter().zip(votes).enumerate() {
            let Some((own, _)) = fate_of(kept) else { continue };
            let fellows = self
                .history
                .fellows(at)
                .iter()
                .map(|at| &self.stored.kept[*at])
                .filter(|kept| !kept.is_twin());
            let longest =
                fellows.filter_map(|kept| fate_of(kept)?.0.weights).max().unwrap_or(Stay::Unknown);
            let weights = Some(own.weights.map_or(longest, |own| own.max(longest)))
                .filter(|_| vote >= Vote::Weights);
            let optimizer =
                own.optimizer.or(Some(Stay::Unknown.min(longest))).filter(|_| vote >= Vote::Whole);
            let fate = bound
                .fates
                .entry(kept.version.id())
                .or_insert(Fate { weights: None, optimizer: None });
            *fate = Fate {
                weights: fate.weights.max(weights),
                optimizer: fate.optimizer.max(optimizer),
            };
            bound.kept_saves.extend(kept.save().filter(|_| vote >= Vote::Weights));
        }
        bound
    }

    /// Whether a version of the output has files that a kept save, or a resume, needs.
    pub(crate) fn needs_output(&self, output: &Version, bound: &Bound) -> bool {
        let save = output.capture.as_ref().zip(output.output_of.as_ref());
        self.outputs.contains(&output.id())
            || save.is_some_and(|(capture, save)| {
                bound.kept_saves.contains(&(capture.attempt, save.id))
            })
    }

    /// Why a keep rule leaves some of a name's checkpoints alone, and what would let it act.
    pub(crate) fn doubts(&self, name: &Name) -> Vec<String> {
        let own = Vec::from_iter(
            counted(&self.stored)
                .into_iter()
                .filter(|at| self.stored.kept[*at].version.name == *name),
        );
        let doubt = |pattern: String| {
            format!(
                "nothing shows that each {pattern} replaces the one before, so all are kept; if it does, put this in tender.toml: [[layout]] pattern = {pattern:?}"
            )
        };
        self.history.unproven(&own).into_iter().map(doubt).collect()
    }
}

/// The live versions and twins that the run's own job stored.
fn captured(stored: &Stored) -> impl Iterator<Item = usize> {
    let is_captured = |kept: &Kept| {
        !kept.is_trashed && kept.capture.as_ref().is_some_and(|capture| capture.run == stored.run)
    };
    (0..stored.kept.len()).filter(move |at| is_captured(&stored.kept[*at]))
}

/// The live versions that the run's own job stored.
fn counted(stored: &Stored) -> Vec<usize> {
    captured(stored).filter(|at| !stored.kept[*at].is_twin()).collect()
}

/// For each line that ends in twins, its last version and those twins.
fn later_twins(stored: &Stored, history: &History) -> BTreeMap<VersionId, Vec<usize>> {
    if !stored.kept.iter().any(Kept::is_twin) {
        return BTreeMap::new();
    }
    let lines = history.lines(&Vec::from_iter(captured(stored)));
    let ends = lines.into_iter().filter_map(|mut line| {
        let last = line.iter().rposition(|at| !stored.kept[*at].is_twin())?;
        Some((stored.kept[line[last]].version.id(), line.split_off(last + 1)))
    });
    ends.filter(|(_, twins)| !twins.is_empty()).collect()
}
