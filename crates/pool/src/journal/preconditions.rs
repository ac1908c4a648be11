//! What must be true of the state for an entry to be written after it.
//!
//! Callers plan from a state that may be old. These checks run on exactly the state that the entry
//! will follow, and run again after every lost race. Each comment gives the interleaving that its
//! check prevents; the simulation shows that leaving any one out loses data.

use std::collections::BTreeMap;

use super::{Op, State};
use crate::error::Precondition;
use crate::table::Slot;
use crate::{ChunkSet, Error, ObjectId, Pool, Result, Shelf, ShelfId, Version};

pub(super) fn check(pool: &Pool, state: &State, ops: &[Op]) -> Result<()> {
    let mut checker = Checker { pool, state, added: BTreeMap::new(), needed: None };
    ops.iter().try_for_each(|op| checker.check(op))
}

/// Filters independent changes to those whose preconditions hold.
pub(crate) fn allowed(pool: &Pool, state: &State, ops: &[Op]) -> Result<Vec<Op>> {
    let mut checker = Checker { pool, state, added: BTreeMap::new(), needed: None };
    let keep = |op| match checker.check(op) {
        Err(Error::Conflict(_)) => None,
        checked => Some(checked.map(|()| Op::clone(op))),
    };
    ops.iter().filter_map(keep).collect()
}

struct Checker<'a> {
    pool: &'a Pool,
    state: &'a State,
    /// Shelves added earlier in the same entry.
    added: BTreeMap<ShelfId, &'a Shelf>,
    /// What all versions need, once it has been asked for.
    needed: Option<ChunkSet>,
}

impl<'a> Checker<'a> {
    fn check(&mut self, op: &'a Op) -> Result<()> {
        match op {
            Op::AddShelf(shelf) => {
                self.added.insert(shelf.id, shelf);
                shelf.objects().try_for_each(|(first, positions)| {
                    self.may_name(first)?;
                    let lease = self.state.leases.get(&first.lease);
                    self.require(
                        Precondition::NamedOnce,
                        lease.is_none_or(|lease| !lease.named.overlaps(&positions)),
                    )
                })
            }
            Op::ReviseShelf { was, shelf } => self.check_revision(*was, shelf),
            Op::ReleaseShelf { shelf } => {
                let unneeded =
                    self.state.shelves.contains_key(shelf) && self.needed()?.on(*shelf).is_none();
                self.require(Precondition::Unneeded, unneeded)
            }
            Op::Commit(version) => self.check_commit(version),
            Op::Twin { twin, .. } => {
                self.require(Precondition::CaptureIsNew, !self.state.has_committed(&twin.capture))
            }
            Op::Expire { name, number, trashed_in } => {
                let now = self.state.find(name, *number).and_then(|held| held.trashed_in);
                self.require(Precondition::StillInTrash, now == Some(*trashed_in))
            }
            _ => Ok(()),
        }
    }

    fn check_commit(&self, version: &Version) -> Result<()> {
        // What is left of a version has the original's capture, and may be as cold as it was.
        let is_new = version.origin.is_none();
        let repeated = is_new
            && version.capture.as_ref().is_some_and(|capture| self.state.has_committed(capture));
        self.require(Precondition::CaptureIsNew, !repeated)?;
        version.needs.pointer().map_or(Ok(()), |pointer| self.may_name(pointer.object))?;
        for stretch in self.pool.stretches(&version.needs)? {
            let shelf = self.added.get(&stretch.0).copied().or(self
                .state
                .shelves
                .get(&stretch.0)
                .map(|shelf| &**shelf));
            let usable = match shelf {
                None => false,
                Some(shelf)
                    if shelf.held == shelf.slots
                        && shelf.damaged == 0
                        && !self.state.has_archived(shelf) =>
                {
                    stretch.ordinals().end <= shelf.slots
                }
                Some(shelf) => {
                    let table = self.pool.table_of(shelf)?;
                    let is_usable = |slot: &Slot| {
                        !(slot.damaged || is_new && self.state.is_archive(table.tier_of(slot)))
                    };
                    stretch.ordinals().all(|ordinal| table.slot(ordinal).is_some_and(is_usable))
                }
            };
            self.require(Precondition::NeedsHeld, usable)?;
        }
        Ok(())
    }

    fn check_revision(&mut self, was: ObjectId, revised: &Shelf) -> Result<()> {
        let current = self.state.shelves.get(&revised.id);
        self.require(
            Precondition::TableUnchanged,
            current.is_some_and(|shelf| shelf.table.object == was),
        )?;
        // Whatever else a revision names is kept from the table that it replaces.
        self.may_name(revised.table.object)?;
        if current.is_some_and(|shelf| shelf.held == revised.held) {
            return Ok(());
        }
        let table = self.pool.table_of(revised)?;
        let is_kept = |ordinal| table.slot(ordinal).is_some();
        let all_kept = self
            .needed()?
            .on(revised.id)
            .is_none_or(|needed| needed.iter().cloned().flatten().all(is_kept));
        self.require(Precondition::Unneeded, all_kept)
    }

    fn may_name(&self, object: ObjectId) -> Result<()> {
        self.require(Precondition::LeaseOpen, self.state.leases.contains_key(&object.lease))
    }

    fn needed(&mut self) -> Result<&ChunkSet> {
        let needed = match self.needed.take() {
            Some(needed) => needed,
            None => self.pool.needed_by(self.state.held().map(|held| &*held.version))?,
        };
        Ok(self.needed.insert(needed))
    }

    fn require(&self, precondition: Precondition, holds: bool) -> Result<()> {
        self.pool.require(precondition, holds)
    }
}

impl Pool {
    pub(crate) fn require(&self, precondition: Precondition, holds: bool) -> Result<()> {
        #[cfg(feature = "testing")]
        let holds = holds || self.options().waived == Some(precondition);
        if holds { Ok(()) } else { Err(Error::Conflict(precondition)) }
    }
}
