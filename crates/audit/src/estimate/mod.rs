//! What a pool would hold after `adopt`, from running the codec on a sample.
//!
//! Places are chosen evenly over the bytes, so the mean of their ratios is the ratio of the whole.

mod relatives;
mod windows;

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rayon::prelude::*;
use tender_codec::{Codec, Outline};

use crate::reach::Allowance;
use crate::{FileGroup, FileId, Survey};

const PLACES_NEAR: u64 = 1500;
const PLACES_FAR: u64 = 400;
/// The number of places to sample in a source so small that more would read it several times over.
const PLACES_SMALL: u64 = 100;
const PLACES_MIN: usize = 16;
/// About how many bytes are read to sample one place, with its related files.
const PLACE_BYTES: u64 = 1 << 20;
/// A chunk's row in its table, with the mirror, and a file's entry in its manifest.
const CHUNK_OVERHEAD: u64 = 90;
const FILE_OVERHEAD: u64 = 40;
/// A journal entry with its mirror, and the version's own lists.
const VERSION_OVERHEAD: u64 = 4000;
/// The allowance for what the sample cannot show: a pool chooses bases among all that it has.
const MODEL_ERROR: f64 = 0.03;

#[derive(Debug, Clone, Copy)]
pub struct Estimate {
    /// The size of the readable files that `adopt` would store.
    pub bytes: u64,
    pub pool_bytes: u64,
    /// The low end of the estimate. The margin is two standard errors, plus an allowance for the
    /// method.
    pub low: u64,
    pub high: u64,
    pub samples: usize,
}

/// A byte chosen for the sample.
#[derive(Clone, Copy)]
struct SampledByte {
    /// The index of the byte's item among the items that would be stored.
    item: usize,
    file: FileId,
    offset: u64,
}

type Outlined = Arc<OnceLock<Option<Arc<Outline>>>>;

struct Sampler<'a> {
    survey: &'a Survey,
    allowance: Allowance,
    /// The items, in the order that `adopt` stores them.
    items: Vec<&'a FileGroup>,
    /// For each sampled file size, the first few files of that size, with their items.
    alike: HashMap<u64, Vec<(usize, FileId)>>,
    /// The items in which tensors may lie.
    models: Vec<usize>,
    outlines: Mutex<HashMap<FileId, Outlined>>,
}

impl Survey {
    /// Estimates what a pool would hold. The error says why there is no estimate.
    pub fn estimate(&self) -> Result<Estimate, &'static str> {
        let (tree, items) =
            (&self.tree, Vec::from_iter(self.items.iter().filter(|item| item.is_adopted())));
        let all = || {
            items
                .iter()
                .enumerate()
                .flat_map(|(at, item)| item.files.iter().map(move |&id| (at, id)))
        };
        let readable =
            || all().filter(|&(_, id)| self.out_of_reach(id).is_none() && tree.held(id) > 0);
        let Some((_, first)) = readable().next() else {
            return Err(self
                .items
                .iter()
                .find_map(|item| self.out_of_reach(item.files[0]))
                .unwrap_or("no run, model or dataset was found"));
        };
        let (mut bytes, mut lengths, mut overhead) =
            (0, 0u64, VERSION_OVERHEAD * items.len() as u64);
        for (_, id) in readable() {
            (bytes, lengths) = (bytes + tree.held(id), lengths.saturating_add(tree.file(id).size));
            overhead += FILE_OVERHEAD;
        }
        let allowance = self.allowance.share(1.0);
        let most = if self.is_far(first) { PLACES_FAR } else { PLACES_NEAR };
        let count = most.min(allowance.left() / PLACE_BYTES).min(
            lengths
                .div_ceil(PLACE_BYTES / 2)
                .max(PLACES_SMALL.min(lengths >> 14))
                .max(PLACES_MIN as u64),
        );
        let places =
            choose(readable().map(|(item, id)| (item, id, tree.file(id).size)), lengths, count);
        let sampler = Sampler::new(self, allowance, items.clone(), &places);
        // Sample in a scattered order, so that a cap that is reached leaves an even sample.
        let mut order = Vec::from_iter(0..places.len());
        order.sort_by_key(|at| at.reverse_bits());
        let measure = |codec: &mut Codec, at: usize| {
            Some((
                at,
                sampler.ratio_at(places[at], at, codec).filter(|_| !sampler.allowance.ran_out())?,
            ))
        };
        let mut ratios: Vec<_> = self.threads.install(|| {
            order.into_iter().par_bridge().map_init(Codec::default, measure).flatten().collect()
        });
        if ratios.len() < PLACES_MIN {
            let is_capped = count < PLACES_MIN as u64 || sampler.allowance.ran_out();
            return Err(if is_capped {
                "the cap on reading leaves too small a sample"
            } else {
                "too few of the files could be read"
            });
        }
        ratios.sort_by_key(|(at, _)| *at);
        let samples = ratios.len() as f64;
        let mean = ratios.iter().map(|(_, ratio)| ratio).sum::<f64>() / samples;
        // Neighbours' differences measure the error of an even sample.
        let variance = ratios.windows(2).map(|pair| (pair[1].1 - pair[0].1).powi(2)).sum::<f64>()
            / (2.0 * (samples - 1.0));
        let margin = 2.0 * (variance / samples).sqrt() + MODEL_ERROR * mean;
        let at = |ratio: f64| overhead.saturating_add((lengths as f64 * ratio.max(0.0)) as u64);
        Ok(Estimate {
            bytes,
            pool_bytes: at(mean),
            low: at(mean - margin),
            high: at(mean + margin),
            samples: ratios.len(),
        })
    }
}

/// Chooses one place in each of `count` equal stretches, at points that do not fall in step with
/// the files.
fn choose(
    files: impl Iterator<Item = (usize, FileId, u64)>,
    total: u64,
    count: u64,
) -> Vec<SampledByte> {
    const GOLDEN: f64 = 0.618_033_988_749_895;
    let point = |at: u64| {
        ((at as f64 + (0.5 + at as f64 * GOLDEN).fract()) / count as f64 * total as f64) as u64
    };
    let (mut points, mut places, mut start) = ((0..count).map(point).peekable(), Vec::new(), 0u64);
    for (item, file, size) in files {
        let end = start.saturating_add(size);
        while let Some(point) = points.next_if(|&point| point < end) {
            places.push(SampledByte { item, file, offset: point.saturating_sub(start) });
        }
        start = end;
    }
    places
}
