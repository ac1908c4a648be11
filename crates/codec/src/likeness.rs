//! Telling from a few bytes what a tensor or a chunk resembles, without having the other at hand.

use std::io;

use crate::frame::Fit;
use crate::{CutSizes, Element, ReadAt, Tensor};

const RUNS: u64 = 8;
const RUN_ELEMENTS: usize = 4;

/// The same 32 elements of any tensor of a length.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TensorSample {
    pub element: Element,
    pub bytes: Box<[u8]>,
}

impl TensorSample {
    pub const ELEMENTS: usize = RUNS as usize * RUN_ELEMENTS;

    /// Samples a tensor. `None` unless it has enough numbers.
    pub fn of(file: &dyn ReadAt, Tensor { range, element }: &Tensor) -> io::Result<Option<Self>> {
        let width = element.width();
        let stretch = (range.end - range.start) / width as u64 / RUNS;
        if element.code() == 0 || stretch < RUN_ELEMENTS as u64 {
            return Ok(None);
        }
        let mut bytes = vec![0; Self::ELEMENTS * width];
        for (run, room) in (0..).zip(bytes.chunks_mut(RUN_ELEMENTS * width)) {
            // Evenly spaced runs would all fall in one column.
            let first = run * stretch + mix(run) % (stretch - RUN_ELEMENTS as u64 + 1);
            file.read_at(range.start + first * width as u64, room)?;
        }
        Ok(Some(Self { element: *element, bytes: bytes.into() }))
    }

    /// About what share of its size the tensor would take as a difference from the other.
    pub fn cost_against(&self, base: &Self) -> Option<f32> {
        Fit::of(&self.bytes, self.element, &base.bytes, base.element, 0).map(|fit| fit.cost)
    }
}

/// An anchor's hash depends on this many bytes.
const WINDOW_BYTES: usize = 32;
const MARKS_PER_PLACE: usize = 2;
const PLACE_BYTES: usize = 16 << 10;
pub const MARKS_MAX: usize = 3 * MARKS_PER_PLACE;

const fn mix(seed: u64) -> u64 {
    let value = (seed + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}

const GEAR: [u64; 256] = {
    let (mut gear, mut byte) = ([0; 256], 0);
    while byte < 256 {
        gear[byte] = mix(byte as u64);
        byte += 1;
    }
    gear
};

impl CutSizes {
    /// A smaller tensor or chunk is not worth describing.
    pub fn base_bytes_min(self) -> u64 {
        4 * self.tensor_bytes_min
    }

    /// The hashes of about one window in a thousand, chosen by their content, in order.
    pub fn anchors(self, bytes: &[u8]) -> Vec<u32> {
        let limit = u64::MAX / (self.chunk_bytes as u64 >> 10).max(8);
        let roll = |hash: u64, byte: &u8| (hash << 2).wrapping_add(GEAR[usize::from(*byte)]);
        let (first, rest) = bytes.split_at(bytes.len().min(WINDOW_BYTES));
        let (mut hash, mut anchors) = (first.iter().fold(0, roll), Vec::new());
        for byte in rest {
            hash = roll(hash, byte);
            if hash < limit {
                anchors.push(mix(hash) as u32);
            }
        }
        anchors
    }

    /// Two anchors each from a chunk's start, middle and end. A chunk that shares one of those
    /// places has both among its own.
    pub fn marks(self, chunk: &[u8]) -> Vec<u32> {
        if (chunk.len() as u64) < self.base_bytes_min() {
            return Vec::new();
        }
        let length = PLACE_BYTES.min(chunk.len() / 3);
        let last = chunk.len() - length;
        let marks_at = |start: usize| {
            let mut anchors = self.anchors(&chunk[start..][..length]);
            if start == last {
                anchors.reverse();
            }
            let mut sorted = anchors.clone();
            sorted.sort_unstable();
            // What every row repeats, such as a prompt, tells no chunk from another.
            anchors.retain(|anchor| {
                sorted.get(sorted.partition_point(|other| other < anchor) + 1) != Some(anchor)
            });
            anchors.into_iter().take(MARKS_PER_PLACE)
        };
        [0, last / 2, last].into_iter().flat_map(marks_at).collect()
    }
}
