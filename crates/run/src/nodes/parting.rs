//! The end of an attempt on several nodes: who waits for whom, and the one report.

use std::time::Instant;

use tender_pool::{InputRead, Outcome, Report, Result, Waits};
use tender_saves::Ending;

use super::crew::Crew;
use super::notes::BEAT;
use super::seat::Seat;
use super::status::NodeStatus;
use crate::store::spool::Record;

impl Crew {
    /// Returns how the job ended as far as this node's folder goes. A keeper first waits for the
    /// nodes that may still be writing there.
    pub(crate) fn job_has_ended(&self, ending: Ending) -> Ending {
        let guests = self.seat.guests.clone();
        if !self.seat.is_keeper() || guests.is_empty() || ending == Ending::Died {
            return ending;
        }
        let heard = self
            .wait_for(guests.clone(), |status| status.ending.is_some(), || false)
            .and_then(|()| self.hear(&guests));
        let endings = heard.map(|heard| {
            heard.into_iter().map(|(status, _)| status.ending.unwrap_or(Ending::Died)).max()
        });
        endings.unwrap_or(Some(Ending::Died)).map_or(ending, |worst| worst.max(ending))
    }

    /// Tells the other nodes how the job ended. Call it once the job's last saves are announced.
    /// Returns what a later `flush` needs, if the pool is down.
    pub(crate) fn all_is_captured(&self, ending: Ending, report: Report) -> Seat {
        self.heartbeat.tell(|status| (status.ending, status.report) = (Some(ending), Some(report)));
        Seat { last_status: Some(self.heartbeat.status.lock().clone()), ..self.seat.clone() }
    }

    /// Says that this node has sent all that it has.
    pub(crate) fn sign_off(&self, report: Report) -> Result<()> {
        let used = self.run_lease.pool().unrecorded();
        self.post(|status| {
            (status.report, status.used, status.is_drained) = (Some(report), used, true)
        })
    }

    /// For node 0: returns once the others have signed off. If its own job died theirs may hang, so
    /// it then waits only for those that have ended or have something on its way.
    pub(crate) fn wait_for_sign_offs(
        &self,
        ending: Ending,
        is_over: impl Fn() -> bool,
    ) -> Result<()> {
        let start = Instant::now();
        let is_hanging = |status: &NodeStatus| {
            ending == Ending::Died && status.ending.is_none() && start.elapsed() > BEAT
        };
        self.wait_for(self.others(), |status| status.is_drained || is_hanging(status), is_over)
    }

    /// For nodes other than 0: whether node 0 has stored the newest checkpoint. `None` if it will
    /// not say.
    pub(crate) fn wait_for_last_word(
        &self,
        record: &Record,
        is_over: impl Fn() -> bool,
    ) -> Result<Option<bool>> {
        self.wait_for(vec![0], |status| status.is_stored.is_some(), is_over)?;
        let word = self.hear(&[0])?.into_iter().find_map(|(status, _)| status.is_stored);
        // A tidy may have swept the word, with the lease that node 0 closed when it reported.
        self.run_lease.pool().refresh()?;
        let state = self.run_lease.pool().state();
        let report = state.runs.get(&record.run).and_then(|run| run.reports.get(&record.attempt));
        let has_concluded = report.is_some_and(|report| report.outcome.is_some())
            && !state.leases.contains_key(&self.run_lease.current().id());
        Ok(word.or(has_concluded.then_some(true)))
    }

    /// Whether node 0 has said its last word already, without this node.
    pub(crate) fn is_late(&self) -> Result<bool> {
        Ok(self.hear(&[0])?.iter().any(|(status, _)| status.is_stored.is_some()))
    }

    /// Writes one report for all the nodes. The lease stays open if a keeper may still send something.
    pub(crate) fn conclude(&self, own: Report, is_stored: bool) -> Result<bool> {
        let others = self.hear(&self.others())?;
        let is_drained = others.iter().all(|(status, _)| status.is_drained || !status.is_keeper);
        let is_stored = is_stored && (is_drained || own.outcome != Some(Outcome::Succeeded));
        others.iter().for_each(|(status, _)| self.run_lease.pool().absorb(&status.used));
        let report = others.into_iter().fold(own, |all, (status, _)| merged(all, status.report));
        self.run_lease.current().report(&report, is_drained)?;
        self.post(|status| status.is_stored = Some(is_stored)).map(|()| is_stored)
    }
}

/// Adds a node's report to the total. One rank that waits holds all of them, so the longest wait
/// counts. A node that never reported has failed.
fn merged(all: Report, node: Option<Report>) -> Report {
    let outcome = match (all.outcome, node.as_ref().and_then(|node| node.outcome)) {
        (Some(Outcome::Preempted), _) | (_, Some(Outcome::Preempted)) => Some(Outcome::Preempted),
        (Some(Outcome::Succeeded), other) => other.or(Some(Outcome::Failed)),
        (own, _) => own,
    };
    let Some(node) = node else { return Report { outcome, ..all } };
    let waits = Waits {
        data_micros: all.waits.data_micros.max(node.waits.data_micros),
        data_storage_micros: all.waits.data_storage_micros.max(node.waits.data_storage_micros),
        avoided_micros: all.waits.avoided_micros.max(node.waits.avoided_micros),
        drain_micros: all.waits.drain_micros,
        checkpoint_micros: all.waits.checkpoint_micros.max(node.waits.checkpoint_micros),
        restore_micros: all.waits.restore_micros.max(node.waits.restore_micros),
    };
    let reads = all.reads.iter().enumerate().map(|(index, own)| match node.reads.get(index) {
        Some(other) => InputRead {
            bytes: own.bytes.into_iter().chain(other.bytes).reduce(u64::saturating_add),
            staging_micros: own.staging_micros.max(other.staging_micros),
        },
        None => *own,
    });
    Report {
        reads: reads.collect(),
        outcome,
        waits,
        world_size: all.world_size.max(node.world_size),
        fetched_bytes: all.fetched_bytes.saturating_add(node.fetched_bytes),
        ..all
    }
}
