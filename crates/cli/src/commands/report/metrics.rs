//! A metric over the steps of some runs, with the checkpoints that are kept.

use std::collections::BTreeMap;

use tender_client::main_metrics;
use tender_lifecycle::Books;
use tender_pool::{Error, Held, Name, Result, State, metrics_hint};
use tender_web::page::{Block, Lines, PlotLine, Point};

use crate::terminal::units;

/// The most metric charts on a page.
const CHARTS_MAX: usize = 2;

pub(super) fn live<'a>(state: &'a State, run: &Name) -> impl Iterator<Item = &'a Held> + use<'a> {
    let versions = state.names.get(run).into_iter().flat_map(|history| history.versions.values());
    versions.filter(|held| held.trashed_in.is_none())
}

/// The live versions of all of a run's series.
pub(super) fn kept_by<'a>(state: &'a State, run: &Name) -> impl Iterator<Item = &'a Held> {
    state.versions_of(run).filter(|held| held.trashed_in.is_none())
}

/// The metric that was asked for, or the main ones of these runs.
pub(super) fn chosen<'a>(
    state: &'a State,
    runs: &[Name],
    asked: Option<&'a str>,
) -> Result<Vec<&'a str>> {
    let all = Vec::from_iter(runs.iter().flat_map(|run| kept_by(state, run)));
    match asked {
        Some(metric) if all.iter().all(|held| held.metric(metric).is_none()) => {
            Err(Error::Missing(format!(
                "no checkpoint has the metric {metric}; {}",
                metrics_hint(&all, metric)
            )))
        }
        Some(metric) => Ok(vec![metric]),
        None => Ok(main_metrics(all).into_iter().take(CHARTS_MAX).collect()),
    }
}

/// A chart for each metric. One run has a line for each of its lineages; several runs have one
/// each, for their newest.
pub(super) fn charts(books: &Books<'_>, runs: &[Name], metrics: &[&str]) -> Vec<Block> {
    let state = books.pool.state();
    let lines_of = |run: &Name, metric: &str| {
        let kept = BTreeMap::from_iter(
            live(&state, run).map(|held| (held.version.place(), &held.version)),
        );
        let mut lineages = BTreeMap::<_, Vec<_>>::new();
        for point in books.ledger.points(run, metric) {
            let step = point.step.unwrap_or(point.number);
            let dot = kept
                .get(&point.number)
                .map(|version| format!("{version}, step {step}: {}", units::metric(point.value)));
            lineages.entry(point.lineage).or_default().push(Point {
                step: step as f64,
                value: point.value,
                dot,
            });
        }
        let line = |(lineage, points)| {
            let name =
                if runs.len() > 1 { run.to_string() } else { format!("from attempt {lineage} on") };
            PlotLine { name, points }
        };
        Vec::from_iter(
            lineages.into_iter().rev().take(if runs.len() > 1 { 1 } else { super::TOP }).map(line),
        )
    };
    let chart = |metric: &&str| Lines {
        title: format!("{metric}, by step"),
        lines: runs.iter().flat_map(|run| lines_of(run, metric)).collect(),
    };
    let charts = Vec::from_iter(metrics.iter().map(chart).filter(|chart| !chart.lines.is_empty()));
    let remark = (!charts.is_empty()).then(|| "A line goes through every checkpoint that had the metric, and a dot marks each one that is kept.".into());
    charts.into_iter().map(Block::Lines).chain([Block::Text(Vec::from_iter(remark))]).collect()
}
