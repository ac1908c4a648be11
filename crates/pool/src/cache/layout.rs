//! How a shelf's chunks are grouped into the cache's files.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicI64;

use lru::LruCache;
use tender_codec::Hash;

use super::CacheKey;
use crate::table::Table;

pub(super) struct Layout {
    pub(super) table: Arc<Table>,
    /// Where each chunk would start if the shelf were one file, and then its end.
    pub(super) starts: Vec<u64>,
    pub(super) runs: Vec<ChunkRun>,
}

pub(super) struct ChunkRun {
    pub(super) ordinals: Range<u32>,
    pub(super) key: CacheKey,
    pub(super) touched: AtomicI64,
}

impl Layout {
    pub(super) fn new(table: Arc<Table>, family: u64, cell_bytes: u64) -> Self {
        let (mut starts, mut runs, mut hashes, mut first) = (vec![0], Vec::new(), Vec::new(), 0);
        let mut position = 0;
        for (end, slot) in (1_u32..).zip(&table.slots) {
            position += slot.as_ref().map_or(0, |slot| u64::from(slot.size));
            starts.push(position);
            hashes.push(slot.as_ref().map_or([0; 32], |slot| slot.hash.0));
            if position - starts[first as usize] >= cell_bytes || end as usize == table.slots.len()
            {
                let hash = Hash::of_parts(&[&u32::to_le_bytes(first), hashes.as_flattened()]);
                let key = CacheKey { family, name: u128::from_le_bytes(hash.prefix()) };
                runs.push(ChunkRun { ordinals: first..end, key, touched: AtomicI64::new(0) });
                hashes.clear();
                first = end;
            }
        }
        Self { table, starts, runs }
    }
}

/// The shelf layouts held in memory, by the hash of their tables.
pub(super) struct Layouts {
    pub(super) known: LruCache<Hash, Arc<Layout>>,
    pub(super) slots: usize,
}

impl Default for Layouts {
    fn default() -> Self {
        Self { known: LruCache::unbounded(), slots: 0 }
    }
}
