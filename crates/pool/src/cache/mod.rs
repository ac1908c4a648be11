//! The node cache: copies of stored chunks on this machine, in front of a zone's server and the pool.
//!
//! Nothing in it is trusted. Each chunk is checked against its hash whenever it is read, so a hole,
//! a torn write and a flipped bit are all just misses, and nothing needs a sync or a rename.
//!
//! Only a handle made by [`Pool::reading`] or [`Pool::caching`] uses it. A writer, a tidy and
//! `verify` must see the pool's own bytes.

mod cells;
mod disk;
mod offline;
mod through;
mod zone;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

pub(crate) use cells::Cell;
use cells::Layouts;
pub(crate) use disk::Key;
use disk::{Claim, Disk, Linger};
use parking_lot::Mutex;
pub use zone::ChunkRequest;

use crate::meta::TableCache;
use crate::{ChunkSet, Pool, Result, ShelfId, Version, VersionId};

/// What the handles that read one version share.
#[derive(Default)]
pub(crate) struct Reading {
    version: Option<VersionId>,
    /// Set if what is fetched is also kept.
    claim: Option<Claim>,
    /// Set for a mount, where the kernel keeps its own copy of what is read.
    pub(crate) is_mounted: AtomicBool,
    tables: Mutex<TableCache>,
    layouts: Mutex<Layouts>,
}

/// Where a pool's readers have got their chunks, in decoded bytes.
#[derive(Debug, Default)]
pub struct Traffic {
    cache: AtomicU64,
    zone: AtomicU64,
    pool: AtomicU64,
}

impl Traffic {
    pub fn cache_bytes(&self) -> u64 {
        self.cache.load(Relaxed)
    }

    pub fn zone_bytes(&self) -> u64 {
        self.zone.load(Relaxed)
    }

    pub fn pool_bytes(&self) -> u64 {
        self.pool.load(Relaxed)
    }
}

impl Pool {
    /// A handle for reading `version` that takes what it can from the cache, and adds nothing to it.
    pub fn reading(&self, version: &Version) -> Self {
        self.with_reading(Reading::of(version, None))
    }

    /// A handle that only looks for chunks in the cache.
    pub(crate) fn peeking(&self) -> Self {
        self.with_reading(Arc::default())
    }

    /// Like [`Pool::reading`], but it keeps in the cache what it fetches. Also returns what the version needs.
    pub(crate) fn caching_with_needs(&self, version: &Version) -> Result<(Self, ChunkSet)> {
        self.remember_state();
        let pool = self.with_reading(Reading::of(version, Some(Claim::new())));
        let needs = pool.naming(version, b"", pool.needed_by([version]))?;
        if let Some(claim) = pool.cache_claim() {
            claim.spare(needs.shelves().map(|(shelf, _)| self.family_of(shelf)));
        }
        Ok((pool, needs))
    }

    pub fn caching(&self, version: &Version) -> Result<Self> {
        self.caching_with_needs(version).map(|(pool, _)| pool)
    }

    fn cache_claim(&self) -> Option<&Claim> {
        self.as_reader()?.claim.as_ref()
    }

    fn disk(&self) -> Option<Disk<'_>> {
        let options = self.options();
        Some(Disk { root: options.cache.as_deref()?, bytes_max: options.cache_bytes })
    }

    fn family_of(&self, shelf: ShelfId) -> u64 {
        let (state, shelf) = (self.state(), shelf.0.to_string());
        let hash = tender_codec::Hash::of_parts(&[state.pool.as_bytes(), shelf.as_bytes()]);
        u64::from_le_bytes(hash.prefix())
    }
}

impl Reading {
    /// Apart from a writer's, since these may have come from the cache.
    pub(crate) fn tables(&self) -> Option<&Mutex<TableCache>> {
        self.version.as_ref().map(|_| &self.tables)
    }

    fn linger(&self) -> Linger {
        if self.is_mounted.load(Relaxed) { Linger::No } else { Linger::Yes }
    }

    fn of(version: &Version, claim: Option<Claim>) -> Arc<Self> {
        Arc::new(Self { version: Some(version.id()), claim, ..Self::default() })
    }
}
