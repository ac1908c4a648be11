//! The same run with everything on one kind of storage, for each kind.

use serde::Serialize;
use tender_cost::Book;
use tender_policy::{HOME, Invalid};

use crate::DAY;
use crate::input::InputReader;
use crate::play::play;
use crate::scene::{Cost, Lustre, PlannedTier, Scene};
use crate::schedule::Schedules;

#[derive(Debug, Serialize)]
pub struct StorageOption {
    pub option: &'static str,
    pub title: &'static str,
    pub price: String,
    /// The size that is bought, or else the peak.
    pub bytes: u64,
    pub stall_seconds: f64,
    pub interval_seconds: Option<f64>,
    pub storage_usd: f64,
    pub idle_usd: Option<f64>,
    /// The cost of storage and of idle accelerators, for the run's time.
    pub total_usd: f64,
    pub caveat: Option<&'static str>,
    /// Whether a save returns once it is in memory, and is stored meanwhile. It does where that costs less.
    pub background: bool,
    /// The cost of waiting for saves. With `data_usd` and `lost_progress_usd`, it makes up
    /// `idle_usd`.
    pub checkpoint_usd: Option<f64>,
    pub data_usd: Option<f64>,
    pub lost_progress_usd: Option<f64>,
}

pub(crate) fn ranked(
    scene: &Scene,
    reader: &InputReader<'_>,
    schedules: &Schedules,
) -> Result<Vec<StorageOption>, Invalid> {
    if !scene.job.is_training {
        return Ok(Vec::new());
    }
    let (number, home) = (|key: &str| reader.number(&format!("option.{key}")), &scene.tiers[0]);
    let tier = |cost| PlannedTier::new(HOME, cost, home.fill);
    let own = |name: &str| PlannedTier {
        is_provisioned: true,
        ..tier(Cost::PerTb(number(&format!("{name}.usd_per_tb_month"))))
    };
    let shared = |name: &str| {
        let rate = number(&format!("{name}.rate"));
        PlannedTier {
            read: rate,
            write: rate,
            latency: number(&format!("{name}.latency")),
            ..own(name)
        }
    };
    let price = bucket_price(scene, reader);
    let is_google = price.starts_with("gcs-");
    let bucket = PlannedTier {
        per_node: number("bucket.rate"),
        soft_delete: if home.soft_delete > 0.0 || reader.inputs.has("tier.home.soft_delete") {
            home.soft_delete
        } else {
            f64::from(is_google) * 7.0 * DAY
        },
        ..tier(Cost::listed(reader, &price, true)?)
    };
    let through_fuse = PlannedTier {
        latency: number("bucket.latency"),
        per_save: number("bucket.per_save"),
        ..bucket.clone()
    };
    let play_with = |option, title, tier: PlannedTier, caveat, background: bool| {
        let mut scene = Scene { is_pooled: option == "tender", ..scene.clone() };
        for item in &mut scene.items {
            let is_on_each_node = tier.is_local && (item.read.is_some() || item.table == "model");
            (item.tier, item.plain) = (
                0,
                item.plain
                    + f64::from(is_on_each_node)
                        * item.pull
                        * (scene.job.nodes * scene.job.sweep - 1.0),
            );
        }
        if let Some(saving) = &mut scene.saving {
            (saving.tier, saving.tier_after, saving.stall) = (0, None, None);
            (saving.is_background, saving.is_deferred) = (background, background);
        }
        (scene.tiers, scene.internet.egress, scene.job.provider) = (vec![tier], 0.0, None);
        // Storage that is past a limit is not offered.
        let mut played = play(&mut scene, schedules).ok()?;
        let (budget, held) = (&mut played.budget, &played.capacity.tiers[0]);
        Some(StorageOption {
            option,
            title,
            price: budget.prices.pop()?,
            bytes: held.provisioned_bytes.unwrap_or(held.peak_bytes),
            stall_seconds: played.pace.stall,
            interval_seconds: Some(played.pace.interval).filter(|_| played.pace.count > 0.0),
            storage_usd: budget.storage_usd,
            idle_usd: budget.idle_usd,
            total_usd: budget.storage_usd + budget.idle_usd.unwrap_or(0.0),
            caveat,
            background,
            checkpoint_usd: budget.save_usd,
            data_usd: budget.data_usd,
            lost_progress_usd: budget.lost_usd,
        })
    };
    let spooled = scene.saving.as_ref().map(|saving| 2.0 * saving.bytes / scene.job.nodes);
    let can_spool = spooled.is_some_and(|bytes| scene.node.disk.is_none_or(|disk| disk >= bytes));
    // Each kind is shown at its best. Tender always saves in the background.
    let try_out = |option, title, tier: PlannedTier, caveat| {
        let modes = [(false, option != "tender"), (true, option == "tender" || can_spool)];
        let modes = modes.into_iter().filter(|(_, is_possible)| *is_possible);
        let played = modes.filter_map(|(background, _)| {
            play_with(option, title, tier.clone(), caveat, background)
        });
        played.min_by(|a, b| a.total_usd.total_cmp(&b.total_usd))
    };
    let lustres = Lustre::beside(&price).into_iter().filter_map(|name| {
        try_out("lustre", "Managed Lustre", tier(Cost::listed(reader, &name, true).ok()?), None)
    });
    let options = [
        try_out(
            "nvme",
            "Local NVMe",
            PlannedTier { is_local: true, ..own("nvme") },
            Some("a lost node takes its checkpoints with it"),
        ),
        try_out("nfs", "NFS", shared("nfs"), None),
        lustres.min_by(|a, b| a.total_usd.total_cmp(&b.total_usd)),
        try_out("fuse", "A bucket through FUSE", through_fuse, None),
        try_out("smr", "Shingled disks", shared("smr"), None),
        try_out("tender", "A bucket with Tender", bucket, None),
    ];
    let mut options = Vec::from_iter(options.into_iter().flatten());
    options.sort_by(|a, b| a.total_usd.total_cmp(&b.total_usd));
    Ok(options)
}

/// The name of the bucket option's price. The default is the home tier's, if that is a bucket.
pub(crate) fn bucket_price(scene: &Scene, reader: &InputReader<'_>) -> String {
    let default = match &scene.tiers[0].cost {
        cost @ Cost::Listed { name, .. } if cost.is_bucket() => name,
        Cost::Listed { name, .. } if name.starts_with("google") => "gcs-standard",
        _ => Book::DEFAULT,
    };
    reader.text_or("option.bucket.price", default).to_lowercase()
}
