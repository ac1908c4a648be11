//! Making sure, just before a commit, of the packs that a version shares with earlier ones.
//!
//! The journal says only what Tender has stored. A lifecycle rule, a purge of a scratch disk or rot may
//! have taken it since. So each shared pack costs one request, and one that may have rotted is read.
//! What is found wanting is marked as damaged, and the write that follows uploads it again.

use std::collections::BTreeSet;
use std::sync::Arc;

use tender_storage::{ErrorKind, Stat};

use super::builder::Built;
use crate::error::{if_present, if_readable};
use crate::examine::WrongMarks;
use crate::ids::Address;
use crate::table::Table;
use crate::want::Want;
use crate::{Error, Lease, ObjectId, Pool, Precondition, Result, Shelf, Version};

/// A chunk, with the cause if a new version cannot rely on it.
type CheckedChunk = (Want<()>, Option<String>);

impl Lease {
    /// Fails with [`Precondition::NeedsHeld`] if the version must be built again.
    pub(super) fn check_shared(&self, built: &Built) -> Result<()> {
        let pool = self.pool();
        let fresh = BTreeSet::from_iter(built.shelves.iter().map(|shelf| shelf.id));
        let shared = Vec::from_iter(built.needed.shelves().filter(|(id, _)| !fresh.contains(id)));
        let is_waived = pool.require(Precondition::SharedIsThere, false).is_ok();
        if shared.is_empty() || is_waived {
            return Ok(());
        }
        pool.refresh()?;
        let (suspects, mut marks, mut examined, mut lost) =
            (pool.suspects()?, WrongMarks::default(), Vec::new(), None);
        let tables = pool.transfers().map(&shared, |&(id, needed)| {
            pool.require(Precondition::NeedsHeld, pool.state().shelves.contains_key(&id))?;
            let (shelf, table) = match pool.shelf_and_table(id) {
                Err(Error::Damaged(_)) => return Err(Error::Conflict(Precondition::NeedsHeld)),
                found => found?,
            };
            pool.keep_table(&shelf, &table)?;
            let packs = Vec::from_iter(table.packs_with(needed).map(|(pack, _)| pack));
            Ok((id, packs))
        })?;
        let packs =
            tables.iter().flat_map(|(id, packs)| packs.iter().map(move |pack| Ok((*id, *pack))));
        let judge = |(id, pack)| {
            self.keep_alive();
            let table = pool.table(id).map_err(|error| match error {
                Error::Damaged(_) => Error::Conflict(Precondition::NeedsHeld),
                other => other,
            })?;
            Ok((pack, pool.judge_pack(&table, pack, suspects.contains(&pack))?))
        };
        pool.transfers().run(packs, judge, |(pack, chunks)| {
            examined.extend(suspects.contains(&pack).then_some(pack));
            for (want, cause) in chunks {
                marks.note(&want, cause.is_some());
                let needed = built.needed.on(want.address.shelf);
                if needed.is_some_and(|needed| needed.contains(&want.address.ordinal)) {
                    lost = lost.take().or(cause.map(|cause| (want, cause)));
                }
            }
            Ok(())
        })?;
        let is_marked = |want: &Want<()>| pool.slot(want.address).is_ok_and(|slot| slot.damaged);
        let was_marked = lost.as_ref().is_some_and(|(want, _)| is_marked(want));
        if !marks.is_empty() {
            pool.refresh()?;
            self.record(&marks)?;
        }
        examined.into_iter().for_each(|pack| pool.clear_suspect(pack));
        let Some((want, cause)) = lost else { return Ok(()) };
        // A tidy may only have moved it.
        if is_marked(&want) && !was_marked {
            pool.warn(&format!(
                "an earlier version is damaged: {cause}; what this one has of it is stored again, and `tender verify --deep` says what else is lost"
            ));
        }
        Err(Error::Conflict(Precondition::NeedsHeld))
    }
}

impl Pool {
    /// Checks the packs of a whole version, which a twin shares. Damage is left for the next write
    /// to record.
    pub(crate) fn is_intact(&self, version: &Version) -> Result<bool> {
        let Some(needs) = if_readable(self.needed_by([version]))? else { return Ok(false) };
        let suspects = self.suspects()?;
        self.close_unmounted_tiers();
        for (id, needed) in needs.shelves() {
            let Some((shelf, table)) = if_readable(self.shelf_and_table(id))? else {
                return Ok(false);
            };
            let is_needed = |address: Address| needed.contains(&address.ordinal);
            if table.held().any(|(at, slot)| is_needed(at) && !self.is_at_hand(at, slot)) {
                return Ok(false);
            }
            self.keep_table(&shelf, &table)?;
            let packs = Vec::from_iter(table.packs_with(needed).map(|(pack, _)| pack));
            let judge = |&pack: &ObjectId| self.judge_pack(&table, pack, suspects.contains(&pack));
            let mut chunks = self.transfers().map(&packs, judge)?.into_iter().flatten();
            if chunks.any(|(want, cause)| cause.is_some() && is_needed(want.address)) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Writes a shelf's table again if the store has lost it, as it may have while a long run held
    /// the table in memory.
    fn keep_table(&self, shelf: &Shelf, table: &Arc<Table>) -> Result<()> {
        let [key, mirror] = shelf.table.keys();
        let is_sound = |found: Stat| found.size == shelf.table.bytes && !found.is_archived;
        if if_present(self.store().stat(&key))?.is_some_and(is_sound) {
            return Ok(());
        }
        self.refresh()?;
        if self.state().has_shelf(shelf) {
            for key in [key, mirror] {
                self.store().put(&key, vec![table.encode().into()])?;
            }
        }
        Ok(())
    }

    /// Checks a shared pack's chunks. Empty if the pack can be trusted without a read.
    fn judge_pack(
        &self,
        table: &Table,
        pack: ObjectId,
        is_suspect: bool,
    ) -> Result<Vec<CheckedChunk>> {
        let Some(listed) = table.packs.get(&pack) else { return Ok(Vec::new()) };
        let store = &*self.tier_store(&listed.tier)?;
        let condemn = |cause: &str| {
            let cause = format!("{} {cause}", pack.pack_key());
            Ok(table.wants_in(pack).map(|want| (want, Some(cause.clone()))).collect())
        };
        let Some(found) = if_present(store.stat(&pack.pack_key()))? else {
            return condemn("is missing");
        };
        if found.is_archived {
            return condemn("has been archived by the bucket");
        }
        // A bucket checks its own bytes.
        let may_rot = store.location().folder().is_some();
        if !is_suspect
            && found.size == listed.bytes
            && (!may_rot || self.is_protected(store, pack, found)?)
        {
            return Ok(Vec::new());
        }
        match self.examine(table, pack, |_| true) {
            // One of the pack's deltas has a base there.
            Err(error) if error.storage_kind() == Some(ErrorKind::Archived) => {
                condemn("needs a pack that is archived")
            }
            examined => Ok(examined?.chunks),
        }
    }
}
