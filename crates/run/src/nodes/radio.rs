//! Each node's status: posting this one's every few seconds, and hearing the others'.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};
use tender_pool::{Lease, Report, Result};

use super::{decode, encode};
use crate::job::Ending;
use crate::store::tenancy::Tenancy;

pub(super) const BEAT: Duration = Duration::from_secs(5);
/// After news, this many beats come a second apart, since node 0 may be waiting to hear that nothing followed.
const QUICK_BEATS: u32 = 3;
/// A node whose status has not changed for this long is taken for dead.
const SILENCE: Duration = Duration::from_secs(20);

/// All that a node tells the others about itself. Each note replaces the one before.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct Status {
    /// Tells this process from an earlier one with the same number.
    pub(super) nonce: u64,
    pub(super) beat: u64,
    pub(super) is_keeper: bool,
    pub(super) is_ready: bool,
    /// Why its job cannot start.
    pub(super) refusal: Option<String>,
    /// Set by node 0 once all are ready.
    pub(super) attempt: Option<u32>,
    /// Until this time its job was alive and in no save, and all that it had written is in `saves`.
    pub(super) quiet_until: i128,
    /// The last few, oldest first.
    pub(super) saves: VecDeque<Announced>,
    /// Those that it has ever had a share of.
    pub(super) series: BTreeSet<String>,
    pub(super) ending: Option<Ending>,
    pub(super) report: Option<Report>,
    /// What it has asked of the pool, for node 0 to record.
    pub(super) used: tender_pool::Used,
    /// Whether all its shares and its output are in the pool.
    pub(super) is_drained: bool,
    /// Node 0's last word: whether the newest checkpoint is stored.
    pub(super) is_stored: Option<bool>,
}

/// A save that a node has seen begin.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Announced {
    pub(super) path: String,
    pub(super) series: String,
    pub(super) began: i128,
    /// How many shares of it the node has or is waiting to take.
    pub(super) shares: u32,
}

/// This node's voice, and what it has heard from the others.
pub(super) struct Radio {
    pub(super) status: Mutex<Status>,
    quick_beats: Mutex<u32>,
    news: Condvar,
    /// Held across a post, so that posts land in order.
    posting: Mutex<()>,
    /// By node, with when it last changed.
    heard: Mutex<BTreeMap<u32, (Status, Instant)>>,
}

pub(super) fn status_name(node: u32) -> String {
    format!("nodes/{node}")
}

impl Radio {
    pub(super) fn new(status: Status) -> Arc<Self> {
        let (quick_beats, news, posting, heard) = Default::default();
        Arc::new(Self { status: Mutex::new(status), quick_beats, news, posting, heard })
    }

    /// Posts the status every few seconds, for as long as both of these live.
    pub(super) fn beat(self: &Arc<Self>, tenancy: &Arc<Tenancy>, node: u32) {
        let (radio, tenancy): (Weak<Self>, _) = (Arc::downgrade(self), Arc::downgrade(tenancy));
        std::thread::spawn(move || {
            while let Some(radio) = radio.upgrade() {
                let mut quick = radio.quick_beats.lock();
                let pause = if *quick > 0 { BEAT / 5 } else { BEAT };
                *quick = quick.saturating_sub(1);
                // News that comes during a quick pause waits for its end, which bounds the requests.
                radio.news.wait_while_for(&mut quick, |quick| pause != BEAT || *quick == 0, pause);
                drop(quick);
                let Some(tenancy) = tenancy.upgrade() else { return };
                let _ = radio.post(&tenancy.lease(), node, |_| {});
            }
        });
    }

    pub(super) fn post(
        &self,
        lease: &Lease,
        node: u32,
        change: impl FnOnce(&mut Status),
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
    pub(super) fn tell(&self, change: impl FnOnce(&mut Status)) {
        change(&mut self.status.lock());
        *self.quick_beats.lock() = QUICK_BEATS;
        self.news.notify_all();
    }

    /// The newest status of each of these nodes, and whether it has fallen silent.
    pub(super) fn hear(&self, lease: &Lease, nodes: &[u32]) -> Result<Vec<(Status, bool)>> {
        let notes =
            lease.read_notes(&Vec::from_iter(nodes.iter().map(|&node| status_name(node))))?;
        let mut heard = self.heard.lock();
        let listen = |(&node, note)| {
            let (known, since) =
                heard.entry(node).or_insert_with(|| (Status::default(), Instant::now()));
            // A note that was sent twice may land after its successor.
            if let Some(new) = decode::<Status>(note)
                .filter(|new| new.nonce != known.nonce || new.beat > known.beat)
            {
                (*known, *since) = (new, Instant::now());
            }
            (known.clone(), since.elapsed() > SILENCE)
        };
        Ok(nodes.iter().zip(notes).map(listen).collect())
    }
}
