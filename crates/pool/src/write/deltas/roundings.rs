//! A mixed-precision checkpoint's weights twice over: as fp32 masters, and rounded to 16 bits.
//!
//! The rounding is stored first, and the master as what it adds. That takes as little as the other
//! way round, and the rounding stays readable when the master is dropped.

use std::collections::{BTreeMap, BTreeSet};

use tender_codec::worth::ROUNDING_COST_MAX;
use tender_codec::{Cut, Element};

use super::catalogue::{Catalogue, ListedTensor};
use super::pairing::{Pair, pair};
use super::{BaseChooser, Offer, ReadAllowance, counterpart, earlier};
use crate::manifest::path_order;
use crate::want::Want;
use crate::write::builder::Builder;
use crate::write::sketch::may_have_roundings;
use crate::write::stamps::Unchanged;
use crate::{Result, Role, SourceEntry};

/// The most chunks of roundings that are tracked: 40 MB of notes, for 200 GB of roundings.
const CHUNKS_MAX: usize = 200_000;

#[derive(Default)]
pub(super) struct Roundings {
    /// Each master's rounding, by the master's index in the catalogue.
    pairs: BTreeMap<usize, Pair>,
    rounded: BTreeSet<usize>,
    /// The chunks of the roundings, by tensor and start.
    chunks: BTreeMap<(usize, u64), Want<()>>,
}

impl Roundings {
    pub(super) fn find(Catalogue(tensors): &Catalogue) -> Self {
        let is_narrow =
            |tensor: &ListedTensor| matches!(tensor.element(), Element::Bf16 | Element::F16);
        if !may_have_roundings(tensors.iter().map(ListedTensor::element)) {
            return Self::default();
        }
        let pairs = pair(tensors, tensors, |master, other| {
            master.element() == Element::F32 && is_narrow(other)
        });
        let close = |(index, pair): (usize, Option<Pair>)| {
            Some((index, pair.filter(|pair| pair.cost <= ROUNDING_COST_MAX)?))
        };
        Self { pairs: pairs.into_iter().enumerate().filter_map(close).collect(), ..Self::default() }
    }

    pub(super) fn is_rounding(&self, index: usize) -> bool {
        self.rounded.contains(&index)
    }
}

impl BaseChooser<'_> {
    /// Stores the roundings ahead of their files, but for those whose masters will not be read.
    pub(in crate::write) fn store_roundings<'u>(
        &mut self,
        builder: &mut Builder<'_>,
        unchanged: impl FnOnce() -> Option<Unchanged<'u>>,
    ) -> Result<()> {
        if self.roundings.pairs.is_empty() {
            return Ok(());
        }
        let tensors = &self.prescan.catalogue.0;
        if let Some(mut unchanged) = unchanged() {
            let (mut items, mut unread) =
                (Vec::from_iter(self.prescan.containers.values()), BTreeSet::new());
            items.sort_by(|a, b| path_order(&a.path, &b.path));
            for item in items {
                unread.extend(unchanged.content_of(item)?.map(|_| &item.path[..]));
            }
            self.roundings.pairs.retain(|&master, _| !unread.contains(&*tensors[master].path));
        }
        self.roundings.rounded = self.roundings.pairs.values().map(|pair| pair.other).collect();
        let (rounded, chunk_bytes) =
            (&self.roundings.rounded, self.pool.options().limits.cut.chunk_bytes);
        self.progress.start(
            self.prescan.bytes + rounded.iter().map(|&index| tensors[index].bytes).sum::<u64>(),
        );
        let starts = |&index: &usize| {
            (0..tensors[index].bytes).step_by(chunk_bytes).map(move |start| (index, start))
        };
        let code = |(index, start): (usize, u64)| {
            let tensor = &tensors[index];
            let length = (tensor.bytes - start).min(chunk_bytes as u64) as usize;
            let cut = Cut { offset: tensor.offset + start, length, element: tensor.element() };
            let role =
                self.prescan.containers.get(&*tensor.path).map_or(Role::Other, SourceEntry::role);
            // A file that cannot be read here is reported when its turn comes.
            let chunk = self
                .read(&tensor.path, cut.offset, length)
                .map(|bytes| self.code(&tensor.path, cut, &bytes, role));
            Ok(((index, start), chunk.transpose()?))
        };
        let mut chunks = BTreeMap::new();
        // A chunk that the index has no room for would be stored again with its file.
        let jobs =
            rounded.iter().flat_map(starts).take(CHUNKS_MAX).take_while(|_| !self.index.is_full());
        let threads = || self.threads().max(self.source.pace().map_or(0, |pace| pace.requests));
        self.pool.pipeline(threads).with_queue().each_holding(3 * chunk_bytes).run(
            jobs.map(Ok),
            code,
            |(key, chunk)| {
                let Some(chunk) = chunk.map(|coded| ReadAllowance::default().settle(coded)) else {
                    return Ok(());
                };
                chunks.extend(builder.base(&chunk)?.map(|stored| (key, stored)));
                builder.advance(self.progress, chunk.size.into())
            },
        )?;
        self.roundings.chunks = chunks;
        Ok(())
    }

    /// The base for the `size` bytes from `start` in a master: its rounding if that is plain, or else that one's base.
    pub(super) fn offer_rounding(
        &self,
        index: usize,
        start: u64,
        size: usize,
    ) -> Result<Option<Offer>> {
        let Some(&Pair { other, cost }) = self.roundings.pairs.get(&index) else { return Ok(None) };
        let tensors = &self.prescan.catalogue.0;
        let (chunk_start, half) = counterpart(self.pool, &tensors[index], &tensors[other], start);
        let Some(rounding) = self.roundings.chunks.get(&(other, chunk_start)) else {
            return Ok(None);
        };
        let in_source = (!rounding.slot.is_delta())
            .then(|| (tensors[other].path.clone(), tensors[other].offset + chunk_start));
        let expected = (cost * size as f32) as usize;
        // The rounding's own bytes leave room for fetching this base twice.
        let offer = |base| Offer {
            base,
            half,
            expected,
            fresh: None,
            fetched: 0,
            in_source,
            around: (0, 0),
        };
        Ok(earlier::plain(self.pool, rounding.clone())?.map(offer))
    }
}
