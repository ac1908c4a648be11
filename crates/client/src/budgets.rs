//! Warnings about size budgets.

use tender_lifecycle::{Overrun, overruns};
use tender_policy::Settings;
use tender_pool::{Name, Pool};

use crate::units;

pub fn over_budget(Overrun { prefix, budget_bytes, stored_bytes }: &Overrun) -> String {
    let [stored, budget] = [*stored_bytes, *budget_bytes].map(units::bytes);
    format!("names that start with {prefix:?} take about {stored}, over their budget of {budget}")
}

pub fn warn_of_budgets(pool: &Pool, overruns: &[Overrun]) {
    overruns.iter().for_each(|overrun| pool.warn(&over_budget(overrun)));
}

/// After a version is stored under a name. A budget never makes that fail.
pub fn check_budgets(pool: &Pool, name: &Name) {
    let settings = Settings::parse(&pool.state().settings).unwrap_or_default();
    warn_of_budgets(pool, &overruns(pool, &settings, Some(name)).unwrap_or_default());
}
