//! The sampled index: finding, without reading much, the stored versions that a source resembles.
//!
//! A fingerprint is the hash of a few bytes from a tensor or a file, so it is the same in any
//! container and under any name. A version keeps only its smallest fingerprints, which are a
//! random sample of them. A match is a hint: a miss costs space, and a false one costs a read.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use tender_codec::{Hash, Outline, ReadAt, Tensor};

use super::source::Census;
use super::{Catalogue, Item, Source};
use crate::{Pool, Result, State, Version};

const KEPT: usize = 16;
const FILES_SAMPLED: usize = 128;
const FILES_CATALOGUED: usize = 1024;
const TENSORS_SAMPLED: usize = 4096;
const SAMPLE_BYTES: u64 = 256;
const MATCHES_MAX: usize = 3;

/// What a first look at a source shows.
pub(super) struct Glance {
    pub(super) bytes: u64,
    pub(super) items: u64,
    pub(super) census: Census,
    /// In ascending order.
    pub(super) fingerprints: Vec<u32>,
    pub(super) catalogue: Catalogue,
    /// The files in the catalogue, by path.
    pub(super) containers: BTreeMap<Vec<u8>, Item>,
}

pub(super) fn glance(pool: &Pool, source: &dyn Source) -> Result<Glance> {
    let (mut bytes, mut largest) = (0, BTreeMap::<_, Item>::new());
    let (mut items, mut census) = (0, Census::default());
    for (index, item) in source.items().enumerate() {
        let item = item?;
        bytes += item.size();
        items += 1;
        census.count(&item);
        if item.size() >= SAMPLE_BYTES {
            largest.insert((Reverse(item.size()), index), item);
        }
        if largest.len() > FILES_CATALOGUED {
            largest.pop_last();
        }
    }
    let (cut, is_full) = (pool.options().limits.cut, AtomicBool::new(false));
    let look = |rank: usize, item: &Item| {
        let file = source.open(item).ok()?;
        let tensors = Outline::of(&*file).ok()?.tensors;
        let found =
            if rank < FILES_SAMPLED { fingerprints(&*file, &tensors).ok()? } else { Vec::new() };
        let listed = if is_full.load(Relaxed) { &[] } else { &tensors[..] };
        Some((found, Catalogue::of(&item.path, &*file, listed, cut).ok()?))
    };
    let worth_a_look = (largest.into_values().enumerate())
        .filter(|(rank, item)| *rank < FILES_SAMPLED || item.size() >= cut.base_bytes_min());
    let (mut found, mut listed, mut containers) = (BTreeSet::new(), Vec::new(), BTreeMap::new());
    let pipeline = if source.is_remote() { pool.transfers() } else { pool.computations() };
    pipeline.run(
        worth_a_look.map(Ok),
        // A file that cannot be read here is reported when its turn comes.
        |(rank, item)| Ok((look(rank, &item).unwrap_or_default(), item)),
        |((more, Catalogue(tensors)), item)| {
            found.extend(more);
            if !tensors.is_empty() && !is_full.load(Relaxed) {
                listed.extend(tensors);
                containers.insert(item.path.clone(), item);
                is_full.store(listed.len() >= Catalogue::TENSORS_MAX, Relaxed);
            }
            Ok(())
        },
    )?;
    let (fingerprints, catalogue) = (found.into_iter().collect(), Catalogue::new(listed));
    Ok(Glance { bytes, items, census, fingerprints, catalogue, containers })
}

fn fingerprints(file: &dyn ReadAt, tensors: &[Tensor]) -> io::Result<Vec<u32>> {
    let middle = |start: u64, length: u64| (start + (length - SAMPLE_BYTES) / 2, length);
    let lengths =
        tensors.iter().map(|tensor| (tensor.range.start, tensor.range.end - tensor.range.start));
    let large = lengths.filter(|(_, length)| *length >= 16 * SAMPLE_BYTES).take(TENSORS_SAMPLED);
    let mut samples: Vec<_> = large.map(|(start, length)| middle(start, length)).collect();
    if samples.is_empty() {
        // The start finds a file that has grown.
        samples = vec![(0, 0), middle(0, file.size())];
    }
    let fingerprint = |(offset, length): (u64, u64)| {
        let bytes = file.read_vec(offset, SAMPLE_BYTES as usize)?;
        Ok(u32::from_le_bytes(Hash::of_parts(&[&length.to_le_bytes(), &bytes]).prefix()))
    };
    samples.into_iter().map(fingerprint).collect()
}

/// What a version keeps of its fingerprints.
pub(super) fn of(fingerprints: &[u32]) -> Vec<u32> {
    fingerprints.iter().take(KEPT).copied().collect()
}

/// A few versions that between them match the most fingerprints.
pub(super) fn best_matches(state: &State, fingerprints: &[u32]) -> Vec<Arc<Version>> {
    let mut unexplained: BTreeSet<_> = fingerprints.iter().collect();
    let mut matches = Vec::new();
    while matches.len() < MATCHES_MAX {
        let shared = |version: &Version| {
            version.sketch.iter().filter(|kept| unexplained.contains(kept)).count()
        };
        let scored = state
            .held()
            .map(|held| (shared(&held.version), &held.version))
            .filter(|(shared, _)| *shared > 0);
        let Some((_, best)) = scored.max_by_key(|(shared, version)| (*shared, version.time)) else {
            break;
        };
        best.sketch.iter().for_each(|kept| _ = unexplained.remove(kept));
        matches.push(best.clone());
    }
    matches
}
