//! What a scene costs, by the accounts that price a real run.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde::Serialize;
use tender_cost::*;
use tender_policy::{Invalid, Settings};

use crate::capacity::{Capacity, HeldSpan};
use crate::pace::Pace;
use crate::scene::{PlannedTier, Scene};
use crate::schedule::START_MILLIS;
use crate::settings::{Extras, to_price};
use crate::whole;

/// What one request moves: a pack, or a part of the AWS command's uploads.
const PACK: f64 = 20.0 * 1024.0 * 1024.0;
const PART: f64 = 8.0 * 1024.0 * 1024.0;

#[derive(Debug, Serialize)]
pub struct PlanBudget {
    /// The lines of the budget. They add up to `storage_usd`, which covers the run's time.
    pub lines: Vec<BudgetLine>,
    pub storage_usd: f64,
    /// The cost of waiting accelerators, which is part of `compute_usd`. The next three fields add
    /// up to it.
    pub idle_usd: Option<f64>,
    #[serde(rename = "checkpoint_usd")]
    pub save_usd: Option<f64>,
    pub data_usd: Option<f64>,
    #[serde(rename = "lost_progress_usd")]
    pub lost_usd: Option<f64>,
    pub compute_usd: Option<f64>,
    /// The cost of storage and compute.
    #[serde(rename = "storage_and_compute_usd")]
    pub total_usd: f64,
    #[serde(rename = "storage_share")]
    pub storage_share_of_compute: Option<f64>,
    /// The monthly cost of all that is held at the end.
    pub usd_per_month: f64,
    /// The cost of keeping what the run made for the twelve months after it.
    pub retention_usd: f64,
    /// The title of each tier's price.
    #[serde(rename = "price_titles")]
    pub prices: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct BudgetLine {
    pub component: &'static str,
    pub usd: f64,
}

impl PlanBudget {
    pub(crate) fn of(
        scene: &Scene,
        pace: &Pace,
        spans: &[HeldSpan],
        capacity: &Capacity,
    ) -> Result<Self, Invalid> {
        let (usage, end) = (usage(scene, pace, spans), millis(pace.end()));
        let all_in = prices(scene, Extras::All)?;
        let bill = |prices: &Prices, outlook| {
            Accounts::new(&usage, prices, end).bills(&[(0, outlook)]).pop()
        };
        let whole_bill = bill(&all_in, outlook(scene, pace, spans, &all_in));
        let partial = |extras, differs: fn(&PlannedTier) -> bool, same: &Option<Bill>| {
            if scene.tiers.iter().any(differs) {
                prices(scene, extras).map(|prices| bill(&prices, Outlook::default()))
            } else {
                Ok(same.clone())
            }
        };
        let unlicensed = partial(Extras::Redundancy, |tier| tier.licence > 0.0, &whole_bill)?;
        let bare = partial(Extras::None, |tier| tier.redundancy > 1.0, &unlicensed)?;
        let storage =
            |bill: &Option<Bill>| bill.as_ref().map_or(0.0, |bill| bill.storage_usd().as_f64());
        let price = |tier: &PlannedTier| &all_in.tier(&tier.name, end).price;
        let (mut unused, mut unused_per_month) = (0.0, 0.0);
        for (tier, held) in scene.tiers.iter().zip(&capacity.tiers) {
            let beyond = |bytes| Objects {
                count: 0,
                bytes: held.provisioned_bytes.unwrap_or(0).saturating_sub(bytes),
            };
            unused += price(tier)
                .of_holding(beyond(held.mean_bytes), time(0.0), time(pace.end()))
                .as_f64();
            unused_per_month += price(tier).per_month(beyond(held.bytes)).as_f64();
        }
        let leaving = whole(scene.internet.egress);
        let egress = scene.internet.usd_per_byte.map_or_else(
            || price(&scene.tiers[0]).of_egress(leaving).as_f64(),
            |usd| usd * leaving as f64,
        );
        let billed = bare
            .iter()
            .flat_map(|bill| &bill.lines)
            .filter(|line| line.component < Component::IdleAccelerators);
        let billed = billed.map(|line| {
            let more = if line.component == Component::Egress { egress } else { 0.0 };
            (line.component.as_str(), line.usd.unwrap_or_default().as_f64() + more)
        });
        let own = [
            ("unused_capacity", unused),
            ("redundancy", storage(&unlicensed) - storage(&bare)),
            ("licences", storage(&whole_bill) - storage(&unlicensed)),
            (
                "drive_failures",
                capacity
                    .tiers
                    .iter()
                    .flat_map(|tier| &tier.drives)
                    .fold(0.0, |sum, drives| sum + drives.usd),
            ),
        ];
        let mut lines =
            Vec::from_iter(billed.chain(own).map(|(component, usd)| BudgetLine { component, usd }));
        // A run's bill leaves out the staff of a tier while it is empty.
        let staff = staff_usd(scene, pace);
        lines
            .iter_mut()
            .filter(|line| line.component == Component::Staff.as_str())
            .for_each(|line| line.usd = staff);
        let storage_usd = lines.iter().map(|line| line.usd).sum::<f64>();
        let (job, waits) = (&scene.job, pace.time);
        let compute_usd = job.usd_of(waits.wall_seconds);
        Ok(Self {
            lines,
            storage_usd,
            idle_usd: job.usd_of(waits.save_seconds + waits.data_seconds + waits.lost_seconds),
            save_usd: job.usd_of(waits.save_seconds),
            data_usd: job.usd_of(waits.data_seconds),
            lost_usd: job.usd_of(waits.lost_seconds),
            compute_usd,
            total_usd: storage_usd + compute_usd.unwrap_or(0.0),
            storage_share_of_compute: compute_usd
                .filter(|usd| *usd > 0.0)
                .map(|usd| storage_usd / usd),
            usd_per_month: Accounts::new(&usage, &all_in, end).usd_per_month().as_f64()
                + unused_per_month,
            retention_usd: whole_bill
                .and_then(|bill| bill.usd_of(Component::Retention))
                .unwrap_or_default()
                .as_f64(),
            prices: scene.tiers.iter().map(|tier| price(tier).to_string()).collect(),
        })
    }
}

fn staff_usd(scene: &Scene, pace: &Pace) -> f64 {
    scene.tiers.iter().fold(0.0, |sum, tier| sum + tier.staff) * pace.end() / (30.0 * crate::DAY)
}

fn millis(seconds: f64) -> Millis {
    START_MILLIS + ((seconds * 1000.0).round() as Millis).max(0)
}

fn time(seconds: f64) -> Timestamp {
    Timestamp::from_millisecond(millis(seconds)).unwrap_or_default()
}

fn prices(scene: &Scene, extras: Extras) -> Result<Prices, Invalid> {
    // The user never sees these settings, so a line number in them means nothing.
    let without_line = |cause: Invalid| {
        Invalid(cause.0.split_once("): ").map_or(cause.0.as_str(), |(_, rest)| rest).into())
    };
    let planned = Settings::parse(&to_price(scene, extras)).map_err(without_line)?;
    let settings = Settings { prices: scene.settings.prices.clone(), ..planned };
    let site = |tier: &PlannedTier| TierFacts {
        is_archive: tier.price().is_some_and(|price| !price.thaws.is_empty()),
        ..TierFacts::default()
    };
    let sites = BTreeMap::from_iter(scene.tiers.iter().map(|tier| (tier.name.clone(), site(tier))));
    let tariff = Tariff::of(&settings, TierFacts::default(), &sites).map_err(without_line)?;
    let mut prices = Prices::new(tariff.clone());
    prices.change(Millis::MIN, &settings, tariff);
    Ok(prices)
}

/// A scene as usage records. Lot 0 is the checkpoints. Models and datasets belong to no run, and
/// the planned run is their only reader.
fn usage(scene: &Scene, pace: &Pace, spans: &[HeldSpan]) -> Usage {
    let mut usage = Usage {
        tiers: scene.tiers.iter().map(|tier| tier.name.clone()).collect(),
        ..Usage::default()
    };
    let mut attempt = AttemptUsage {
        from: START_MILLIS,
        has_succeeded: Some(true),
        job: Duration::try_from_secs_f64(pace.end()).ok(),
        ..AttemptUsage::default()
    };
    let stuffs = [Stuff::Checkpoint].into_iter().chain(scene.items.iter().map(|item| item.stuff));
    for (lot, stuff) in (0..).zip(stuffs) {
        let is_shared = matches!(stuff, Stuff::Dataset | Stuff::Model);
        usage.accounts.push(Account {
            kind: Some(stuff),
            run: (!is_shared).then_some(0),
            ..Account::default()
        });
        usage.lots.push(Lot { account: lot, sources: Vec::from_iter(is_shared.then_some(lot)) });
        attempt.readings.extend(is_shared.then_some(VersionRead {
            source: lot,
            size: 1,
            ..VersionRead::default()
        }));
    }
    usage.runs.push(RunUsage { attempts: vec![attempt], ..RunUsage::default() });
    let request = if scene.is_pooled { PACK } else { PART };
    let mut written = vec![0.0; scene.tiers.len()];
    for span in spans {
        usage.holdings.push(Holding {
            lot: span.item.map_or(0, |item| item as u32 + 1),
            tier: span.tier as u32,
            objects: Objects { count: 1, bytes: whole(span.bytes) },
            from: millis(span.from),
            until: span.is_gone_by(pace.end()).then(|| millis(span.until.min(pace.end()))),
        });
        written[span.tier] += if span.from > 0.0 { span.bytes } else { 0.0 };
    }
    let mut deal = |tier: usize, reads: f64, read: f64, written: f64| {
        let counts = RequestCounts {
            reads: whole(reads),
            writes: whole((written / request).ceil()),
            lists: 0,
        };
        let deal =
            Deal::Requests { counts, read_bytes: whole(read), written_bytes: whole(written) };
        usage.dealings.push(Dealing { account: 0, tier: tier as u32, time: START_MILLIS, deal });
    };
    written.into_iter().enumerate().for_each(|(tier, bytes)| deal(tier, 0.0, 0.0, bytes));
    for (item, epoch) in scene
        .items
        .iter()
        .filter_map(|item| Some((item, item.read?)))
        .filter(|_| scene.job.is_training)
    {
        let passes = scene.job.epochs * scene.job.sweep;
        let bytes = epoch.bytes * passes * pace.fetched / pace.read.max(1.0);
        deal(
            item.tier,
            (bytes / PART).max(if scene.is_pooled { 0.0 } else { epoch.files * passes }),
            bytes,
            0.0,
        );
    }
    usage
}

/// The savings after the run, as the trash empties and checkpoints may move.
fn outlook(scene: &Scene, pace: &Pace, spans: &[HeldSpan], prices: &Prices) -> Outlook {
    let Some(saving) = &scene.saving else { return Outlook::default() };
    let price = |tier: usize| &prices.tier(&scene.tiers[tier].name, START_MILLIS).price;
    let relief = |span: &HeldSpan| {
        let objects = Objects { count: whole(span.bytes / PACK), bytes: whole(span.bytes) };
        let now = price(span.tier).per_month(objects);
        match saving.tier_after {
            _ if span.until.is_finite() => {
                let after = SignedDuration::from_millis(millis(span.until) - millis(pace.end()));
                Some(Relief { after, saving_per_month: now, ..Relief::default() })
            }
            Some(tier) => Some(Relief {
                after: SignedDuration::ZERO,
                saving_per_month: now - price(tier).per_month(objects),
                fees: price(tier).of_requests(RequestCounts {
                    writes: objects.count,
                    ..RequestCounts::default()
                }),
            }),
            None => None,
        }
    };
    Outlook(
        spans
            .iter()
            .filter(|span| span.item.is_none() && !span.is_gone_by(pace.end()))
            .filter_map(relief)
            .collect(),
    )
}
