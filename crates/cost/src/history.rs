//! Prices over time. A change applies from its date on, and the first real price from the start.

use std::collections::BTreeMap;

use jiff::civil::Date;
use rust_decimal::Decimal;
use tender_policy::{Compute, HOME, Settings};

use crate::period::start_of;
use crate::{AttemptUsage, HourlyPrice, Millis, Priced, Tariff};

#[derive(Debug, Clone)]
pub struct Prices {
    tiers: BTreeMap<String, ValueHistory<Priced>>,
    compute: ValueHistory<Compute>,
    /// The tiers that there were at each time.
    names: ValueHistory<Vec<String>>,
    latest: Tariff,
}

/// A value over time. The list is never empty, and each value holds from its time until the next.
#[derive(Debug, Clone)]
struct ValueHistory<T>(Vec<(Millis, T)>);

impl<T: Clone + PartialEq> ValueHistory<T> {
    fn of(value: T) -> Self {
        Self(vec![(Millis::MIN, value)])
    }

    fn at(&self, time: Millis) -> &T {
        &self.0[self.0.partition_point(|(from, _)| *from <= time).max(1) - 1].1
    }

    /// Records a new value. With `was_unset`, the old value was only a stand-in.
    fn change(&mut self, value: T, applied: Millis, since: Option<Date>, was_unset: bool) {
        if self.0.last().is_none_or(|(_, last)| *last != value) {
            let from = since.map_or(if was_unset { Millis::MIN } else { applied }, start_of);
            self.0.retain(|(start, _)| *start < from);
            self.0.push((from, value));
        }
    }

    fn freeze(&mut self, time: Millis) {
        self.0.truncate(self.0.partition_point(|(from, _)| *from <= time).max(1));
    }
}

impl Prices {
    pub fn new(tariff: Tariff) -> Self {
        let timeline = |priced: &Priced| (priced.tier.clone(), ValueHistory::of(priced.clone()));
        Self {
            tiers: tariff.tiers().iter().map(timeline).collect(),
            compute: ValueHistory::of(Compute::default()),
            names: ValueHistory::of(
                tariff.tiers().iter().map(|priced| priced.tier.clone()).collect(),
            ),
            latest: tariff,
        }
    }

    /// Records new settings, with their tariff and when they were applied. Call it for each in
    /// turn.
    pub fn change(&mut self, applied: Millis, settings: &Settings, tariff: Tariff) {
        for priced in tariff.tiers() {
            let timeline = self
                .tiers
                .entry(priced.tier.clone())
                .or_insert_with(|| ValueHistory::of(priced.clone()));
            let was_unset = timeline.0.iter().all(|(_, old)| old.is_assumed);
            timeline.change(priced.clone(), applied, priced.since, was_unset);
        }
        let was_unset = self.compute.0.iter().all(|(_, old)| *old == Compute::default());
        self.compute.change(settings.compute.clone(), applied, settings.compute.since, was_unset);
        self.names.change(
            tariff.tiers().iter().map(|priced| priced.tier.clone()).collect(),
            applied,
            None,
            false,
        );
        self.latest = tariff;
    }

    /// The prices as if none had changed after `time`.
    pub(crate) fn frozen_at(&self, time: Millis) -> Self {
        let mut prices = self.clone();
        prices.tiers.values_mut().for_each(|timeline| timeline.freeze(time));
        prices.compute.freeze(time);
        prices
    }

    /// A tier's price at a time. Home stands for a tier that no readable settings have had.
    pub fn tier(&self, tier: &str, time: Millis) -> &Priced {
        self.tiers
            .get(tier)
            .or(self.tiers.get(HOME))
            .map_or(self.latest.home(), |timeline| timeline.at(time))
    }

    pub(crate) fn has_tier(&self, tier: &str, time: Millis) -> bool {
        self.names.at(time).iter().any(|name| name == tier)
    }

    /// The times at which something changed, in no order.
    pub(crate) fn changes(&self) -> impl Iterator<Item = Millis> {
        let tiers =
            self.tiers.values().flat_map(|timeline| timeline.0.iter().map(|(from, _)| *from));
        tiers
            .chain(self.compute.0.iter().map(|(from, _)| *from))
            .chain(self.names.0.iter().map(|(from, _)| *from))
    }

    /// The cheapest tier that is in use and needs no thaw. What another costs above it is a premium
    /// for speed.
    pub(crate) fn capacity_tier(&self, time: Millis, is_used: impl Fn(&str) -> bool) -> &Priced {
        let used = self.names.at(time).iter().filter(|name| *name == HOME || is_used(name));
        let online = used.map(|name| self.tier(name, time)).filter(|priced| !priced.is_archive);
        online.min_by_key(|priced| priced.price.per_tb_month()).unwrap_or(self.latest.home())
    }

    pub(crate) fn staging_per_tb_month(&self, time: Millis) -> Option<Decimal> {
        self.compute.at(time).staging_per_tb_month
    }

    /// Where jobs run: beside the home tier, unless the settings say otherwise.
    pub(crate) fn provider(&self, time: Millis) -> Option<&str> {
        let (home, named) = (self.tier(HOME, time), self.compute.at(time).provider.as_ref());
        let beside = home.price.provider.as_deref().filter(|_| !home.is_assumed);
        named.map(|provider| provider.as_ref().as_str()).or(beside)
    }

    pub fn accelerator(&self, attempt: &AttemptUsage) -> Option<HourlyPrice> {
        let listed = || {
            HourlyPrice::of(
                attempt.model.as_deref()?,
                self.compute.at(attempt.from),
                self.provider(attempt.from),
            )
        };
        attempt.price.map(|usd| HourlyPrice { usd, listed_by: None }).or_else(listed)
    }
}
