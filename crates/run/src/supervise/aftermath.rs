//! After the job: storing what is left, ending the attempt, and saying how it went.

use std::sync::mpsc::Sender;
use std::thread::ScopedJoinHandle;
use std::time::Duration;

use signal_hook::consts::SIGINT;
use tender_pool::{Outcome, Report, Result};
use tender_saves::Ending;

use super::helpers::Helpers;
use super::running::Running;
use crate::capture::events::Hint;
use crate::job::Exit;
use crate::observer::{Ended, list_some};
use crate::resume::plan::ResumePlan;
use crate::stage::Stage;
use crate::store::spool::Record;
use crate::store::upkeep::Upkeep;

impl<'a> Running<'a> {
    /// Stores what the job has left, and ends the attempt. Returns whether the other nodes' part of
    /// the newest checkpoint is stored too.
    pub(super) fn finish(
        &self,
        helpers: Helpers<'_, 'a>,
        record: &Record,
        exit: Exit,
    ) -> Result<bool> {
        let (backlog, observer) = (self.storer.backlog, self.stage.observer);
        let report = || self.report(Some(exit.outcome));
        self.snapshot_brake.apply();
        drop(helpers.snapshots.0);
        let has_stopped = exit.outcome == Outcome::Preempted
            && self.probe.have_ranks_ended_well()
            && !self.has_lost_a_save();
        let own = if has_stopped { Ending::Stopped } else { exit.ending() };
        let ending = self.crew().map_or(own, |crew| crew.job_has_ended(own));
        let _ = helpers.hint.send(Hint::JobEnded(ending, exit.was_killed()));
        let _ = helpers.watching.map(ScopedJoinHandle::join);
        if ending == Ending::Succeeded {
            self.uptake.conclude();
        }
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
        if let Some(lazy) =
            self.begun.resumed.lazy.as_ref().filter(|_| exit.outcome != Outcome::Preempted)
        {
            lazy.keep_in_output(self.stage.site, observer);
        }
        if self.is_keeper() {
            self.storer.store_last_output(Some(exit.outcome), &self.brake)?;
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
        // Node 0 assembles the last saves, or another node does if it has gone.
        assembler = assembler.or(self.assembler());
        assembler.map_or(Ok(()), |mut assembler| assembler.conclude())?;
        crew.conclude(report(), backlog.tally().lost.is_empty())
    }

    /// Ends the attempt, when there is nothing to wait for.
    pub(super) fn sign_off(&self, report: Report, ending: Ending) -> Result<bool> {
        let Some(crew) = self.crew() else {
            return self.begun.run_lease.current().report(&report, true).map(|()| true);
        };
        crew.all_is_captured(ending, report.clone());
        crew.sign_off(report.clone())?;
        if crew.leads() { crew.conclude(report, true) } else { Ok(true) }
    }

    pub(super) fn conclude(&self, exit: Exit, finished: Result<bool>) -> (Ended, bool) {
        let (Stage { pool, launch, observer, .. }, tally) =
            (self.stage, self.storer.backlog.tally());
        if !tally.skipped.is_empty() {
            observer.warn(&format!("never stored: {}", list_some(&tally.skipped)));
        }
        match &finished {
            Ok(true) if !tally.lost.is_empty() => observer.warn("once the cause is gone, `tender flush` on this machine stores it"),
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
            let plan = ResumePlan::resuming(&pool.state(), &launch.name).unwrap_or_default();
            let durable = match plan.main().map(|kept| (&kept.version, kept.version.step)) {
                Some((version, Some(step))) => {
                    format!("the last durable step is {step}, in {version}")
                }
                Some((version, None)) => format!("the last durable checkpoint is {version}"),
                None if let Some(output) = plan.output.saves.last() => {
                    format!("the last durable save is in {output}")
                }
                None => "no checkpoint is durable".into(),
            };
            let what = match exit.outcome {
                Outcome::Preempted if i32::from(exit.code) == 128 + SIGINT => "was interrupted",
                Outcome::Preempted => "was preempted",
                _ => "failed",
            };
            observer.note(&format!("attempt {} {what}; {durable}", self.begun.attempt.number));
        }
        let is_stored = matches!(finished, Ok(true)) && tally.lost.is_empty();
        (
            Ended { code: exit.code, was_preempted: exit.outcome == Outcome::Preempted, is_stored },
            finished.is_ok() && tally.lost.is_empty(),
        )
    }

    /// Stops the upkeep thread. With `tends`, the rules are applied once more. A machine that may
    /// be about to go leaves that to a tidy.
    pub(super) fn end_upkeep(
        &self,
        upkeep: Option<(Sender<()>, ScopedJoinHandle<'_, Upkeep<'a>>)>,
        tends: bool,
    ) {
        let Some((stop, thread)) = upkeep else { return };
        drop(stop);
        if !tends {
            self.upkeep_brake.apply();
        }
        if let Some(mut upkeep) = thread.join().ok().filter(|_| tends) {
            upkeep.tend(&self.brake);
        }
    }

    /// Waits for any other job on this machine that is reading through this process's mounts.
    pub(super) fn outlast_guests(&self, exit: Exit) {
        if exit.outcome != Outcome::Preempted && !self.inputs().withdraw() {
            self.stage.observer.note("waiting for another job that reads the same --data folder");
            while !self.brake.is_applied() && !self.inputs().withdraw() {
                std::thread::sleep(Duration::from_millis(200));
            }
        }
    }
}
