//! Deciding what a tidy will do.

use std::collections::BTreeSet;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use tender_policy::Settings;
use tender_pool::{
    Held, LeaseId, ObjectId, OpenLease, Ordinals, Pool, Result, Shelf, State, Survey,
};
use tender_storage::Unfinished;

#[derive(Debug, Default)]
pub struct Plan {
    /// Leases whose writers have gone silent.
    pub close: Vec<Stale>,
    /// Versions whose time in the trash is up.
    pub expire: Vec<Held>,
    /// Shelves that no version needs.
    pub release: Vec<Arc<Shelf>>,
    pub compact: Vec<Compaction>,
    /// The count and size of objects that nothing names, those of the leases to close included.
    pub sweep: (u64, u64),
    pub abandon: Vec<Unfinished>,
    /// What is left alone because it cannot be read.
    pub warnings: Vec<String>,
}

#[derive(Debug)]
pub struct Stale {
    pub id: LeaseId,
    pub lease: OpenLease,
    pub last_seen: Timestamp,
}

/// Packs of one shelf to rewrite without their dead chunks.
#[derive(Debug)]
pub struct Compaction {
    pub shelf: Arc<Shelf>,
    pub(crate) needed: Ordinals,
    pub packs: BTreeSet<ObjectId>,
    pub copied_bytes: u64,
    pub freed_bytes: u64,
}

impl Plan {
    pub fn released_bytes(&self) -> u64 {
        self.release.iter().map(|shelf| shelf.stored_bytes()).sum()
    }

    pub fn compacted_bytes(&self) -> u64 {
        self.compact.iter().map(|compaction| compaction.freed_bytes).sum()
    }

    pub fn freed_bytes(&self) -> u64 {
        self.released_bytes() + self.compacted_bytes() + self.sweep.1
    }

    pub fn is_empty(&self) -> bool {
        self.close.len()
            + self.expire.len()
            + self.release.len()
            + self.compact.len()
            + self.abandon.len()
            == 0
            && self.sweep.0 == 0
    }
}

/// Only reads. Ages run from the store's timestamps to `now`.
pub fn plan(pool: &Pool, settings: &Settings, now: Timestamp) -> Result<Plan> {
    let state = pool.state();
    let Survey { garbage, leases, mut unfinished } = pool.survey(&state)?;
    let dated_entries = state
        .held()
        .filter_map(|held| held.trashed_in)
        .chain(state.leases.keys().map(|lease| lease.0));
    let written =
        dated_entries.min().map(|first| pool.entry_times(first)).transpose()?.unwrap_or_default();
    let time_of = |entry: u64| written.get(&entry).copied().unwrap_or(now);
    let is_older =
        |time: Timestamp, age: SignedDuration| age.is_zero() || now.duration_since(time) >= age;

    unfinished.retain(|upload| is_older(upload.started, settings.tidy.abandoned_after));
    let mut plan = Plan { sweep: garbage, abandon: unfinished, ..Plan::default() };
    let mut pending = BTreeSet::new();
    for (&id, lease) in &state.leases {
        let (last_wrote, (count, bytes)) = leases.get(&id).copied().unwrap_or_default();
        let last_seen = last_wrote.max(time_of(id.0));
        if is_older(last_seen, settings.tidy.abandoned_after) {
            plan.close.push(Stale { id, lease: lease.clone(), last_seen });
            plan.sweep = (plan.sweep.0 + count, plan.sweep.1 + bytes);
        } else {
            pending.extend(&lease.pending);
        }
    }

    let is_due = |held: &&Held| {
        held.trashed_in.is_some_and(|entry| is_older(time_of(entry), settings.trash.keep))
    };
    let (due, staying): (Vec<_>, Vec<_>) = state.held().partition(is_due);
    plan.expire = due.into_iter().cloned().collect();
    plan_shelves(pool, &state, &staying, &pending, settings, &mut plan)?;
    Ok(plan)
}

fn plan_shelves(
    pool: &Pool,
    state: &State,
    staying: &[&Held],
    pending: &BTreeSet<tender_pool::ShelfId>,
    settings: &Settings,
    plan: &mut Plan,
) -> Result<()> {
    let needed = pool.needed_by(staying.iter().map(|held| &*held.version))?;
    let mut sparse = Vec::new();
    for shelf in state.shelves.values().filter(|shelf| !pending.contains(&shelf.id)) {
        match needed.on(shelf.id) {
            None => plan.release.push(shelf.clone()),
            Some(ordinals)
                if ordinals.iter().map(ExactSizeIterator::len).sum::<usize>()
                    < shelf.held as usize =>
            {
                sparse.push((shelf, ordinals))
            }
            Some(_) => {}
        }
    }
    pool.pack_use(sparse.into_iter(), |shelf, needed, packs| {
        let mut packs = packs.unwrap_or_else(|cause| {
            plan.warnings.push(format!("shelf {} is left as it is: {cause}", shelf.id.0));
            Vec::new()
        });
        packs.retain(|pack| settings.tidy.should_compact(pack.bytes, pack.needed_bytes));
        if !packs.is_empty() {
            plan.compact.push(Compaction {
                shelf: shelf.clone(),
                needed: needed.clone(),
                packs: packs.iter().map(|pack| pack.pack).collect(),
                copied_bytes: packs.iter().map(|pack| pack.needed_bytes).sum(),
                freed_bytes: packs
                    .iter()
                    .map(|pack| pack.bytes.saturating_sub(pack.needed_bytes) * shelf.pack_copies())
                    .sum(),
            });
        }
    })
}
