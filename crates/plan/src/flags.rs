//! What in a plan cannot be, or will go badly.

use serde::Serialize;
use tender_cost::Objects;

use crate::input::InputKind;
use crate::scene::{Model, Scene};
use crate::schedule::SAVES_MAX;
use crate::{DAY, Figures, HORIZON};

/// The highest plausible GPU utilisation. Few published runs have reached more.
const UTILISATION_MAX: f64 = 0.6;
const ONE_TERABYTE: Objects = Objects { count: 0, bytes: 1_000_000_000_000 };

#[derive(Debug, Serialize)]
pub struct Flag {
    pub kind: &'static str,
    pub impossible: bool,
    pub message: String,
}

pub(crate) fn of(scene: &Scene, figures: &Figures) -> Vec<Flag> {
    let mut flags = Vec::new();
    let mut raise = |kind, impossible, message| flags.push(Flag { kind, impossible, message });
    let (size, time, share) = (
        |bytes| InputKind::Bytes.show(bytes),
        |seconds| InputKind::Time(0.0).show(seconds),
        |part| InputKind::Share(0.0).show(part),
    );
    let (job, waits) = (&scene.job, figures.time);
    let work = figures.compute.as_ref().and_then(|compute| compute.work.as_ref());
    if let Some(work) =
        work.filter(|work| work.needed_utilisation > UTILISATION_MAX.max(work.utilisation) + 1e-9)
    {
        let is_over = work.needed_utilisation > 1.0;
        let message = format!(
            "To finish in {}, the run needs {} of its GPUs' peak. At {} it takes {}, or {} of them.",
            time(job.working),
            share(work.needed_utilisation),
            share(work.utilisation),
            time(work.seconds),
            work.gpus_for_duration
        );
        raise(if is_over { "over_peak" } else { "high_utilisation" }, is_over, message);
    }
    if let Some(cause) = scene.model.as_ref().and_then(Model::unknown_active) {
        let message = format!("The work for a token is unknown, because {cause}.");
        raise("unknown_active_parameters", false, message);
    }
    if job.tokens.is_some() && job.gpus.is_none() {
        raise(
            "no_accelerators",
            false,
            "With no run.gpus, the run's length is not worked out and its waits have no price."
                .into(),
        );
    }
    if let Some((saving, saves)) = scene.saving.as_ref().zip(figures.checkpoint.as_ref()) {
        let memory = job.gpus.as_ref().and_then(|gpus| Some(gpus.memory? * gpus.count));
        if let Some(memory) = memory.filter(|memory| *memory < saving.bytes) {
            let (state, memory) = (size(saving.bytes), size(memory));
            raise(
                "over_memory",
                false,
                format!(
                    "Weights and optimizer state take {state}, and the GPUs have {memory}, so it must offload."
                ),
            );
        }
        if let Some(interval) = saves.interval_seconds {
            let is_background = scene.is_pooled || saving.is_background;
            let takes = saves.write_seconds - if is_background { saves.stall_seconds } else { 0.0 };
            if takes > interval * (1.0 + 1e-9) {
                let message = format!(
                    "A checkpoint takes {} to store, and one is due every {}.",
                    time(takes),
                    time(interval)
                );
                raise("checkpoint_slower_than_interval", true, message);
            }
            let spooled = 2.0 * saving.bytes / job.nodes;
            if let Some(disk) = scene.node.disk.filter(|disk| is_background && *disk < spooled) {
                raise(
                    "node_disk_too_small",
                    true,
                    format!(
                        "Each node needs {} for two checkpoints, and has {}.",
                        size(spooled),
                        size(disk)
                    ),
                );
            }
            if saving.bytes <= saving.weights {
                raise(
                    "not_resumable",
                    false,
                    "A checkpoint of weights alone cannot resume training as it was.".into(),
                );
            }
            if saving.retention.keep_optimizer.is_some() && !scene.is_pooled {
                raise("not_stripped", false, "Plain files keep their optimizer state; keep_optimizer counts only with --tender.".into());
            }
            if saves.count as f64 > SAVES_MAX {
                raise(
                    "sampled",
                    false,
                    format!(
                        "The keep rule is applied to a sample of the {} checkpoints, and scaled.",
                        saves.count
                    ),
                );
            }
        }
    }
    for (tier, full_at) in
        figures.capacity.tiers.iter().filter_map(|tier| Some((tier, tier.full_at_seconds?)))
    {
        let when = if full_at > 0.0 {
            format!("fills on day {}", (full_at / DAY).ceil())
        } else {
            "is full from the start".into()
        };
        let [has, needs] =
            [tier.size_bytes.unwrap_or(0), tier.needed_bytes].map(|bytes| size(bytes as f64));
        raise(
            "tier_fills",
            true,
            format!(
                "The tier {} {when}. It has {has}, and needs {needs} with headroom.",
                tier.name
            ),
        );
    }
    let read_from = scene.items.iter().filter(|item| job.is_training && item.read.is_some());
    let in_use = Vec::from_iter(
        read_from.map(|item| item.tier).chain(scene.saving.iter().map(|own| own.tier)),
    );
    for (at, (tier, held)) in scene.tiers.iter().zip(&figures.capacity.tiers).enumerate() {
        if let Some(price) = tier.price().filter(|_| in_use.contains(&at)) {
            let (name, title) = (&tier.name, &price.title);
            if !price.thaws.is_empty() {
                let message = format!(
                    "The run uses the tier {name}, and {title} cannot be read until it is thawed, which takes hours. Train from a standard class."
                );
                raise("training_from_archive", true, message);
            } else if price.minimum_duration.as_secs_f64() >= 90.0 * DAY
                && !price.of_reading(ONE_TERABYTE, false).is_zero()
            {
                let message = format!(
                    "The run uses the tier {name}, and {title} is an archive class: it charges for each read, and for {} of each checkpoint. Train from a standard class.",
                    time(price.minimum_duration.as_secs_f64())
                );
                raise("training_from_archive", false, message);
            }
        }
        let deleted = figures
            .capacity
            .items
            .iter()
            .filter(|item| item.kind == "deleted" && item.tier == tier.name);
        let deleted = deleted.map(|item| item.bytes as f64).sum::<f64>();
        if tier.soft_delete > 0.0 && 2.0 * deleted > held.bytes as f64 {
            let message = format!(
                "Of the {} on the tier {}, {} is deleted checkpoints, which soft delete keeps for {}. Turn that off for the bucket, and plan with --set tier.{}.soft_delete=0.",
                size(held.bytes as f64),
                tier.name,
                size(deleted),
                time(tier.soft_delete),
                tier.name
            );
            raise("soft_delete_dominates", false, message);
        }
    }
    if waits.data_seconds > 0.0 {
        raise(
            "loader_starved",
            false,
            format!(
                "The storage cannot feed the loader, which waits {}.",
                time(waits.data_seconds)
            ),
        );
    }
    if waits.lost_seconds > job.working {
        raise(
            "failures_dominate",
            false,
            "Failures cost more time than the work takes; save more often, or faster.".into(),
        );
    }
    if waits.wall_seconds > HORIZON {
        raise(
            "too_long",
            true,
            "The run takes over 10 years. Its storage is priced for the first 10.".into(),
        );
    }
    flags.sort_by_key(|flag| !flag.impossible);
    flags
}
