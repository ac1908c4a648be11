//! The run, and how it saves.

use tender_cost::{Failures, HourlyPrice, listed_accelerator};
use tender_policy::{Invalid, Retention};

use super::stock::stored_as;
use super::{Model, PlannedTier, StockItem, bytes_per_value};
use crate::input::InputReader;
use crate::{BYTES_MAX, DAY, HOUR};

#[derive(Debug, Clone)]
pub(crate) struct PlannedJob {
    pub(crate) name: Option<String>,
    pub(crate) provider: Option<String>,
    /// Whether anything is trained. If not, data is only kept, for the time in `working`.
    pub(crate) is_training: bool,
    pub(crate) gpus: Option<Gpus>,
    pub(crate) nodes: f64,
    pub(crate) sweep: f64,
    pub(crate) tokens: Option<f64>,
    pub(crate) flops: Option<f64>,
    /// Time spent computing.
    pub(crate) working: f64,
    /// Passes over the datasets.
    pub(crate) epochs: f64,
    pub(crate) failures: Option<Failures>,
}

/// The GPUs of one run.
#[derive(Debug, Clone)]
pub(crate) struct Gpus {
    pub(crate) count: f64,
    pub(crate) model: String,
    pub(crate) usd_per_hour: f64,
    pub(crate) is_price_given: bool,
    /// One GPU's FLOP a second, and the share of it that is reached.
    pub(crate) speed: Option<(f64, f64)>,
    pub(crate) memory: Option<f64>,
}

#[derive(Debug, Clone)]
pub(crate) struct Saving {
    pub(crate) bytes: f64,
    pub(crate) weights: f64,
    pub(crate) stored_as: f64,
    pub(crate) weights_stored_as: f64,
    pub(crate) cadence: Cadence,
    /// The steps between saves, if the user gave them. `all_steps` is for the whole run, if known.
    pub(crate) steps: Option<f64>,
    pub(crate) all_steps: Option<f64>,
    pub(crate) retention: Retention,
    pub(crate) is_background: bool,
    /// Whether a save returns once it is copied to memory, as Tender's and `dcp.async_save` do.
    pub(crate) is_deferred: bool,
    pub(crate) stall: Option<f64>,
    pub(crate) within: f64,
    pub(crate) tier: usize,
    pub(crate) tier_after: Option<usize>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Cadence {
    Never,
    Every(f64),
    Best,
}

impl Gpus {
    pub(crate) fn read(
        reader: &InputReader<'_>,
        count: f64,
        needs_speed: bool,
        home: &PlannedTier,
    ) -> Result<Self, Invalid> {
        let model = reader.text("run.gpu").unwrap_or_default();
        let listed = listed_accelerator(&model);
        let or_listed = |key: &str, listed: Option<f64>| {
            let fault =
                || Invalid(format!("{model:?} is not in `tender settings prices`, so give {key}"));
            reader.maybe(key).or_else(|| Some(reader.assume_number(key, listed?))).ok_or_else(fault)
        };
        let provider = reader
            .text("run.provider")
            .or_else(|| Some(reader.inputs.settings.compute.provider.clone()?.into_inner()))
            .or_else(|| home.price()?.provider.clone());
        let price = HourlyPrice::of(
            &model,
            &reader.inputs.settings.compute,
            provider.map(|name| name.to_lowercase()).as_deref(),
        );
        let speed = || {
            Ok((
                or_listed("run.tflops", listed.map(|listed| listed.tflops))? * 1e12,
                reader.number("run.utilisation"),
            ))
        };
        Ok(Self {
            count,
            usd_per_hour: or_listed("run.gpu_price", price.map(|price| price.usd.as_f64()))?,
            is_price_given: reader.inputs.has("run.gpu_price"),
            speed: needs_speed.then(speed).transpose()?,
            memory: listed.map(|listed| listed.gigabytes * 1e9),
            model,
        })
    }
}

impl PlannedJob {
    pub(super) fn read(
        reader: &InputReader<'_>,
        model: Option<&Model>,
        items: &[StockItem],
        home: &PlannedTier,
    ) -> Result<Self, Invalid> {
        let (inputs, tokens) = (reader.inputs, reader.maybe("run.tokens"));
        let active = model.and_then(|model| model.active_parameters);
        let flops = tokens.zip(active).map(|(tokens, active)| 6.0 * active as f64 * tokens);
        if let Some(cause) = model.and_then(Model::unknown_active)
            && tokens.is_some()
            && inputs.has("run.gpus")
            && !inputs.has("run.duration")
        {
            return Err(Invalid(format!("the run's length is unknown, because {cause}")));
        }
        let gpus = reader
            .maybe("run.gpus")
            .map(|count| Gpus::read(reader, count, flops.is_some(), home))
            .transpose()?;
        let nodes = gpus
            .as_ref()
            .map_or(1.0, |gpus| (gpus.count / reader.number("run.gpus_per_node")).ceil());
        let needed = || {
            gpus.as_ref().and_then(|gpus| {
                gpus.speed.and_then(|(peak, share)| Some(flops? / (gpus.count * peak * share)))
            })
        };
        let of_saves = || {
            Some(reader.maybe("checkpoint.count")? * reader.maybe("checkpoint.every")?)
                .filter(|time| *time > 0.0)
        };
        let working = reader.number_or("run.duration", || {
            needed().or_else(of_saves).unwrap_or(30.0 * DAY).max(0.001)
        });
        let is_training =
            ["run.tokens", "run.gpus", "checkpoint.every", "checkpoint.count", "checkpoint.steps"]
                .iter()
                .any(|key| inputs.has(key))
                || (inputs.has("run.duration") && inputs.has_table("checkpoint"));
        let epoch: f64 = items.iter().filter_map(|item| item.read).map(|epoch| epoch.bytes).sum();
        let failures = (gpus.is_some() || inputs.has_table("failures")).then(|| Failures {
            between: reader.number_or("failures.every", || {
                1000.0 * DAY / reader.number("failures.per_1000_node_days") / nodes
            }),
            restart: reader.number("failures.restart"),
        });
        Ok(Self {
            name: reader.text("run.name"),
            provider: reader.text("run.provider").map(|name| name.to_lowercase()),
            sweep: if is_training { reader.number("run.sweep") } else { 1.0 },
            epochs: match reader.maybe("run.reads") {
                _ if epoch == 0.0 => 0.0,
                Some(bytes) => bytes / epoch,
                None => reader.number("run.epochs"),
            },
            is_training,
            gpus,
            nodes,
            tokens,
            flops,
            working,
            failures,
        })
    }

    /// What this many seconds cost on all of the sweep's accelerators.
    pub(crate) fn usd_of(&self, seconds: f64) -> Option<f64> {
        self.gpus.as_ref().map(|gpus| gpus.count * self.sweep * gpus.usd_per_hour * seconds / HOUR)
    }
}

impl Saving {
    pub(super) fn read(
        reader: &InputReader<'_>,
        model: Option<&Model>,
        job: &PlannedJob,
        tiers: &[PlannedTier],
    ) -> Result<Option<Self>, Invalid> {
        let parameters =
            reader.maybe("checkpoint.parameters").or(model.map(|model| model.parameters as f64));
        let size = reader.maybe("checkpoint.size");
        if size.or(parameters).is_none() {
            return match reader.inputs.names("model").len() {
                0 if reader.inputs.has_table("checkpoint") => {
                    Err(Invalid("checkpoints need a model, or checkpoint.size".into()))
                }
                2.. if job.is_training => Err(Invalid(
                    "there are several models; name the one that is trained in run.model".into(),
                )),
                _ => Ok(None),
            };
        }
        let precision = reader.text("checkpoint.precision").unwrap_or_default();
        let each = || {
            reader.number_or("checkpoint.bytes_per_parameter", || {
                bytes_per_parameter(reader, &precision)
            })
        };
        let bytes = size.unwrap_or_else(|| parameters.unwrap_or(0.0) * each()).round();
        if !(1.0..=BYTES_MAX).contains(&bytes) {
            return Err(Invalid("checkpoint.size must be from 1 B to 1 EB".into()));
        }
        // With only a size, assume bf16 weights: 2 of each parameter's 14 bytes.
        let weights = parameters
            .map_or(bytes / 7.0, |count| count * bytes_per_value(&precision))
            .min(bytes)
            .round();
        let mut saving = Self {
            bytes,
            weights,
            stored_as: 1.0,
            weights_stored_as: stored_as(&precision),
            cadence: Cadence::Never,
            steps: reader.maybe("checkpoint.steps"),
            all_steps: None,
            retention: Retention::default(),
            is_deferred: false,
            is_background: reader.is("checkpoint.background"),
            stall: reader.maybe("checkpoint.stall"),
            within: reader.number("checkpoint.within"),
            tier: PlannedTier::named(reader, "checkpoint.tier", tiers)?.unwrap_or(0),
            tier_after: PlannedTier::named(reader, "checkpoint.tier_after", tiers)?,
        };
        saving.stored_as = reader.number_or("pool.checkpoints_stored_as", || {
            (weights * saving.weights_stored_as + (bytes - weights) * stored_as("fp32")) / bytes
        });
        if job.is_training {
            let rule = |key| {
                let keep =
                    reader.text(key).map(|text| text.parse::<tender_policy::Keep>()).transpose();
                keep.map(|keep| keep?.for_run(false))
            };
            saving.retention = Retention {
                keep: rule("checkpoint.keep")?,
                keep_optimizer: rule("checkpoint.keep_optimizer")?,
                ..Retention::default()
            };
            saving.all_steps =
                job.tokens.map(|tokens| tokens / reader.number("run.tokens_per_step"));
            saving.cadence = saving.cadence(reader, job)?;
        }
        Ok(Some(saving))
    }

    fn cadence(&self, reader: &InputReader<'_>, job: &PlannedJob) -> Result<Cadence, Invalid> {
        Ok(match (reader.maybe("checkpoint.count"), reader.maybe("checkpoint.every"), self.steps) {
            (Some(0.0), ..) => Cadence::Never,
            (Some(count), ..) => Cadence::Every(job.working / count),
            (_, Some(interval), _) => Cadence::Every(interval),
            (.., Some(steps)) => {
                let fault =
                    "steps between checkpoints need run.tokens; or give a time in checkpoint.every";
                Cadence::Every(job.working * steps / self.all_steps.ok_or(Invalid(fault.into()))?)
            }
            _ if job.failures.is_some() => Cadence::Best,
            _ => Cadence::Every(reader.assume_number("checkpoint.every", HOUR)),
        })
    }
}

/// A checkpoint's bytes per parameter. Gradients are not saved.
fn bytes_per_parameter(reader: &InputReader<'_>, precision: &str) -> f64 {
    let (weights, optimizer) =
        (bytes_per_value(precision), reader.text("checkpoint.optimizer").unwrap_or_default());
    let has_master = optimizer != "none" && weights < 4.0 && reader.is("checkpoint.master");
    let moment = if has_master { 4.0 } else { weights };
    let state = match optimizer.as_str() {
        "adamw" | "adam" => 2.0 * moment,
        "adam8bit" => 2.0,
        "sgd" | "muon" => moment,
        // Adafactor keeps a row and a column for each matrix.
        _ => 0.0,
    };
    weights + state + if has_master { 4.0 } else { 0.0 }
}
