//! Usage at its prices, as a list of charges.

use std::collections::HashMap;
use std::time::Duration;

use jiff::SignedDuration;
use rust_decimal::Decimal;
use tender_policy::HOME;

use crate::charge::Charge;
use crate::money::portion;
use crate::period::timestamp;
use crate::rates::{
    self, CAPACITY, Curve, Event, HELD, PREMIUM, Rates, STAFF, Sums, THROUGHPUT, less, plus_times,
};
use crate::shares::{Readers, Split};
use crate::{AttemptUsage, Basis, Component};
use crate::{Deal, Dealing, Holding, Millis, Money, Period, Prices, Stuff, Unit, Usage, Waits};

/// What the nodes' own disks are called among the tiers.
const STAGING: &str = "(staging)";

/// Holdings that are paid for alike.
struct Group {
    account: u32,
    tier: u32,
    /// The versions that need these holdings and were ever read.
    sources: Vec<u32>,
    /// The changes in the bytes held, in time order.
    events: Vec<Event>,
}

pub struct Accounts<'a> {
    pub usage: &'a Usage,
    pub prices: &'a Prices,
    /// The time of the earliest record.
    pub first: Millis,
    pub now: Millis,
    /// Each account's team. The list may be empty.
    pub teams: &'a [Option<String>],
    groups: Vec<Group>,
    /// The rates for each tier, then for staging.
    rates: Vec<(Rates, Basis)>,
    readers: Readers,
}

impl<'a> Accounts<'a> {
    pub fn new(usage: &'a Usage, prices: &'a Prices, now: Millis) -> Self {
        let attempts = || usage.runs.iter().flat_map(|run| &run.attempts);
        let starts = usage
            .holdings
            .iter()
            .map(|held| held.from)
            .chain(usage.dealings.iter().map(|dealing| dealing.time));
        let first = starts.chain(attempts().map(|attempt| attempt.from)).fold(now - 1, Millis::min);
        let (readers, staging) = (Readers::of(usage, now), usage.tiers.len() as u32);
        let (mut groups, mut places) = (Vec::<Group>::new(), HashMap::new());
        let mut hold =
            |account, tier, sources: Vec<u32>, bytes: u64, from: Millis, until: Option<Millis>| {
                let place =
                    *places.entry((account, tier, sources)).or_insert_with_key(|(.., sources)| {
                        groups.push(Group {
                            account,
                            tier,
                            sources: sources.clone(),
                            events: Vec::new(),
                        });
                        groups.len() - 1
                    });
                let end = until.map(|until| (until.max(from), -i128::from(bytes)));
                groups[place].events.extend([(from, bytes.into())].into_iter().chain(end));
            };
        for held in &usage.holdings {
            let lot = &usage.lots[held.lot as usize];
            let sources = lot.sources.iter().copied().filter(|source| readers.has(*source));
            let bytes = prices
                .tier(&usage.tiers[held.tier as usize], held.from)
                .price
                .billed_bytes(held.objects);
            hold(lot.account, held.tier, sources.collect(), bytes, held.from, held.until);
        }
        for attempt in attempts() {
            for reading in attempt.readings.iter().filter(|reading| reading.staged_bytes > 0) {
                hold(
                    attempt.account,
                    staging,
                    Vec::new(),
                    reading.staged_bytes,
                    attempt.from,
                    Some(attempt.until()),
                );
            }
        }
        groups.iter_mut().for_each(|group| group.events.sort_unstable());
        let edges = rates::edges(prices, first, now);
        let held = Vec::from_iter((0..=staging).map(|tier| {
            let own = groups.iter().filter(|group| group.tier == tier);
            rates::byte_millis(&edges, own.flat_map(|group| &group.events))
        }));
        let capacity = Vec::from_iter((0..edges.len() - 1).map(|at| {
            let is_used = |name: &str| {
                usage.tiers.iter().zip(&held).any(|(own, held)| own == name && held[at] > 0)
            };
            &prices.capacity_tier(edges[at], is_used).price
        }));
        let rates_of = |tier: u32| {
            let name = usage.tiers.get(tier as usize).map(String::as_str);
            let bases = edges
                .iter()
                .map(|&time| name.map_or(Basis::Estimated, |name| prices.tier(name, time).basis));
            (
                Rates::of(name, prices, &edges, &held[tier as usize], &capacity),
                bases.max().unwrap_or_default(),
            )
        };
        let rates = (0..=staging).map(rates_of).collect();
        Self { usage, prices, first, now, teams: &[], groups, rates, readers }
    }

    pub(crate) fn tier_name(&self, tier: u32) -> &'a str {
        self.usage.tiers.get(tier as usize).map_or(STAGING, String::as_str)
    }

    pub(crate) fn curve(&self, tier: usize) -> &Curve {
        &self.rates[tier].0.per_byte
    }

    pub(crate) fn run_of(&self, account: Option<u32>) -> Option<u32> {
        self.usage.accounts[account? as usize].run
    }

    /// Visits every charge between the first edge and the last. The edges ascend, and there are two
    /// or more.
    pub(crate) fn charges(&self, edges: &[Millis], visit: &mut dyn FnMut(Charge)) {
        self.holding_charges(edges, visit);
        let span = |time: Millis| {
            let next = edges.partition_point(|edge| *edge <= time.min(self.now - 1));
            (1..edges.len()).contains(&next).then(|| next - 1)
        };
        for dealing in &self.usage.dealings {
            span(dealing.time)
                .into_iter()
                .for_each(|span| self.dealing_charges(dealing, span, visit));
        }
        for held in &self.usage.holdings {
            let fee =
                held.until.and_then(|until| Some((self.removal_fee(held, until)?, span(until)?)));
            if let Some((usd, span)) = fee {
                let account = self.usage.lots[held.lot as usize].account;
                visit(Charge {
                    component: Component::EarlyDeletion,
                    usd,
                    ..self.blank(span, account, held.tier)
                });
            }
        }
        self.idle_charges(edges, visit);
    }

    fn blank(&self, span: usize, account: u32, tier: u32) -> Charge {
        let (own, is_staged) =
            (&self.usage.accounts[account as usize], tier as usize == self.usage.tiers.len());
        Charge {
            span,
            account: Some(account),
            payer: Some(account),
            kind: if is_staged { Some(Stuff::Derived) } else { own.kind },
            tier: Some(tier),
            component: if is_staged { Component::DerivedCopies } else { Component::of(own) },
            usd: Money::ZERO,
            quantity: 0,
            held: 0,
            basis: self.rates[tier as usize].1,
        }
    }

    fn holding_charges(&self, edges: &[Millis], visit: &mut dyn FnMut(Charge)) {
        // A reader's share is of a month's sums, from that month's start.
        let month_of = |time| Period::around(time, Unit::Month).start();
        let months = Period::starts(month_of(edges[0]) - 1, edges[edges.len() - 1], Unit::Month);
        let mut fine = Vec::from_iter(edges.iter().copied().chain(months));
        fine.sort_unstable();
        fine.dedup();
        let at_each = |times: &[Millis]| {
            let values = |(rates, _): &(Rates, _)| {
                Vec::from_iter(
                    times.iter().map(|&time| (time.min(self.now), rates.per_byte.at(time))),
                )
            };
            Vec::from_iter(self.rates.iter().map(values))
        };
        let (at_edges, at_fine, months) = (
            at_each(edges),
            at_each(&fine),
            Vec::from_iter(fine.iter().map(|&time| month_of(time))),
        );
        for group in &self.groups {
            let (tier, curve) = (group.tier as usize, self.curve(group.tier as usize));
            let mut emit = |span, payer, sums: Sums, held| {
                spell_out(
                    Charge {
                        payer: Some(payer),
                        held,
                        ..self.blank(span, group.account, group.tier)
                    },
                    sums,
                    visit,
                );
            };
            if group.sources.is_empty() {
                let sums = group.sums(curve, &at_edges[tier]);
                sums.windows(2).enumerate().for_each(|(span, ends)| {
                    emit(span, group.account, less(ends[1].0, ends[0].0), ends[1].1)
                });
                continue;
            }
            let (sums, mut split, mut base) =
                (group.sums(curve, &at_fine[tier]), Split::default(), Sums::default());
            for (at, &start) in fine[..fine.len() - 1].iter().enumerate() {
                if start == months[at] {
                    (split, base) = (self.readers.split(&group.sources, start), sums[at].0);
                }
                let Some(span) = edges.partition_point(|edge| *edge <= start).checked_sub(1) else {
                    continue;
                };
                let ((before, _), (after, level)) = (sums[at], sums[at + 1]);
                let held = if fine[at + 1] == edges[span + 1] { level } else { 0 };
                if split.is_empty() {
                    emit(span, group.account, less(after, before), held);
                }
                split
                    .parts(less(before, base), less(after, base), held)
                    .for_each(|(payer, part, held)| emit(span, payer, part, held));
            }
        }
        for (tier, (rates, basis)) in self.rates.iter().enumerate() {
            for (span, ends) in edges.windows(2).enumerate() {
                let (tier, component, basis) = (Some(tier as u32), Component::PoolCapacity, *basis);
                let blank = Charge {
                    span,
                    account: None,
                    payer: None,
                    kind: None,
                    tier,
                    component,
                    usd: Money::ZERO,
                    quantity: 0,
                    held: 0,
                    basis,
                };
                spell_out(blank, less(rates.unused.at(ends[1]), rates.unused.at(ends[0])), visit);
            }
        }
    }

    fn dealing_charges(
        &self,
        &Dealing { account, tier, time, ref deal }: &Dealing,
        span: usize,
        visit: &mut dyn FnMut(Charge),
    ) {
        let (priced, home) =
            (self.prices.tier(self.tier_name(tier), time), self.prices.tier(HOME, time));
        let (price, blank) = (&priced.price, self.blank(span, account, tier));
        let mut charge = |component, usd: rust_decimal::Decimal, quantity: u64| {
            if quantity > 0 {
                visit(Charge { component, usd: usd.into(), quantity: quantity.into(), ..blank })
            }
        };
        match *deal {
            Deal::Requests { counts, read_bytes, written_bytes } => {
                charge(
                    Component::Requests,
                    price.of_requests(counts),
                    counts.reads.saturating_add(counts.writes).saturating_add(counts.lists),
                );
                charge(Component::Retrieval, price.of_retrieval(read_bytes), read_bytes);
                let here = self.prices.provider(time);
                if !priced.is_assumed && here != price.provider.as_deref() {
                    // What a job beside the home tier sends to another provider is egress from the
                    // home tier's provider.
                    let sent =
                        if here == home.price.provider.as_deref() { written_bytes } else { 0 };
                    charge(
                        Component::Egress,
                        price.of_egress(read_bytes) + home.price.of_egress(sent),
                        read_bytes.saturating_add(sent),
                    );
                }
            }
            Deal::Thaw { objects, ref speed, days } => {
                let thaw = price.of_thaw(objects, speed, days, timestamp(time));
                let (usd, basis) = thaw
                    .map_or((Money::ZERO, Basis::Estimated), |thaw| (thaw.usd.into(), blank.basis));
                visit(Charge { component: Component::Retrieval, usd, basis, ..blank });
            }
        }
    }

    fn removal_fee(&self, held: &Holding, until: Millis) -> Option<Money> {
        let price = &self.prices.tier(self.tier_name(held.tier), until).price;
        let age = SignedDuration::from_millis(until.saturating_sub(held.from));
        (age < price.minimum_duration)
            .then(|| price.of_removal(held.objects, age, timestamp(until)).into())
    }

    /// Visits the charges for idle accelerators, spread evenly over each attempt.
    fn idle_charges(&self, edges: &[Millis], visit: &mut dyn FnMut(Charge)) {
        for run in &self.usage.runs {
            for (at, attempt) in run.attempts.iter().enumerate() {
                let Some(usd) = Waits::of_attempt(run, at)
                    .charged()
                    .and_then(|time| self.price_of_time(attempt, time))
                else {
                    continue;
                };
                let from = attempt.from.min(self.now - 1);
                let until = attempt.until().clamp(from + 1, self.now);
                let so_far =
                    |time: Millis| portion(usd.0, time.clamp(from, until) - from, until - from);
                let first = edges.partition_point(|edge| *edge <= from).max(1) - 1;
                for (span, ends) in
                    edges.windows(2).enumerate().skip(first).take_while(|(_, ends)| ends[0] < until)
                {
                    if ends[1] > from {
                        let (usd, account) =
                            (Money(so_far(ends[1]) - so_far(ends[0])), Some(attempt.account));
                        let (component, basis) = (Component::IdleAccelerators, Basis::Estimated);
                        visit(Charge {
                            span,
                            account,
                            payer: account,
                            kind: None,
                            tier: None,
                            component,
                            usd,
                            quantity: 0,
                            held: 0,
                            basis,
                        });
                    }
                }
            }
        }
    }
}

fn spell_out(capacity: Charge, sums: Sums, visit: &mut dyn FnMut(Charge)) {
    if sums[HELD] != 0 || sums[CAPACITY] != 0 {
        visit(Charge { usd: Money(sums[CAPACITY]), quantity: sums[HELD], ..capacity });
    }
    for (part, component) in [
        (PREMIUM, Component::FastTierPremium),
        (THROUGHPUT, Component::ProvisionedThroughput),
        (STAFF, Component::Staff),
    ] {
        if sums[part] != 0 {
            visit(Charge { component, usd: Money(sums[part]), held: 0, ..capacity });
        }
    }
}

impl Group {
    /// What the group has cost, and the bytes that it holds, at each of `times`, which come with
    /// the curve's values.
    fn sums(&self, curve: &Curve, times: &[(Millis, Sums)]) -> Vec<(Sums, i128)> {
        let (mut events, mut level, mut offset) =
            (self.events.iter().peekable(), 0, Sums::default());
        let at = |&(time, value): &(Millis, Sums)| {
            while let Some(&(when, bytes)) = events.next_if(|(when, _)| *when < time) {
                (level, offset) = (level + bytes, plus_times(offset, curve.at(when), -bytes));
            }
            (plus_times(offset, value, level), level)
        };
        times.iter().map(at).collect()
    }
}

impl Accounts<'_> {
    /// What `time` on all of an attempt's accelerators costs.
    pub(crate) fn price_of_time(&self, attempt: &AttemptUsage, time: Duration) -> Option<Money> {
        let hourly = match attempt.accelerators? {
            0 => Decimal::ZERO,
            count => self.prices.accelerator(attempt)?.usd.checked_mul(count.into())?,
        };
        let micros = Decimal::from(u64::try_from(time.as_micros()).ok()?);
        Some((hourly.checked_mul(micros)? / Decimal::from(3_600_000_000u64)).into())
    }
}
