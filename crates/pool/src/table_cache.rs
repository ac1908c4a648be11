//! The tables and lists of needs that a handle keeps in memory.

use std::collections::HashMap;
use std::sync::Arc;

use lru::LruCache;
use tender_codec::Hash;

use crate::chunk_set::Stretch;
use crate::table::{Kin, Table};
use crate::{MetaRef, ObjectId};

/// The most slots that are cached. A slot takes 72 bytes, so this is 48 MiB.
const CACHED_SLOTS: usize = 21 * 32_768;
/// The most stretches that are cached: 24 MiB.
pub(crate) const CACHED_STRETCHES: usize = 1 << 20;
/// What a table takes beside its slots, in slots.
const TABLE_OVERHEAD: usize = 16;

pub(crate) struct TableCache {
    /// The cached tables. Two records may point to equal bytes and differ in parity, so the object
    /// is part of the key.
    pub(crate) tables: LruCache<(ObjectId, Hash), Arc<Table>>,
    pub(crate) slots: usize,
    /// The lists of needs, never evicted: a tidy reads them all, in the same order, before each
    /// entry.
    pub(crate) needs: HashMap<Hash, Vec<Stretch>>,
    pub(crate) stretches: usize,
}

impl Default for TableCache {
    fn default() -> Self {
        Self { tables: LruCache::unbounded(), slots: 0, needs: HashMap::new(), stretches: 0 }
    }
}

impl TableCache {
    pub(crate) fn insert(&mut self, pointer: &MetaRef, table: Arc<Table>) {
        let weight = |table: &Table| {
            let with_kin = table.held().filter(|(_, slot)| slot.kin != Kin::default()).count();
            table.slots.len() + 2 * with_kin + TABLE_OVERHEAD
        };
        self.slots += weight(&table);
        self.slots -=
            self.tables.put((pointer.object, pointer.hash), table).map_or(0, |twin| weight(&twin));
        while self.slots > CACHED_SLOTS && self.tables.len() > 1 {
            self.slots -= self.tables.pop_lru().map_or(0, |(_, oldest)| weight(&oldest));
        }
    }
}
