//! Budgets in size and in dollars, as warnings and as JSON.

use serde_json::{Value, json};
use tender_lifecycle::{MonthlySpend, Overrun, overruns};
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

/// Warns of exceeded budgets after a version is stored under `name`. A budget never makes storing
/// fail.
pub fn check_budgets(pool: &Pool, name: &Name) {
    let settings = Settings::parse(&pool.state().settings).unwrap_or_default();
    warn_of_budgets(pool, &overruns(pool, &settings, Some(name)).unwrap_or_default());
}

/// A warning about a month's spending. `None` if it is within its budget, and will stay so.
pub fn overspend(own: &MonthlySpend) -> Option<String> {
    let MonthlySpend { team, month, budget, spending } = own;
    let who = team.as_ref().map_or("the pool".into(), |team| format!("the team {team}"));
    let [budget, spent, forecast] =
        [(*budget)?, spending.spent, spending.forecast].map(units::money);
    if own.is_over() {
        return Some(format!("{who} has spent {spent} in {month}, over its budget of {budget}"));
    }
    own.will_be_over().then(|| {
        format!("{who} is on course to spend {forecast} in {month}, over its budget of {budget}")
    })
}

pub fn budget_json(own: &MonthlySpend) -> Value {
    json!({
        "team": own.team,
        "month": own.month.to_string(),
        "budget_usd": crate::bills::number(own.budget),
        "spent_usd": own.spending.spent.as_f64(),
        "forecast_usd": own.spending.forecast.as_f64(),
        "over": own.is_over(),
        "forecast_over": own.will_be_over(),
    })
}
