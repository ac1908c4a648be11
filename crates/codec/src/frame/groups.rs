//! A stable sort of a chunk's elements by their bases' exponents, and its inverse.
//!
//! Neighbours often fall in one group, so each would wait for the last to move that group's
//! cursor. Four stretches of the chunk are therefore sorted side by side, with cursors of their own.

use std::ops::{Range, RangeInclusive};

const LANES: usize = 4;
/// The offset between lanes. Lanes that lay a power of two apart would compete for the same lines
/// of the cache.
const STAGGER: usize = 88;
/// The least size of a group. Rarer exponents at either end join their neighbours, since each group
/// has its own tables.
const GROUP_ELEMENTS_MIN: usize = 1024;
/// One exponent in this many is looked at, to find the rare ones.
const SAMPLE_STEP: usize = 17;

/// For each lane, a number for each group.
type Tallies = [[u32; 256]; LANES];

pub(super) struct Groups<'a> {
    /// Each element's group.
    keys: &'a [u8],
    starts: Tallies,
}

/// Visits every element with its lane. The last lane has what is left over.
#[inline(always)]
fn each_lane<T>(keys: &[u8], items: &mut [T], mut visit: impl FnMut(usize, usize, &mut T)) {
    let length = (keys.len() / LANES).saturating_sub(STAGGER);
    let (mut keys, mut items) = (keys, items);
    let mut lanes: [_; LANES] = std::array::from_fn(|_| {
        let (own_keys, own_items);
        (own_keys, keys) = keys.split_at(length);
        (own_items, items) = std::mem::take(&mut items).split_at_mut(length);
        (own_keys, own_items)
    });
    for index in 0..length {
        for (lane, (keys, items)) in lanes.iter_mut().enumerate() {
            visit(lane, keys[index].into(), &mut items[index]);
        }
    }
    keys.iter().zip(items).for_each(|(&key, item)| visit(LANES - 1, key.into(), item));
}

impl<'a> Groups<'a> {
    /// Groups elements by exponent. Exponents outside `kept` are moved to its ends.
    pub(super) fn new(exponents: &'a mut [u8], kept: RangeInclusive<u8>) -> Self {
        let (lowest, highest) = kept.into_inner();
        exponents.iter_mut().for_each(|exponent| *exponent = (*exponent).max(lowest).min(highest));
        let (mut starts, mut done) = ([[0; 256]; LANES], 0);
        each_lane(exponents, &mut vec![(); exponents.len()], |lane, key, ()| {
            starts[lane][key] += 1
        });
        for key in 0..256 {
            for lane in &mut starts {
                done += std::mem::replace(&mut lane[key], done);
            }
        }
        Self { keys: exponents, starts }
    }

    /// The ranges of the groups that are not empty.
    pub(super) fn ranges(&self) -> impl Iterator<Item = Range<usize>> {
        let starts = self.starts[0].iter().map(|&start| start as usize);
        let ends = starts.clone().skip(1).chain([self.keys.len()]);
        starts.zip(ends).map(|(start, end)| start..end).filter(|range| !range.is_empty())
    }

    pub(super) fn sort<const W: usize>(&self, elements: &mut [u8], sorted: &mut [u8]) {
        let sorted = sorted.as_chunks_mut::<W>().0;
        self.place(elements.as_chunks_mut().0, |place, element| sorted[place] = *element);
    }

    pub(super) fn unsort<const W: usize>(&self, sorted: &[u8], elements: &mut [u8]) {
        let sorted = sorted.as_chunks::<W>().0;
        self.place(elements.as_chunks_mut().0, |place, element| *element = sorted[place]);
    }

    #[inline(always)]
    fn place<T>(&self, elements: &mut [T], mut visit: impl FnMut(usize, &mut T)) {
        let mut next = self.starts;
        each_lane(self.keys, elements, |lane, key, element| {
            let place = next[lane][key];
            next[lane][key] = place + 1;
            visit(place as usize, element);
        });
    }
}

/// The exponents that are left when the rarest at each end are set aside.
pub(super) fn common(exponents: &[u8]) -> RangeInclusive<u8> {
    let mut counts = [0; 256];
    exponents
        .iter()
        .step_by(SAMPLE_STEP)
        .for_each(|&exponent| counts[usize::from(exponent)] += SAMPLE_STEP);
    let is_past_the_rare = || {
        let mut total = 0;
        move |exponent: &u8| {
            total += counts[usize::from(*exponent)];
            total >= GROUP_ELEMENTS_MIN
        }
    };
    let lowest = (0..=255).find(is_past_the_rare()).unwrap_or(0);
    lowest..=(0..=255).rfind(is_past_the_rare()).unwrap_or(0).max(lowest)
}
