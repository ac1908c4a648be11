//! Running the job, and holding what the threads beside it share.

mod aftermath;
mod helpers;

use std::sync::OnceLock;
use std::sync::mpsc::{self, Sender};
use std::time::Instant;

use signal_hook::consts::SIGINT;
use tender_pool::{Error, Outcome, Report, Result, Waits};

use crate::Ended;
use crate::attempt::{Begun, Stage};
use crate::capture::capturer::Capturer;
use crate::capture::events::Events;
use crate::capture::watch::{Taker, Watcher};
use crate::capture::whole::Whole;
use crate::inputs::Inputs;
use crate::job::probe::Probe;
use crate::job::processes::{Process, give_way};
use crate::job::{Ending, Event, Job, not_started};
use crate::nodes::{Crew, Shares};
use crate::resume::uptake::Uptake;
use crate::store::backlog::Backlog;
use crate::store::finish::Brake;
use crate::store::spool::{Record, Spool};
use crate::store::storer::Storer;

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
}
