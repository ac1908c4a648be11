//! A version's metrics, and what `@best=METRIC` means.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tender_policy::{Goal, did_you_mean};

use super::{Held, State};
use crate::{Error, Name, Ref, Selector, Version};

/// The most metric names that an error lists.
const METRICS_SHOWN: usize = 12;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Metric {
    pub value: f64,
    /// The step at which the metric was measured, if that is before the version's own.
    pub earlier_step: Option<u64>,
}

impl Held {
    /// The version's value for a metric. A score from a note overrides what the checkpoint says of
    /// itself.
    pub fn metric(&self, name: &str) -> Option<Metric> {
        if let Some(&value) = self.scores.get(name) {
            return Some(Metric { value, earlier_step: None });
        }
        let record = self.version.checkpoint.as_ref()?;
        let earlier_step = record.metric_steps.get(name).copied();
        Some(Metric { value: *record.metrics.get(name)?, earlier_step })
    }

    pub fn metrics(&self) -> BTreeMap<&str, Metric> {
        let own = self.version.checkpoint.iter().flat_map(|record| record.metrics.keys());
        let names = own.chain(self.scores.keys());
        names.filter_map(|name| Some((name.as_str(), self.metric(name)?))).collect()
    }
}

/// Ranks versions best first, leaving out those with no such metric or with NaN weights. In a tie,
/// one that was measured at its own step goes first, then one under its run's own name, and then
/// the earliest.
pub fn ranked<'a>(among: impl IntoIterator<Item = &'a Held>, goal: &Goal) -> Vec<&'a Held> {
    let mut scored = Vec::from_iter(among.into_iter().filter_map(|held| {
        let metric = held.metric(&goal.metric)?;
        let is_aside = *held.version.run_or_name() != held.version.name;
        let order = (metric.earlier_step.is_some(), is_aside, held.stored_in, held.version.number);
        (held.version.nans() == 0).then(|| (goal.cost(metric.value), order, held))
    }));
    scored.sort_unstable_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)));
    scored.into_iter().map(|(.., held)| held).collect()
}

impl State {
    /// Ranks versions as [`ranked`] does, but with the abandoned ones last. People start afresh or
    /// roll back to be rid of a training, such as one whose scores came from a leak.
    pub fn best_first<'a>(
        &self,
        among: impl IntoIterator<Item = &'a Held>,
        goal: &Goal,
    ) -> Vec<&'a Held> {
        let mut ranked = ranked(among, goal);
        ranked.sort_by_cached_key(|held| self.is_abandoned(&held.version));
        ranked
    }

    pub(super) fn best(&self, reference: &Ref, trashed: bool) -> Option<Arc<Version>> {
        let (Selector::Best(goal) | Selector::BestBelow(goal)) = &reference.selector else {
            return None;
        };
        // A version in the trash is chosen only if it beats all live ones.
        let among =
            self.rivals(reference).into_iter().filter(|held| trashed || held.trashed_in.is_none());
        let best = *self.best_first(among, goal).first()?;
        (best.trashed_in.is_some() == trashed).then(|| best.version.clone())
    }

    /// The versions of a name, trashed or not. A run's name also stands for its other series, such as its `best.pt`.
    pub fn versions_of<'a>(&'a self, name: &Name) -> impl Iterator<Item = &'a Held> {
        let all = self.names_within(name).flat_map(|(_, history)| history.versions.values());
        all.filter(|held| held.version.belongs_to(name))
    }

    /// The versions that a `@best` chooses among, trashed or not.
    fn rivals(&self, Ref { name, selector }: &Ref) -> Vec<&Held> {
        if matches!(selector, Selector::BestBelow(_)) {
            self.names_within(name).flat_map(|(_, history)| history.versions.values()).collect()
        } else {
            self.versions_of(name).collect()
        }
    }

    pub(super) fn why_no_best(&self, reference: &Ref, goal: &Goal) -> Error {
        let (name, metric) = (&reference.name, &goal.metric);
        let live = Vec::from_iter(
            self.rivals(reference).into_iter().filter(|held| held.trashed_in.is_none()),
        );
        let below = Ref { name: name.clone(), selector: Selector::BestBelow(goal.clone()) };
        Error::Missing(
            if live.is_empty() && self.rivals(&below).iter().any(|held| held.trashed_in.is_none()) {
                format!("nothing is stored as {name}; for the names below it, write {below}")
            } else if live.is_empty() {
                format!("nothing is stored as {name}; `tender ls` lists the names")
            } else if live.iter().any(|held| held.metric(metric).is_some()) {
                format!("every version of {name} that has {metric} has NaN weights")
            } else {
                format!(
                    "no version of {name} has the metric {metric}; {}",
                    metrics_hint(&live, metric)
                )
            },
        )
    }
}

/// What to try, when none of these versions has a metric.
pub fn metrics_hint(among: &[&Held], metric: &str) -> String {
    let known = BTreeSet::from_iter(among.iter().flat_map(|held| held.metrics().into_keys()));
    if known.is_empty() {
        return format!("add it with `tender note REF --metric {metric}=VALUE`");
    }
    let shown = Vec::from_iter(known.iter().copied().take(METRICS_SHOWN)).join(", ");
    format!("they have {shown}{}", did_you_mean(metric, known))
}
