//! Running the job, from its start to the last of what it left.

mod aftermath;
mod helpers;
pub(crate) mod running;

use std::sync::{OnceLock, mpsc};
use std::time::Instant;

use running::{Begun, Running};
use signal_hook::consts::SIGINT;
use tender_pool::{Error, Outcome, Result};
use tender_saves::Ending;

use crate::capture::events::Events;
use crate::capture::watch::Watcher;
use crate::job::Event;
use crate::job::outside::OutsideSaves;
use crate::job::plain_saves::PlainSaves;
use crate::job::probe::Probe;
use crate::job::processes::{Process, give_way};
use crate::observer::Ended;
use crate::resume::link_guard::LinkGuard;
use crate::resume::uptake::Uptake;
use crate::stage::Stage;
use crate::store::backlog::Backlog;
use crate::store::brake::Brake;
use crate::store::output::Output;
use crate::store::settled::Settled;
use crate::store::spool::{Record, Spool};
use crate::store::storer::Storer;

pub(crate) fn supervise(stage: Stage<'_>, spool: Spool, begun: Begun) -> Result<Ended> {
    let Stage { launch, site, observer, .. } = stage;
    let probe = &Probe { spool: spool.folder.clone(), nodes: launch.node.count };
    let backlog = &Backlog::new(&site.out, spool.captures(), launch.spool_cap, observer);
    // Other nodes' ranks may leave all the loading to rank 0, and an adopted checkpoint is read to be stored.
    let watches_opens = launch.node.index == 0 && begun.resumed.adopted.is_empty();
    let from = begun.attempt.resumed_from.as_deref().unwrap_or_default();
    let uptake = &Uptake::new(
        site,
        &begun.resumed,
        watches_opens,
        from,
        begun.attempt.number,
        probe,
        observer,
    );
    let link_guard = begun.resumed.lazy.as_ref().map(|lazy| LinkGuard::new(&lazy.files, &site.out));
    let crew = begun.crew.as_deref().filter(|crew| crew.seat.is_scattered());
    let (run_lease, record, settled) = (&*begun.run_lease, &begun.record, &Settled::new(None));
    let output =
        &Output { run_lease, crew, site, record, settled, scratch: spool.scratch(), observer };
    let storer = Storer { output, backlog };
    let running = Running {
        stage,
        spool: &spool,
        begun: &begun,
        probe,
        uptake,
        link_guard: link_guard.as_ref(),
        storer,
        host: Default::default(),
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
    /// Runs the job and stores what it leaves. Also returns whether the spool is finished with.
    fn run(&self) -> Result<(Ended, bool)> {
        let (hint, hints) = mpsc::channel();
        let watcher = self.is_keeper().then(|| {
            (
                Watcher::new(self.stage.site, self.marks(), self.taker()),
                Events::new(&self.stage.site.out, hint.clone()),
            )
        });
        let (mut job, events) = self
            .start()
            .inspect_err(|_| _ = self.sign_off(self.report(Some(Outcome::Failed)), Ending::Died))?;
        let record = &Record { job: Process::of(job.id()), ..self.begun.record.clone() };
        self.keep(record);
        Ok(std::thread::scope(|scope| {
            let mut helpers = self.spawn_helpers(scope, hint);
            let serving = self.begun.resumed.lazy.iter().flat_map(|lazy| &lazy.threads);
            give_way(&self.inputs().threads.iter().chain(serving).copied().collect());
            if let Some(guard) = self.link_guard {
                scope.spawn(|| guard.watch(self.probe, self.stage.observer));
            }
            let mut outside =
                OutsideSaves::new(self.probe, &self.stage.site.out, self.stage.observer);
            let mut plain = PlainSaves::new(self.marks(), self.stage.observer);
            let tell = move |is_last| {
                outside.check(is_last);
                plain.check();
            };
            helpers.watching = watcher
                .map(|(watcher, events)| scope.spawn(move || watcher.watch(events, hints, tell)));
            let hurry = || {
                self.link_guard.inspect(|guard| guard.note_signal());
                self.storer.backlog.hurry();
                self.snapshot_brake.tap();
                self.upkeep_brake.tap();
            };
            let exit = self.unmask(job.wait(self.stage.observer, hurry));
            self.ended.get_or_init(Instant::now);
            self.link_guard.inspect(|guard| guard.note_end());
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
                self.begun.resumed.lazy.iter().for_each(|lazy| lazy.files.withdraw());
                self.stage.observer.leave(&self.conclude(exit, Err(Error::Cancelled)).0);
            }
            self.conclude(
                exit,
                finishing.join().unwrap_or(Err(Error::Internal("storing ended in a panic"))),
            )
        }))
    }
}
