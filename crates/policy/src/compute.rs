//! `[compute]` in the settings: where jobs run, and what their machines cost.

use std::collections::BTreeMap;

use jiff::civil::Date;
use rust_decimal::Decimal;
use serde::{Deserialize, Deserializer};
use toml::Spanned;

use crate::tier::date;
use crate::typed::usd;

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [compute] table")]
pub struct Compute {
    /// The provider whose list prices apply. What is read from another provider's tier pays egress.
    pub provider: Option<Spanned<String>>,
    /// The hourly price of one accelerator, by its model.
    #[serde(deserialize_with = "prices")]
    pub usd_per_hour: BTreeMap<String, Decimal>,
    /// The price of the nodes' own disks, where inputs are staged.
    #[serde(deserialize_with = "usd")]
    pub staging_per_tb_month: Option<Decimal>,
    /// When these prices began, if not when the settings were applied.
    #[serde(deserialize_with = "date")]
    pub since: Option<Date>,
}

fn prices<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<BTreeMap<String, Decimal>, D::Error> {
    #[derive(Deserialize)]
    struct Usd(#[serde(deserialize_with = "usd")] Decimal);

    let prices = BTreeMap::<String, Usd>::deserialize(deserializer)?;
    Ok(prices.into_iter().map(|(model, usd)| (model, usd.0)).collect())
}
