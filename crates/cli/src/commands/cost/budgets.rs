//! Budgets in dollars, beside the month's spend and its forecast.

use anyhow::{Result, bail};
use serde_json::json;
use tender_client::budgets::{budget_json, over_budget, overspend};
use tender_cost::{Money, Period, Unit};
use tender_lifecycle::{Books, MonthlySpend, overruns};

use crate::commands::{Overspent, Usage};
use crate::terminal::{self, TextTable, pretty, units};

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Check {
    /// Fail if the month is on course to end over a budget
    Forecast,
    /// Fail only once a budget is spent
    Spent,
}

/// The budgets for `period` if it is a month, or else for this month.
pub(crate) fn of(
    books: &Books<'_>,
    period: Option<Period>,
    team: Option<&str>,
) -> Vec<MonthlySpend> {
    let month = period.filter(|period| period.unit() == Unit::Month);
    let mut budgets = books.budgets(month.unwrap_or(books.this_month()));
    budgets.retain(|own| team.is_none_or(|team| own.team.as_deref() == Some(team.trim())));
    budgets
}

pub(crate) fn table(budgets: &[MonthlySpend]) -> TextTable {
    let month = budgets.first().map(|first| first.month.to_string()).unwrap_or_default();
    let title = format!("BUDGETS FOR {month}");
    let mut table = TextTable::new([&*title, ">BUDGET", ">SPENT", ">FORECAST", ""]);
    for own in budgets {
        let MonthlySpend { team, budget, spending, .. } = own;
        let state = if own.is_over() {
            "over budget"
        } else if own.will_be_over() {
            "on course to go over"
        } else {
            ""
        };
        let amounts = [budget.unwrap_or(Money::ZERO), spending.spent, spending.forecast];
        let name = team.clone().unwrap_or("(the whole pool)".into());
        table.row([name].into_iter().chain(amounts.map(units::money)).chain([state.into()]));
    }
    table
}

pub(super) fn check(
    books: &Books<'_>,
    (period, team): (Option<Period>, Option<&str>),
    check: Check,
    as_json: bool,
) -> Result<()> {
    if period.is_some_and(|period| period.unit() != Unit::Month) {
        return Err(
            Usage("a budget is for a month; give --period one, such as 2026-11".into()).into()
        );
    }
    let (settings, budgets) = (&books.terms.settings, of(books, period, team));
    let has_sizes = team.is_none() && period.is_none() && !settings.budgets.is_empty();
    if budgets.is_empty() && !has_sizes {
        bail!(
            "there is no budget to check; add budget = 5000 to [pool] or [team.NAME] in the settings"
        );
    }
    let sizes = if has_sizes { overruns(books.pool, settings, None)? } else { Vec::new() };
    let fails = |own: &&MonthlySpend| {
        if check == Check::Spent { own.is_over() } else { own.will_be_over() }
    };
    let faults =
        budgets.iter().filter(fails).filter_map(overspend).chain(sizes.iter().map(over_budget));
    let faults = Vec::from_iter(faults);
    if as_json {
        let budgets = Vec::from_iter(budgets.iter().map(budget_json));
        terminal::print(&pretty(
            &json!({"ok": faults.is_empty(), "budgets": budgets, "over_size": sizes}),
        )?)?;
    } else if !budgets.is_empty() {
        terminal::print(&table(&budgets).to_string())?;
    }
    if faults.is_empty() { Ok(()) } else { Err(Overspent(faults.join("; ")).into()) }
}
