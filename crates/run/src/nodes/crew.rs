//! This node, among the others of its attempt: what it tells them, and what it sends to node 0.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tender_checkpoints::OTHER_NODES;
use tender_pool::{Checkpoint, Lease, Part, Pool, Result};
use tender_saves::Ending;

use super::heartbeat::{Heartbeat, status_name};
use super::notes::{OUTPUTS, SHARES, decode, encode, pauses};
use super::seat::Seat;
use super::share::Share;
use super::status::{Announced, NodeStatus};
use crate::store::run_lease::RunLease;
use crate::store::spool::Record;

/// Where in `RUN/output` a keeper's output is.
pub(crate) fn folder_of(node: u32) -> String {
    if node == 0 { String::new() } else { format!("{OTHER_NODES}/{node}") }
}

/// A share that is in the pool.
#[derive(Serialize, Deserialize)]
pub(super) struct Sent {
    pub(super) node: u32,
    pub(super) share: Share,
    pub(super) record: Checkpoint,
    pub(super) part: Part,
}

pub(crate) struct Crew {
    pub(crate) seat: Seat,
    pub(crate) run_lease: Arc<RunLease>,
    pub(super) heartbeat: Arc<Heartbeat>,
}

impl Crew {
    /// Rejoins an attempt, for a process that finishes another's spool. `None` if the attempt's
    /// lease has been closed.
    pub(crate) fn rejoin(pool: &Pool, record: &Record, seat: &Seat) -> Result<Option<Arc<Self>>> {
        let state = pool.state();
        let Some((&id, _)) = state.leases.iter().find(|(_, lease)| lease.purpose == seat.purpose)
        else {
            return Ok(None);
        };
        let node = seat.node.index;
        let posted: NodeStatus =
            decode(pool.read_note(id, &status_name(node))?).unwrap_or_default();
        let mut status =
            NodeStatus { beat: posted.beat, ..seat.last_status.clone().unwrap_or(posted) };
        status.ending = status.ending.or(Some(Ending::Died));
        let run_lease = Arc::new(RunLease::new(
            pool.join_lease(id, node)?,
            &record.run,
            Some((seat.purpose.clone(), node)),
        ));
        Ok(Some(Arc::new(Self {
            seat: seat.clone(),
            run_lease,
            heartbeat: Heartbeat::new(status),
        })))
    }

    pub(crate) fn leads(&self) -> bool {
        self.seat.node.index == 0
    }

    pub(super) fn post(&self, change: impl FnOnce(&mut NodeStatus)) -> Result<()> {
        self.heartbeat.post(&self.run_lease.current(), self.seat.node.index, change)
    }

    pub(super) fn hear(&self, nodes: &[u32]) -> Result<Vec<(NodeStatus, bool)>> {
        self.heartbeat.hear(&self.run_lease.current(), nodes)
    }

    pub(super) fn others(&self) -> Vec<u32> {
        (0..self.seat.node.count).filter(|&node| node != self.seat.node.index).collect()
    }

    /// Returns once each of these nodes is done or silent, or `is_over` says to stop waiting.
    pub(super) fn wait_for(
        &self,
        mut awaited: Vec<u32>,
        is_done: impl Fn(&NodeStatus) -> bool,
        is_over: impl Fn() -> bool,
    ) -> Result<()> {
        let mut pause = pauses(self.seat.node.count);
        loop {
            let mut heard = self.hear(&awaited)?.into_iter();
            awaited.retain(|_| {
                heard.next().is_some_and(|(status, is_silent)| !is_silent && !is_done(&status))
            });
            if awaited.is_empty() || is_over() {
                return Ok(());
            }
            pause();
        }
    }

    pub(super) fn announce(&self, save: Announced) {
        /// The most saves that a status lists: more than the spool holds of one series.
        const SAVES_MAX: usize = 128;
        if self.heartbeat.status.lock().saves.contains(&save) {
            return;
        }
        self.heartbeat.tell(|status| {
            status.series.insert(save.series.clone());
            match status
                .saves
                .iter_mut()
                .find(|known| (&known.path, known.began) == (&save.path, save.began))
            {
                Some(known) => *known = save,
                None => status.saves.push_back(save),
            }
            status.saves.drain(..status.saves.len().saturating_sub(SAVES_MAX));
        });
    }

    pub(crate) fn send(
        &self,
        lease: &Lease,
        share: &Share,
        record: &Checkpoint,
        part: Part,
    ) -> Result<()> {
        let (node, path) = (self.seat.node.index, tender_codec::Hash::of(record.path.as_bytes()));
        let name = format!("{SHARES}/{node}-{path:.16}-{}-{}", share.began, share.index);
        lease.post(
            &name,
            encode(&Sent { node, share: share.clone(), record: record.clone(), part })?,
        )?;
        let is_it = |save: &&Announced| (&save.path, save.began) == (&record.path, share.began);
        let known =
            self.heartbeat.status.lock().saves.iter().find(is_it).map_or(0, |save| save.shares);
        // A Tender that was killed may not have announced this save.
        if known <= share.index && !share.is_loose {
            let (path, series) = (record.path.clone(), record.series.clone());
            self.announce(Announced { path, series, began: share.began, shares: share.index + 1 });
        }
        self.heartbeat.tell(|_| {});
        Ok(())
    }

    pub(crate) fn send_output(&self, lease: &Lease, part: &Part) -> Result<()> {
        lease.post(&format!("{OUTPUTS}/{}", self.seat.node.index), encode(part)?)
    }
}
