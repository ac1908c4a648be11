//! What one byte on a tier has cost, from the first record to any moment.
//!
//! The cost of holding bytes between two moments is their count times the difference of two such
//! sums, so it is the same however that time is cut up.

use rust_decimal::Decimal;

use crate::money::portion;
use crate::period::timestamp;
use crate::{Millis, Money, Period, Price, Prices, Unit};

/// Byte-milliseconds, then money in the order of the constants below.
pub(crate) type Sums = [i128; 5];
pub(crate) const HELD: usize = 0;
pub(crate) const CAPACITY: usize = 1;
pub(crate) const PREMIUM: usize = 2;
pub(crate) const THROUGHPUT: usize = 3;
pub(crate) const STAFF: usize = 4;

/// Bytes that come to a tier, or leave it.
pub(crate) type Event = (Millis, i128);

/// `a` minus `b`, which is exact even where the sums have wrapped.
pub(crate) fn less(a: Sums, b: Sums) -> Sums {
    std::array::from_fn(|at| a[at].wrapping_sub(b[at]))
}

pub(crate) fn plus_times(a: Sums, b: Sums, times: i128) -> Sums {
    std::array::from_fn(|at| a[at].wrapping_add(b[at].wrapping_mul(times)))
}

/// Running sums over time. They are linear between edges, which are where a month begins or a price
/// changes.
#[derive(Debug, Default)]
pub(crate) struct Curve {
    edges: Vec<Millis>,
    /// The sums at each edge.
    sums: Vec<Sums>,
}

impl Curve {
    fn of(edges: &[Millis], steps: impl Iterator<Item = Sums>) -> Self {
        let sums = steps.scan(Sums::default(), |sum, step| {
            *sum = plus_times(*sum, step, 1);
            Some(*sum)
        });
        Self { edges: edges.into(), sums: [Sums::default()].into_iter().chain(sums).collect() }
    }

    pub(crate) fn at(&self, time: Millis) -> Sums {
        let next = self.edges.partition_point(|edge| *edge <= time);
        if next == 0 || next == self.edges.len() {
            return self.sums[next.max(1) - 1];
        }
        let (start, before) = (self.edges[next - 1], self.sums[next - 1]);
        let step = less(self.sums[next], before);
        plus_times(
            before,
            step.map(|step| portion(step, time - start, self.edges[next] - start)),
            1,
        )
    }
}

/// One tier's costs over time.
#[derive(Debug, Default)]
pub(crate) struct Rates {
    pub(crate) per_byte: Curve,
    /// The tier's fixed costs during the times that it holds nothing.
    pub(crate) unused: Curve,
}

pub(crate) fn edges(prices: &Prices, first: Millis, now: Millis) -> Vec<Millis> {
    let changes = prices.changes().filter(|time| (first..now).contains(time));
    let mut edges =
        Vec::from_iter(Period::starts(first, now, Unit::Month).chain(changes).chain([first, now]));
    edges.sort_unstable();
    edges.dedup();
    edges
}

impl Rates {
    /// The rates of a tier, or of the nodes' own disks if `tier` is `None`. For each stretch
    /// between two edges, `held` has its byte-milliseconds and `capacity` the price above which it
    /// pays a premium.
    pub(crate) fn of(
        tier: Option<&str>,
        prices: &Prices,
        edges: &[Millis],
        held: &[i128],
        capacity: &[&Price],
    ) -> Self {
        let months = Vec::from_iter(edges.iter().map(|&edge| Period::around(edge, Unit::Month)));
        let month = |at: usize| months[at];
        let step = |at: usize| {
            let (start, length) = (edges[at], edges[at + 1] - edges[at]);
            let months = |price: &Price| {
                price.months(jiff::SignedDuration::from_millis(length), timestamp(start))
            };
            let per_byte = |price: &Price, usd: Decimal| {
                Money::from(usd.saturating_mul(months(price))).0 / i128::from(price.unit)
            };
            let (mut each, mut unused) = (Sums::default(), Sums::default());
            let (capacity, own) = (capacity[at], tier.map(|tier| prices.tier(tier, start)));
            let staging = Price::per_tb("", prices.staging_per_tb_month(start).unwrap_or_default());
            let price = own.map_or(&staging, |own| &own.price);
            let in_month = || {
                let before = (0..at).rev().take_while(|other| month(*other) == month(at));
                before.chain((at..held.len()).take_while(|other| month(*other) == month(at)))
            };
            let volume = in_month().fold(0i128, |sum, other| sum.saturating_add(held[other]));
            let millis = in_month().map(|other| edges[other + 1] - edges[other]).sum();
            let whole = per_byte(price, price.mean_storage(volume, millis, timestamp(start)));
            let is_fast = price.per_tb_month() > capacity.per_tb_month();
            let plain = if is_fast {
                per_byte(capacity, capacity.mean_storage(0, 0, timestamp(start))).min(whole)
            } else {
                whole
            };
            (each[HELD], each[CAPACITY], each[PREMIUM]) = (length.into(), plain, whole - plain);
            let fixed = own.filter(|_| tier.is_some_and(|tier| prices.has_tier(tier, start)));
            for (part, usd) in fixed.iter().flat_map(|own| {
                [(THROUGHPUT, own.throughput_per_month), (STAFF, own.staff_per_month)]
            }) {
                let due = Money::from(
                    usd * Decimal::from(length)
                        / Decimal::from(month(at).end() - month(at).start()),
                )
                .0;
                match held[at] / i128::from(length) {
                    0 => unused[part] = due,
                    _ => each[part] = (due as f64 * length as f64 / held[at] as f64) as i128,
                }
            }
            (each, unused)
        };
        let steps = Vec::from_iter((0..held.len()).map(step));
        Self {
            per_byte: Curve::of(edges, steps.iter().map(|step| step.0)),
            unused: Curve::of(edges, steps.iter().map(|step| step.1)),
        }
    }
}

/// The byte-milliseconds held between each edge and the next.
pub(crate) fn byte_millis<'a>(
    edges: &[Millis],
    events: impl Iterator<Item = &'a Event>,
) -> Vec<i128> {
    let mut spans = vec![(0i128, 0i128); edges.len() - 1];
    for &(time, bytes) in events {
        let at = edges.partition_point(|edge| *edge <= time).max(1) - 1;
        if let Some((held, change)) = spans.get_mut(at) {
            (*held, *change) = (*held + bytes * i128::from(edges[at + 1] - time), *change + bytes);
        }
    }
    let mut level = 0;
    let span = |((held, change), ends): ((i128, i128), &[Millis])| {
        level += change;
        held + (level - change) * i128::from(ends[1] - ends[0])
    };
    spans.into_iter().zip(edges.windows(2)).map(span).collect()
}
