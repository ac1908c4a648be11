//! The node cache: copies of stored chunks on this machine, in front of a zone's servers and the pool.
//!
//! Nothing in it is trusted. Each chunk is checked against its hash whenever it is read, so a hole,
//! a torn write and a flipped bit are all just misses, and nothing needs a sync or a rename.
//!
//! Only a [`Reader`] from [`Pool::reading`] and a [`CachingReader`] use it.

mod cells;
mod disk;
mod layout;
mod offline;
mod through;
mod view;
mod zone;

use std::num::NonZeroUsize;
use std::sync::atomic::Ordering::Relaxed;

pub(crate) use cells::{CachedChunks, Cell};
pub(crate) use disk::CacheKey;
use disk::{Claim, Disk, Linger};
use lru::LruCache;
use tender_codec::Hash;
pub(crate) use view::CacheView;
pub use view::Traffic;
pub use zone::ChunkRequest;

use crate::{ChunkSet, Pool, Reader, Result, ShelfId, Version};

const PAGES_HELD: NonZeroUsize = NonZeroUsize::new(16).expect("not zero");

/// A reader that also keeps in the cache what it fetches.
#[derive(Clone)]
pub struct CachingReader(Reader);

impl std::ops::Deref for CachingReader {
    type Target = Reader;

    fn deref(&self) -> &Reader {
        &self.0
    }
}

impl Pool {
    /// A handle for reading `version` that takes what it can from the cache, and adds nothing to it.
    pub fn reading(&self, version: &Version) -> Reader {
        self.through(CacheView::of(version, None))
    }

    pub fn caching(&self, version: &Version) -> Result<CachingReader> {
        self.caching_with_needs(version).map(|(reader, _)| reader)
    }

    /// Returns a caching reader for `version`, and the chunks that the version needs.
    pub(crate) fn caching_with_needs(
        &self,
        version: &Version,
    ) -> Result<(CachingReader, ChunkSet)> {
        self.remember_state();
        let reader = self.through(CacheView::of(version, Some(Claim::new())));
        let needs = reader.naming(version, b"", reader.needed_by([version]))?;
        if let Some(claim) = reader.cache_claim() {
            claim.spare(needs.shelves().map(|(shelf, _)| self.family_of(shelf)));
        }
        Ok((CachingReader(reader), needs))
    }
}

impl Reader {
    fn cache_claim(&self) -> Option<&Claim> {
        self.cache_view()?.claim.as_ref()
    }

    fn disk(&self) -> Option<Disk<'_>> {
        let options = self.options();
        Some(Disk { root: options.cache.as_deref()?, bytes_max: options.cache_bytes })
    }

    fn family_of(&self, shelf: ShelfId) -> u64 {
        let (state, shelf) = (self.state(), shelf.0.to_string());
        let hash = Hash::of_parts(&[state.pool.as_bytes(), shelf.as_bytes()]);
        u64::from_le_bytes(hash.prefix())
    }
}

impl CacheView {
    fn linger(&self) -> Linger {
        if self.is_mounted.load(Relaxed) { Linger::No } else { Linger::Yes }
    }

    fn of(version: &Version, claim: Option<Claim>) -> Self {
        let (is_mounted, tables, layouts) = Default::default();
        let pages = LruCache::new(PAGES_HELD).into();
        Self { version: version.id(), claim, is_mounted, tables, layouts, pages }
    }
}
