//! Emptying a spool once its job has ended: at the end of `run`, or later by `flush` or the next `run`.

use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use tender_pool::{Error, Name, Outcome, PathContext, Pool, Progress, Report, Result};

use crate::capture::Capturer;
use crate::output::{Exclusions, store_output};
use crate::reconcile::reconcile;
use crate::spool::{Claim, Record, Spool};
use crate::store::{Fate, OVERWRITTEN, Storer};
use crate::{Observer, probe, spooled};

/// Lets another thread stop the work.
#[derive(Default)]
pub(crate) struct Brake(Mutex<(bool, Arc<Progress>)>);

impl Brake {
    pub(crate) fn apply(&self) {
        let mut state = self.0.lock();
        state.0 = true;
        state.1.cancel();
    }

    /// Puts `progress` under this brake, and fails if it is applied already.
    pub(crate) fn govern(&self, progress: Arc<Progress>) -> Result<Arc<Progress>> {
        let mut state = self.0.lock();
        state.1 = progress.clone();
        if state.0 {
            progress.cancel();
            return Err(Error::Cancelled);
        }
        Ok(progress)
    }
}

pub(crate) struct Finish<'a> {
    pub(crate) spool: &'a Spool,
    pub(crate) record: &'a Record,
    pub(crate) exclusions: &'a Exclusions,
    pub(crate) observer: &'a dyn Observer,
    pub(crate) brake: &'a Brake,
}

impl Finish<'_> {
    pub(crate) fn store_checkpoints(&self, storer: &mut Storer) -> Result<()> {
        let mut waiting = self.spool.held();
        // After anything but a clean end the machine may be about to go, so the newest is first.
        if self
            .record
            .report
            .as_ref()
            .is_none_or(|report| report.outcome == Some(Outcome::Interrupted))
        {
            waiting.reverse();
        }
        for held in waiting {
            let progress = self.brake.govern(Arc::default())?;
            let shown = self.observer.show(&format!("storing {}", held.label()), progress.clone());
            let fate = storer.store(&held, None, &progress)?;
            drop(shown);
            held.release();
            match fate {
                Fate::Stored(version) => self.observer.stored(&version),
                Fate::Overwritten => {
                    self.observer.warn(&format!("skipped {}: {OVERWRITTEN}", held.label()))
                }
                Fate::AlreadyStored => {}
            }
        }
        Ok(())
    }

    pub(crate) fn store_output(&self, storer: &mut Storer) -> Result<()> {
        let progress = self.brake.govern(Arc::default())?;
        let shown = self.observer.show("storing the output", progress.clone());
        let stored = storer.under_lease(|lease| {
            store_output(lease, self.record, self.exclusions, &progress, self.observer)
        })?;
        drop(shown);
        stored.iter().for_each(|version| self.observer.stored(version));
        Ok(())
    }

    /// Captures what the job saved after its Tender had died.
    fn adopt(&self, pool: &Pool) -> Result<()> {
        let out = &self.record.out();
        if self.record.report.is_some() || !out.is_dir() {
            return Ok(());
        }
        let mut capturer = Capturer::new(&pool.state(), self.spool, self.record);
        let adopted = reconcile(pool, &self.record.run, out, self.exclusions)?.adopted;
        adopted
            .iter()
            .try_for_each(|found| capturer.adopt(found).map(drop).at(out.join(&found.path)))
    }

    /// Finishes for a process that could not. With `with_output` false, the output folder is left to a later attempt.
    pub(crate) fn take_over(&self, pool: &Pool, with_output: bool) -> Result<()> {
        let (record, before) = (self.record, pool.requests());
        let mut storer = Storer::open(pool, &record.run)?;
        self.store_checkpoints(&mut storer)?;
        if let Some(_claim) = with_output.then(|| Claim::on(&record.out())).flatten() {
            self.adopt(pool)?;
            self.store_checkpoints(&mut storer)?;
            self.store_output(&mut storer)?;
        }
        let state = pool.state();
        let known = state.runs.get(&record.run).and_then(|run| run.reports.get(&record.attempt));
        let mut report = record.report.clone().unwrap_or_else(|| Report {
            run: record.run.clone(),
            attempt: record.attempt,
            time: pool.options().environment.now(),
            outcome: None,
            waits: probe::waits(&self.spool.folder, record.restore_micros, true),
            requests: known.map(|report| report.requests).unwrap_or_default(),
        });
        report.requests = report.requests + (pool.requests() - before);
        storer.lease.close_with(&report)?;
        pool.close_leases(&[record.lease])
    }
}

/// Finishes this machine's spools for a pool, or for one run in it, except those that are in use.
/// Returns how many it finished.
pub fn flush(
    pool: &Pool,
    spools: &Path,
    run: Option<&Name>,
    observer: &dyn Observer,
) -> Result<usize> {
    let (location, exclusions) = (pool.location().to_string(), &Exclusions::new(pool, spools));
    let mut finished = 0;
    for found in spooled(spools)
        .iter()
        .filter(|found| found.pool == location && run.is_none_or(|run| found.run == *run))
    {
        let Some(spool) = Spool::lock(&found.folder)? else { continue };
        let Some(record) = &spool.record() else { continue };
        if record.pool != pool.state().pool {
            observer.warn(&format!(
                "{} is left alone: it is for a pool that was at {location} before this one",
                found.folder.display()
            ));
            continue;
        }
        let finish =
            Finish { spool: &spool, record, exclusions, observer, brake: &Brake::default() };
        finish.take_over(pool, !found.running)?;
        // A job that has outlived its Tender keeps the record, so that no second job joins it.
        if !found.running {
            spool.remove();
        }
        finished += 1;
    }
    Ok(finished)
}
