//! Whether rewriting some packs, on their tier or onto others, is worth its fees.

use jiff::{SignedDuration, Timestamp};
use rust_decimal::Decimal;
use rust_decimal::prelude::ToPrimitive;

use crate::{Objects, Price, RequestCounts};

/// The requests that record a change: a table and a journal entry, each with its mirror, and a
/// summary.
const BOOKKEEPING: RequestCounts = RequestCounts { reads: 1, writes: 5, lists: 1 };
/// A date further off than this many months is given as never.
const MONTHS_MAX: u32 = 1200;

/// Objects on a tier.
#[derive(Debug, Clone, Copy)]
pub struct Side<'a> {
    pub price: &'a Price,
    pub objects: Objects,
}

/// Objects that are deleted, and those that are written from them. The copying is taken to be done
/// beside the home tier.
#[derive(Debug, Clone)]
pub struct Change<'a> {
    /// The home tier's price. `None` for plain objects, which have no journal to write.
    pub home: Option<&'a Price>,
    pub old: Side<'a>,
    pub age: SignedDuration,
    pub new: Vec<Side<'a>>,
    /// How much longer the data is expected to be kept, if that is known.
    pub stay: Option<SignedDuration>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Worth {
    /// Requests, retrieval, egress, and the minimum durations that are cut short on either side.
    pub fees: Decimal,
    /// The monthly saving. Negative if the change costs more.
    pub saving_per_month: Decimal,
    /// When the saving will have repaid the fees, if the data is still there. `None` is never.
    pub break_even: Option<Timestamp>,
}

impl Change<'_> {
    pub fn worth(&self, now: Timestamp) -> Worth {
        let Side { price, objects } = self.old;
        let before = price.per_month(objects);
        let after = |side: &Side<'_>| side.price.per_month(side.objects);
        let saving_per_month = before - self.new.iter().map(after).sum::<Decimal>();
        let fees = price.of_removal(objects, self.age, now) + self.copying_fees();
        // Leaving a tier before its minimum costs the same as staying, so each side's minimum moves the date.
        let months = |stay| price.months(stay, now);
        let minimum =
            self.new.iter().map(|side| side.price.minimum_duration).max().unwrap_or_default();
        let break_even = (saving_per_month > Decimal::ZERO).then_some(()).and_then(|()| {
            let steady = fees.checked_div(saving_per_month)?;
            let floor = (before - saving_per_month).checked_mul(months(minimum))?;
            let repaid = steady.max((fees + floor).checked_div(before)?);
            let seconds = Some(repaid).filter(|months| *months <= MONTHS_MAX.into())?
                / months(SignedDuration::from_secs(1));
            now.checked_add(SignedDuration::from_secs(seconds.round().to_i64()?)).ok()
        });
        let cut_short =
            |side: &Side<'_>| Some(side.price.of_removal(side.objects, self.stay?, now));
        let fees = fees + self.new.iter().filter_map(cut_short).sum::<Decimal>();
        Worth { fees, saving_per_month, break_even }
    }

    fn copying_fees(&self) -> Decimal {
        if self.new.is_empty() {
            return Decimal::ZERO;
        }
        let source = self.old.price;
        let mut fees = self.home.map_or(Decimal::ZERO, |home| home.of_requests(BOOKKEEPING));
        let leaves_home = self.home.is_some_and(|home| source.provider != home.provider);
        fees += source.of_reading(Objects { bytes: 0, ..self.old.objects }, false);
        for Side { price, objects } in &self.new {
            let leaves = leaves_home || source.provider != price.provider;
            // Each copy is checked with one read.
            let requests = RequestCounts { reads: objects.count, writes: objects.count, lists: 0 };
            fees += source.of_reading(Objects { count: 0, ..*objects }, leaves)
                + price.of_requests(requests);
        }
        fees
    }
}
