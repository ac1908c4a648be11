//! What is being spent on storage now, and where the month will end.

use std::collections::BTreeMap;
use std::ops::Range;

use jiff::SignedDuration;

use crate::period::timestamp;
use crate::{Accounts, Component, GroupBy, Millis, Money, Objects, Period, Row, Unit};

const DAY: Millis = 86_400_000;
/// How far back the forecast looks for the trend and the fees.
const RECENT: Millis = 14 * DAY;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Spending {
    pub spent: Money,
    /// The forecast for the whole period. It equals `spent` once the period is over.
    pub forecast: Money,
    /// The cost of 30 days at today's size, with the recent fees.
    pub per_month: Money,
}

impl std::ops::AddAssign for Spending {
    fn add_assign(&mut self, other: Self) {
        self.spent += other.spent;
        self.forecast += other.forecast;
        self.per_month += other.per_month;
    }
}

type ByTeam = BTreeMap<Option<String>, Money>;

impl Accounts<'_> {
    /// Each team's spending. The key `None` has what belongs to no team.
    ///
    /// The forecast takes what is held to go on growing or shrinking as it did over the last two
    /// weeks, and the fees to stay as they were. A pool's first day is its filling, and no trend.
    pub fn spending(&self, period: Period) -> BTreeMap<Option<String>, Spending> {
        use Component::*;
        let now = self.now;
        let then = (now - RECENT).max(self.first + DAY);
        let then = if now - then >= DAY { then } else { now };
        let spent = self.by_team(period.start()..period.end(), |_| true);
        let fees = [Requests, Retrieval, Egress, EarlyDeletion].map(Component::as_str);
        let fees = self.by_team(now - RECENT..now, |component| fees.contains(&component));
        let (at_now, at_then) = (self.daily_holding(now), self.daily_holding(then));
        let days = |millis: Millis| millis as f64 / DAY as f64;
        // From now until the start and the end of what is left of the period.
        let [from, until] = [period.start(), period.end()].map(|time| days((time - now).max(0)));
        let spending = |team: &Option<String>| {
            let [spent, fees, at_now, at_then] = [&spent, &fees, &at_now, &at_then]
                .map(|usd| usd.get(team).copied().unwrap_or_default());
            let growth = (at_now - at_then).times(1.0 / days(now - then).max(1.0));
            let holding =
                at_now.times(until - from) + growth.times((until * until - from * from) / 2.0);
            let fees = fees.times(1.0 / days((now - self.first).clamp(DAY, RECENT)));
            Spending {
                spent,
                forecast: spent + holding.max(Money::ZERO) + fees.times(until - from),
                per_month: (at_now + fees).times(30.0),
            }
        };
        let teams = [&spent, &fees, &at_now].into_iter().flat_map(BTreeMap::keys);
        teams.map(|team| (team.clone(), spending(team))).collect()
    }

    fn by_team(&self, span: Range<Millis>, is_counted: impl Fn(&str) -> bool) -> ByTeam {
        let mut teams = ByTeam::new();
        for Row { labels, usd, .. } in
            self.statement(span, &[GroupBy::Team, GroupBy::Component], None).rows
        {
            if labels[1].as_deref().is_some_and(&is_counted) {
                *teams.entry(labels[0].clone()).or_default() += usd;
            }
        }
        teams
    }

    /// What a day costs at today's prices, for what was held at some time. Each tier is priced whole,
    /// with its steps, its minimum and its fixed costs, and shared out by bytes.
    fn daily_holding(&self, time: Millis) -> ByTeam {
        let (rows, mut teams) = (
            self.statement(time - 1..time, &[GroupBy::Team, GroupBy::Tier], None).rows,
            ByTeam::new(),
        );
        let month = Period::around(self.now, Unit::Month);
        for tier in self.usage.tiers.iter().filter(|tier| self.prices.has_tier(tier, self.now)) {
            let own = || {
                rows.iter().filter(|row| row.labels[1].as_ref() == Some(tier) && row.held_bytes > 0)
            };
            let (priced, bytes) = (
                self.prices.tier(tier, self.now),
                own().map(|row| row.held_bytes as u64).sum::<u64>(),
            );
            let a_day = priced.price.months(SignedDuration::from_millis(DAY), timestamp(self.now));
            let fixed = Money::from(priced.throughput_per_month + priced.staff_per_month);
            let usd =
                Money::from(priced.price.per_month_in_steps(Objects { count: 0, bytes }) * a_day)
                    + fixed.times(DAY as f64 / (month.end() - month.start()) as f64);
            let shares =
                own().map(|row| (row.labels[0].clone(), row.held_bytes as f64 / bytes as f64));
            for (team, share) in shares.chain((bytes == 0).then_some((None, 1.0))) {
                *teams.entry(team).or_default() += usd.times(share);
            }
        }
        teams
    }
}
