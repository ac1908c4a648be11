//! Running the job, with the threads that work beside it, and finishing after it.

use std::sync::OnceLock;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{Scope, ScopedJoinHandle};
use std::time::{Duration, Instant};

use signal_hook::consts::SIGINT;
use tender_pool::{Error, Outcome, Report, Result, Waits};

use crate::attempt::{Begun, Stage};
use crate::capture::capturer::Capturer;
use crate::capture::events::{Events, Hint};
use crate::capture::watch::{Taker, Watcher};
use crate::capture::whole::Whole;
use crate::inputs::Inputs;
use crate::job::probe::Probe;
use crate::job::processes::{Process, give_way};
use crate::job::{Ending, Event, Exit, Job, not_started};
use crate::nodes::{Assembler, Crew, Shares};
use crate::resume::admission::warn_of_world_size;
use crate::resume::plan::Plan;
use crate::resume::uptake::Uptake;
use crate::store::backlog::Backlog;
use crate::store::finish::Brake;
use crate::store::output::Output;
use crate::store::spool::{Record, Spool};
use crate::store::storer::Storer;
use crate::store::upkeep::Upkeep;
use crate::{Ended, list_some};

const TICK: Duration = Duration::from_secs(10);
const TICKS_PER_HEARTBEAT: u64 = 6;

struct Running<'a> {
    stage: Stage<'a>,
    spool: &'a Spool,
    begun: &'a Begun,
    probe: &'a Probe,
    uptake: &'a Uptake<'a>,
    storer: Storer<'a>,
    /// Set just before the job starts, and at its start and end.
    inputs: OnceLock<Inputs>,
    began: OnceLock<Instant>,
    ended: OnceLock<Instant>,
    /// Stop the work after the job, the snapshots of the output, and the rules.
    brake: Brake,
    snapshot_brake: Brake,
    upkeep_brake: Brake,
}

/// The threads beside the job. Each that has a sender works until that is dropped.
struct Helpers<'scope, 'a> {
    hint: Sender<Hint>,
    watching: Option<ScopedJoinHandle<'scope, ()>>,
    storing: ScopedJoinHandle<'scope, ()>,
    snapshots: (Sender<()>, ScopedJoinHandle<'scope, ()>),
    assembling: Option<(Sender<()>, ScopedJoinHandle<'scope, Assembler<'a>>)>,
    /// On node 0.
    upkeep: Option<(Sender<()>, ScopedJoinHandle<'scope, Upkeep<'a>>)>,
    _ticking: Sender<()>,
}

pub(crate) fn supervise(stage: Stage<'_>, spool: Spool, begun: Begun) -> Result<Ended> {
    let Stage { launch, site, observer, .. } = stage;
    let probe = &Probe { spool: spool.folder.clone(), nodes: launch.node.count };
    let backlog = &Backlog::new(spool.captures(), launch.spool_cap, observer);
    // Other nodes' ranks may leave all the loading to rank 0, and an adopted checkpoint is read to be stored.
    let watched = if launch.node.index == 0 && begun.resumed.adopted.is_empty() {
        &begun.resumed.points[..]
    } else {
        &[]
    };
    let from = begun.attempt.resumed_from.as_deref().unwrap_or_default();
    let uptake = &Uptake::new(site, watched, from, begun.attempt.number, probe, observer);
    let crew = begun.crew.as_deref().filter(|crew| crew.seat.is_scattered());
    let storer = Storer { tenancy: &begun.tenancy, crew, site, backlog, observer };
    let running = Running {
        stage,
        spool: &spool,
        begun: &begun,
        probe,
        uptake,
        storer,
        inputs: OnceLock::new(),
        began: OnceLock::new(),
        ended: OnceLock::new(),
        brake: Brake::default(),
        snapshot_brake: Brake::default(),
        upkeep_brake: Brake::default(),
    };
    let (ended, is_finished) = match running.run() {
        Ok((ended, is_finished)) => (Ok(ended), is_finished),
        // Adopted checkpoints are still in the output folder, for the next attempt.
        Err(error) => (Err(error), true),
    };
    if is_finished {
        spool.remove();
    }
    ended
}

impl<'a> Running<'a> {
    fn crew(&self) -> Option<&'a Crew> {
        self.begun.crew.as_deref()
    }

    fn is_keeper(&self) -> bool {
        self.crew().is_none_or(|crew| crew.seat.is_keeper())
    }

    /// Also returns whether the spool is finished with.
    fn run(&self) -> Result<(Ended, bool)> {
        let (hint, hints) = mpsc::channel();
        let watcher = self.is_keeper().then(|| {
            (
                Watcher::new(self.stage.site, self.taker()),
                Events::new(&self.stage.site.out, hint.clone()),
            )
        });
        let (mut job, events) = self
            .start()
            .inspect_err(|_| _ = self.sign_off(self.report(Some(Outcome::Failed)), Ending::Died))?;
        let record = &Record { job: Process::of(job.id()), ..self.begun.record.clone() };
        self.keep(record);
        Ok(std::thread::scope(|scope| {
            let mut helpers = self.spawn_helpers(scope, record, hint);
            give_way(&self.inputs().threads);
            helpers.watching =
                watcher.map(|(watcher, events)| scope.spawn(move || watcher.watch(events, hints)));
            let hurry = || {
                self.storer.backlog.hurry();
                self.snapshot_brake.tap();
                self.upkeep_brake.tap();
            };
            let exit = job.wait(self.stage.observer, hurry);
            self.ended.get_or_init(Instant::now);
            self.inputs().withdraw();
            for overlay in self.inputs().overlays() {
                self.stage.observer.note(&format!(
                    "what was written in --data is not stored, and is in {}",
                    overlay.display()
                ));
            }
            let finishing = scope.spawn(move || {
                let upkeep = helpers.upkeep.take();
                let finished = self.finish(helpers, record, exit);
                self.end_upkeep(
                    upkeep,
                    matches!(finished, Ok(true)) && exit.outcome != Outcome::Preempted,
                );
                self.outlast_guests(exit);
                let _ = events.send(Event::Finished);
                finished
            });
            // From here an interrupt is for Tender. Other signals leave it to store while it can.
            if !job.wait_for_finish(
                |signal| if signal == SIGINT { self.brake.apply() } else { hurry() },
            ) {
                self.inputs().withdraw_now();
                self.stage.observer.leave(&self.conclude(exit, Err(Error::Cancelled)).0);
            }
            self.conclude(exit, finishing.join().unwrap_or(Err(Error::Cancelled)))
        }))
    }

    fn inputs(&self) -> &Inputs {
        self.inputs.get_or_init(Inputs::default)
    }

    /// Another job on this machine may be reading through this process's mounts.
    fn outlast_guests(&self, exit: Exit) {
        if exit.outcome != Outcome::Preempted && !self.inputs().withdraw() {
            self.stage.observer.note("waiting for another job that reads the same --data folder");
            while !self.brake.is_applied() && !self.inputs().withdraw() {
                std::thread::sleep(Duration::from_millis(200));
            }
        }
    }

    fn taker(&self) -> Box<dyn Taker + 'a> {
        let (Stage { pool, site, .. }, Storer { backlog, crew, .. }) = (self.stage, self.storer);
        let (mut capturer, probe, uptake) = (
            Capturer::new(site, &pool.state(), self.spool, &self.begun.record),
            self.probe,
            self.uptake,
        );
        for found in &self.begun.resumed.adopted {
            match capturer.adopt(found) {
                Ok(held) => backlog.push(held, false),
                Err(error) => backlog.lose(
                    found.path.clone(),
                    found.series(),
                    &format!("it could not be captured: {error}"),
                ),
            }
        }
        match crew {
            Some(crew) => Box::new(Shares {
                site,
                crew,
                backlog,
                probe,
                uptake,
                capturer,
                memory: Default::default(),
            }),
            None => Box::new(Whole::new(site, backlog, probe, uptake, capturer)),
        }
    }

    fn start(&self) -> Result<(Job, Sender<Event>)> {
        let Stage { launch, site, observer, .. } = self.stage;
        let _ = self.inputs.set(Inputs::show(self.stage, &self.begun.attempt.inputs)?);
        let mut variables = self.probe.install(&site.out).unwrap_or_else(|error| {
            observer.warn(&format!("waits will not be measured: {error}"));
            Vec::new()
        });
        variables.push(("TENDER_RUN", launch.name.as_str().into()));
        variables.push(("TENDER_ATTEMPT", self.begun.attempt.number.to_string().into()));
        self.began.get_or_init(Instant::now);
        Job::start(&launch.command, variables, launch.grace)
            .map_err(|error| not_started(&launch.command, &error))
    }

    fn spawn_helpers<'scope>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
        record: &'scope Record,
        hint: Sender<Hint>,
    ) -> Helpers<'scope, 'a> {
        let ([(ticking, ticks), (snapping, snaps), (assembling, passes), (tending, rounds)], every) =
            ([(); 4].map(|()| mpsc::channel()), self.stage.launch.output_every);
        scope.spawn(move || self.tick(ticks));
        let snapshots = scope.spawn(move || {
            if self.is_keeper() && !every.is_zero() {
                Output { storer: &self.storer, record }.store_periodically(
                    every,
                    self.probe,
                    snaps,
                    &self.snapshot_brake,
                );
            }
        });
        let assemble = |mut assembler: Assembler<'a>| {
            scope.spawn(move || {
                assembler.work(&passes, every);
                assembler
            })
        };
        let Stage { pool, launch, observer, .. } = self.stage;
        let upkeep = (launch.node.index == 0).then(|| {
            scope.spawn(move || {
                let mut upkeep = Upkeep::new(pool, &launch.name, observer);
                upkeep.work(&rounds, &self.upkeep_brake);
                upkeep
            })
        });
        Helpers {
            upkeep: upkeep.map(|thread| (tending, thread)),
            hint,
            watching: None,
            storing: scope.spawn(|| self.storer.work_through(self.probe, &|| self.report(None))),
            snapshots: (snapping, snapshots),
            assembling: self
                .assembler()
                .filter(|_| self.stage.launch.node.index == 0)
                .map(assemble)
                .map(|thread| (assembling, thread)),
            _ticking: ticking,
        }
    }

    /// With `tends`, the rules are applied once more. A machine that may be about to go leaves that to a tidy.
    fn end_upkeep(
        &self,
        upkeep: Option<(Sender<()>, ScopedJoinHandle<'_, Upkeep<'a>>)>,
        tends: bool,
    ) {
        let Some((stop, thread)) = upkeep else { return };
        drop(stop);
        (!tends).then(|| self.upkeep_brake.apply());
        if let Some(mut upkeep) = thread.join().ok().filter(|_| tends) {
            upkeep.tend(&self.brake);
        }
    }

    fn assembler(&self) -> Option<Assembler<'a>> {
        let Storer { crew, site, backlog, observer, .. } = self.storer;
        crew.map(|crew| Assembler::new(crew, &self.begun.record, &site.layouts, backlog, observer))
    }

    /// Keeps the lease alive, and tells the user what is learnt while the job runs.
    fn tick(&self, stop: Receiver<()>) {
        let (Stage { pool, launch, observer, .. }, attempt) = (self.stage, &self.begun.attempt);
        let (mut asks_world, mut is_superseded) =
            (launch.node.index == 0 && self.begun.resumed.has_checkpoint(), false);
        for ticks in 1_u64.. {
            let is_over = stop.recv_timeout(TICK) != Err(RecvTimeoutError::Timeout);
            let state = pool.state();
            if let Some(world) = self.probe.world_size().filter(|_| asks_world) {
                asks_world = false;
                warn_of_world_size(&state, attempt, world, observer);
            }
            let last = state.runs.get(&attempt.run).and_then(|run| run.attempts.keys().next_back());
            if let Some(last) = last.filter(|&&last| {
                last > attempt.number && !std::mem::replace(&mut is_superseded, true)
            }) {
                observer.warn(&format!(
                    "attempt {last} of {} has superseded this one; what this job saves is still stored, but comes before all that the newer one saves",
                    attempt.run
                ));
            }
            if is_over {
                return;
            }
            // Not on this thread, which must not outlast the grace.
            if ticks.is_multiple_of(TICKS_PER_HEARTBEAT) {
                let lease = self.begun.tenancy.lease();
                std::thread::spawn(move || lease.keep_alive());
            }
        }
    }

    fn keep(&self, record: &Record) {
        if let Err(error) = self.spool.write_record(record) {
            self.stage.observer.warn(&error.to_string());
        }
    }

    fn report(&self, outcome: Option<Outcome>) -> Report {
        let (record, pool) = (&self.begun.record, self.stage.pool);
        let (now, has_saved) = (Instant::now(), self.storer.backlog.tally().captured > 0);
        let [began, ended] = [&self.began, &self.ended].map(|time| *time.get().unwrap_or(&now));
        let drain_micros = outcome.map(|_| (now - ended).as_micros() as u64);
        Report {
            run: record.run.clone(),
            attempt: record.attempt,
            time: pool.options().environment.now(),
            outcome,
            world_size: self.probe.world_size(),
            job_micros: Some((ended - began).as_micros() as u64),
            waits: Waits { drain_micros, ..self.probe.waits(record.restore_micros, has_saved) },
            fetched_bytes: self.inputs().fetched_bytes(),
            reads: self.inputs().reads(),
        }
    }

    /// Returns whether the other nodes' part of the newest checkpoint is stored too.
    fn finish(&self, helpers: Helpers<'_, 'a>, record: &Record, exit: Exit) -> Result<bool> {
        let (Storer { backlog, observer, .. }, report) =
            (self.storer, || self.report(Some(exit.outcome)));
        self.snapshot_brake.apply();
        drop(helpers.snapshots.0);
        let ending = self.crew().map_or(exit.ending(), |crew| crew.job_has_ended(exit.ending()));
        let _ = helpers.hint.send(Hint::JobEnded(ending));
        let _ = helpers.watching.map(ScopedJoinHandle::join);
        (ending == Ending::Succeeded).then(|| self.uptake.conclude());
        let seat = self.crew().map(|crew| crew.all_is_captured(ending, report()));
        let record = &Record { report: Some(report()), seat, ..record.clone() };
        self.keep(record);

        let shown = backlog.close().map(|(held, progress)| {
            let _ = self.brake.govern(progress.clone());
            observer.show(&format!("storing {}", held.label()), progress)
        });
        let _ = helpers.storing.join();
        drop(shown);
        self.storer.drain(&self.brake)?;
        let _ = helpers.snapshots.1.join();
        if self.is_keeper() {
            self.storer.store_last_output(record, &self.brake)?;
        }
        let Some(crew) = self.crew() else { return self.sign_off(report(), ending) };
        crew.sign_off(report())?;
        if crew.leads() {
            crew.wait_for_sign_offs(ending, || self.brake.is_applied())?;
        }
        let mut assembler = helpers.assembling.and_then(|(stop, thread)| {
            drop(stop);
            thread.join().ok()
        });
        if !crew.leads() && !crew.is_late()? {
            match crew
                .wait_for_last_word(record, || ending == Ending::Died || self.brake.is_applied())?
            {
                None if ending != Ending::Died => {}
                word => return Ok(word.unwrap_or(true)),
            }
        }
        // Node 0, or another in its place if it has gone.
        assembler = assembler.or(self.assembler());
        assembler.map_or(Ok(()), |mut assembler| assembler.conclude())?;
        crew.conclude(report(), backlog.tally().lost.is_empty())
    }

    /// Ends the attempt, when there is nothing to wait for.
    fn sign_off(&self, report: Report, ending: Ending) -> Result<bool> {
        let Some(crew) = self.crew() else {
            return self.begun.tenancy.lease().report(&report, true).map(|()| true);
        };
        crew.all_is_captured(ending, report.clone());
        crew.sign_off(report.clone())?;
        if crew.leads() { crew.conclude(report, true) } else { Ok(true) }
    }

    fn conclude(&self, exit: Exit, finished: Result<bool>) -> (Ended, bool) {
        let (Stage { pool, launch, observer, .. }, tally) =
            (self.stage, self.storer.backlog.tally());
        if !tally.skipped.is_empty() {
            observer.warn(&format!("never stored: {}", list_some(&tally.skipped)));
        }
        match &finished {
            Ok(true) => {}
            Ok(false) => observer.warn("not every node's share of the last save is stored; run `tender flush` on each node"),
            Err(error) => {
                let waiting = self.spool.held().into_iter().map(|held| held.label()).chain(["the output".into()]);
                observer.warn(&error.to_string());
                observer.warn(&format!("not stored yet: {}; run `tender flush` on this machine", list_some(waiting)));
            }
        }
        // A node that does not wait for node 0 cannot know.
        if exit.outcome != Outcome::Succeeded
            && (launch.node.index == 0 || exit.ending() == Ending::Stopped)
        {
            let plan = Plan::resuming(&pool.state(), &launch.name).unwrap_or_default();
            let durable = match plan.main().map(|kept| (&kept.version, kept.version.step)) {
                Some((version, Some(step))) => {
                    format!("the last durable step is {step}, in {version}")
                }
                Some((version, None)) => format!("the last durable checkpoint is {version}"),
                None => "no checkpoint is durable".into(),
            };
            let what = if exit.outcome == Outcome::Preempted { "was preempted" } else { "failed" };
            observer.note(&format!("attempt {} {what}; {durable}", self.begun.attempt.number));
        }
        let is_stored = matches!(finished, Ok(true)) && tally.lost.is_empty();
        (
            Ended { code: exit.code, was_preempted: exit.outcome == Outcome::Preempted, is_stored },
            finished.is_ok(),
        )
    }
}
