//! A metric, and which way of it is better: `eval_loss`, `score:max`.

use std::fmt;
use std::str::FromStr;

use crate::Invalid;

/// Words in a metric's name that say which way is better.
const FALLING: [&str; 13] = [
    "loss",
    "error",
    "err",
    "perplexity",
    "ppl",
    "wer",
    "cer",
    "mse",
    "mae",
    "rmse",
    "nll",
    "bpb",
    "fid",
];
const RISING: [&str; 20] = [
    "accuracy",
    "acc",
    "f1",
    "auc",
    "auroc",
    "bleu",
    "reward",
    "precision",
    "recall",
    "iou",
    "miou",
    "map",
    "exact",
    "psnr",
    "ssim",
    "rouge",
    "rouge1",
    "rouge2",
    "rougel",
    "rougelsum",
];

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Goal {
    pub metric: String,
    pub is_rising: bool,
}

impl Goal {
    /// The goal that a metric's name implies. `None` if the name does not say which way is better.
    pub fn implied_by(metric: &str) -> Option<Self> {
        let lower = metric.to_lowercase();
        let has = |words: &[&str]| {
            lower.split(|c: char| !c.is_alphanumeric()).any(|word| words.contains(&word))
        };
        let is_clear = has(&RISING) != has(&FALLING) && !has(&["neg", "negative"]);
        is_clear.then(|| Self { metric: metric.into(), is_rising: has(&RISING) })
    }

    /// A metric's value, signed so that lower is better.
    pub fn cost(&self, value: f64) -> f64 {
        if self.is_rising { -value } else { value }
    }
}

impl FromStr for Goal {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (metric, direction) =
            text.rsplit_once(':').map_or((text, None), |(metric, way)| (metric, Some(way)));
        let metric = metric.trim();
        let direction = direction.map(|direction| direction.trim().to_lowercase());
        match direction.as_deref() {
            Some(way @ ("min" | "max")) if !metric.is_empty() => {
                Ok(Self { metric: metric.into(), is_rising: way == "max" })
            }
            None if !metric.is_empty() => Self::implied_by(metric).ok_or_else(|| {
                Invalid(format!("{metric} needs a direction; check its spelling, or write {metric}:min or {metric}:max"))
            }),
            _ => Err(Invalid(format!(
                "{text:?} is not a metric; write METRIC:min or METRIC:max, such as eval_loss:min"
            ))),
        }
    }
}

impl fmt::Display for Goal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.metric, if self.is_rising { "max" } else { "min" })
    }
}
