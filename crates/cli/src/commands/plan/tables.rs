//! A plan's tables, for the terminal and for a page.

use tender_plan::Plan;

use super::wording::*;
use crate::terminal::{TextTable, units};

/// The table of capacity. `is_drawn` adds each tier's course over time, in characters.
pub(super) fn capacity(plan: &Plan, is_drawn: bool) -> TextTable {
    let capacity = &plan.figures.capacity;
    let mut table = TextTable::new([
        "CAPACITY",
        ">AT THE END",
        ">PEAK",
        ">TO BUY",
        if is_drawn { "OVER TIME" } else { "" },
        "",
    ]);
    for (at, tier) in capacity.tiers.iter().enumerate() {
        let bar = |samples: &[(f64, u64)]| {
            let most = samples.iter().map(|(_, bytes)| *bytes).max().unwrap_or(0);
            ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█']
                [((7.0 * most as f64 / tier.peak_bytes.max(1) as f64).round() as usize).min(7)]
        };
        let sizes =
            [tier.bytes, tier.peak_bytes, tier.provisioned_bytes.unwrap_or(tier.needed_bytes)]
                .map(units::bytes);
        let range = spread(plan, &format!("/capacity/tiers/{at}/peak_bytes"), size)
            .map(|range| format!("peak {range}"));
        let rest = [
            tier.timeline.chunks(4).filter(|_| is_drawn).map(bar).collect(),
            range.unwrap_or_default(),
        ];
        table.row([format!("tier {}", tier.name)].into_iter().chain(sizes).chain(rest));
        for held in capacity.items.iter().filter(|held| held.tier == tier.name) {
            table.row([format!("  {}", held_label(held)), units::bytes(held.bytes)]);
        }
    }
    table
}

pub(super) fn bandwidth(plan: &Plan) -> TextTable {
    let (links, mut table) =
        (&plan.figures.bandwidth.links, TextTable::new(["BANDWIDTH", ">NEEDS", ">HAS", ">LOAD"]));
    for link in links {
        let [needs, has] =
            [link.needed_bytes_per_second, link.available_bytes_per_second].map(units::rate);
        table.row([link_label(link), needs, has, units::percent(link.load)]);
    }
    table
}

pub(super) fn budget(plan: &Plan) -> TextTable {
    let (budget, mut table) =
        (&plan.figures.budget, TextTable::new(["BUDGET, ESTIMATED", ">", ""]));
    let mut row = |label: &str, usd: Option<f64>, pointer: &str| {
        let range = spread(plan, &format!("/budget/{pointer}"), units::dollars);
        if usd.is_some_and(|usd| usd > 0.0) || range.is_some() {
            table.row([
                label.into(),
                units::dollars(usd.unwrap_or(0.0)),
                range.unwrap_or_default(),
            ]);
        }
    };
    row("Storage", Some(budget.storage_usd), "storage_usd");
    for (at, line) in budget.lines.iter().enumerate() {
        row(
            &format!("  {}", budget_label(line.component)),
            Some(line.usd),
            &format!("lines/{at}/usd"),
        );
    }
    row("Compute", budget.compute_usd, "compute_usd");
    row("  of which idle on saves", budget.save_usd, "checkpoint_usd");
    row("  of which idle on data", budget.data_usd, "data_usd");
    row("  of which restarts and lost work", budget.lost_usd, "lost_progress_usd");
    row("Total", Some(budget.total_usd), "storage_and_compute_usd");
    row("A month of all that is held at the end", Some(budget.usd_per_month), "usd_per_month");
    row("Keeping its checkpoints for 12 more months", Some(budget.retention_usd), "retention_usd");
    table
}

pub(super) fn options(plan: &Plan) -> TextTable {
    let mut table =
        TextTable::new(["EVERYTHING ON", ">SIZE", ">A SAVE", ">STORAGE", ">IDLE", ">TOTAL", ""]);
    for option in &plan.options {
        let dollars = [Some(option.storage_usd), option.idle_usd, Some(option.total_usd)]
            .map(|usd| usd.map_or("-".into(), units::dollars));
        let first = [
            option_title(option),
            units::bytes(option.bytes),
            units::seconds(option.stall_seconds),
        ];
        table.row(first.into_iter().chain(dollars).chain(option.caveat.map(Into::into)));
    }
    table
}

pub(super) fn serving(plan: &Plan) -> TextTable {
    let mut table =
        TextTable::new(["INFERENCE, A MONTH", ">COLD START", ">STORAGE", ">IDLE", ">TOTAL"]);
    for option in plan.inference.iter().flat_map(|serving| &serving.options) {
        let dollars =
            [option.storage_usd_per_month, option.idle_usd_per_month, option.total_usd_per_month]
                .map(units::dollars);
        table.row(
            [option.title.into(), units::seconds(option.cold_start_seconds)]
                .into_iter()
                .chain(dollars),
        );
    }
    table
}
