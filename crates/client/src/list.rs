//! Which versions a listing shows, and in what order.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Result;
use tender_policy::Goal;
use tender_pool::{Error, Held, History, Name, Ref, Selector, State, Version, metrics_hint};

use crate::typed;

const SERIES_NAMED: usize = 3;

pub enum ListResult<'a> {
    /// The names that have a live version.
    Names(Vec<&'a History>),
    Versions(Vec<&'a Held>),
}

/// Lists names or versions. `text` is a ref, a name, a prefix ending in `/`, or empty for all
/// names.
pub fn list<'a>(state: &'a State, text: &'a str, trash: bool) -> Result<ListResult<'a>> {
    let is_shown = |held: &&Held| held.trashed_in.is_some() == trash;
    if text.is_empty() || text.ends_with('/') {
        let below = state.names_under(text).map(|(_, history)| history);
        return Ok(if trash {
            ListResult::Versions(below.flat_map(History::in_order).filter(is_shown).collect())
        } else {
            ListResult::Names(
                below.filter(|own| own.versions.values().any(|held| is_shown(&held))).collect(),
            )
        });
    }
    let reference: Ref = typed(text)?;
    let name = &reference.name;
    if reference.selector != Selector::Newest {
        let version =
            if trash { state.resolve_trashed(&reference) } else { state.resolve(&reference) }?;
        return Ok(ListResult::Versions(Vec::from_iter(state.find(&version.name, version.number))));
    }
    let is_known = state.runs.contains_key(name)
        || state.names.get(name).is_some_and(|own| own.renamed_to.is_none());
    Ok(ListResult::Versions(match state.history(name) {
        // A run has no version until its first checkpoint is stored.
        Err(_) if is_known => Vec::new(),
        history => history?.in_order().into_iter().filter(is_shown).collect(),
    }))
}

/// Says where a run's other series of checkpoints are, such as a final `model.pt`, if it has any.
pub fn other_series(state: &State, run: &Name) -> Option<String> {
    let is_its_own = |version: &&Arc<Version>| {
        version.checkpoint.is_some() && version.capture.as_ref().is_some_and(|own| own.run == *run)
    };
    let below = format!("{run}/");
    let newest = state.names_under(&below).filter_map(|(_, history)| history.live().next_back());
    let names = Vec::from_iter(newest.filter(is_its_own).map(|version| version.name.as_str()));
    let more = if names.len() > SERIES_NAMED { " and more" } else { "" };
    let named = names[..names.len().min(SERIES_NAMED)].join(", ");
    (!names.is_empty())
        .then(|| format!("{run} has also stored {named}{more}; see `tender ls {below}`"))
}

/// Ranks, best first, the best version of each run or name, of each series in one run, or all the
/// versions. Any that cannot be ranked come last, and a run's output is left out unless it has a score.
pub fn rank<'a>(state: &State, listed: ListResult<'a>, goal: &Goal) -> Result<Vec<&'a Held>> {
    let is_live = |held: &&Held| held.trashed_in.is_none();
    let best_of = |history: &'a History| {
        let best =
            state.best_first(history.versions.values().filter(is_live), goal).first().copied();
        best.or_else(|| {
            history.in_order().into_iter().rfind(is_live).filter(|Held { version, .. }| {
                version.checkpoint.is_some() && *version.run_or_name() == version.name
            })
        })
    };
    let is_of_names = matches!(listed, ListResult::Names(_));
    let all = match listed {
        ListResult::Names(names) => names.into_iter().filter_map(best_of).collect(),
        ListResult::Versions(versions) => versions,
    };
    if !all.is_empty() && all.iter().all(|held| held.metric(&goal.metric).is_none()) {
        let (metric, hint) = (&goal.metric, metrics_hint(&all, &goal.metric));
        return Err(Error::Missing(format!(
            "none of these versions has the metric {metric}; {hint}"
        ))
        .into());
    }
    let mut ranked = state.best_first(all.iter().copied(), goal);
    let known = std::collections::HashSet::<_>::from_iter(
        ranked.iter().map(|held| std::ptr::from_ref(*held)),
    );
    ranked.extend(all.into_iter().filter(|held| !known.contains(&std::ptr::from_ref(*held))));
    let run_of = |held: &'a Held| held.version.run_or_name();
    if is_of_names && ranked.iter().any(|held| run_of(held) != run_of(ranked[0])) {
        let mut seen = BTreeSet::new();
        ranked.retain(|held| seen.insert(run_of(held)));
    }
    Ok(ranked)
}

/// The metrics of some versions, those that people look at first: scores from notes, then
/// evaluations, then losses and the like. Learning rates and timings are left out if there are others.
pub fn main_metrics<'a>(among: impl IntoIterator<Item = &'a Held>) -> Vec<&'a str> {
    let mut is_noted = BTreeMap::new();
    for held in among {
        for name in held.version.checkpoint.iter().flat_map(|record| record.metrics.keys()) {
            is_noted.entry(name.as_str()).or_insert(false);
        }
        is_noted.extend(held.scores.keys().map(|name| (name.as_str(), true)));
    }
    let rank = |(name, is_noted): (&'a str, bool)| {
        let is_evaluation = ["eval", "val", "test"].iter().any(|start| name.starts_with(start));
        let is_score = is_noted || Goal::implied_by(name).is_some();
        (!is_score, !is_noted, !is_evaluation, name)
    };
    let mut ranked = Vec::from_iter(is_noted.into_iter().map(rank));
    ranked.sort_unstable();
    let has_scores = ranked.first().is_some_and(|(is_other, ..)| !is_other);
    ranked
        .into_iter()
        .filter(|(is_other, ..)| !(*is_other && has_scores))
        .map(|(.., name)| name)
        .collect()
}
