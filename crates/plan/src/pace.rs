//! The run in time: how often it saves, and what it waits for.

use serde::Serialize;

use crate::input::InputReader;
use crate::scene::{Cadence, Saving, Scene};
use crate::stays::Stays;
use crate::{HORIZON, HOUR, floor, whole};

/// Tender defers as much of a save as the disk takes in this time, and the job writes the rest itself.
const DEFERRED_SECONDS_MAX: f64 = 15.0;

/// Files that a loader opens at once, for each accelerator.
const READERS: f64 = 4.0;

/// How one run's time is spent. The last four fields add up to the first.
#[derive(Debug, Clone, Copy, Default, Serialize)]
pub struct Time {
    pub wall_seconds: f64,
    pub working_seconds: f64,
    #[serde(rename = "checkpoint_seconds")]
    pub save_seconds: f64,
    pub data_seconds: f64,
    /// The time lost to restarts, and the work since the last checkpoint.
    #[serde(rename = "lost_progress_seconds")]
    pub lost_seconds: f64,
}

#[derive(Debug, Serialize)]
pub struct Compute {
    /// The accelerators of one run. Hours and dollars are for the whole sweep.
    #[serde(rename = "accelerators")]
    pub gpus: u64,
    #[serde(rename = "model")]
    pub gpu: String,
    pub nodes: u64,
    pub runs: u64,
    pub usd_per_hour: f64,
    pub working_gpu_hours: f64,
    pub working_usd: f64,
    pub work: Option<TrainingWork>,
}

/// One run's FLOPs, as 6 × parameters × tokens. The last five fields are at the utilisation that
/// was given.
#[derive(Debug, Serialize)]
pub struct TrainingWork {
    pub flops: f64,
    pub needed_utilisation: f64,
    pub utilisation: f64,
    pub gpu_hours: f64,
    pub seconds: f64,
    pub usd: f64,
    pub gpus_for_duration: u64,
    pub tokens_in_duration: f64,
}

#[derive(Debug, Serialize)]
pub struct Checkpoints {
    pub bytes: u64,
    pub weights_bytes: u64,
    pub stored_bytes: u64,
    /// How many checkpoints one run saves.
    pub count: u64,
    pub kept: u64,
    /// The steps of the newest 100 checkpoints that are kept.
    pub kept_steps: Vec<u64>,
    pub interval_seconds: Option<f64>,
    pub stall_seconds: f64,
    /// The time until a checkpoint is in the store.
    pub write_seconds: f64,
    /// The share of the wall time that training waits for saves.
    pub stall_share: Option<f64>,
    pub fit_on_tier: Option<u64>,
    pub interval: Option<Interval>,
}

/// The best interval between saves, by Young's and Daly's formulas.
#[derive(Debug, Serialize)]
pub struct Interval {
    pub between_failures_seconds: f64,
    pub expected_failures: f64,
    pub young_seconds: f64,
    pub daly_seconds: f64,
    /// The share of time wasted at Young's interval.
    pub first_order_waste: f64,
    pub overhead_at_daly: Option<f64>,
    pub overhead: Option<f64>,
}

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Pace {
    pub(crate) time: Time,
    pub(crate) count: f64,
    pub(crate) interval: f64,
    pub(crate) steps: f64,
    pub(crate) stall: f64,
    pub(crate) write: f64,
    pub(crate) is_background: bool,
    /// The size of one checkpoint in the store.
    pub(crate) stored: f64,
    /// What one run's loader reads, and what of that comes from the store.
    pub(crate) read: f64,
    pub(crate) fetched: f64,
}

impl Pace {
    pub(crate) fn of(scene: &Scene) -> Self {
        let mut pace = Self::default();
        pace.time.working_seconds = scene.job.working;
        pace.load(scene);
        scene.saving.iter().for_each(|saving| pace.save(scene, saving));
        if let Some(failures) = scene.job.failures {
            let interval = if pace.count > 0.0 { pace.interval } else { scene.job.working };
            let all = scene.job.working * failures.overhead(pace.stall, interval);
            // A checkpoint that is still on its way is lost with its node.
            let in_flight = if pace.is_background {
                pace.write * scene.job.working / failures.between
            } else {
                0.0
            };
            let lost = all - scene.job.working / interval * pace.stall + in_flight;
            pace.time.lost_seconds = lost.clamp(0.0, 100.0 * HORIZON);
        }
        let Time { working_seconds, save_seconds, data_seconds, lost_seconds, .. } = pace.time;
        pace.time.wall_seconds = working_seconds + save_seconds + data_seconds + lost_seconds;
        pace
    }

    /// The length of time that is priced.
    pub(crate) fn end(&self) -> f64 {
        self.time.wall_seconds.min(HORIZON)
    }

    /// Works out the loader's traffic and waits. Reading overlaps computing, so the job waits only
    /// for what takes longer.
    fn load(&mut self, scene: &Scene) {
        let (job, mut seconds) = (&scene.job, 0.0);
        let readers = READERS * job.gpus.as_ref().map_or(1.0, |gpus| gpus.count);
        for (item, epoch) in scene.items.iter().filter_map(|item| Some((item, item.read?))) {
            let (bytes, rate) = (epoch.bytes * job.epochs, scene.rate(item.tier, false));
            // A node sees other parts in each epoch, so its cache helps only if it holds them all.
            let is_cached =
                scene.is_pooled && scene.node.disk.is_none_or(|disk| epoch.bytes <= disk);
            let cold = if is_cached { epoch.bytes * job.epochs.min(job.nodes) } else { bytes };
            let fetched = if scene.is_pooled { cold * epoch.stored_as } else { bytes };
            let opening = if scene.is_pooled {
                0.0
            } else {
                epoch.files * job.epochs * scene.tiers[item.tier].latency
            };
            seconds +=
                fetched / rate + opening / readers + (bytes - cold) / (scene.node.read * job.nodes);
            (self.read, self.fetched) = (self.read + bytes, self.fetched + fetched);
        }
        self.time.data_seconds = (seconds - job.working).max(0.0);
    }

    fn save(&mut self, scene: &Scene, saving: &Saving) {
        let job = &scene.job;
        self.is_background = scene.is_pooled || saving.is_background;
        self.stored =
            (if scene.is_pooled { saving.bytes * saving.stored_as } else { saving.bytes }).round();
        let encoding =
            if scene.is_pooled { saving.bytes / (scene.node.encode * job.nodes) } else { 0.0 };
        let upload = encoding.max(self.stored / scene.rate(saving.tier, true))
            + scene.tiers[saving.tier].per_save;
        let local = saving.bytes / (scene.node.write * job.nodes);
        let deferred = if scene.is_pooled || saving.is_deferred {
            local.min(DEFERRED_SECONDS_MAX)
        } else {
            0.0
        };
        let copying = deferred * (scene.node.write / scene.node.copy).min(1.0);
        let (stall, upload) = (local - deferred + copying, upload + deferred);
        self.stall = saving.stall.unwrap_or(if self.is_background { stall } else { upload });
        self.write = if self.is_background { self.stall + upload } else { self.stall };
        self.interval = match (saving.cadence, job.failures) {
            (Cadence::Every(interval), _) => interval,
            (Cadence::Best, Some(failures)) => {
                let best = failures
                    .best_interval(self.stall)
                    .max(if self.is_background { upload } else { 0.0 })
                    .max(60.0);
                // Round the interval so that the last save is at the run's end.
                job.working / (job.working / best).floor().max(1.0)
            }
            _ => return,
        }
        .min(job.working);
        self.count = floor(job.working / self.interval).clamp(1.0, 1e12);
        let of_tokens = saving.all_steps.map(|steps| steps * self.interval / job.working);
        self.steps = saving.steps.or(of_tokens).unwrap_or(500.0).round().max(1.0);
        self.time.save_seconds = self.count * self.stall;
    }

    pub(crate) fn record_defaults(&self, scene: &Scene, reader: &InputReader<'_>) {
        if let Some(saving) = scene.saving.as_ref().filter(|_| self.count > 0.0) {
            reader.number_or("checkpoint.stall", || self.stall);
            reader.number_or("checkpoint.steps", || self.steps);
            if saving.cadence == Cadence::Best {
                reader.assume_number("checkpoint.every", self.interval);
            }
        }
    }

    pub(crate) fn compute(&self, scene: &Scene) -> Option<Compute> {
        let (job, gpus) = (&scene.job, scene.job.gpus.as_ref()?);
        let work = job.flops.zip(gpus.speed).map(|(flops, (peak, utilisation))| {
            let gpu_seconds = flops / (peak * utilisation);
            TrainingWork {
                flops,
                needed_utilisation: flops / (peak * gpus.count * job.working),
                utilisation,
                gpu_hours: gpu_seconds / HOUR,
                seconds: gpu_seconds / gpus.count,
                usd: gpu_seconds / HOUR * gpus.usd_per_hour,
                gpus_for_duration: whole((gpu_seconds / job.working * (1.0 - 1e-12)).ceil()),
                tokens_in_duration: job.tokens.unwrap_or(0.0) * gpus.count * job.working
                    / gpu_seconds,
            }
        });
        Some(Compute {
            gpus: whole(gpus.count),
            gpu: gpus.model.clone(),
            nodes: whole(job.nodes),
            runs: whole(job.sweep),
            usd_per_hour: gpus.usd_per_hour,
            working_gpu_hours: gpus.count * job.sweep * job.working / HOUR,
            working_usd: job.usd_of(job.working)?,
            work,
        })
    }

    pub(crate) fn checkpoints(&self, scene: &Scene, stays: &Stays) -> Option<Checkpoints> {
        let (saving, interval) =
            (scene.saving.as_ref()?, Some(self.interval).filter(|_| self.count > 0.0));
        let tier = &scene.tiers[saving.tier];
        let by_daly = scene.job.failures.map(|failures| {
            let (young, daly) =
                ((2.0 * self.stall * failures.between).sqrt(), failures.best_interval(self.stall));
            let overhead = |interval| {
                Some(failures.overhead(self.stall, interval))
                    .filter(|share: &f64| share.is_finite())
            };
            Interval {
                between_failures_seconds: failures.between,
                expected_failures: scene.job.working / failures.between,
                young_seconds: young,
                daly_seconds: daly,
                first_order_waste: young / failures.between,
                overhead_at_daly: overhead(daly),
                overhead: interval.and_then(overhead),
            }
        });
        let steps = Vec::from_iter(stays.kept().map(|stay| whole(stay.number * self.steps)));
        Some(Checkpoints {
            bytes: whole(saving.bytes),
            weights_bytes: whole(saving.weights),
            stored_bytes: whole(self.stored),
            count: whole(self.count),
            kept: whole(stays.kept().map(|stay| stay.copies).sum()),
            kept_steps: steps[steps.len().saturating_sub(100)..].into(),
            interval_seconds: interval,
            stall_seconds: self.stall,
            write_seconds: self.write,
            stall_share: interval.map(|interval| self.stall / (interval + self.stall)),
            fit_on_tier: tier
                .size
                .map(|size| floor(size / tier.redundancy / self.stored.max(1.0)) as u64),
            interval: by_daly,
        })
    }
}
