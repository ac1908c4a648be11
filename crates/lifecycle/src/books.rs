//! A pool's whole history of use and of prices, with what its rules will do next.

use jiff::Timestamp;
use tender_cost::{Accounts, Bill, Prices};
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
        Ok(Self { pool, ledger, prices, terms, now: pool.options().environment.now() })
    }

    pub fn accounts(&self) -> Accounts<'_> {
        Accounts::new(&self.ledger.usage, &self.prices, self.now.as_millisecond())
    }

    /// The run of that name, or else those whose names start with it and a `/`, or with what comes before a last `*`.
    pub fn runs(&self, typed: &str) -> Result<Vec<u32>> {
        let typed = typed.trim();
        let prefix = typed
            .strip_suffix('*')
            .map_or_else(|| format!("{}/", typed.trim_end_matches('/')), Into::into);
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

    /// For what one run pays for, or for the whole pool.
    pub fn forecast(&self, run: Option<u32>) -> Result<Forecast> {
        let share = run.map(|run| Result::Ok((self.name_of(run)?, self.ledger.shelves_of(run))));
        let share = share.transpose()?;
        let share = share.as_ref().map(|(name, shelves)| (name, shelves));
        forecast(self.pool, &self.pool.state(), &self.terms, share, self.now)
    }

    pub fn name_of(&self, run: u32) -> Result<Name> {
        self.ledger.usage.runs[run as usize].name.parse()
    }

    /// For its checkpoints: its own rules, joined with those of the settings.
    pub fn retention(&self, run: &Name) -> Retention {
        let (state, ages) = (self.pool.state(), Ages::default());
        let line = (Kind::Checkpoint.as_str(), Some(run), 1);
        Judge::new(&state, &self.terms, &ages).retention(run, line)
    }
}
