//! Counting the NaNs and infinities in a file's tensors, a chunk at a time.

use std::io;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::container::{Matrix, Pickled};
use crate::{Element, ReadAt, Tensor};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NonFinite {
    pub nans: u64,
    pub infinities: u64,
}

impl NonFinite {
    pub fn total(self) -> u64 {
        self.nans.saturating_add(self.infinities)
    }

    pub fn plus(self, other: Self) -> Self {
        Self {
            nans: self.nans.saturating_add(other.nans),
            infinities: self.infinities.saturating_add(other.infinities),
        }
    }
}

/// Words in the key of a pickled array that holds measurements. `WEIGHT_WORDS` mark a trained one.
const SCORE_WORDS: [&str; 19] = [
    "loss",
    "losses",
    "score",
    "scores",
    "metric",
    "metrics",
    "history",
    "hist",
    "acc",
    "accuracy",
    "confusion",
    "reward",
    "rewards",
    "returns",
    "eval",
    "val",
    "stats",
    "results",
    "log",
];
const WEIGHT_WORDS: [&str; 11] = [
    "w",
    "weight",
    "weights",
    "kernel",
    "param",
    "params",
    "coef",
    "coefs",
    "layer",
    "layers",
    "embedding",
];
/// A smaller matrix could be a handful of scores.
const LAYER_ELEMENTS_MIN: u64 = 64;

/// A file's tensors of 16-bit floats or wider. The 8-bit types disagree on what is not finite,
/// and a tensor of one element is as often a best score that starts at infinity.
#[derive(Debug, Default)]
pub struct Floats {
    counted: Vec<Tensor>,
    /// Whether the file also has matrices in a pickle that have not diverged.
    has_finite: bool,
}

impl Floats {
    /// `tensors` come from the file's [`Outline`](crate::Outline).
    pub fn of(file: &dyn ReadAt, tensors: &[Tensor]) -> io::Result<Self> {
        if tensors.is_empty() { Self::in_pickle(file) } else { Ok(Self::among(tensors)) }
    }

    /// Finds the weights in a pickle. An array in a pickle may be a table of scores, in which a NaN
    /// is no harm. Weights that have diverged are NaN throughout. They are named as weights, or are
    /// several layers, or are a tenth or more of the matrices.
    fn in_pickle(file: &dyn ReadAt) -> io::Result<Self> {
        const START_BYTES: u64 = 512;
        let Pickled { storages, matrices } = Pickled::of(file)?;
        let (mut diverged, mut finite_bytes, mut is_named) = (Vec::new(), 0, false);
        for Matrix { tensor, keys } in matrices {
            let (own, purpose) = (Self::among(std::slice::from_ref(&tensor)), purpose_of(&keys));
            if own.is_empty() || purpose == Some(Purpose::Scores) {
                continue;
            }
            let Range { start, end } = tensor.range;
            let first = file.read_vec(start, START_BYTES.min(end - start) as usize)?;
            if own.count_nonfinite(start, &first).nans as usize
                == first.len() / tensor.element.width()
            {
                is_named |= purpose == Some(Purpose::Weights);
                diverged.push(tensor);
            } else {
                finite_bytes += u128::from(end - start);
            }
        }
        let bytes = |tensor: &Tensor| tensor.range.end - tensor.range.start;
        let is_layer =
            |tensor: &&Tensor| bytes(tensor) >= LAYER_ELEMENTS_MIN * tensor.element.width() as u64;
        let diverged_bytes: u128 = diverged.iter().map(bytes).map(u128::from).sum();
        if !is_named
            && diverged.iter().filter(is_layer).count() < 2
            && diverged_bytes * 9 < finite_bytes
        {
            diverged.clear();
        }
        let mut counted = [Self::among(&storages).counted, diverged].concat();
        counted.sort_by_key(|tensor| tensor.range.start);
        counted.dedup_by(|later, kept| later.range.start < kept.range.end);
        Ok(Self { counted, has_finite: finite_bytes > 0 })
    }

    fn among(tensors: &[Tensor]) -> Self {
        let is_wide = |tensor: &&Tensor| {
            tensor.element.is_float()
                && tensor.element != Element::F8
                && tensor.range.end - tensor.range.start > tensor.element.width() as u64
        };
        Self { counted: tensors.iter().filter(is_wide).cloned().collect(), has_finite: false }
    }

    pub fn ranges(&self) -> impl Iterator<Item = &Range<u64>> {
        self.counted.iter().map(|tensor| &tensor.range)
    }

    pub fn is_empty(&self) -> bool {
        self.counted.is_empty() && !self.has_finite
    }

    /// Counts NaNs and infinities in the file's `bytes` from `offset`. An element that lies across
    /// either end is left out.
    pub fn count_nonfinite(&self, offset: u64, bytes: &[u8]) -> NonFinite {
        let end = offset + bytes.len() as u64;
        let first = self.counted.partition_point(|tensor| tensor.range.end <= offset);
        let count_in = |Tensor { range, element }: &Tensor| {
            let skipped =
                offset.saturating_sub(range.start).next_multiple_of(element.width() as u64);
            let (from, to) = (range.start + skipped - offset, range.end.min(end) - offset);
            let bytes = bytes.get(from as usize..to as usize).unwrap_or_default();
            match element {
                Element::F16 => count::<2>(bytes, 0x7c00),
                Element::Bf16 => count::<2>(bytes, 0x7f80),
                Element::F32 => count::<4>(bytes, 0x7f80),
                _ => count::<8>(bytes, 0x7ff0),
            }
        };
        self.counted[first..]
            .iter()
            .take_while(|tensor| tensor.range.start < end)
            .map(count_in)
            .fold(NonFinite::default(), NonFinite::plus)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Weights,
    Scores,
}

/// Whether keys name weights or scores. The innermost that says either decides. One that says both,
/// such as `class_weight_history`, is of scores.
fn purpose_of(keys: &[String]) -> Option<Purpose> {
    keys.iter().find_map(|key| {
        let key = key.to_lowercase();
        let has = |words: &[&str]| {
            key.split(|c: char| !c.is_alphabetic()).any(|word| words.contains(&word))
        };
        if has(&SCORE_WORDS) {
            Some(Purpose::Scores)
        } else {
            has(&WEIGHT_WORDS).then_some(Purpose::Weights)
        }
    })
}

/// Counts the elements that are not finite. Each has every bit of its exponent set, and that lies
/// in its top two bytes.
fn count<const WIDTH: usize>(bytes: &[u8], exponent: u16) -> NonFinite {
    let top = |element: &[u8; WIDTH]| u16::from_le_bytes([element[WIDTH - 2], element[WIDTH - 1]]);
    let elements = bytes.as_chunks::<WIDTH>().0;
    // A narrow sum lets the compiler take many elements at a time.
    let in_block = |block: &[[u8; WIDTH]]| {
        block.iter().map(|element| u16::from(top(element) & exponent == exponent)).sum::<u16>()
    };
    let total: u64 = elements.chunks(u16::MAX.into()).map(in_block).map(u64::from).sum();
    let is_infinite = |element: &&[u8; WIDTH]| {
        top(element) & 0x7fff == exponent && element[..WIDTH - 2].iter().all(|&byte| byte == 0)
    };
    let infinities =
        if total == 0 { 0 } else { elements.iter().filter(is_infinite).count() as u64 };
    NonFinite { nans: total - infinities, infinities }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_type_is_counted_wherever_the_chunks_are_cut() {
        let singles = [1.0, f32::NAN, f32::MAX, f32::NEG_INFINITY].map(f32::to_le_bytes).concat();
        let doubles = [f64::MAX, f64::INFINITY].map(f64::to_le_bytes).concat();
        // The largest fp16, and a number that is NaN as fp16 and finite as bf16.
        let halves = [0x7bff_u16, 0x7e00].map(u16::to_le_bytes).concat();
        let file = [&[0xff; 3][..], &singles, &doubles, &halves, &halves, &[0xff; 8]].concat();
        let parts = [
            (3..19, Element::F32),
            (19..35, Element::F64),
            (35..39, Element::F16),
            (39..43, Element::Bf16),
            (43..51, Element::I64),
        ];
        let floats = Floats::among(&parts.map(|(range, element)| Tensor { range, element }));
        for cut in [0, 2, 4, 7, 19, 20, 37, 51] {
            let (before, after) = file.split_at(cut);
            assert_eq!(
                floats.count_nonfinite(0, before).plus(floats.count_nonfinite(cut as u64, after)),
                NonFinite { nans: 2, infinities: 2 },
                "{cut}"
            );
        }
    }
}
