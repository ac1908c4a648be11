//! Counting the NaNs and infinities in a file's tensors, a chunk at a time.

use crate::{Element, Tensor};

/// A file's tensors of 16-bit floats or wider. The 8-bit types disagree on what is not finite.
#[derive(Debug, Default)]
pub struct Floats(Vec<Tensor>);

impl Floats {
    /// `tensors` come from the file's [`Outline`](crate::Outline).
    pub fn among(tensors: &[Tensor]) -> Self {
        let is_wide = |tensor: &&Tensor| tensor.element.is_float() && tensor.element != Element::F8;
        Self(tensors.iter().filter(is_wide).cloned().collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// In the file's `bytes` from `offset`. An element that lies across either end is left out.
    pub fn count_nonfinite(&self, offset: u64, bytes: &[u8]) -> u64 {
        let end = offset + bytes.len() as u64;
        let first = self.0.partition_point(|tensor| tensor.range.end <= offset);
        let count = |Tensor { range, element }: &Tensor| {
            let skipped =
                offset.saturating_sub(range.start).next_multiple_of(element.width() as u64);
            let (from, to) = (range.start + skipped - offset, range.end.min(end) - offset);
            let bytes = bytes.get(from as usize..to as usize).unwrap_or_default();
            match element {
                Element::F16 => all_set::<2>(bytes, 0x7c00),
                Element::Bf16 => all_set::<2>(bytes, 0x7f80),
                Element::F32 => all_set::<4>(bytes, 0x7f80),
                _ => all_set::<8>(bytes, 0x7ff0),
            }
        };
        self.0[first..].iter().take_while(|tensor| tensor.range.start < end).map(count).sum()
    }
}

/// How many elements have every bit of the exponent set. It lies in their top two bytes.
fn all_set<const WIDTH: usize>(bytes: &[u8], exponent: u16) -> u64 {
    let is_set = |element: &[u8; WIDTH]| {
        u16::from(
            u16::from_le_bytes([element[WIDTH - 2], element[WIDTH - 1]]) & exponent == exponent,
        )
    };
    // A narrow sum lets the compiler take many elements at a time.
    let blocks = bytes.as_chunks::<WIDTH>().0.chunks(u16::MAX.into());
    blocks.map(|block| u64::from(block.iter().map(is_set).sum::<u16>())).sum()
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
                floats.count_nonfinite(0, before) + floats.count_nonfinite(cut as u64, after),
                4,
                "{cut}"
            );
        }
    }
}
