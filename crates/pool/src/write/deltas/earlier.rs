//! The version that tensors are coded against: which of its chunks answers to each new one.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::catalogue::{Catalogue, ListedTensor};
use super::pairing::{Pair, pair};
use super::{Offer, counterpart};

use crate::ids::Address;
use crate::want::Want;
use crate::{Draft, Pool, Result, Version};

/// The offset and address of each chunk in a file.
type Chunks = Vec<(u64, Address)>;

/// The most chunks that are remembered: 8 MB. Files are stored in order, so the ones that are
/// forgotten are seldom asked about again.
const CHUNKS_MAX: usize = 250_000;

pub(super) struct Earlier<'a> {
    pool: &'a Pool,
    version: Arc<Version>,
    catalogue: Catalogue,
    /// The counterpart of each tensor being stored.
    pairs: Vec<Option<Pair>>,
    /// The chunks of the earlier version's files that have been asked about.
    files: Mutex<HashMap<Arc<[u8]>, Chunks>>,
}

impl<'a> Earlier<'a> {
    /// The draft's base, or else its anchor, or else the newest live version of its name. What cannot be read of it offers nothing.
    pub(super) fn find(pool: &'a Pool, draft: &Draft, own: &Catalogue) -> Option<Self> {
        let newest = || pool.state().names.get(&draft.name)?.live().next_back().cloned();
        let anchor = || draft.outlook.as_ref()?.anchor.clone();
        let version =
            draft.base.clone().or_else(anchor).or_else(newest).filter(|_| !own.0.is_empty())?;
        let catalogue = pool.catalogue(version.tensors).ok()?;
        let pairs = pair(&own.0, &catalogue.0, |_, _| true);
        Some(Self { pool, version, catalogue, pairs, files: Mutex::default() })
    }

    pub(super) fn has_counterpart(&self, index: usize) -> bool {
        self.pairs[index].is_some()
    }

    /// The base for the `size` bytes from `start` in a tensor: its counterpart if that is plain, or else that one's base.
    pub(super) fn offer(
        &self,
        index: usize,
        tensor: &ListedTensor,
        start: u64,
        size: usize,
    ) -> Result<Option<Offer>> {
        let Some(Pair { other, cost }) = self.pairs[index] else { return Ok(None) };
        let other = &self.catalogue.0[other];
        let (chunk_start, half) = counterpart(self.pool, tensor, other, start);
        let Some(address) = self.address(other, other.offset.saturating_add(chunk_start)) else {
            return Ok(None);
        };
        let Some(slot) = self.pool.usable(address)? else { return Ok(None) };
        let (step, is_narrower) =
            ((cost * size as f32) as usize, other.element() != tensor.element());
        // A delta has drifted from its base already, and this one will have drifted further.
        let drift = slot
            .is_delta()
            .then_some(slot.place.length as usize * size / slot.size.max(1) as usize);
        let Some(base) = plain(self.pool, Want::new(address, slot))? else { return Ok(None) };
        let chunks =
            |bytes: u64| (bytes / self.pool.options().limits.cut.chunk_bytes as u64) as u32;
        Ok(Some(Offer {
            // Two chunks share a base of narrower numbers.
            fetched: base.slot.place.length as usize
                >> usize::from(is_narrower && base.slot.size as usize > size / 2),
            base,
            half,
            expected: step.max(drift.unwrap_or(0)),
            fresh: drift.map(|_| step),
            in_source: None,
            around: (chunks(chunk_start), chunks(other.bytes.saturating_sub(chunk_start + 1))),
        }))
    }

    fn address(&self, tensor: &ListedTensor, offset: u64) -> Option<Address> {
        let files = &mut *self.files.lock();
        if !files.contains_key(&tensor.path) {
            if files.values().map(Vec::len).sum::<usize>() > CHUNKS_MAX {
                files.clear();
            }
            files.insert(tensor.path.clone(), self.chunks(&tensor.path).unwrap_or_default());
        }
        let chunks = &files[&tensor.path];
        chunks.binary_search_by_key(&offset, |(start, _)| *start).ok().map(|at| chunks[at].1)
    }

    fn chunks(&self, path: &[u8]) -> Result<Chunks> {
        let entry = self.pool.lookup(&self.version, path)?;
        let Some(file) = entry.as_ref().and_then(|entry| entry.file()) else {
            return Ok(Vec::new());
        };
        self.pool.chunks_of(file)?.map(|want| want.map(|want| (want.tag.0, want.address))).collect()
    }
}

/// The chunk itself, or the one base of a delta.
pub(super) fn plain(pool: &Pool, chunk: Want<()>) -> Result<Option<Want<()>>> {
    match *chunk.slot.kin.bases() {
        [] => Ok(Some(chunk).filter(|chunk| !chunk.slot.damaged)),
        [base] => {
            Ok(pool.usable(base)?.filter(|slot| !slot.is_delta()).map(|slot| Want::new(base, slot)))
        }
        _ => Ok(None),
    }
}
