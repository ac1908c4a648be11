//! A writer's claim on the objects that it uploads.
//!
//! While a lease is open, nothing under it is swept. Once closed it never reopens, so whatever it
//! uploaded and no entry named is garbage for good.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use tender_codec::Hash;
use tender_storage::Bytes;

use crate::table::Table;
use crate::{
    Error, LeaseId, MetaRef, Name, ObjectId, Op, Pool, Precondition, Result, Shelf, ShelfId, State,
    Version, VersionId,
};

/// The object whose timestamp shows that an idle lease's holder is alive.
pub(crate) const HEARTBEAT: &str = "alive";
const HEARTBEAT_EVERY: SignedDuration = SignedDuration::from_mins(10);

pub struct Lease {
    pool: Pool,
    id: LeaseId,
    /// Tells this handle's objects from those of others who share the lease.
    pub(crate) writer: u32,
    counter: AtomicU32,
    last_heartbeat: Mutex<Timestamp>,
    /// Whether the lease is for a dry run, so that nothing given to it is written.
    pub(crate) is_rehearsal: bool,
}

impl Pool {
    /// Opens a lease. `purpose` is shown to users. What the lease stores is billed to `run`.
    pub fn open_lease(&self, purpose: &str, run: Option<&Name>) -> Result<Lease> {
        let seen = run.map(|run| (run, self.state()));
        let entry = self.transact(|state| {
            if let Some((run, seen)) = &seen {
                state.check_not_renamed(run, seen)?;
            }
            Ok(vec![Op::OpenLease { purpose: purpose.into(), run: run.cloned() }])
        })?;
        Ok(self.lease_opened_by(entry))
    }

    /// A share in the run's open lease that has this purpose. If there is none, it is opened.
    pub fn share_lease(&self, purpose: &str, run: &Name, writer: u32) -> Result<Lease> {
        let (mut found, seen) = (None, self.state());
        let entry = self.transact(|state| {
            state.check_not_renamed(run, &seen)?;
            found =
                state.leases.iter().find(|(_, lease)| lease.purpose == purpose).map(|(id, _)| *id);
            Ok(Vec::from_iter(
                found
                    .is_none()
                    .then(|| Op::OpenLease { purpose: purpose.into(), run: Some(run.clone()) }),
            ))
        })?;
        found.map_or_else(|| Ok(self.lease_opened_by(entry)), |id| self.join_lease(id, writer))
    }

    /// A handle on a lease that someone else opened. Its writer is the first free number from `writer` on.
    pub fn join_lease(&self, id: LeaseId, writer: u32) -> Result<Lease> {
        let mut lease = self.lease_opened_by(id.0);
        lease.writer = lease.claim_writer(writer.max(1))?;
        Ok(lease)
    }

    pub(crate) fn lease_opened_by(&self, entry: u64) -> Lease {
        let now = self.options().environment.now();
        Lease {
            pool: self.clone(),
            id: LeaseId(entry),
            writer: 0,
            counter: AtomicU32::new(0),
            last_heartbeat: Mutex::new(now),
            is_rehearsal: false,
        }
    }

    /// Closes those of the leases that are still open.
    pub fn close_leases(&self, leases: &[LeaseId]) -> Result<()> {
        let open = |state: &State| {
            Ok(leases
                .iter()
                .filter(|lease| state.leases.contains_key(lease))
                .map(|&lease| Op::CloseLease { lease })
                .collect())
        };
        self.transact(open).map(drop)
    }
}

impl Lease {
    pub fn id(&self) -> LeaseId {
        self.id
    }

    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    pub fn close(self) -> Result<()> {
        self.pool.close_leases(&[self.id])
    }

    /// Keeps rules off a version for as long as the lease is open.
    pub fn pin(&self, version: &Version) -> Result<()> {
        let read = |state: &State| {
            let VersionId { name, number } = state.id_now(version.id());
            Ok(vec![Op::Read { name, number, lease: Some(self.id) }])
        };
        self.pool.transact(read).map(drop)
    }

    /// Shows that the lease's holder is alive. Call it often during long work. A missed beat at
    /// worst costs the lease, so it cannot fail.
    pub fn keep_alive(&self) {
        let now = self.pool.options().environment.now();
        let mut last = self.last_heartbeat.lock();
        if now.duration_since(*last).abs() >= HEARTBEAT_EVERY && !self.is_rehearsal {
            *last = now;
            drop(last);
            let _ = self
                .pool
                .store()
                .put(&(self.id.folder() + HEARTBEAT), vec![Bytes::from("alive\n")]);
        }
    }

    /// Tells a swept lease from damage. A lease's own objects go missing when a tidy has closed it,
    /// and that is no damage. After damage, the handle's state is the newest.
    pub(crate) fn unless_swept<T>(&self, result: Result<T>) -> Result<T> {
        if matches!(result, Err(Error::Damaged(_))) {
            self.pool.refresh()?;
            if self.pool.state().has_closed(self.id) {
                return Err(Error::Conflict(Precondition::LeaseOpen));
            }
        }
        result
    }

    pub(crate) fn next_id(&self) -> ObjectId {
        ObjectId {
            lease: self.id,
            writer: self.writer,
            counter: self.counter.fetch_add(1, Ordering::Relaxed),
        }
    }

    /// Stores an object and its mirror.
    pub(crate) fn write_meta(&self, bytes: Vec<u8>) -> Result<MetaRef> {
        let bytes = Bytes::from(bytes);
        let pointer =
            MetaRef { object: self.next_id(), hash: Hash::of(&bytes), bytes: bytes.len() as u64 };
        let keys = pointer.keys().into_iter().filter(|_| !self.is_rehearsal);
        self.pool.transfers().map(keys, |key| {
            Ok(self.pool.store().put_fixed(&key, vec![bytes.clone()], &false.into())?)
        })?;
        Ok(pointer)
    }

    /// Stores a table, and returns the record that an entry needs to name it.
    pub(crate) fn write_table(&self, mut table: Table) -> Result<Arc<Shelf>> {
        table.forget_unused_packs();
        let own = table.packs.iter_mut().filter(|(id, _)| id.lease == self.id && !table.pages);
        own.for_each(|(_, pack)| pack.has_parity |= self.pool.wants_parity(&pack.tier));
        let shelf = table.record(self.write_meta(table.encode())?);
        self.pool.tables().insert(&shelf.table, Arc::new(table));
        Ok(Arc::new(shelf))
    }

    /// Edits a shelf's newest table, starting again if someone else revises it first.
    pub(crate) fn revise(&self, id: ShelfId, edit: impl Fn(&mut Table)) -> Result<()> {
        loop {
            let Some(shelf) = self.pool.state().shelves.get(&id).cloned() else { return Ok(()) };
            let Some(before) = self.pool.table_unless_revised(&shelf)? else { continue };
            let mut table = Table::clone(&before);
            edit(&mut table);
            if table == *before {
                return Ok(());
            }
            match self.replace_table(&shelf, table) {
                Err(Error::Conflict(Precondition::TableUnchanged)) => {}
                done => return done,
            }
        }
    }

    /// Replaces a shelf's table. `table` may name only packs of `was`, and packs of this lease.
    fn replace_table(&self, was: &Shelf, table: Table) -> Result<()> {
        let shelf = self.write_table(table)?;
        self.pool
            .transact(|_| Ok(vec![Op::ReviseShelf { was: was.table.object, shelf: shelf.clone() }]))
            .map(drop)
    }
}
