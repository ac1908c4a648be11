//! The chunks that one write can share: its own so far, and those of a few related versions.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::RwLock;
use tender_codec::Hash;

use super::Deltas;
use crate::error::if_readable;
use crate::ids::Address;
use crate::table::{Slot, Table};
use crate::{ChunkSet, Pool, Result, ShelfId, Version};

/// The most chunks indexed, which is what 2^21 buckets of 41 bytes hold: 1.8 TB of large files.
/// Past it, new chunks are stored but not indexed.
const CHUNKS_MAX: usize = 1_800_000;
/// The most marks indexed, in as many buckets of 13 bytes: the marks of 300 GB.
const MARKS_MAX: usize = CHUNKS_MAX;
const PARTS: usize = 16;

#[derive(Default)]
pub(super) struct Index(RwLock<Inner>);

type Offered<'a> = dyn Fn(&Version) -> Result<ChunkSet> + 'a;

/// A position in `Inner::shelves`, and an ordinal.
type Spot = (u32, u32);

#[derive(Default)]
struct Inner {
    deltas: Deltas,
    /// The sound chunks by hash. The map is in parts, since a map that grows holds its old table
    /// beside its new one.
    sound: [HashMap<Hash, Spot>; PARTS],
    sound_count: usize,
    /// The plain chunks of live versions, by their marks.
    marked: HashMap<u32, Spot>,
    /// The shelves, each with whether the chunks that point here are deltas.
    shelves: Vec<(ShelfId, bool)>,
    /// Chunks anywhere in the pool that were found damaged, which this write may be able to heal.
    damaged: HashMap<Hash, BTreeSet<Address>>,
}

fn part_of(hash: &Hash) -> usize {
    usize::from(hash.0[0]) % PARTS
}

impl Inner {
    fn find(&self, hash: &Hash) -> Option<&Spot> {
        self.sound[part_of(hash)].get(hash)
    }

    fn spot(&mut self, address: Address, is_delta: bool) -> Spot {
        if self.shelves.last() != Some(&(address.shelf, is_delta)) {
            self.shelves.push((address.shelf, is_delta));
        }
        (self.shelves.len() as u32 - 1, address.ordinal)
    }

    fn address(&self, &(shelf, ordinal): &Spot) -> Address {
        Address { shelf: self.shelves[shelf as usize].0, ordinal }
    }
}

impl Index {
    /// Builds the index. `offered` says which chunks of a related version to take. Whatever cannot
    /// be read is left out.
    pub(super) fn load(
        pool: &Pool,
        own: &BTreeSet<ShelfId>,
        (related, offered): (&[Arc<Version>], &Offered<'_>),
        deltas: Deltas,
    ) -> Result<Self> {
        let (index, state) =
            (Self(RwLock::new(Inner { deltas, ..Inner::default() })), pool.state());
        let damaged =
            state.shelves.values().filter(|shelf| shelf.damaged > 0).map(|shelf| shelf.id);
        index.add_tables(pool, damaged, |table| {
            let damaged = table.held().filter(|(_, slot)| slot.damaged);
            damaged.for_each(|(address, slot)| index.add_damaged(address, slot));
            Ok(())
        })?;
        let add = |address, slot: &Slot| {
            let is_usable = pool.is_at_hand(address, slot)
                && (!slot.is_delta() || deltas != Deltas::Off && pool.has_bases(slot)?);
            if is_usable {
                index.insert(slot.hash, address, slot.is_delta());
            }
            Result::Ok(is_usable)
        };
        for version in related {
            let Some(needed) = if_readable(offered(version))? else { continue };
            // A delta would keep alive what someone has asked to remove.
            let offers_bases = deltas != Deltas::Off && state.is_live(version);
            index.add_tables(pool, needed.shelves().map(|(shelf, _)| shelf), |table| {
                let Some(needed) = needed.on(table.shelf) else { return Ok(()) };
                for (address, slot) in
                    table.held().filter(|(address, _)| needed.contains(&address.ordinal))
                {
                    match add(address, slot)? {
                        true if offers_bases && !slot.is_delta() => index.add_marks(address, slot),
                        false if pool.is_at_hand(address, slot) && !pool.has_bases(slot)? => {
                            index.add_damaged(address, slot)
                        }
                        _ => {}
                    }
                }
                Ok(())
            })?;
        }
        index.add_tables(pool, own.iter().copied(), |table| {
            table.held().try_for_each(|(address, slot)| add(address, slot).map(drop))
        })?;
        Ok(index)
    }

    fn add_tables(
        &self,
        pool: &Pool,
        shelves: impl IntoIterator<Item = ShelfId>,
        mut add: impl FnMut(&Table) -> Result<()>,
    ) -> Result<()> {
        pool.downloads().run(
            shelves.into_iter().take_while(|_| !self.is_full()).map(Ok),
            |shelf| if_readable(pool.table(shelf)),
            |table| table.iter().try_for_each(|table| add(table)),
        )
    }

    fn add_damaged(&self, address: Address, slot: &Slot) {
        self.0.write().damaged.entry(slot.hash).or_default().insert(address);
    }

    fn add_marks(&self, address: Address, slot: &Slot) {
        let inner = &mut *self.0.write();
        for &mark in slot.kin.marks().iter().take(MARKS_MAX - inner.marked.len()) {
            let spot = inner.spot(address, false);
            inner.marked.entry(mark).or_insert(spot);
        }
    }

    pub(super) fn is_full(&self) -> bool {
        self.0.read().sound_count >= CHUNKS_MAX
    }

    /// Adds a chunk. The first address given for a hash is the one that is kept.
    pub(super) fn insert(&self, hash: Hash, address: Address, is_delta: bool) {
        let inner = &mut *self.0.write();
        if inner.sound_count < CHUNKS_MAX && inner.find(&hash).is_none() {
            let spot = inner.spot(address, is_delta);
            inner.sound[part_of(&hash)].insert(hash, spot);
            inner.sound_count += 1;
        }
    }

    pub(super) fn get(&self, hash: &Hash) -> Option<Address> {
        let inner = self.0.read();
        inner.find(hash).map(|spot| inner.address(spot))
    }

    /// The address of the chunk with this hash, if it is plain and so can be a base.
    pub(super) fn get_plain(&self, hash: &Hash) -> Option<Address> {
        let inner = self.0.read();
        let spot = inner.find(hash).filter(|spot| !inner.shelves[spot.0 as usize].1);
        spot.map(|spot| inner.address(spot))
    }

    pub(super) fn allows_deltas(&self) -> bool {
        self.0.read().deltas != Deltas::Off
    }

    pub(super) fn has_marks(&self) -> bool {
        !self.0.read().marked.is_empty()
    }

    /// For each chunk that has marks among these anchors, how many.
    pub(super) fn marked_by(&self, anchors: &[u32]) -> BTreeMap<Address, usize> {
        let (inner, mut hits) = (self.0.read(), BTreeMap::new());
        let found: BTreeMap<_, _> =
            anchors.iter().filter_map(|anchor| inner.marked.get_key_value(anchor)).collect();
        found.values().for_each(|spot| *hits.entry(inner.address(spot)).or_default() += 1);
        hits
    }

    /// Whether the builder will want a frame for this chunk. Once false, it stays false.
    pub(super) fn lacks(&self, hash: &Hash) -> bool {
        let inner = self.0.read();
        inner.find(hash).is_none() || inner.damaged.contains_key(hash)
    }

    /// Whether the chunk was found damaged, so that its frame must be plain to heal it.
    pub(super) fn is_damaged(&self, hash: &Hash) -> bool {
        self.0.read().damaged.contains_key(hash)
    }

    pub(super) fn take_damaged(&self, hash: &Hash) -> BTreeSet<Address> {
        self.0.write().damaged.remove(hash).unwrap_or_default()
    }
}
