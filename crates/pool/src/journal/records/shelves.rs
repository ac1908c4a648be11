//! Where chunks are: tiers, shelves and packs.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use tender_codec::Hash;

use crate::{Name, ObjectId, ShelfId, parity};

/// The tier that holds the journal, and where packs are first written.
pub const HOME_TIER: &str = "home";

/// Where a tier other than home is.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct TierPlace {
    /// A random id, drawn when the tier is set up, so that no other pool, nor an earlier copy of
    /// this one, has its folder.
    pub id: String,
    /// A bucket URL, or an absolute path.
    pub url: String,
    /// The storage class, as the provider spells it.
    pub class: Option<String>,
    /// Whether the tier's objects must be thawed to be read.
    pub is_archive: bool,
    /// The pool that may write and delete there. See [`crate::Pool::identity`].
    pub home: String,
}

/// A mirrored object, known by its hash.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct MetaRef {
    pub object: ObjectId,
    pub hash: Hash,
    /// The size of one copy.
    pub bytes: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shelf {
    pub id: ShelfId,
    /// Whether the shelf holds manifest pages. Each of its packs then has a mirror.
    pub pages: bool,
    pub table: MetaRef,
    /// How many ordinals the shelf has, how many of them still hold a chunk, and how many of those are damaged.
    pub slots: u32,
    pub held: u32,
    pub damaged: u32,
    /// How many chunks are coded against other chunks.
    #[serde(default)]
    pub deltas: u32,
    pub packs: Vec<PackSpan>,
}

impl Shelf {
    /// What the shelf takes in the store, mirrors included.
    pub fn stored_bytes(&self) -> u64 {
        let packs = self.packs.iter().map(|span| span.bytes.saturating_mul(self.pack_copies()));
        packs.fold(self.table.bytes.saturating_mul(2), u64::saturating_add)
    }

    pub fn pack_copies(&self) -> u64 {
        1 + u64::from(self.pages)
    }

    /// The tier that holds all of the shelf's packs. `None` if they are on several.
    pub fn only_tier(&self) -> Option<&str> {
        let first = &self.packs.first()?.tier;
        self.packs.iter().all(|span| span.tier == *first).then_some(first)
    }

    /// The objects that the shelf names, each range with its first.
    pub(crate) fn objects(&self) -> impl Iterator<Item = (ObjectId, Range<u128>)> {
        let packs = self.packs.iter().map(|span| (span.first, span.positions()));
        packs
            .chain([(self.table.object, self.table.positions())])
            .filter(|(_, range)| !range.is_empty())
    }
}

impl MetaRef {
    pub(crate) fn positions(&self) -> Range<u128> {
        self.object.position()..self.object.position() + 1
    }
}

/// Packs with consecutive names, on one tier.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PackSpan {
    pub tier: String,
    pub first: ObjectId,
    pub count: u32,
    /// The packs' total size, with their parity.
    pub bytes: u64,
    #[serde(default)]
    pub has_parity: bool,
}

impl PackSpan {
    pub(crate) fn ids(&self) -> impl Iterator<Item = ObjectId> {
        (0..self.count)
            .map(|at| ObjectId { counter: self.first.counter.wrapping_add(at), ..self.first })
    }

    /// About how many of the bytes are parity. It is exact for packs of one size.
    pub fn parity_bytes(&self) -> u64 {
        let count = u64::from(self.count).max(1);
        if self.has_parity { count * parity::share_of(self.bytes / count) } else { 0 }
    }

    /// How many objects one copy of the packs is.
    pub fn objects(&self) -> u64 {
        u64::from(self.count) * (1 + u64::from(self.has_parity))
    }

    pub(crate) fn positions(&self) -> Range<u128> {
        self.first.position()..self.first.position() + u128::from(self.count)
    }
}

/// Packs that a thaw of a name's versions has asked an archive for.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Thawed {
    pub name: Name,
    pub tier: String,
    pub speed: String,
    pub days: u32,
    pub packs: u64,
    pub bytes: u64,
}
