//! A pool's whole history of use and of prices, with what its rules will do next.

use std::collections::BTreeSet;

use jiff::Timestamp;
use tender_cost::{Account, Accounts, Bill, Period, Prices, Unit};
use tender_ledger::Ledger;
use tender_policy::{Retention, Settings};
use tender_pool::{Error, Kind, Name, Pool, Result};

use crate::Terms;
use crate::ages::Ages;
use crate::forecast::{Forecast, forecast};
use crate::judge::Judge;

pub struct Books<'a> {
    pub pool: &'a Pool,
    pub ledger: Ledger,
    pub prices: Prices,
    pub terms: Terms,
    pub now: Timestamp,
    /// Each account's team.
    teams: Vec<Option<String>>,
}

impl<'a> Books<'a> {
    pub fn open(pool: &'a Pool) -> Result<Self> {
        let refused = |cause: tender_policy::Invalid| Error::Refused(cause.0);
        let (terms, ledger) = (Terms::in_force(pool).map_err(refused)?, Ledger::read(pool)?);
        let mut prices =
            Prices::new(Terms::new(pool, Settings::default()).map_err(refused)?.tariff);
        for (applied, text) in &ledger.settings {
            match Settings::parse(text).and_then(|settings| Terms::new(pool, settings)) {
                Ok(then) => prices.change(*applied, &then.settings, then.tariff),
                Err(cause) => pool.warn(&format!(
                    "some earlier settings cannot be read, so the prices before them go on: {cause}"
                )),
            }
        }
        let usage = &ledger.usage;
        let team_of = |account: &Account| {
            terms.settings.teams.of(usage.payer_name(account), &account.owner).map(String::from)
        };
        let teams = usage.accounts.iter().map(team_of).collect();
        Ok(Self { pool, ledger, prices, terms, now: pool.options().environment.now(), teams })
    }

    pub fn accounts(&self) -> Accounts<'_> {
        let mut accounts =
            Accounts::new(&self.ledger.usage, &self.prices, self.now.as_millisecond());
        accounts.teams = &self.teams;
        accounts
    }

    pub fn this_month(&self) -> Period {
        Period::around(self.now.as_millisecond(), Unit::Month)
    }

    pub fn accounts_of_team(&self, typed: &str) -> Result<BTreeSet<u32>> {
        let team =
            self.terms.settings.teams.named(typed).map_err(|cause| Error::Refused(cause.0))?;
        let accounts = (0..).zip(&self.teams);
        Ok(accounts.filter(|(_, own)| own.as_deref() == Some(team)).map(|(at, _)| at).collect())
    }

    pub fn accounts_of_runs(&self, runs: &[u32]) -> BTreeSet<u32> {
        let runs = BTreeSet::from_iter(runs);
        self.ledger
            .usage
            .accounts_where(|account| account.run.is_some_and(|run| runs.contains(&run)))
    }

    /// The accounts of a run, or else of all the runs and data that a prefix stands for, as in
    /// [`Self::runs`].
    pub fn accounts_of(&self, typed: &str) -> BTreeSet<u32> {
        let (usage, prefix) = (&self.ledger.usage, prefix_of(typed));
        match self.ledger.run(typed.trim()) {
            Some(run) => self.accounts_of_runs(&[run]),
            None => usage.accounts_where(|account| {
                let name = usage.payer_name(account);
                !name.is_empty() && name.starts_with(&prefix)
                    || account.run.is_none() && prefix.strip_suffix('/') == Some(name)
            }),
        }
    }

    /// The run of that name, or else the runs whose names start with it and a `/`, or with what
    /// comes before a last `*`.
    pub fn runs(&self, typed: &str) -> Result<Vec<u32>> {
        let (typed, prefix) = (typed.trim(), prefix_of(typed));
        let mut below = Vec::from_iter(
            (0..).zip(&self.ledger.usage.runs).filter(|(_, run)| run.name.starts_with(&prefix)),
        );
        below.sort_by_key(|(_, run)| &run.name);
        match self.ledger.run(typed) {
            Some(run) => Ok(vec![run]),
            None if below.is_empty() => Err(Error::Missing(format!(
                "there is no run named {typed}; `tender status` lists the runs"
            ))),
            None => Ok(below.into_iter().map(|(run, _)| run).collect()),
        }
    }

    pub fn only_run(&self, typed: &str) -> Result<u32> {
        match self.runs(typed)?[..] {
            [one] => Ok(one),
            _ => Err(Error::Refused(format!("{typed} stands for several runs; name one"))),
        }
    }

    pub fn bills(&self, runs: &[u32]) -> Result<Vec<Bill>> {
        let foresee = |&run: &u32| Ok((run, self.forecast(Some(run))?.outlook));
        Ok(self.accounts().bills(&runs.iter().map(foresee).collect::<Result<Vec<_>>>()?))
    }

    /// The forecast for what one run pays for, or for the whole pool.
    pub fn forecast(&self, run: Option<u32>) -> Result<Forecast> {
        let share = run.map(|run| Result::Ok((self.name_of(run)?, self.ledger.shelves_of(run))));
        let share = share.transpose()?;
        let share = share.as_ref().map(|(name, shelves)| (name, shelves));
        forecast(self.pool, &self.pool.state(), &self.terms, share, self.now)
    }

    pub fn name_of(&self, run: u32) -> Result<Name> {
        self.ledger.usage.runs[run as usize].name.parse()
    }

    /// The rules for a run's checkpoints: its own, joined with those of the settings.
    pub fn retention(&self, run: &Name) -> Retention {
        let (state, ages) = (self.pool.state(), Ages::default());
        let line = (Kind::Checkpoint.as_str(), Some(run), 1);
        Judge::new(&state, &self.terms, &ages).retention(run, line)
    }
}

fn prefix_of(typed: &str) -> String {
    let typed = typed.trim();
    typed.strip_suffix('*').map_or_else(|| format!("{}/", typed.trim_end_matches('/')), Into::into)
}
