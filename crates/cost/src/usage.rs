//! What was used, in no currency. Records name each other by their places in [`Usage`].

use std::collections::BTreeSet;
use std::time::Duration;

use rust_decimal::Decimal;
use serde::{Deserialize, Serialize};

use crate::Objects;

/// Milliseconds since 1970.
pub type Millis = i64;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub tiers: Vec<String>,
    pub accounts: Vec<Account>,
    pub lots: Vec<Lot>,
    pub holdings: Vec<Holding>,
    pub dealings: Vec<Dealing>,
    pub runs: Vec<RunUsage>,
}

/// What one person has stored under one name.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Account {
    /// The name that the data is stored under. Empty for what the pool itself needs.
    pub name: String,
    pub kind: Option<Stuff>,
    pub owner: String,
    /// The run that made the data. If there is none, the runs that read it pay.
    pub run: Option<u32>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Stuff {
    Dataset,
    Derived,
    Checkpoint,
    Model,
    Artifact,
}

impl Stuff {
    pub fn as_str(self) -> &'static str {
        ["dataset", "derived", "checkpoint", "model", "artifact"][self as usize]
    }
}

/// Data that was stored together.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lot {
    pub account: u32,
    /// The versions that need the lot, numbered as in [`VersionRead::source`]. Not kept for a run's
    /// own data.
    pub sources: Vec<u32>,
}

/// Bytes kept for a stretch of time.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holding {
    pub lot: u32,
    pub tier: u32,
    pub objects: Objects,
    pub from: Millis,
    /// When the bytes were deleted. `None` while they are still kept.
    pub until: Option<Millis>,
}

/// What was asked of a tier.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dealing {
    pub account: u32,
    pub tier: u32,
    pub time: Millis,
    pub deal: Deal,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Deal {
    Requests { counts: RequestCounts, read_bytes: u64, written_bytes: u64 },
    Thaw { objects: Objects, speed: String, days: u32 },
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RequestCounts {
    pub reads: u64,
    pub writes: u64,
    pub lists: u64,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct RunUsage {
    pub name: String,
    pub attempts: Vec<AttemptUsage>,
    /// The time and full size of everything that the run saved, which is what plain files would
    /// hold.
    pub plain: Vec<(Millis, u64)>,
}

impl RunUsage {
    /// The time that the run's attempts took together.
    pub fn wall_seconds(&self) -> f64 {
        self.attempts.iter().map(|attempt| attempt.wall().as_secs_f64()).sum()
    }
}

/// What one attempt used. In every field, `None` means unknown.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct AttemptUsage {
    /// The run's account for this attempt's owner.
    pub account: u32,
    pub from: Millis,
    /// Whether the attempt succeeded. If it is running or died, its figures stop at its last
    /// report.
    pub has_succeeded: Option<bool>,
    /// Whether the attempt continued the one before, rather than rolling back or starting fresh.
    pub is_restart: bool,
    pub nodes: u32,
    pub accelerators: Option<u32>,
    pub model: Option<String>,
    /// The hourly price of one accelerator, if the user gave it.
    #[serde(with = "rust_decimal::serde::str_option")]
    pub price: Option<Decimal>,
    /// The time before staging. An attempt is `lead`, `staging`, `job` and `drain`, in that order.
    pub lead: Duration,
    pub staging: Duration,
    pub job: Option<Duration>,
    pub drain: Option<Duration>,
    pub data_wait: Option<Duration>,
    pub data_storage_wait: Option<Duration>,
    pub checkpoint_wait: Option<Duration>,
    pub restore_wait: Option<Duration>,
    /// How much longer the saves would have taken, had they not been deferred.
    pub avoided_wait: Option<Duration>,
    pub readings: Vec<VersionRead>,
    pub fetched_bytes: u64,
    pub saves: StoredSaves,
}

/// What an attempt has read of one version.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct VersionRead {
    pub source: u32,
    pub size: u64,
    pub bytes: Option<u64>,
    /// The bytes staged, over all copies.
    pub staged_bytes: u64,
}

/// Totals for the checkpoints of an attempt that were stored.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoredSaves {
    pub count: u32,
    pub bytes: u64,
    /// How far into the job the last save was written.
    pub last: Duration,
    /// The lowest and highest step saved.
    pub steps: Option<(u64, u64)>,
}

impl StoredSaves {
    /// The mean number of steps between saves.
    pub fn steps_apart(&self) -> Option<u64> {
        let (least, most) = self.steps?;
        (most - least).checked_div(u64::from(self.count).checked_sub(1)?).filter(|steps| *steps > 0)
    }
}

impl Usage {
    pub fn account_of(&self, lot: u32) -> &Account {
        &self.accounts[self.lots[lot as usize].account as usize]
    }

    /// The name that an account's costs go under: its run's, or its own.
    pub fn payer_name<'a>(&'a self, account: &'a Account) -> &'a str {
        account.run.map_or(&account.name, |run| &self.runs[run as usize].name)
    }

    pub fn accounts_where(&self, is_chosen: impl Fn(&Account) -> bool) -> BTreeSet<u32> {
        (0..).zip(&self.accounts).filter(|(_, own)| is_chosen(own)).map(|(at, _)| at).collect()
    }

    /// For each tier, the bytes that a run or the whole pool held at each of some rising times.
    pub fn held_at(&self, times: &[Millis], run: Option<u32>) -> Vec<Vec<u64>> {
        let mut changes = vec![vec![0i128; times.len() + 1]; self.tiers.len()];
        let owner = |held: &Holding| self.account_of(held.lot).run;
        for held in self.holdings.iter().filter(|held| run.is_none() || owner(held) == run) {
            let place = |time: Millis| times.partition_point(|own| *own < time);
            let (own, bytes) = (&mut changes[held.tier as usize], i128::from(held.objects.bytes));
            own[place(held.from)] += bytes;
            own[held.until.map_or(times.len(), place)] -= bytes;
        }
        let levels = |changes: Vec<i128>| {
            let levels = changes.into_iter().take(times.len()).scan(0, |level, change| {
                *level += change;
                Some((*level).clamp(0, u64::MAX.into()) as u64)
            });
            levels.collect()
        };
        changes.into_iter().map(levels).collect()
    }
}

impl AttemptUsage {
    /// How long the attempt held its accelerators, as far as is known.
    pub fn wall(&self) -> Duration {
        let parts = [self.staging, self.job_or_least(), self.drain.unwrap_or_default()];
        parts.into_iter().fold(self.lead, Duration::saturating_add)
    }

    pub fn job_or_least(&self) -> Duration {
        self.job.unwrap_or_default().max(self.saves.last)
    }

    /// When the attempt ended. This is always after `from`, however short the attempt was.
    pub fn until(&self) -> Millis {
        self.from.saturating_add(self.wall().as_millis().try_into().unwrap_or(Millis::MAX).max(1))
    }
}
