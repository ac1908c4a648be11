//! Sets of chunks, kept as ranges of ordinals on each shelf.

use std::collections::BTreeMap;
use std::ops::{Bound, Range};

use serde::{Deserialize, Serialize};

use crate::ShelfId;
use crate::ids::Address;

pub type Ordinals = rangemap::RangeSet<u32>;

/// Consecutive chunks: a shelf, the first ordinal and a count.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Stretch(pub(crate) ShelfId, pub(crate) u32, pub(crate) u32);

impl Stretch {
    pub(crate) fn of(address: Address) -> Self {
        Self(address.shelf, address.ordinal, 1)
    }

    pub(crate) fn ordinals(self) -> Range<u32> {
        self.1..self.1.saturating_add(self.2)
    }

    pub(crate) fn addresses(self) -> impl Iterator<Item = Address> {
        self.ordinals().map(move |ordinal| Address { shelf: self.0, ordinal })
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ChunkSet(BTreeMap<ShelfId, Ordinals>);

impl ChunkSet {
    pub fn on(&self, shelf: ShelfId) -> Option<&Ordinals> {
        self.0.get(&shelf)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn absorb(&mut self, other: &Self) {
        self.extend(other.stretches());
    }

    pub fn shared_with(&self, other: &Self) -> Self {
        self.keeping(|shelf, own| other.on(shelf).map(|theirs| own.intersection(theirs).collect()))
    }

    pub fn without(&self, other: &Self) -> Self {
        self.keeping(|shelf, own| {
            let mut left = own.clone();
            other
                .on(shelf)
                .into_iter()
                .flat_map(Ordinals::iter)
                .for_each(|range| left.remove(range.clone()));
            Some(left)
        })
    }

    fn keeping(&self, keep: impl Fn(ShelfId, &Ordinals) -> Option<Ordinals>) -> Self {
        let kept = self.shelves().filter_map(|(shelf, own)| Some((shelf, keep(shelf, own)?)));
        Self(kept.filter(|(_, ordinals)| !ordinals.is_empty()).collect())
    }

    pub(crate) fn insert(&mut self, stretch: Stretch) {
        if !stretch.ordinals().is_empty() {
            self.0.entry(stretch.0).or_default().insert(stretch.ordinals());
        }
    }

    pub(crate) fn covers(&self, stretch: Stretch) -> bool {
        self.on(stretch.0)
            .is_some_and(|ordinals| ordinals.gaps(&stretch.ordinals()).next().is_none())
    }

    pub fn shelves(&self) -> impl Iterator<Item = (ShelfId, &Ordinals)> {
        self.0.iter().map(|(&shelf, ordinals)| (shelf, ordinals))
    }

    pub(crate) fn shelves_after(&self, id: ShelfId) -> impl Iterator<Item = (ShelfId, &Ordinals)> {
        let after = (Bound::Excluded(id), Bound::Unbounded);
        self.0.range(after).map(|(&shelf, ordinals)| (shelf, ordinals))
    }

    pub(crate) fn stretches(&self) -> impl Iterator<Item = Stretch> {
        self.shelves().flat_map(|(shelf, ordinals)| {
            ordinals.iter().map(move |range| Stretch(shelf, range.start, range.end - range.start))
        })
    }
}

impl Extend<Stretch> for ChunkSet {
    fn extend<I: IntoIterator<Item = Stretch>>(&mut self, stretches: I) {
        stretches.into_iter().for_each(|stretch| self.insert(stretch));
    }
}
