//! The page of several runs, side by side.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Included};

use tender_cost::{GroupBy, Millis, Money};
use tender_lifecycle::Books;
use tender_policy::Goal;
use tender_pool::{Held, Metric, Name, Result, Run, State, Version};
use tender_web::page::{Block, Figure, Hyperlink, Page};

use super::{TOP, checkpoints, metrics};
use crate::commands::cost::word;
use crate::terminal::TextTable;
use crate::terminal::units::{self, dateline};

struct SweepRow<'a> {
    name: Name,
    run: u32,
    best: Option<Best<'a>>,
}

/// The best checkpoint that a run has had, so that a run which a rule has emptied is still compared.
#[derive(Clone, Copy)]
struct Best<'a> {
    value: f64,
    /// The step at which the value was measured.
    step: Option<u64>,
    /// The checkpoint's version. `None` if it has been pruned or removed.
    kept: Option<&'a Version>,
    is_abandoned: bool,
}

impl<'a> Best<'a> {
    /// The best among these versions, as `@best` chooses it.
    fn kept(state: &State, among: impl Iterator<Item = &'a Held>, goal: &Goal) -> Option<Self> {
        let held = *state.best_first(among, goal).first()?;
        let Metric { value, earlier_step } = held.metric(&goal.metric)?;
        Some(Self {
            value,
            step: earlier_step.or(held.version.step),
            kept: Some(&held.version),
            is_abandoned: state.is_abandoned(&held.version),
        })
    }

    fn of(books: &Books<'_>, state: &'a State, run: &Name, goal: &Goal) -> Option<Self> {
        let is_of_inner_run = |name: &Name| {
            let mut between = state.runs.range::<Name, _>((Excluded(run), Included(name)));
            between.any(|(inner, _)| name.is_within(inner))
        };
        let series = state.names_within(run).filter(|(name, _)| !is_of_inner_run(name));
        // What has been pruned from before a rollback or a fresh start may have been abandoned.
        let restart = state.runs.get(run).map_or(1, Run::era);
        let gone = series.flat_map(|(name, history)| {
            let live = BTreeSet::from_iter(history.live().map(|version| version.place()));
            let points = books.ledger.points(name, &goal.metric).into_iter();
            let own = points.filter(move |point| {
                if point.is_captured { point.lineage >= restart } else { name == run }
            });
            own.filter(move |point| !point.has_nans && !live.contains(&point.number))
        });
        let gone = gone.map(|point| Self {
            value: point.value,
            step: point.step,
            kept: None,
            is_abandoned: false,
        });
        // The ledger keeps 32 bits of a value. In a tie, the one that is kept comes first.
        let cost = |best: &Self| goal.cost(best.value) as f32;
        let kept = Self::kept(state, metrics::kept_by(state, run), goal);
        kept.into_iter()
            .chain(gone)
            .min_by(|a, b| (a.is_abandoned.cmp(&b.is_abandoned)).then(cost(a).total_cmp(&cost(b))))
    }

    /// The checkpoint's ref, without its run's name.
    fn version(&self, run: &Name) -> String {
        let Some(version) = self.kept else { return "not kept".into() };
        let series = version.name.as_str().strip_prefix(run.as_str()).unwrap_or_default();
        let mark = if self.is_abandoned { " (abandoned)" } else { "" };
        format!("{}@{}{mark}", series.trim_start_matches('/'), version.number)
    }
}

impl SweepRow<'_> {
    fn outcome(&self, books: &Books<'_>, state: &State) -> &'static str {
        let newest = state.names.get(&self.name).and_then(|history| history.live().next_back());
        let last = books.ledger.usage.runs[self.run as usize].attempts.last();
        match last.and_then(|last| last.has_succeeded) {
            _ if newest.is_some_and(|newest| newest.nans() > 0) => "NaN",
            Some(true) => "finished",
            Some(false) => "stopped",
            None => "running, or died unseen",
        }
    }
}

pub(super) fn page(
    books: &Books<'_>,
    typed: &str,
    runs: &[u32],
    asked: Option<&Goal>,
    is_live: bool,
) -> Result<Page> {
    let (state, mut rows) = (books.pool.state(), Vec::new());
    for &run in runs {
        let name = books.name_of(run)?;
        if state.runs.get(&name).is_some_and(|own| !own.is_removed) {
            rows.push(SweepRow { name, run, best: None });
        }
    }
    let names = |rows: &[SweepRow<'_>]| Vec::from_iter(rows.iter().map(|row| row.name.clone()));
    let shown = metrics::chosen(&state, &names(&rows), asked.map(|goal| goal.metric.as_str()))?;
    let goal = asked.cloned().or_else(|| shown.iter().find_map(|metric| Goal::implied_by(metric)));
    if let Some(goal) = &goal {
        for row in &mut rows {
            row.best = Best::of(books, &state, &row.name, goal);
        }
        let cost =
            |row: &SweepRow<'_>| row.best.map_or(f64::INFINITY, |best| goal.cost(best.value));
        rows.sort_by(|a, b| cost(a).total_cmp(&cost(b)));
        rows.sort_by_key(|row| row.best.is_none_or(|best| best.is_abandoned));
    }

    let chosen = BTreeSet::from_iter(rows.iter().map(|row| row.run));
    let statement = books.accounts().statement(
        Millis::MIN..Millis::MAX,
        &[GroupBy::Run],
        Some(&books.accounts_of_runs(&Vec::from_iter(chosen.iter().copied()))),
    );
    let spent =
        BTreeMap::from_iter(statement.rows.iter().map(|row| (row.labels[0].as_deref(), row.usd)));
    let heading = format!(">{}", goal.as_ref().map_or("BEST", |goal| &goal.metric));
    let mut table = TextTable::new([
        "RUN",
        &heading,
        ">AT STEP",
        "VERSION",
        "STATE",
        ">KEPT",
        ">STORAGE SO FAR",
    ]);
    let start = format!("{}/", typed.trim().trim_end_matches('/'));
    for row @ SweepRow { name, best, .. } in &rows {
        let cells = [
            Some(name.as_str().strip_prefix(&start).unwrap_or(name.as_str()).into()),
            best.map(|best| units::metric(best.value)),
            best.and_then(|best| Some(best.step?.to_string())),
            best.map(|best| best.version(name)),
            Some(row.outcome(books, &state).into()),
            Some(metrics::live(&state, name).count().to_string()),
            Some(units::money(spent.get(&Some(name.as_str())).copied().unwrap_or(Money::ZERO))),
        ];
        table.row(cells.map(|cell| cell.unwrap_or("-".into())));
    }

    let winner = goal.as_ref().and_then(|goal| {
        let best = Best::kept(
            &state,
            rows.iter().flat_map(|row| metrics::kept_by(&state, &row.name)),
            goal,
        )?;
        let remark = format!("{}, in {}", goal.metric, best.kept?);
        Some(Figure { label: "Best kept", value: units::metric(best.value), remark })
    });
    let (usd, basis) = (statement.total.usd, statement.total.basis);
    let figures = [
        Figure {
            label: "Runs",
            value: units::grouped(&rows.len().to_string()),
            remark: String::new(),
        },
        Figure { label: "Storage so far", value: units::headline(usd), remark: word(basis).into() },
    ];
    let unranked = || "To rank the runs, give --metric NAME:min or --metric NAME:max.".into();
    let mut page = Page {
        kind: "Sweep report",
        subject: typed.into(),
        dateline: dateline(
            &goal.map_or_else(unranked, |goal| format!("Runs are ranked by {goal}.")),
        ),
        up: is_live.then(|| Hyperlink { text: "The whole pool".into(), href: "./".into() }),
        figures: winner.into_iter().chain(figures).collect(),
        ..Page::default()
    };
    let top = &rows[..rows.len().min(TOP)];
    page.add("The runs", [Block::Table(table.into())]);
    page.add("How they trained", metrics::charts(books, &names(top), &shown));
    page.add(
        "Which checkpoints are kept",
        checkpoints::kept(books, is_live, top.iter().map(|row| row.run))?,
    );
    if rows.len() > TOP {
        page.notes.push(format!("The charts show the first {TOP} runs."));
    }
    Ok(page)
}
