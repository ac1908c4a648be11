//! Choosing, from a sample, how a run of bytes is entropy-coded, and doing it.

use std::ops::Range;
use std::sync::LazyLock;

use zstd::zstd_safe::{self, CCtx, DCtx};

use super::huffman;

/// The level for text: zstd's default. Level 1 stores source text 9% larger.
pub(super) const TEXT_LEVEL: i32 = 3;
const SPARSE_LEVEL: i32 = 1;

/// A sample is this many evenly spaced windows, so that a run of zeros in one place does not speak for the rest.
const WINDOWS: usize = 32;
const WINDOW_BYTES: usize = 64;

/// A plane with more entropy than this, in bits a byte, stays raw: decoding costs more than 3% is worth.
const PLANE_BITS_MAX: f32 = 7.75;

/// A full sample of random bytes measures 7.91 bits, and only a regular pattern measures more.
const NOISE_BITS: Range<f32> = 7.85..7.95;

/// Bytes have a width if some places in it have this many bits more entropy than others.
const WIDTH_BITS_MIN: f32 = 0.75;
const WIDTH_BYTES_MIN: usize = 16 << 10;

/// Whether the bytes look compressed already.
pub(super) fn is_noise(bytes: &[u8]) -> bool {
    bytes.len() >= WINDOWS * WINDOW_BYTES && NOISE_BITS.contains(&Sample::of(bytes).bits_per_byte)
}

/// The width of the numbers in bytes of unknown type, such as a file of tokens.
pub(super) fn width_of(bytes: &[u8]) -> Option<usize> {
    if bytes.len() < WIDTH_BYTES_MIN {
        return None;
    }
    let (words, mut counts) = (bytes.as_chunks::<4>().0, [[0u32; 256]; 4]);
    for word in words
        .chunks(words.len() / WINDOWS)
        .flat_map(|stretch| stretch.iter().take(WINDOW_BYTES / 2))
    {
        counts.iter_mut().zip(word).for_each(|(counts, &byte)| counts[usize::from(byte)] += 1);
    }
    let bits = counts.each_ref().map(bits_per_byte);
    let differ = |a: usize, b: usize| (bits[a] - bits[b]).abs() > WIDTH_BITS_MIN;
    if differ(0, 2) || differ(1, 3) { Some(4) } else { differ(0, 1).then_some(2) }
}

fn bits_per_byte(counts: &[u32; 256]) -> f32 {
    fn weigh(count: usize) -> f32 {
        count as f32 * (count.max(1) as f32).log2()
    }
    /// A table of weights: for a small file, 256 logarithms take as long as its hash.
    static WEIGHTS: LazyLock<[f32; 256]> = LazyLock::new(|| std::array::from_fn(weigh));
    let (weights, total) = (&*WEIGHTS, counts.iter().sum::<u32>() as usize);
    let weight = |count: usize| weights.get(count).copied().unwrap_or_else(|| weigh(count));
    let sum = counts.iter().map(|&count| weight(count as usize)).sum::<f32>();
    (weigh(total) - sum) / total.max(1) as f32
}

#[derive(Default)]
pub(super) struct Entropy {
    compressor: CCtx<'static>,
    decompressor: DCtx<'static>,
}

impl Entropy {
    /// Appends a zstd frame of arbitrary bytes. False when none was made.
    pub(super) fn code_bytes(&mut self, bytes: &[u8], out: &mut Vec<u8>) -> bool {
        self.compress(bytes, TEXT_LEVEL, out)
    }

    /// Appends a zstd frame of one byte plane. False when the sample says that it will not pay.
    pub(super) fn code_plane(&mut self, plane: &[u8], out: &mut Vec<u8>) -> bool {
        let sample = Sample::of(plane);
        if sample.flat_windows * 8 > sample.windows {
            // Huffman spends at least a bit on every byte; runs, such as untouched rows, need matches.
            self.compress(plane, SPARSE_LEVEL, out)
        } else if sample.bits_per_byte <= PLANE_BITS_MAX {
            huffman::write_frame(plane, out);
            true
        } else {
            false
        }
    }

    /// Decodes a zstd frame that must fill `out` exactly.
    pub(super) fn decode(&mut self, frame: &[u8], out: &mut [u8]) -> Option<()> {
        (self.decompressor.decompress(out, frame).ok()? == out.len()).then_some(())
    }

    fn compress(&mut self, bytes: &[u8], level: i32, out: &mut Vec<u8>) -> bool {
        out.reserve(zstd_safe::compress_bound(bytes.len()));
        let mut end = std::io::Cursor::new(out);
        end.set_position(end.get_ref().len() as u64);
        self.compressor.compress(&mut end, bytes, level).is_ok()
    }
}

struct Sample {
    bits_per_byte: f32,
    windows: usize,
    /// Windows that hold one value throughout.
    flat_windows: usize,
}

impl Sample {
    fn of(bytes: &[u8]) -> Self {
        let mut counts = [0u32; 256];
        let (mut windows, mut flat_windows) = (0, 0);
        for stretch in bytes.chunks(bytes.len().div_ceil(WINDOWS).max(WINDOW_BYTES)) {
            let window = &stretch[..stretch.len().min(WINDOW_BYTES)];
            window.iter().for_each(|&byte| counts[usize::from(byte)] += 1);
            windows += 1;
            flat_windows += usize::from(window.iter().all(|&byte| byte == window[0]));
        }
        Self { bits_per_byte: bits_per_byte(&counts), windows, flat_windows }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equally_common_values_have_the_bits_that_number_them() {
        for (values, each, bits) in
            [(0, 0, 0.), (1, 900, 0.), (2, 1024, 1.), (16, 255, 4.), (256, 8, 8.)]
        {
            let counts = std::array::from_fn(|value| if value < values { each } else { 0 });
            assert!((bits_per_byte(&counts) - bits).abs() < 1e-3, "{values} values");
        }
    }
}
