//! Each node's status: posting this one's every few seconds, and hearing the others'.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use tender_pool::{Lease, Result};

use super::notes::{BEAT, decode, encode};
use super::status::NodeStatus;
use crate::launch::Node;
use crate::store::run_lease::RunLease;

/// After news, this many beats come sooner, since node 0 may be waiting to hear that nothing followed.
const QUICK_BEATS: u32 = 3;
/// Quick beats are a second apart, or more in a job so large that it would post over this many a
/// second.
const QUICK_BEATS_A_SECOND: u32 = 64;
/// A node whose status has not changed for this long is taken for dead.
const SILENCE: Duration = Duration::from_secs(20);

/// This node's status, and what it has heard from the others.
pub(super) struct Heartbeat {
    pub(super) status: Mutex<NodeStatus>,
    quick_beats: Mutex<u32>,
    news: Condvar,
    /// Held across a post, so that posts land in order.
    posting: Mutex<()>,
    /// The last status heard from each node, with when it last changed.
    heard: Mutex<BTreeMap<u32, (NodeStatus, Instant)>>,
}

pub(super) fn status_name(node: u32) -> String {
    format!("nodes/{node}")
}

impl Heartbeat {
    pub(super) fn new(status: NodeStatus) -> Arc<Self> {
        let (quick_beats, news, posting, heard) = Default::default();
        Arc::new(Self { status: Mutex::new(status), quick_beats, news, posting, heard })
    }

    /// Posts the status every few seconds, for as long as the heartbeat and the lease both live.
    pub(super) fn beat(self: &Arc<Self>, run_lease: &Arc<RunLease>, node: Node) {
        let quick_pause =
            (Duration::from_secs(1) * node.count / QUICK_BEATS_A_SECOND).clamp(BEAT / 5, BEAT);
        let (heartbeat, run_lease): (Weak<Self>, _) =
            (Arc::downgrade(self), Arc::downgrade(run_lease));
        std::thread::spawn(move || {
            while let Some(heartbeat) = heartbeat.upgrade() {
                let mut quick = heartbeat.quick_beats.lock();
                let is_quick = *quick > 0;
                let pause = if is_quick { quick_pause } else { BEAT };
                *quick = quick.saturating_sub(1);
                // News that comes during a quick pause waits for its end, which bounds the requests.
                heartbeat.news.wait_while_for(&mut quick, |quick| is_quick || *quick == 0, pause);
                drop(quick);
                let Some(run_lease) = run_lease.upgrade() else { return };
                let _ = heartbeat.post(&run_lease.current(), node.index, |_| {});
            }
        });
    }

    pub(super) fn post(
        &self,
        lease: &Lease,
        node: u32,
        change: impl FnOnce(&mut NodeStatus),
    ) -> Result<()> {
        change(&mut self.status.lock());
        let _turn = self.posting.lock();
        let mut status = self.status.lock();
        status.beat += 1;
        let note = encode(&*status)?;
        drop(status);
        lease.post(&status_name(node), note)
    }

    /// Changes the status without waiting for the pool.
    pub(super) fn tell(&self, change: impl FnOnce(&mut NodeStatus)) {
        change(&mut self.status.lock());
        *self.quick_beats.lock() = QUICK_BEATS;
        self.news.notify_all();
    }

    /// The newest status of each of these nodes, and whether it has fallen silent.
    pub(super) fn hear(&self, lease: &Lease, nodes: &[u32]) -> Result<Vec<(NodeStatus, bool)>> {
        let notes =
            lease.read_notes(&Vec::from_iter(nodes.iter().map(|&node| status_name(node))))?;
        let mut heard = self.heard.lock();
        let listen = |(&node, note)| {
            let (known, since) =
                heard.entry(node).or_insert_with(|| (NodeStatus::default(), Instant::now()));
            // A note that was sent twice may land after its successor.
            if let Some(new) = decode::<NodeStatus>(note)
                .filter(|new| new.nonce != known.nonce || new.beat > known.beat)
            {
                (*known, *since) = (new, Instant::now());
            }
            (known.clone(), since.elapsed() > SILENCE)
        };
        Ok(nodes.iter().zip(notes).map(listen).collect())
    }
}
