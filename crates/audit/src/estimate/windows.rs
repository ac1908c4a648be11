//! What the pool would make of the bytes at one place, with `--deltas auto`.

use tender_codec::worth::{
    CLEAR_COST, ROUNDING_COST_MAX, delta_bytes_max, overdraft, stale_bytes_max,
};
use tender_codec::{Base, Codec, CutSizes, Element, Fit, Hash, Tensor};

use super::relatives::{Counterpart, Window};
use super::{CHUNK_OVERHEAD, SampledByte, Sampler};

const TENSOR_WINDOW_BYTES: u64 = 128 << 10;
const FAR_WINDOW_BYTES: u64 = 256 << 10;
/// How many models and runs before its own a lineage's first checkpoint is compared with.
const STRANGERS_MAX: usize = 12;

/// The raw bytes of some numbers, and their element type.
type Numbers = (Vec<u8>, Element);

impl Sampler<'_> {
    /// Stored bytes per original byte at a place. `None` if the place cannot be read.
    pub(super) fn ratio_at(
        &self,
        place: SampledByte,
        serial: usize,
        codec: &mut Codec,
    ) -> Option<f64> {
        let (sizes, size) = (CutSizes::default(), self.survey.tree.file(place.file).size);
        let chunk_bytes = sizes.chunk_bytes as u64;
        let outline = if size >= sizes.tensor_bytes_min {
            self.outline(place.file)?
        } else {
            Default::default()
        };
        let is_cut =
            |tensor: &&Tensor| tensor.range.end - tensor.range.start >= sizes.tensor_bytes_min;
        let (before, after) = outline
            .tensors
            .split_at(outline.tensors.partition_point(|tensor| tensor.range.end <= place.offset));
        let tensor =
            after.first().filter(is_cut).filter(|tensor| tensor.range.contains(&place.offset));
        let (range, most, element) = match tensor {
            Some(tensor) => (tensor.range.clone(), TENSOR_WINDOW_BYTES, tensor.element),
            None => {
                let start = before.iter().rfind(is_cut).map_or(0, |tensor| tensor.range.end);
                let end = after.iter().find(is_cut).map_or(size, |tensor| tensor.range.start);
                (
                    start..end,
                    if self.survey.is_far(place.file) { FAR_WINDOW_BYTES } else { chunk_bytes },
                    Element::Bytes,
                )
            }
        };
        let (width, span) = (element.width() as u64, range.end - range.start);
        let length = span.min(most - most % width);
        let first =
            (place.offset - range.start).saturating_sub(length / 2).min(span - length) / width;
        let offset = range.start + first * width;
        let bytes = self.read(place.file, offset, length as usize)?;
        // Every chunk of a run of zeros is the same one.
        let is_blank = span > 2 * chunk_bytes && bytes.iter().all(|byte| *byte == 0);
        if is_blank || self.is_repeated(place, offset, &bytes) {
            return Some(0.0);
        }
        let stored = match tensor {
            Some(tensor) => self.tensor_bytes(
                Window { place, tensor: tensor.clone(), index: before.len(), first, bytes },
                serial,
                codec,
            )?,
            None => codec.encode(&bytes, element).ok()?.len(),
        };
        let tables = if stored == 0 {
            0.0
        } else {
            (CHUNK_OVERHEAD * span.div_ceil(chunk_bytes)) as f64 / span as f64
        };
        Some(stored as f64 / length as f64 + tables)
    }

    fn tensor_bytes(&self, window: Window, serial: usize, codec: &mut Codec) -> Option<usize> {
        let (SampledByte { item, file, .. }, own) =
            (window.place, (window.bytes.clone(), window.tensor.element));
        let is_before = |other, tensor: &Tensor| {
            (other, tensor.range.start) < (file, window.tensor.range.start)
                && tensor.element == own.1
        };
        let twin = self.counterpart(&window, item, is_before).filter(|twin| twin.cost <= 0.0);
        if twin.and_then(|twin| self.bytes_of(&window, twin)).as_ref() == Some(&own) {
            return Some(0);
        }
        // Bases are renewed every few versions, so the depth varies to meet them at every stage.
        let depth = 4 + serial % 7;
        let earlier = (0..item)
            .rev()
            .take_while(|&at| self.items[at].is_related_to(self.items[item]))
            .take(depth);
        let mut found =
            Vec::from_iter(earlier.map_while(|at| self.counterpart(&window, at, |_, _| true)));
        if found.len() < depth {
            let strangers = self
                .strangers(item - found.len())
                .filter_map(|at| self.counterpart(&window, at, |_, _| true));
            // A pool finds another name only by tensors that are the same in both.
            let held = Vec::from_iter(found.iter().filter_map(|at| self.bytes_of(&window, *at)));
            let is_same = |other: &Counterpart| {
                self.bytes_of(&window, *other)
                    .is_some_and(|bytes| bytes == own || held.contains(&bytes))
            };
            found.extend(strangers.filter(|other| other.cost <= CLEAR_COST).find(is_same));
        }
        let mut history = Vec::from_iter(
            found.into_iter().rev().filter_map(|other| self.bytes_of(&window, other)),
        );
        if history.contains(&own) {
            return Some(0);
        }
        let rounding = self
            .counterpart(&window, item, |_, other| other.element != own.1)
            .filter(|other| other.cost <= ROUNDING_COST_MAX);
        if let Some(size) =
            rounding.and_then(|other| difference(codec, &own, &self.bytes_of(&window, other)?))
        {
            return Some(size);
        }
        history.push(own);
        last_of(codec, &history)
    }

    /// The last item of each lineage or model that was stored before this one, the latest first.
    fn strangers(&self, item: usize) -> impl Iterator<Item = usize> {
        let before =
            self.models[..self.models.partition_point(|&at| at < item)].iter().copied().rev();
        let is_end = move |&at: &usize| !self.items[at].is_related_to(self.items[at + 1]);
        let is_far = self.survey.is_far(self.items[item].files[0]);
        before.filter(is_end).take(if is_far { STRANGERS_MAX / 4 } else { STRANGERS_MAX })
    }
}

fn difference(codec: &mut Codec, (bytes, element): &Numbers, (base, _): &Numbers) -> Option<usize> {
    let fit = Fit::best(bytes, *element, base, 0)?;
    Some(codec.encode_difference(bytes, Base { hash: Hash::of(base), bytes: base }, fit)?.len())
}

/// The stored size of the last of `history`, if each is stored in turn, either plain or as a delta
/// from the latest plain one.
fn last_of(codec: &mut Codec, history: &[Numbers]) -> Option<usize> {
    let (mut base, mut stored) = (None::<(usize, usize)>, 0);
    for (at, own) in history.iter().enumerate().filter(|(at, own)| !history[..*at].contains(own)) {
        let (plain, size) = (codec.encode(&own.0, own.1).ok()?.len(), own.0.len());
        let delta = base.and_then(|(base, fetched)| {
            let delta = difference(codec, own, &history[base])?;
            let fresh = if base + 1 < at { difference(codec, own, &history[at - 1]) } else { None };
            let limit = delta_bytes_max(plain).min(stale_bytes_max(plain, fresh));
            (delta <= limit && delta + fetched <= size + overdraft(size)).then_some(delta)
        });
        stored = delta.unwrap_or(plain);
        base = if delta.is_some() { base } else { Some((at, plain)) };
    }
    Some(stored)
}
