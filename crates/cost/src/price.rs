//! What a price makes of bytes, time and requests.

use std::collections::BTreeMap;

use jiff::civil::Date;
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp, ToSpan};
use rust_decimal::Decimal;
use rust_decimal::prelude::ToPrimitive;
use serde::{Deserialize, Serialize};
use tender_policy::{Minimum, Month, PriceSheet, PriceStep, ThawPrice};

use crate::{Money, RequestCounts};

const THIRTY_DAYS: SignedDuration = SignedDuration::from_hours(720);

/// A storage price. [`PriceSheet`] says what each field means.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Price {
    pub title: String,
    pub as_of: Option<Date>,
    pub unverified: Option<String>,
    pub provider: Option<String>,
    pub(crate) unit: u64,
    month: Month,
    storage: Decimal,
    /// The volume steps, in ascending order.
    steps: Vec<PriceStep>,
    per_1000_writes: Decimal,
    per_1000_lists: Decimal,
    per_1000_reads: Decimal,
    retrieval: Decimal,
    egress: Decimal,
    pub minimum_duration: SignedDuration,
    pub minimum_size: u64,
    overhead: u64,
    overhead_online: u64,
    online: Decimal,
    pub thaws: BTreeMap<String, ThawPrice>,
    minimum_per_month: Minimum,
    free: u64,
    pub is_provisioned: bool,
}

/// Some objects of about one size.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Objects {
    pub count: u64,
    pub bytes: u64,
}

impl std::ops::AddAssign for Objects {
    fn add_assign(&mut self, other: Self) {
        self.count = self.count.saturating_add(other.count);
        self.bytes = self.bytes.saturating_add(other.bytes);
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ThawFee {
    pub usd: Decimal,
    /// The longest that the thaw takes.
    pub takes: SignedDuration,
}

/// The monthly price of one object, in integers, for pricing millions of them.
#[derive(Debug, Clone, Copy, Default)]
pub struct Monthly {
    per_byte: Money,
    per_object: Money,
    minimum_size: u64,
}

impl Monthly {
    pub fn of(&self, bytes: u64) -> Money {
        Money(self.per_byte.0.saturating_mul(bytes.max(self.minimum_size).into())) + self.per_object
    }

    /// What an object of this size pays for bytes that it does not have.
    pub fn padding(&self, bytes: u64) -> Money {
        self.of(bytes) - self.without_padding(bytes)
    }

    pub fn without_padding(&self, bytes: u64) -> Money {
        Money(self.per_byte.0.saturating_mul(bytes.into()))
    }
}

impl Price {
    /// The monthly price of an object, at the mean price of an account that holds `volume` bytes.
    pub fn monthly(&self, volume: u64) -> Monthly {
        let storage = self.mean_at(volume, volume);
        let overheads = self.of_bytes(self.overhead, storage)
            + self.of_bytes(self.overhead_online, self.online);
        Monthly {
            per_byte: self.of_bytes(1, storage).into(),
            per_object: overheads.into(),
            minimum_size: self.minimum_size,
        }
    }

    /// A price for a month of 30 days, with no fee or minimum.
    pub fn flat(title: &str, storage: Decimal, unit: u64) -> Self {
        Self {
            title: title.into(),
            as_of: None,
            unverified: None,
            provider: None,
            unit,
            month: Month::Fixed(THIRTY_DAYS),
            storage,
            steps: Vec::new(),
            per_1000_writes: Decimal::ZERO,
            per_1000_lists: Decimal::ZERO,
            per_1000_reads: Decimal::ZERO,
            retrieval: Decimal::ZERO,
            egress: Decimal::ZERO,
            minimum_duration: SignedDuration::ZERO,
            minimum_size: 0,
            overhead: 0,
            overhead_online: 0,
            online: storage,
            thaws: BTreeMap::new(),
            minimum_per_month: Minimum::Bytes(0),
            free: 0,
            is_provisioned: false,
        }
    }

    pub(crate) fn per_tb(title: &str, storage: Decimal) -> Self {
        Self::flat(title, storage, 1_000_000_000_000)
    }

    pub(crate) fn titled(&self, title: String) -> Self {
        Self { title, ..self.clone() }
    }

    /// This price with a sheet's changes. A new storage price drops the old volume steps.
    pub(crate) fn changed_by(mut self, sheet: &PriceSheet) -> Self {
        macro_rules! take {
            ($($field:ident),*) => {$(self.$field = sheet.$field.clone().unwrap_or(self.$field);)*};
        }
        take!(title, month, storage, retrieval, egress, online, overhead, overhead_online);
        take!(per_1000_writes, per_1000_lists, per_1000_reads, minimum_duration, minimum_size);
        if sheet.storage.is_some() || !sheet.steps.is_empty() {
            self.steps.clone_from(&sheet.steps);
            self.steps.sort_by_key(|step| step.above);
        }
        self.thaws.extend(sheet.thaw.clone());
        take!(minimum_per_month, free);
        self.is_provisioned = sheet.provisioned.unwrap_or(self.is_provisioned);
        if let Some(share) = sheet.discount.and_then(|share| Decimal::try_from(share).ok()) {
            self.discount(share.round_dp(8));
        }
        Self {
            as_of: sheet.as_of.or(self.as_of),
            provider: sheet.provider.clone().or(self.provider),
            unverified: sheet
                .unverified
                .clone()
                .or(self.unverified)
                .filter(|what| !what.is_empty()),
            ..self
        }
    }

    fn discount(&mut self, share: Decimal) {
        let Self {
            storage,
            online,
            retrieval,
            egress,
            per_1000_writes,
            per_1000_lists,
            per_1000_reads,
            ..
        } = self;
        let steps = self.steps.iter_mut().map(|step| &mut step.storage);
        let thaws =
            self.thaws.values_mut().flat_map(|thaw| [&mut thaw.retrieval, &mut thaw.per_1000]);
        let own =
            [storage, online, retrieval, egress, per_1000_writes, per_1000_lists, per_1000_reads];
        own.into_iter().chain(steps).chain(thaws).for_each(|usd| *usd *= Decimal::ONE - share);
        self.title += &format!(", less {}%", (share * Decimal::ONE_HUNDRED).normalize());
    }

    /// The size below which an account saves nothing by deleting.
    pub fn floor_bytes(&self) -> u64 {
        let least = match self.minimum_per_month {
            Minimum::Bytes(bytes) => Some(bytes),
            Minimum::Usd(usd) => (usd * Decimal::from(self.unit))
                .checked_div(self.storage)
                .and_then(|bytes| bytes.to_u64()),
        };
        self.free.saturating_add(least.unwrap_or(0))
    }

    /// The price of the next byte, and of the last, in an account that holds this many.
    pub fn at_volume(&self, bytes: u64) -> Self {
        let step = self.steps.iter().rfind(|step| bytes > step.above);
        Self {
            storage: step.map_or(self.storage, |step| step.storage),
            steps: Vec::new(),
            minimum_per_month: Minimum::Bytes(0),
            free: 0,
            ..self.clone()
        }
    }

    /// The price that deleting saves in an account of this many bytes: nothing below a minimum or
    /// within an allowance.
    pub fn saved_at(&self, bytes: u64) -> Self {
        let price = self.at_volume(bytes);
        if bytes < self.floor_bytes() { Self { storage: Decimal::ZERO, ..price } } else { price }
    }

    /// The storage price alone, for a place that is only assumed to cost this much.
    pub fn without_fees(&self) -> Self {
        Self {
            month: self.month,
            as_of: self.as_of,
            ..Self::flat(&self.title, self.storage, self.unit)
        }
    }

    fn of_bytes(&self, bytes: u64, price: Decimal) -> Decimal {
        Decimal::from(bytes) * price / Decimal::from(self.unit)
    }

    /// The cost of these objects for one month, at the first volume step.
    pub fn per_month(&self, objects: Objects) -> Decimal {
        let online = objects.count.saturating_mul(self.overhead_online);
        self.of_bytes(self.padded_bytes(objects), self.storage) + self.of_bytes(online, self.online)
    }

    fn padded_bytes(&self, Objects { count, bytes }: Objects) -> u64 {
        bytes
            .max(count.saturating_mul(self.minimum_size))
            .saturating_add(count.saturating_mul(self.overhead))
    }

    /// The bytes that cost as much as these objects, at the price of storage.
    pub(crate) fn billed_bytes(&self, objects: Objects) -> u64 {
        let online = match objects.count.saturating_mul(self.overhead_online) {
            0 => None,
            bytes => (Decimal::from(bytes) * self.online)
                .checked_div(self.storage)
                .and_then(|bytes| bytes.to_u64()),
        };
        self.padded_bytes(objects).saturating_add(online.unwrap_or(0))
    }

    /// The cost of one month for an account that holds only these objects.
    pub(crate) fn per_month_in_steps(&self, objects: Objects) -> Decimal {
        let bytes = self.billed_bytes(objects);
        self.of_bytes(bytes, self.mean_at(bytes, bytes))
    }

    /// The mean price of storage, for this many byte-milliseconds in `millis` of a month like the one at `time`.
    pub(crate) fn mean_storage(&self, byte_millis: i128, millis: i64, time: Timestamp) -> Decimal {
        let bytes = |millis: i128| (byte_millis / millis.max(1)).clamp(0, u64::MAX.into()) as u64;
        self.mean_at(bytes(self.month_at(time).as_millis()), bytes(millis.into()))
    }

    /// The mean price of storage. The steps go by a whole month's `volume`. The minimum and the
    /// allowance go by what is `held`, so that a part of a month has its part of them.
    fn mean_at(&self, volume: u64, held: u64) -> Decimal {
        let (mut mean, mut below) = (self.storage, self.storage);
        for step in self.steps.iter().filter(|step| volume > step.above) {
            mean +=
                (step.storage - below) * Decimal::from(volume - step.above) / Decimal::from(volume);
            below = step.storage;
        }
        match self.floor_bytes() {
            floor if floor == 0 || held == 0 => mean,
            floor => mean * Decimal::from(held.max(floor) - self.free) / Decimal::from(held),
        }
    }

    pub fn per_tb_month(&self) -> Decimal {
        self.of_bytes(1_000_000_000_000, self.storage)
    }

    /// The cost of holding objects from `from` to `until`, without any fee for removing them early.
    pub fn of_holding(&self, objects: Objects, mut from: Timestamp, until: Timestamp) -> Decimal {
        let mut months = Decimal::ZERO;
        while from < until {
            let end = match self.month {
                Month::Calendar => month_around(from).map_or(until, |(_, end)| end.min(until)),
                Month::Fixed(_) => until,
            };
            months += self.months(end.duration_since(from), from);
            from = end;
        }
        self.per_month(objects).saturating_mul(months)
    }

    /// The fee for removing objects of this age: the rest of the minimum duration.
    pub fn of_removal(&self, objects: Objects, age: SignedDuration, now: Timestamp) -> Decimal {
        match self.minimum_duration.saturating_sub(age.max(SignedDuration::ZERO)) {
            left if left.is_positive() => {
                self.per_month(objects).saturating_mul(self.months(left, now))
            }
            _ => Decimal::ZERO,
        }
    }

    /// A duration, in months like the one at `time`.
    pub(crate) fn months(&self, duration: SignedDuration, time: Timestamp) -> Decimal {
        Decimal::from(duration.as_millis()) / Decimal::from(self.month_at(time).as_millis())
    }

    fn month_at(&self, time: Timestamp) -> SignedDuration {
        match self.month {
            Month::Fixed(length) => length,
            Month::Calendar => {
                month_around(time).map_or(THIRTY_DAYS, |(start, end)| end.duration_since(start))
            }
        }
    }

    pub(crate) fn of_retrieval(&self, bytes: u64) -> Decimal {
        self.of_bytes(bytes, self.retrieval)
    }

    pub fn of_egress(&self, bytes: u64) -> Decimal {
        self.of_bytes(bytes, self.egress)
    }

    pub fn of_requests(&self, RequestCounts { reads, writes, lists }: RequestCounts) -> Decimal {
        let priced = [
            (reads, self.per_1000_reads),
            (writes, self.per_1000_writes),
            (lists, self.per_1000_lists),
        ];
        priced.into_iter().map(|(count, price)| Decimal::from(count) * price).sum::<Decimal>()
            / Decimal::ONE_THOUSAND
    }

    /// The cost of reading objects. With `leaves`, the reader is outside the provider's network.
    pub fn of_reading(&self, Objects { count, bytes }: Objects, leaves: bool) -> Decimal {
        let egress = if leaves { self.egress } else { Decimal::ZERO };
        self.of_requests(RequestCounts { reads: count, ..RequestCounts::default() })
            + self.of_bytes(bytes, self.retrieval + egress)
    }

    /// The cost of a thaw, including the readable copy for `days`. `None` if the price has no such
    /// speed.
    pub fn of_thaw(
        &self,
        objects: Objects,
        speed: &str,
        days: u32,
        now: Timestamp,
    ) -> Option<ThawFee> {
        let thaw = self.thaws.get(speed)?;
        let months = self.months(SignedDuration::from_hours(24 * i64::from(days)), now);
        let requests = Decimal::from(objects.count) * thaw.per_1000 / Decimal::ONE_THOUSAND;
        let copy = self.of_bytes(objects.bytes, self.online).saturating_mul(months);
        Some(ThawFee {
            usd: self.of_bytes(objects.bytes, thaw.retrieval) + requests + copy,
            takes: thaw.takes,
        })
    }
}

/// Shows the price's title, its date, and which parts are unverified.
impl std::fmt::Display for Price {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let notes = [
            self.as_of.map(|date| format!("prices of {date}")),
            self.unverified.as_ref().map(|what| format!("unverified: {what}")),
        ];
        match Vec::from_iter(notes.into_iter().flatten()).join("; ") {
            notes if notes.is_empty() => f.write_str(&self.title),
            notes => write!(f, "{} ({notes})", self.title),
        }
    }
}

/// The start and end of the month that `time` is in, in UTC.
fn month_around(time: Timestamp) -> Option<(Timestamp, Timestamp)> {
    let start = time.to_zoned_datetime(TimeZone::UTC).first_of_month().ok()?.start_of_day().ok()?;
    Some((start.timestamp(), start.checked_add(1.month()).ok()?.timestamp()))
}
