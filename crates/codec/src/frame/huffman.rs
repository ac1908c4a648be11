//! A zstd frame whose blocks hold Huffman-coded literals and no matches (RFC 8878, section 3.1.1).
//!
//! Exponents repeat often but in no order, so zstd's search for matches costs most of its time and
//! makes the result larger. Its public interface cannot skip the search. This module calls its
//! Huffman coder directly and writes the few header bytes around the result; reading needs only
//! the public decoder.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint, c_void};

// The library that defines the function below.
use zstd_sys as _;

const MAGIC: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];
/// The frame's descriptor: a single segment, with a four-byte content size and no checksum.
const DESCRIPTOR: u8 = 0b1010_0000;
const BLOCK_BYTES: usize = 128 << 10;
const BLOCK_HEADER_BYTES: usize = 3;
const RAW_BLOCK: u32 = 0;
const REPEATED_BLOCK: u32 = 1;
const COMPRESSED_BLOCK: u32 = 2;
/// Compressed literals in four streams, with 18-bit sizes: a five-byte header.
const LITERALS_KIND: u64 = 0b1110;
const LITERALS_HEADER_BYTES: usize = 5;
const CODE_BITS_MAX: c_uint = 11;
/// With this much spare room the coder takes its path without bounds checks.
const ROOM_BYTES: usize = BLOCK_BYTES * 3 / 2;
/// Twice `HUF_WORKSPACE_SIZE`; the coder returns an error if it is too small.
const WORKSPACE_WORDS: usize = 2176;

unsafe extern "C" {
    fn HUF_compress4X_repeat(
        dst: *mut c_void,
        dst_size: usize,
        src: *const c_void,
        src_size: usize,
        max_symbol_value: c_uint,
        table_log: c_uint,
        workspace: *mut c_void,
        workspace_size: usize,
        previous_table: *mut usize,
        repeat: *mut c_int,
        flags: c_int,
    ) -> usize;
}

/// Appends the frame. `plane` is not empty and is shorter than 4 GiB.
pub(super) fn write_frame(plane: &[u8], out: &mut Vec<u8>) {
    out.extend(MAGIC);
    out.push(DESCRIPTOR);
    out.extend((plane.len() as u32).to_le_bytes());
    let last = plane.len().div_ceil(BLOCK_BYTES) - 1;
    for (index, block) in plane.chunks(BLOCK_BYTES).enumerate() {
        let start = out.len();
        out.extend([0; BLOCK_HEADER_BYTES]);
        let (kind, size) = write_block_body(block, out);
        let header = u32::from(index == last) | kind << 1 | (size as u32) << 3;
        out[start..][..BLOCK_HEADER_BYTES]
            .copy_from_slice(&header.to_le_bytes()[..BLOCK_HEADER_BYTES]);
    }
}

/// Appends a block's body. Returns its kind and the size that its header must state.
fn write_block_body(block: &[u8], out: &mut Vec<u8>) -> (u32, usize) {
    if block.iter().all(|&byte| byte == block[0]) {
        out.push(block[0]);
        return (REPEATED_BLOCK, block.len());
    }
    let start = out.len();
    out.extend([0; LITERALS_HEADER_BYTES]);
    let coded = append_huffman(block, out);
    let size = LITERALS_HEADER_BYTES + coded + 1;
    if coded == 0 || size >= block.len() {
        out.truncate(start);
        out.extend_from_slice(block);
        return (RAW_BLOCK, block.len());
    }
    let header = LITERALS_KIND | (block.len() as u64) << 4 | (coded as u64) << 22;
    out[start..][..LITERALS_HEADER_BYTES]
        .copy_from_slice(&header.to_le_bytes()[..LITERALS_HEADER_BYTES]);
    out.push(0); // No sequences.
    (COMPRESSED_BLOCK, size)
}

/// Appends a Huffman table and four streams, and returns their length: 0 if the coder declined.
fn append_huffman(block: &[u8], out: &mut Vec<u8>) -> usize {
    #[cfg(target_arch = "x86_64")]
    let flags = c_int::from(is_x86_feature_detected!("bmi1") && is_x86_feature_detected!("bmi2"));
    #[cfg(not(target_arch = "x86_64"))]
    let flags = 0;
    let mut workspace = [0u64; WORKSPACE_WORDS];
    out.reserve(ROOM_BYTES);
    // SAFETY: the signature is that of the pinned zstd. Each pointer is valid for the length given
    // with it, the workspace is aligned, and the coder accepts null for the table and its state.
    // It returns an error code, which is above any buffer's size, or the count of bytes that it
    // wrote at the start of the room; only that many become part of `out`.
    unsafe {
        let written = HUF_compress4X_repeat(
            out.spare_capacity_mut().as_mut_ptr().cast(),
            ROOM_BYTES,
            block.as_ptr().cast(),
            block.len(),
            u8::MAX.into(),
            CODE_BITS_MAX,
            workspace.as_mut_ptr().cast(),
            size_of_val(&workspace),
            std::ptr::null_mut(),
            std::ptr::null_mut(),
            flags,
        );
        let written = if written <= ROOM_BYTES { written } else { 0 };
        out.set_len(out.len() + written);
        written
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_zstd_decoder_reads_every_kind_of_block() {
        let skewed = (0..BLOCK_BYTES as u64).map(|i| (i * i % 1009).trailing_zeros() as u8);
        let noise =
            (0..BLOCK_BYTES as u64).map(|i| (i.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8);
        let plane: Vec<u8> =
            skewed.clone().chain(noise).chain([7; BLOCK_BYTES]).chain(skewed).collect();
        for length in [1, 5, 13, 300, BLOCK_BYTES, BLOCK_BYTES + 1, plane.len() - 3] {
            let mut frame = Vec::new();
            write_frame(&plane[..length], &mut frame);
            assert_eq!(zstd::decode_all(&frame[..]).unwrap(), plane[..length]);
            assert!(length < BLOCK_BYTES || frame.len() < length / 2);
        }
    }
}
