//! Budgets in dollars, beside what has been spent.

use tender_cost::{Money, Period, Spending};

use crate::Books;

/// One month's spending by a team, or by the whole pool.
#[derive(Debug, Clone, PartialEq)]
pub struct MonthlySpend {
    /// The team. `None` means the whole pool.
    pub team: Option<String>,
    pub month: Period,
    pub budget: Option<Money>,
    pub spending: Spending,
}

impl MonthlySpend {
    pub fn is_over(&self) -> bool {
        self.budget.is_some_and(|budget| self.spending.spent > budget)
    }

    /// Whether the forecast exceeds the budget. This is also true once the budget is already
    /// exceeded.
    pub fn will_be_over(&self) -> bool {
        self.budget.is_some_and(|budget| self.spending.forecast > budget)
    }
}

impl Books<'_> {
    /// The month's spending of the whole pool, and then of each team.
    pub fn monthly_spend(&self, month: Period) -> Vec<MonthlySpend> {
        let (settings, by_team) = (&self.terms.settings, self.accounts().spending(month));
        let mut all = Spending::default();
        by_team.values().for_each(|own| all += *own);
        let teams = settings.teams.all().into_iter().map(|(name, team)| {
            let name = Some(name.to_owned());
            (by_team.get(&name).copied().unwrap_or_default(), name, &team.budget)
        });
        let rows = [(all, None, &settings.pool.budget)].into_iter().chain(teams);
        rows.map(|(spending, team, budget)| {
            let budget = budget.for_month(&month.to_string()).map(Money::from);
            MonthlySpend { team, month, budget, spending }
        })
        .collect()
    }

    /// The spending of the pool and the teams that have a budget for the month.
    pub fn budgets(&self, month: Period) -> Vec<MonthlySpend> {
        if !self.terms.settings.has_dollar_budget() {
            return Vec::new();
        }
        self.monthly_spend(month).into_iter().filter(|own| own.budget.is_some()).collect()
    }
}
