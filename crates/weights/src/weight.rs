//! A tensor as parts of files, and which bytes of a file go where in it.

use std::ops::Range;
use std::sync::Arc;

use tender_codec::Dtype;

use crate::files::CheckpointFile;

#[derive(Clone)]
pub struct Weight {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<u64>,
    /// The shape that the tensor's parts are boxes in: its own, or one dimension for a tensor that
    /// was saved flat.
    pub(crate) grid: Vec<u64>,
    pub(crate) parts: Vec<WeightSlice>,
}

#[derive(Clone)]
pub(crate) struct WeightSlice {
    pub(crate) file: Arc<CheckpointFile>,
    /// The offset of the slice's first element in the file, in bytes.
    pub(crate) start: u64,
    pub(crate) sides: Vec<Side>,
}

/// One dimension of a part, in elements.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Side {
    /// Where the part begins in the tensor.
    pub(crate) offset: u64,
    pub(crate) size: u64,
    /// The stride in the file.
    pub(crate) stride: u64,
}

/// The number of elements in a shape. `None` if there are more than any file holds.
pub(crate) fn elements(shape: &[u64]) -> Option<u64> {
    let count = shape.iter().try_fold(1u64, |count, size| count.checked_mul((*size).max(1)))?;
    (count < 1 << 56).then(|| if shape.contains(&0) { 0 } else { count })
}

impl WeightSlice {
    /// Consecutive elements of a flat tensor.
    pub(crate) fn flat(file: &Arc<CheckpointFile>, start: u64, offset: u64, size: u64) -> Self {
        Self { file: file.clone(), start, sides: vec![Side { offset, size, stride: 1 }] }
    }

    pub(crate) fn elements(&self) -> u64 {
        self.sides.iter().map(|side| side.size).product()
    }

    /// The range from the slice's first byte in the file to its last.
    pub(crate) fn span(&self, width: u64) -> Range<u64> {
        let last = || self.sides.iter().map(|side| (side.size - 1) * side.stride).sum::<u64>();
        self.start..self.start + if self.elements() == 0 { 0 } else { (last() + 1) * width }
    }
}

impl Weight {
    pub fn bytes(&self) -> u64 {
        self.grid.iter().product::<u64>() * self.dtype.bytes
    }

    /// A key that is equal for tensors that were one in memory when they were saved, as tied
    /// embeddings are.
    pub fn identity(&self) -> impl Eq + std::hash::Hash {
        let parts = self.parts.iter().map(|part| (&part.file.path, part.start, &part.sides));
        (self.dtype.torch, &self.shape, Vec::from_iter(parts))
    }

    /// Consecutive pieces of the tensor, each of at most `limit` bytes.
    pub(crate) fn split(&self, limit: u64) -> Vec<Self> {
        let Some(axis) =
            self.grid.iter().position(|size| *size > 1).filter(|_| self.bytes() > limit)
        else {
            return vec![self.clone()];
        };
        let (size, width) = (self.grid[axis], self.dtype.bytes);
        let rows = (limit / (self.bytes() / size)).max(1);
        let piece = |first: u64| {
            let (mut grid, end) = (self.grid.clone(), size.min(first + rows));
            grid[axis] = end - first;
            let parts = self.parts.iter().filter_map(|part| {
                let Side { offset, size, stride } = part.sides[axis];
                let (from, to) = (offset.max(first), (offset + size).min(end));
                let mut part = (from < to).then(|| part.clone())?;
                part.start += (from - offset) * stride * width;
                part.sides[axis] = Side { offset: from - first, size: to - from, stride };
                Some(part)
            });
            Self {
                name: String::new(),
                dtype: self.dtype,
                shape: grid.clone(),
                grid,
                parts: parts.collect(),
            }
        };
        (0..size).step_by(rows as usize).flat_map(|first| piece(first).split(limit)).collect()
    }
}

/// A part as nested loops over runs of bytes, outermost first in the file's order.
pub(crate) struct Loops {
    from: u64,
    to: u64,
    loops: Vec<Loop>,
    run: u64,
}

/// One loop of a copy. The steps are in bytes.
struct Loop {
    count: u64,
    from_step: u64,
    to_step: u64,
}

impl Loops {
    pub(crate) fn new(start: u64, sides: &[Side], grid: &[u64], width: u64) -> Self {
        let (mut loops, mut to, mut to_step) = (Vec::new(), 0, width);
        for (side, size) in sides.iter().zip(grid).rev() {
            to += side.offset * to_step;
            if side.size > 1 {
                loops.push(Loop { count: side.size, from_step: side.stride * width, to_step });
            }
            to_step *= size;
        }
        let mut run = width;
        while let Some(at) = loops.iter().position(|own| (own.from_step, own.to_step) == (run, run))
        {
            run *= loops.remove(at).count;
        }
        loops.sort_by_key(|own| std::cmp::Reverse(own.from_step));
        Self { from: start, to, loops, run }
    }

    /// Passes on what a chunk of the file has of the part, each run with its offset in the tensor.
    pub(crate) fn scatter(&self, offset: u64, chunk: &[u8], write: &mut impl FnMut(u64, &[u8])) {
        self.within(&self.loops, [self.from, self.to], offset, chunk, write);
    }

    fn within(
        &self,
        loops: &[Loop],
        [from, to]: [u64; 2],
        offset: u64,
        chunk: &[u8],
        write: &mut impl FnMut(u64, &[u8]),
    ) {
        let end = offset + chunk.len() as u64;
        let Some((outer, inner)) = loops.split_first() else {
            let (first, last) = (from.max(offset), (from + self.run).min(end));
            if first < last {
                write(
                    to + first - from,
                    &chunk[(first - offset) as usize..(last - offset) as usize],
                );
            }
            return;
        };
        let reach = self.run + inner.iter().map(|own| (own.count - 1) * own.from_step).sum::<u64>();
        // The turns before this one end before the chunk begins.
        let first = offset
            .checked_sub(from + reach)
            .and_then(|gap| gap.checked_div(outer.from_step))
            .unwrap_or(0);
        for turn in (first..outer.count).take_while(|turn| from + turn * outer.from_step < end) {
            self.within(
                inner,
                [from + turn * outer.from_step, to + turn * outer.to_step],
                offset,
                chunk,
                write,
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_view_is_put_in_its_box_wherever_its_file_is_cut() {
        let (file, grid, width, start) = (Vec::from_iter(1..=250u8), [4, 5], 2, 7);
        for strides in [[3, 1], [1, 3], [20, 2], [0, 1], [1, 0], [1, 1], [5, 1]] {
            for (offsets, sizes) in [([0, 0], [4, 5]), ([1, 2], [3, 3]), ([2, 0], [1, 5])] {
                let sides = [0, 1].map(|at| Side {
                    offset: offsets[at],
                    size: sizes[at],
                    stride: strides[at],
                });
                let mut expected = [0; 40];
                for (row, column) in
                    (0..sizes[0]).flat_map(|row| (0..sizes[1]).map(move |column| (row, column)))
                {
                    let from = (start + (row * strides[0] + column * strides[1]) * width) as usize;
                    let to =
                        (((offsets[0] + row) * grid[1] + offsets[1] + column) * width) as usize;
                    expected[to..to + 2].copy_from_slice(&file[from..from + 2]);
                }
                for cut in [1, 3, 16, 250] {
                    let (loops, mut found) = (Loops::new(start, &sides, &grid, width), [0; 40]);
                    for (offset, chunk) in (0..).step_by(cut).zip(file.chunks(cut)) {
                        loops.scatter(offset, chunk, &mut |to, bytes| {
                            found[to as usize..][..bytes.len()].copy_from_slice(bytes)
                        });
                    }
                    assert_eq!(found, expected, "{sides:?}, cut every {cut}");
                }
            }
        }
    }
}
