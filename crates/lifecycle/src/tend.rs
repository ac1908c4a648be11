//! A tidy of one run's own versions, which the run does as it goes. It lists nothing but what it frees.

use std::collections::BTreeSet;

use tender_pool::{Error, Name, Pool, Progress, Result, VersionId};

use crate::plan::{Scope, plan_within};
use crate::{Done, Plan, Terms, apply};

pub struct Tending {
    run: Name,
    /// Versions that have been found not to strip.
    whole: BTreeSet<VersionId>,
}

impl Tending {
    pub fn new(run: Name) -> Self {
        Self { run, whole: BTreeSet::new() }
    }

    /// With nothing due, it writes nothing.
    pub fn tend(&mut self, pool: &Pool, progress: &Progress) -> Result<(Plan, Done)> {
        let terms = Terms::in_force(pool).map_err(|cause| Error::Refused(cause.0))?;
        let plan = plan_within(
            pool,
            terms,
            pool.options().environment.now(),
            Scope::Run(&self.run, &self.whole),
        )?;
        self.whole.extend(plan.kept_whole.iter().map(|(version, _)| version.id()));
        let done = if plan.is_empty() { Done::default() } else { apply(pool, &plan, progress)? };
        Ok((plan, done))
    }
}
