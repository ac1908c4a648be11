//! Choosing each new chunk's frame: plain, or coded against chunks that the pool has.
//!
//! Everything here but the frame itself is a guess. A wrong one costs time or space, and the codec
//! decodes each frame against the bases that it names before the frame is used.

mod catalogue;
mod earlier;
mod outlook;
mod pairing;
mod roundings;
mod supply;

use std::cmp::Reverse;
use std::sync::Arc;

use tender_codec::worth::{delta_bytes_max, overdraft, stale_bytes_max};
use tender_codec::{Base, Cut, Fit, Hash};
use tender_storage::Bytes;

use super::chunk::Chunk;
use super::delta_setting::Deltas;
use super::index::Index;
use super::sketch::Prescan;
use crate::ids::Address;
use crate::table::Kin;
use crate::want::Want;
use crate::{Draft, Kind, Pool, Progress, Result, Role, Source};
pub(crate) use catalogue::Catalogue;
use catalogue::ListedTensor;
use earlier::Earlier;
pub use outlook::Outlook;
use outlook::Terms;
use roundings::Roundings;
use supply::BaseReader;

/// Up to this percentage of the estimate, the plain frame is not made to compare with.
const PERCENT_CLEAR: usize = 80;
/// One mark in common may be chance.
const MARKS_MIN: usize = 2;
const PATCH_BASES_MAX: usize = 4;

/// What one `put` knows of the relatives of its chunks.
pub(super) struct BaseChooser<'a> {
    pool: &'a Pool,
    index: Arc<Index>,
    source: &'a dyn Source,
    prescan: &'a Prescan,
    draft: &'a Draft,
    progress: &'a Progress,
    earlier: Option<Earlier<'a>>,
    roundings: Roundings,
    terms: Terms<'a>,
    supply: BaseReader<'a>,
}

/// A plain chunk that a tensor's chunk might be subtracted from.
struct Offer {
    base: Want<()>,
    /// Where in the base the counterparts start, if they are 16-bit roundings.
    half: usize,
    /// The size that samples suggest for the delta.
    expected: usize,
    /// If the base is older than the last version: the size of a delta against that one.
    fresh: Option<usize>,
    /// What the base adds to a cold read.
    fetched: usize,
    /// The file and offset at which the source has the base.
    in_source: Option<(Arc<[u8]>, u64)>,
    /// How many chunks the base's tensor has before it and after it.
    around: (u32, u32),
}

struct Delta {
    frame: Vec<u8>,
    bases: Vec<Address>,
    /// What the bases add to a cold read.
    fetched: usize,
    /// About the size of the plain frame.
    estimate: usize,
}

/// A chunk, and what it does to the size of a cold read.
pub(super) struct Coded {
    chunk: Chunk,
    /// How many bytes fewer than its size the chunk takes to read. It is negative only with a
    /// fallback.
    spare: i64,
    fallback: Option<(Bytes, Kin)>,
}

/// What the chunks so far have spared a cold read. Where a boundary has moved or a tensor has
/// drifted, a delta and its base outweigh the chunk, and its neighbours pay for that.
#[derive(Default)]
pub(super) struct ReadAllowance(i64);

impl ReadAllowance {
    pub(super) fn settle(&mut self, Coded { chunk, spare, fallback }: Coded) -> Chunk {
        match fallback {
            Some((frame, kin)) if self.0 + spare < 0 => {
                self.0 += (i64::from(chunk.size) - frame.len() as i64).max(0);
                Chunk { frame: Some(frame), kin, ..chunk }
            }
            _ => {
                self.0 += spare;
                chunk
            }
        }
    }
}

impl<'a> BaseChooser<'a> {
    pub(super) fn new(
        pool: &'a Pool,
        index: Arc<Index>,
        source: &'a dyn Source,
        prescan: &'a Prescan,
        draft: &'a Draft,
        progress: &'a Progress,
    ) -> Self {
        let none = Catalogue::default();
        let own = if draft.deltas == Deltas::Off { &none } else { &prescan.catalogue };
        let (earlier, roundings) = (Earlier::find(pool, draft, own), Roundings::find(own));
        Self {
            pool,
            index,
            source,
            prescan,
            draft,
            progress,
            earlier,
            roundings,
            terms: Terms::of(pool, draft),
            supply: BaseReader::new(pool, progress),
        }
    }

    /// How many threads should code: more than the cores, once they wait for downloads.
    pub(super) fn threads(&self) -> usize {
        let downloads =
            if self.supply.has_downloaded() { self.pool.read_pace().requests } else { 0 };
        self.pool.options().limits.cores.max(downloads)
    }

    /// How many chunks a job should have: once bases are being downloaded, as many as one request
    /// brings bases for.
    pub(super) fn job_chunks(&self) -> usize {
        if self.supply.has_downloaded() { supply::RUN_CHUNKS as usize } else { 2 }
    }

    pub(super) fn code(&self, path: &[u8], cut: Cut, bytes: &[u8], role: Role) -> Result<Coded> {
        let (chunk, sizes) = (Chunk::of(bytes, role), self.pool.options().limits.cut);
        if !self.index.lacks(&chunk.hash) {
            return Ok(Coded { chunk, spare: 0, fallback: None });
        }
        // Rows move about in a dataset. A model's floats stay where they are, and all change.
        let may_move =
            !cut.element.is_float() || matches!(self.draft.kind, Kind::Dataset | Kind::Derived);
        let is_free = self.draft.deltas != Deltas::Off && !self.index.is_damaged(&chunk.hash);
        let delta = if is_free { self.delta(path, cut, bytes, role, may_move)? } else { None };
        let spare = |frame: &[u8], fetched| cut.length as i64 - (frame.len() + fetched) as i64;
        let overdraws = |delta: &Delta| {
            self.draft.deltas == Deltas::Auto && spare(&delta.frame, delta.fetched) < 0
        };
        let is_clear = |delta: &Delta| {
            delta.frame.len() * 100 <= delta.estimate * PERCENT_CLEAR && !overdraws(delta)
        };
        let code_plain = || {
            let marks = if may_move { sizes.marks(bytes) } else { Vec::new() };
            Result::Ok((self.pool.plain_frame(bytes, cut.element)?, Kin::new(Vec::new(), marks)))
        };
        let coded = |frame, kin, spare, fallback| Coded {
            chunk: Chunk { frame: Some(frame), kin, ..chunk },
            spare,
            fallback,
        };
        let (delta, fallback) = match delta {
            Some(delta) if is_clear(&delta) => (delta, None),
            delta => {
                let (frame, kin) = code_plain()?;
                match delta.filter(|delta| delta.frame.len() <= delta_bytes_max(frame.len())) {
                    Some(delta) if overdraws(&delta) => (delta, Some((frame, kin))),
                    Some(delta) => (delta, None),
                    None => return Ok(coded(frame.clone(), kin, spare(&frame, 0).max(0), None)),
                }
            }
        };
        let spare = spare(&delta.frame, delta.fetched);
        Ok(coded(delta.frame.into(), Kin::new(delta.bases, Vec::new()), spare, fallback))
    }

    fn delta(
        &self,
        path: &[u8],
        cut: Cut,
        bytes: &[u8],
        role: Role,
        mut may_move: bool,
    ) -> Result<Option<Delta>> {
        if let Some(index) = self.prescan.catalogue.find(path, cut.offset) {
            let tensor = &self.prescan.catalogue.0[index];
            let start = cut.offset - tensor.offset;
            let subtract = |offer: Offer, permille| {
                self.difference(cut, bytes, &offer, self.roundings.is_rounding(index), permille)
            };
            // This version needs its roundings' bases anyway.
            let rounding = self.offer_rounding(index, start, cut.length)?;
            if let Some(delta) = rounding.and_then(|offer| subtract(offer, 1000)) {
                return Ok(Some(delta));
            }
            if let Some(earlier) = &self.earlier {
                let on_terms = |offer: Offer| {
                    let permille = self.terms.permille(&[offer.base.address], role);
                    subtract(
                        Offer { fresh: offer.fresh.filter(|_| self.terms.may_be_base()), ..offer },
                        permille,
                    )
                };
                if let Some(delta) =
                    earlier.offer(index, tensor, start, cut.length)?.and_then(on_terms)
                {
                    return Ok(Some(delta));
                }
                may_move &= !(cut.element.is_float() && earlier.has_counterpart(index));
            }
            may_move &= !self.roundings.is_rounding(index);
        }
        let is_large = cut.length as u64 >= self.pool.options().limits.cut.base_bytes_min();
        if may_move && is_large && self.index.has_marks() {
            let pays = |delta: &Delta| {
                delta.frame.len() * 1000 <= delta.estimate * self.terms.permille(&delta.bases, role)
            };
            Ok(self.patch(cut, bytes)?.filter(|delta| self.draft.outlook.is_none() || pays(delta)))
        } else {
            Ok(None)
        }
    }

    /// The most that a delta may take, beside bases that add `fetched` bytes to a cold read.
    fn room(&self, cut: Cut, fetched: usize) -> usize {
        cut.length.saturating_sub(if self.draft.deltas == Deltas::Auto { fetched } else { 0 })
    }

    fn difference(
        &self,
        cut: Cut,
        bytes: &[u8],
        offer: &Offer,
        is_rounding: bool,
        permille: usize,
    ) -> Option<Delta> {
        // Samples run a little high, and are noisy.
        let room = self.room(cut, offer.fetched.saturating_sub(overdraft(cut.length)));
        let slack = cut.length / 16;
        if offer.expected > room + slack {
            return None;
        }
        let estimate = self.pool.with_codec(|codec| codec.estimate(bytes, cut.element));
        // A rounding's drift from its base is stored twice: here, and in its master.
        let worthwhile = if is_rounding { estimate / 2 } else { delta_bytes_max(estimate) };
        let limit = room
            .min(worthwhile)
            .min(estimate * permille / 1000)
            .min(stale_bytes_max(estimate, offer.fresh));
        let is_hopeful =
            |expected: usize| expected <= (limit + slack).min(delta_bytes_max(estimate));
        if !is_hopeful(offer.expected) {
            return None;
        }
        let (hash, size) = (offer.base.slot.hash, offer.base.slot.size as usize);
        let base = match &offer.in_source {
            Some((path, offset)) => {
                self.read(path, *offset, size).filter(|base| Hash::of(base) == hash)
            }
            None => self.supply.get(&offer.base, estimate - offer.expected, offer.around),
        }?;
        let fit = Fit::best(bytes, cut.element, &base, offer.half)?;
        if !is_hopeful((fit.cost * cut.length as f32) as usize) {
            return None;
        }
        let frame = self
            .pool
            .with_codec(|codec| codec.encode_difference(bytes, Base { hash, bytes: &base }, fit))?;
        (frame.len() <= limit).then(|| Delta {
            frame,
            bases: vec![offer.base.address],
            fetched: offer.fetched,
            estimate,
        })
    }

    fn patch(&self, cut: Cut, bytes: &[u8]) -> Result<Option<Delta>> {
        let limits = self.pool.options().limits;
        let mut alike = Vec::from_iter(self.index.marked_by(&limits.cut.anchors(bytes)));
        alike.retain(|(_, shared)| *shared >= MARKS_MIN);
        if alike.is_empty() {
            return Ok(None);
        }
        alike.sort_by_key(|(_, shared)| Reverse(*shared));
        let estimate = self.pool.with_codec(|codec| codec.estimate(bytes, cut.element));
        let (mut bases, mut fetched, mut used, mut held) = (Vec::new(), 0, 0, 0);
        for (address, shared) in alike.into_iter().take(PATCH_BASES_MAX) {
            let Some(slot) = self.pool.usable(address)? else { continue };
            let (length, size) = (slot.place.length as usize, slot.size as usize);
            // The rest of a larger base is likely to serve the chunks beside this one.
            let share = length * size.min(cut.length) / size.max(1);
            let fits =
                self.room(cut, used + share) > 0 && held + size <= 8 * limits.cut.chunk_bytes;
            let saving = estimate.min(length * shared / slot.kin.marks().len().max(1));
            let base = Want::new(address, slot);
            if fits && let Some(bytes) = self.supply.get(&base, saving, (0, 0)) {
                (fetched, used, held) = (fetched + length, used + share, held + size);
                bases.push((base, bytes));
            }
        }
        // In the order that they were stored, as the chunk is likely to follow them.
        bases.sort_by_key(|(base, _)| base.address);
        let prefix =
            Vec::from_iter(bases.iter().map(|(base, bytes)| Base { hash: base.slot.hash, bytes }));
        let frame = self.pool.with_codec(|codec| codec.encode_patch(bytes, &prefix));
        let bases = bases.iter().map(|(base, _)| base.address).collect();
        Ok(frame.map(|frame| Delta { frame, bases, fetched, estimate }))
    }

    /// Reads bytes from a file in the catalogue.
    fn read(&self, path: &[u8], offset: u64, length: usize) -> Option<Vec<u8>> {
        let file = self.source.open(self.prescan.containers.get(path)?).ok()?;
        file.read_range(offset..offset + length as u64).ok().map(Vec::from)
    }
}

/// For the chunk at `start` in a tensor: where in the other tensor the chunk with its counterparts
/// starts, and where in a chunk of 16-bit numbers they would.
fn counterpart(
    pool: &Pool,
    tensor: &ListedTensor,
    other: &ListedTensor,
    start: u64,
) -> (u64, usize) {
    let chunk_bytes = pool.options().limits.cut.chunk_bytes as u64;
    let first = start / tensor.element().width() as u64;
    let at = first * other.element().width() as u64;
    (at - at % chunk_bytes, (2 * first % chunk_bytes) as usize)
}
