//! One attempt on several nodes, which talk only through notes under their shared lease.
//!
//! Node 0 calls the others together (`muster`). Of those that share an output folder, one is its
//! keeper: it restores and captures for them all. With one keeper, that is all. With several, each
//! stores its share of every save (`shares`), and node 0 joins the shares (`assemble`) in one entry.

mod assemble;
mod muster;
mod pairing;
mod shares;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

pub(crate) use assemble::Assembler;
pub(crate) use muster::Muster;
use parking_lot::{Condvar, Mutex};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
pub(crate) use shares::{Share, Shares};
use tender_pool::{Checkpoint, Error, Lease, Outcome, Part, Pool, Report, Result, Waits};

use crate::Node;
use crate::job::Ending;
use crate::job::probe::Probe;
use crate::store::spool::Record;
use crate::store::tenancy::Tenancy;

/// The folders of notes that hold the shares of saves, and each keeper's output.
const SHARES: &str = "shares";
const OUTPUTS: &str = "outputs";
const BEAT: Duration = Duration::from_secs(5);
/// After news, this many beats come a second apart, since node 0 may be waiting to hear that nothing followed.
const QUICK_BEATS: u32 = 3;
/// A node whose status has not changed for this long is taken for dead.
const SILENCE: Duration = Duration::from_secs(20);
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

/// All that a node tells the others about itself. Each note replaces the one before.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
struct Status {
    /// Tells this process from an earlier one with the same number.
    nonce: u64,
    beat: u64,
    is_keeper: bool,
    is_ready: bool,
    /// Why its job cannot start.
    refusal: Option<String>,
    /// Set by node 0 once all are ready.
    attempt: Option<u32>,
    /// By its own clock: until this time its job was alive and in no save, and all that it had written is in `saves`.
    quiet_until: i128,
    /// The last few, oldest first.
    saves: VecDeque<Announced>,
    /// Those that it has ever had a share of.
    series: BTreeSet<String>,
    ending: Option<Ending>,
    report: Option<Report>,
    /// Whether all its shares and its output are in the pool.
    is_drained: bool,
    /// Node 0's last word: whether the newest checkpoint is stored.
    is_stored: Option<bool>,
}

/// A save that a node has seen begin.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Announced {
    path: String,
    series: String,
    began: i128,
    /// How many shares of it the node has or is waiting to take.
    shares: u32,
}

/// A share that is in the pool.
#[derive(Serialize, Deserialize)]
struct Sent {
    node: u32,
    share: Share,
    record: Checkpoint,
    part: Part,
}

/// This node's voice, and what it has heard from the others.
struct Radio {
    status: Mutex<Status>,
    /// Set while the job runs.
    probe: Mutex<Option<Probe>>,
    quick_beats: Mutex<u32>,
    news: Condvar,
    /// Held across a post, so that posts land in order.
    posting: Mutex<()>,
    /// By node, with when it last changed.
    heard: Mutex<BTreeMap<u32, (Status, Instant)>>,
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

fn status_name(node: u32) -> String {
    format!("nodes/{node}")
}

/// Pauses that start short and grow.
fn pauses() -> impl FnMut() {
    let mut pause = POLL_MIN;
    move || {
        std::thread::sleep(pause);
        pause = POLL_MAX.min(pause * 5 / 4);
    }
}

impl Radio {
    fn new(status: Status) -> Arc<Self> {
        let (probe, quick_beats, news, posting, heard) = Default::default();
        Arc::new(Self { status: Mutex::new(status), probe, quick_beats, news, posting, heard })
    }

    /// Posts the status every few seconds, for as long as both of these live.
    fn beat(self: &Arc<Self>, tenancy: &Arc<Tenancy>, node: u32) {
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

    fn post(&self, lease: &Lease, node: u32, change: impl FnOnce(&mut Status)) -> Result<()> {
        change(&mut self.status.lock());
        let _turn = self.posting.lock();
        let is_quiet = self.probe.lock().as_ref().is_some_and(|probe| !probe.is_saving());
        let mut status = self.status.lock();
        status.beat += 1;
        status.quiet_until = if is_quiet { now(lease.pool()) } else { status.quiet_until };
        let note = encode(&*status)?;
        drop(status);
        lease.post(&status_name(node), note)
    }

    /// The newest status of each of these nodes, and whether it has fallen silent.
    fn hear(&self, lease: &Lease, nodes: &[u32]) -> Result<Vec<(Status, bool)>> {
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
        let (node, mut status): (_, Status) = (
            seat.node.index,
            decode(pool.read_note(id, &status_name(seat.node.index))?).unwrap_or_default(),
        );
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

    /// Changes the status without waiting for the pool.
    fn tell(&self, change: impl FnOnce(&mut Status)) {
        change(&mut self.radio.status.lock());
        *self.radio.quick_beats.lock() = QUICK_BEATS;
        self.radio.news.notify_all();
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

    pub(crate) fn job_has_started(&self, probe: &Probe) {
        *self.radio.probe.lock() = Some(probe.clone());
    }

    /// Returns how the job ended as far as this node's folder goes. A keeper first waits for the
    /// nodes that may still be writing there.
    pub(crate) fn job_has_ended(&self, ending: Ending) -> Ending {
        let was_quiet = self.radio.probe.lock().take().is_some_and(|probe| !probe.is_saving());
        let until = was_quiet.then(|| now(self.tenancy.pool()));
        self.tell(|status| status.quiet_until = until.unwrap_or(status.quiet_until));
        let guests = Vec::from_iter(
            (0..self.seat.node.count).filter(|node| !self.seat.keepers.contains(node)),
        );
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

    /// Call it once the job's last saves are announced.
    pub(crate) fn all_is_captured(&self, ending: Ending, report: Report) {
        self.tell(|status| (status.ending, status.report) = (Some(ending), Some(report)));
    }

    fn announce(&self, save: Announced) {
        /// More than the spool holds of one series.
        const SAVES_MAX: usize = 128;
        if self.radio.status.lock().saves.contains(&save) {
            return;
        }
        self.tell(|status| {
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
        self.tell(|_| {});
        Ok(())
    }

    pub(crate) fn send_output(&self, lease: &Lease, part: &Part) -> Result<()> {
        lease.post(&format!("{OUTPUTS}/{}", self.seat.node.index), encode(part)?)
    }

    /// Says that this node has sent all that it has.
    pub(crate) fn sign_off(&self, report: Report) -> Result<()> {
        self.post(|status| (status.report, status.is_drained) = (Some(report), true))
    }

    /// For node 0: returns once the others have signed off. If its own job died theirs may hang, so
    /// it then waits only for those that have ended or have something on its way.
    pub(crate) fn wait_for_sign_offs(
        &self,
        ending: Ending,
        is_over: impl Fn() -> bool,
    ) -> Result<()> {
        let start = Instant::now();
        let is_hanging = |status: &Status| {
            ending == Ending::Died && status.ending.is_none() && start.elapsed() > BEAT
        };
        self.wait_for(self.others(), |status| status.is_drained || is_hanging(status), is_over)
    }

    /// For the others: whether node 0 has stored the newest checkpoint. `None` if it will not say.
    pub(crate) fn wait_for_last_word(&self, is_over: impl Fn() -> bool) -> Result<Option<bool>> {
        let (pool, lease) = (self.tenancy.pool(), self.tenancy.lease().id());
        self.wait_for(vec![0], |status| status.is_stored.is_some(), is_over)?;
        let word = self.hear(&[0])?.into_iter().find_map(|(status, _)| status.is_stored);
        // A tidy may have swept the word, with the lease that node 0 closed after it.
        pool.refresh()
            .map(|()| word.or((!pool.state().leases.contains_key(&lease)).then_some(true)))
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
        let report = others.into_iter().fold(own, |all, (status, _)| merged(all, status.report));
        self.tenancy.lease().report(&report, is_drained)?;
        self.post(|status| status.is_stored = Some(is_stored)).map(|()| is_stored)
    }
}

/// One rank that waits holds all of them, so the longest wait counts. A node that never reported has failed.
fn merged(all: Report, node: Option<Report>) -> Report {
    let outcome = match (all.outcome, node.as_ref().and_then(|node| node.outcome)) {
        (Some(Outcome::Preempted), _) | (_, Some(Outcome::Preempted)) => Some(Outcome::Preempted),
        (Some(Outcome::Succeeded), other) => other.or(Some(Outcome::Failed)),
        (own, _) => own,
    };
    let Some(node) = node else { return Report { outcome, ..all } };
    let waits = Waits {
        data_micros: all.waits.data_micros.max(node.waits.data_micros),
        checkpoint_micros: all.waits.checkpoint_micros.max(node.waits.checkpoint_micros),
        restore_micros: all.waits.restore_micros.max(node.waits.restore_micros),
    };
    Report {
        outcome,
        waits,
        world_size: all.world_size.max(node.world_size),
        requests: all.requests + node.requests,
        ..all
    }
}
