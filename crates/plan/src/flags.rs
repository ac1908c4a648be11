//! What in a plan cannot be, or will go badly.

use serde::Serialize;

use crate::input::Kind;
use crate::scene::Scene;
use crate::schedule::SAVES_MAX;
use crate::{DAY, Figures, HORIZON};

/// Few published runs have reached more.
const UTILISATION_MAX: f64 = 0.6;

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
        |bytes| Kind::Bytes.show(bytes),
        |seconds| Kind::Time(0.0).show(seconds),
        |part| Kind::Share(0.0).show(part),
    );
    let (job, waits) = (&scene.job, figures.time);
    let work = figures.compute.as_ref().and_then(|compute| compute.work.as_ref());
    if let Some(work) =
        work.filter(|work| work.needed_utilisation > UTILISATION_MAX.max(work.utilisation) + 1e-9)
    {
        let is_over = work.needed_utilisation > 1.0;
        let message = format!(
            "To finish in {}, the run needs {} of its accelerators' peak. At {} it takes {}, or {} of them.",
            time(job.working),
            share(work.needed_utilisation),
            share(work.utilisation),
            time(work.seconds),
            work.gpus_for_duration
        );
        raise(if is_over { "over_peak" } else { "high_utilisation" }, is_over, message);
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
                    "Weights and optimizer state take {state}, and the accelerators have {memory}, so it must offload."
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
