//! A run's bill. Every figure says where it came from, and one that is unknown is never zero.

use std::collections::{BTreeMap, BTreeSet};

use jiff::SignedDuration;
use rust_decimal::Decimal;
use tender_policy::HOME;

use crate::charge::Charge;
use crate::rates::{CAPACITY, PREMIUM, less};
use crate::{Accounts, Basis, Component, Money, Objects, Price, Waits};

const YEAR: SignedDuration = SignedDuration::from_hours(365 * 24);

/// The lines of a run's bill, in order.
const LINES: [Component; 13] = {
    use Component::*;
    [
        DatasetCapacity,
        DerivedCopies,
        CheckpointCapacity,
        ArtifactCapacity,
        FastTierPremium,
        ProvisionedThroughput,
        Staff,
        Requests,
        Retrieval,
        Egress,
        EarlyDeletion,
        IdleAccelerators,
        Retention,
    ]
};

#[derive(Debug, Clone, PartialEq)]
pub struct BillLine {
    pub component: Component,
    /// The line's cost. `None` when the basis is unknown.
    pub usd: Option<Money>,
    pub basis: Basis,
    /// Bytes held now or read, requests made, or seconds waited.
    pub quantity: Option<f64>,
}

/// A change that the rules will make to what is paid each month.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Relief {
    pub after: SignedDuration,
    pub saving_per_month: Decimal,
    pub fees: Decimal,
}

/// What the rules will do, if the pool is tidied and nothing more is stored or read.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Outlook(pub Vec<Relief>);

impl Outlook {
    /// The saving over the next twelve months, less the fees.
    pub fn saving(&self) -> Money {
        let saving = |relief: &Relief| {
            let left = Decimal::from(12 * YEAR.saturating_sub(relief.after).as_secs().max(0))
                / Decimal::from(YEAR.as_secs());
            Money::from(relief.saving_per_month.saturating_mul(left)) - relief.fees.into()
        };
        self.0.iter().map(saving).sum()
    }

    /// The cost over the next twelve months of data that costs `per_month` now.
    pub fn year_of(&self, per_month: Money) -> Money {
        (Money(per_month.0.saturating_mul(12)) - self.saving()).max(Money::ZERO)
    }
}

/// The cost of what a run made, so far and for twelve months more: as Tender stores it, and as
/// plain files at home with everything kept.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct PlainFiles {
    pub bytes: u64,
    pub usd: Money,
    pub tender_usd: Money,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Bill {
    pub lines: Vec<BillLine>,
    pub waits: Waits,
    /// What the bytes that the run still holds cost each month, before any rule.
    pub usd_per_month: Money,
    /// The cost of the accelerators' whole time, including the idle part.
    pub compute_usd: Option<Money>,
    pub compute_basis: Basis,
    pub plain: PlainFiles,
    /// The tiers whose prices the bill uses.
    pub tiers: BTreeSet<String>,
}

impl Bill {
    pub fn usd_of(&self, component: Component) -> Option<Money> {
        self.lines.iter().find(|line| line.component == component)?.usd
    }

    /// The sum of the lines that are known.
    pub fn total_usd(&self) -> Money {
        self.lines.iter().filter_map(|line| line.usd).sum()
    }

    /// What the stores have charged for the run so far: its row in a statement.
    pub fn storage_usd(&self) -> Money {
        self.lines
            .iter()
            .filter(|line| line.component < Component::IdleAccelerators)
            .filter_map(|line| line.usd)
            .sum()
    }

    /// The cost of compute, storage and retention. Idle time is already in the compute, and is not
    /// added again.
    pub fn with_compute_usd(&self) -> Option<Money> {
        Some(self.compute_usd? + self.storage_usd() + self.usd_of(Component::Retention)?)
    }
}

#[derive(Default)]
struct Tally {
    lines: BTreeMap<Component, (Money, i128, Basis)>,
    /// The charges for the data that the run made.
    own: Money,
    kept: BTreeMap<(u32, Component), Objects>,
    monthly: Money,
    tiers: BTreeSet<u32>,
}

impl Accounts<'_> {
    /// A bill for each run. Each run comes with what the rules will do to its data.
    pub fn bills(&self, runs: &[(u32, Outlook)]) -> Vec<Bill> {
        let mut tallies = BTreeMap::from_iter(runs.iter().map(|(run, _)| (*run, Tally::default())));
        self.charges(&[self.first, self.now], &mut |charge: Charge| {
            if let Some(tally) = self.run_of(charge.payer).and_then(|run| tallies.get_mut(&run)) {
                let (usd, quantity, basis) = tally.lines.entry(charge.component).or_default();
                (*usd, *quantity, *basis) = (
                    *usd + charge.usd,
                    quantity.saturating_add(charge.quantity),
                    charge.basis.max(*basis),
                );
                let tier = charge.tier.filter(|tier| (*tier as usize) < self.usage.tiers.len());
                tally.tiers.extend(tier);
                let is_shared =
                    matches!(charge.component, Component::ProvisionedThroughput | Component::Staff);
                tally.own += if charge.account == charge.payer && tier.is_some() && !is_shared {
                    charge.usd
                } else {
                    Money::ZERO
                };
            }
        });
        let prices = self.marginal_prices();
        for held in self.usage.holdings.iter().filter(|held| held.until.is_none()) {
            let account = self.usage.account_of(held.lot);
            if let Some(tally) = account.run.and_then(|run| tallies.get_mut(&run)) {
                *tally.kept.entry((held.tier, Component::of(account))).or_default() += held.objects;
                tally.monthly += prices[held.tier as usize].per_month(held.objects).into();
            }
        }
        runs.iter()
            .filter_map(|(run, outlook)| Some(self.bill(*run, tallies.get(run)?, outlook, &prices)))
            .collect()
    }

    /// The objects that each tier holds now.
    pub fn held(&self) -> Vec<Objects> {
        let mut held = vec![Objects::default(); self.usage.tiers.len()];
        self.usage
            .holdings
            .iter()
            .filter(|one| one.until.is_none())
            .for_each(|one| held[one.tier as usize] += one.objects);
        held
    }

    /// What the whole pool costs each month as it stands, with the costs that do not depend on its size.
    pub fn usd_per_month(&self) -> Money {
        let of_tier = |(tier, objects): (&String, Objects)| {
            let priced = self.prices.tier(tier, self.now);
            let fixed = if self.prices.has_tier(tier, self.now) {
                priced.throughput_per_month + priced.staff_per_month
            } else {
                Decimal::ZERO
            };
            Money::from(priced.price.per_month_in_steps(objects) + fixed)
        };
        self.usage.tiers.iter().zip(self.held()).map(of_tier).sum()
    }

    /// Each tier's price at the volume that it holds, which is how a tidy prices its savings.
    fn marginal_prices(&self) -> Vec<Price> {
        let price = |(tier, held): (&String, Objects)| {
            self.prices.tier(tier, self.now).price.at_volume(held.bytes)
        };
        self.usage.tiers.iter().zip(self.held()).map(price).collect()
    }

    fn bill(&self, run: u32, tally: &Tally, outlook: &Outlook, prices: &[Price]) -> Bill {
        let usage = &self.usage.runs[run as usize];
        let (waits, retention) = (Waits::of(usage), outlook.year_of(tally.monthly));
        let has_ended = usage.attempts.iter().all(|attempt| attempt.has_succeeded.is_some());
        let so_far = if has_ended { Basis::Measured } else { Basis::Estimated };
        let kept = |of: &dyn Fn(Component) -> bool| {
            tally
                .kept
                .iter()
                .filter(|((_, component), _)| of(*component))
                .fold(0.0, |sum, (_, objects)| sum + objects.bytes as f64)
        };
        let line = |component: Component| {
            let charged = tally.lines.get(&component).copied();
            let (usd, quantity, basis) = charged.unwrap_or_default();
            let (usd, basis, quantity) = match component {
                Component::Retention => (Some(retention), Basis::Estimated, Some(kept(&|_| true))),
                // The host's wait is an upper bound: an accelerator may still have had work queued.
                Component::IdleAccelerators => (
                    charged.map(|_| usd),
                    Basis::Estimated,
                    waits.charged().map(|time| time.as_secs_f64()),
                ),
                Component::Requests | Component::Retrieval | Component::Egress => {
                    (Some(usd), basis.max(so_far), Some(quantity as f64))
                }
                Component::CheckpointCapacity | Component::ArtifactCapacity => {
                    (Some(usd), basis, Some(kept(&|own| own == component)))
                }
                _ => (Some(usd), basis, None),
            };
            BillLine {
                component,
                usd,
                basis: if usd.is_some() { basis } else { Basis::Unknown },
                quantity,
            }
        };
        let each = Vec::from_iter(
            usage.attempts.iter().map(|attempt| self.price_of_time(attempt, attempt.wall())),
        );
        let compute_usd = each.iter().flatten().copied().reduce(|a, b| a + b);
        let is_listed = usage.attempts.iter().any(|attempt| {
            self.prices.accelerator(attempt).is_some_and(|price| price.listed_by.is_some())
        });
        Bill {
            lines: LINES.map(line).into(),
            waits,
            usd_per_month: tally.monthly,
            compute_usd,
            compute_basis: match compute_usd {
                None => Basis::Unknown,
                Some(_) if is_listed || each.contains(&None) => Basis::Estimated,
                Some(_) => so_far,
            },
            plain: PlainFiles {
                tender_usd: tally.own + retention,
                ..self.as_plain_files(&usage.plain, prices)
            },
            tiers: tally
                .tiers
                .iter()
                .map(|tier| self.tier_name(*tier))
                .chain([HOME])
                .map(Into::into)
                .collect(),
        }
    }

    fn as_plain_files(&self, saved: &[(crate::Millis, u64)], prices: &[Price]) -> PlainFiles {
        let mut plain = PlainFiles::default();
        let Some(home) = self.usage.tiers.iter().position(|tier| tier == HOME) else {
            return plain;
        };
        let (curve, price) = (self.curve(home), &prices[home]);
        let now = curve.at(self.now);
        for &(time, bytes) in saved {
            let each = less(now, curve.at(time));
            plain.bytes = plain.bytes.saturating_add(bytes);
            plain.usd +=
                Money(each[CAPACITY].saturating_add(each[PREMIUM]).saturating_mul(bytes.into()));
        }
        plain.usd += Outlook::default()
            .year_of(price.per_month(Objects { count: 0, bytes: plain.bytes }).into());
        plain
    }
}
