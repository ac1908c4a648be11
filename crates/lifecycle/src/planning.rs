//! Making a plan for the whole pool, or for a part of it.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use tender_policy::{Rule, Spanned};
use tender_pool::{Pool, Result, State};

use crate::ages::Ages;
use crate::judge::{Judge, line_of};
use crate::plan::{PlanScope, TidyPlan};
use crate::{Figures, Terms, planner};

/// Plans a tidy of the whole pool, without writing. Ages run from the store's timestamps to `now`.
pub fn plan(pool: &Pool, terms: Terms, now: Timestamp) -> Result<TidyPlan> {
    plan_below(pool, terms, now, None)
}

/// Plans a tidy. With `start`, which ends in `/`, it covers only that name and those below it.
pub fn plan_below(
    pool: &Pool,
    terms: Terms,
    now: Timestamp,
    start: Option<&str>,
) -> Result<TidyPlan> {
    plan_within(pool, terms, now, start.map_or(PlanScope::Pool, PlanScope::Below))
}

/// A plan that is to be carried out. A clock that is fast would end the trash early, so ages run
/// only up to the store's own time.
pub fn plan_to_apply(pool: &Pool, terms: Terms, start: Option<&str>) -> Result<TidyPlan> {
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

/// A plan, with no figures, of the versions that some settings would prune, strip, trim and move.
pub fn preview(pool: &Pool, terms: Terms, now: Timestamp) -> Result<TidyPlan> {
    plan_within(pool, terms, now, PlanScope::Rules)
}

pub(crate) fn plan_within(
    pool: &Pool,
    terms: Terms,
    now: Timestamp,
    scope: PlanScope<'_>,
) -> Result<TidyPlan> {
    let state = pool.state();
    let ages = read_ages(pool, &state, &terms, scope, now)?;
    plan_at(pool, state, terms, ages, scope)
}

pub(crate) fn read_ages(
    pool: &Pool,
    state: &State,
    terms: &Terms,
    scope: PlanScope<'_>,
    now: Timestamp,
) -> Result<Ages> {
    Ages::read(pool, dated_entries(state, terms, scope).into_iter(), now)
}

pub(crate) fn plan_at(
    pool: &Pool,
    state: Arc<State>,
    terms: Terms,
    ages: Ages,
    scope: PlanScope<'_>,
) -> Result<TidyPlan> {
    let mut plan = TidyPlan {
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
    if matches!(scope, PlanScope::Rules) {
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
fn dated_entries(state: &State, terms: &Terms, scope: PlanScope<'_>) -> Vec<u64> {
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
            .filter(|(name, _)| !matches!(scope, PlanScope::Run(own, _) | PlanScope::Forecast(Some((own, _))) if own != *name));
        entries.extend(runs.map(|(_, run)| run.first_entry));
    }
    let has_tiers =
        terms.tariff.tiers().len() > 1 || !terms.tariff.home().price.minimum_duration.is_zero();
    match scope {
        PlanScope::Run(..) => {}
        PlanScope::Forecast(Some((_, shelves))) => {
            entries.extend(shelves.first().map(|first| first.0.lease.0).filter(|_| has_tiers))
        }
        PlanScope::Forecast(None) => entries.extend(has_tiers.then_some(1)),
        _ => entries.extend(state.leases.keys().map(|lease| lease.0).chain(has_tiers.then_some(1))),
    }
    entries
}
