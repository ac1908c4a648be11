//! The pool's charges, summed by some keys.

use anyhow::Result;
use jiff::Timestamp;
use serde_json::{Map, Value, json};
use tender_client::budgets::budget_json;
use tender_cost::{GroupBy, Millis, Money, Row, Statement};
use tender_lifecycle::{Books, MonthlySpend};

use super::{CostFormat, amount, footnotes, number, prices_json, word};
use crate::terminal::{Cell, Sheet, TextTable, pretty, units};

pub(super) fn render(
    books: &Books<'_>,
    statement: &Statement,
    budgets: &[MonthlySpend],
    format: CostFormat,
) -> Result<String> {
    let Statement { keys, rows, total, unallocated, tiers } = statement;
    let amounts = Vec::from_iter(rows.iter().map(|row| row.usd));
    let with_cents = || rows.iter().zip(Money::cents_of_parts(&amounts));
    match format {
        CostFormat::Json => {
            let row = |(row, cents): (&Row, i64)| {
                let mut object = labels_json(keys, &row.labels);
                object.extend([
                    ("usd".into(), number(row.usd).into()),
                    ("cents".into(), cents.into()),
                    ("basis".into(), word(row.basis).into()),
                ]);
                object.insert("idle_usd".into(), number(row.idle_usd).into());
                object.extend(quantities(row).map(|(name, value)| (name.into(), value.into())));
                Value::Object(object)
            };
            pretty(&json!({
                "from": (!total.span.is_empty()).then(|| time(total.span.start)),
                "until": (!total.span.is_empty()).then(|| time(total.span.end)),
                "total_usd": number(total.usd),
                "basis": total.basis,
                "unallocated_usd": number(*unallocated),
                "idle_usd": number(total.idle_usd),
                "rows": Value::from_iter(with_cents().map(row)),
                "budgets": Value::from_iter(budgets.iter().map(budget_json)),
                "prices": prices_json(books, tiers),
            }))
        }
        CostFormat::Table if total.span.is_empty() => {
            Ok("The pool has no records from that time.\n".into())
        }
        CostFormat::Table => {
            let mut table = table_of(keys, &[">SPENT", "", ">MEAN SIZE", ">IDLE GPUS"]);
            let figures = |row: &Row, usd| {
                [
                    usd,
                    word(row.basis).into(),
                    units::bytes(row.mean_bytes()),
                    row.idle_usd.map_or("-".into(), units::money),
                ]
            };
            rows.iter().zip(units::money_parts(&amounts)).for_each(|(row, usd)| {
                table.row(labels_text(keys, &row.labels).chain(figures(row, usd)))
            });
            table.row(total_label(keys).chain(figures(total, units::money(total.usd))));
            let [from, until] = [total.span.start, (total.span.end - 1).max(total.span.start)]
                .map(|at| time(at).strftime("%F"));
            let unallocated = match keys.iter().find(|key| key.is_payer()) {
                _ if *unallocated == Money::ZERO => String::new(),
                Some(GroupBy::Run) => format!(
                    " {} is unallocated: data that no run made or read that month, and the pool's upkeep.",
                    units::money(*unallocated)
                ),
                Some(GroupBy::Team) => format!(
                    " {} is unallocated: names and owners that no [team.NAME] of the settings has, and the pool's upkeep.",
                    units::money(*unallocated)
                ),
                Some(_) => {
                    format!(" {} is unallocated: the pool's upkeep.", units::money(*unallocated))
                }
                None => String::new(),
            };
            let budgets = if budgets.is_empty() {
                String::new()
            } else {
                format!("\n{}", super::budgets::table(budgets))
            };
            Ok(format!(
                "{table}\nSpent on storage from {from} to {until}, in UTC.{unallocated}\n\
                 IDLE GPUS is the most that waiting for storage cost. It is a part of the compute bill.\n{}{budgets}",
                footnotes(books, tiers)
            ))
        }
        _ => {
            let figures = ["usd", "cents", "basis", "idle_usd"]
                .into_iter()
                .chain(quantities(total).map(|(name, _)| name));
            let mut sheet = Sheet::new(keys.iter().map(|key| key.as_str()).chain(figures))?;
            for (row, cents) in with_cents() {
                let figures = [
                    amount(row.usd),
                    Cell::of(Some(cents)),
                    Cell::of(Some(word(row.basis))),
                    amount(row.idle_usd),
                ];
                sheet.row(
                    labels_csv(keys, &row.labels)
                        .chain(figures)
                        .chain(quantities(row).map(|(_, value)| Cell::of(Some(value)))),
                )?;
            }
            sheet.finish()
        }
    }
}

fn quantities(row: &Row) -> [(&'static str, u64); 4] {
    let count = |count: i128| count.try_into().unwrap_or(u64::MAX);
    [
        ("mean_bytes", row.mean_bytes()),
        ("held_bytes", count(row.held_bytes)),
        ("requests", count(row.requests)),
        ("read_bytes", count(row.read_bytes)),
    ]
}

pub(super) fn time(time: Millis) -> Timestamp {
    Timestamp::from_millisecond(time).unwrap_or(Timestamp::MAX)
}

pub(super) fn table_of(keys: &[GroupBy], figures: &[&str]) -> TextTable {
    let headings = Vec::from_iter(keys.iter().map(|key| key.as_str().to_uppercase()));
    TextTable::new(headings.iter().map(String::as_str).chain(figures.iter().copied()))
}

pub(super) fn total_label(keys: &[GroupBy]) -> impl Iterator<Item = String> {
    ["Total".into()].into_iter().chain(vec![String::new(); keys.len() - 1])
}

pub(super) fn labels_text(
    keys: &[GroupBy],
    labels: &[Option<String>],
) -> impl Iterator<Item = String> {
    let absent = |key: &GroupBy| {
        if key.is_payer() { "(unallocated)" } else { "-" }
    };
    keys.iter().zip(labels).map(move |(key, label)| label.as_deref().unwrap_or(absent(key)).into())
}

pub(super) fn labels_json(keys: &[GroupBy], labels: &[Option<String>]) -> Map<String, Value> {
    keys.iter()
        .zip(labels)
        .map(|(key, label)| (key.as_str().into(), label.as_deref().into()))
        .collect()
}

pub(super) fn labels_csv<'a>(
    keys: &[GroupBy],
    labels: &'a [Option<String>],
) -> impl Iterator<Item = Cell<'a>> {
    keys.iter().zip(labels).map(|(key, label)| match key {
        GroupBy::Time(_) => Cell::of(label.as_ref()),
        _ => Cell::named(label.as_deref()),
    })
}
