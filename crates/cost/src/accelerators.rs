//! What an accelerator costs for an hour.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use rust_decimal::Decimal;
use serde::Deserialize;
use tender_policy::{Compute, parse_toml};

use crate::Basis;

#[derive(Default, Deserialize)]
struct AcceleratorList {
    accelerator: Vec<Accelerator>,
}

#[derive(Deserialize)]
pub struct Accelerator {
    name: String,
    pub tflops: f64,
    pub gigabytes: f64,
    usd_per_hour: BTreeMap<String, Decimal>,
}

static LISTED: LazyLock<AcceleratorList> =
    LazyLock::new(|| parse_toml(include_str!("../data/accelerators.toml")).unwrap_or_default());

/// Each accelerator's name, with its prices by provider.
pub fn listed_accelerators()
-> impl Iterator<Item = (&'static str, &'static BTreeMap<String, Decimal>)> {
    LISTED.accelerator.iter().map(|listed| (listed.name.as_str(), &listed.usd_per_hour))
}

pub fn listed_accelerator(model: &str) -> Option<&'static Accelerator> {
    LISTED.accelerator.iter().find(|listed| is_a(model, &listed.name))
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct HourlyPrice {
    pub usd: Decimal,
    /// The provider whose list price this is. `None` if the user gave the price.
    pub listed_by: Option<&'static str>,
}

impl HourlyPrice {
    /// An accelerator's price: the team's own, else its provider's, else the lowest in the book, so
    /// as not to overstate a wait.
    pub fn of(model: &str, compute: &Compute, provider: Option<&str>) -> Option<Self> {
        let own = compute.usd_per_hour.iter().filter(|(name, _)| is_a(model, name));
        if let Some((_, &usd)) = own.max_by_key(|(name, _)| name.len()) {
            return Some(Self { usd, listed_by: None });
        }
        let prices = &listed_accelerator(model)?.usd_per_hour;
        let of_provider = provider.and_then(|provider| prices.get_key_value(provider));
        let (provider, &usd) =
            of_provider.or_else(|| prices.iter().min_by_key(|(_, usd)| **usd))?;
        Some(Self { usd, listed_by: Some(provider) })
    }

    pub fn basis(&self) -> Basis {
        if self.listed_by.is_some() { Basis::Estimated } else { Basis::Measured }
    }
}

/// Whether `model` matches `name` by whole words, since an L40S is not an L4, nor a GH200 an H200.
fn is_a(model: &str, name: &str) -> bool {
    fn words(text: &str) -> impl Iterator<Item = &str> {
        text.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty())
    }
    words(name).next().is_some()
        && words(name).all(|word| words(model).any(|own| own.eq_ignore_ascii_case(word)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_is_priced_by_the_name_that_its_driver_gives() {
        let own =
            Compute { usd_per_hour: [("l40s".into(), Decimal::ONE)].into(), ..Compute::default() };
        for (model, provider, expected) in [
            ("NVIDIA H100 80GB HBM3", Some("aws"), Some("6.88")),
            ("NVIDIA H100 80GB HBM3", None, Some("3.99")),
            ("NVIDIA A100-SXM4-40GB", Some("google"), Some("3.673")),
            ("NVIDIA A100-SXM4-80GB", Some("google"), Some("5.07")),
            ("NVIDIA L40S", Some("aws"), Some("1")),
            ("NVIDIA GH200 480GB", None, None),
            ("TPU v5e", Some("aws"), Some("1.20")),
        ] {
            let price = HourlyPrice::of(model, &own, provider).map(|price| price.usd.to_string());
            assert_eq!(price.as_deref(), expected, "{model}");
        }
    }
}
