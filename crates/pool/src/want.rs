//! A chunk that a read asks for.

use crate::ids::Address;
use crate::table::{Slot, Table};
use crate::{ObjectId, Result};

/// A chunk to read, with whatever its reader needs to know about it.
#[derive(Debug, Clone)]
pub(crate) struct Want<T> {
    pub(crate) address: Address,
    pub(crate) slot: Slot,
    pub(crate) tag: T,
}

/// Takes a chunk that matched its hash, or the cause of its damage.
pub(crate) type Visit<'a, T> =
    &'a mut dyn FnMut(Want<T>, std::result::Result<&[u8], String>) -> Result<()>;

impl Want<()> {
    pub(crate) fn new(address: Address, slot: Slot) -> Self {
        Self { address, slot, tag: () }
    }
}

impl Table {
    pub(crate) fn wants_in(&self, pack: ObjectId) -> impl Iterator<Item = Want<()>> {
        let inside = self.held().filter(move |(_, slot)| slot.place.pack == pack);
        inside.map(|(address, slot)| Want::new(address, slot.clone()))
    }
}
