//! Prices, as every command shows them.

use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::{Value, json};
use tender_client::bills::price_json;
use tender_cost::{Book, Decimal, Price, Priced, listed_accelerators};
use tender_policy::Settings;

use crate::terminal::{self, TextTable, units};

pub(super) fn list(settings: &Settings, as_json: bool) -> Result<()> {
    let book = Book::of(settings)?;
    let own = settings.compute.usd_per_hour.iter();
    let own = own.map(|(name, usd)| (name.as_str(), BTreeMap::from([("yours".to_owned(), *usd)])));
    let accelerators =
        own.chain(listed_accelerators().map(|(name, prices)| (name, prices.clone())));
    if as_json {
        let row = |(name, price): (&String, &Price)| {
            let mut row = price_json(price);
            row["name"] = name.as_str().into();
            row
        };
        let hourly = |(name, prices): (&str, BTreeMap<String, Decimal>)| {
            let prices = prices
                .into_iter()
                .map(|(provider, usd)| json!({"provider": provider, "usd_per_hour": usd.as_f64()}));
            json!({"name": name, "prices": Value::from_iter(prices)})
        };
        return terminal::json(
            &json!({"storage": Value::from_iter(book.0.iter().map(row)), "accelerators": Value::from_iter(accelerators.map(hourly))}),
        );
    }
    let mut table =
        TextTable::new(["NAME", ">A TB-MONTH", ">MIN. DAYS", "AS OF", "TITLE", "UNVERIFIED"]);
    for (name, price) in &book.0 {
        table.row([
            name.clone(),
            units::usd(price.per_tb_month()),
            (price.minimum_duration.as_hours() / 24).to_string(),
            price.as_of.map_or("-".into(), |date| date.to_string()),
            price.title.clone(),
            price.unverified.clone().unwrap_or_default(),
        ]);
    }
    let mut hourly = TextTable::new(["ACCELERATOR", "AN HOUR"]);
    for (name, prices) in accelerators {
        let prices =
            prices.iter().map(|(provider, usd)| format!("{provider} {}", units::usd(*usd)));
        hourly.row([name.into(), Vec::from_iter(prices).join(", ")]);
    }
    terminal::print(&format!("{table}\n{hourly}"))
}

/// A line on each tier's price.
pub(super) fn footnotes<'a>(tiers: impl IntoIterator<Item = &'a Priced>) -> String {
    let line = |Priced { tier, price, is_assumed, .. }: &Priced| {
        let text = if *is_assumed {
            format!(
                "No price is set for the storage tier \"{tier}\", so it is priced as {price}; set one under [tier.{tier}] in the settings."
            )
        } else {
            format!("The tier {tier} is priced as {price}.")
        };
        tender_pool::show_path(text.as_bytes()) + "\n"
    };
    tiers.into_iter().map(line).collect()
}
