//! Any bytes as a zstd frame that may copy from the chunks that they resemble.

use zstd::zstd_safe::{self, CCtx, CParameter, DCtx};

use super::entropy::TEXT_LEVEL;

/// Appends a frame of `chunk` that may copy from `prefix`.
pub(super) fn encode(chunk: &[u8], prefix: &[u8], out: &mut Vec<u8>) -> Option<()> {
    // A context borrows its prefix, so none is kept.
    let mut compressor = CCtx::try_create()?;
    let window = (prefix.len() + chunk.len()).next_power_of_two().ilog2().max(10);
    // Without the long-distance matcher, zstd forgets most of a megabyte's prefix.
    for parameter in [
        CParameter::CompressionLevel(TEXT_LEVEL),
        CParameter::WindowLog(window),
        CParameter::EnableLongDistanceMatching(true),
    ] {
        compressor.set_parameter(parameter).ok()?;
    }
    compressor.ref_prefix(prefix).ok()?;
    out.reserve(zstd_safe::compress_bound(chunk.len()));
    let mut end = std::io::Cursor::new(out);
    end.set_position(end.get_ref().len() as u64);
    compressor.compress2(&mut end, chunk).ok().map(drop)
}

/// Decodes a frame, which must fill `chunk` exactly.
pub(super) fn decode(frame: &[u8], prefix: &[u8], chunk: &mut [u8]) -> Option<()> {
    let mut decompressor = DCtx::try_create()?;
    decompressor.ref_prefix(prefix).ok()?;
    (decompressor.decompress(chunk, frame).ok()? == chunk.len()).then_some(())
}
