//! What a tidy will do, for the whole pool or for a part of it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use tender_checkpoints::run_of_node_files;
use tender_policy::{Rule, Spanned};
use tender_pool::{
    Held, LeaseId, Name, OpenLease, Pool, Result, Rework, Shelf, ShelfId, State, Survey, Version,
    VersionId,
};

use crate::ages::Ages;
use crate::forecast::Share;
use crate::judge::{Judge, Verdict, line_of};
use crate::{Action, Figures, HeldBase, Terms, planner};

#[derive(Debug)]
pub struct Plan {
    /// What it was made from.
    pub(crate) state: Arc<State>,
    pub(crate) ages: Ages,
    pub(crate) damaged: BTreeSet<VersionId>,
    pub terms: Terms,
    /// Those that are declined too.
    pub actions: Vec<Action>,
    /// Leases whose writers have gone silent.
    pub close: Vec<Stale>,
    /// Versions to prune, strip or trim.
    pub(crate) sentenced: Vec<(Arc<Version>, Verdict)>,
    /// Those of them that do not stay in the trash.
    pub(crate) unkept: Vec<Arc<Version>>,
    /// Versions whose time in the trash is up.
    pub expire: Vec<Held>,
    /// Shelves that no version needs.
    pub(crate) release: Vec<Arc<Shelf>>,
    pub released: Figures,
    pub(crate) rework: Vec<Step>,
    pub compacted: Figures,
    /// The shelves with packs that should have parity and do not, and the count and size of those packs.
    pub(crate) unprotected: Vec<ShelfId>,
    pub without_parity: (u64, u64),
    /// For each tier that can be reached, its garbage, and the uploads and thawed copies that are due to go.
    pub surveys: BTreeMap<String, Survey>,
    /// Versions that a rule would strip, each with the reason that it cannot.
    pub kept_whole: Vec<(Arc<Version>, String)>,
    pub bases: Vec<HeldBase>,
    /// Where a rule cannot judge, and so keeps.
    pub doubts: Vec<String>,
    /// What is left alone because it cannot be read.
    pub warnings: Vec<String>,
}

#[derive(Debug)]
pub(crate) struct Step {
    pub(crate) rework: Rework,
    pub(crate) copied_bytes: u64,
    /// Whether any of it changes tiers.
    pub(crate) is_move: bool,
}

#[derive(Debug)]
pub struct Stale {
    pub id: LeaseId,
    pub lease: OpenLease,
    pub last_seen: Timestamp,
}

impl Plan {
    /// Of the actions that are not declined.
    pub fn total(&self) -> Figures {
        let mut total = Figures::default();
        self.actions
            .iter()
            .filter(|action| action.heading.declined.is_none())
            .for_each(|action| total.add(&action.figures));
        total
    }

    /// How many unfinished uploads it abandons, and how many thawed copies it deletes.
    pub fn leftovers(&self) -> (usize, usize) {
        let count = |of: fn(&Survey) -> usize| self.surveys.values().map(of).sum();
        (count(|survey| survey.unfinished.len()), count(|survey| survey.thawed.len()))
    }

    pub fn is_empty(&self) -> bool {
        let is_declined = |action: &Action| action.heading.declined.is_some();
        self.close.is_empty()
            && self.actions.iter().all(is_declined)
            && self.leftovers() == (0, 0)
            && self.unprotected.is_empty()
    }
}

/// How much of the pool a plan is for.
#[derive(Clone, Copy)]
pub(crate) enum Scope<'a> {
    Pool,
    /// The names that start with this text, and the shelves that they need.
    Below(&'a str),
    /// What the rules would do to its versions, with nothing listed or counted.
    Rules,
    /// A run's own versions, at home, but for some that are known to stay whole.
    Run(&'a Name, &'a BTreeSet<VersionId>),
    /// Figures for the pool or for one run's shelves, with nothing listed and every tier in reach. It is never applied.
    Forecast(Option<Share<'a>>),
}

impl Scope<'_> {
    pub(crate) fn has(self, version: &Version) -> bool {
        match self {
            // A removed run is kept under a name of its own beside the one that it had.
            Self::Below(start) => {
                let name = version.name.as_str();
                name.starts_with(start)
                    || start.strip_suffix('/') == Some(name)
                    || tender_pool::was_removed_as(name, start)
            }
            Self::Run(run, _) => {
                version.capture.as_ref().is_some_and(|capture| capture.run == *run)
                    || run_of_node_files(version) == Some(run.as_str())
            }
            Self::Forecast(Some((_, shelves))) => version
                .known_shelves()
                .is_none_or(|needed| needed.iter().any(|id| shelves.contains(id))),
            _ => true,
        }
    }
}

/// Only reads. Ages run from the store's timestamps to `now`.
pub fn plan(pool: &Pool, terms: Terms, now: Timestamp) -> Result<Plan> {
    plan_below(pool, terms, now, None)
}

/// With `start`, which ends in `/`, only for that name and those below it.
pub fn plan_below(pool: &Pool, terms: Terms, now: Timestamp, start: Option<&str>) -> Result<Plan> {
    plan_within(pool, terms, now, start.map_or(Scope::Pool, Scope::Below))
}

/// A plan that is to be carried out. A clock that is fast would end the trash early, so ages run
/// only up to the store's own time.
pub fn plan_to_apply(pool: &Pool, terms: Terms, start: Option<&str>) -> Result<Plan> {
    let now = pool.options().environment.now();
    let first = plan_below(pool, terms.clone(), now, start)?;
    if first.is_empty() {
        return Ok(first);
    }
    match pool.clock_lead()? {
        SignedDuration::ZERO => Ok(first),
        lead => plan_below(pool, terms, now - lead, start),
    }
}

/// The versions that some settings would prune, strip, trim and move. It has no figures.
pub fn preview(pool: &Pool, terms: Terms, now: Timestamp) -> Result<Plan> {
    plan_within(pool, terms, now, Scope::Rules)
}

pub(crate) fn plan_within(
    pool: &Pool,
    terms: Terms,
    now: Timestamp,
    scope: Scope<'_>,
) -> Result<Plan> {
    let state = pool.state();
    let ages = read_ages(pool, &state, &terms, scope, now)?;
    plan_at(pool, state, terms, ages, scope)
}

pub(crate) fn read_ages(
    pool: &Pool,
    state: &State,
    terms: &Terms,
    scope: Scope<'_>,
    now: Timestamp,
) -> Result<Ages> {
    Ages::read(pool, dated_entries(state, terms, scope).into_iter(), now)
}

pub(crate) fn plan_at(
    pool: &Pool,
    state: Arc<State>,
    terms: Terms,
    ages: Ages,
    scope: Scope<'_>,
) -> Result<Plan> {
    let mut plan = Plan {
        state: state.clone(),
        ages: Ages::default(),
        damaged: pool.marked_damaged(&state)?,
        terms: terms.clone(),
        actions: Vec::new(),
        close: Vec::new(),
        sentenced: Vec::new(),
        unkept: Vec::new(),
        expire: Vec::new(),
        release: Vec::new(),
        released: Figures::default(),
        rework: Vec::new(),
        compacted: Figures::default(),
        unprotected: Vec::new(),
        without_parity: (0, 0),
        surveys: BTreeMap::new(),
        kept_whole: Vec::new(),
        bases: Vec::new(),
        doubts: Vec::new(),
        warnings: Vec::new(),
    };
    let judge = Judge::new(&state, &terms, &ages).knowing(&plan.damaged);
    planner::fill(pool, &judge, scope, &mut plan)?;
    if matches!(scope, Scope::Rules) {
        let is_idle = |rule: &&Spanned<Rule>| {
            let mut named =
                state.names.iter().filter(|(name, _)| rule.as_ref().matches_name(name.as_str()));
            !named.any(|(_, history)| {
                history
                    .versions
                    .values()
                    .any(|held| rule.as_ref().matches_kind(held.version.kind.as_str()))
            })
        };
        let idle = terms.settings.rules.iter().filter(is_idle);
        plan.doubts.extend(idle.map(|rule| {
            terms.settings.fault(rule, "this rule matches nothing that is stored yet").0
        }));
    }
    plan.ages = ages;
    Ok(plan)
}

/// The entries whose times matter. Listing a long journal takes many requests, so a rule must ask for it.
fn dated_entries(state: &State, terms: &Terms, scope: Scope<'_>) -> Vec<u64> {
    let ages = Ages::default();
    let (judge, mut entries) = (Judge::new(state, terms, &ages), Vec::new());
    for (name, history) in &state.names {
        let mut asks = BTreeMap::new();
        for held in history.versions.values().filter(|held| scope.has(&held.version)) {
            let line = line_of(&held.version);
            let asks =
                *asks.entry(line).or_insert_with(|| judge.retention(name, line).needs_ages());
            entries.extend(held.trashed_in.into_iter().chain(asks.then_some(held.stored_in)));
        }
    }
    if terms.settings.rules().any(|rule| !rule.expire.is_empty()) {
        let runs = state
            .runs
            .iter()
            .filter(|(name, _)| !matches!(scope, Scope::Run(own, _) | Scope::Forecast(Some((own, _))) if own != *name));
        entries.extend(runs.map(|(_, run)| run.first_entry));
    }
    let has_tiers =
        terms.tariff.tiers().len() > 1 || !terms.tariff.home().price.minimum_duration.is_zero();
    match scope {
        Scope::Run(..) => {}
        Scope::Forecast(Some((_, shelves))) => {
            entries.extend(shelves.first().map(|first| first.0.lease.0).filter(|_| has_tiers))
        }
        Scope::Forecast(None) => entries.extend(has_tiers.then_some(1)),
        _ => entries.extend(state.leases.keys().map(|lease| lease.0).chain(has_tiers.then_some(1))),
    }
    entries
}
