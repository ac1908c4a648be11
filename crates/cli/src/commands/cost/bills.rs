//! One run's bill, and several side by side.

use std::collections::BTreeSet;

use anyhow::Result;
use tender_client::bills::{Billed, billed, bills_json, unit};
use tender_cost::{Bill, Cause, Component, Line, Money, RunUsage};
use tender_lifecycle::Books;

use super::{Format, amount, footnotes, word};
use crate::terminal::{Cell, Sheet, Table, pretty, units};

pub(super) fn render(
    books: &Books<'_>,
    runs: &[u32],
    is_one: bool,
    format: Format,
) -> Result<String> {
    let all = billed(books, runs)?;
    match (format, &all[..]) {
        (Format::Json, _) => pretty(&bills_json(books, &all, is_one)),
        (Format::Table, [one]) if is_one => Ok(to_text(books, one)),
        (Format::Table, _) => Ok(side_by_side(books, &all)),
        _ => to_csv(&all),
    }
}

/// In a bill, and as a heading.
pub(crate) fn label(component: Component) -> (&'static str, &'static str) {
    match component {
        Component::DatasetCapacity => ("Its share of datasets and models", "DATASETS"),
        Component::DerivedCopies => ("Derived and staged copies", "COPIES"),
        Component::CheckpointCapacity => ("Checkpoints", "CHECKPOINTS"),
        Component::ArtifactCapacity => ("Artifacts and logs", "ARTIFACTS"),
        Component::PoolCapacity => ("The pool's own", "POOL"),
        Component::FastTierPremium => ("Fast-tier premium", "PREMIUM"),
        Component::ProvisionedThroughput => ("Provisioned throughput", "THROUGHPUT"),
        Component::Staff => ("Staff", "STAFF"),
        Component::Requests => ("Requests", "REQUESTS"),
        Component::Retrieval => ("Retrieval and thaws", "RETRIEVAL"),
        Component::Egress => ("Egress", "EGRESS"),
        Component::EarlyDeletion => ("Early deletion", "EARLY"),
        Component::IdleAccelerators => ("Accelerators waiting, at most", "IDLE"),
        Component::Retention => ("What it leaves, next 12 months", "12 MONTHS"),
    }
}

fn is_shown(line: &Line) -> bool {
    use Component::*;
    line.usd != Some(Money::ZERO)
        || matches!(line.component, CheckpointCapacity | Requests | IdleAccelerators | Retention)
}

fn quantity(line: &Line) -> String {
    let shown = line.quantity.map(|quantity| match line.component {
        Component::Requests => quantity.to_string(),
        Component::IdleAccelerators => units::seconds(quantity),
        _ => units::bytes(quantity as u64),
    });
    shown.unwrap_or_default()
}

fn to_text(books: &Books<'_>, (run, bill): &Billed<'_>) -> String {
    let title = format!("Bill for {}, {}", run.name, units::count(run.attempts.len(), "attempt"));
    let remarks = remarks(books, run, bill)
        .into_iter()
        .map(|remark| tender_pool::show_path(remark.as_bytes()) + "\n");
    format!(
        "{}\n{}{}",
        table(&title, bill),
        String::from_iter(remarks),
        footnotes(books, &bill.tiers)
    )
}

pub(crate) fn table(title: &str, bill: &Bill) -> Table {
    let (mut table, lines) = (
        Table::new([title, ">", ">", ""]),
        Vec::from_iter(bill.lines.iter().filter(|line| is_shown(line))),
    );
    let amounts =
        units::money_parts(&Vec::from_iter(lines.iter().map(|line| line.usd.unwrap_or_default())));
    table.row(["One-off".into()]);
    for (line, usd) in lines.iter().zip(amounts) {
        (line.component == Component::Retention).then(|| table.row(["Recurring".into()]));
        let usd = line.usd.map_or("-".into(), |_| usd);
        table.row([
            format!("  {}", label(line.component).0),
            quantity(line),
            usd,
            word(line.basis).into(),
        ]);
        let causes = [
            "on data from storage",
            "on saves",
            "on restores",
            "on staging",
            "on the final drain",
            "redoing lost progress",
        ];
        for (cause, text) in Cause::ALL
            .into_iter()
            .zip(causes)
            .filter(|_| line.component == Component::IdleAccelerators)
        {
            let wait = bill.waits.on(cause);
            if wait.seconds() != Some(0.0) || cause <= Cause::Restore {
                table.row([
                    format!("    {text}"),
                    wait.seconds().map_or("-".into(), units::seconds),
                    String::new(),
                    word(wait.basis).into(),
                ]);
            }
        }
    }
    let has_unknown = bill.lines.iter().any(|line| line.usd.is_none());
    table.row([
        "Total".into(),
        String::new(),
        units::money(bill.total_usd()),
        if has_unknown { "without the unknown" } else { "" }.into(),
    ]);
    table
}

pub(crate) fn remarks(books: &Books<'_>, run: &RunUsage, bill: &Bill) -> Vec<String> {
    let (batches, storage) = (bill.waits.batches.seconds(), bill.waits.on(Cause::Data).seconds());
    let decoding = batches
        .zip(storage)
        .map(|(all, storage)| all - storage)
        .filter(|seconds| *seconds >= 0.005);
    let last = run.attempts.last();
    let (count, model) = (
        last.and_then(|last| last.accelerators).unwrap_or(0),
        last.and_then(|last| last.model.as_deref()),
    );
    let compute = match (bill.compute_usd, last.and_then(|last| books.prices.accelerator(last))) {
        (Some(usd), Some(price)) => {
            let source = price.listed_by.map(|provider| format!(", the list price at {provider}")).unwrap_or_default();
            let share = |part: Option<Money>| Some(units::percent(part?.share_of(usd)?));
            let [storage, idle] = [Some(bill.storage_usd()), bill.usd_of(Component::IdleAccelerators)].map(share);
            Some(format!(
                "Compute cost {} ({count} × {} at {} an hour{source}).{}{}",
                units::money(usd),
                model.unwrap_or("accelerator"),
                units::usd(price.usd),
                storage.map(|share| format!(" Storage so far is {share} of that.")).unwrap_or_default(),
                idle.map(|share| format!(" The waiting is {share}, and is paid as part of it.")).unwrap_or_default(),
            ))
        }
        (Some(_), None) => None,
        _ => Some(match model {
            Some(model) => format!("{model} has no price; give `tender run` --gpu-price, or set usd_per_hour in [compute]."),
            None => "No accelerator was found; give `tender run` --gpus and --gpu-price to price the waits.".into(),
        }),
    };
    let plain = bill.plain;
    [
        Some(format!("What it keeps costs {} a month, before any rule.", units::money(bill.usd_per_month))),
        (plain.bytes > 0).then(|| {
            let [own, other] = [plain.tender_usd, plain.usd].map(units::money);
            format!("Through the next 12 months, what it made costs {own}. As plain files with everything kept ({}): {other}.", units::bytes(plain.bytes))
        }),
        compute,
        bill.waits.avoided.seconds().filter(|seconds| *seconds >= 0.005).map(|seconds| format!("Deferred saves spared it about {} more of waiting (estimated).", units::seconds(seconds))),
        decoding.map(|seconds| format!("It waited {} more for batches, on decoding and its loader, which is not charged to storage.", units::seconds(seconds))),
        batches.is_none().then(|| "No batch was seen. `with tender.waiting(\"data\"):` times a loader that is not PyTorch's.".into()),
    ].into_iter().flatten().collect()
}

fn side_by_side(books: &Books<'_>, all: &[Billed<'_>]) -> String {
    let places = 0..all.first().map_or(0, |(_, bill)| bill.lines.len());
    let places =
        Vec::from_iter(places.filter(|at| all.iter().any(|(_, bill)| is_shown(&bill.lines[*at]))));
    let headings = Vec::from_iter(
        places.iter().map(|at| format!(">{}", label(all[0].1.lines[*at].component).1)),
    );
    let mut table = Table::new(
        ["RUN"]
            .into_iter()
            .chain(headings.iter().map(String::as_str))
            .chain([">TOTAL", ">COMPUTE"]),
    );
    let figures = |bill: &Bill| {
        Vec::from_iter(
            places
                .iter()
                .map(|at| bill.lines[*at].usd)
                .chain([Some(bill.total_usd()), bill.compute_usd]),
        )
    };
    let rows = Vec::from_iter(all.iter().map(|(_, bill)| figures(bill)));
    let column = |at: usize| {
        let known = Vec::from_iter(rows.iter().map(|row| row[at].unwrap_or_default()));
        let sum = rows.iter().filter_map(|row| row[at]).reduce(|a, b| a + b).map(units::money);
        let cells = units::money_parts(&known)
            .into_iter()
            .zip(&rows)
            .map(|(text, row)| row[at].map(|_| text));
        Vec::from_iter(cells.chain([sum]).map(|text| text.unwrap_or("-".into())))
    };
    let columns = Vec::from_iter((0..places.len() + 2).map(column));
    for (at, name) in all.iter().map(|(run, _)| run.name.as_str()).chain(["Total"]).enumerate() {
        table.row(
            [name.to_owned()].into_iter().chain(columns.iter().map(|column| column[at].clone())),
        );
    }
    let tiers = BTreeSet::from_iter(all.iter().flat_map(|(_, bill)| bill.tiers.clone()));
    format!(
        "{table}\nIDLE is an upper bound, and is paid as part of COMPUTE. 12 MONTHS is a forecast, and - is unknown.\n{}",
        footnotes(books, &tiers)
    )
}

fn to_csv(all: &[Billed<'_>]) -> Result<String> {
    let mut sheet =
        Sheet::new(["run", "component", "usd", "basis", "recurring", "quantity", "unit"])?;
    for (run, line) in
        all.iter().flat_map(|(run, bill)| bill.lines.iter().map(move |line| (run, line)))
    {
        let [component, basis] =
            [line.component.as_str(), word(line.basis)].map(|text| Cell::Plain(text.into()));
        let recurring = Cell::of(Some(line.component == Component::Retention));
        sheet.row([
            Cell::Name(&run.name),
            component,
            amount(line.usd),
            basis,
            recurring,
            Cell::of(line.quantity),
            Cell::of(unit(line)),
        ])?;
    }
    sheet.finish()
}
