//! The threads that work beside the job.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{Scope, ScopedJoinHandle};
use std::time::Duration;

use super::running::Running;
use crate::capture::events::Hint;
use crate::nodes::assemble::Assembler;
use crate::resume::admission::{say_alive, warn_of_world_size};
use crate::stage::Stage;
use crate::store::output::Output;
use crate::store::upkeep::Upkeep;

const TICK: Duration = Duration::from_secs(10);
const TICKS_PER_HEARTBEAT: u64 = 6;

/// The threads beside the job. Each that has a sender works until that is dropped.
pub(super) struct Helpers<'scope, 'a> {
    pub(super) hint: Sender<Hint>,
    pub(super) watching: Option<ScopedJoinHandle<'scope, ()>>,
    pub(super) storing: ScopedJoinHandle<'scope, ()>,
    pub(super) snapshots: (Sender<()>, ScopedJoinHandle<'scope, ()>),
    pub(super) assembling: Option<(Sender<()>, ScopedJoinHandle<'scope, Assembler<'a>>)>,
    /// The thread that applies the rules, on node 0 only.
    pub(super) upkeep: Option<(Sender<()>, ScopedJoinHandle<'scope, Upkeep<'a>>)>,
    _ticking: Sender<()>,
}

impl<'a> Running<'a> {
    pub(super) fn spawn_helpers<'scope>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
        hint: Sender<Hint>,
    ) -> Helpers<'scope, 'a> {
        let ([(ticking, ticks), (snapping, snaps), (assembling, passes), (tending, rounds)], every) =
            ([(); 4].map(|()| mpsc::channel()), self.stage.launch.output_every);
        scope.spawn(move || self.tick(ticks));
        let snapshots = scope.spawn(move || {
            if self.is_keeper() && !every.is_zero() {
                self.storer.output.store_periodically(
                    every,
                    self.probe,
                    self.storer.backlog,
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

    pub(super) fn assembler(&self) -> Option<Assembler<'a>> {
        let (&Output { crew, site, observer, .. }, backlog) =
            (self.storer.output, self.storer.backlog);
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
            // Renew the lease on another thread, since this one must not outlast the grace.
            if ticks.is_multiple_of(TICKS_PER_HEARTBEAT) {
                let (lease, leads) = (self.begun.run_lease.current(), launch.node.index == 0);
                std::thread::spawn(move || {
                    lease.keep_alive();
                    if leads {
                        say_alive(&lease);
                    }
                });
            }
        }
    }
}
