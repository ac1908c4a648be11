//! The pool's charges over some time, summed by any keys, and one period against another.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use foldhash::{HashMap, HashMapExt};

use crate::charge::Charge;
use crate::{Accounts, Basis, Component, Millis, Money, Period, Stuff, Unit};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum GroupBy {
    Time(Unit),
    /// The run that pays. A charge with no run is unallocated.
    Run,
    /// The payer's name, up to its first `/`.
    Project,
    Owner,
    /// The payer's team, according to the settings.
    Team,
    /// The name of the data.
    Name,
    Kind,
    Tier,
    Component,
}

impl GroupBy {
    pub const ALL: [Self; 12] = [
        Self::Time(Unit::Day),
        Self::Time(Unit::Month),
        Self::Time(Unit::Quarter),
        Self::Time(Unit::Year),
        Self::Run,
        Self::Project,
        Self::Owner,
        Self::Team,
        Self::Name,
        Self::Kind,
        Self::Tier,
        Self::Component,
    ];

    /// Whether this key says who pays, so that a charge without it is unallocated.
    pub fn is_payer(self) -> bool {
        matches!(self, Self::Run | Self::Project | Self::Owner | Self::Team)
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Time(unit) => ["day", "month", "quarter", "year"][unit as usize],
            Self::Run => "run",
            Self::Project => "project",
            Self::Owner => "owner",
            Self::Team => "team",
            Self::Name => "name",
            Self::Kind => "kind",
            Self::Tier => "tier",
            Self::Component => "component",
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Row {
    /// One label for each key. `None` where the key does not apply.
    pub labels: Vec<Option<String>>,
    pub span: Range<Millis>,
    pub usd: Money,
    /// The cost of idle accelerators, kept apart since it is in the compute bill. `None` if no wait
    /// of known price falls here.
    pub idle_usd: Option<Money>,
    /// How well `usd` is known.
    pub basis: Basis,
    pub byte_millis: i128,
    /// The bytes held at the end of the span.
    pub held_bytes: i128,
    pub requests: i128,
    pub read_bytes: i128,
    pub egress_bytes: i128,
}

impl Row {
    fn of(Charge { component, usd, quantity, held, basis, .. }: Charge) -> Self {
        let only = |is_it| if is_it { quantity } else { 0 };
        match component {
            Component::IdleAccelerators => Self { idle_usd: Some(usd), ..Self::default() },
            _ => Self {
                usd,
                basis,
                byte_millis: only(component.is_capacity()),
                held_bytes: held,
                requests: only(component == Component::Requests),
                read_bytes: only(component == Component::Retrieval),
                egress_bytes: only(component == Component::Egress),
                ..Self::default()
            },
        }
    }

    fn add(&mut self, other: &Self) {
        self.usd += other.usd;
        self.idle_usd = self.idle_usd.into_iter().chain(other.idle_usd).reduce(|a, b| a + b);
        self.basis = self.basis.max(other.basis);
        self.byte_millis = self.byte_millis.saturating_add(other.byte_millis);
        self.held_bytes += if other.span.end == self.span.end { other.held_bytes } else { 0 };
        self.requests += other.requests;
        self.read_bytes += other.read_bytes;
        self.egress_bytes += other.egress_bytes;
    }

    pub fn mean_bytes(&self) -> u64 {
        (self.byte_millis / i128::from((self.span.end - self.span.start).max(1)))
            .clamp(0, u64::MAX.into()) as u64
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Statement {
    pub keys: Vec<GroupBy>,
    /// The rows, by time and then most expensive first.
    pub rows: Vec<Row>,
    pub total: Row,
    /// The total of the rows with no payer under the first key that names payers. With no such key,
    /// the total that belongs to no run.
    pub unallocated: Money,
    pub tiers: BTreeSet<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Comparison {
    pub before: Statement,
    pub after: Statement,
    /// The changes, greatest first.
    pub shifts: Vec<Shift>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Shift {
    pub labels: Vec<Option<String>>,
    pub before: Money,
    pub after: Money,
    /// The part of the change that new prices made. The rest is use.
    pub by_price: Money,
}

impl<'a> Accounts<'a> {
    /// A statement of what `payers` paid for, or of everything. The span is cut to the time that
    /// has records.
    pub fn statement(
        &self,
        span: Range<Millis>,
        keys: &[GroupBy],
        payers: Option<&BTreeSet<u32>>,
    ) -> Statement {
        let from = span.start.max(self.first);
        let until = span.end.min(self.now).max(from);
        let unit = keys
            .iter()
            .filter_map(|key| if let GroupBy::Time(unit) = key { Some(*unit) } else { None })
            .min();
        let between = unit.into_iter().flat_map(|unit| Period::starts(from, until, unit));
        let edges = Vec::from_iter([from].into_iter().chain(between).chain([until]));
        let (mut sums, mut places) = (Vec::<(usize, Charge, Row)>::new(), HashMap::new());
        let (mut unallocated, mut tiers, mut last) = (Money::ZERO, BTreeSet::new(), None);
        let (mut subjects, mut labels) = (HashMap::new(), Vec::new());
        let by_component = keys.contains(&GroupBy::Component);
        self.charges(&edges, &mut |charge| {
            let is_chosen =
                |payers: &BTreeSet<u32>| charge.payer.is_some_and(|payer| payers.contains(&payer));
            if from == until || !payers.is_none_or(is_chosen) {
                return;
            }
            if self.run_of(charge.payer).is_none() {
                unallocated += charge.usd;
            }
            // Charges come in long runs about one subject, and finding its labels is the slow part.
            let about = (
                charge.account,
                charge.payer,
                charge.kind,
                charge.tier,
                by_component.then_some(charge.component),
            );
            let subject = last.filter(|(was, _)| *was == about).map_or_else(
                || {
                    tiers.extend(charge.tier.and_then(|tier| self.usage.tiers.get(tier as usize)));
                    labels.clear();
                    labels.extend(keys.iter().map(|key| self.label(&charge, *key)));
                    subjects.get(&labels).copied().unwrap_or_else(|| {
                        subjects.insert(labels.clone(), subjects.len());
                        subjects.len() - 1
                    })
                },
                |(_, subject)| subject,
            );
            last = Some((about, subject));
            let place = *places.entry((subject, charge.span)).or_insert_with(|| {
                sums.push((charge.span, charge, Row::default()));
                sums.len() - 1
            });
            sums[place].2.add(&Row::of(charge));
        });
        let finish = |(span, charge, row): (usize, Charge, Row)| {
            let label = |key: &GroupBy| match key {
                GroupBy::Time(unit) => Some(Period::around(edges[span], *unit).to_string()),
                _ => self.label(&charge, *key).map(Into::into),
            };
            Row {
                labels: keys.iter().map(label).collect(),
                span: edges[span]..edges[span + 1],
                ..row
            }
        };
        let mut rows = Vec::from_iter(sums.into_iter().map(finish));
        let mut total = Row { span: from..until, ..Row::default() };
        rows.iter().for_each(|row| total.add(row));
        if let Some(at) = keys.iter().position(|key| key.is_payer()) {
            unallocated =
                rows.iter().filter(|row| row.labels[at].is_none()).map(|row| row.usd).sum();
        }
        rows.sort_unstable_by(|a, b| {
            (a.span.start, b.usd, &a.labels).cmp(&(b.span.start, a.usd, &b.labels))
        });
        Statement {
            keys: keys.into(),
            rows,
            total,
            unallocated,
            tiers: tiers.into_iter().cloned().collect(),
        }
    }

    fn label(&self, charge: &Charge, key: GroupBy) -> Option<&'a str> {
        let account = |account: Option<u32>| {
            Some(&self.usage.accounts[account? as usize]).filter(|account| !account.name.is_empty())
        };
        let run = || Some(self.usage.runs[self.run_of(charge.payer)? as usize].name.as_str());
        match key {
            GroupBy::Time(_) => None,
            GroupBy::Run => run(),
            GroupBy::Project => {
                run().or(account(charge.payer).map(|payer| payer.name.as_str()))?.split('/').next()
            }
            GroupBy::Owner => Some(&account(charge.payer)?.owner),
            GroupBy::Team => self.teams.get(charge.payer? as usize)?.as_deref(),
            GroupBy::Name => Some(&account(charge.account)?.name),
            GroupBy::Kind => charge.kind.map(Stuff::as_str),
            GroupBy::Tier => Some(self.tier_name(charge.tier?)),
            GroupBy::Component => Some(charge.component.as_str()),
        }
    }

    /// Compares a period with the one before it. No key may be a time.
    pub fn comparison(
        &self,
        period: Period,
        keys: &[GroupBy],
        payers: Option<&BTreeSet<u32>>,
    ) -> Comparison {
        let of = |accounts: &Accounts<'_>, period: Period| {
            accounts.statement(period.start()..period.end(), keys, payers)
        };
        let (before, after) = (of(self, period.previous()), of(self, period));
        let old_prices = self.prices.frozen_at(period.previous().start());
        let mut old = Accounts::new(self.usage, &old_prices, self.now);
        old.teams = self.teams;
        let (before_at_old, after_at_old) = (of(&old, period.previous()), of(&old, period));
        let mut sums = BTreeMap::<_, [Money; 4]>::new();
        for (at, statement) in
            [&before, &after, &before_at_old, &after_at_old].into_iter().enumerate()
        {
            statement
                .rows
                .iter()
                .for_each(|row| sums.entry(&row.labels).or_default()[at] += row.usd);
        }
        let shift =
            |(labels, [before, after, old_before, old_after]): (&Vec<_>, [Money; 4])| Shift {
                labels: labels.clone(),
                before,
                after,
                by_price: (after - old_after) - (before - old_before),
            };
        let mut shifts = Vec::from_iter(
            sums.into_iter().filter(|(_, sums)| *sums != [Money::ZERO; 4]).map(shift),
        );
        shifts.sort_by_key(|shift| Reverse((shift.after - shift.before).0.unsigned_abs()));
        Comparison { before, after, shifts }
    }
}
