//! The page of a whole pool.

use std::cmp::Reverse;

use tender_cost::{Key, Millis, Money, Row, Statement};
use tender_pool::Result;
use tender_web::page::{Bar, Bars, Block, Figure, Page};

use super::{Subject, TOP, checkpoints, history};
use crate::commands::cost::{footnotes, word};
use crate::terminal::units::{self, dateline};

pub(super) fn page(subject: &Subject<'_>) -> Result<Page> {
    let (books, advice) = (&subject.books, &subject.advised.advice);
    let by_run = books.accounts().statement(Millis::MIN..Millis::MAX, &[Key::Run], None);
    let (total, since) = (&by_run.total, history::day(by_run.total.span.start));
    let mut page = Page {
        kind: "Pool report",
        subject: books.pool.location().describe(""),
        dateline: dateline(&format!("Its records begin on {since}.")),
        figures: vec![
            Figure {
                label: "Storage so far",
                value: units::headline(total.usd),
                remark: word(total.basis).into(),
            },
            Figure {
                label: "Idle accelerators",
                value: total.idle_usd.map_or("unknown".into(), units::headline),
                remark: if total.idle_usd.is_some() {
                    "at most, and a part of compute"
                } else {
                    "no wait has a price"
                }
                .into(),
            },
            Figure {
                label: "Next 12 months",
                value: units::headline(advice.projected_usd),
                remark: "estimated, if nothing is added".into(),
            },
            subject.avoidable(),
        ],
        summary: summary(subject, &by_run),
        notes: footnotes(books, &by_run.tiers).lines().map(Into::into).collect(),
        ..Page::default()
    };
    page.add("What to do", subject.what_to_do());
    page.add("Cost by month", history::cost_by_month(subject));
    page.add("Who pays", [payers(subject, &by_run)]);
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

fn payers(subject: &Subject<'_>, by_run: &Statement) -> Block {
    let costs = |row: &&Row| [row.usd, row.idle_usd.unwrap_or_default()];
    let mut rows = Vec::from_iter(&by_run.rows);
    rows.sort_by_key(|row| Reverse(costs(row).into_iter().sum::<Money>()));
    let bar = |label: String, href, rows: &[&Row]| {
        let sums = [0, 1].map(|at| rows.iter().map(|row| costs(row)[at]).sum::<Money>());
        Bar {
            label,
            href,
            values: sums.map(Money::as_f64).into(),
            shown: units::money(sums[0] + sums[1]),
        }
    };
    let (dearest, rest) =
        rows.split_at(rows.len().min(if subject.is_live { 5 * TOP } else { TOP }));
    let bars = dearest.iter().map(|row| match &row.labels[0] {
        Some(run) => bar(run.clone(), subject.href(run), &[row]),
        None => bar("(unallocated)".into(), None, &[row]),
    });
    let rest = (!rest.is_empty()).then(|| bar(format!("{} more", rest.len()), None, rest));
    let parts = vec!["Storage", "Idle accelerators, at most"];
    Block::Bars(Bars { title: None, parts, bars: bars.chain(rest).collect() })
}
