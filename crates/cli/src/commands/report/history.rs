//! Dollars and bytes over time, for a pool or a run.

use std::collections::BTreeMap;

use jiff::Timestamp;
use tender_cost::{Component, GroupBy, Millis, Money, Period, Unit};
use tender_pool::Result;
use tender_web::page::{Areas, Axis, Block, ChartSeries, ColumnChart, Scale};

use super::Subject;
use crate::terminal::{TextTable, units};

const MONTHS_MAX: usize = 24;
const SAMPLES: i64 = 120;
const DAY: Millis = 86_400_000;
const YEAR: Millis = 365 * DAY;

/// The groups of components in a chart, few enough that each has its own colour.
const GROUPS: [(&str, &[Component]); 7] = {
    use Component::*;
    [
        ("Checkpoints", &[CheckpointCapacity]),
        ("Datasets", &[DatasetCapacity, DerivedCopies]),
        ("Artifacts", &[ArtifactCapacity]),
        ("Fast-tier premium", &[FastTierPremium]),
        ("Requests", &[Requests]),
        ("Fees", &[Retrieval, Egress, EarlyDeletion]),
        ("Fixed and upkeep", &[ProvisionedThroughput, Staff, PoolCapacity]),
    ]
};

fn written(time: Millis, format: &str) -> String {
    Timestamp::from_millisecond(time).unwrap_or_default().strftime(format).to_string()
}

pub(super) fn day(time: Millis) -> String {
    written(time, "%Y-%m-%d")
}

pub(super) fn cost_by_month(subject: &Subject<'_>) -> [Block; 3] {
    let statement = subject.statement(&[GroupBy::Time(Unit::Month), GroupBy::Component]);
    let mut months = BTreeMap::<Millis, [Money; GROUPS.len()]>::new();
    for row in &statement.rows {
        let is_own = |component: &Component| row.labels[1].as_deref() == Some(component.as_str());
        if let Some(group) = GROUPS.iter().position(|(_, parts)| parts.iter().any(is_own)) {
            months.entry(Period::around(row.span.start, Unit::Month).start()).or_default()
                [group] += row.usd;
        }
    }
    let used = Vec::from_iter(
        (0..GROUPS.len()).filter(|at| months.values().any(|sums| sums[*at] > Money::ZERO)),
    );
    let headings =
        Vec::from_iter(used.iter().map(|at| format!(">{}", GROUPS[*at].0.to_uppercase())));
    let mut table =
        TextTable::new(["MONTH", ">TOTAL"].into_iter().chain(headings.iter().map(String::as_str)));
    for (month, sums) in &months {
        let first = [written(*month, "%Y-%m"), units::money(sums.iter().copied().sum())];
        let parts = Vec::from_iter(used.iter().map(|at| sums[*at]));
        table.row(first.into_iter().chain(units::money_parts(&parts)));
    }
    let drawn = || months.iter().skip(months.len().saturating_sub(MONTHS_MAX));
    let series = used.iter().map(|at| ChartSeries {
        name: GROUPS[*at].0.into(),
        values: drawn().map(|(_, sums)| sums[*at].as_f64()).collect(),
    });
    let labels = drawn().map(|(month, _)| written(*month, "%b %Y")).collect();
    [
        Block::Columns(ColumnChart { labels, series: series.collect(), scale: Scale::Dollars, show: units::dollars }),
        Block::Text(vec!["This is what the stores have charged, without idle GPUs. The present month counts only so far.".into()]),
        Block::Folded("Figures", table.into()),
    ]
}

/// The chart of the bytes on each tier. The projection takes at most half of the chart, however
/// much longer it is than the past.
pub(super) fn bytes_by_tier(
    Subject { books, run, .. }: &Subject<'_>,
    from: Millis,
) -> Result<[Block; 3]> {
    let (usage, now) = (&books.ledger.usage, books.now.as_millisecond());
    let (past, mut growth) = ((now - from).max(1), books.forecast(*run)?.growth);
    growth.sort();
    let times = Vec::from_iter((0..=SAMPLES).map(|at| now - past + past * at / SAMPLES));
    let mut held = usage.held_at(&times, *run);
    let (present, mut times) =
        (past as f64, Vec::from_iter(times.iter().map(|time| (time - (now - past)) as f64)));
    let ahead = present.min(YEAR as f64);
    let mut table = TextTable::new(["TIER", ">NOW", ">PEAK", ">IN 12 MONTHS"]);
    growth.retain(|(after, ..)| after.as_millis() <= YEAR.into());
    for together in growth.chunk_by(|a, b| a.0 == b.0) {
        times.push(present + ahead * together[0].0.as_millis() as f64 / YEAR as f64);
        for (name, levels) in usage.tiers.iter().zip(&mut held) {
            let own = together.iter().filter(|(_, tier, _)| tier == name);
            let change = own.map(|(.., bytes)| *bytes).fold(0, i64::saturating_add);
            levels.push(levels.last().unwrap_or(&0).saturating_add_signed(change));
        }
    }
    let mut series = Vec::new();
    for (name, levels) in
        usage.tiers.iter().zip(held).filter(|(_, levels)| levels.iter().any(|bytes| *bytes > 0))
    {
        let so_far = &levels[..=SAMPLES as usize];
        let sizes = [so_far.last(), so_far.iter().max(), levels.last()];
        table.row(
            [name.clone()].into_iter().chain(sizes.map(|bytes| units::bytes(*bytes.unwrap_or(&0)))),
        );
        series.push(ChartSeries {
            name: name.clone(),
            values: levels.iter().map(|bytes| *bytes as f64).collect(),
        });
    }
    let start = written(from, if past < 2 * DAY { "%b %-d, %H:%M" } else { "%b %-d, %Y" });
    let ticks = vec![(0.0, start), (present, "Now".into()), (present + ahead, "In a year".into())];
    // Where the year to come is narrow, its label would lie on that of the present.
    let ticks = ticks.into_iter().take(if ahead < 0.6 * present { 2 } else { 3 }).collect();
    let scales =
        (ahead < YEAR as f64).then(|| "The year to come is drawn to a scale of its own.".into());
    let remarks =
        ["The projection follows the rules, if the pool is tidied and nothing is added.".into()];
    Ok([
        Block::Areas(Areas {
            times,
            along: Axis { end: present + ahead, ticks },
            series,
            scale: Scale::Bytes,
            projected_from: Some(present),
        }),
        Block::Text(remarks.into_iter().chain(scales).collect()),
        Block::Table(table.into()),
    ])
}
