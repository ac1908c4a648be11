//! The inputs as one set of numbers. Times are in seconds, and rates in bytes a second.

mod job;
mod stock;
mod tier;

pub(crate) use job::{Cadence, Gpus, PlannedJob, Saving};
pub use stock::Model;
pub(crate) use stock::{StockItem, bytes_per_value};
use tender_policy::{Invalid, Settings};
pub(crate) use tier::{Cost, Lustre, PlannedTier};

use crate::input::InputReader;
use crate::{BYTES_MAX, GIB};

#[derive(Debug, Clone)]
pub(crate) struct Scene {
    /// Whether the data is in a Tender pool, rather than in plain files.
    pub(crate) is_pooled: bool,
    /// The model that is trained.
    pub(crate) model: Option<Model>,
    pub(crate) job: PlannedJob,
    pub(crate) saving: Option<Saving>,
    pub(crate) items: Vec<StockItem>,
    /// The tiers, home first.
    pub(crate) tiers: Vec<PlannedTier>,
    pub(crate) node: NodeSpeeds,
    pub(crate) internet: Internet,
    pub(crate) trash: f64,
    /// The pool's settings, for its prices.
    pub(crate) settings: Settings,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct NodeSpeeds {
    pub(crate) disk: Option<f64>,
    pub(crate) write: f64,
    pub(crate) read: f64,
    pub(crate) copy: f64,
    pub(crate) encode: f64,
    pub(crate) network: f64,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Internet {
    pub(crate) rate: f64,
    pub(crate) pull_within: f64,
    /// The egress that is billed.
    pub(crate) egress: f64,
    pub(crate) usd_per_byte: Option<f64>,
}

impl Scene {
    pub(crate) fn read(reader: &InputReader<'_>) -> Result<Self, Invalid> {
        let tiers = PlannedTier::read_all(reader)?;
        let model = Model::chosen(reader, "run.model")?;
        let items = stock::read(reader, model.as_ref(), &tiers)?;
        let job = PlannedJob::read(reader, model.as_ref(), &items, &tiers[0])?;
        let saving = Saving::read(reader, model.as_ref(), &job, &tiers)?;
        if items.iter().map(|item| item.plain).sum::<f64>() > BYTES_MAX {
            return Err(Invalid("the plan holds over the limit of 1 EB".into()));
        }
        let egress = reader.maybe("network.egress");
        Ok(Self {
            is_pooled: reader.is("pool.tender"),
            node: NodeSpeeds {
                disk: reader.maybe("node.disk"),
                write: reader.number("node.write"),
                copy: reader.number("node.copy"),
                read: reader.number("node.read"),
                encode: reader.number("node.encode"),
                network: reader.number("network.storage"),
            },
            internet: Internet {
                rate: reader.number("network.internet"),
                pull_within: reader.number("network.pull_within"),
                egress: egress
                    .map_or(0.0, |bytes| (bytes - reader.number("network.egress_free")).max(0.0)),
                usd_per_byte: reader.maybe("network.egress_per_gib").map(|usd| usd / GIB),
            },
            trash: if job.is_training { reader.number("pool.trash") } else { 0.0 },
            settings: reader.inputs.settings.clone(),
            model,
            job,
            saving,
            items,
            tiers,
        })
    }

    pub(crate) fn bytes_of(&self, item: &StockItem) -> f64 {
        (if self.is_pooled { item.pooled } else { item.plain }).round()
    }

    /// What one run's nodes can move together, to a tier or from it.
    pub(crate) fn rate(&self, tier: usize, is_write: bool) -> f64 {
        let tier = &self.tiers[tier];
        let (disk, own) =
            if is_write { (self.node.write, tier.write) } else { (self.node.read, tier.read) };
        let per_node = if tier.is_local { disk } else { self.node.network.min(tier.per_node) };
        (per_node * self.job.nodes).min(own.min(tier.provisioned_rate()) / self.job.sweep)
    }
}
