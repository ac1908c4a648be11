//! A tensor's chunk as its difference from an earlier one, or from its own rounding.
//!
//! Training moves all weights by like amounts, and the same amount is many more units in a small
//! float than in a large one. So the differences are sorted by the base's exponent, and each group
//! is coded apart.

use std::ops::RangeInclusive;

use super::entropy::Entropy;
use super::planes::Shape;
use super::{sized, stream};
use crate::Element;
use crate::wire::{Put, Reader};

/// Rarer exponents at either end join their neighbours, since each group has its own tables.
const GROUP_ELEMENTS_MIN: usize = 1024;
const SAMPLE_ELEMENTS: usize = 256;

/// Where in a base a chunk's counterparts are, and what they are.
#[derive(Debug, Clone, Copy)]
pub struct Fit {
    pub element: Element,
    pub base: Element,
    offset: usize,
    /// From a sample: the share of its size that the chunk would take.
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
            Reader(&bytes[at * width..]).fixed(width).unwrap_or(0)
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
        (self.element.can_follow(self.base) && count > 0).then_some(())?;
        base.get(self.offset..)?.get(..count * self.base.width())
    }
}

#[derive(Default)]
pub(super) struct Differences {
    widened: Vec<u8>,
    sorted: Vec<u8>,
    planes: Vec<u8>,
}

/// Calls a function whose constant parameter is an element's width.
macro_rules! by_width {
    ($element:expr, $function:ident($($argument:expr),*)) => {
        match $element.width() {
            1 => $function::<1>($($argument),*),
            2 => $function::<2>($($argument),*),
            4 => $function::<4>($($argument),*),
            _ => $function::<8>($($argument),*),
        }
    };
}

impl Differences {
    pub(super) fn encode(
        &mut self,
        entropy: &mut Entropy,
        chunk: &[u8],
        base: &[u8],
        fit: Fit,
        out: &mut Vec<u8>,
    ) -> Option<()> {
        let (element, width) = (fit.element, fit.element.width());
        let base = as_element(fit, fit.counterparts(base, chunk.len())?, &mut self.widened);
        let counts = by_width!(element, count_exponents(base, element));
        let groups = Groups::new(element, &counts, common(&counts));
        let (sorted, planes) =
            (sized(&mut self.sorted, base.len()), sized(&mut self.planes, base.len()));
        by_width!(element, subtract(chunk, base, &groups, sorted));
        Shape::new(width as u8, 0)?.split(sorted, planes);
        out.extend([element.code(), fit.base.code()]);
        out.put_count(fit.offset);
        out.extend([*groups.exponents.start(), *groups.exponents.end()]);
        for plane in planes.chunks_exact(base.len() / width) {
            groups.ranges().for_each(|range| stream::write(entropy, &plane[range], out));
        }
        out.extend_from_slice(&chunk[base.len()..]);
        Some(())
    }

    pub(super) fn decode(
        &mut self,
        entropy: &mut Entropy,
        mut reader: Reader<'_>,
        base: &[u8],
        chunk: &mut [u8],
    ) -> Option<()> {
        let [element, kind] = reader.array()?.map(Element::number);
        let fit = Fit { element: element?, base: kind?, offset: reader.uint()?, cost: 0.0 };
        let [lowest, highest] = reader.array().filter(|[lowest, highest]| lowest <= highest)?;
        let (element, width) = (fit.element, fit.element.width());
        let base = as_element(fit, fit.counterparts(base, chunk.len())?, &mut self.widened);
        let counts = by_width!(element, count_exponents(base, element));
        let groups = Groups::new(element, &counts, lowest..=highest);
        let (sorted, planes) =
            (sized(&mut self.sorted, base.len()), sized(&mut self.planes, base.len()));
        for plane in planes.chunks_exact_mut(base.len() / width) {
            groups
                .ranges()
                .try_for_each(|range| stream::read(entropy, &mut reader, &mut plane[range]))?;
        }
        Shape::new(width as u8, 0)?
            .join(&Vec::from_iter(planes.chunks_exact(base.len() / width)), sorted);
        let (elements, tail) = chunk.split_at_mut(base.len());
        by_width!(element, add(sorted, base, &groups, elements));
        tail.copy_from_slice(reader.take(tail.len())?);
        reader.end()
    }
}

/// The elements in order of their bases' exponents, with those outside a range moved to its ends.
struct Groups {
    element: Element,
    exponents: RangeInclusive<u8>,
    /// By exponent.
    group: [u8; 256],
    /// By group.
    starts: [u32; 256],
    counts: [u32; 256],
}

impl Groups {
    fn new(element: Element, by_exponent: &[u32; 256], exponents: RangeInclusive<u8>) -> Self {
        let group = std::array::from_fn(|exponent| {
            (exponent as u8).clamp(*exponents.start(), *exponents.end())
        });
        let (mut counts, mut done) = ([0; 256], 0);
        group
            .iter()
            .zip(by_exponent)
            .for_each(|(&group, count)| counts[usize::from(group)] += count);
        let starts = counts.map(|count| {
            done += count;
            done - count
        });
        Self { element, exponents, group, starts, counts }
    }

    fn ranges(&self) -> impl Iterator<Item = std::ops::Range<usize>> {
        let ranges = self.starts.iter().zip(&self.counts);
        ranges
            .filter(|(_, count)| **count > 0)
            .map(|(start, count)| *start as usize..(start + count) as usize)
    }

    /// Gives each base, in turn, its place.
    fn placer(&self) -> impl FnMut(u64) -> usize {
        let (mut next, group, (shift, mask)) = (self.starts, self.group, self.element.exponent());
        move |base| {
            let next = &mut next[usize::from(group[usize::from((base >> shift) as u8 & mask)])];
            *next += 1;
            *next as usize - 1
        }
    }
}

/// The exponents that are left when the rarest at each end are set aside.
fn common(counts: &[u32; 256]) -> RangeInclusive<u8> {
    let first_common = |mut exponents: &mut dyn Iterator<Item = u8>| {
        let mut total = 0;
        Iterator::find(&mut exponents, |&exponent| {
            total += counts[usize::from(exponent)] as usize;
            total >= GROUP_ELEMENTS_MIN
        })
    };
    let lowest = first_common(&mut (0..=255)).unwrap_or(0);
    lowest..=first_common(&mut (0..=255).rev()).unwrap_or(0).max(lowest)
}

#[inline(always)]
fn load<const W: usize>(bytes: &[u8; W]) -> u64 {
    let mut word = [0; 8];
    word[..W].copy_from_slice(bytes);
    u64::from_le_bytes(word)
}

#[inline(always)]
fn store<const W: usize>(value: u64, bytes: &mut [u8; W]) {
    bytes.copy_from_slice(&value.to_le_bytes()[..W]);
}

/// The wrapping difference of two numbers' bits, with 0, -1, 1, -2 as 0, 1, 2, 3.
#[inline(always)]
fn zigzag(value: u64, base: u64, width: usize) -> u64 {
    let spare = 64 - 8 * width;
    let difference = (value.wrapping_sub(base) << spare) as i64;
    ((difference << 1) ^ (difference >> 63)) as u64 >> spare
}

fn count_exponents<const W: usize>(base: &[u8], element: Element) -> [u32; 256] {
    // Four tables, so that a count does not wait for the one before.
    let (mut counts, (shift, mask)) = ([[0u32; 256]; 4], element.exponent());
    let mut count = |numbers: &[[u8; W]]| {
        for (counts, number) in counts.iter_mut().zip(numbers) {
            counts[usize::from((load(number) >> shift) as u8 & mask)] += 1;
        }
    };
    let (fours, rest) = base.as_chunks::<W>().0.as_chunks::<4>();
    fours.iter().for_each(|four| count(four));
    count(rest);
    std::array::from_fn(|exponent| counts.iter().map(|counts| counts[exponent]).sum())
}

fn subtract<const W: usize>(chunk: &[u8], base: &[u8], groups: &Groups, sorted: &mut [u8]) {
    let (mut place, sorted) = (groups.placer(), sorted.as_chunks_mut::<W>().0);
    for (value, base) in chunk.as_chunks::<W>().0.iter().zip(base.as_chunks::<W>().0) {
        store(zigzag(load(value), load(base), W), &mut sorted[place(load(base))]);
    }
}

fn add<const W: usize>(sorted: &[u8], base: &[u8], groups: &Groups, chunk: &mut [u8]) {
    let (mut place, sorted) = (groups.placer(), sorted.as_chunks::<W>().0);
    for (value, base) in chunk.as_chunks_mut::<W>().0.iter_mut().zip(base.as_chunks::<W>().0) {
        let difference = load(&sorted[place(load(base))]);
        store(load(base).wrapping_add((difference >> 1) ^ (difference & 1).wrapping_neg()), value);
    }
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
