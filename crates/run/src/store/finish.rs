//! Emptying a spool once its job has ended: at the end of `run`, or later by `flush` or the next `run`.

use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use tender_pool::{Error, Name, Outcome, PathContext, Pool, Progress, Report, Result};

use super::backlog::Backlog;
use super::output::{LAST_OUTPUT, Output};
use super::spool::{Record, Spool, spooled};
use super::storer::Storer;
use super::tenancy::Tenancy;
use crate::Observer;
use crate::capture::capturer::Capturer;
use crate::job::probe::Probe;
use crate::nodes::{Assembler, Crew};
use crate::resume::plan::Plan;
use crate::resume::reconcile::Reconciler;
use crate::site::Site;

/// Lets another thread stop the work.
#[derive(Default)]
pub(crate) struct Brake(Mutex<(bool, Arc<Progress>)>);

impl Brake {
    pub(crate) fn apply(&self) {
        let mut state = self.0.lock();
        state.0 = true;
        state.1.cancel();
    }

    /// Stops only what is under way.
    pub(crate) fn tap(&self) {
        self.0.lock().1.cancel();
    }

    pub(crate) fn is_applied(&self) -> bool {
        self.0.lock().0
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

impl Storer<'_> {
    /// Stores what a closed backlog has left.
    pub(crate) fn drain(&self, brake: &Brake) -> Result<()> {
        while let Some((held, progress)) = self.backlog.take_rest() {
            let _ = brake.govern(progress.clone());
            let _shown = self.observer.show(&format!("storing {}", held.label()), progress.clone());
            match self.take_turn(&held, None, &progress) {
                // It has made way for a later one.
                Err(Error::Cancelled) if !brake.is_applied() => {}
                stored => stored?,
            }
        }
        Ok(())
    }

    pub(crate) fn store_last_output(&self, record: &Record, brake: &Brake) -> Result<()> {
        let progress = brake.govern(Arc::default())?;
        let _shown = self.observer.show("storing the output", progress.clone());
        Output { storer: self, record }.store(LAST_OUTPUT, &progress)
    }
}

/// A spool whose own process has gone.
pub(crate) struct Orphan<'a> {
    pub(crate) pool: &'a Pool,
    pub(crate) spool: &'a Spool,
    pub(crate) record: &'a Record,
    pub(crate) spools: &'a Path,
    pub(crate) observer: &'a dyn Observer,
}

impl Orphan<'_> {
    /// With `with_output` false, the output folder is left to a later attempt.
    pub(crate) fn finish(&self, with_output: bool) -> Result<()> {
        let Self { pool, spool, record, observer, .. } = *self;
        pool.work_for(Some(record.run.clone()));
        let data = record.inputs(&pool.state()).into_iter().map(|input| input.path.into());
        let site =
            &Site::new(record.out(), record.layouts.clone(), record.deltas, pool, self.spools)
                .apart_from(data);
        let backlog = &Backlog::new(spool.captures(), Some(u64::MAX), observer);
        spool.held().into_iter().for_each(|held| backlog.push(held, false));
        // After anything but a clean end the machine may be about to go, so the newest is first.
        if record.report.as_ref().is_none_or(|report| report.outcome == Some(Outcome::Preempted)) {
            backlog.hurry();
        }
        let claim = with_output.then(|| site.claim()).transpose();
        let with_output = matches!(claim, Ok(Some(_)));
        match &record.seat {
            Some(seat) if seat.is_scattered() => {
                self.finish_share(Crew::rejoin(pool, record, seat)?, site, backlog, with_output)
            }
            Some(seat) if seat.node.index > 0 => Ok(()),
            _ => self.finish_whole(site, backlog, with_output),
        }?;
        // The job that has the folder now will store what is in it.
        claim.err().iter().for_each(|_| {
            observer.warn(&format!(
                "the output of attempt {} of {} is not stored: another job is running in {}",
                record.attempt,
                record.run,
                site.out.display()
            ))
        });
        Ok(())
    }

    fn finish_whole(&self, site: &Site, backlog: &Backlog<'_>, with_output: bool) -> Result<()> {
        let Self { pool, record, observer, .. } = *self;
        let brake = &Brake::default();
        let tenancy = &Tenancy::new(pool.open_run_lease(&record.run)?, &record.run, None);
        let storer = Storer { tenancy, crew: None, site, backlog, observer };
        storer.drain(brake)?;
        if with_output {
            self.adopt(site, backlog)?;
            storer.drain(brake)?;
            storer.store_last_output(record, brake)?;
        }
        tenancy.lease().report(&self.report(), true)?;
        pool.close_leases(&[record.lease])
    }

    /// Whichever node is the last to do this commits the checkpoint.
    fn finish_share(
        &self,
        crew: Option<Arc<Crew>>,
        site: &Site,
        backlog: &Backlog<'_>,
        with_output: bool,
    ) -> Result<()> {
        let Self { record, observer, .. } = *self;
        let Some(crew) = crew.as_deref().filter(|crew| crew.seat.is_keeper()) else {
            backlog.close();
            while let Some((held, _)) = backlog.take_rest() {
                backlog.skip(held.label(), "it is one node's share, and the other nodes' are gone");
                backlog.give_back(true);
            }
            return Ok(());
        };
        let (storer, brake) = (
            Storer { tenancy: &crew.tenancy, crew: Some(crew), site, backlog, observer },
            &Brake::default(),
        );
        storer.drain(brake)?;
        if with_output {
            storer.store_last_output(record, brake)?;
        }
        crew.sign_off(self.report())?;
        let mut assembler = Assembler::new(crew, record, &site.layouts, backlog, observer);
        assembler.conclude()?;
        crew.conclude(self.report(), true).map(drop)
    }

    fn report(&self) -> Report {
        let (state, record) = (self.pool.state(), self.record);
        let known = state.runs.get(&record.run).and_then(|run| run.reports.get(&record.attempt));
        let probe = Probe { spool: self.spool.folder.clone(), nodes: 1 };
        record.report.clone().unwrap_or_else(|| Report {
            run: record.run.clone(),
            attempt: record.attempt,
            time: self.pool.options().environment.now(),
            outcome: None,
            world_size: probe.world_size(),
            waits: probe.waits(record.restore_micros, true),
            job_micros: probe.span_micros().max(known.and_then(|report| report.job_micros)),
            fetched_bytes: known.map_or(0, |report| report.fetched_bytes),
            reads: known.map(|report| report.reads.clone()).unwrap_or_default(),
        })
    }

    /// Captures what the job saved after its Tender had died.
    fn adopt(&self, site: &Site, backlog: &Backlog<'_>) -> Result<()> {
        let Self { pool, record, .. } = *self;
        let plan = Plan::resuming(&pool.state(), &record.run)
            .ok()
            .filter(|plan| plan.lineage == Some(record.lineage));
        let Some(plan) = plan.filter(|_| record.report.is_none() && site.out.is_dir()) else {
            return Ok(());
        };
        let mut capturer = Capturer::new(site, &pool.state(), self.spool, record);
        for found in (Reconciler {
            pool,
            run: &record.run,
            site,
            plan: &plan.for_folder_of(Some(record.lineage)),
            may_adopt: true,
        })
        .reconcile()?
        .adopted
        {
            backlog.push(capturer.adopt(&found).at(site.out.join(&found.path))?, false);
        }
        Ok(())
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
    flush_all_but(pool, spools, run, None, observer)
}

/// The output folder `taken` is about to have another job, and is left to that.
pub(crate) fn flush_all_but(
    pool: &Pool,
    spools: &Path,
    run: Option<&Name>,
    taken: Option<&Path>,
    observer: &dyn Observer,
) -> Result<usize> {
    let (location, mut finished) = (pool.location().to_string(), 0);
    for found in spooled(spools)
        .iter()
        .filter(|found| found.pool == location && run.is_none_or(|run| found.run == *run))
    {
        let Some(spool) = Spool::lock(&found.folder)?.filter(|spool| !spool.is_elsewhere()) else {
            continue;
        };
        let Some(record) = &spool.record() else { continue };
        if record.pool != pool.state().pool {
            observer.warn(&format!(
                "{} is left alone: it is for a pool that was at {location} before this one",
                found.folder.display()
            ));
            continue;
        }
        Orphan { pool, spool: &spool, record, spools, observer }
            .finish(!found.running && Some(&*record.out()) != taken)?;
        // A job that has outlived its Tender keeps the record, so that no second job joins it.
        if !found.running {
            spool.remove();
        }
        finished += 1;
    }
    Ok(finished)
}
