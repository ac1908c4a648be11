//! One attempt on several nodes, which talk only through notes under their shared lease.
//!
//! Node 0 calls the others together (`muster`). Of those that share an output folder, one is its
//! keeper: it restores and captures for them all. With one keeper, that is all. With several, each
//! stores its share of every save (`shares`), and node 0 joins the shares (`assemble`) in one entry.

mod assemble;
mod muster;
mod pairing;
mod parting;
mod radio;
mod save;
mod shares;

use std::sync::Arc;
use std::time::Duration;

pub(crate) use assemble::Assembler;
pub(crate) use muster::Muster;
use radio::{Announced, Radio, Status, status_name};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
pub(crate) use shares::{Share, Shares};
use tender_pool::{Checkpoint, Error, Lease, Part, Pool, Result};

use crate::Node;
use crate::job::Ending;
use crate::store::spool::Record;
use crate::store::tenancy::Tenancy;

/// The folders of notes that hold the shares of saves, and each keeper's output.
const SHARES: &str = "shares";
const OUTPUTS: &str = "outputs";
const POLL_MIN: Duration = Duration::from_millis(50);
const POLL_MAX: Duration = Duration::from_secs(2);

/// One node's place in an attempt.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Seat {
    pub(crate) node: Node,
    /// Of the lease.
    purpose: String,
    keepers: Vec<u32>,
    /// Nanoseconds that turn this node's clock into node 0's. Zero if they agree as far as the store can tell.
    correction: i128,
    /// Set once its job has ended.
    last_status: Option<Status>,
}

impl Seat {
    pub(crate) fn is_keeper(&self) -> bool {
        self.keepers.contains(&self.node.index)
    }

    pub(crate) fn is_scattered(&self) -> bool {
        self.keepers.len() > 1
    }

    pub(crate) fn folders(&self) -> u32 {
        self.keepers.len() as u32
    }
}

/// A share that is in the pool.
#[derive(Serialize, Deserialize)]
struct Sent {
    node: u32,
    share: Share,
    record: Checkpoint,
    part: Part,
}

pub(crate) struct Crew {
    pub(crate) seat: Seat,
    pub(crate) tenancy: Arc<Tenancy>,
    radio: Arc<Radio>,
}

fn encode(note: &impl Serialize) -> Result<Vec<u8>> {
    serde_json::to_vec(note).map_err(|error| {
        Error::Refused(format!("a note to the other nodes cannot be written: {error}"))
    })
}

fn decode<T: DeserializeOwned>(note: Option<impl AsRef<[u8]>>) -> Option<T> {
    serde_json::from_slice(note?.as_ref()).ok()
}

/// Pauses that start short and grow.
fn pauses() -> impl FnMut() {
    let mut pause = POLL_MIN;
    move || {
        std::thread::sleep(pause);
        pause = POLL_MAX.min(pause * 5 / 4);
    }
}

/// In nanoseconds, by this node's own clock.
fn now(pool: &Pool) -> i128 {
    pool.options().environment.now().as_nanosecond()
}

impl Crew {
    /// For a process that finishes another's spool. `None` if the attempt's lease has been closed.
    pub(crate) fn rejoin(pool: &Pool, record: &Record, seat: &Seat) -> Result<Option<Arc<Self>>> {
        let state = pool.state();
        let Some((&id, _)) = state.leases.iter().find(|(_, lease)| lease.purpose == seat.purpose)
        else {
            return Ok(None);
        };
        let node = seat.node.index;
        let posted: Status = decode(pool.read_note(id, &status_name(node))?).unwrap_or_default();
        let mut status = Status { beat: posted.beat, ..seat.last_status.clone().unwrap_or(posted) };
        status.ending = status.ending.or(Some(Ending::Died));
        let tenancy = Arc::new(Tenancy::new(
            pool.join_lease(id, node)?,
            &record.run,
            Some((seat.purpose.clone(), node)),
        ));
        Ok(Some(Arc::new(Self { seat: seat.clone(), tenancy, radio: Radio::new(status) })))
    }

    pub(crate) fn leads(&self) -> bool {
        self.seat.node.index == 0
    }

    fn post(&self, change: impl FnOnce(&mut Status)) -> Result<()> {
        self.radio.post(&self.tenancy.lease(), self.seat.node.index, change)
    }

    fn hear(&self, nodes: &[u32]) -> Result<Vec<(Status, bool)>> {
        self.radio.hear(&self.tenancy.lease(), nodes)
    }

    fn others(&self) -> Vec<u32> {
        (0..self.seat.node.count).filter(|&node| node != self.seat.node.index).collect()
    }

    /// Returns once each of these nodes is done or silent, or `is_over` says to stop waiting.
    fn wait_for(
        &self,
        mut awaited: Vec<u32>,
        is_done: impl Fn(&Status) -> bool,
        is_over: impl Fn() -> bool,
    ) -> Result<()> {
        let mut pause = pauses();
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

    fn announce(&self, save: Announced) {
        /// More than the spool holds of one series.
        const SAVES_MAX: usize = 128;
        if self.radio.status.lock().saves.contains(&save) {
            return;
        }
        self.radio.tell(|status| {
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
        let known = self.radio.status.lock().saves.iter().find(is_it).map_or(0, |save| save.shares);
        // A Tender that was killed may not have told of it.
        if known <= share.index {
            let (path, series) = (record.path.clone(), record.series.clone());
            self.announce(Announced { path, series, began: share.began, shares: share.index + 1 });
        }
        self.radio.tell(|_| {});
        Ok(())
    }

    pub(crate) fn send_output(&self, lease: &Lease, part: &Part) -> Result<()> {
        lease.post(&format!("{OUTPUTS}/{}", self.seat.node.index), encode(part)?)
    }
}
