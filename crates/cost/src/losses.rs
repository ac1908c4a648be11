//! Accelerator time that the last twelve months' runs lost to storage, and what would have kept it.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::{Accounts, AttemptUsage, Cause, Failures, Millis, Money, RunUsage, Waits};

const YEAR: Millis = 365 * 86_400_000;
/// A wait is worth naming from this share of a run, and from this many seconds.
const SHARE_MIN: f64 = 0.02;
const SECONDS_MIN: f64 = 1.0;
/// The share of a run that a remedy aims for, when a wait cannot be hidden.
const SHARE_LEFT: f64 = 0.01;
/// The fewest failures, of a run or of the pool, from which to measure their rate.
const FAILURES_MIN: u32 = 2;

#[derive(Debug, Clone, PartialEq)]
pub struct Loss {
    pub run: u32,
    pub waste: Waste,
    /// The seconds that the remedy would have saved.
    pub seconds: f64,
    pub usd: Option<Money>,
}

/// A way that a run lost time. Times are in seconds, and rates in bytes a second.
#[derive(Debug, Clone, PartialEq)]
pub enum Waste {
    /// A wait for storage. `rates` are the rate that the run had and the rate that it needed, if
    /// its bytes were counted.
    Stall {
        cause: Cause,
        seconds: f64,
        share: f64,
        speed_up: f64,
        rates: Option<[f64; 2]>,
    },
    SmallCache {
        size: u64,
        fetched: u64,
    },
    /// Saving too often or too seldom. `failures` is how many the failure rate was measured from;
    /// with none, the rate is a published one.
    Interval {
        stall: f64,
        every: f64,
        best: f64,
        best_steps: Option<u64>,
        between_failures: f64,
        failures: u32,
    },
}

impl Loss {
    /// Whether two losses are the same wait of the same run, so that their remedies save the same
    /// time.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.wait() == other.wait()
    }

    fn wait(&self) -> (u32, Cause) {
        let cause = match self.waste {
            Waste::Stall { cause, .. } => cause,
            Waste::SmallCache { .. } => Cause::Data,
            Waste::Interval { .. } => Cause::Checkpoint,
        };
        (self.run, cause)
    }
}

/// The sum of the best remedy for each wait.
pub fn without_overlap<'a>(losses: impl IntoIterator<Item = &'a Loss>) -> Money {
    let mut best = BTreeMap::<_, Money>::new();
    for loss in losses {
        let most = best.entry(loss.wait()).or_default();
        *most = loss.usd.unwrap_or_default().max(*most);
    }
    best.into_values().sum()
}

pub fn losses(accounts: &Accounts<'_>) -> Vec<Loss> {
    let is_recent =
        |run: &RunUsage| run.attempts.last().is_some_and(|last| last.until() > accounts.now - YEAR);
    let recent =
        Vec::from_iter((0u32..).zip(&accounts.usage.runs).filter(|(_, run)| is_recent(run)));
    let node_seconds = recent
        .iter()
        .map(|(_, run)| sum(run, |attempt| attempt.wall().as_secs_f64() * f64::from(attempt.nodes)))
        .sum();
    let pool = (node_seconds, recent.iter().map(|(_, run)| failures_of(run)).sum());
    let mut losses = Vec::new();
    for (number, run) in recent {
        let (waits, wall) = (Waits::of(run), run.wall_seconds());
        let compute = run
            .attempts
            .iter()
            .map(|attempt| accounts.price_of_time(attempt, attempt.wall()))
            .sum::<Option<Money>>();
        let stalls = Cause::ALL
            .into_iter()
            .filter_map(|cause| stall(run, cause, waits.on(cause).seconds()?, wall));
        let found = stalls.chain(small_cache(run, &waits)).chain(interval(run, &waits, pool));
        losses.extend(found.map(|(waste, seconds)| Loss {
            run: number,
            waste,
            seconds,
            usd: compute.map(|usd| usd.times(seconds / wall)),
        }));
    }
    losses
}

fn sum(run: &RunUsage, of: impl Fn(&AttemptUsage) -> f64) -> f64 {
    run.attempts.iter().map(of).sum()
}

/// How many attempts ended unintentionally, after some progress. A job that fails before its first
/// save more likely has a bug.
fn failures_of(run: &RunUsage) -> u32 {
    let has_failed = |pair: &&[AttemptUsage]| {
        pair[0].has_succeeded != Some(true) && pair[0].saves.count > 0 && pair[1].is_restart
    };
    run.attempts.windows(2).filter(has_failed).count() as u32
}

fn stall(run: &RunUsage, cause: Cause, seconds: f64, wall: f64) -> Option<(Waste, f64)> {
    if seconds < SECONDS_MIN || seconds < SHARE_MIN * wall {
        return None;
    }
    let (saves, saved) = (
        sum(run, |attempt| attempt.saves.count.into()),
        sum(run, |attempt| attempt.saves.bytes as f64),
    );
    let read = |of: fn(&crate::VersionRead) -> u64| {
        sum(run, |attempt| attempt.readings.iter().map(|reading| of(reading) as f64).sum())
    };
    let (each, attempts) = (saved / saves.max(1.0), run.attempts.len() as f64);
    let (bytes, took, left) = match cause {
        // Prefetch hides reads that keep up with the rest of the job.
        Cause::Data => {
            let job = sum(run, |attempt| attempt.job_or_least().as_secs_f64()).max(seconds);
            (read(|reading| reading.bytes.unwrap_or(0)), job, (job - seconds).max(SHARE_LEFT * job))
        }
        Cause::Checkpoint => (saved, seconds, SHARE_LEFT * wall),
        Cause::Restore => (each * (attempts - 1.0).max(1.0), seconds, SHARE_LEFT * wall),
        Cause::Staging => (read(|reading| reading.staged_bytes), seconds, SHARE_LEFT * wall),
        Cause::Drain => (each * attempts, seconds, SHARE_LEFT * wall),
        Cause::LostProgress => return None,
    };
    let rates = (bytes > 0.0).then(|| [bytes / took, bytes / left]);
    Some((
        Waste::Stall { cause, seconds, share: seconds / wall, speed_up: took / left, rates },
        took - left,
    ))
}

/// The time lost to a cache that is too small. With room for its inputs, no node fetches more than
/// their size in one attempt.
fn small_cache(run: &RunUsage, waits: &Waits) -> Option<(Waste, f64)> {
    let size = |attempt: &AttemptUsage| {
        attempt.readings.iter().map(|reading| reading.size).fold(0, u64::saturating_add)
    };
    let again = sum(run, |attempt| {
        (attempt.fetched_bytes as f64 - size(attempt) as f64 * f64::from(attempt.nodes)).max(0.0)
    });
    let fetched = sum(run, |attempt| attempt.fetched_bytes as f64);
    let waste =
        Waste::SmallCache { size: run.attempts.iter().map(size).max()?, fetched: fetched as u64 };
    (again > 0.2 * fetched)
        .then(|| (waste, waits.on(Cause::Data).seconds().unwrap_or(0.0) * again / fetched))
}

/// The time lost by saving too often or too seldom. `pool` is the node-seconds and the failures of
/// all runs.
fn interval(run: &RunUsage, waits: &Waits, pool: (f64, u32)) -> Option<(Waste, f64)> {
    let saves =
        Some(sum(run, |attempt| attempt.saves.count.into())).filter(|saves| *saves >= 3.0)?;
    let stall = waits.on(Cause::Checkpoint).seconds().filter(|seconds| *seconds > 0.0)? / saves;
    let every = Some(sum(run, |attempt| attempt.saves.last.as_secs_f64()) / saves - stall)
        .filter(|every| *every > 0.0)?;
    let (wall, nodes) = (run.wall_seconds(), f64::from(run.attempts.last()?.nodes.max(1)));
    let (between, failures) = match (failures_of(run), pool) {
        (own @ FAILURES_MIN.., _) => (wall / f64::from(own), own),
        (_, (seconds, all @ FAILURES_MIN..)) => (seconds / f64::from(all) / nodes, all),
        _ => (Failures::NODE_SECONDS / nodes, 0),
    };
    let restart = waits.on(Cause::Restore).time.unwrap_or(Duration::ZERO).as_secs_f64()
        / run.attempts.len() as f64;
    let model = Failures { between, restart };
    let best = model.best_interval(stall);
    let [now, then] = [every, best].map(|interval| 1.0 + model.overhead(stall, interval));
    let seconds = wall * (1.0 - then / now);
    let best_steps = run
        .attempts
        .iter()
        .rev()
        .find_map(|attempt| attempt.saves.steps_apart())
        .map(|steps| (steps as f64 * best / every).ceil() as u64);
    let is_far = !(0.5..=2.0).contains(&(every / best))
        && seconds >= SECONDS_MIN.max(SHARE_LEFT / 2.0 * wall);
    is_far.then_some((
        Waste::Interval { stall, every, best, best_steps, between_failures: between, failures },
        seconds,
    ))
}
