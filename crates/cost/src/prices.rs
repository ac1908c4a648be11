//! The price book, and what a price makes of bytes and requests.

use std::collections::BTreeMap;

use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};
use rust_decimal::Decimal;
use serde::Deserialize;

use crate::RequestCounts;

const BOOK: &str = include_str!("../data/prices.toml");

#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Price {
    pub title: String,
    pub as_of: String,
    unit_bytes: u64,
    per_unit_month: Decimal,
    per_1000_writes: Decimal,
    per_1000_lists: Decimal,
    per_1000_reads: Decimal,
}

impl Price {
    /// What a store with no price of its own is priced as.
    pub const DEFAULT: &str = "s3-standard";

    pub fn named(name: &str) -> Option<Self> {
        toml::from_str::<BTreeMap<String, Self>>(BOOK).ok()?.remove(name)
    }

    pub(crate) fn per_month(&self, bytes: u64) -> Decimal {
        Decimal::from(bytes) * self.per_unit_month / Decimal::from(self.unit_bytes)
    }

    pub(crate) fn of_holding(&self, bytes: u64, from: Timestamp, until: Timestamp) -> Decimal {
        self.per_month(bytes) * calendar_months(from, until)
    }

    pub(crate) fn of_requests(
        &self,
        RequestCounts { reads, writes, lists }: RequestCounts,
    ) -> Decimal {
        let priced = [
            (reads, self.per_1000_reads),
            (writes, self.per_1000_writes),
            (lists, self.per_1000_lists),
        ];
        priced.into_iter().map(|(count, price)| Decimal::from(count) * price).sum::<Decimal>()
            / Decimal::ONE_THOUSAND
    }
}

/// Each stretch of time counts as its share of the UTC month that it lies in.
fn calendar_months(mut from: Timestamp, until: Timestamp) -> Decimal {
    let millis = |from: Timestamp, until: Timestamp| {
        Decimal::from(until.as_millisecond() - from.as_millisecond())
    };
    let mut months = Decimal::ZERO;
    while from < until
        && let Some((start, end)) = month_around(from)
    {
        months += millis(from, until.min(end)) / millis(start, end);
        from = end;
    }
    months
}

fn month_around(time: Timestamp) -> Option<(Timestamp, Timestamp)> {
    let start = time.to_zoned_datetime(TimeZone::UTC).first_of_month().ok()?.start_of_day().ok()?;
    Some((start.timestamp(), start.checked_add(1.month()).ok()?.timestamp()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_month_is_billed_by_its_own_length() {
        let price = Price::named(Price::DEFAULT).unwrap();
        let held = |from: &str, until: &str| {
            let [from, until] = [from, until].map(|day| format!("{day}T00:00Z").parse().unwrap());
            price.of_holding(1000 << 30, from, until).round_dp(2).to_string()
        };
        assert_eq!(held("2026-02-01", "2026-03-01"), "23.00");
        assert_eq!(held("2026-02-15", "2026-04-01"), "34.50");
        assert_eq!(held("2026-04-01", "2026-04-22"), "16.10");
        assert_eq!(held("2026-04-22", "2026-04-01"), "0");
    }
}
