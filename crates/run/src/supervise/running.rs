//! What the threads beside a job share.

use std::sync::mpsc::Sender;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use tender_checkpoints::{Claim, Stored};
use tender_pool::{Attempt, Outcome, Report, Result, Waits};
use tender_saves::Tracker;

use crate::capture::capturer::Capturer;
use crate::capture::publish::Publisher;
use crate::capture::tracking::Tracking;
use crate::capture::wanted::Wanted;
use crate::capture::watch::Taker;
use crate::deferred::host::Host;
use crate::deferred::marks::Marks;
use crate::inputs::Inputs;
use crate::job::probe::Probe;
use crate::job::whereabouts::program_id;
use crate::job::{Event, Exit, Job, has_shell, not_started};
use crate::nodes::crew::Crew;
use crate::nodes::shares::Shares;
use crate::resume::link_guard::LinkGuard;
use crate::resume::prepare::Resumed;
use crate::resume::uptake::Uptake;
use crate::stage::Stage;
use crate::store::brake::Brake;
use crate::store::run_lease::RunLease;
use crate::store::spool::{Record, Spool};
use crate::store::storer::Storer;

/// An attempt that the journal has, and whose job has not started.
pub(crate) struct Begun {
    pub(crate) attempt: Attempt,
    pub(crate) record: Record,
    pub(crate) resumed: Resumed,
    pub(crate) run_lease: Arc<RunLease>,
    pub(crate) crew: Option<Arc<Crew>>,
    pub(crate) _claim: Option<Claim>,
}

pub(super) struct Running<'a> {
    pub(super) stage: Stage<'a>,
    pub(super) spool: &'a Spool,
    pub(super) begun: &'a Begun,
    pub(super) probe: &'a Probe,
    pub(super) uptake: &'a Uptake<'a>,
    pub(super) link_guard: Option<&'a LinkGuard<'a>>,
    pub(super) storer: Storer<'a>,
    pub(super) host: Host,
    /// The job's inputs, set just before it starts. `began` and `ended` are set at its start and
    /// end.
    pub(super) inputs: OnceLock<Inputs>,
    pub(super) began: OnceLock<Instant>,
    pub(super) ended: OnceLock<Instant>,
    /// Stops the work after the job. The next two brakes stop the output's snapshots and the rules.
    pub(super) brake: Brake,
    pub(super) snapshot_brake: Brake,
    pub(super) upkeep_brake: Brake,
}

impl<'a> Running<'a> {
    pub(super) fn crew(&self) -> Option<&'a Crew> {
        self.begun.crew.as_deref()
    }

    pub(super) fn is_keeper(&self) -> bool {
        self.crew().is_none_or(|crew| crew.seat.is_keeper())
    }

    fn has_shell(&self) -> bool {
        self.stage.launch.inside.is_none() && has_shell(&self.stage.launch.command)
    }

    pub(super) fn marks(&self) -> Marks {
        Marks::in_spool(&self.spool.folder)
    }

    pub(super) fn inputs(&self) -> &Inputs {
        self.inputs.get_or_init(Inputs::default)
    }

    /// Makes the watcher's taker, and queues the saves that were adopted.
    pub(super) fn taker(&self) -> Box<dyn Taker + 'a> {
        let (Stage { pool, site, .. }, Storer { backlog, output }) = (self.stage, self.storer);
        let (state, &Self { probe, uptake, begun, .. }) = (pool.state(), self);
        let capturer = Capturer::new(site, &state, self.spool, &begun.record);
        let history = Stored::of(&state, &begun.record.run).history(&state);
        let wanted = Wanted::after(&history);
        if let Some(crew) = output.crew {
            return Box::new(Shares {
                site,
                crew,
                backlog,
                probe,
                uptake,
                link_guard: self.link_guard,
                capturer,
                wanted,
                program: program_id(&self.stage.launch.command),
                memory: Default::default(),
            });
        }
        let mut tracker = Tracker::new(&history);
        begun.resumed.usual.iter().for_each(|save| save.teach(&mut tracker.grouper));
        let mut publisher = Publisher::new(site, backlog, output.settled, capturer, wanted);
        publisher.adopt(&begun.resumed.adopted, &mut tracker.grouper);
        let (settled, started, (spread, troubled)) =
            (output.settled, Instant::now(), Default::default());
        Box::new(Tracking {
            site,
            backlog,
            settled,
            probe,
            uptake,
            publisher,
            tracker,
            started,
            last_rewrite: 0,
            has_shell: self.has_shell(),
            spread,
            troubled,
        })
    }

    pub(super) fn start(&self) -> Result<(Job, Sender<Event>)> {
        let Stage { launch, site, observer, .. } = self.stage;
        let _ = self.inputs.set(Inputs::show(self.stage, &self.begun.attempt)?);
        let mut variables = self.probe.install(&site.out).unwrap_or_else(|error| {
            observer.warn(&format!("waits will not be measured: {error}"));
            Vec::new()
        });
        if launch.defers_saves {
            variables.extend(self.host.offer(&self.marks(), &site.out));
        }
        if self.has_shell() {
            variables.push(("TENDER_PROBE_REPORTER", "any".into()));
        }
        variables.push(("TENDER_RUN", launch.name.as_str().into()));
        variables.push(("TENDER_ATTEMPT", self.begun.attempt.number.to_string().into()));
        if launch.inside.is_some() {
            let origin = self.begun.attempt.resumed_from.clone().unwrap_or_default();
            variables.push(("TENDER_PROBE_RESUMED_FROM", origin.into()));
        }
        self.began.get_or_init(Instant::now);
        Job::start(launch, variables).map_err(|error| not_started(&launch.command, &error))
    }

    pub(super) fn has_lost_a_save(&self) -> bool {
        self.host.has_unraised_error() || !self.marks().unwritten().is_empty()
    }

    /// Turns an exit into a failure, if a deferred save or a shell has hidden the trainer's
    /// failure.
    pub(super) fn unmask(&self, exit: Exit) -> Exit {
        self.marks().settle();
        if exit.code == 0 && self.has_lost_a_save() {
            self.stage.observer.warn("the job has failed, since one of its saves was not written");
            let is_preempted = exit.outcome == Outcome::Preempted;
            return Exit {
                code: 1,
                outcome: if is_preempted { exit.outcome } else { Outcome::Failed },
            };
        }
        let is_hidden = exit.outcome == Outcome::Succeeded
            && self.has_shell()
            && self.probe.has_lost_its_trainer();
        if !is_hidden {
            return exit;
        }
        self.stage.observer.warn(
            "the trainer crashed or was killed, though its shell exited with 0; to pass its status on, put `set -e -o pipefail` in the script",
        );
        Exit { outcome: Outcome::Failed, ..exit }
    }

    pub(super) fn keep(&self, record: &Record) {
        if let Err(error) = self.spool.write_record(record) {
            self.stage.observer.warn(&error.to_string());
        }
    }

    pub(super) fn report(&self, outcome: Option<Outcome>) -> Report {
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
