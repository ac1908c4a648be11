//! Bytes on each tier, over time.

use serde::Serialize;
use tender_policy::Invalid;

use crate::pace::Pace;
use crate::scene::{PlannedTier, Scene};
use crate::stays::Stays;
use crate::{BYTES_MAX, YEAR, whole};

const SAMPLES: u32 = 60;
/// What is written evenly arrives in this many parts.
const PARTS: u32 = 20;

/// Bytes that are held for a time.
#[derive(Debug, Clone, Copy)]
pub(crate) struct HeldSpan {
    /// The index of the scene's item. `None` for checkpoints.
    pub(crate) item: Option<usize>,
    pub(crate) tier: usize,
    pub(crate) bytes: f64,
    pub(crate) from: f64,
    /// When the bytes are let go. `until` is when they are no longer billed. Either may be
    /// infinite.
    pub(crate) dropped: f64,
    pub(crate) until: f64,
}

#[derive(Debug, Serialize)]
pub struct Capacity {
    /// The bytes held at the end of the run.
    pub bytes: u64,
    /// The sum of the tiers' peaks.
    pub peak_bytes: u64,
    pub items: Vec<HeldAtEnd>,
    pub tiers: Vec<TierCapacity>,
}

/// Something that is held at the end of the run.
#[derive(Debug, Serialize)]
pub struct HeldAtEnd {
    /// A table of the plan, or `checkpoint`, or `deleted` for what is in the trash or soft-deleted.
    pub kind: &'static str,
    pub name: String,
    pub tier: String,
    pub bytes: u64,
}

#[derive(Debug, Serialize)]
pub struct TierCapacity {
    pub name: String,
    pub bytes: u64,
    pub mean_bytes: u64,
    pub peak_bytes: u64,
    pub peak_at_seconds: f64,
    /// The peak with redundancy. `needed_bytes` adds headroom too.
    pub raw_bytes: u64,
    pub needed_bytes: u64,
    pub size_bytes: Option<u64>,
    pub full_at_seconds: Option<f64>,
    /// For a managed Lustre, the size that gives the speed. `provisioned_bytes` is the size to buy.
    pub bytes_for_throughput: Option<u64>,
    pub provisioned_bytes: Option<u64>,
    pub drives: Option<Drives>,
    /// Samples of the time in seconds, and the most that was held since the sample before.
    pub timeline: Vec<(f64, u64)>,
}

/// How many drives there are, and how often they fail. Failures are taken to be independent.
#[derive(Debug, Serialize)]
pub struct Drives {
    pub count: u64,
    pub failures_per_year: f64,
    pub chance_in_a_year: f64,
    pub chance_in_the_run: f64,
    pub rebuild_seconds: Option<f64>,
    pub rebuild_bytes_per_second: Option<f64>,
    pub chance_of_another_in_a_rebuild: Option<f64>,
    pub usd: f64,
}

pub(crate) fn spans(scene: &Scene, pace: &Pace, stays: &Stays) -> Vec<HeldSpan> {
    let (mut spans, never) = (Vec::new(), f64::INFINITY);
    for (at, item) in scene.items.iter().enumerate() {
        let (parts, bytes) = (if item.is_growing { PARTS } else { 1 }, scene.bytes_of(item));
        spans.extend((0..parts).map(|part| HeldSpan {
            item: Some(at),
            tier: item.tier,
            bytes: bytes / f64::from(parts),
            from: if item.is_growing {
                pace.end() * (f64::from(part) + 0.5) / f64::from(parts)
            } else {
                0.0
            },
            dropped: never,
            until: never,
        }));
    }
    let Some(saving) = &scene.saving else { return spans };
    let (tier, weights) =
        (saving.tier, (saving.weights * saving.weights_stored_as).min(pace.stored));
    let grace = scene.tiers[tier].soft_delete + if scene.is_pooled { scene.trash } else { 0.0 };
    for save in &stays.saves {
        let span = |bytes: f64, dropped: f64| {
            let bytes = bytes * save.copies * scene.job.sweep;
            HeldSpan { item: None, tier, bytes, from: save.at, dropped, until: dropped + grace }
        };
        if save.stripped < save.pruned {
            spans.extend([span(weights, save.pruned), span(pace.stored - weights, save.stripped)])
        } else {
            spans.push(span(pace.stored, save.pruned))
        }
    }
    spans
}

impl HeldSpan {
    /// Whether the bytes are gone by `time`, within a millisecond, since times are sums of floats.
    pub(crate) fn is_gone_by(&self, time: f64) -> bool {
        self.until <= time + 0.001
    }
}

impl Capacity {
    pub(crate) fn of(scene: &Scene, pace: &Pace, spans: &[HeldSpan]) -> Result<Self, Invalid> {
        let tiers = Vec::from_iter(
            (0..scene.tiers.len()).map(|tier| TierCapacity::of(scene, pace, tier, spans)),
        );
        if tiers
            .iter()
            .any(|tier| tier.peak_bytes.max(tier.provisioned_bytes.unwrap_or(0)) as f64 > BYTES_MAX)
        {
            return Err(Invalid("the plan holds over the limit of 1 EB".into()));
        }
        let held = |kind, name: &str, tier: usize, bytes: f64| HeldAtEnd {
            kind,
            name: name.into(),
            tier: scene.tiers[tier].name.clone(),
            bytes: whole(bytes),
        };
        let mut items = Vec::from_iter(
            scene
                .items
                .iter()
                .map(|item| held(item.table, &item.name, item.tier, scene.bytes_of(item))),
        );
        if let Some(saving) = scene.saving.as_ref().filter(|_| pace.count > 0.0) {
            let left =
                || spans.iter().filter(|span| span.item.is_none() && !span.is_gone_by(pace.end()));
            let sum = |is_live| {
                left()
                    .filter(|span| (span.dropped > pace.end()) == is_live)
                    .map(|span| span.bytes)
                    .sum()
            };
            items.push(held(
                "checkpoint",
                scene.job.name.as_deref().unwrap_or(crate::UNNAMED),
                saving.tier,
                sum(true),
            ));
            items.extend(
                Some(held("deleted", crate::UNNAMED, saving.tier, sum(false)))
                    .filter(|held| held.bytes > 0),
            );
        }
        let total =
            |of: fn(&TierCapacity) -> u64| tiers.iter().map(of).fold(0, u64::saturating_add);
        Ok(Self {
            bytes: total(|tier| tier.bytes),
            peak_bytes: total(|tier| tier.peak_bytes),
            items,
            tiers,
        })
    }
}

impl TierCapacity {
    fn of(scene: &Scene, pace: &Pace, place: usize, spans: &[HeldSpan]) -> Self {
        let (tier, end) = (&scene.tiers[place], pace.end());
        let own = || spans.iter().filter(|span| span.tier == place);
        // A save that stands for several was never there with all of them, unless it lasts.
        let lasting = || own().filter(|span| span.until > span.from);
        let millis = |time: f64| (time.min(end) * 1000.0).round() as i64;
        // A new checkpoint is written before an old one goes.
        let mut events =
            Vec::from_iter(lasting().map(|span| (millis(span.from), false, span.bytes.round())));
        events.extend(
            lasting()
                .filter(|span| span.is_gone_by(end))
                .map(|span| (millis(span.until), true, -span.bytes.round())),
        );
        events.sort_by_key(|(time, is_leaving, _)| (*time, *is_leaving));
        let (mut level, mut peak, mut full_at) = (0.0, (0.0, 0.0), None);
        let (mut events, mut timeline) = (events.into_iter().peekable(), Vec::new());
        for until in (0..=SAMPLES).map(|sample| end * f64::from(sample) / f64::from(SAMPLES)) {
            let mut most: f64 = level;
            while let Some((time, _, bytes)) = events.next_if(|(time, ..)| *time <= millis(until)) {
                level += bytes;
                most = most.max(level);
                peak = if level > peak.0 { (level, time as f64 / 1000.0) } else { peak };
                let is_full = tier.size.is_some_and(|size| level * tier.redundancy > size);
                full_at = full_at.or(is_full.then_some(time as f64 / 1000.0));
            }
            timeline.push((until, whole(most)));
        }
        let needed = peak.0 * tier.redundancy / tier.fill;
        let for_speed = tier.lustre().map(|lustre| {
            lustre.bytes_for(tier.throughput.unwrap_or_else(|| demand(scene, pace, place)))
        });
        let least = tier
            .size
            .unwrap_or(needed.max(for_speed.unwrap_or(0.0)))
            .max(tier.provisioned.unwrap_or(0.0));
        Self {
            name: tier.name.clone(),
            bytes: whole(level),
            mean_bytes: whole(
                own().map(|span| span.bytes * (span.until.min(end) - span.from) / end).sum(),
            ),
            peak_bytes: whole(peak.0),
            peak_at_seconds: peak.1,
            raw_bytes: whole(peak.0 * tier.redundancy),
            needed_bytes: whole(needed),
            size_bytes: tier.size.map(whole),
            full_at_seconds: full_at,
            bytes_for_throughput: for_speed.map(whole),
            provisioned_bytes: tier
                .is_provisioned
                .then(|| whole(tier.lustre().map_or(least, |lustre| lustre.size_for(least)))),
            drives: Drives::of(tier, tier.size.unwrap_or(needed), end),
            timeline,
        }
    }
}

/// The greater of what the loaders need of a tier and what saves do.
fn demand(scene: &Scene, pace: &Pace, tier: usize) -> f64 {
    let saving =
        scene.saving.as_ref().filter(|saving| saving.tier == tier && scene.job.is_training);
    let epochs = scene.items.iter().filter(|item| item.tier == tier).filter_map(|item| item.read);
    let loading =
        epochs.map(|epoch| epoch.bytes).sum::<f64>() * scene.job.epochs / scene.job.working;
    saving.map_or(0.0, |saving| pace.stored / saving.within).max(loading) * scene.job.sweep
}

impl Drives {
    fn of(tier: &PlannedTier, raw_bytes: f64, seconds: f64) -> Option<Self> {
        let set = tier.drives?;
        let count = set.count.or_else(|| Some((raw_bytes / set.size?).ceil()))?;
        let chance = |drives: f64, seconds: f64| {
            -(-drives.max(0.0) * set.failures_per_year * seconds / YEAR).exp_m1()
        };
        Some(Self {
            count: whole(count),
            failures_per_year: count * set.failures_per_year,
            chance_in_a_year: chance(count, YEAR),
            chance_in_the_run: chance(count, seconds),
            rebuild_seconds: set.rebuild,
            rebuild_bytes_per_second: set.size.zip(set.rebuild).map(|(size, time)| size / time),
            chance_of_another_in_a_rebuild: set.rebuild.map(|time| chance(count - 1.0, time)),
            usd: count * set.failures_per_year * seconds / YEAR * set.repair_usd,
        })
    }
}
