//! The page of several runs, side by side.

use std::collections::{BTreeMap, BTreeSet};

use tender_cost::{Key, Millis, Money};
use tender_ledger::Point;
use tender_lifecycle::Books;
use tender_policy::Goal;
use tender_pool::{Name, Result, State};
use tender_web::page::{Block, Figure, Link, Page};

use super::{TOP, checkpoints, metrics};
use crate::commands::cost::word;
use crate::terminal::Table;
use crate::terminal::units::{self, dateline};

struct Row {
    name: Name,
    run: u32,
    /// Of all the checkpoints that it has had, so that a run which a rule has emptied is still compared.
    best: Option<Point>,
}

impl Row {
    /// The version that is its best checkpoint now, unless that is gone.
    fn best_number(&self, state: &State) -> Option<u64> {
        let place = self.best?.number;
        let mut live = metrics::live(state, &self.name).map(|held| &held.version);
        Some(live.find(|version| version.place() == place)?.number)
    }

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
            rows.push(Row { name, run, best: None });
        }
    }
    let names = |rows: &[Row]| Vec::from_iter(rows.iter().map(|row| row.name.clone()));
    let shown = metrics::chosen(&state, &names(&rows), asked.map(|goal| goal.metric.as_str()))?;
    let goal = asked.cloned().or_else(|| shown.iter().find_map(|metric| Goal::implied_by(metric)));
    if let Some(goal) = &goal {
        for row in &mut rows {
            let is_nan = |point: &Point| {
                state.find(&row.name, point.number).is_some_and(|held| held.version.nans() > 0)
            };
            let points = books
                .ledger
                .points(&row.name, &goal.metric)
                .into_iter()
                .filter(|point| !is_nan(point));
            row.best = points.min_by(|a, b| goal.cost(a.value).total_cmp(&goal.cost(b.value)));
        }
        let cost = |row: &Row| row.best.map_or(f64::INFINITY, |best| goal.cost(best.value));
        rows.sort_by(|a, b| cost(a).total_cmp(&cost(b)));
    }

    let chosen = BTreeSet::from_iter(rows.iter().map(|row| row.run));
    let statement =
        books.accounts().statement(Millis::MIN..Millis::MAX, &[Key::Run], Some(&chosen));
    let spent =
        BTreeMap::from_iter(statement.rows.iter().map(|row| (row.labels[0].as_deref(), row.usd)));
    let heading = format!(">{}", goal.as_ref().map_or("BEST", |goal| &goal.metric));
    let mut table =
        Table::new(["RUN", &heading, ">AT STEP", "VERSION", "STATE", ">KEPT", ">STORAGE SO FAR"]);
    let start = format!("{}/", typed.trim().trim_end_matches('/'));
    for row @ Row { name, best, .. } in &rows {
        let version =
            row.best_number(&state).map_or("pruned".into(), |number| format!("@{number}"));
        let cells = [
            Some(name.as_str().strip_prefix(&start).unwrap_or(name.as_str()).into()),
            best.map(|best| units::metric(best.value)),
            best.and_then(|best| Some(best.step?.to_string())),
            best.map(|_| version),
            Some(row.outcome(books, &state).into()),
            Some(metrics::live(&state, name).count().to_string()),
            Some(units::money(spent.get(&Some(name.as_str())).copied().unwrap_or(Money::ZERO))),
        ];
        table.row(cells.map(|cell| cell.unwrap_or("-".into())));
    }

    let winner = rows.first().zip(goal.as_ref()).and_then(|(row, goal)| {
        let remark = format!("{}, in {}", goal.metric, row.name);
        Some(Figure { label: "Best", value: units::metric(row.best?.value), remark })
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
        up: is_live.then(|| Link { text: "The whole pool".into(), href: "./".into() }),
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
