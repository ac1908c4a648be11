//! Versions as JSON.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use tender_pool::{Held, State, Version};

/// A version as JSON, in the form that the command and Python share.
pub fn version_json(state: &State, version: &Version) -> Value {
    let checkpoint = version.checkpoint.as_ref();
    let held = state.find(&version.name, version.number);
    let twins = held.into_iter().flat_map(|held| &held.twins);
    let metrics = held.map(Held::metrics).unwrap_or_default();
    let steps = metrics.iter().filter_map(|(name, metric)| Some((*name, metric.earlier_step?)));
    json!({
        "ref": version.to_string(),
        "kind": version.kind,
        "step": version.step,
        "bytes": version.bytes,
        "resumable": version.is_resumable(),
        "save": version.capture.as_ref().zip(version.save()).map(|(capture, save)| format!("{}.{}", capture.attempt, save.id)),
        "complete": state.is_closed(version),
        "stripped": version.is_stripped(),
        "origin": version.origin.map(|number| format!("{}@{number}", version.name)),
        "nonfinite": version.nonfinite,
        "adapts": version.adapts.as_ref().map(ToString::to_string),
        "derived_from": Vec::from_iter(version.derived_from.iter().map(ToString::to_string)),
        "source": version.source,
        "pruned_by": held.and_then(|held| held.pruned_by.as_ref()),
        "files": version.files,
        "added_bytes": version.added_bytes,
        "time": version.time,
        "tags": state.tags_of(version),
        "attempt": version.capture.as_ref().map(|capture| capture.attempt),
        "layout": checkpoint.map(|checkpoint| &checkpoint.layout),
        "path": checkpoint.map(|checkpoint| &checkpoint.path),
        "lineage": checkpoint.map(|checkpoint| checkpoint.lineage),
        "twins": Vec::from_iter(twins.map(|twin| &twin.checkpoint.path)),
        "abandoned": state.is_abandoned(version),
        "metrics": BTreeMap::from_iter(metrics.iter().map(|(name, metric)| (name, metric.value))),
        "metric_steps": BTreeMap::from_iter(steps),
    })
}
