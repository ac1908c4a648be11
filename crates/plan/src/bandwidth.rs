//! What each link must carry, and which is the tightest.

use serde::Serialize;

use crate::pace::Pace;
use crate::scene::Scene;

/// What each link must carry. Rates are for one run, over all of its nodes.
#[derive(Debug, Serialize)]
pub struct Bandwidth {
    pub loader_bytes_per_second: f64,
    /// The rate needed for a save to take `checkpoint.within`.
    pub checkpoint_bytes_per_second: Option<f64>,
    pub pull_seconds: f64,
    pub pull_with_datasets_seconds: f64,
    pub links: Vec<LinkLoad>,
    /// The index in `links` of the link with the highest load.
    pub bottleneck: Option<usize>,
}

#[derive(Debug, Serialize)]
pub struct LinkLoad {
    /// The link: `local_disk`, `storage_network` or `internet`.
    pub link: &'static str,
    /// What the link carries: `loader`, `checkpoint` or `models`.
    pub traffic: &'static str,
    pub needed_bytes_per_second: f64,
    pub available_bytes_per_second: f64,
    /// The input that sets what is available.
    pub limited_by: String,
    /// The rate needed over the rate available. Above 1, the link cannot keep up.
    pub load: f64,
}

impl Bandwidth {
    pub(crate) fn of(scene: &Scene, pace: &Pace) -> Self {
        let (job, node, mut links) = (&scene.job, scene.node, Vec::new());
        let mut carry =
            |traffic, needed: f64, (link, available, limited_by): (&'static str, f64, String)| {
                let load = needed / available;
                let link = LinkLoad {
                    link,
                    traffic,
                    needed_bytes_per_second: needed,
                    available_bytes_per_second: available,
                    limited_by,
                    load,
                };
                links.extend((needed > 0.0).then_some(link));
            };
        let disk = |is_write| {
            if is_write {
                ("local_disk", node.write * job.nodes, "node.write".to_owned())
            } else {
                ("local_disk", node.read * job.nodes, "node.read".to_owned())
            }
        };
        let store = |place: usize, is_write: bool| {
            let (tier, rate) = (&scene.tiers[place], scene.rate(place, is_write));
            let near = if tier.is_local {
                disk(is_write)
            } else {
                ("storage_network", node.network * job.nodes, "network.storage".into())
            };
            let own = if tier.lustre().is_some() {
                "throughput"
            } else if is_write {
                "write"
            } else {
                "read"
            };
            if rate >= near.1 {
                near
            } else if tier.per_node.is_finite() {
                (near.0, rate, "option.bucket.rate".into())
            } else {
                (near.0, rate, format!("tier.{}.{own}", tier.name))
            }
        };
        let datasets = scene.items.iter().filter(|item| item.read.is_some());
        if let Some(tier) = datasets
            .map(|item| item.tier)
            .min_by(|a, b| scene.rate(*a, false).total_cmp(&scene.rate(*b, false)))
        {
            carry("loader", pace.fetched / job.working, store(tier, false));
            if scene.is_pooled && !scene.tiers[tier].is_local {
                carry("loader", pace.read / job.working, disk(false));
            }
        }
        let saving = scene.saving.as_ref();
        match saving {
            Some(saving) if pace.is_background => {
                carry("checkpoint", saving.bytes / saving.within, disk(true));
                let time = if pace.count > 0.0 { pace.interval } else { saving.within };
                carry("checkpoint", pace.stored / time, store(saving.tier, true));
            }
            Some(saving) => {
                carry("checkpoint", saving.bytes / saving.within, store(saving.tier, true))
            }
            None => {}
        }
        let pulled = |tables: &[&str]| {
            scene
                .items
                .iter()
                .filter(|item| tables.contains(&item.table))
                .fold(0.0, |sum, item| sum + item.pull)
        };
        let internet = scene.internet;
        carry(
            "models",
            pulled(&["model"]) / internet.pull_within,
            ("internet", internet.rate, "network.internet".into()),
        );
        links.retain(|link| job.is_training || link.link == "internet");
        Self {
            loader_bytes_per_second: pace.read / job.working,
            checkpoint_bytes_per_second: saving.map(|saving| saving.bytes / saving.within),
            pull_seconds: pulled(&["model"]) / internet.rate,
            pull_with_datasets_seconds: pulled(&["model", "dataset"]) / internet.rate,
            bottleneck: (0..links.len()).max_by(|a, b| links[*a].load.total_cmp(&links[*b].load)),
            links,
        }
    }
}
