//! The sampled index: finding, without reading much, the stored versions that a source resembles.
//!
//! A fingerprint is the hash of a few bytes from a tensor or a file, so it is the same in any
//! container and under any name. A version keeps only its smallest fingerprints, which are a
//! random sample of them. A match is a hint: a miss costs space, and a false one costs a read.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use tender_codec::{CutSizes, Element, Hash, Outline, ReadAt, Tensor};

use super::samples::Samples;
use super::source::ListingDigest;
use super::{Catalogue, Source, SourceEntry};
use crate::{Error, Pool, Result, State, Version};

const KEPT: usize = 16;
const FILES_SAMPLED: usize = 128;
const FILES_CATALOGUED: usize = 1024;
const TENSORS_SAMPLED: usize = 4096;
const SAMPLE_BYTES: u64 = 256;
const MATCHES_MAX: usize = 3;

/// What a first look at a source shows.
pub(super) struct Prescan {
    pub(super) bytes: u64,
    pub(super) items: u64,
    pub(super) listing: ListingDigest,
    /// The source's fingerprints, in ascending order.
    pub(super) fingerprints: Vec<u32>,
    pub(super) catalogue: Catalogue,
    /// The files in the catalogue, by path.
    pub(super) containers: BTreeMap<Vec<u8>, SourceEntry>,
    /// By path, the remote files whose samples are picked up as they are stored. The catalogue lacks them.
    pub(super) unsampled: BTreeMap<Vec<u8>, (Vec<Tensor>, Samples)>,
}

impl Prescan {
    /// The catalogue of the unsampled files, once they have been stored.
    pub(super) fn late_catalogue(&self, cut: CutSizes) -> Catalogue {
        let of = |(path, (tensors, samples)): (&Vec<u8>, &(Vec<Tensor>, Samples))| {
            Catalogue::of(path, samples, tensors, cut).unwrap_or_default().0
        };
        Catalogue::new(self.unsampled.iter().flat_map(of).collect())
    }
}

/// Takes a first look at a source. `has_earlier` is set if there is a version that its tensors may
/// be coded against.
pub(super) fn prescan(pool: &Pool, source: &dyn Source, has_earlier: bool) -> Result<Prescan> {
    let (mut bytes, mut largest) = (0, BTreeMap::<_, SourceEntry>::new());
    let (mut items, mut listing) = (0, ListingDigest::default());
    for (index, item) in source.items().enumerate() {
        let item = item?;
        bytes += item.size();
        items += 1;
        listing.count(&item);
        if item.size() >= SAMPLE_BYTES {
            largest.insert((Reverse(item.size()), index), item);
        }
        if largest.len() > FILES_CATALOGUED {
            largest.pop_last();
        }
    }
    let cut = pool.options().limits.cut;
    let files = (largest.into_values().enumerate())
        .filter(|(rank, item)| *rank < FILES_SAMPLED || item.size() >= cut.base_bytes_min());
    let (fingerprints, catalogue, containers, unsampled) = Default::default();
    let mut prescan =
        Prescan { bytes, items, listing, fingerprints, catalogue, containers, unsampled };
    if source.pace().is_some() {
        sample_remote(pool, source, files, has_earlier, &mut prescan)?;
    } else {
        sample_local(pool, source, files, &mut prescan)?;
    }
    prescan.fingerprints.sort_unstable();
    prescan.fingerprints.dedup();
    Ok(prescan)
}

/// Samples local files. Each file comes with its rank by size. One that cannot be read here is
/// reported when its turn comes.
fn sample_local(
    pool: &Pool,
    source: &dyn Source,
    files: impl Iterator<Item = (usize, SourceEntry)>,
    prescan: &mut Prescan,
) -> Result<()> {
    let (cut, is_full, mut listed) =
        (pool.options().limits.cut, AtomicBool::new(false), Vec::new());
    let look = |rank: usize, item: &SourceEntry| {
        let file = source.open(item).ok()?;
        let tensors = Outline::of(&*file).ok()?.tensors;
        let found =
            if rank < FILES_SAMPLED { fingerprints(&*file, &tensors).ok()? } else { Vec::new() };
        let listed = if is_full.load(Relaxed) { &[] } else { &tensors[..] };
        Some((found, Catalogue::of(&item.path, &*file, listed, cut).ok()?))
    };
    pool.computations().run(
        files.map(Ok),
        |(rank, item)| Ok((look(rank, &item).unwrap_or_default(), item)),
        |((more, Catalogue(tensors)), item)| {
            prescan.fingerprints.extend(more);
            if !tensors.is_empty() && !is_full.load(Relaxed) {
                listed.extend(tensors);
                prescan.containers.insert(item.path.clone(), item);
                is_full.store(listed.len() >= Catalogue::TENSORS_MAX, Relaxed);
            }
            Ok(())
        },
    )?;
    prescan.catalogue = Catalogue::new(listed);
    Ok(())
}

/// Samples remote files. The catalogue takes eight reads of each tensor, so those are made only if
/// a delta could come of them.
fn sample_remote(
    pool: &Pool,
    source: &dyn Source,
    files: impl Iterator<Item = (usize, SourceEntry)>,
    has_earlier: bool,
    prescan: &mut Prescan,
) -> Result<()> {
    let cut = pool.options().limits.cut;
    let requests = || pool.pipeline(|| source.pace().map_or(1, |pace| pace.requests));
    let outline = |(rank, item): (usize, SourceEntry)| {
        let outline = source.open(&item).ok().and_then(|file| Outline::of(&*file).ok());
        Ok(outline.map(|outline| (rank, item, outline.tensors)))
    };
    let (mut printed, mut containers, mut count) = (Vec::new(), Vec::new(), 0);
    requests().run(files.map(Ok), outline, |outlined| {
        let Some((rank, item, mut tensors)) = outlined else { return Ok(()) };
        if rank < FILES_SAMPLED {
            let samples =
                Samples::wanted_by(item.size(), |file| drop(fingerprints(file, &tensors)));
            printed.push((item.clone(), tensors.clone(), samples));
        }
        tensors.retain(|tensor| tensor.range.end - tensor.range.start >= cut.base_bytes_min());
        if !tensors.is_empty() && count < Catalogue::TENSORS_MAX {
            count += tensors.len();
            let list = |file: &dyn ReadAt| drop(Catalogue::of(&item.path, file, &tensors, cut));
            let samples = Samples::wanted_by(item.size(), list);
            containers.push((item, tensors, samples));
        }
        Ok(())
    })?;
    let elements =
        containers.iter().flat_map(|(_, tensors, _)| tensors).map(|tensor| tensor.element);
    let is_needed_now = has_earlier || may_have_roundings(elements);
    let files = printed.iter().chain(containers.iter().filter(|_| is_needed_now));
    let reads = files.flat_map(|(item, _, samples)| {
        samples.requests().into_iter().map(move |range| Ok((item, samples, range)))
    });
    let read = |(item, samples, range): (&SourceEntry, &Samples, Range<u64>)| {
        let bytes = source.open(item)?.read_range(range.clone());
        let bytes = bytes.map_err(|error| Error::of_read(source.describe(&item.path), error))?;
        samples.absorb(range.start, &bytes);
        Ok(())
    };
    requests().in_any_order().run(reads, read, Ok)?;
    for (_, tensors, samples) in &printed {
        prescan.fingerprints.extend(fingerprints(samples, tensors).unwrap_or_default());
    }
    for (item, tensors, samples) in containers {
        prescan.unsampled.insert(item.path.clone(), (tensors, samples));
        prescan.containers.insert(item.path.clone(), item);
    }
    if is_needed_now {
        prescan.catalogue = prescan.late_catalogue(cut);
        prescan.unsampled.clear();
    }
    Ok(())
}

fn fingerprints(file: &dyn ReadAt, tensors: &[Tensor]) -> io::Result<Vec<u32>> {
    let middle = |start: u64, length: u64| (start + (length - SAMPLE_BYTES) / 2, length);
    let lengths =
        tensors.iter().map(|tensor| (tensor.range.start, tensor.range.end - tensor.range.start));
    let large = lengths.filter(|(_, length)| *length >= 16 * SAMPLE_BYTES).take(TENSORS_SAMPLED);
    let mut samples: Vec<_> = large.map(|(start, length)| middle(start, length)).collect();
    if samples.is_empty() {
        // A sample of the start matches a file that has grown.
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

pub(in crate::write) fn may_have_roundings(
    mut elements: impl Iterator<Item = Element> + Clone,
) -> bool {
    elements.clone().any(|element| element == Element::F32)
        && elements.any(|element| matches!(element, Element::Bf16 | Element::F16))
}
