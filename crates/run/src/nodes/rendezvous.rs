//! Bringing the nodes together before any job starts, with one attempt and one resume point.
//!
//! Node 0 opens a lease and posts a call. Each other node answers with a nonce, and goes on only
//! when the roster names that nonce, so none can join an attempt that an earlier launch left open.

use std::fs;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use tender_checkpoints::{KEEPER_MARK, Site};
use tender_pool::{Attempt, Error, Lease, LeaseId, PathContext, Pool, Result, remove_tree};

use super::crew::Crew;
use super::heartbeat::{Heartbeat, status_name};
use super::notes::{CLOCK_ERROR_NANOS, decode, encode, now, pauses};
use super::ranks::{FolderRanks, ranks_of};
use super::seat::Seat;
use super::status::NodeStatus;
use crate::job::whereabouts::mount_view;
use crate::launch::{Launch, job_name, variable};
use crate::observer::{Observer, list_some};
use crate::resume::plan::ResumePlan;
use crate::store::run_lease::RunLease;

const CALL: &str = "call";
const ROSTER: &str = "roster";
/// Once in this many looks for the roster, a node also checks that node 0 has not given up or begun again.
const CHECK_EVERY: u32 = 3;

#[derive(PartialEq, Serialize, Deserialize)]
struct Call {
    nodes: u32,
    job: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Roster {
    /// Each node's nonce, by node.
    nonces: Vec<u64>,
    /// Each node's keeper, as its status has it. `ranks` and `views` are by node too.
    keepers: Vec<Option<u32>>,
    ranks: Vec<Option<Range<u64>>>,
    views: Vec<u64>,
    /// How far the store's clock is ahead of node 0's.
    offset: i128,
    plan: ResumePlan,
}

pub(crate) struct Rendezvous<'a> {
    pub(crate) pool: &'a Pool,
    pub(crate) launch: &'a Launch,
    pub(crate) site: &'a Site,
    pub(crate) observer: &'a dyn Observer,
}

/// A node that has answered, or made, a call.
struct Joined {
    run_lease: Arc<RunLease>,
    heartbeat: Arc<Heartbeat>,
    purpose: String,
    offset: i128,
    _mark: Option<KeeperMark>,
}

/// Whoever makes this folder in the output folder is its keeper. It goes before the job starts.
struct KeeperMark(PathBuf);

impl Drop for KeeperMark {
    fn drop(&mut self) {
        let _ = remove_tree(&self.0);
    }
}

impl Rendezvous<'_> {
    /// Meets the other nodes, and returns once every node is there.
    pub(crate) fn gather(&self) -> Result<(Arc<Crew>, ResumePlan)> {
        let (node, deadline) =
            (self.launch.node, Instant::now().checked_add(self.launch.join_timeout));
        self.observer
            .note(&format!("node {} of {} is waiting for the others", node.index, node.count));
        let is_late = || deadline.is_some_and(|deadline| Instant::now() > deadline);
        let (Joined { run_lease, heartbeat, purpose, offset, .. }, roster) =
            if node.index == 0 { self.call(&is_late) } else { self.answer(&is_late) }?;
        let correction = Some(offset - roster.offset)
            .filter(|error| error.abs() > CLOCK_ERROR_NANOS)
            .unwrap_or(0);
        let by_node = || (0..node.count).zip(&roster.keepers);
        let keepers = by_node()
            .filter(|(node, keeper)| **keeper == Some(*node))
            .map(|(node, _)| node)
            .collect();
        let may_be_here =
            |(_, keeper): &(u32, &Option<u32>)| keeper.is_none_or(|own| own == node.index);
        let here = Vec::from_iter(by_node().filter(may_be_here).map(|(node, _)| node));
        let ranks = FolderRanks::of(&roster.ranks, here.iter().copied());
        let view = mount_view();
        let shares_mounts = here.iter().all(|node| roster.views.get(*node as usize) == Some(&view));
        let guests = here.into_iter().filter(|other| *other != node.index).collect();
        Ok((
            Arc::new(Crew {
                seat: Seat {
                    node,
                    purpose,
                    keepers,
                    guests,
                    ranks,
                    shares_mounts,
                    correction,
                    last_status: None,
                },
                run_lease,
                heartbeat,
            }),
            roster.plan,
        ))
    }

    fn own_call(&self) -> Call {
        Call { nodes: self.launch.node.count, job: job_name() }
    }

    fn call(&self, is_late: &dyn Fn() -> bool) -> Result<(Joined, Roster)> {
        let (pool, Launch { name, node, .. }) = (self.pool, self.launch);
        // Marks that a launch left when it was killed.
        let entries = fs::read_dir(&self.site.out).into_iter().flatten().flatten();
        entries
            .filter(|entry| entry.file_name().to_string_lossy().starts_with(KEEPER_MARK))
            .for_each(|entry| drop(KeeperMark(entry.path())));
        let purpose = format!(
            "run {name} on {} nodes ({:08x})",
            node.count,
            pool.options().environment.random() as u32
        );
        let joined = self.join(pool.open_lease(&purpose, Some(name))?, purpose)?;
        let lease = joined.run_lease.current();
        let roster = lease.post(CALL, encode(&self.own_call())?).and_then(|()| {
            let (everyone, mut pause) = (Vec::from_iter(0..node.count), pauses(node.count));
            let present = loop {
                let listed = lease.notes("nodes")?;
                let absent = everyone
                    .iter()
                    .filter(|&&node| !listed.iter().any(|note| note.key == status_name(node)));
                match Vec::from_iter(absent.map(u32::to_string)) {
                    absent if absent.is_empty() => {
                        break joined.heartbeat.hear(&lease, &everyone)?;
                    }
                    absent if is_late() => return Err(self.timed_out(&list_some(absent))),
                    _ => pause(),
                }
            };
            lease.withdraw(&[CALL.into()])?;
            pool.refresh()?;
            let roster = Roster {
                nonces: present.iter().map(|(status, _)| status.nonce).collect(),
                keepers: present.iter().map(|(status, _)| status.keeper).collect(),
                ranks: present.iter().map(|(status, _)| status.ranks.clone()).collect(),
                views: present.iter().map(|(status, _)| status.view).collect(),
                offset: joined.offset,
                plan: ResumePlan::of_launch(&pool.state(), self.launch)?,
            };
            lease.post(ROSTER, encode(&roster)?).map(|()| roster)
        });
        match roster {
            Ok(roster) => Ok((joined, roster)),
            Err(error) => Err(call_off(&joined.heartbeat, &lease, 0, error)),
        }
    }

    fn answer(&self, is_late: &dyn Fn() -> bool) -> Result<(Joined, Roster)> {
        let (pool, Launch { name, node, .. }) = (self.pool, self.launch);
        let (mut joined, mut pause) = (None::<Joined>, pauses(node.count));
        for round in (0_u32..).take_while(|_| !is_late()) {
            if let Some(own) = &joined {
                let (lease, nonce) = (own.run_lease.current(), own.heartbeat.status.lock().nonce);
                match decode::<Roster>(pool.read_note(lease.id(), ROSTER)?) {
                    Some(roster) if roster.nonces.get(node.index as usize) == Some(&nonce) => {
                        let joined =
                            joined.ok_or(Error::Internal("a node that had joined has not"))?;
                        return Ok((joined, roster));
                    }
                    Some(_) => {
                        let error = Error::Refused(format!(
                            "another process has joined as node {}; launch all the nodes again",
                            node.index
                        ));
                        return Err(call_off(&own.heartbeat, &lease, node.index, error));
                    }
                    None if round % CHECK_EVERY == 0 => {}
                    None => {
                        pause();
                        continue;
                    }
                }
                own.heartbeat
                    .hear(&lease, &[0])?
                    .iter()
                    .try_for_each(|(status, _)| check_willing(0, status))?;
            }
            pool.refresh()?;
            let state = pool.state();
            let is_new = |id: LeaseId| {
                joined.as_ref().is_none_or(|joined| joined.run_lease.current().id() < id)
            };
            for (&id, lease) in state
                .leases
                .iter()
                .rev()
                .filter(|(id, lease)| lease.run.as_ref() == Some(name) && is_new(**id))
                .collect::<Vec<_>>()
            {
                if decode(pool.read_note(id, CALL)?) == Some(self.own_call()) {
                    joined =
                        Some(self.join(pool.join_lease(id, node.index)?, lease.purpose.clone())?);
                    pause = pauses(node.count);
                    break;
                }
            }
            pause();
        }
        Err(self.timed_out(if joined.is_some() { "the others" } else { "0" }))
    }

    fn join(&self, lease: Lease, purpose: String) -> Result<Joined> {
        let node = self.launch.node.index;
        let mark = self
            .site
            .out
            .join(format!("{KEEPER_MARK}{:.8}", tender_codec::Hash::of(purpose.as_bytes())));
        // The number inside lets a node that was restarted know its own mark.
        let own = mark.join(node.to_string());
        let is_keeper = match fs::create_dir(&mark).and_then(|()| fs::create_dir(&own)) {
            Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => own.exists(),
            made => made.at(&mark).map(|()| true)?,
        };
        let mut inside = fs::read_dir(&mark).into_iter().flatten().flatten();
        let named = inside.find_map(|entry| entry.file_name().to_str()?.parse().ok());
        let heartbeat = Heartbeat::new(NodeStatus {
            nonce: self.pool.options().environment.random(),
            is_keeper,
            keeper: if is_keeper { Some(node) } else { named.filter(|other| *other != node) },
            ranks: ranks_of(self.launch.node, &self.launch.command, variable),
            view: mount_view(),
            ..NodeStatus::default()
        });
        let mark = is_keeper.then(|| KeeperMark(mark));
        let offset = offset_of(&lease, node)?;
        heartbeat.post(&lease, node, |_| {})?;
        let run_lease =
            Arc::new(RunLease::new(lease, &self.launch.name, Some((purpose.clone(), node))));
        heartbeat.beat(&run_lease, self.launch.node);
        Ok(Joined { run_lease, heartbeat, purpose, offset, _mark: mark })
    }

    fn timed_out(&self, absent: &str) -> Error {
        Error::Refused(format!(
            "of {} nodes, {absent} did not join in {} s; start each with the same --name and --pool, or raise --join-timeout, or add --node 0/1 to run alone",
            self.launch.node.count,
            self.launch.join_timeout.as_secs()
        ))
    }
}

/// How far the store's clock is ahead of this node's. The store dated the note at some time while it was being sent.
fn offset_of(lease: &Lease, node: u32) -> Result<i128> {
    let (folder, before) = (format!("clocks/{node}"), now(lease.pool()));
    lease.post(&format!("{folder}/now"), b"\n".into())?;
    let after = now(lease.pool());
    let stored = lease.notes(&folder)?.first().map_or(before, |note| note.modified.as_nanosecond());
    Ok(stored - stored.clamp(before, after))
}

fn check_willing(node: u32, status: &NodeStatus) -> Result<()> {
    status
        .refusal
        .as_ref()
        .map_or(Ok(()), |reason| Err(Error::Refused(format!("on node {node}: {reason}"))))
}

/// Tells the others why no job will start.
fn call_off(heartbeat: &Heartbeat, lease: &Lease, node: u32, error: Error) -> Error {
    let _ = heartbeat.post(lease, node, |status| status.refusal = Some(error.to_string()));
    if node == 0 {
        let _ =
            lease.withdraw(&[CALL.into()]).and_then(|()| lease.pool().close_leases(&[lease.id()]));
    }
    error
}

impl Crew {
    pub(crate) fn call_off(&self, error: Error) -> Error {
        call_off(&self.heartbeat, &self.run_lease.current(), self.seat.node.index, error)
    }

    /// Says that this node's folder is restored, and returns the attempt once every node's is. Node 0 starts it.
    pub(crate) fn start_together(&self, attempt: Attempt) -> Result<Attempt> {
        self.post(|status| status.is_ready = true)?;
        let awaited = if self.leads() { self.others() } else { vec![0] };
        let is_set = |status: &NodeStatus| {
            if self.leads() { status.is_ready } else { status.attempt.is_some() }
        };
        let refused = std::cell::Cell::new(false);
        let is_done = |status: &NodeStatus| {
            refused.set(refused.get() || status.refusal.is_some());
            is_set(status)
        };
        self.wait_for(awaited.clone(), is_done, || refused.get())?;
        let heard = self.hear(&awaited)?;
        awaited
            .iter()
            .zip(&heard)
            .try_for_each(|(&node, (status, _))| check_willing(node, status))?;
        if let Some((node, _)) = awaited.iter().zip(&heard).find(|(_, (status, _))| !is_set(status))
        {
            return Err(Error::Refused(format!(
                "node {node} fell silent before the job started; launch all the nodes again"
            )));
        }
        if self.leads() {
            let attempt = self.run_lease.current().start_attempt(attempt)?;
            return self.post(|status| status.attempt = Some(attempt.number)).map(|()| attempt);
        }
        self.run_lease.pool().refresh()?;
        let state = self.run_lease.pool().state();
        let started = heard
            .iter()
            .find_map(|(status, _)| state.runs.get(&attempt.run)?.attempts.get(&status.attempt?));
        let cause =
            "node 0 has started an attempt that the pool does not show; launch the nodes again";
        started.cloned().ok_or_else(|| Error::Missing(cause.into()))
    }
}
