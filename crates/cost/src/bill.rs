//! A run's bill. Every figure says where it came from, and one that is unknown is never zero.

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::Timestamp;
use rust_decimal::Decimal;
use serde::Serialize;
use tender_policy::HOME;

use crate::{AttemptUsage, Holding, Purpose, RunUsage, Tariff};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Basis {
    Measured,
    Estimated,
    Unknown,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Component {
    CheckpointCapacity,
    ArtifactCapacity,
    Requests,
    IdleAccelerators,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Line {
    pub component: Component,
    /// `None` when the basis is unknown.
    pub usd: Option<Decimal>,
    pub basis: Basis,
    /// Bytes still held, requests made, or seconds waited.
    pub quantity: Option<Decimal>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Wait {
    pub seconds: Option<Decimal>,
    pub basis: Basis,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Waits {
    pub data: Wait,
    pub checkpoint: Wait,
    pub restore: Wait,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Bill {
    pub lines: Vec<Line>,
    pub waits: Waits,
    /// What the bytes still held will cost each month from now on.
    pub usd_per_month: Decimal,
    /// The basis of that, and of every figure that depends on the store's price.
    pub price_basis: Basis,
}

impl Bill {
    /// What the run has cost up to `now`.
    pub fn of(usage: &RunUsage, tariff: &Tariff, now: Timestamp) -> Self {
        let (price, price_basis) = (&tariff.home().price, tariff.basis_of(usage.tiers()));
        let price_of = |held: &Holding| &tariff.get(&held.tier).price;
        let capacity = |component, purpose| {
            let holdings = || usage.holdings.iter().filter(|holding| holding.purpose == purpose);
            let usd = holdings()
                .map(|held| {
                    price_of(held).of_holding(held.objects, held.from, held.until.unwrap_or(now))
                })
                .sum();
            let kept = holdings()
                .filter(|held| held.until.is_none())
                .map(|held| Decimal::from(held.objects.bytes))
                .sum();
            Line { component, usd: Some(usd), basis: price_basis, quantity: Some(kept) }
        };
        let wait = |of: fn(&AttemptUsage) -> Option<Duration>| {
            let (seconds, basis) = usage.sum(|attempt| of(attempt).map(seconds));
            Wait { seconds, basis }
        };
        let (requests_usd, requests_basis) =
            usage.sum(|attempt| Some(price.of_requests(attempt.requests?)));
        let (requests, _) = usage.sum(|attempt| {
            attempt
                .requests
                .map(|made| [made.reads, made.writes, made.lists].map(Decimal::from).iter().sum())
        });
        let (idle_usd, idle_basis) = usage.sum(|attempt| {
            waited(attempt)?.checked_mul(attempt.usd_per_hour?).map(|usd| usd / Decimal::from(3600))
        });
        let lines = vec![
            capacity(Component::CheckpointCapacity, Purpose::Checkpoints),
            capacity(Component::ArtifactCapacity, Purpose::Output),
            Line {
                component: Component::Requests,
                usd: requests_usd,
                basis: requests_basis.max(price_basis),
                quantity: requests,
            },
            // The host's wait is an upper bound: an accelerator may still have had work queued.
            Line {
                component: Component::IdleAccelerators,
                usd: idle_usd,
                basis: idle_basis.max(Basis::Estimated),
                quantity: usage.sum(waited).0,
            },
        ];
        Self {
            lines,
            waits: Waits {
                data: wait(|a| a.data_wait),
                checkpoint: wait(|a| a.checkpoint_wait),
                restore: wait(|a| a.restore_wait),
            },
            usd_per_month: usage
                .holdings
                .iter()
                .filter(|held| held.until.is_none())
                .map(|held| price_of(held).per_month(held.objects))
                .sum(),
            price_basis,
        }
    }

    /// The sum of the lines that are known.
    pub fn total_usd(&self) -> Decimal {
        self.lines.iter().filter_map(|line| line.usd).fold(Decimal::ZERO, Decimal::saturating_add)
    }
}

impl RunUsage {
    /// Those whose prices its bill uses.
    pub fn tiers(&self) -> BTreeSet<&str> {
        self.holdings.iter().map(|held| held.tier.as_str()).chain([HOME]).collect()
    }

    /// The sum over attempts. It is measured only if every attempt ended and knew its part.
    fn sum(&self, part: impl Fn(&AttemptUsage) -> Option<Decimal>) -> (Option<Decimal>, Basis) {
        let total = self.attempts.iter().filter_map(&part).reduce(Decimal::saturating_add);
        let complete = self.attempts.iter().all(|attempt| attempt.ended && part(attempt).is_some());
        (
            total,
            total.map_or(
                Basis::Unknown,
                |_| if complete { Basis::Measured } else { Basis::Estimated },
            ),
        )
    }
}

/// The sum of an attempt's known waits. Tender times its own restore, which alone says nothing of the job.
fn waited(attempt: &AttemptUsage) -> Option<Decimal> {
    attempt.data_wait.or(attempt.checkpoint_wait)?;
    [attempt.data_wait, attempt.checkpoint_wait, attempt.restore_wait]
        .into_iter()
        .flatten()
        .map(seconds)
        .reduce(|a, b| a + b)
}

fn seconds(duration: Duration) -> Decimal {
    Decimal::from(duration.as_micros() as u64) / Decimal::from(1_000_000)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Book, Objects, RequestCounts, Site};

    fn bill(usage: &RunUsage) -> Bill {
        let home = Site { price_name: Some(Book::DEFAULT), is_listed: true, is_archive: false };
        let tariff = Tariff::of(&Default::default(), home, &Default::default()).unwrap();
        Bill::of(usage, &tariff, "2026-05-01T00:00Z".parse().unwrap())
    }

    fn shown(bill: &Bill) -> Vec<(Option<String>, Basis)> {
        bill.lines
            .iter()
            .map(|line| (line.usd.map(|usd| format!("{:.2}", usd.round_dp(2))), line.basis))
            .collect()
    }

    fn attempt() -> AttemptUsage {
        AttemptUsage {
            ended: true,
            requests: Some(RequestCounts { reads: 1_000_000, writes: 90_000, lists: 10_000 }),
            // 12% of 504 hours, on 64 accelerators at $2.
            data_wait: Some(Duration::from_secs(217_000)),
            checkpoint_wait: Some(Duration::from_secs(700)),
            restore_wait: Some(Duration::from_secs(28)),
            usd_per_hour: Some(128.into()),
        }
    }

    #[test]
    fn a_run_is_billed_to_the_cent() {
        let from = "2026-04-01T00:00Z".parse().unwrap();
        let released = Some("2026-04-16T00:00Z".parse().unwrap());
        let held = |purpose, bytes, until| Holding {
            purpose,
            tier: HOME.into(),
            objects: Objects { count: 1, bytes },
            from,
            until,
        };
        let holdings = vec![
            held(Purpose::Checkpoints, 1000 << 30, None),
            held(Purpose::Output, 100 << 30, released),
        ];
        let bill = bill(&RunUsage { holdings, attempts: vec![attempt()] });
        let expected = [
            ("23.00", Basis::Measured),
            ("1.15", Basis::Measured),
            ("0.90", Basis::Measured),
            ("7741.44", Basis::Estimated),
        ];
        assert_eq!(shown(&bill), expected.map(|(usd, basis)| (Some(usd.into()), basis)));
        assert_eq!(
            (bill.total_usd().round_dp(2), bill.usd_per_month),
            (Decimal::new(776_649, 2), 23.into())
        );
    }

    #[test]
    fn what_was_not_measured_is_unknown_and_not_zero() {
        let bill =
            bill(&RunUsage { attempts: vec![AttemptUsage::default()], ..RunUsage::default() });
        assert_eq!(shown(&bill)[2..], [(None, Basis::Unknown), (None, Basis::Unknown)]);
        assert_eq!(bill.waits.data, Wait { seconds: None, basis: Basis::Unknown });
    }

    #[test]
    fn an_attempt_that_died_makes_the_sums_estimates() {
        let attempts = vec![AttemptUsage { ended: false, ..attempt() }, attempt()];
        let bill = bill(&RunUsage { attempts, ..RunUsage::default() });
        assert_eq!(
            bill.waits.checkpoint,
            Wait { seconds: Some(1400.into()), basis: Basis::Estimated }
        );
    }
}
