//! How long each checkpoint stays, by the code that prunes real ones.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use jiff::{SignedDuration, Timestamp};
use tender_policy::{Candidate, Keep, Retention, Stay};

use crate::pace::Pace;
use crate::stays::{PlannedSave, Stays};
use crate::{HORIZON, floor, whole};

/// The most saves that are simulated. In a longer run, each stands for the saves since the one
/// before.
pub(crate) const SAVES_MAX: f64 = 1200.0;
/// 2026-04-01, the start of a month of 30 days.
pub(crate) const START_MILLIS: i64 = 20_544 * 86_400_000;
/// Of the oldest saves that stay for good, this many are still shown to the rule.
const SETTLED: usize = 4;

/// A cache of schedules. Playing one takes most of a plan's time, and most options and ranges leave
/// it the same.
#[derive(Default)]
pub(crate) struct Schedules(RefCell<HashMap<Played, Rc<Ends>>>);

/// All that a schedule depends on within one plan.
type Played = (bool, [u64; 3]);

/// For each save, the later saves at which it loses its optimizer state and its weights.
type Ends = Vec<[Option<usize>; 2]>;

impl Schedules {
    pub(crate) fn stays(&self, retention: &Retention, pace: &Pace, is_pooled: bool) -> Stays {
        if pace.count == 0.0 {
            return Stays::default();
        }
        // Plain files cannot be stripped.
        let retention = Retention {
            keep_optimizer: retention.keep_optimizer.clone().filter(|_| is_pooled),
            ..retention.clone()
        };
        let gap = pace.interval / pace.time.working_seconds * pace.time.wall_seconds;
        let count = pace.count.min(floor(HORIZON / gap)).max(1.0);
        let numbers = sampled(count);
        let time = |number: f64| (number * gap).min(pace.end());
        let rules = || retention.keep.iter().chain(&retention.keep_optimizer);
        let (is_timed, is_stepped) =
            (rules().any(Keep::needs_times), rules().any(Keep::needs_steps));
        let key =
            [count, if is_stepped { pace.steps } else { 0.0 }, if is_timed { gap } else { 0.0 }];
        let mut known = self.0.borrow_mut();
        let ends = known
            .entry((retention.keep_optimizer.is_some(), key.map(f64::to_bits)))
            .or_insert_with(|| {
                play(
                    &retention,
                    &Vec::from_iter(numbers.iter().map(|n| (whole(n * pace.steps), time(*n)))),
                )
                .into()
            });
        let spread = |rule: &Option<Keep>| {
            rule.as_ref().map_or((1.0, 0.0), |rule| rule.spread(pace.steps, gap))
        };
        let (weights, mut saves) = (spread(&retention.keep), Vec::new());
        let state = if retention.keep_optimizer.is_some() {
            spread(&retention.keep_optimizer)
        } else {
            weights
        };
        for (at, (&number, ends)) in numbers.iter().zip(ends.iter()).enumerate() {
            let [stripped, pruned] =
                ends.map(|end| end.map_or(f64::INFINITY, |end| time(numbers[end])));
            let own = PlannedSave { number, copies: 1.0, at: time(number), stripped, pruned };
            // The saves between two that are played are kept only by terms that keep many.
            let between = number - at.checked_sub(1).map_or(0.0, |before| numbers[before]) - 1.0;
            let lasting = (weights.0.max(state.0) * (between + 1.0) - 1.0).clamp(0.0, between);
            let stripped = own.at
                + if state.0 < weights.0 || lasting == 0.0 { state.1 } else { f64::INFINITY };
            let brief = PlannedSave {
                stripped: own.at + state.1,
                pruned: own.at + weights.1.max(state.1),
                ..own
            };
            let others = [
                PlannedSave { copies: lasting, stripped, pruned: f64::INFINITY, ..own },
                PlannedSave { copies: between - lasting, ..brief },
            ];
            saves.extend(others.into_iter().filter(|save| save.copies > 0.0).chain([own]));
        }
        Stays { saves, end: pace.end() }
    }
}

/// The numbers of the saves to simulate: evenly spaced, and closer at the start, where logarithmic
/// milestones are.
fn sampled(count: f64) -> Vec<f64> {
    let played = count.min(SAVES_MAX);
    let early = std::iter::successors(Some(1.0f64), |number| Some((number * 1.4).ceil()));
    let early = early.take_while(|number| *number < 5.0 * count / SAVES_MAX);
    let even = (1..=played as u64).map(|at| floor(at as f64 * count / played));
    let mut numbers = Vec::from_iter(early.chain(even));
    numbers.sort_by(f64::total_cmp);
    numbers.dedup();
    numbers
}

/// Applies the rules after each save, which comes as its step and its time.
fn play(retention: &Retention, saves: &[(u64, f64)]) -> Ends {
    let mut ends = vec![[None; 2]; saves.len()];
    if retention.keeps_all() {
        return ends;
    }
    // With no metric better than another, the earliest are the best, which keeps the most.
    let rules = retention.keep.iter().chain(&retention.keep_optimizer);
    let metrics =
        BTreeMap::from_iter(rules.flat_map(Keep::metrics).map(|name| (name.to_owned(), 0.0)));
    let (mut places, mut lineage) = (Vec::new(), Vec::<Candidate<'_>>::new());
    for (now, &(step, time)) in saves.iter().enumerate() {
        let saved = Timestamp::from_millisecond(START_MILLIS + (time * 1000.0).round() as i64)
            .unwrap_or_default();
        places.push(now);
        lineage.push(Candidate {
            step: Some(step),
            saved,
            is_resumable: true,
            metrics: Some(&metrics),
            ..Candidate::default()
        });
        for one in &mut lineage {
            one.age =
                SignedDuration::from_millis(saved.as_millisecond() - one.saved.as_millisecond());
        }
        let fates = retention.fates(&lineage, false);
        let is_settled = |(fate, one): &(&tender_policy::Fate, &Candidate<'_>)| {
            fate.weights == Some(Stay::Lasting)
                && (fate.optimizer == fate.weights || !one.is_resumable)
        };
        let forgotten =
            fates.iter().zip(&lineage).take_while(is_settled).count().saturating_sub(SETTLED);
        let mut kept = 0;
        for (at, fate) in fates.iter().enumerate().skip(forgotten) {
            let end = &mut ends[places[at]];
            *end = [
                end[0].or(fate.optimizer.is_none().then_some(now)),
                fate.weights.is_none().then_some(now),
            ];
            if fate.weights.is_some() {
                (places[kept], lineage[kept]) =
                    (places[at], Candidate { is_resumable: end[0].is_none(), ..lineage[at] });
                kept += 1;
            }
        }
        places.truncate(kept);
        lineage.truncate(kept);
    }
    ends
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pace::Time;

    /// Compares playing with the rule applied once, at the end, to every save.
    #[test]
    fn playing_keeps_what_the_rule_keeps() {
        for rule in [
            "all",
            "last=5,log",
            "last=20,every=1000,log",
            "within=2d,log",
            "daily,last=2",
            "hourly",
            "best=3:loss",
        ] {
            for count in [700.0, 9000.0] {
                let time = Time {
                    wall_seconds: 600.0 * count,
                    working_seconds: 600.0 * count,
                    ..Time::default()
                };
                let pace = Pace { time, count, interval: 600.0, steps: 500.0, ..Pace::default() };
                let retention = Retention { keep: rule.parse().ok(), ..Retention::default() };
                let planned: f64 = Schedules::default()
                    .stays(&retention, &pace, true)
                    .kept()
                    .map(|save| save.copies)
                    .sum();
                let metrics = BTreeMap::from([("loss".to_owned(), 0.0)]);
                let all = Vec::from_iter((1..=count as i64).map(|number| Candidate {
                    step: Some(500 * number as u64),
                    saved: Timestamp::from_millisecond(START_MILLIS + 600_000 * number).unwrap(),
                    age: SignedDuration::from_secs(600 * (count as i64 - number)),
                    is_resumable: true,
                    metrics: Some(&metrics),
                    ..Candidate::default()
                }));
                let kept = retention
                    .fates(&all, false)
                    .iter()
                    .filter(|fate| fate.weights.is_some())
                    .count() as f64;
                let slack = if count > SAVES_MAX { 0.05 * kept } else { 0.0 };
                assert!(
                    (planned - kept).abs() <= slack,
                    "{rule} of {count}: {planned}, not {kept}"
                );
            }
        }
    }
}
