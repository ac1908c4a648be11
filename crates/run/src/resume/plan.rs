//! Choosing where an attempt goes on from. It depends on the pool alone, so it is the same for every node.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tender_layouts::family;
use tender_pool::{Attempt, Error, Form, Name, Outcome, Ref, Result, State};

use super::admission::{check_unfinished, last_attempt, outcome_of};
use crate::Launch;
use crate::launch::is_restart_of;
use crate::series::{Kept, Stored};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Plan {
    /// `None` to begin a new one.
    pub(crate) lineage: Option<u32>,
    /// By series.
    pub(crate) points: BTreeMap<String, Point>,
    /// The ref of the point that stands for them all.
    pub(crate) from: Option<String>,
    /// Whether an unstored checkpoint in the output folder may be of another lineage.
    pub(crate) may_find_strangers: bool,
    pub(crate) run_began: Option<Timestamp>,
    /// If the attempt before may have stopped in a save, the least number of ranks that it had.
    pub(crate) cut_short: Option<usize>,
    /// Whether some attempt's nodes each had a folder with only their share of a checkpoint.
    pub(crate) is_scattered: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Point {
    pub(crate) kept: Kept,
    pub(crate) companions: Vec<Kept>,
}

impl Plan {
    pub(crate) fn of_launch(state: &State, launch: &Launch) -> Result<Self> {
        let (start, last) = (&launch.start, last_attempt(state, launch));
        let began = last.and_then(|(run, last)| run.attempts.get(&last.lineage));
        let asked = start.from.as_ref().map(ToString::to_string);
        // A scheduler starts a job again with the flags that it had, and must not undo its progress.
        let is_repeated = began.filter(|began| began.asked_from == asked).is_some_and(|began| {
            let is_fork = !start.fresh
                && start.from.as_ref().is_some_and(|from| !is_runs(state, from, &launch.name));
            is_fork
                || began.asked_fresh == start.fresh
                    && began.job.as_deref().is_some_and(is_restart_of)
        });
        if is_repeated || !start.fresh && start.from.is_none() {
            check_unfinished(state, launch)?;
            return Self::resuming(state, &launch.name);
        }
        let origin = start.from.as_ref().map(|from| origin_points(state, from)).transpose()?;
        let (from, points) =
            origin.map_or_else(Default::default, |(from, points)| (Some(from), points));
        Ok(Self {
            lineage: None,
            from,
            may_find_strangers: true,
            ..Self::with(state, &launch.name, points)
        })
    }

    /// From the newest checkpoints of the run's present lineage, or else from where that began.
    pub(crate) fn resuming(state: &State, name: &Name) -> Result<Self> {
        let (stored, attempts) =
            (Stored::of(state, name), state.runs.get(name).map(|run| &run.attempts));
        let newest = stored
            .all()
            .filter(|kept| !kept.is_retired && kept.capture.is_some())
            .max_by_key(|kept| &kept.capture);
        let last = attempts.and_then(|attempts| attempts.values().next_back());
        let lineage =
            last.map_or(1, |last| last.lineage).max(newest.map_or(1, |kept| kept.record.lineage));
        let began = attempts.and_then(|attempts| attempts.get(&lineage));
        let lineage_began = began
            .filter(|began| began.number > 1 || began.asked_fresh || began.asked_from.is_some())
            .map(|began| began.started);
        let is_descendant = |kept: &Kept| match kept.capture {
            Some(_) => kept.record.lineage == lineage,
            None => Some(kept.version.time) > lineage_began,
        };
        let mut points = newest_of_each(&stored, is_descendant);
        let is_stripped = |kept: &&Kept| {
            kept.record.stripped && is_descendant(kept) && state.is_live(&kept.version)
        };
        if let Some(kept) = stored.all().filter(is_stripped).last().filter(|_| points.is_empty()) {
            return Err(Error::Refused(format!(
                "{name} has only stripped checkpoints left, such as {}, and those cannot be resumed; `tender undelete` a whole one, or start over with --fresh",
                kept.version
            )));
        }
        if let Some(Attempt { asked_from: Some(_), resumed_from: Some(origin), .. }) = began {
            match origin_points(state, &origin.parse()?) {
                Ok((_, inherited)) => {
                    for (series, kept) in inherited {
                        points
                            .entry(series)
                            .and_modify(|own| {
                                if kept.record.resumable && !own.record.resumable {
                                    *own = kept.clone()
                                }
                            })
                            .or_insert(kept);
                    }
                }
                Err(error) if points.is_empty() => {
                    return Err(Error::Refused(format!(
                        "{name} goes on from {origin}, but {error}; or choose another start with --from or --fresh"
                    )));
                }
                Err(_) => {}
            }
        }
        let main = points.values().max_by_key(|kept| {
            (kept.version.name == *name, kept.record.resumable, order_of(kept, name))
        });
        let from = main.map(|kept| kept.version.to_string());
        Ok(Self {
            lineage: Some(lineage),
            from,
            may_find_strangers: lineage_began.is_some(),
            ..Self::with(state, name, points)
        })
    }

    fn with(state: &State, name: &Name, points: BTreeMap<String, Kept>) -> Self {
        let run = state.runs.get(name);
        let attempts = || run.into_iter().flat_map(|run| run.attempts.values());
        let last = run.zip(attempts().next_back());
        let cut_short = last
            .filter(|(run, last)| outcome_of(run, last) != Some(Outcome::Succeeded))
            .map(|(run, last)| {
                run.reports
                    .get(&last.number)
                    .and_then(|report| report.world_size)
                    .unwrap_or(1)
                    .max(last.nodes) as usize
            });
        // What was saved in a folder before that showed itself to be a checkpoint is part of it.
        let folders: Vec<_> = points
            .values()
            .filter(|kept| kept.record.form == Form::Folder)
            .map(|kept| format!("{}/", kept.record.path))
            .collect();
        let outermost = points
            .into_iter()
            .filter(|(_, kept)| !folders.iter().any(|folder| kept.record.path.starts_with(folder)));
        Self {
            points: outermost
                .map(|(series, kept)| {
                    (series, Point { companions: companions_of(state, &kept), kept })
                })
                .collect(),
            run_began: attempts().next().map(|first| first.started),
            cut_short,
            is_scattered: attempts().any(|attempt| attempt.folders > 1),
            ..Self::default()
        }
    }

    /// For a folder whose last job, which Tender did not see end, was of the lineage `left_by`.
    pub(crate) fn for_folder_of(self, left_by: Option<u32>) -> Self {
        Self {
            may_find_strangers: left_by
                .map_or(self.may_find_strangers, |left_by| Some(left_by) != self.lineage),
            ..self
        }
    }

    pub(crate) fn main(&self) -> Option<&Kept> {
        let points = self.points.values().map(|point| &point.kept);
        points
            .filter(|kept| Some(kept.version.to_string()) == self.from)
            .min_by_key(|kept| &kept.capture)
    }
}

/// Another run's checkpoints come before this one's own.
pub(super) fn order_of<'a>(kept: &'a Kept, run: &Name) -> impl Ord + use<'a> {
    kept.capture.as_ref().map(|capture| (capture.run == *run, capture))
}

fn run_of(kept: &tender_pool::Version) -> &Name {
    kept.capture.as_ref().map_or(&kept.name, |capture| &capture.run)
}

fn is_runs(state: &State, reference: &Ref, run: &Name) -> bool {
    state.resolve(reference).map_or(reference.name == *run, |version| run_of(&version) == run)
}

/// For each series, the newest that can be resumed from, or else the newest.
fn newest_of_each(stored: &Stored, may_be: impl Fn(&Kept) -> bool) -> BTreeMap<String, Kept> {
    let choose = |(series, all): (&String, &Vec<Kept>)| {
        let newest_first = || all.iter().rev().filter(|kept| !kept.is_retired && may_be(kept));
        Some((
            series.clone(),
            newest_first().find(|kept| kept.record.resumable).or(newest_first().next())?.clone(),
        ))
    };
    stored.series.iter().filter_map(choose).collect()
}

/// A checkpoint with its twins, and the other series of its run as they were at that point.
fn origin_points(state: &State, reference: &Ref) -> Result<(String, BTreeMap<String, Kept>)> {
    let origin = state.resolve(reference)?;
    let Some(record) = &origin.checkpoint else {
        return Err(Error::Refused(format!(
            "{origin} is not a checkpoint that Tender recognises, so it has no place in --out; `tender get` it where the job expects it"
        )));
    };
    if record.stripped {
        return Err(Error::Refused(format!(
            "{origin} is stripped of its optimizer state, so it cannot be resumed; `tender get` it and load it as a model"
        )));
    }
    let own = family(&record.layout, &record.series);
    let is_of_its_time = |kept: &Kept| {
        let is_no_later = match (kept.version.step, origin.step) {
            (Some(step), Some(limit)) => step <= limit,
            _ => kept.capture <= origin.capture,
        };
        let is_other = family(&kept.record.layout, &kept.record.series) != own;
        kept.version == origin
            || is_other
                && is_no_later
                && kept.record.lineage == record.lineage
                && origin.capture.is_some()
    };
    Ok((origin.to_string(), newest_of_each(&Stored::of(state, run_of(&origin)), is_of_its_time)))
}

/// Each is the last that was at its path before the point: in the point's run, or in the one that that forked.
fn companions_of(state: &State, point: &Kept) -> Vec<Kept> {
    if point.record.companions.is_empty() {
        return Vec::new();
    }
    let run = run_of(&point.version);
    let began = state.runs.get(run).and_then(|run| run.attempts.get(&point.record.lineage));
    let origin =
        began.and_then(|began| state.resolve(&began.resumed_from.as_ref()?.parse().ok()?).ok());
    let sources = [Some(&point.version), origin.as_ref()].into_iter().flatten();
    let sources: Vec<_> =
        sources.map(|version| (Stored::of(state, run_of(version)), &version.capture)).collect();
    let find = |path: &String| {
        sources.iter().find_map(|(stored, limit)| {
            let there = stored.all().filter(|kept| {
                !kept.is_retired && kept.record.path == *path && kept.capture <= **limit
            });
            there.last().cloned()
        })
    };
    point.record.companions.iter().filter_map(find).collect()
}
