//! What rules need to know of scores beyond one line of checkpoints: which are the best across
//! runs, which metrics an evaluator is still to add, and which the training has in other files.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::OnceLock;

use jiff::SignedDuration;
use tender_layouts::family;
use tender_policy::{Goal, Keep, Retention};
use tender_pool::{Held, Kind, Name, State, Version, VersionId};

use crate::Terms;

/// The default wait for a score: long enough for an evaluator that runs each night.
const WAIT_FOR_SCORES: SignedDuration = SignedDuration::from_hours(48);

pub(crate) struct Scores<'a> {
    state: &'a State,
    terms: &'a Terms,
    /// The metrics that any note has.
    noted: OnceLock<BTreeSet<String>>,
    /// The best versions across runs, by name and place, so that what a rule leaves of one wins
    /// too.
    winners: OnceLock<BTreeMap<Name, BTreeSet<u64>>>,
}

impl<'a> Scores<'a> {
    pub(crate) fn new(state: &'a State, terms: &'a Terms) -> Self {
        Self { state, terms, noted: OnceLock::new(), winners: OnceLock::new() }
    }

    /// Those of a rule's metrics that are worth waiting for: all if it names a `wait`, and otherwise
    /// those that have ever come by a note.
    pub(crate) fn awaited<'m>(
        &self,
        metrics: impl Iterator<Item = &'m str>,
        wait: Option<SignedDuration>,
    ) -> BTreeMap<String, SignedDuration> {
        let noted = || {
            let scores = || self.state.held().flat_map(|held| held.scores.keys());
            self.noted.get_or_init(|| BTreeSet::from_iter(scores()).into_iter().cloned().collect())
        };
        let awaited = metrics.filter(|metric| wait.is_some() || noted().contains(*metric));
        awaited.map(|metric| (metric.into(), wait.unwrap_or(WAIT_FOR_SCORES))).collect()
    }

    /// Whether a version is among the best across runs. A damaged version beats nothing.
    pub(crate) fn is_winner(&self, version: &Version, damaged: &BTreeSet<VersionId>) -> bool {
        let places = self.winners.get_or_init(|| self.rank(damaged)).get(&version.name);
        places.is_some_and(|places| places.contains(&version.place()))
    }

    fn rank(&self, damaged: &BTreeSet<VersionId>) -> BTreeMap<Name, BTreeSet<u64>> {
        let mut winners = BTreeMap::<_, BTreeSet<_>>::new();
        for rule in self.terms.settings.rules() {
            for (count, goal) in rule.keep_across.iter().flat_map(|keep| keep.across()) {
                let names =
                    self.state.names.iter().filter(|(name, _)| rule.matches_name(name.as_str()));
                let rivals =
                    names.flat_map(|(_, history)| history.versions.values()).filter(|held| {
                        let kind = held.version.kind;
                        held.trashed_in.is_none()
                            && matches!(kind, Kind::Checkpoint | Kind::Model)
                            && rule.matches_kind(kind.as_str())
                            && (damaged.is_empty() || !damaged.contains(&held.version.id()))
                    });
                // An abandoned version keeps a place that it has won, but takes none from the others.
                let all = tender_pool::ranked(rivals, goal);
                let current =
                    all.iter().copied().filter(|held| !self.state.is_abandoned(&held.version));
                for version in leaders(all.iter().copied(), goal, count)
                    .into_iter()
                    .chain(leaders(current, goal, count))
                {
                    winners.entry(version.name.clone()).or_default().insert(version.place());
                }
            }
        }
        winners
    }
}

/// A name's versions, by the files that a framework saves one training under. Lightning's periodic
/// checkpoints are a line of their own, with no scores, beside its best.
pub(crate) struct ScoredFamilies<'a> {
    live: &'a [&'a Held],
    families: OnceCell<BTreeMap<Family<'a>, Vec<&'a Held>>>,
}

/// A run, a lineage, and a [`family`] of series.
type Family<'a> = (&'a Name, u32, String);

fn family_of(version: &Version) -> Option<Family<'_>> {
    let record = version.checkpoint.as_ref()?;
    Some((version.run_or_name(), record.lineage, family(&record.layout, &record.series)))
}

impl<'a> ScoredFamilies<'a> {
    pub(crate) fn among(live: &'a [&'a Held]) -> Self {
        Self { live, families: OnceCell::new() }
    }

    /// The value of [`Retention::scored_elsewhere`] for a version's line.
    pub(crate) fn beside(
        &self,
        version: &'a Version,
        retention: &Retention,
    ) -> BTreeMap<String, bool> {
        let scored = |metric: &str| {
            let own = self.families().get(&family_of(version)?)?;
            let scored = own.iter().filter(|held| held.metric(metric).is_some());
            Some((metric.into(), scored.map(|held| held.version.is_resumable()).max()?))
        };
        retention.rules().flat_map(Keep::metrics).filter_map(scored).collect()
    }

    fn families(&self) -> &BTreeMap<Family<'a>, Vec<&'a Held>> {
        self.families.get_or_init(|| {
            let mut families = BTreeMap::<_, Vec<_>>::new();
            for &held in self.live {
                if let Some(family) = family_of(&held.version) {
                    families.entry(family).or_default().push(held);
                }
            }
            families
        })
    }
}

/// The versions that have the first `count` evaluations in a ranking.
fn leaders<'a>(
    ranked: impl Iterator<Item = &'a Held>,
    goal: &Goal,
    count: usize,
) -> Vec<&'a Version> {
    let (mut counted, mut leaders) = (BTreeSet::new(), Vec::new());
    for held in ranked {
        let (version, metric) = (&*held.version, held.metric(&goal.metric));
        let earlier_step = metric.and_then(|metric| metric.earlier_step);
        // One evaluation takes one place, though `best.pt` and `last.pt` may both have it.
        let value = metric.map(|metric| metric.value.to_bits());
        let is_new = counted.insert((version.run_or_name(), earlier_step.or(version.step), value));
        if counted.len() > count {
            break;
        }
        // The Trainer repeats an evaluation in later checkpoints, which were never evaluated.
        if is_new || earlier_step.is_none() {
            leaders.push(version);
        }
    }
    leaders
}
