//! The page of several runs, side by side.

use std::collections::BTreeSet;

use tender_cost::{Key, Millis, Money};
use tender_lifecycle::Books;
use tender_policy::Goal;
use tender_pool::{Name, Result};
use tender_web::page::{Block, Figure, Link, Page};

use super::{TOP, checkpoints, metrics};
use crate::commands::ls;
use crate::terminal::Table;
use crate::terminal::units::{self, dateline};

pub(super) fn page(
    books: &Books<'_>,
    typed: &str,
    runs: &[u32],
    asked: Option<&Goal>,
    is_live: bool,
) -> Result<Page> {
    let state = books.pool.state();
    let names = runs.iter().map(|run| books.name_of(*run)).collect::<Result<Vec<_>>>()?;
    let is_present =
        |(name, _): &(Name, u32)| state.runs.get(name).is_some_and(|run| !run.is_removed);
    let (names, runs): (Vec<_>, Vec<_>) =
        names.into_iter().zip(runs.iter().copied()).filter(is_present).unzip();
    let shown = metrics::chosen(&state, &names, asked.map(|goal| goal.metric.as_str()))?;
    let goal = asked.cloned().or_else(|| shown.iter().find_map(|metric| Goal::implied_by(metric)));
    let mut rows = Vec::from_iter(names.iter().zip(&runs).map(|(name, &run)| {
        let best = goal
            .as_ref()
            .and_then(|goal| state.ranked(metrics::live(&state, name), goal).first().copied());
        let cost = goal
            .as_ref()
            .zip(best)
            .and_then(|(goal, best)| Some(goal.cost(best.metric(&goal.metric)?.value)));
        (
            name,
            run,
            best.or_else(|| metrics::live(&state, name).last()),
            cost.unwrap_or(f64::INFINITY),
        )
    }));
    rows.sort_by(|a, b| a.3.total_cmp(&b.3));

    let statement = books.accounts().statement(
        Millis::MIN..Millis::MAX,
        &[Key::Run],
        Some(&BTreeSet::from_iter(runs.iter().copied())),
    );
    let headings = Vec::from_iter(shown.iter().map(|metric| format!(">{metric}")));
    let before = ["RUN", "STATE", if goal.is_some() { "BEST" } else { "NEWEST" }, ">STEP"];
    let mut table = Table::new(
        before
            .into_iter()
            .chain(headings.iter().map(String::as_str))
            .chain([">KEPT", ">STORAGE SO FAR"]),
    );
    for &(name, run, best, _) in &rows {
        let outcome = match books.ledger.usage.runs[run as usize]
            .attempts
            .last()
            .and_then(|last| last.has_succeeded)
        {
            Some(true) => "finished",
            Some(false) => "stopped",
            None => "running, or died unseen",
        };
        let version = best.map(|held| &held.version);
        let cells = [
            Some(name.to_string()),
            Some(outcome.into()),
            version.map(ToString::to_string),
            version.and_then(|own| Some(own.step?.to_string())),
        ];
        let values = shown.iter().map(|metric| Some(ls::metric(best?.metric(metric)?)));
        let spent = statement
            .rows
            .iter()
            .filter(|row| row.labels[0].as_deref() == Some(name.as_str()))
            .map(|row| row.usd)
            .sum::<Money>();
        let rest =
            [Some(metrics::live(&state, name).count().to_string()), Some(units::money(spent))];
        table.row(
            cells.into_iter().chain(values).chain(rest).map(|cell| cell.unwrap_or("-".into())),
        );
    }

    let winner =
        rows.first().filter(|(.., cost)| cost.is_finite()).and_then(|(_, _, best, _)| *best);
    let winner = winner.zip(goal.as_ref()).and_then(|(best, goal)| {
        let value = units::metric(best.metric(&goal.metric)?.value);
        Some(Figure {
            label: "Best",
            value,
            remark: format!("{}, in {}", goal.metric, best.version),
        })
    });
    let figures = [
        Figure {
            label: "Runs",
            value: units::grouped(&rows.len().to_string()),
            remark: String::new(),
        },
        Figure {
            label: "Storage so far",
            value: units::headline(statement.total.usd),
            remark: crate::commands::cost::word(statement.total.basis).into(),
        },
    ];
    let mut page = Page {
        kind: "Sweep report",
        subject: typed.into(),
        dateline: dateline(
            &goal.map(|goal| format!("Runs are ranked by {goal}.")).unwrap_or_default(),
        ),
        up: is_live.then(|| Link { text: "The whole pool".into(), href: "./".into() }),
        figures: winner.into_iter().chain(figures).collect(),
        ..Page::default()
    };
    let top = &rows[..rows.len().min(TOP)];
    page.add("The runs", [Block::Table(table.into())]);
    page.add(
        "How they trained",
        metrics::charts(books, &Vec::from_iter(top.iter().map(|row| row.0.clone())), &shown),
    );
    page.add(
        "Which checkpoints are kept",
        checkpoints::kept(books, is_live, top.iter().map(|row| row.1))?,
    );
    if rows.len() > TOP {
        page.notes.push(format!("The charts show the first {TOP} runs."));
    }
    Ok(page)
}
