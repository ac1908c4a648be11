//! Making ready for an attempt: finishing what the last one left, meeting the other nodes, and restoring.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tender_checkpoints::Site;
use tender_pool::{Attempt, Error, Lease, OUTPUT, PathContext, Pool, Result, State};

use crate::inputs;
use crate::job::processes::{Process, threads};
use crate::job::{check_program, provenance, secrets, whereabouts};
use crate::launch::{Launch, job_name};
use crate::nodes::crew::Crew;
use crate::nodes::rendezvous::Rendezvous;
use crate::observer::{Ended, Observer};
use crate::resume::admission;
use crate::resume::plan::ResumePlan;
use crate::resume::portion::Portion;
use crate::resume::prepare::{Resume, Resumed};
use crate::stage::Stage;
use crate::store::orphan::{Orphan, flush_all_but};
use crate::store::run_lease::RunLease;
use crate::store::spool::{Record, Spool};
use crate::store::upkeep::take_back_named;
use crate::supervise;
use crate::supervise::running::Begun;

/// Runs the job to its end. An error means that the job was not started.
pub fn run(pool: &Pool, launch: &Launch, observer: &dyn Observer) -> Result<Ended> {
    launch.name.join(OUTPUT)?;
    pool.work_for(Some(launch.name.clone()));
    admission::check_name(&pool.state(), launch, &pool.options().owner)?;
    let absolute =
        launch.out.canonicalize().or_else(|_| std::path::absolute(&launch.out)).at(&launch.out)?;
    admission::check_unrelated(pool, launch, &absolute)?;
    fs::create_dir_all(&launch.out).at(&launch.out)?;
    fs::create_dir_all(&launch.spools).at(&launch.spools)?;
    let out = launch.out.canonicalize().at(&launch.out)?;
    let data = inputs::folders_of(&launch.data, &out)?;
    let site = &Site::new(out, launch.layouts.clone(), launch.deltas, pool, &launch.spools)
        .apart_from(data);
    site.check_outside_own_folders()?;
    let stage = Stage { pool, launch, site, observer };
    stage.warn_of_set_up();
    let (spool, left_by) = stage.take_spool()?;
    match stage.begin(&spool, left_by) {
        Ok(begun) => supervise::supervise(stage, spool, begun),
        Err(error) => {
            spool.remove();
            Err(error)
        }
    }
}

impl Stage<'_> {
    fn note_ended_rules(&self) {
        let (state, Launch { keep, keep_optimizer, node, .. }) = (self.pool.state(), self.launch);
        if let Some((_, last)) =
            admission::last_attempt(&state, self.launch).filter(|_| node.index == 0)
        {
            for (flag, old, new) in [
                ("--keep", &last.keep, keep),
                ("--keep-optimizer", &last.keep_optimizer, keep_optimizer),
            ] {
                if let Some(old) = old.as_ref().filter(|_| new.is_none()) {
                    self.observer.note(&format!(
                        "the last attempt had {flag} {old}, and this one ends that rule"
                    ));
                }
            }
        }
    }

    fn warn_of_set_up(&self) {
        let out = self.site.out.display();
        if let Some(folder) =
            self.pool.location().folder().filter(|folder| {
                self.launch.node.index == 0 && self.site.shares_a_disk_with(folder)
            })
        {
            self.observer.warn(&format!(
                "the pool {} is on the same disk as {out}, so losing this machine loses both; --pool takes a bucket or a shared folder",
                folder.display()
            ));
        }
        if let Some(launcher) = whereabouts::remote_launcher(&self.launch.command) {
            self.observer.warn(&format!(
                "{launcher} runs the job out of Tender's sight, so its waits, signals and open files are unknown, and only what reaches {out} while {launcher} runs is stored; put `tender run` inside it instead"
            ));
        }
    }

    /// Locks this run's spool, having stored whatever earlier attempts left on this machine.
    /// Also returns the lineage of the attempt that it was left by.
    fn take_spool(&self) -> Result<(Spool, Option<u32>)> {
        let Self { pool, launch, site, observer } = *self;
        let busy = |by: String| {
            Error::Refused(format!(
                "{} is already running in {} ({by}); stop that first",
                launch.name,
                site.out.display()
            ))
        };
        let place = Spool::place(&launch.spools, pool, &launch.name, &site.out, launch.node.index);
        // Processes that were killed a moment ago may take a little while to go, and another node may be flushing.
        let (start, patience) = (Instant::now(), Duration::from_secs(2));
        let spool = loop {
            let spool = Spool::lock(&place)?;
            let job =
                spool.as_ref().and_then(|spool| spool.record()?.job).filter(Process::is_alive);
            match (spool, job) {
                (Some(spool), None) => break spool,
                (spool, _)
                    if start.elapsed()
                        < if spool.is_none() && launch.node.count > 1 {
                            launch.join_timeout
                        } else {
                            patience
                        } =>
                {
                    std::thread::sleep(Duration::from_millis(50))
                }
                (_, Some(job)) => return Err(busy(format!("process {}", job.id))),
                (None, _) => return Err(busy("another `tender run` or `tender flush`".into())),
            }
        };
        if let Some(record) = &spool.renamed_record(&pool.state())? {
            // A job that succeeded will not run again, so this is the last chance for its output.
            let has_ended = record.report.is_some();
            Orphan { pool, spool: &spool, record, spools: &launch.spools, observer }
                .finish(has_ended)?;
        }
        let left_by =
            spool.record().filter(|record| record.run == launch.name).map(|record| record.lineage);
        spool.clear()?;
        flush_all_but(pool, &launch.spools, Some(&launch.name), Some(&site.out), observer)?;
        pool.work_for(Some(launch.name.clone()));
        Ok((spool, left_by))
    }

    fn begin(&self, spool: &Spool, left_by: Option<u32>) -> Result<Begun> {
        let Self { pool, launch, site, observer } = *self;
        let is_resuming = !launch.start.fresh && launch.start.from.is_none();
        if is_resuming
            && launch.node.index == 0
            && let Err(error) = take_back_named(pool, &launch.name, observer)
        {
            observer.warn(&format!("a checkpoint that the job names stays in the trash: {error}"));
        }
        // Each node makes these checks itself, so that none waits for another that has already
        // refused.
        let planned = pool.state();
        let plan = ResumePlan::of_launch(&planned, launch)?;
        if launch.node.count == 1 {
            // A job on many nodes opens its lease at the rendezvous. A lone node needs one early
            // only to hold on to an origin.
            let begins_elsewhere = plan.lineage.is_none() && plan.from.is_some();
            let early = begins_elsewhere.then(|| pool.open_run_lease(&launch.name)).transpose()?;
            let begun = self.restore_and_start(spool, &plan.for_folder_of(left_by), &planned, None);
            return begun.inspect_err(|_| _ = early.map(Lease::close));
        }
        let (crew, plan) = Rendezvous { pool, launch, site, observer }.gather()?;
        self.restore_and_start(spool, &plan.for_folder_of(left_by), &planned, Some(crew.clone()))
            .map_err(|error| crew.call_off(error))
    }

    /// Keeps a rule from pruning what a fork or a rollback is about to restore.
    fn hold_origin(&self, plan: &ResumePlan) -> Result<()> {
        for kept in
            plan.points.values().flat_map(|point| point.companions.iter().chain([&point.kept]))
        {
            self.pool.note_read(&kept.version, Some(&self.launch.name));
            self.pool.state().resolve(&kept.version.to_string().parse()?)?;
        }
        Ok(())
    }

    fn restore_and_start(
        &self,
        spool: &Spool,
        plan: &ResumePlan,
        planned: &State,
        crew: Option<Arc<Crew>>,
    ) -> Result<Begun> {
        let (Self { pool, launch, site, observer }, started) = (*self, Instant::now());
        check_program(&launch.command, false)?;
        if let Some(era) = plan.lineage.map(|_| plan.era).filter(|_| {
            launch.node.index == 0 && (launch.start.fresh || launch.start.from.is_some())
        }) {
            let flag = if launch.start.from.is_some() { "--from" } else { "--fresh" };
            observer.note(&format!("attempt {era} has obeyed {flag} already, so this one resumes"));
        }
        let (inputs, foreign_inputs) = inputs::choose(*self, plan)?;
        let seat = crew.as_ref().map(|crew| crew.seat.clone());
        let (is_keeper, folders) =
            seat.as_ref().map_or((true, 1), |seat| (seat.is_keeper(), seat.folders()));
        if launch.node.index == 0 && plan.lineage.is_none() {
            self.hold_origin(plan)?;
        }
        let claim = is_keeper.then(|| site.claim()).transpose()?;
        let portion = Portion {
            ranks: seat.as_ref().and_then(|seat| seat.ranks.as_ref()),
            shares_mounts: seat.as_ref().is_some_and(|seat| seat.shares_mounts),
            program: whereabouts::program_id(&launch.command),
            restores_all: launch.restores_all,
            last_try: plan
                .last_try
                .as_ref()
                .filter(|(from, _)| Some(from) == plan.from.as_ref())
                .map(|(_, outcome)| *outcome),
            lazy: Default::default(),
            earlier_threads: threads(),
        };
        let resume = Resume {
            pool,
            run: &launch.name,
            site,
            plan,
            observer,
            portion: (folders > 1).then_some(portion),
            node: launch.node.index,
        };
        let resumed = if is_keeper { resume.prepare()? } else { Resumed::default() };
        check_program(&launch.command, is_keeper)?;
        self.note_ended_rules();
        let restore_micros = started.elapsed().as_micros() as u64;
        spool.prepare(&site.out)?;
        let git_commit = (launch.node.index == 0).then(provenance::git_commit).flatten();
        let attempt = Attempt {
            resumed_from: plan.from.clone().filter(|from| {
                plan.lineage.is_none() && plan.points.is_empty()
                    || resumed.points.iter().any(|kept| kept.version.to_string() == *from)
            }),
            lineage: plan.lineage.unwrap_or(0),
            asked_from: launch
                .start
                .from
                .as_ref()
                .filter(|_| plan.lineage.is_none())
                .map(ToString::to_string),
            asked_fresh: launch.start.fresh && plan.lineage.is_none(),
            job: job_name(),
            process: Process::own_name(),
            git_dirty: git_commit.as_ref().and_then(|_| provenance::is_dirty(&launch.command)),
            git_commit,
            out: site.out.to_string_lossy().into(),
            nodes: launch.node.count,
            folders,
            accelerators: launch.accelerators.count,
            accelerator_type: launch.accelerators.model.clone(),
            accelerator_price: launch.accelerators.price.clone(),
            keep: launch.keep.clone(),
            keep_optimizer: launch.keep_optimizer.clone(),
            inputs,
            foreign_inputs,
            restore_micros,
            ..Attempt::new(
                launch.name.clone(),
                pool.options().owner.clone(),
                pool.options().environment.now(),
            )
        };
        let command = secrets::masked(&launch.command);
        if launch.node.index == 0 {
            pool.keep_command(&attempt, &command);
        }
        let (attempt, run_lease) = match &crew {
            Some(crew) => (crew.start_together(attempt)?, crew.run_lease.clone()),
            None => pool.start_attempt(attempt, planned).map(|(attempt, lease)| {
                (attempt, Arc::new(RunLease::new(lease, &launch.name, None)))
            })?,
        };
        if launch.node.index == 0 && resumed.has_checkpoint() {
            admission::warn_of_changes(pool, &attempt, &command, observer);
        }
        let record = Record {
            pool: pool.state().pool.clone(),
            location: pool.location().to_string(),
            run: attempt.run.clone(),
            attempt: attempt.number,
            lineage: attempt.lineage,
            lease: run_lease.current().id(),
            seat,
            layouts: launch.layouts.clone(),
            deltas: launch.deltas,
            out: site.out.as_os_str().as_bytes().into(),
            job: None,
            restore_micros,
            report: None,
            named_in: 0,
        };
        spool.write_record(&record)?;
        Ok(Begun { attempt, record, resumed, run_lease, crew, _claim: claim })
    }
}
