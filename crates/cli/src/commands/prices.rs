//! Prices, as every command shows them.

use anyhow::Result;
use serde_json::{Value, json};
use tender_cost::{Book, Price, Priced};

use crate::terminal::{self, Table, units};

pub(super) fn list(book: &Book, as_json: bool) -> Result<()> {
    if as_json {
        let row = |(name, price): (&String, &Price)| {
            let mut row = of_price(price);
            row["name"] = name.as_str().into();
            row
        };
        return terminal::json(&Vec::from_iter(book.0.iter().map(row)));
    }
    let mut table =
        Table::new(["NAME", ">A TB-MONTH", ">MIN. DAYS", "AS OF", "TITLE", "UNVERIFIED"]);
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
    terminal::print(&table.to_string())
}

fn of_price(price: &Price) -> Value {
    json!({
        "title": price.title,
        "as_of": price.as_of,
        "unverified": price.unverified,
        "usd_per_tb_month": price.per_tb_month().as_f64(),
        "minimum_seconds": price.minimum_duration.as_secs(),
    })
}

pub(super) fn of_tier(priced: &Priced) -> Value {
    let mut row = of_price(&priced.price);
    row["tier"] = priced.tier.as_str().into();
    row["basis"] = json!(priced.basis);
    row["assumed"] = priced.is_assumed.into();
    row
}

/// A line for each tier.
pub(super) fn footnotes<'a>(tiers: impl IntoIterator<Item = &'a Priced>) -> String {
    let line = |Priced { tier, price, is_assumed, .. }: &Priced| {
        let text = match is_assumed {
            true => format!(
                "The tier {tier} has no price of its own, and is priced as {price}; set one in [tier.{tier}]."
            ),
            false => format!("The tier {tier} is priced as {price}."),
        };
        tender_pool::show_path(text.as_bytes()) + "\n"
    };
    tiers.into_iter().map(line).collect()
}
