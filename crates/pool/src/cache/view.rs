//! What a handle knows of this machine's cache, and where its bytes have come from.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use lru::LruCache;
use parking_lot::Mutex;
use tender_codec::Hash;

use super::disk::Claim;
use super::layout::Layouts;
use crate::VersionId;
use crate::table_cache::TableCache;

/// What the handles that read one version share.
pub(crate) struct CacheView {
    pub(super) version: VersionId,
    /// The right to add to the cache. Set if fetched chunks are also kept.
    pub(super) claim: Option<Claim>,
    /// Set for a mount, where the kernel keeps its own copy of what is read.
    pub(crate) is_mounted: AtomicBool,
    /// The readers' tables, kept apart from a writer's since these may have come from the cache.
    pub(crate) tables: Mutex<TableCache>,
    pub(super) layouts: Mutex<Layouts>,
    /// The manifest pages that were read last. A `get` of some files goes through the manifest several times.
    pub(crate) pages: Mutex<LruCache<Hash, Vec<u8>>>,
}

/// Where a pool's readers have got their chunks, in decoded bytes.
#[derive(Debug, Default)]
pub struct Traffic {
    pub(super) cache: AtomicU64,
    pub(super) zone: AtomicU64,
    pub(super) pool: AtomicU64,
}

impl Traffic {
    pub fn cache_bytes(&self) -> u64 {
        self.cache.load(Relaxed)
    }

    pub(crate) fn count_cached(&self, bytes: u64) {
        self.cache.fetch_add(bytes, Relaxed);
    }

    pub fn zone_bytes(&self) -> u64 {
        self.zone.load(Relaxed)
    }

    pub fn pool_bytes(&self) -> u64 {
        self.pool.load(Relaxed)
    }
}
