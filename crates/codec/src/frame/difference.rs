//! A tensor's chunk as its difference from an earlier one, or from its own rounding.
//!
//! Training moves all weights by like amounts, and the same amount is many more units in a small
//! float than in a large one. So the differences are sorted by the base's exponent, and each group
//! is coded apart.

use super::entropy::Entropy;
use super::groups::{self, Groups};
use super::planes::PlaneSplit;
use super::{sized, stream};
use crate::Element;
use crate::wire::{WireReader, WireWriter};

const SAMPLE_ELEMENTS: usize = 256;

/// Where in a base a chunk's counterparts are, and what they are.
#[derive(Debug, Clone, Copy)]
pub struct Fit {
    pub element: Element,
    pub base: Element,
    offset: usize,
    /// The share of its size that the chunk would take, estimated from a sample.
    pub cost: f32,
}

impl Fit {
    /// The best way to read a base of unknown type. If it is a rounding, the chunk's part of it starts at `half`.
    pub fn best(chunk: &[u8], element: Element, base: &[u8], half: usize) -> Option<Self> {
        let same = (base.len() == chunk.len()).then_some((element, 0));
        let rounded =
            [Element::Bf16, Element::F16].into_iter().filter(|rounded| *rounded != element);
        let ways = same.into_iter().chain(rounded.map(|rounded| (rounded, half)));
        let fits = ways.filter_map(|(kind, offset)| Self::of(chunk, element, base, kind, offset));
        fits.min_by(|a, b| a.cost.total_cmp(&b.cost))
    }

    pub(crate) fn of(
        chunk: &[u8],
        element: Element,
        base: &[u8],
        kind: Element,
        offset: usize,
    ) -> Option<Self> {
        let (width, fit) = (element.width(), Self { element, base: kind, offset, cost: 0.0 });
        let (count, base) = (chunk.len() / width, fit.counterparts(base, chunk.len())?);
        // A difference that passes the mantissa, as a change of sign does, says little more.
        let bits_max =
            if element.is_float() { element.exponent().0 + 3 } else { 8 * width as u32 - 1 };
        let number = |bytes: &[u8], width: usize, at: usize| {
            WireReader(&bytes[at * width..]).fixed(width).unwrap_or(0)
        };
        let half_bits = |at: usize| {
            let own = number(base, kind.width(), at);
            let own = if kind == element { own } else { widen(kind, own as u16).into() };
            match zigzag(number(chunk, width, at), own, width) {
                0 => 0,
                difference => 2 * (difference.ilog2() + 1).min(bits_max) + 3,
            }
        };
        let sample = (0..count).step_by((count / SAMPLE_ELEMENTS) | 1);
        let cost =
            sample.clone().map(half_bits).sum::<u32>() as f32 / (16 * width * sample.len()) as f32;
        Some(Self { cost, ..fit })
    }

    fn counterparts(self, base: &[u8], chunk_bytes: usize) -> Option<&[u8]> {
        let count = chunk_bytes / self.element.width();
        if !self.element.can_follow(self.base) || count == 0 {
            return None;
        }
        base.get(self.offset..)?.get(..count * self.base.width())
    }
}

#[derive(Default)]
pub(super) struct Differences {
    widened: Vec<u8>,
    exponents: Vec<u8>,
    sorted: Vec<u8>,
}

impl Differences {
    pub(super) fn encode(
        &mut self,
        (entropy, planes): (&mut Entropy, &mut Vec<u8>),
        chunk: &[u8],
        base: &[u8],
        fit: Fit,
        out: &mut Vec<u8>,
    ) -> Option<()> {
        let (element, width, words) = (fit.element, fit.element.width(), Words::of(fit.element));
        let base = as_element(fit, fit.counterparts(base, chunk.len())?, &mut self.widened);
        let exponents = sized(&mut self.exponents, base.len() / width);
        (words.exponents)(base, element, exponents);
        let kept = groups::common(exponents);
        out.extend([element.code(), fit.base.code()]);
        out.put_count(fit.offset);
        out.extend([*kept.start(), *kept.end()]);
        let groups = Groups::new(exponents, kept);
        let (sorted, planes) = (sized(&mut self.sorted, base.len()), sized(planes, base.len()));
        (words.subtract)(chunk, base, planes);
        (words.sort)(&groups, planes, sorted);
        PlaneSplit::new(width as u8, 0)?.split(sorted, planes);
        for plane in planes.chunks_exact(base.len() / width) {
            groups.ranges().for_each(|range| stream::write(entropy, &plane[range], out));
        }
        out.extend_from_slice(&chunk[base.len()..]);
        Some(())
    }

    pub(super) fn decode(
        &mut self,
        (entropy, planes): (&mut Entropy, &mut Vec<u8>),
        mut reader: WireReader<'_>,
        base: &[u8],
        chunk: &mut [u8],
    ) -> Option<()> {
        let [element, kind] = reader.array()?.map(Element::number);
        let fit = Fit { element: element?, base: kind?, offset: reader.uint()?, cost: 0.0 };
        let [lowest, highest] = reader.array().filter(|[lowest, highest]| lowest <= highest)?;
        let (width, words) = (fit.element.width(), Words::of(fit.element));
        let base = as_element(fit, fit.counterparts(base, chunk.len())?, &mut self.widened);
        let exponents = sized(&mut self.exponents, base.len() / width);
        (words.exponents)(base, fit.element, exponents);
        let groups = Groups::new(exponents, lowest..=highest);
        let (sorted, planes) = (sized(&mut self.sorted, base.len()), sized(planes, base.len()));
        for plane in planes.chunks_exact_mut(base.len() / width) {
            groups
                .ranges()
                .try_for_each(|range| stream::read(entropy, &mut reader, &mut plane[range]))?;
        }
        PlaneSplit::new(width as u8, 0)?
            .join(&Vec::from_iter(planes.chunks_exact(base.len() / width)), sorted);
        let (elements, tail) = chunk.split_at_mut(base.len());
        (words.unsort)(&groups, sorted, elements);
        (words.add)(base, elements);
        tail.copy_from_slice(reader.take(tail.len())?);
        reader.end()
    }
}

/// The loops over elements of one width, in integers of that width so that they vectorise.
struct Words {
    exponents: fn(&[u8], Element, &mut [u8]),
    /// Turns a chunk and its base into differences, with 0, -1, 1, -2 as 0, 1, 2, 3.
    subtract: fn(&[u8], &[u8], &mut [u8]),
    /// Adds a base to its differences, in place.
    add: fn(&[u8], &mut [u8]),
    sort: fn(&Groups<'_>, &mut [u8], &mut [u8]),
    unsort: fn(&Groups<'_>, &[u8], &mut [u8]),
}

macro_rules! words {
    ($word:ty) => {{
        fn read(bytes: &[u8]) -> impl Iterator<Item = $word> {
            bytes.as_chunks().0.iter().map(|bytes| <$word>::from_le_bytes(*bytes))
        }
        Words {
            exponents: |base, element, out| {
                let (shift, mask) = element.exponent();
                out.iter_mut()
                    .zip(read(base))
                    .for_each(|(out, base)| *out = (base >> shift) as u8 & mask);
            },
            subtract: |chunk, base, out| {
                for (out, (value, base)) in
                    out.as_chunks_mut().0.iter_mut().zip(read(chunk).zip(read(base)))
                {
                    let difference = value.wrapping_sub(base);
                    *out = (difference << 1 ^ (difference >> (<$word>::BITS - 1)).wrapping_neg())
                        .to_le_bytes();
                }
            },
            add: |base, chunk| {
                for (value, base) in chunk.as_chunks_mut().0.iter_mut().zip(read(base)) {
                    let zigzag = <$word>::from_le_bytes(*value);
                    *value =
                        base.wrapping_add(zigzag >> 1 ^ (zigzag & 1).wrapping_neg()).to_le_bytes();
                }
            },
            sort: |groups, from, to| groups.sort::<{ size_of::<$word>() }>(from, to),
            unsort: |groups, from, to| groups.unsort::<{ size_of::<$word>() }>(from, to),
        }
    }};
}

impl Words {
    fn of(element: Element) -> Self {
        match element.width() {
            1 => words!(u8),
            2 => words!(u16),
            4 => words!(u32),
            _ => words!(u64),
        }
    }
}

/// What [`Words::subtract`] gives for one pair.
fn zigzag(value: u64, base: u64, width: usize) -> u64 {
    let spare = 64 - 8 * width;
    let difference = (value.wrapping_sub(base) << spare) as i64;
    ((difference << 1) ^ (difference >> 63)) as u64 >> spare
}

fn as_element<'a>(fit: Fit, base: &'a [u8], widened: &'a mut Vec<u8>) -> &'a [u8] {
    if fit.base == fit.element {
        return base;
    }
    let widened = sized(widened, 2 * base.len());
    for (wide, narrow) in widened.as_chunks_mut().0.iter_mut().zip(base.as_chunks().0) {
        *wide = widen(fit.base, u16::from_le_bytes(*narrow)).to_le_bytes();
    }
    widened
}

/// The bits of the fp32 with the same value, or the same payload.
#[inline(always)]
fn widen(element: Element, bits: u16) -> u32 {
    let (sign, magnitude) = (u32::from(bits & 0x8000) << 16, u32::from(bits & 0x7fff));
    match (element, magnitude >> 10) {
        (Element::Bf16, _) => u32::from(bits) << 16,
        (_, 0) => sign | (magnitude as f32 / (1 << 24) as f32).to_bits(),
        (_, 31) => sign | 0x7f80_0000 | magnitude << 13,
        _ => sign | ((magnitude << 13) + (112 << 23)),
    }
}
