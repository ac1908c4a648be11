//! The sampled index: finding, without reading much, the stored versions that a source resembles.
//!
//! A fingerprint is the hash of a few bytes from a tensor or a file, so it is the same in any
//! container and under any name. A version keeps only its smallest fingerprints, which are a
//! random sample of them. A match is a hint: a miss costs space, and a false one costs a read.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;

use tender_codec::{Hash, Outline, ReadAt};

use super::source::Census;
use super::{Item, Source};
use crate::{Pool, Result, State, Version};

const KEPT: usize = 16;
const FILES_SAMPLED: usize = 128;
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
        if largest.len() > FILES_SAMPLED {
            largest.pop_last();
        }
    }
    // A file that cannot be read here is reported when its turn comes.
    let sample = |item| {
        Ok(source.open(&item).ok().and_then(|file| fingerprints(&*file).ok()).unwrap_or_default())
    };
    let found: BTreeSet<_> =
        pool.computations().map(largest.into_values(), sample)?.into_iter().flatten().collect();
    Ok(Glance { bytes, items, census, fingerprints: found.into_iter().collect() })
}

fn fingerprints(file: &dyn ReadAt) -> io::Result<Vec<u32>> {
    let middle = |start: u64, length: u64| (start + (length - SAMPLE_BYTES) / 2, length);
    let lengths = Outline::of(file)?
        .tensors
        .into_iter()
        .map(|tensor| (tensor.range.start, tensor.range.end - tensor.range.start));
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
