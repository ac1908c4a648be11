//! A run beside its plan.

use std::path::Path;

use anyhow::{Context as _, Result, bail};
use serde_json::{Value, json};
use tender_client::read_text;
use tender_cost::{Cause, Component};
use tender_lifecycle::Books;

use super::{CostFormat, number};
use crate::commands::plan::{Measured, Scenario, size};
use crate::context::Context;
use crate::terminal::{Cell, Sheet, TextTable, pretty, units};

struct PlanRow {
    figure: &'static str,
    label: &'static str,
    show: fn(f64) -> String,
    planned: Option<f64>,
    actual: Option<f64>,
}

impl PlanRow {
    fn change(&self) -> Option<f64> {
        Some(self.actual? / self.planned.filter(|planned| *planned > 0.0)? - 1.0)
    }
}

/// Reads a plan file, or what `plan --json` printed.
fn read_plan(file: &Path, context: &Context) -> Result<Value> {
    let text = read_text(file)?;
    if !text.trim_start().starts_with('{') {
        return Ok(serde_json::to_value(Scenario::of_file(file, context)?)?);
    }
    let plan: Value =
        serde_json::from_str(&text).with_context(|| format!("{} is not JSON", file.display()))?;
    if !plan["budget"]["storage_usd"].is_number() {
        bail!(
            "{} is not a plan; give a plan file, or what `tender plan --json` printed",
            file.display()
        );
    }
    Ok(plan)
}

fn rows(plan: &Value, run: &Measured<'_>) -> Vec<PlanRow> {
    let at = |pointer: &str| plan.pointer(pointer).and_then(Value::as_f64);
    // A sweep's totals are shared evenly.
    let each = |total: Option<f64>| Some(total? / at("/compute/runs").unwrap_or(1.0));
    let items = plan["capacity"]["items"].as_array().into_iter().flatten();
    let held = items
        .filter(|item| item["kind"] == "checkpoint" || item["kind"] == "deleted")
        .filter_map(|item| item["bytes"].as_f64());
    let (bill, count): (_, fn(f64) -> String) = (&run.bill, |count| count.to_string());
    let kept = bill
        .lines
        .iter()
        .find(|line| line.component == Component::CheckpointCapacity)
        .and_then(|line| line.quantity);
    let usd = |key: &str| each(at(&format!("/budget/{key}")));
    let row =
        |figure, label, show, planned, actual| PlanRow { figure, label, show, planned, actual };
    vec![
        row(
            "wall_seconds",
            "Time",
            units::seconds,
            at("/time/wall_seconds"),
            Some(run.wall_seconds),
        ),
        row("checkpoints", "Checkpoints saved", count, at("/checkpoint/count"), Some(run.saves)),
        row("checkpoint_bytes", "One checkpoint", size, at("/checkpoint/bytes"), run.bytes),
        row("stored_bytes", "  as stored", size, at("/checkpoint/stored_bytes"), run.stored_bytes),
        row(
            "held_bytes",
            "Checkpoints held, with the trash",
            size,
            each(held.reduce(|a, b| a + b)),
            kept,
        ),
        row(
            "checkpoint_seconds",
            "Waiting on saves",
            units::seconds,
            at("/time/checkpoint_seconds"),
            bill.waits.on(Cause::Checkpoint).seconds(),
        ),
        row(
            "data_seconds",
            "Waiting on data",
            units::seconds,
            at("/time/data_seconds"),
            bill.waits.on(Cause::Data).seconds(),
        ),
        row(
            "storage_usd",
            "Storage so far",
            units::dollars,
            usd("storage_usd"),
            number(bill.storage_usd()),
        ),
        row(
            "idle_usd",
            "Idle GPUs",
            units::dollars,
            usd("idle_usd"),
            number(bill.usd_of(Component::IdleAccelerators)),
        ),
        row("compute_usd", "Compute", units::dollars, usd("compute_usd"), number(bill.compute_usd)),
        row(
            "retention_usd",
            "Storage, next 12 months",
            units::dollars,
            usd("retention_usd"),
            number(bill.usd_of(Component::Retention)),
        ),
    ]
}

pub(super) fn render(
    books: &Books<'_>,
    run: &str,
    file: &Path,
    context: &Context,
    format: CostFormat,
) -> Result<String> {
    let (plan, run) = (read_plan(file, context)?, Measured::of(books, run)?);
    let rows = rows(&plan, &run);
    match format {
        CostFormat::Json => {
            let row = |row: &PlanRow| {
                (
                    row.figure.to_owned(),
                    json!({"planned": row.planned, "actual": row.actual, "change": row.change()}),
                )
            };
            let mut result = tender_client::bills::bill_json(books, &(run.usage, run.bill));
            result["against"] = rows.iter().map(row).collect();
            pretty(&result)
        }
        CostFormat::Table => {
            let mut table =
                TextTable::new([run.usage.name.as_str(), ">PLAN", ">ACTUAL", ">CHANGE"]);
            for row in &rows {
                let [planned, actual] =
                    [row.planned, row.actual].map(|value| value.map_or("-".into(), row.show));
                let change = row.change().map(|change| format!("{:+.1}%", 100.0 * change));
                table.row([row.label.into(), planned, actual, change.unwrap_or_default()]);
            }
            let plain = if plan["with_tender"] == true {
                ""
            } else {
                "The plan is for plain files; make it with --tender to compare like with like.\n"
            };
            Ok(format!("{table}\n- is unknown.\n{plain}"))
        }
        _ => {
            let mut sheet = Sheet::new(["figure", "planned", "actual"])?;
            rows.iter().try_for_each(|row| {
                sheet.row([
                    Cell::Plain(row.figure.into()),
                    Cell::of(row.planned),
                    Cell::of(row.actual),
                ])
            })?;
            sheet.finish()
        }
    }
}
