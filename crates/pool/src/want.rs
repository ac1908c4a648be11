//! A chunk that a read asks for.

use crate::Result;
use crate::ids::Address;
use crate::table::Slot;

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
