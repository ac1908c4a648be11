//! Reading the objects that entries point to: tables, and long lists of needs.
//!
//! Each is stored twice and known by its hash, since losing one would cost far more than its size.

use std::collections::BTreeSet;
use std::sync::Arc;

use tender_codec::Hash;
use tender_storage::Bytes;

use crate::chunk_set::Stretch;
use crate::error::{catch_damage, if_present, if_readable};
use crate::ids::{Address, MIRROR};
use crate::table::{Slot, Table};
use crate::table_cache::CACHED_STRETCHES;
use crate::{
    ChunkSet, Error, MetaRef, Needs, Reader, Result, Shelf, ShelfId, State, Version, VersionId,
};

impl MetaRef {
    /// The keys of the object and of its mirror.
    pub(crate) fn keys(&self) -> [String; 2] {
        [self.object.meta_key(), self.object.meta_key() + MIRROR]
    }
}

impl Reader {
    /// One copy of the object, if it is there and whole.
    pub(crate) fn meta_copy(&self, pointer: &MetaRef, key: &str) -> Result<Option<Bytes>> {
        Ok(if_present(self.store().get(key))?.filter(|bytes| Hash::of(bytes) == pointer.hash))
    }

    /// Reads and parses a mirrored object. If it is a table, `shelf` is the one that it describes.
    fn meta<T>(
        &self,
        pointer: &MetaRef,
        shelf: Option<ShelfId>,
        decode: impl Fn(&[u8]) -> Option<T>,
    ) -> Result<T> {
        if let Some(decoded) = self.cached_meta(pointer, shelf).and_then(|bytes| decode(&bytes)) {
            return Ok(decoded);
        }
        for key in pointer.keys() {
            let copy = self.meta_copy(pointer, &key)?;
            copy.iter().for_each(|bytes| self.keep_meta(pointer, shelf, bytes));
            if let Some(decoded) = copy.and_then(|bytes| decode(&bytes)) {
                return Ok(decoded);
            }
        }
        Err(Error::Damaged(format!(
            "{} and its mirror are missing or damaged",
            pointer.object.meta_key()
        )))
    }

    /// The table that this record of the shelf points to.
    pub(crate) fn table_of(&self, shelf: &Shelf) -> Result<Arc<Table>> {
        if let Some(table) = self.tables().tables.get(&(shelf.table.object, shelf.table.hash)) {
            return Ok(table.clone());
        }
        let table = Arc::new(self.meta(&shelf.table, Some(shelf.id), |bytes| {
            Some(Table::decode(bytes).filter(|table| table.shelf == shelf.id)?.described_by(shelf))
        })?);
        self.tables().insert(&shelf.table, table.clone());
        Ok(table)
    }

    /// Like `table_of`, but `None` if it cannot be read because a later entry has replaced it.
    pub(crate) fn table_unless_revised(&self, shelf: &Shelf) -> Result<Option<Arc<Table>>> {
        match self.table_of(shelf) {
            Err(Error::Damaged(cause)) => {
                self.pool().refresh()?;
                if self.state().has_shelf(shelf) { Err(Error::Damaged(cause)) } else { Ok(None) }
            }
            table => table.map(Some),
        }
    }

    /// A shelf's table, following the journal if a tidy has replaced it.
    pub(crate) fn table(&self, id: ShelfId) -> Result<Arc<Table>> {
        self.shelf_and_table(id).map(|(_, table)| table)
    }

    /// Asks for a version's tables together, if they are few. The read that needs one reports its damage.
    pub fn fetch_tables(&self, version: &Version) {
        const TABLES_MAX: usize = 16;
        let shelves = BTreeSet::from_iter(version.known_shelves().unwrap_or_default());
        if shelves.len() <= TABLES_MAX {
            _ = self.transfers().map(shelves, |shelf| self.table(shelf));
        }
    }

    pub(crate) fn shelf_and_table(&self, id: ShelfId) -> Result<(Arc<Shelf>, Arc<Table>)> {
        loop {
            let shelf = self.state().shelves.get(&id).cloned();
            let shelf =
                shelf.ok_or_else(|| Error::Damaged(format!("shelf {} is no longer held", id.0)))?;
            if let Some(table) = self.table_unless_revised(&shelf)? {
                return Ok((shelf, table));
            }
        }
    }

    pub(crate) fn holds_pages(&self, shelf: ShelfId) -> bool {
        self.state().shelves.get(&shelf).is_some_and(|shelf| shelf.pages)
    }

    pub(crate) fn slot(&self, address: Address) -> Result<Slot> {
        let slot = self.table(address.shelf)?.slot(address.ordinal).cloned();
        slot.ok_or_else(|| Error::Damaged(format!("{address} is no longer held")))
    }

    /// A chunk that a new version may rely on: held, undamaged and in reach, like its bases.
    pub(crate) fn usable(&self, address: Address) -> Result<Option<Slot>> {
        let Some(slot) = if_readable(self.slot(address))? else { return Ok(None) };
        Ok((self.is_at_hand(address, &slot) && self.has_bases(&slot)?).then_some(slot))
    }

    pub(crate) fn is_at_hand(&self, address: Address, slot: &Slot) -> bool {
        !slot.damaged && self.pool().is_in_reach(address.shelf, slot.place.pack)
    }

    pub(crate) fn has_bases(&self, slot: &Slot) -> Result<bool> {
        for &base in slot.kin.bases() {
            if !if_readable(self.slot(base))?
                .is_some_and(|slot| self.is_at_hand(base, &slot) && !slot.is_delta())
            {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub(crate) fn stretches(&self, needs: &Needs) -> Result<Vec<Stretch>> {
        match needs {
            Needs::Inline(stretches) => Ok(stretches.clone()),
            Needs::Object(pointer) => {
                if let Some(known) = self.tables().needs.get(&pointer.hash) {
                    return Ok(known.clone());
                }
                let read: Vec<_> =
                    self.meta(pointer, None, |bytes| serde_json::from_slice(bytes).ok())?;
                let cache = &mut *self.tables();
                if cache.stretches + read.len() <= CACHED_STRETCHES {
                    cache.stretches += read.len();
                    cache.needs.insert(pointer.hash, read.clone());
                }
                Ok(read)
            }
        }
    }

    /// The chunks that a version needs. A version that has been removed and swept since this handle
    /// last looked needs nothing.
    pub(crate) fn stretches_unless_removed(&self, version: &Version) -> Result<Vec<Stretch>> {
        catch_damage(self.stretches(&version.needs))?.or_else(|cause| {
            self.pool().refresh()?;
            self.state()
                .find(&version.name, version.number)
                .map_or(Ok(Vec::new()), |_| Err(Error::Damaged(cause)))
        })
    }

    /// Every chunk that any of the versions needs.
    pub fn needed_by<'a>(
        &self,
        versions: impl IntoIterator<Item = &'a Version>,
    ) -> Result<ChunkSet> {
        let mut needed = ChunkSet::default();
        self.visit_needs(versions, |_, stretches| needed.extend(stretches))?;
        Ok(needed)
    }

    /// The live versions that need a chunk which is marked as damaged. In a sound pool it reads nothing.
    pub fn marked_damaged(&self, state: &State) -> Result<BTreeSet<VersionId>> {
        let mut marked = ChunkSet::default();
        for shelf in state.shelves.values().filter(|shelf| shelf.damaged > 0) {
            let Some(table) = if_readable(self.table(shelf.id))? else { continue };
            for (address, _) in table.held().filter(|(_, slot)| slot.damaged) {
                marked.insert(Stretch::of(address));
            }
        }
        let mut damaged = BTreeSet::new();
        if marked.is_empty() {
            return Ok(damaged);
        }
        let may_need = |version: &&Arc<Version>| {
            let is_marked = |id: &ShelfId| marked.on(*id).is_some();
            version.known_shelves().is_none_or(|shelves| shelves.iter().any(is_marked))
        };
        for version in state.names.values().flat_map(|own| own.live()).filter(may_need) {
            let needs = if_readable(self.needed_by([&**version]))?;
            if needs.is_none_or(|needs| !needs.shared_with(&marked).is_empty()) {
                damaged.insert(version.id());
            }
        }
        Ok(damaged)
    }

    /// Calls `visit` with each version's place among them and what it needs, in no particular order.
    pub fn needs_of_each<'a>(
        &self,
        versions: impl IntoIterator<Item = &'a Version>,
        mut visit: impl FnMut(usize, ChunkSet),
    ) -> Result<()> {
        self.visit_needs(versions, |index, stretches| {
            let mut needs = ChunkSet::default();
            needs.extend(stretches);
            visit(index, needs);
        })
    }

    fn visit_needs<'a>(
        &self,
        versions: impl IntoIterator<Item = &'a Version>,
        mut visit: impl FnMut(usize, Vec<Stretch>),
    ) -> Result<()> {
        let (inline, apart): (Vec<_>, Vec<_>) = versions
            .into_iter()
            .enumerate()
            .partition(|(_, version)| version.needs.pointer().is_none());
        for (versions, pipeline) in [(inline, self.serially()), (apart, self.transfers())] {
            pipeline.run(
                versions.into_iter().map(Ok),
                |(index, version)| Ok((index, self.stretches_unless_removed(version)?)),
                |(index, stretches)| {
                    visit(index, stretches);
                    Ok(())
                },
            )?;
        }
        Ok(())
    }
}
