//! Which of five sizes of setup a plan is, and what to buy for it.

use serde::Serialize;

use crate::Figures;
use crate::input::InputKind;
use crate::scene::Scene;

#[derive(Debug, Serialize)]
pub struct Hardware {
    /// The size of the setup, from 1 to 5.
    pub tier: u8,
    pub title: &'static str,
    pub buy: Vec<String>,
}

impl Hardware {
    pub(crate) fn of(scene: &Scene, figures: &Figures, is_serving: bool) -> Self {
        let needed =
            figures.capacity.tiers.iter().map(|tier| tier.needed_bytes as f64).sum::<f64>();
        let (job, size) = (&scene.job, |bytes| InputKind::Bytes.show(bytes));
        let has_model =
            is_serving || job.is_training || scene.items.iter().any(|item| item.table == "model");
        let largest = scene
            .items
            .iter()
            .filter(|item| item.table == "model")
            .map(|item| item.pull)
            .fold(0.0, f64::max);
        let tier = match job.gpus.as_ref().map_or(0.0, |gpus| gpus.count) {
            _ if job.nodes > 1.0 => 5,
            2.0.. => 4,
            _ if !has_model => 1,
            _ if needed <= 1e12 && largest <= 20e9 => 2,
            0.0 if largest > 80e9 || needed > 4e12 => 4,
            _ => 3,
        };
        let nvme = |bytes: f64| match (bytes / 1e12).max(1.0).log2().ceil().exp2() {
            terabytes @ ..=8.0 => format!("{terabytes} TB of NVMe"),
            _ => format!("{} NVMe drives of 8 TB", (bytes / 8e12).ceil()),
        };
        let saving = scene.saving.as_ref().filter(|_| job.is_training);
        let rate = saving.map(|saving| saving.bytes / saving.within);
        // Room for one checkpoint being written, and two on their way to the store.
        let scratch = saving.map_or(0.0, |saving| 3.0 * saving.bytes / job.nodes) + largest;
        let has_bucket = scene.is_pooled && scene.tiers[0].cost.is_bucket();
        let mut buy = match tier {
            1 if needed < 1e11 => vec!["no disk for models: only room for logs and caches".into()],
            5 => {
                let gigabits = rate.unwrap_or(0.0).max(figures.bandwidth.loader_bytes_per_second)
                    / job.nodes
                    * 8.0
                    / 1e9;
                let port = [10.0, 25.0, 100.0, 200.0, 400.0]
                    .into_iter()
                    .find(|port| *port >= gigabits)
                    .unwrap_or(gigabits.ceil());
                vec![
                    format!("{} in each node, for scratch and cache", nvme(scratch / 0.8)),
                    format!("{} of bucket or parallel file system", size(needed)),
                    format!(
                        "{port} Gbps from each node to the storage, apart from the network for gradients"
                    ),
                ]
            }
            _ if has_bucket => vec![
                format!("{}, for scratch and cache", nvme(scratch / 0.8)),
                format!("{} of bucket", size(figures.capacity.peak_bytes as f64)),
            ],
            _ => vec![nvme(needed)],
        };
        if let Some(rate) = rate.filter(|_| tier < 5) {
            buy.extend(
                (rate > scene.node.write)
                    .then(|| format!("drives that together write {}", InputKind::Rate.show(rate))),
            );
            buy.extend((!has_bucket).then(|| {
                "a bucket or a second machine, for the checkpoints that must outlive this one"
                    .into()
            }));
        }
        let titles = [
            "API only",
            "a laptop or a desktop",
            "a workstation with one GPU",
            "one node with several GPUs",
            "many nodes",
        ];
        Self { tier, title: titles[usize::from(tier) - 1], buy }
    }
}
