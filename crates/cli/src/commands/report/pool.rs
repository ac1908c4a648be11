//! The page of a whole pool, or of a team or a period of it.

use std::cmp::Reverse;

use tender_client::budgets::overspend;
use tender_cost::{GroupBy, Money, Row, Statement};
use tender_pool::Result;
use tender_web::page::{Bar, Bars, Block, Figure, Page};

use super::{Subject, TOP, checkpoints, history};
use crate::commands::cost::{budgets, footnotes, word};
use crate::terminal::units::{self, dateline};

pub(super) fn page(subject: &Subject<'_>) -> Result<Page> {
    let &Subject { ref books, team, period, .. } = subject;
    let (by_run, budgets) = (subject.statement(&[GroupBy::Run]), budgets::of(books, period, team));
    let (total, place) = (&by_run.total, books.pool.location().describe(""));
    let time = match period {
        Some(period) => format!("It covers {period}; its advice and forecasts are for today."),
        None => format!("Its records begin on {}.", history::day(total.span.start)),
    };
    let idle = if total.idle_usd.is_some() {
        "at most, and a part of compute"
    } else {
        "no wait has a price"
    };
    let mut page = Page {
        kind: if team.is_some() { "Team report" } else { "Pool report" },
        subject: team.map_or(place.clone(), |team| format!("{team}, in {place}")),
        dateline: dateline(&time),
        figures: vec![
            Figure {
                label: "Storage so far",
                value: units::headline(total.usd),
                remark: word(total.basis).into(),
            },
            Figure {
                label: "Idle GPUs",
                value: total.idle_usd.map_or("unknown".into(), units::headline),
                remark: idle.into(),
            },
            forecast(subject),
            subject.avoidable(),
        ],
        warnings: budgets
            .iter()
            .filter_map(overspend)
            .map(|text| units::capitalised(&text) + ".")
            .collect(),
        summary: if team.is_none() && period.is_none() {
            summary(subject, &by_run)
        } else {
            Vec::new()
        },
        notes: footnotes(books, &by_run.tiers).lines().map(Into::into).collect(),
        ..Page::default()
    };
    page.add("Budgets", [Block::Table(budgets::table(&budgets).into())]);
    page.add("What to do", subject.what_to_do());
    page.add("Cost by month", history::cost_by_month(subject));
    let has_teams = team.is_none() && !books.terms.settings.teams.all().is_empty();
    let teams =
        has_teams.then(|| bars(subject, &subject.statement(&[GroupBy::Team]), Some("Team")));
    page.add(
        "Who pays",
        teams.into_iter().chain([bars(subject, &by_run, has_teams.then_some("Run"))]),
    );
    if team.is_some() || period.is_some() {
        let by = |key, title| bars(subject, &subject.statement(&[key]), Some(title));
        page.add("What it is for", [by(GroupBy::Name, "Data"), by(GroupBy::Tier, "Tier")]);
        return Ok(page);
    }
    page.add("Bytes by tier", history::bytes_by_tier(subject, total.span.start)?);
    let runs = books.ledger.usage.runs.len() as u32;
    let newest = (0..runs)
        .rev()
        .filter(|run| books.ledger.saves_of(*run).any(|(_, saves)| !saves.is_empty()));
    page.add(
        "Checkpoints of the newest runs",
        checkpoints::kept(books, subject.is_live, newest.take(TOP))?,
    );
    Ok(page)
}

fn forecast(Subject { books, team, advised, .. }: &Subject<'_>) -> Figure {
    let Some(team) = team else {
        let value = units::headline(advised.advice.projected_usd);
        return Figure {
            label: "Next 12 months",
            value,
            remark: "forecast, if nothing is added".into(),
        };
    };
    let all = books.monthly_spend(books.this_month());
    let own = all.iter().find(|own| own.team.as_deref() == Some(team.trim()));
    let value = units::headline(own.map_or(Money::ZERO, |own| own.spending.per_month));
    Figure { label: "Each month", value, remark: "forecast, at today's size".into() }
}

fn summary(Subject { books, .. }: &Subject<'_>, by_run: &Statement) -> Vec<String> {
    let state = books.pool.state();
    let live = || state.held().filter(|held| held.trashed_in.is_none());
    let files = live().map(|held| held.version.bytes).fold(0, u64::saturating_add);
    let held = by_run.total.held_bytes.try_into().unwrap_or(u64::MAX);
    vec![
        format!(
            "The pool holds {}, which would be {} as plain files. With its trash it takes {}, at {} a month.",
            units::count(live().count(), "version"),
            units::bytes(files),
            units::bytes(held),
            units::money(books.accounts().usd_per_month()),
        ),
        format!(
            "It has had {}. Of the cost so far, {} is for data that no run made or read, and for upkeep.",
            units::count(books.ledger.usage.runs.len(), "run"),
            units::money(by_run.unallocated),
        ),
    ]
}

/// A bar chart of a statement with one key. Idle time is shown only if the key names who pays.
fn bars(subject: &Subject<'_>, statement: &Statement, title: Option<&'static str>) -> Block {
    let key = statement.keys[0];
    let costs = |row: &&Row| [row.usd, row.idle_usd.filter(|_| key.is_payer()).unwrap_or_default()];
    let mut rows =
        Vec::from_iter(statement.rows.iter().filter(|row| key.is_payer() || row.usd > Money::ZERO));
    rows.sort_by_key(|row| Reverse(costs(row).into_iter().sum::<Money>()));
    let bar = |label: String, href, rows: &[&Row]| {
        let sums = [0, 1].map(|at| rows.iter().map(|row| costs(row)[at]).sum::<Money>());
        Bar {
            label,
            href,
            values: sums[..1 + usize::from(key.is_payer())]
                .iter()
                .map(|usd| usd.as_f64())
                .collect(),
            shown: units::money(sums[0] + sums[1]),
        }
    };
    let (dearest, rest) =
        rows.split_at(rows.len().min(if subject.is_live { 5 * TOP } else { TOP }));
    let bars = dearest.iter().map(|row| match &row.labels[0] {
        Some(run) => bar(run.clone(), subject.href(run).filter(|_| key == GroupBy::Run), &[row]),
        None => bar(if key.is_payer() { "(unallocated)" } else { "(upkeep)" }.into(), None, &[row]),
    });
    let rest = (!rest.is_empty()).then(|| bar(format!("{} more", rest.len()), None, rest));
    let parts = if key.is_payer() { vec!["Storage", "Idle GPUs, at most"] } else { Vec::new() };
    Block::Bars(Bars { title, parts, bars: bars.chain(rest).collect() })
}
