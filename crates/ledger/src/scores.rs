//! The metrics of every checkpoint, which outlast it here so that a report can plot them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tender_pool::{Name, Renaming, Version};

use crate::Ledger;

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Scores {
    /// Each metric's name is kept once, with its number.
    metrics: BTreeMap<String, u32>,
    /// Each name's scores, by version number.
    names: BTreeMap<Name, BTreeMap<u64, Scored>>,
}

#[derive(Debug, Serialize, Deserialize)]
enum Scored {
    /// A checkpoint's own scores. Each value has its metric, and how many steps before the
    /// checkpoint it was measured.
    Own {
        step: Option<u64>,
        lineage: u32,
        has_nans: bool,
        is_captured: bool,
        values: Vec<(u32, f32, u64)>,
    },
    /// What a rule left of the version with this number.
    LeftOf(u64),
}

/// One checkpoint's value of a metric.
#[derive(Debug, Clone, Copy)]
pub struct Score {
    /// The version number that the checkpoint was first stored under.
    pub number: u64,
    /// The step at which the value was measured.
    pub step: Option<u64>,
    pub lineage: u32,
    pub value: f64,
    /// Whether the checkpoint had NaN weights.
    pub has_nans: bool,
    /// Whether a job saved the checkpoint. If not, it was put or adopted.
    pub is_captured: bool,
}

impl Scores {
    pub(crate) fn commit(&mut self, version: &Version) {
        let Some(record) = &version.checkpoint else { return };
        let own = Scored::Own {
            step: version.step,
            lineage: record.lineage,
            has_nans: version.nans() > 0,
            is_captured: version.capture.is_some(),
            values: Vec::new(),
        };
        let versions = self.names.entry(version.name.clone()).or_default();
        versions.insert(version.number, version.origin.map_or(own, Scored::LeftOf));
        if version.origin.is_none() {
            let lag = |metric: &str| {
                Some(version.step?.saturating_sub(*record.metric_steps.get(metric)?))
            };
            self.note(&version.name, version.number, &record.metrics, lag);
        }
    }

    pub(crate) fn note(
        &mut self,
        name: &Name,
        number: u64,
        metrics: &BTreeMap<String, f64>,
        lag: impl Fn(&str) -> Option<u64>,
    ) -> Option<()> {
        let versions = self.names.get_mut(name)?;
        let number =
            if let Scored::LeftOf(origin) = versions.get(&number)? { *origin } else { number };
        let Scored::Own { values, .. } = versions.get_mut(&number)? else { return None };
        for (metric, value) in metrics {
            let lag = lag(metric).unwrap_or(0);
            let next = self.metrics.len() as u32;
            let metric = self
                .metrics
                .get(metric)
                .copied()
                .unwrap_or_else(|| *self.metrics.entry(metric.clone()).or_insert(next));
            values.push((metric, *value as f32, lag));
        }
        Some(())
    }

    pub(crate) fn rename(&mut self, renaming: &Renaming) {
        // All that the new names once had is gone, and is no part of what now moves there.
        self.names.retain(|name, _| !name.is_within(&renaming.to));
        for (old, versions) in std::mem::take(&mut self.names) {
            let moved = versions.into_iter().map(|(number, mut scored)| {
                if let Scored::LeftOf(origin) = &mut scored {
                    *origin = renaming.number(&old, *origin);
                }
                (renaming.number(&old, number), scored)
            });
            self.names.insert(renaming.name(&old).unwrap_or(old.clone()), moved.collect());
        }
    }
}

impl Ledger {
    /// A metric's values for all the checkpoints that a name has ever had, in the order stored.
    pub fn points(&self, name: &Name, metric: &str) -> Vec<Score> {
        let metric = self.scores.metrics.get(metric);
        let point = |(&number, scored): (&u64, &Scored)| {
            let Scored::Own { step, lineage, has_nans, is_captured, values } = scored else {
                return None;
            };
            let (_, value, lag) = values.iter().rfind(|(own, ..)| Some(own) == metric)?;
            Some(Score {
                number,
                step: step.map(|step| step - lag),
                lineage: *lineage,
                value: (*value).into(),
                has_nans: *has_nans,
                is_captured: *is_captured,
            })
        };
        self.scores.names.get(name).into_iter().flatten().filter_map(point).collect()
    }
}
