//! One period against the one before.

use anyhow::Result;
use serde_json::{Value, json};
use tender_cost::{Comparison, Money, Period, Shift, Statement};

use super::statement::{labels_csv, labels_json, labels_text, table_of, time, total_label};
use super::{CostFormat, amount, number};
use crate::terminal::{Sheet, pretty, units};

const FIGURES: [&str; 5] = ["before_usd", "after_usd", "change_usd", "by_use_usd", "by_price_usd"];

fn figures(&Shift { before, after, by_price, .. }: &Shift) -> [Money; 5] {
    [before, after, after - before, after - before - by_price, by_price]
}

pub(super) fn render(
    period: Period,
    Comparison { before, after, shifts }: &Comparison,
    format: CostFormat,
) -> Result<String> {
    let (keys, by_price) = (&after.keys, shifts.iter().map(|shift| shift.by_price).sum());
    let total =
        Shift { labels: Vec::new(), before: before.total.usd, after: after.total.usd, by_price };
    let periods = [(period.previous(), before), (period, after)];
    match format {
        CostFormat::Json => {
            let row = |shift: &Shift| {
                let mut object = labels_json(keys, &shift.labels);
                object.extend(
                    FIGURES
                        .into_iter()
                        .zip(figures(shift))
                        .map(|(name, usd)| (name.into(), number(usd).into())),
                );
                Value::Object(object)
            };
            let mut result = row(&total);
            for (name, (period, Statement { total, .. })) in
                ["before", "after"].into_iter().zip(periods)
            {
                let (from, until) = (time(total.span.start), time(total.span.end));
                result[name] = json!({"period": period.to_string(), "from": from, "until": until, "basis": total.basis, "idle_usd": number(total.idle_usd)});
            }
            result["rows"] = shifts.iter().map(row).collect();
            pretty(&result)
        }
        CostFormat::Table => {
            let [earlier, later] = periods.map(|(period, _)| format!(">{period}"));
            let mut table = table_of(keys, &[&earlier, &later, ">CHANGE", ">BY USE", ">BY PRICE"]);
            let cells = |shift: &Shift| {
                let sign = |at, usd| if at >= 2 && usd > Money::ZERO { "+" } else { "" };
                figures(shift)
                    .into_iter()
                    .enumerate()
                    .map(move |(at, usd)| format!("{}{}", sign(at, usd), units::money(usd)))
            };
            shifts
                .iter()
                .for_each(|shift| table.row(labels_text(keys, &shift.labels).chain(cells(shift))));
            table.row(total_label(keys).chain(cells(&total)));
            let remark = |(period, Statement { total, .. }): (Period, &Statement)| {
                let [known, all] =
                    [total.span.end - total.span.start, period.end() - period.start()]
                        .map(|millis| millis as f64 / 86_400_000.0);
                let part = if known < all {
                    format!("has records for {known:.1} of its {all} days")
                } else {
                    "is whole".into()
                };
                let idle = total.idle_usd.map(|usd| {
                    format!(", in which GPUs lost at most {} to storage", units::money(usd))
                });
                format!("{period} {part}{}.\n", idle.unwrap_or_default())
            };
            Ok(format!("{table}\n{}", periods.map(remark).concat()))
        }
        _ => {
            let mut sheet = Sheet::new(keys.iter().map(|key| key.as_str()).chain(FIGURES))?;
            shifts.iter().try_for_each(|shift| {
                sheet.row(labels_csv(keys, &shift.labels).chain(figures(shift).map(amount)))
            })?;
            sheet.finish()
        }
    }
}
