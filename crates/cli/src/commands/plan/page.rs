//! A plan as a page.

use tender_plan::Plan;
use tender_web::page::{Action, Areas, Axis, Bar, Bars, Block, ChartSeries, Figure, Page, Scale};

use super::tables;
use super::wording::*;
use crate::terminal::units::{capitalised, dateline};
use crate::terminal::{TextTable, units};

pub(super) fn of(plan: &Plan, name: Option<String>) -> Page {
    let of_run =
        plan.figures.compute.as_ref().map(|own| format!("A run on {} × {}", own.gpus, own.gpu));
    let mut page = Page {
        kind: "Storage plan",
        subject: name.or(of_run).unwrap_or("A plan".into()),
        dateline: dateline("Every figure is an estimate."),
        figures: figures(plan),
        summary: plan_summary(plan),
        warnings: plan_warnings(plan),
        notes: price_remarks(plan),
        ..Page::default()
    };
    let table = |table: TextTable| Block::Table(table.into());
    page.add("What to do", [Block::Actions(actions(plan))]);
    page.add(
        "Which storage",
        [options(plan), Block::Folded("Figures", tables::options(plan).into())],
    );
    page.add(
        "Bytes by tier",
        [capacity(plan), table(tables::capacity(plan, false)), Block::Text(capacity_remarks(plan))],
    );
    page.add("Budget", [budget(plan), table(tables::budget(plan))]);
    page.add("Bandwidth", [table(tables::bandwidth(plan)), Block::Text(bandwidth_remarks(plan))]);
    let remarks = plan.inference.iter().map(serving_remark).collect();
    page.add("Inference", [table(tables::serving(plan)), Block::Text(remarks)]);
    let mut inputs = TextTable::new(["KEY", "VALUE", "FROM"]);
    for input in &plan.inputs {
        inputs.row([input.key.clone(), input.value.clone(), input.source.to_string()]);
    }
    page.add(
        "Inputs",
        [
            Block::Text(vec!["Any can be changed with --set KEY=VALUE.".into()]),
            Block::Folded("Every input and default", inputs.into()),
        ],
    );
    page
}

fn figures(plan: &Plan) -> Vec<Figure> {
    let (budget, capacity) = (&plan.figures.budget, &plan.figures.capacity);
    let figure = |label, value: Option<f64>, pointer, show: fn(f64) -> String, remark: String| {
        Some(Figure {
            label,
            value: show(value?),
            remark: spread(plan, pointer, show).unwrap_or(remark),
        })
    };
    let time = units::seconds(plan.figures.time.wall_seconds);
    let figures = [
        figure(
            "Storage",
            Some(budget.storage_usd),
            "/budget/storage_usd",
            units::dollars,
            format!("for {time}"),
        ),
        figure(
            "Idle GPUs",
            budget.idle_usd,
            "/budget/idle_usd",
            units::dollars,
            "a part of compute".into(),
        ),
        figure(
            "Compute",
            budget.compute_usd,
            "/budget/compute_usd",
            units::dollars,
            format!("for {time}"),
        ),
        figure(
            "Peak size",
            Some(capacity.peak_bytes as f64),
            "/capacity/peak_bytes",
            size,
            "over all tiers".into(),
        ),
    ];
    figures.into_iter().flatten().collect()
}

fn actions(plan: &Plan) -> Vec<Action> {
    let switch = better_option(plan).map(|(best, own)| Action {
        title: format!("Consider: {}", option_title(best)),
        worth: format!("saves {}", units::dollars(own - best.total_usd)),
        sentences: comparison(plan),
        ..Action::default()
    });
    let hardware = &plan.hardware;
    let buy = Action {
        title: format!("Buy for {} (tier {} of 5)", hardware.title, hardware.tier),
        sentences: hardware.buy.iter().map(|item| capitalised(item) + ".").collect(),
        ..Action::default()
    };
    switch.into_iter().chain([buy]).collect()
}

fn options(plan: &Plan) -> Block {
    let bars = plan.options.iter().map(|option| Bar {
        label: option.title.into(),
        values: vec![option.storage_usd, option.idle_usd.unwrap_or(0.0)],
        shown: units::dollars(option.total_usd),
        href: None,
    });
    Block::Bars(Bars { title: None, parts: vec!["Storage", "Idle GPUs"], bars: bars.collect() })
}

fn budget(plan: &Plan) -> Block {
    let lines = plan.figures.budget.lines.iter().filter(|line| line.usd > 0.0);
    let bars = lines.map(|line| Bar {
        label: budget_label(line.component).into(),
        values: vec![line.usd],
        shown: units::dollars(line.usd),
        href: None,
    });
    Block::Bars(Bars { bars: bars.collect(), ..Bars::default() })
}

/// The chart of capacity over time. A sample is the most held since the one before, so it is drawn
/// from there.
fn capacity(plan: &Plan) -> Block {
    let tiers = &plan.figures.capacity.tiers;
    let times =
        Vec::from_iter(tiers.iter().take(1).flat_map(|tier| &tier.timeline).map(|(at, _)| *at));
    let series = tiers.iter().map(|tier| ChartSeries {
        name: tier.name.clone(),
        values: tier.timeline.iter().skip(1).map(|(_, bytes)| *bytes as f64).collect(),
    });
    let Some((end, times)) = times.split_last() else { return Block::Text(Vec::new()) };
    Block::Areas(Areas {
        along: Axis::up_to(*end, Scale::Seconds),
        times: times.into(),
        series: series.collect(),
        scale: Scale::Bytes,
        projected_from: None,
    })
}
