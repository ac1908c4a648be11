//! Finding what a version has in an archive, and thawing it.

use tender_storage::{ErrorKind, ThawRequest, Warmth};

use crate::error::if_readable;
use crate::{HOME_TIER, MetaRef, ObjectId, Reader, Result, Shelf, Version};

/// An object that may have to be thawed.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Archived {
    pub tier: String,
    key: String,
    pub bytes: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ArchiveSearch {
    /// What Tender has moved to an archive tier. Finding that takes no request for each pack.
    ArchiveTiers,
    /// All that a read needs, since a bucket's own rule may have archived any of it.
    Everything,
}

impl Archived {
    fn meta(pointer: &MetaRef) -> Self {
        Self { tier: HOME_TIER.into(), key: pointer.object.meta_key(), bytes: pointer.bytes }
    }

    /// All of a shelf's packs, for when its table cannot be read yet.
    fn all_packs(shelf: &Shelf) -> impl Iterator<Item = Self> {
        shelf.packs.iter().flat_map(|span| {
            span.ids().map(|id| Self {
                tier: span.tier.clone(),
                key: id.pack_key(),
                bytes: span.bytes / u64::from(span.count),
            })
        })
    }
}

impl Reader {
    /// The objects that some versions need and that may be archived, thawed or not. If a version's list
    /// of needs is archived itself, what that lists is found only once it is thawed.
    pub fn maybe_archived(
        &self,
        versions: &[&Version],
        search: ArchiveSearch,
    ) -> Result<Vec<Archived>> {
        let (state, is_all) = (self.state(), search == ArchiveSearch::Everything);
        if !is_all && !state.tiers.values().any(|place| place.is_archive) {
            return Ok(Vec::new());
        }
        let lists =
            versions.iter().filter_map(|version| version.needs.pointer()).filter(|_| is_all);
        let mut found = Vec::from_iter(lists.map(Archived::meta));
        let needed = match self.needed_by(versions.iter().copied()) {
            Err(error) if is_all && error.storage_kind() == Some(ErrorKind::Archived) => {
                return Ok(found);
            }
            needed => needed?,
        };
        for (id, ordinals) in needed.shelves() {
            let Some(shelf) =
                state.shelves.get(&id).filter(|shelf| is_all || state.has_archived(shelf))
            else {
                continue;
            };
            found.extend(is_all.then(|| Archived::meta(&shelf.table)));
            let Some(table) = if_readable(self.table(id))? else {
                found.extend(Archived::all_packs(shelf));
                continue;
            };
            for (id, pack) in table.packs_with(ordinals) {
                let object = |key, bytes| Archived { tier: pack.tier.clone(), key, bytes };
                if is_all || state.is_archive(&pack.tier) {
                    found.push(object(id.pack_key(), pack.bytes));
                    let parity_bytes = pack.stored_bytes() - pack.bytes;
                    found.extend(
                        (is_all && pack.has_parity).then(|| object(id.parity_key(), parity_bytes)),
                    );
                }
            }
        }
        Ok(found)
    }

    pub fn warmth(&self, tier: &str, pack: ObjectId) -> Result<Warmth> {
        Ok(self.pool().tier_store(tier)?.warmth(&pack.pack_key())?)
    }

    /// How near each object is to being readable. No thaw helps a missing one, so a read is left to
    /// name it.
    pub fn warmths(&self, objects: &[Archived]) -> Result<Vec<Warmth>> {
        self.transfers().map(objects, |object| {
            match self.pool().tier_store(&object.tier)?.warmth(&object.key) {
                Err(error)
                    if error.kind == ErrorKind::NotFound
                        && !self.state().is_archive(&object.tier) =>
                {
                    Ok(Warmth::Readable)
                }
                warmth => Ok(warmth?),
            }
        })
    }

    pub fn thaw<'a>(
        &self,
        objects: impl IntoIterator<Item = (&'a Archived, ThawRequest)>,
    ) -> Result<()> {
        let thaw = |(object, thaw): (&Archived, ThawRequest)| {
            Ok(self.pool().tier_store(&object.tier)?.thaw(&object.key, thaw)?)
        };
        self.transfers().map(objects, thaw).map(drop)
    }
}
