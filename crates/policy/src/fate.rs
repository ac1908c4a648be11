//! What keep rules make of one lineage.
//!
//! Pruning what a rule lets go never changes what it keeps, so it gives the same result applied
//! after each checkpoint as applied once at the end.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};

use crate::keep::{Period, Term};
use crate::{Goal, Keep};

const FIRST_MILESTONE: u64 = 1000;

/// What a rule needs to know of a version.
#[derive(Debug, Clone, Copy, Default)]
pub struct Candidate<'a> {
    pub step: Option<u64>,
    pub saved: Timestamp,
    pub age: SignedDuration,
    pub is_resumable: bool,
    /// How many of the version's weights are NaN, and how many are NaN or infinite, if they could
    /// be read.
    pub nonfinite: Option<[u64; 2]>,
    pub metrics: Option<&'a BTreeMap<String, f64>>,
    /// For each metric that was measured before the version was saved, the step at which it was.
    pub metric_steps: Option<&'a BTreeMap<String, u64>>,
    /// Scores that were added later. They override the version's own metrics.
    pub scores: Option<&'a BTreeMap<String, f64>>,
    /// Whether the version is among the best across runs.
    pub is_winner: bool,
    /// Set if something outside the rule holds the whole version.
    pub pinned: Option<Stay>,
    /// Set if something outside the rule holds the version's weights.
    pub weights_pinned: Option<Stay>,
}

/// How long something that is kept can be expected to stay. The order is by length.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stay {
    For(SignedDuration),
    /// The version stays until a later one outdoes it, which may be never.
    Unknown,
    /// No later version can push this one out.
    Lasting,
}

/// How long a version's weights and optimizer state stay. `None` means that the part goes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Fate {
    pub weights: Option<Stay>,
    pub optimizer: Option<Stay>,
}

/// The rules for one lineage. Where a rule is absent, everything of that sort is kept.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Retention {
    pub keep: Option<Keep>,
    pub keep_optimizer: Option<Keep>,
    /// Whether the lineage's run has succeeded, so that nothing will resume from it.
    pub is_finished: bool,
    /// The metrics that an evaluator adds, each with how long a version waits for it.
    pub awaited: BTreeMap<String, SignedDuration>,
    /// The metrics that the same training has in other files, and that so are no typing mistake.
    /// Each is true if one of those files has optimizer state.
    pub scored_elsewhere: BTreeMap<String, bool>,
}

impl Retention {
    pub fn rules(&self) -> impl Iterator<Item = &Keep> {
        self.keep.iter().chain(&self.keep_optimizer)
    }

    pub fn keeps_all(&self) -> bool {
        self.rules().all(Keep::keeps_all)
    }

    pub fn needs_ages(&self) -> bool {
        self.rules().any(Keep::needs_ages) || !self.awaited.is_empty()
    }

    /// Whether even the lineage's newest version may go, because other runs have better ones.
    pub fn may_prune_newest(&self) -> bool {
        self.is_finished && self.keep.as_ref().is_some_and(|keep| keep.across().next().is_some())
    }

    /// Whether even the lineage's newest version may lose its optimizer state.
    pub fn may_strip_newest(&self) -> bool {
        let ends = |keep: &Keep| keep.0.contains(&Term::UntilFinished);
        self.is_finished && self.keep_optimizer.as_ref().is_some_and(ends)
    }

    /// How many consecutive versions are sure to be held together, whole.
    pub fn window(&self) -> usize {
        self.rules().map(Keep::window).min().unwrap_or(usize::MAX)
    }

    /// The fate of each of a lineage's versions, which come oldest first. While the lineage
    /// `is_growing`, its pace so far tells how long its last few will stay.
    pub fn fates(&self, lineage: &[Candidate<'_>], is_growing: bool) -> Vec<Fate> {
        let all: Vec<_> = lineage.iter().enumerate().collect();
        let resumable: Vec<_> = all.iter().filter(|(_, one)| one.is_resumable).copied().collect();
        let pace = match lineage {
            [.., before, newest] if is_growing => {
                Some(newest.saved.duration_since(before.saved).abs())
            }
            _ => None,
        };
        let mut whole = Stays(lineage.iter().map(|one| one.pinned).collect());
        let mut weights = Stays(lineage.iter().map(|one| one.weights_pinned).collect());
        let safeguarded = [&all, &resumable]
            .map(|among| [among.last(), last_finite(among, 0), last_finite(among, 1)]);
        let safeguarded = safeguarded.into_iter().flatten().flatten().map(|(at, _)| *at);
        if !self.may_prune_newest() {
            let part = if self.may_strip_newest() { &mut weights } else { &mut whole };
            part.keep(safeguarded, pace.map_or(Stay::Unknown, Stay::For));
        }
        weights.0.iter_mut().zip(&whole.0).for_each(|(own, whole)| *own = (*own).max(*whole));
        match &self.keep {
            Some(rule) => weights.apply(rule, (&all, Part::Weights), pace, self),
            None => weights.keep(0..lineage.len(), Stay::Lasting),
        }
        match &self.keep_optimizer {
            Some(rule) => whole.apply(rule, (&resumable, Part::Optimizer), pace, self),
            None => whole.0.clone_from(&weights.0),
        }
        let fate = |((one, weights), optimizer): ((&Candidate<'_>, Option<Stay>), Option<Stay>)| {
            let weights = weights.max(optimizer);
            Fate { weights, optimizer: if one.is_resumable { optimizer } else { weights } }
        };
        lineage.iter().zip(weights.0).zip(whole.0).map(fate).collect()
    }

    /// Why a rule keeps versions that it has no way to judge.
    pub fn doubt(&self, lineage: &[Candidate<'_>]) -> Option<String> {
        self.rules().flat_map(|rule| &rule.0).find_map(|term| match term {
            Term::Log | Term::Every(_) if lineage.iter().any(|one| one.step.is_none()) => {
                Some(format!("`{term}` keeps every version that has no step"))
            }
            Term::Best(count, Goal { metric, .. })
            | Term::BestAcross(count, Goal { metric, .. })
                if lineage.len() > *count
                    && !self.awaited.contains_key(metric)
                    && !self.scored_elsewhere.contains_key(metric)
                    && lineage.iter().all(|one| one.metric(metric).is_none()) =>
            {
                let known = lineage.last().and_then(|newest| newest.metrics).into_iter().flatten();
                let hint = crate::did_you_mean(metric, known.map(|(name, _)| name.as_str()));
                Some(format!("`{term}` keeps every version until one has that metric{hint}"))
            }
            _ => None,
        })
    }
}

impl Candidate<'_> {
    fn metric(&self, name: &str) -> Option<f64> {
        [self.scores, self.metrics].into_iter().flatten().find_map(|all| all.get(name)).copied()
    }

    /// The step at which a metric was measured.
    fn step_of(&self, metric: &str) -> Option<u64> {
        let is_added = self.scores.is_some_and(|scores| scores.contains_key(metric));
        let earlier = self.metric_steps.filter(|_| !is_added).and_then(|steps| steps.get(metric));
        earlier.copied().or(self.step)
    }
}

/// A candidate, and its place in the lineage.
type Placed<'a> = (usize, &'a Candidate<'a>);

/// The newest version that has not diverged. Some models hold infinities on purpose, in masks, so
/// this is the newest with the fewest by `nonfinite[count]`. Where weights cannot be read, it is
/// the newest that still had a finite loss.
fn last_finite<'a>(among: &'a [Placed<'a>], count: usize) -> Option<&'a Placed<'a>> {
    let counted = among.iter().rev().filter(|(_, one)| one.nonfinite.is_some());
    let has_loss = |(_, one): &&Placed<'_>| {
        one.metrics.is_some_and(|metrics| metrics.keys().any(|name| name.contains("loss")))
    };
    counted
        .min_by_key(|(_, one)| one.nonfinite.map(|counts| counts[count]))
        .or_else(|| among.iter().rfind(has_loss))
}

/// The places of the scored versions, best first. A framework repeats its last evaluation in later
/// saves, so only the first save with it counts.
fn best_first(among: &[Placed<'_>], goal: &Goal) -> impl Iterator<Item = usize> {
    let (mut scored, mut seen) = (Vec::new(), BTreeSet::new());
    for (at, one) in among {
        let Some(value) = one.metric(&goal.metric) else { continue };
        if one.step_of(&goal.metric).is_none_or(|step| seen.insert((step, value.to_bits()))) {
            scored.push((goal.cost(value), *at));
        }
    }
    scored.sort_by(|a, b| a.0.total_cmp(&b.0));
    scored.into_iter().map(|(_, at)| at)
}

/// What a rule decides about.
#[derive(Clone, Copy, PartialEq)]
enum Part {
    Weights,
    Optimizer,
}

struct Stays(Vec<Option<Stay>>);

impl Stays {
    fn keep(&mut self, places: impl IntoIterator<Item = usize>, stay: Stay) {
        places.into_iter().for_each(|at| self.0[at] = self.0[at].max(Some(stay)));
    }

    fn apply(
        &mut self,
        rule: &Keep,
        (among, part): (&[Placed<'_>], Part),
        pace: Option<SignedDuration>,
        retention: &Retention,
    ) {
        let places = || among.iter().map(|(at, _)| *at);
        for term in &rule.0 {
            match term {
                Term::All => self.keep(places(), Stay::Lasting),
                Term::Last(count) => {
                    for (later, at) in places().rev().take(*count).enumerate() {
                        let saves = i32::try_from(count - later).unwrap_or(i32::MAX);
                        self.keep(
                            [at],
                            pace.map_or(Stay::Unknown, |pace| {
                                Stay::For(pace.saturating_mul(saves))
                            }),
                        );
                    }
                }
                Term::Log => self.first_in_each_span(among, milestone),
                Term::Every(steps) => self.first_in_each_span(among, |step| step / steps),
                Term::Per(period, count) => {
                    let last: BTreeMap<_, _> =
                        among.iter().map(|(at, one)| (period.number(one.saved), *at)).collect();
                    for (later, &at) in
                        last.values().rev().take(count.unwrap_or(usize::MAX)).enumerate()
                    {
                        let is_settled = later > 0 && count.is_none();
                        self.keep([at], if is_settled { Stay::Lasting } else { Stay::Unknown });
                    }
                }
                Term::Best(count, goal) => {
                    self.keep(best_first(among, goal).take(*count), Stay::Unknown);
                    self.unscored((among, part), goal, retention);
                }
                Term::BestAcross(_, goal) => {
                    let winners = among.iter().filter(|(_, one)| one.is_winner);
                    self.keep(winners.map(|(at, _)| *at), Stay::Unknown);
                    self.unscored((among, part), goal, retention);
                }
                Term::UntilFinished => {}
                Term::Within(age) => {
                    for (at, one) in among.iter().filter(|(_, one)| one.age < *age) {
                        self.keep([*at], Stay::For(age.saturating_sub(one.age)));
                    }
                }
            }
        }
    }

    /// Keeps the versions that lack a metric while none has it, and until their evaluator has had
    /// its time.
    fn unscored(
        &mut self,
        (among, part): (&[Placed<'_>], Part),
        goal: &Goal,
        retention: &Retention,
    ) {
        let elsewhere = retention.scored_elsewhere.get(&goal.metric);
        let is_unheard_of = elsewhere.is_none_or(|has_state| part == Part::Optimizer && !has_state)
            && among.iter().all(|(_, one)| one.metric(&goal.metric).is_none());
        if is_unheard_of {
            self.keep(among.iter().map(|(at, _)| *at), Stay::Unknown);
        } else if let Some(wait) = retention.awaited.get(&goal.metric) {
            let waits = |one: &Candidate<'_>| {
                let has_own =
                    one.metric(&goal.metric).is_some() && one.step_of(&goal.metric) == one.step;
                !has_own && one.age < *wait
            };
            self.keep(among.iter().filter(|(_, one)| waits(one)).map(|(at, _)| *at), Stay::Unknown);
        }
    }

    /// Keeps the lowest step in each span but the one numbered 0, since saves need not fall on a
    /// round step.
    fn first_in_each_span(&mut self, among: &[Placed<'_>], span_of: impl Fn(u64) -> u64) {
        let mut first = BTreeMap::new();
        for &(at, one) in among {
            match one.step {
                None => self.keep([at], Stay::Lasting),
                Some(step) => {
                    let kept = first.entry(span_of(step)).or_insert((step, at));
                    *kept = if step <= kept.0 { (step, at) } else { *kept };
                }
            }
        }
        self.keep(first.range(1..).map(|(_, (_, at))| *at), Stay::Lasting);
    }
}

/// The greatest of 1, 2 and 5 times a power of ten that a step has reached, or 0 before the first.
fn milestone(step: u64) -> u64 {
    if step < FIRST_MILESTONE {
        return 0;
    }
    let power = 10u64.pow(step.ilog10());
    power * [5, 2].into_iter().find(|&digit| step / power >= digit).unwrap_or(1)
}

impl Period {
    /// The number of the period that `time` is in, in UTC. Weeks start on Monday, and 1970 began on
    /// a Thursday.
    fn number(self, time: Timestamp) -> i64 {
        let hour = time.as_second().div_euclid(3600);
        match self {
            Self::Hour => hour,
            Self::Day => hour.div_euclid(24),
            Self::Week => (hour.div_euclid(24) + 3).div_euclid(7),
            Self::Month => {
                let date = jiff::tz::Offset::UTC.to_datetime(time);
                i64::from(date.year()) * 12 + i64::from(date.month())
            }
        }
    }
}
