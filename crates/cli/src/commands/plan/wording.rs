//! A plan's names and sentences, for the terminal and for a page.

use serde_json::Value;
use tender_plan::{HeldAtEnd, LinkLoad, Plan, StorageOption, UNNAMED};

use crate::terminal::units;

pub(crate) fn size(bytes: f64) -> String {
    units::bytes(bytes as u64)
}

/// A count of parameters, such as `7.62B`.
fn parameters(count: u64) -> String {
    let shown = units::bytes(count);
    let (number, unit) = shown.split_once(' ').unwrap_or_default();
    let number = if number.contains('.') {
        number.trim_end_matches('0').trim_end_matches('.')
    } else {
        number
    };
    format!("{number}{}", unit.trim_end_matches('B').replace('G', "B"))
}

pub(super) fn budget_label(component: &str) -> &str {
    match component {
        "dataset_capacity" => "Datasets and models",
        "derived_copies" => "Indexes",
        "checkpoint_capacity" => "Checkpoints",
        "artifact_capacity" => "Artifacts and adapters",
        "fast_tier_premium" => "Fast-tier premium",
        "staff" => "Staff",
        "requests" => "Requests",
        "retrieval" => "Retrieval",
        "egress" => "Egress",
        "early_deletion" => "Early deletion",
        "unused_capacity" => "Capacity bought and empty",
        "redundancy" => "Redundancy",
        "licences" => "Licences",
        "drive_failures" => "Drive failures and rebuilds",
        other => other,
    }
}

pub(super) fn held_label(held: &HeldAtEnd) -> String {
    match held.kind {
        "deleted" => "deleted, and still billed".into(),
        "checkpoint" => "checkpoints".into(),
        kind => {
            format!("{kind} {}", held.name.strip_prefix(UNNAMED).map_or(&*held.name, str::trim))
                .trim()
                .into()
        }
    }
}

pub(super) fn link_label(link: &LinkLoad) -> String {
    format!("{}, {}", link.link.replace('_', " "), link.traffic)
}

/// The figure at a JSON pointer, as `low to high`, if the inputs' ranges move it.
pub(super) fn spread(plan: &Plan, pointer: &str, show: fn(f64) -> String) -> Option<String> {
    let range = plan.range.as_ref()?;
    let [low, high] =
        [&range.low, &range.high].map(|end| end.pointer(pointer).and_then(Value::as_f64).map(show));
    (low != high).then(|| Some(format!("{} to {}", low?, high?)))?
}

/// The cheapest option, if it beats the plan, with what the plan's own storage and idle time cost.
pub(super) fn better_option(plan: &Plan) -> Option<(&StorageOption, f64)> {
    let own = plan.figures.budget.storage_usd + plan.figures.budget.idle_usd.unwrap_or(0.0);
    plan.options.first().filter(|best| best.total_usd < 0.99 * own).map(|best| (best, own))
}

/// The answer, in a few sentences.
pub(super) fn plan_summary(plan: &Plan) -> Vec<String> {
    let (figures, budget, mut lines) = (&plan.figures, &plan.figures.budget, Vec::new());
    let with = |value: f64, pointer: &str, show: fn(f64) -> String| {
        show(value)
            + &spread(plan, pointer, show).map(|spread| format!(" ({spread})")).unwrap_or_default()
    };
    if let Some(model) = &figures.model {
        let active = match model.active_parameters {
            Some(active) if active == model.parameters => String::new(),
            Some(active) => format!(", {} of them active", parameters(active)),
            None => ", an unknown number of them active".to_owned(),
        };
        let cache = model
            .kv_bytes_per_token
            .map(|bytes| format!(" Its KV cache takes {} a token.", units::bytes(bytes)));
        let (count, weights) = (parameters(model.parameters), units::bytes(model.bytes));
        let cache = cache.unwrap_or_default();
        lines.push(format!(
            "The model has {count} parameters{active}: {weights} in {}.{cache}",
            model.precision
        ));
    }
    let time = with(figures.time.wall_seconds, "/time/wall_seconds", units::seconds);
    if let Some((compute, usd)) = figures.compute.as_ref().zip(budget.compute_usd) {
        let runs = if compute.runs > 1 {
            format!("Each of {} runs", compute.runs)
        } else {
            "The run".into()
        };
        let hours = compute.gpus as f64 * compute.runs as f64 * figures.time.wall_seconds / 3600.0;
        let (hourly, usd) = (
            units::dollars(usd / hours.max(1e-9)),
            with(usd, "/budget/compute_usd", units::dollars),
        );
        lines.push(format!(
            "{runs} takes {time} on {} × {}, at {hourly} an hour each. Compute costs {usd}.",
            compute.gpus, compute.gpu
        ));
    }
    if let Some(saves) = &figures.checkpoint {
        let each = with(saves.bytes as f64, "/checkpoint/bytes", size);
        lines.push(match saves.interval_seconds {
            None => format!("A checkpoint would be {each}."),
            Some(interval) => format!(
                "It saves {} of {each}, {} apart, and keeps {}. Each holds it up for {}.",
                units::count(saves.count, "checkpoint"),
                units::seconds(interval),
                saves.kept,
                units::seconds(saves.stall_seconds)
            ),
        });
    }
    let share = budget
        .storage_share_of_compute
        .map(|share| format!(", {} of compute", units::percent(share)));
    lines.push(format!(
        "{}, storage peaks at {} and costs {}{}.",
        if figures.with_tender { "In a pool" } else { "As plain files" },
        with(figures.capacity.peak_bytes as f64, "/capacity/peak_bytes", size),
        with(budget.storage_usd, "/budget/storage_usd", units::dollars),
        share.unwrap_or(format!(" for {time}")),
    ));
    let idle = budget.idle_usd.map(|usd| with(usd, "/budget/idle_usd", units::dollars));
    lines.extend(
        idle.map(|usd| format!("Saves, slow reads and lost work leave GPUs idle for {usd}.")),
    );
    lines.extend(comparison(plan));
    lines
}

/// An option's title, with how it saves where that is a choice.
pub(super) fn option_title(option: &StorageOption) -> String {
    let is_chosen = option.background && option.option != "tender";
    format!("{}{}", option.title, if is_chosen { ", saving in the background" } else { "" })
}

/// What makes the difference between two costs, of storage, saves, reads and lost work in that order.
fn causes(dearer: [Option<f64>; 4], cheaper: [Option<f64>; 4]) -> String {
    let labels = ["on storage", "waiting on saves", "waiting on data", "on restarts and lost work"];
    let parts =
        (0..4).map(|at| (dearer[at].unwrap_or(0.0) - cheaper[at].unwrap_or(0.0), labels[at]));
    let mut parts = Vec::from_iter(parts);
    parts.sort_by(|a, b| b.0.abs().total_cmp(&a.0.abs()));
    let least = 0.01 * parts[0].0.abs();
    let part = |(usd, label): &(f64, &str)| {
        format!(
            "{} {} {label}",
            units::dollars(usd.abs()),
            if *usd > 0.0 { "less" } else { "more" }
        )
    };
    Vec::from_iter(parts.iter().filter(|(usd, _)| usd.abs() >= least).map(part)).join(", ")
}

/// The cheapest kind of storage against the plan, and Tender against the best of the others.
pub(super) fn comparison(plan: &Plan) -> Vec<String> {
    let (budget, mut lines) = (&plan.figures.budget, Vec::new());
    let parts = |own: &StorageOption| {
        [Some(own.storage_usd), own.checkpoint_usd, own.data_usd, own.lost_progress_usd]
    };
    if let Some((best, own)) = better_option(plan) {
        let caveat = best.caveat.map(|caveat| format!(" But {caveat}.")).unwrap_or_default();
        let causes = causes(
            [Some(budget.storage_usd), budget.save_usd, budget.data_usd, budget.lost_usd],
            parts(best),
        );
        let [usd, own] = [best.total_usd, own].map(units::dollars);
        let title =
            option_title(best) + if best.background && best.option != "tender" { "," } else { "" };
        lines.push(format!(
            "{title} would cost {usd} with idle time, against this plan's {own}: {causes}.{caveat}"
        ));
    } else if !plan.options.is_empty() {
        lines.push("No other kind of storage would cost less, with idle time.".into());
    }
    let tender = plan.options.iter().find(|own| own.option == "tender");
    let rival = plan.options.iter().find(|own| own.option != "tender" && own.caveat.is_none());
    if let Some((tender, rival)) = tender.zip(rival) {
        let (title, usd) = (option_title(rival), units::dollars(tender.total_usd));
        let difference = units::dollars((rival.total_usd - tender.total_usd).abs());
        let way = if tender.total_usd < rival.total_usd { "less" } else { "more" };
        lines.push(format!(
            "A bucket with Tender costs {usd}, which is {difference} {way} than the best durable alternative ({title}): {}.",
            causes(parts(rival), parts(tender))
        ));
    }
    lines
}

pub(super) fn plan_warnings(plan: &Plan) -> Vec<String> {
    let own = plan.flags.iter().map(|flag| {
        format!("{}: {}", if flag.impossible { "Impossible" } else { "Note" }, flag.message)
    });
    let at_ends = plan
        .range
        .iter()
        .flat_map(|range| &range.flags)
        .filter(|flag| plan.flags.iter().all(|own| own.kind != flag.kind));
    own.chain(at_ends.map(|flag| format!("Impossible at one end of the ranges: {}", flag.message)))
        .collect()
}

pub(super) fn price_remarks(plan: &Plan) -> Vec<String> {
    let priced = plan.figures.capacity.tiers.iter().zip(&plan.figures.budget.prices);
    priced.map(|(tier, price)| format!("The tier {} is priced as {price}.", tier.name)).collect()
}

pub(super) fn capacity_remarks(plan: &Plan) -> Vec<String> {
    let remark = |tier: &tender_plan::TierCapacity| {
        let drives = tier.drives.as_ref()?;
        let rebuild = drives.rebuild_seconds.zip(drives.chance_of_another_in_a_rebuild).map(
            |(time, chance)| {
                format!(
                    " A rebuild takes {}, in which another fails with a chance of {}.",
                    units::seconds(time),
                    units::percent(chance)
                )
            },
        );
        let (count, chance) =
            (units::count(drives.count, "drive"), units::percent(drives.chance_in_the_run));
        Some(format!(
            "{} has {count}, with a {chance} chance of a failure in this time.{}",
            tier.name,
            rebuild.unwrap_or_default()
        ))
    };
    let drives = plan.figures.capacity.tiers.iter().filter_map(remark);
    ["TO BUY has redundancy and headroom.".into()].into_iter().chain(drives).collect()
}

pub(super) fn bandwidth_remarks(plan: &Plan) -> Vec<String> {
    let bandwidth = &plan.figures.bandwidth;
    let tightest = bandwidth.bottleneck.map(|at| &bandwidth.links[at]).map(|link| {
        let word =
            if link.load > 1.0 { "The bottleneck" } else { "Every link keeps up. The tightest" };
        format!(
            "{word} is the {} for the {}, set by {}.",
            link.link.replace('_', " "),
            link.traffic,
            link.limited_by
        )
    });
    let [models, all] =
        [bandwidth.pull_seconds, bandwidth.pull_with_datasets_seconds].map(units::seconds);
    let more = if models == all { String::new() } else { format!(", or {all} with the datasets") };
    tightest
        .into_iter()
        .chain(
            (bandwidth.pull_seconds > 0.0)
                .then(|| format!("Pulling the models takes {models}{more}.")),
        )
        .chain(interval_remark(plan))
        .collect()
}

fn interval_remark(plan: &Plan) -> Option<String> {
    let interval = plan.figures.checkpoint.as_ref()?.interval.as_ref()?;
    let (between, best) =
        (units::seconds(interval.between_failures_seconds), units::seconds(interval.daly_seconds));
    let at_best = interval
        .overhead_at_daly
        .map(|share| format!(", which adds {} to the run", units::percent(share)));
    let own =
        interval.overhead.map(|share| format!(" This plan's adds {}.", units::percent(share)));
    Some(format!(
        "With a failure every {between}, the best interval is {best}{}.{}",
        at_best.unwrap_or_default(),
        own.unwrap_or_default()
    ))
}

pub(super) fn serving_remark(serving: &tender_plan::Serving) -> String {
    let cache = serving
        .kv_bytes_per_replica
        .map_or("an unknown size; give the model's config.json".into(), units::bytes);
    let fit =
        if serving.fits == Some(false) { " That is more than a replica's GPUs hold." } else { "" };
    let (replicas, zones) =
        (units::count(serving.replicas, "replica"), units::count(serving.zones, "zone"));
    format!(
        "{replicas} in {zones}. Each loads {}, and has a KV cache of {cache}.{fit}",
        units::bytes(serving.model_bytes)
    )
}

pub(super) fn hardware_remark(plan: &Plan) -> String {
    let hardware = &plan.hardware;
    format!(
        "This is hardware tier {} of 5: {}. Buy {}.",
        hardware.tier,
        hardware.title,
        hardware.buy.join("; ")
    )
}
