use std::collections::BTreeSet;

use anyhow::Result;
use jiff::Timestamp;
use rust_decimal::Decimal;
use rust_decimal::prelude::ToPrimitive;
use serde_json::{Value, json};
use tender_cost::{Basis, Bill, Component, Line, RunUsage, Tariff, Wait};
use tender_lifecycle::Terms;
use tender_pool::{Name, Pool};

use super::prices;
use crate::context::Context;
use crate::terminal::{self, Table, units};

#[derive(clap::Args)]
pub(crate) struct Cost {
    /// [default: the total of each run]
    run: Option<Name>,
}

impl Cost {
    pub(super) fn execute(self, context: &Context) -> Result<()> {
        let pool = context.open()?;
        if let Some(run) = &self.run {
            return terminal::print(&render(&pool, run, context.json)?);
        }
        let (state, tariff) = (pool.state(), Terms::in_force(&pool)?.tariff);
        let usages = tender_ledger::run_usages(&pool, state.runs.keys())?;
        let bills: Vec<_> = usages
            .iter()
            .map(|(run, usage)| (run, Bill::of(usage, &tariff, Timestamp::now())))
            .collect();
        if context.json {
            let total = bills.iter().map(|(_, bill)| bill.total_usd()).sum();
            let runs: Vec<_> = bills
                .iter()
                .map(|(run, bill)| to_json(run, bill, &usages[*run], &tariff))
                .collect();
            return terminal::json(&json!({"total_usd": number(Some(total)), "runs": runs}));
        }
        let mut table = Table::new(["RUN", ">SO FAR", ">EACH MONTH"]);
        bills.iter().for_each(|(run, bill)| {
            table.row([
                run.to_string(),
                units::usd(bill.total_usd()),
                units::usd(bill.usd_per_month),
            ])
        });
        let tiers = BTreeSet::from_iter(usages.values().flat_map(RunUsage::tiers));
        let footnotes =
            prices::footnotes(tariff.tiers().iter().filter(|priced| tiers.contains(&*priced.tier)));
        terminal::print(&format!(
            "{table}{footnotes}`tender cost RUN` says where each figure comes from.\n"
        ))
    }
}

pub(super) fn render(pool: &Pool, run: &Name, as_json: bool) -> Result<String> {
    let (tariff, usage) = (
        Terms::in_force(pool)?.tariff,
        tender_ledger::run_usages(pool, [run])?.remove(run).unwrap_or_default(),
    );
    let bill = Bill::of(&usage, &tariff, Timestamp::now());
    if as_json {
        return Ok(serde_json::to_string_pretty(&to_json(run, &bill, &usage, &tariff))? + "\n");
    }
    let mut table = Table::new([
        &format!("Bill for {run}, {}", units::count(usage.attempts.len(), "attempt")),
        ">",
        ">",
        "",
    ]);
    for line in &bill.lines {
        let (label, quantity) = describe(line);
        table.row([
            label.into(),
            quantity.unwrap_or_default(),
            line.usd.map_or("-".into(), units::usd),
            word(line.basis).into(),
        ]);
    }
    for (label, wait) in [
        ("  on data", bill.waits.data),
        ("  on saves", bill.waits.checkpoint),
        ("  on restores", bill.waits.restore),
    ] {
        table.row([
            label.into(),
            wait.seconds.map_or("-".into(), seconds),
            String::new(),
            word(wait.basis).into(),
        ]);
    }
    let unknown = bill.lines.iter().any(|line| line.usd.is_none());
    table.row([
        "Total".into(),
        String::new(),
        units::usd(bill.total_usd()),
        if unknown { "of what is known" } else { "" }.into(),
    ]);
    let mut text =
        format!("{table}What it keeps costs {} a month.\n", units::usd(bill.usd_per_month));
    text += &prices::footnotes(usage.tiers().into_iter().map(|tier| tariff.get(tier)));
    if usage.attempts.iter().all(|attempt| attempt.usd_per_hour.is_none()) {
        text += "Give `tender run` --gpus and --gpu-price to price the waits.\n";
    }
    Ok(text)
}

fn describe(line: &Line) -> (&'static str, Option<String>) {
    let bytes = line.quantity.and_then(|bytes| bytes.to_u64()).map(units::bytes);
    match line.component {
        Component::CheckpointCapacity => ("Checkpoints kept", bytes),
        Component::ArtifactCapacity => ("Output kept", bytes),
        Component::Requests => ("Requests", line.quantity.map(|count| count.to_string())),
        Component::IdleAccelerators => ("Accelerators waiting", line.quantity.map(seconds)),
    }
}

fn seconds(seconds: Decimal) -> String {
    units::seconds(seconds.as_f64())
}

fn word(basis: Basis) -> &'static str {
    match basis {
        Basis::Measured => "measured",
        Basis::Estimated => "estimated",
        Basis::Unknown => "unknown",
    }
}

fn number(value: Option<Decimal>) -> Value {
    value.map(|value| value.as_f64()).into()
}

fn to_json(run: &Name, bill: &Bill, usage: &RunUsage, tariff: &Tariff) -> Value {
    let line = |line: &Line| json!({"component": line.component, "usd": number(line.usd), "basis": line.basis, "quantity": number(line.quantity)});
    let wait = |wait: Wait| json!({"seconds": number(wait.seconds), "basis": wait.basis});
    let mut data = wait(bill.waits.data);
    // The part of the data wait that is storage's, and not decoding, is not measured.
    data["storage_seconds"] = Value::Null;
    json!({
        "run": run,
        "total_usd": number(Some(bill.total_usd())),
        "usd_per_month": number(Some(bill.usd_per_month)),
        "prices": Vec::from_iter(usage.tiers().into_iter().map(|tier| prices::of_tier(tariff.get(tier)))),
        "lines": bill.lines.iter().map(line).collect::<Vec<_>>(),
        "waits": {"data": data, "checkpoint": wait(bill.waits.checkpoint), "restore": wait(bill.waits.restore)},
    })
}
