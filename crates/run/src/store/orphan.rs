//! Emptying a spool whose own process has gone, for `flush` or the next `run`.

use std::path::Path;
use std::sync::Arc;

use tender_checkpoints::Site;
use tender_pool::{Name, Outcome, Pool, Report, Result};

use super::backlog::Backlog;
use super::brake::Brake;
use super::output::Output;
use super::run_lease::RunLease;
use super::settled::{FileState, Settled};
use super::spool::{Record, Spool, Spooled, record_in, spooled};
use super::storer::Storer;
use crate::capture::capturer::Capturer;
use crate::capture::places::{FIRST_OUTPUT, LAST_OUTPUT};
use crate::capture::publish::Publisher;
use crate::capture::wanted::Wanted;
use crate::deferred::marks::Marks;
use crate::job::probe::Probe;
use crate::nodes::assemble::Assembler;
use crate::nodes::crew::Crew;
use crate::observer::Observer;
use crate::resume::plan::ResumePlan;
use crate::resume::reconcile::Reconciler;

/// A spool whose own process has gone.
pub(crate) struct Orphan<'a> {
    pub(crate) pool: &'a Pool,
    pub(crate) spool: &'a Spool,
    pub(crate) record: &'a Record,
    pub(crate) spools: &'a Path,
    pub(crate) observer: &'a dyn Observer,
}

impl Orphan<'_> {
    /// Stores what the spool holds. With `with_output` false, the output folder is left to a later
    /// attempt.
    pub(crate) fn finish(&self, with_output: bool) -> Result<()> {
        let Self { pool, spool, record, observer, .. } = *self;
        pool.work_for(Some(record.run.clone()));
        let data = record.data_folders(&pool.state());
        let site =
            &Site::new(record.out(), record.layouts.clone(), record.deltas, pool, self.spools)
                .apart_from(data);
        let marks = Marks::in_spool(&spool.folder);
        marks.settle();
        marks.expose_torn_files(&[&site.out, &spool.captures()], observer);
        let backlog = &Backlog::new(&site.out, spool.captures(), Some(u64::MAX), observer);
        backlog.push(spool.held(), false);
        // After anything but a clean end the machine may be about to go, so the newest is first.
        if record.report.as_ref().is_none_or(|report| report.outcome == Some(Outcome::Preempted)) {
            backlog.hurry();
        }
        let claim = with_output.then(|| site.claim()).transpose();
        let with_output = matches!(claim, Ok(Some(_)));
        match &record.seat {
            Some(seat) if seat.is_scattered() => {
                crate::resume::lazy::clear_dead_links(site);
                self.finish_share(Crew::rejoin(pool, record, seat)?, site, backlog, with_output)
            }
            Some(seat) if seat.node.index > 0 => Ok(()),
            _ => self.finish_whole(site, backlog, with_output),
        }?;
        let state = pool.state();
        if state.runs.get(&record.run).is_some_and(|run| run.is_removed) {
            let own = state.names_within(&record.run);
            pool.remove(
                &Vec::from_iter(own.flat_map(|(_, history)| history.live().cloned())),
                false,
            )?;
        }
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
        let run_lease = &RunLease::new(pool.open_run_lease(&record.run)?, &record.run, None);
        let settled = &Settled::new(self.last_output());
        let output = &Output {
            run_lease,
            crew: None,
            site,
            record,
            settled,
            scratch: self.spool.scratch(),
            observer,
        };
        let storer = Storer { output, backlog };
        storer.drain(brake)?;
        if with_output {
            self.adopt(site, backlog, settled)?;
            storer.drain(brake)?;
            storer.store_last_output(self.outcome(), brake)?;
        }
        if let Some(series) = backlog.tally().lost.first() {
            return Err(tender_pool::Error::Refused(format!(
                "{series} in {} still cannot be stored",
                site.out.display()
            )));
        }
        run_lease.current().report(&self.report(), true)?;
        pool.close_leases(&[record.lease])
    }

    /// Sends this node's remaining shares. Whichever node is the last to do this commits the
    /// checkpoint.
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
        let (run_lease, settled) = (&*crew.run_lease, &Settled::new(None));
        let output = &Output {
            run_lease,
            crew: Some(crew),
            site,
            record,
            settled,
            scratch: self.spool.scratch(),
            observer,
        };
        let (storer, brake) = (Storer { output, backlog }, &Brake::default());
        storer.drain(brake)?;
        if with_output {
            storer.store_last_output(self.outcome(), brake)?;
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

    fn outcome(&self) -> Option<Outcome> {
        self.record.report.as_ref()?.outcome
    }

    /// The highest capture of the output that the attempt made while its job ran.
    fn last_output(&self) -> Option<u32> {
        let state = self.pool.state();
        let committed =
            state.runs.get(&self.record.run).and_then(|run| run.captures.get(&self.record.attempt));
        let committed =
            committed.into_iter().flat_map(|numbers| numbers.iter()).map(|numbers| numbers.end - 1);
        let held = self.spool.held().into_iter().map(|held| held.capture.number);
        committed.chain(held).filter(|number| (FIRST_OUTPUT..LAST_OUTPUT).contains(number)).max()
    }

    /// Captures the saves in the output folder that the attempt's own process did not.
    fn adopt(&self, site: &Site, backlog: &Backlog<'_>, settled: &Settled) -> Result<()> {
        let Self { pool, record, .. } = *self;
        let plan = ResumePlan::resuming(&pool.state(), &record.run).ok();
        let Some(mut plan) = plan.filter(|plan| plan.era <= record.lineage && site.out.is_dir())
        else {
            return Ok(());
        };
        if self.outcome() == Some(Outcome::Succeeded) {
            plan.cut_short = None;
        }
        let lineage = plan.lineage.unwrap_or(record.lineage).min(record.attempt);
        let plan = &plan.for_folder_of(Some(record.lineage));
        let mut reconciled =
            Reconciler { pool, run: &record.run, site, plan, may_adopt: true }.reconcile()?;
        for (path, _) in &reconciled.stale_files {
            settled.set(path, FileState::Saved { stamp: None, output: FIRST_OUTPUT });
        }
        let mut capturer = Capturer::new(site, &pool.state(), self.spool, record);
        capturer.lineage = lineage;
        Publisher::new(site, backlog, settled, capturer, Wanted::default())
            .adopt(&reconciled.adopted, &mut reconciled.grouper);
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

/// Like [`flush`], but leaves the output folder `taken` to the job that is about to have it.
pub(crate) fn flush_all_but(
    pool: &Pool,
    spools: &Path,
    run: Option<&Name>,
    taken: Option<&Path>,
    observer: &dyn Observer,
) -> Result<usize> {
    let (location, mut finished) = (pool.location().to_string(), 0);
    let is_wanted = |found: &&Spooled| {
        let now = || record_in(&found.folder).map(|record| record.run_now(&pool.state()));
        found.pool == location
            && run.is_none_or(|run| found.run == *run || now().as_ref() == Some(run))
    };
    for found in spooled(spools).iter().filter(is_wanted) {
        let Some(spool) = Spool::lock(&found.folder)?.filter(|spool| !spool.is_elsewhere()) else {
            continue;
        };
        let Some(record) = &spool.renamed_record(&pool.state())? else { continue };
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
