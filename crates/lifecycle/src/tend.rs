//! A tidy of one run's own versions, which the run does as it goes. It lists nothing but what it frees.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::SignedDuration;
use tender_checkpoints::Stored;
use tender_pool::{Error, Held, Name, Pool, Progress, Result, Version, VersionId};

use crate::plan::PlanScope;
use crate::planning::plan_within;
use crate::{Done, Terms, TidyPlan, apply};

pub struct Tending {
    run: Name,
    /// Versions that turned out to be impossible to strip.
    whole: BTreeSet<VersionId>,
    /// The result of [`Pool::clock_lead`], asked for once, before anything is first done by age.
    clock_lead: Option<SignedDuration>,
    /// Whether deletes are allowed. Once one has been refused, versions are only moved to the
    /// trash.
    may_delete: bool,
}

impl Tending {
    pub fn new(run: Name) -> Self {
        Self { run, whole: BTreeSet::new(), clock_lead: None, may_delete: true }
    }

    /// Applies the rules to the run's versions. With nothing due, it writes nothing.
    pub fn tend(&mut self, pool: &Pool, progress: &Progress) -> Result<(TidyPlan, Done)> {
        let terms = Terms::in_force(pool).map_err(|cause| Error::Refused(cause.0))?;
        let now = pool.options().environment.now() - self.clock_lead.unwrap_or_default();
        let mut plan = plan_within(pool, terms, now, PlanScope::Run(&self.run, &self.whole))?;
        if !plan.is_empty() && plan.ages.is_read() && self.clock_lead.is_none() {
            self.clock_lead = Some(pool.clock_lead()?);
            return self.tend(pool, progress);
        }
        self.whole.extend(plan.kept_whole.iter().map(|(version, _)| version.id()));
        if !self.may_delete {
            (plan.expire, plan.unkept, plan.release, plan.rework) = Default::default();
        }
        let done = if plan.is_empty() { Done::default() } else { apply(pool, &plan, progress)? };
        self.may_delete &= !done.is_delete_refused;
        Ok((plan, done))
    }
}

/// Undeletes what a rule has pruned and a run's job has since named, and returns it. What a person
/// removed stays in the trash.
pub fn take_back(pool: &Pool, run: &Name) -> Result<Vec<Arc<Version>>> {
    let state = pool.state();
    let is_pruned = |held: &Held| held.trashed_in.is_some() && held.pruned_by.is_some();
    let mut own = state.names_within(run).flat_map(|(_, own)| own.versions.values());
    // A finished run's rules may take even what its newest checkpoint names.
    if state.has_succeeded(run) || !own.any(is_pruned) {
        return Ok(Vec::new());
    }
    let stored = Stored::of(&state, run);
    let wanted = stored.history(&state).wanted_back().into_iter();
    let wanted = wanted.map(|at| &stored.kept[at].version).filter(|version| {
        !version.is_stripped() && state.find(&version.name, version.number).is_some_and(is_pruned)
    });
    let wanted = BTreeMap::from_iter(wanted.map(|version| (version.id(), version.clone())));
    let wanted = Vec::from_iter(wanted.into_values());
    pool.undelete(&wanted).map(|()| wanted)
}
