//! The chunks that one write can share: its own so far, and those of a few related versions.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use parking_lot::RwLock;
use tender_codec::Hash;

use crate::error::catch_damage;
use crate::ids::Address;
use crate::table::Table;
use crate::{Pool, Result, ShelfId, Version};

/// What 2^21 buckets of 41 bytes hold: 1.8 TB of large files. Past it, new chunks are stored but not indexed.
const CHUNKS_MAX: usize = 1_800_000;

#[derive(Default)]
pub(super) struct Index(RwLock<Inner>);

#[derive(Default)]
struct Inner {
    /// A position in `shelves`, and an ordinal.
    sound: HashMap<Hash, (u32, u32)>,
    shelves: Vec<ShelfId>,
    /// Chunks anywhere in the pool that `verify` found damaged, which this write may be able to heal.
    damaged: HashMap<Hash, Vec<Address>>,
}

impl Index {
    /// Whatever cannot be read is left out.
    pub(super) fn load(
        pool: &Pool,
        own: &BTreeSet<ShelfId>,
        related: &[Arc<Version>],
    ) -> Result<Self> {
        let index = Self::default();
        let damaged: Vec<_> = pool
            .state()
            .shelves
            .values()
            .filter(|shelf| shelf.damaged > 0)
            .map(|shelf| shelf.id)
            .collect();
        index.add_tables(pool, damaged, |table| {
            for (address, slot) in table.held().filter(|(_, slot)| slot.damaged) {
                index.0.write().damaged.entry(slot.hash).or_default().push(address);
            }
        })?;
        for version in related {
            let Ok(needed) = catch_damage(pool.needed_by([&**version]))? else { continue };
            let shelves = needed.shelves().map(|(shelf, _)| shelf);
            index.add_tables(pool, shelves, |table| {
                index.add_sound(table, |ordinal| {
                    needed.on(table.shelf).is_some_and(|needed| needed.contains(&ordinal))
                });
            })?;
        }
        index.add_tables(pool, own.iter().copied(), |table| index.add_sound(table, |_| true))?;
        Ok(index)
    }

    fn add_tables(
        &self,
        pool: &Pool,
        shelves: impl IntoIterator<Item = ShelfId>,
        mut add: impl FnMut(&Table),
    ) -> Result<()> {
        let wanted = shelves.into_iter().take_while(|_| self.0.read().sound.len() < CHUNKS_MAX);
        pool.downloads().run(
            wanted.map(Ok),
            |shelf| catch_damage(pool.table(shelf)),
            |table| {
                table.iter().for_each(|table| add(table));
                Ok(())
            },
        )
    }

    fn add_sound(&self, table: &Table, wanted: impl Fn(u32) -> bool) {
        // Sharing a delta would mean needing its bases too.
        let plain = |ordinal| !table.bases.contains_key(&ordinal);
        let usable = table.held().filter(|(address, slot)| {
            !slot.damaged && plain(address.ordinal) && wanted(address.ordinal)
        });
        usable.for_each(|(address, slot)| self.insert(slot.hash, address));
    }

    /// The first address given for a hash is the one that is kept.
    pub(super) fn insert(&self, hash: Hash, address: Address) {
        let inner = &mut *self.0.write();
        if inner.sound.len() < CHUNKS_MAX {
            if inner.shelves.last() != Some(&address.shelf) {
                inner.shelves.push(address.shelf);
            }
            inner.sound.entry(hash).or_insert((inner.shelves.len() as u32 - 1, address.ordinal));
        }
    }

    pub(super) fn get(&self, hash: &Hash) -> Option<Address> {
        let inner = self.0.read();
        inner
            .sound
            .get(hash)
            .map(|&(shelf, ordinal)| Address { shelf: inner.shelves[shelf as usize], ordinal })
    }

    /// Whether the builder will want a frame for this chunk. Once false, it stays false.
    pub(super) fn lacks(&self, hash: &Hash) -> bool {
        let inner = self.0.read();
        !inner.sound.contains_key(hash) || inner.damaged.contains_key(hash)
    }

    pub(super) fn take_damaged(&self, hash: &Hash) -> Vec<Address> {
        self.0.write().damaged.remove(hash).unwrap_or_default()
    }
}
