//! Storage for inference: how replicas get their weights, and what a cold start costs.

use serde::Serialize;
use tender_cost::Objects;
use tender_policy::{HOME, Invalid};

use crate::input::InputReader;
use crate::options::bucket_price;
use crate::scene::{Cost, Gpus, Lustre, Model, PlannedTier, Scene, bytes_per_value};
use crate::{GIB, HOUR, whole};

const MONTH_HOURS: f64 = 730.0;

#[derive(Debug, Serialize)]
pub struct Serving {
    pub model_bytes: u64,
    pub replicas: u64,
    pub zones: u64,
    pub kv_bytes_per_conversation: Option<u64>,
    pub kv_bytes_per_replica: Option<u64>,
    /// Whether the weights and the KV cache fit a replica's accelerators.
    pub fits: Option<bool>,
    /// The ways to serve, cheapest first.
    pub options: Vec<ServingOption>,
}

#[derive(Debug, Serialize)]
pub struct ServingOption {
    pub option: &'static str,
    pub title: &'static str,
    pub cold_start_seconds: f64,
    pub storage_usd_per_month: f64,
    pub idle_usd_per_month: f64,
    pub total_usd_per_month: f64,
}

impl Serving {
    pub(crate) fn of(scene: &Scene, reader: &InputReader<'_>) -> Result<Option<Self>, Invalid> {
        if !reader.inputs.has_table("inference") {
            return Ok(None);
        }
        let model = Model::chosen(reader, "inference.model")?.or(scene.model.clone());
        let model =
            model.ok_or(Invalid("inference needs a model; name one in inference.model".into()))?;
        let recast = reader
            .text("inference.precision")
            .map(|precision| model.parameters as f64 * bytes_per_value(&precision));
        let bytes = recast.unwrap_or(model.bytes as f64);
        let number = |key: &str| reader.number(key);
        let (replicas, gpus) = (
            number("inference.replicas"),
            Gpus::read(reader, number("inference.gpus"), false, &scene.tiers[0])?,
        );
        let (zones, starts) = (
            number("inference.zones").min(replicas),
            replicas * number("inference.starts_per_day") * MONTH_HOURS / 24.0,
        );
        let per_month = |name: &str, bytes: f64| {
            let tier = PlannedTier::new(HOME, Cost::listed(reader, name, true)?, 1.0);
            Ok(tier.price().map_or(0.0, |price| {
                price.per_month(Objects { count: 1, bytes: whole(bytes) }).as_f64()
            }))
        };
        let name = bucket_price(scene, reader);
        let (bucket, gib) = (per_month(&name, bytes)?, bytes / GIB);
        let option = |option, title, rate: f64, storage: f64| {
            let seconds = bytes / rate.min(scene.node.network);
            let idle = starts * seconds / HOUR * gpus.count * gpus.usd_per_hour;
            ServingOption {
                option,
                title,
                cold_start_seconds: seconds,
                storage_usd_per_month: storage,
                idle_usd_per_month: idle,
                total_usd_per_month: storage + idle,
            }
        };
        let cache = zones
            * gib
            * (number("option.cache.usd_per_gib_hour") * MONTH_HOURS
                + number("option.cache.fill_per_gib"));
        let lustres = Lustre::beside(&name).into_iter().filter_map(|name| {
            let (lustre, price): (_, Result<f64, Invalid>) = Lustre::of(&name)
                .map(|lustre| (lustre, per_month(&name, lustre.size_for(bytes))))?;
            Some(option(
                "lustre",
                "Managed Lustre in each zone",
                lustre.rate_of(lustre.size_for(bytes)),
                bucket + zones * price.ok()?,
            ))
        });
        let mut options = vec![
            option("bucket", "A bucket", number("option.bucket.rate"), bucket),
            option(
                "cache",
                "A bucket and a zonal cache",
                number("option.cache.rate"),
                bucket + cache + starts * gib * number("option.cache.read_per_gib"),
            ),
            option(
                "tender",
                "A pool and `tender serve`",
                number("option.serve.rate"),
                bucket + zones * number("option.serve.usd_per_month"),
            ),
        ];
        options
            .extend(lustres.min_by(|a, b| a.total_usd_per_month.total_cmp(&b.total_usd_per_month)));
        options.sort_by(|a, b| a.total_usd_per_month.total_cmp(&b.total_usd_per_month));
        let conversation =
            model.kv_bytes_per_token.map(|each| each as f64 * number("inference.context"));
        let replica = conversation.map(|bytes| bytes * number("inference.conversations"));
        let fits = gpus.memory.map(|memory| bytes + replica.unwrap_or(0.0) <= memory * gpus.count);
        Ok(Some(Self {
            model_bytes: whole(bytes),
            replicas: whole(replicas),
            zones: whole(zones),
            kv_bytes_per_conversation: conversation.map(whole),
            kv_bytes_per_replica: replica.map(whole),
            fits: fits.filter(|fits| !fits || replica.is_some()),
            options,
        }))
    }
}
