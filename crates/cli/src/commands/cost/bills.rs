//! One run's bill, and several side by side.

use std::collections::BTreeSet;

use anyhow::Result;
use tender_client::bills::{Billed, bill_json, billed, bills_json, unit};
use tender_cost::{Bill, BillLine, Cause, Component, Money, RunUsage};
use tender_lifecycle::Books;

use super::{CostFormat, amount, footnotes, word};
use crate::terminal::{Cell, Sheet, TextTable, pretty, units};

/// Renders bills. With `unread`, the cost of the data that no run read, even one run is shown as a
/// list.
pub(super) fn render(
    books: &Books<'_>,
    runs: &[u32],
    unread: Option<Money>,
    format: CostFormat,
) -> Result<String> {
    let all = billed(books, runs)?;
    match (format, &all[..], unread) {
        (CostFormat::Json, [one], None) => pretty(&bill_json(books, one)),
        (CostFormat::Json, ..) => pretty(&bills_json(books, &all, unread.unwrap_or_default())),
        (CostFormat::Table, [one], None) => Ok(to_text(books, one)),
        (CostFormat::Table, ..) => Ok(side_by_side(books, &all, unread.unwrap_or_default())),
        _ => to_csv(&all, unread.unwrap_or_default()),
    }
}

/// A component's label in a bill, and its column heading.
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
        Component::IdleAccelerators => ("Waits and lost progress, at most", "IDLE GPUS"),
        Component::Retention => ("The next 12 months, after any pruning", "NEXT 12 MONTHS"),
    }
}

fn is_shown(line: &BillLine) -> bool {
    use Component::*;
    line.usd != Some(Money::ZERO)
        || matches!(line.component, CheckpointCapacity | Requests | IdleAccelerators | Retention)
}

fn quantity(line: &BillLine) -> String {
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

/// What was spent, what waiting cost and what is forecast, with no sum across them.
pub(crate) fn table(title: &str, bill: &Bill) -> TextTable {
    const CAUSES: [&str; 6] = [
        "on data",
        "on saves",
        "on restores",
        "on copying data to the node",
        "on the last uploads",
        "redoing lost progress",
    ];
    let mut table = TextTable::new([title, ">", ">", ""]);
    let row = |line: &BillLine, usd: Option<String>| {
        [
            format!("  {}", label(line.component).0),
            quantity(line),
            usd.unwrap_or("-".into()),
            word(line.basis).into(),
        ]
    };
    let lines = || bill.lines.iter().filter(|line| is_shown(line));
    let spent = Vec::from_iter(lines().filter(|line| line.component < Component::IdleAccelerators));
    let amounts =
        units::money_parts(&Vec::from_iter(spent.iter().map(|line| line.usd.unwrap_or_default())));
    table.row(["Spent on storage so far".into(), String::new(), units::money(bill.storage_usd())]);
    spent.iter().zip(amounts).for_each(|(line, usd)| table.row(row(line, Some(usd))));
    for line in lines().filter(|line| line.component == Component::IdleAccelerators) {
        table.row(["Idle GPUs, a part of the compute bill".into()]);
        table.row(row(line, line.usd.map(units::money)));
    }
    for (cause, text) in Cause::ALL.into_iter().zip(CAUSES) {
        let wait = bill.waits.on(cause);
        if wait.seconds() != Some(0.0) || cause <= Cause::Restore {
            let time = wait.seconds().map_or("-".into(), units::seconds);
            table.row([format!("    {text}"), time, String::new(), word(wait.basis).into()]);
        }
    }
    table.row(["Forecast, to keep what it stored".into()]);
    table.row([
        "  A month, at today's size".into(),
        String::new(),
        units::money(bill.usd_per_month),
        "estimated".into(),
    ]);
    for line in lines().filter(|line| line.component == Component::Retention) {
        table.row(row(line, line.usd.map(units::money)));
    }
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
            let source = price
                .listed_by
                .map(|provider| format!(", which is the list price of the provider {provider:?}"))
                .unwrap_or_default();
            let share = |part: Option<Money>| Some(units::percent(part?.share_of(usd)?));
            let [storage, idle] =
                [Some(bill.storage_usd()), bill.usd_of(Component::IdleAccelerators)].map(share);
            Some(format!(
                "Compute cost {}: {count} × {} for {}, at {} an hour each{source}.{}{}",
                units::money(usd),
                model.unwrap_or("accelerator"),
                units::seconds(run.wall_seconds()),
                units::usd(price.usd),
                storage
                    .map(|share| format!(" Storage so far is {share} of that."))
                    .unwrap_or_default(),
                idle.map(|share| format!(" Idle time is {share} of it.")).unwrap_or_default(),
            ))
        }
        (Some(_), None) => None,
        _ => Some(match model {
            Some(model) => format!(
                "{model} has no price; give `tender run` --gpu-price, or set usd_per_hour in [compute]."
            ),
            None => {
                "No GPU was found; give `tender run` --gpus and --gpu-price to price the waits."
                    .into()
            }
        }),
    };
    let plain = bill.plain;
    let unended = run.attempts.iter().any(|own| own.has_succeeded.is_none());
    [
        compute,
        (plain.bytes > 0).then(|| {
            let [own, other] = [plain.tender_usd, plain.usd].map(units::money);
            format!("Its checkpoints and output cost {own} from its start to a year from now, with requests. As {} of plain files, with none deleted, they would cost {other} before requests.", units::bytes(plain.bytes))
        }),
        unended.then(|| "Its times are estimates, because an attempt is still running or died without reporting its end.".into()),
        bill.waits.avoided.seconds().filter(|seconds| *seconds >= 0.005).map(|seconds| format!("Deferred saves spared it about {} more of waiting (estimated).", units::seconds(seconds))),
        decoding.map(|seconds| format!("It waited {} more for batches, on decoding and its loader, which is not charged to storage.", units::seconds(seconds))),
        batches.is_none().then(|| "No batch was seen. `with tender.waiting(\"data\"):` times a loader that is not PyTorch's.".into()),
    ].into_iter().flatten().collect()
}

fn side_by_side(books: &Books<'_>, all: &[Billed<'_>], unread: Money) -> String {
    let components = all.iter().flat_map(|(_, bill)| &bill.lines).filter(|line| is_shown(line));
    let components = BTreeSet::from_iter(components.map(|line| line.component));
    let (spent, others): (Vec<_>, Vec<_>) =
        components.into_iter().partition(|own| *own < Component::IdleAccelerators);
    let has_unread = unread > Money::ZERO;
    // Each column has a heading, a figure for each run, and one for the data that no run read.
    let column = |heading: &str, of: &dyn Fn(&Bill) -> Option<Money>, of_unread: Option<Money>| {
        let usd = Vec::from_iter(
            all.iter().map(|(_, bill)| of(bill)).chain(has_unread.then_some(of_unread)),
        );
        let cells =
            units::money_parts(&Vec::from_iter(usd.iter().map(|usd| usd.unwrap_or_default())));
        let sum = usd.iter().flatten().copied().reduce(|a, b| a + b).map(units::money);
        let cells = cells.into_iter().zip(&usd).map(|(text, usd)| usd.map(|_| text)).chain([sum]);
        (format!(">{heading}"), Vec::from_iter(cells.map(|text| text.unwrap_or("-".into()))))
    };
    let of_line = |own: &Component| column(label(*own).1, &|bill| bill.usd_of(*own), None);
    let mut columns = Vec::from_iter(spent.iter().map(of_line));
    columns.push(column("SPENT", &|bill| Some(bill.storage_usd()), Some(unread)));
    columns.extend(others.iter().map(of_line));
    columns.push(column("COMPUTE", &|bill| bill.compute_usd, None));
    let mut table = TextTable::new(
        ["RUN"].into_iter().chain(columns.iter().map(|(heading, _)| heading.as_str())),
    );
    let names = all
        .iter()
        .map(|(run, _)| run.name.as_str())
        .chain(has_unread.then_some("(data that no run read)"));
    for (at, name) in names.chain(["Total"]).enumerate() {
        table.row(
            [name.to_owned()].into_iter().chain(columns.iter().map(|(_, cells)| cells[at].clone())),
        );
    }
    let tiers = BTreeSet::from_iter(all.iter().flat_map(|(_, bill)| bill.tiers.clone()));
    format!(
        "{table}\nSPENT is storage so far. IDLE GPUS is an upper bound, and a part of COMPUTE. NEXT 12 MONTHS is a forecast, and - is unknown.\n{}",
        footnotes(books, &tiers)
    )
}

fn to_csv(all: &[Billed<'_>], unread: Money) -> Result<String> {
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
    if unread > Money::ZERO {
        let [component, basis, recurring] =
            [Component::DatasetCapacity.as_str(), "estimated", "false"]
                .map(|text| Cell::of(Some(text)));
        sheet.row([
            Cell::Empty,
            component,
            amount(unread),
            basis,
            recurring,
            Cell::Empty,
            Cell::Empty,
        ])?;
    }
    sheet.finish()
}
