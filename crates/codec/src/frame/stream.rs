//! One byte plane of differences, which is often nearly all zeros.
//!
//! Huffman spends a bit on every byte, and zstd is slow to do better. A map of the bytes that are
//! not zero packs eight answers in a symbol, so Huffman comes close to their entropy.

use super::entropy::Entropy;
use crate::wire::{WireReader, WireWriter};

const ZEROS: u8 = 0;
const RAW: u8 = 1;
const ZSTD: u8 = 2;
const SPARSE: u8 = 3;

/// The limit on nesting: a map may have a map, and that one another.
const DEPTH_MAX: u32 = 3;
/// A shorter stream is not worth a table.
const CODED_BYTES_MIN: usize = 48;

pub(super) fn write(entropy: &mut Entropy, bytes: &[u8], out: &mut Vec<u8>) {
    write_at(entropy, bytes, out, 0)
}

/// Fills `out`, whose length the stream does not state.
pub(super) fn read(
    entropy: &mut Entropy,
    reader: &mut WireReader<'_>,
    out: &mut [u8],
) -> Option<()> {
    read_at(entropy, reader, out, 0)
}

fn write_at(entropy: &mut Entropy, bytes: &[u8], out: &mut Vec<u8>, depth: u32) {
    let count = |run: &[u8]| run.iter().map(|&byte| u8::from(byte != 0)).sum::<u8>();
    let others: usize = bytes.chunks(128).map(|run| usize::from(count(run))).sum();
    if others == 0 {
        return out.push(ZEROS);
    }
    if others * 5 < bytes.len() * 2 && bytes.len() >= 16 && depth < DEPTH_MAX {
        let (map, values) = thin(bytes, others);
        out.push(SPARSE);
        write_at(entropy, &map, out, depth + 1);
        return write_at(entropy, &values, out, DEPTH_MAX);
    }
    let mut coded = Vec::new();
    if bytes.len() >= CODED_BYTES_MIN
        && entropy.code_plane(bytes, &mut coded)
        && coded.len() + 3 < bytes.len()
    {
        out.push(ZSTD);
        out.put_bytes(&coded);
    } else {
        out.push(RAW);
        out.extend_from_slice(bytes);
    }
}

fn read_at(
    entropy: &mut Entropy,
    reader: &mut WireReader<'_>,
    out: &mut [u8],
    depth: u32,
) -> Option<()> {
    match reader.byte()? {
        ZEROS => out.fill(0),
        RAW => out.copy_from_slice(reader.take(out.len())?),
        ZSTD => entropy.decode(reader.bytes()?, out)?,
        SPARSE if depth < DEPTH_MAX => {
            let mut map = vec![0; out.len().div_ceil(8)];
            read_at(entropy, reader, &mut map, depth + 1)?;
            let others: usize =
                map.iter().map(|&bits| usize::from(SPREADS[usize::from(bits)].count)).sum();
            let mut values = vec![0; others + 8];
            read_at(entropy, reader, &mut values[..others], DEPTH_MAX)?;
            spread(&map, &values, out);
        }
        _ => return None,
    }
    Some(())
}

/// How up to eight bytes that lie together move to the places of a map's set bits: by four, two and one.
#[derive(Clone, Copy)]
struct Spread {
    /// The places that bytes leave on their way together, by one, two and four.
    moves: [u64; 3],
    places: u64,
    count: u8,
}

/// The spread for each value of a map's byte.
static SPREADS: [Spread; 256] = {
    let (mut spreads, mut bits) = ([Spread { moves: [0; 3], places: 0, count: 0 }; 256], 0);
    while bits < 256 {
        let (spread, mut place) = (&mut spreads[bits], 0);
        while place < 8 {
            if bits >> place & 1 == 1 {
                let (distance, mut step) = (place - spread.count as usize, 0);
                while step < 3 {
                    if distance >> step & 1 == 1 {
                        spread.moves[step] |= 0xff << (8 * (place - distance % (1 << step)));
                    }
                    step += 1;
                }
                spread.places |= 0xff << (8 * place);
                spread.count += 1;
            }
            place += 1;
        }
        bits += 1;
    }
    spreads
};

/// Splits bytes into a map and the `others` bytes that are not zero.
fn thin(bytes: &[u8], others: usize) -> (Vec<u8>, Vec<u8>) {
    const LOW: u64 = u64::from_le_bytes([0x7f; 8]);
    let (words, tail) = bytes.as_chunks::<8>();
    let last =
        (!tail.is_empty()).then(|| std::array::from_fn(|at| tail.get(at).copied().unwrap_or(0)));
    let (mut values, mut done) = (vec![0; others + 8], 0);
    let gather = |word: [u8; 8]| {
        let mut word = u64::from_le_bytes(word);
        let tops = (((word & LOW) + LOW) | word) & !LOW;
        let bits = ((tops >> 7).wrapping_mul(0x0102_0408_1020_4080) >> 56) as u8;
        let spread = &SPREADS[usize::from(bits)];
        for (step, moves) in spread.moves.into_iter().enumerate() {
            word = word & !moves | (word & moves) >> (8 << step);
        }
        values[done..][..8].copy_from_slice(&word.to_le_bytes());
        done += usize::from(spread.count);
        bits
    };
    let map = words.iter().copied().chain(last).map(gather).collect();
    values.truncate(others);
    (map, values)
}

/// The inverse of [`thin`]. `values` has eight spare bytes.
fn spread(map: &[u8], values: &[u8], out: &mut [u8]) {
    let mut done = 0;
    let mut scatter = |bits: u8| {
        let spread = &SPREADS[usize::from(bits)];
        let mut word =
            u64::from_le_bytes(values[done..].first_chunk().copied().unwrap_or_default());
        for (step, moves) in spread.moves.into_iter().enumerate().rev() {
            word = word & !moves | word << (8 << step) & moves;
        }
        done += usize::from(spread.count);
        (word & spread.places).to_le_bytes()
    };
    let (words, tail) = out.as_chunks_mut::<8>();
    words.iter_mut().zip(map).for_each(|(word, &bits)| *word = scatter(bits));
    if let Some(&bits) = map.get(words.len()) {
        tail.copy_from_slice(&scatter(bits)[..tail.len()]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_pattern_of_zeros_is_gathered_and_spread_again() {
        let word = |bits: u8| (0..8).map(move |place| (bits >> place & 1) * (0x7c + place));
        let bytes: Vec<u8> = (0..=255).flat_map(word).collect();
        for bytes in [&bytes[..], &bytes[..bytes.len() - 3]] {
            let others: Vec<u8> = bytes.iter().copied().filter(|&byte| byte != 0).collect();
            let (map, values) = thin(bytes, others.len());
            assert_eq!(values, others);
            let mut again = vec![1; bytes.len()];
            spread(&map, &[&values[..], &[0; 8]].concat(), &mut again);
            assert_eq!(again, bytes);
        }
    }
}
