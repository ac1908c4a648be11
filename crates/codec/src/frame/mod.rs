//! A chunk's stored form. `docs/reference/format.md` gives the layout.
//!
//! Everything entropy-coded is a standard zstd frame (RFC 8878), so any zstd decoder reads it.

mod difference;
mod entropy;
mod groups;
mod huffman;
mod patch;
mod planes;
mod stream;

use std::borrow::Cow;

use crate::wire::{WireReader, WireWriter};
use crate::{Element, Hash};
use difference::Differences;
pub use difference::Fit;
use entropy::Entropy;
use planes::PlaneSplit;

/// The largest chunk that a frame may claim to hold. File chunks stop at 4 MiB; the rest is room
/// for the manifest page of a file made of millions of pieces.
pub const CHUNK_BYTES_MAX: usize = 64 << 20;
pub const BASES_MAX: usize = 16;

const RAW: u8 = 0;
const ZSTD: u8 = 1;
const PLANES: u8 = 2;
const DIFFERENCE: u8 = 3;
const PATCH: u8 = 4;

/// Below this, the planes' Huffman tables cost more than splitting saves.
const PLANES_BYTES_MIN: usize = 512;
/// How much of a chunk is coded to learn what all of it would take.
const TRIAL_BYTES: usize = 64 << 10;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum FrameError {
    #[error("its frame does not decode")]
    Malformed,
    #[error("its bytes do not match their hash")]
    WrongHash,
    #[error("its frame uses codec {0}, which this version of Tender does not know")]
    UnknownCodec(u8),
    #[error("a chunk of {0} bytes is over the limit of {CHUNK_BYTES_MAX}")]
    TooLarge(usize),
}

/// A chunk that another is coded against.
#[derive(Debug, Clone, Copy)]
pub struct Base<'a> {
    pub hash: Hash,
    pub bytes: &'a [u8],
}

/// One thread's coder, with the buffers that it reuses.
#[derive(Default)]
pub struct Codec {
    entropy: Entropy,
    differences: Differences,
    planes: Vec<u8>,
    chunk: Vec<u8>,
    frame: Vec<u8>,
}

impl Codec {
    /// Codes a chunk by itself. The frame is decoded once and compared; if it differs, or is no
    /// smaller than the chunk, the chunk is framed as it is.
    pub fn encode(&mut self, chunk: &[u8], element: Element) -> Result<Vec<u8>, FrameError> {
        if chunk.len() > CHUNK_BYTES_MAX {
            return Err(FrameError::TooLarge(chunk.len()));
        }
        let coded =
            self.checked(chunk, &[], |codec, frame| codec.encode_alone(chunk, element, frame));
        Ok(coded.unwrap_or_else(|| {
            let mut frame = Vec::with_capacity(chunk.len() + 8);
            start_frame(&mut frame, RAW, chunk, &[]);
            frame.extend_from_slice(chunk);
            frame
        }))
    }

    /// About how long [`Self::encode`]'s frame would be.
    pub fn estimate(&mut self, chunk: &[u8], element: Element) -> usize {
        let (trial, mut frame) = (middle(chunk, element.width()), std::mem::take(&mut self.frame));
        let coded =
            self.encode_alone(trial, element, &mut frame).map_or(trial.len(), |()| frame.len());
        self.frame = frame;
        coded.min(trial.len()) * chunk.len() / trial.len().max(1)
    }

    /// Codes a chunk as its difference from a base. `None` unless the frame is smaller than the
    /// chunk, and decodes to it.
    pub fn encode_difference(&mut self, chunk: &[u8], base: Base<'_>, fit: Fit) -> Option<Vec<u8>> {
        self.checked(chunk, &[base], |codec, frame| {
            start_frame(frame, DIFFERENCE, chunk, &[base]);
            codec.differences.encode(
                (&mut codec.entropy, &mut codec.planes),
                chunk,
                base.bytes,
                fit,
                frame,
            )
        })
    }

    /// Codes a chunk as a patch on its bases. `None` unless the frame is smaller, and decodes to
    /// it.
    pub fn encode_patch(&mut self, chunk: &[u8], bases: &[Base<'_>]) -> Option<Vec<u8>> {
        self.checked(chunk, bases, |_, frame| {
            start_frame(frame, PATCH, chunk, bases);
            patch::encode(chunk, &joined(bases)?, frame)
        })
    }

    /// The chunk in `frame`, only if it has this hash. `bases` are those that the frame lists.
    pub fn decode<'a>(
        &'a mut self,
        frame: &'a [u8],
        bases: &[Base<'_>],
        hash: &Hash,
    ) -> Result<&'a [u8], FrameError> {
        let chunk = self.unframe(frame, bases)?;
        if Hash::of(chunk) == *hash { Ok(chunk) } else { Err(FrameError::WrongHash) }
    }

    /// What the chunk in a delta's frame holds, for coding it again by itself.
    pub fn element_of(delta: &[u8]) -> Element {
        let mut reader = WireReader(delta);
        let header = FrameHeader::read(&mut reader).filter(|header| header.codec == DIFFERENCE);
        header.and_then(|_| Element::number(reader.byte()?)).unwrap_or(Element::Bytes)
    }

    fn checked(
        &mut self,
        chunk: &[u8],
        bases: &[Base<'_>],
        encode: impl FnOnce(&mut Self, &mut Vec<u8>) -> Option<()>,
    ) -> Option<Vec<u8>> {
        let mut frame = std::mem::take(&mut self.frame);
        let is_sound = encode(self, &mut frame).is_some()
            && frame.len() < chunk.len()
            && self.unframe(&frame, bases) == Ok(chunk);
        let exact = is_sound.then(|| frame.clone());
        self.frame = frame;
        exact
    }

    /// Codes a chunk with no base. Floats are split into planes, as is anything else with a width,
    /// unless zstd does better.
    fn encode_alone(&mut self, chunk: &[u8], element: Element, frame: &mut Vec<u8>) -> Option<()> {
        let width = match element {
            Element::Bytes if entropy::is_noise(chunk) => return None,
            Element::Bytes => entropy::width_of(chunk),
            _ => Some(element.width()),
        };
        // These two have eight exponent bits, which fill the top byte once the sign is rotated out.
        let rotation = matches!(element, Element::Bf16 | Element::F32).into();
        let shape = width
            .filter(|_| chunk.len() >= PLANES_BYTES_MIN)
            .and_then(|width| PlaneSplit::new(width as u8, rotation));
        let Some(shape) = shape else { return self.encode_zstd(chunk, frame) };
        let planes = self.encode_planes(chunk, shape, frame);
        if element.is_float() {
            return planes;
        }
        // Tokens repeat, which a part shows less than the whole. Quantised weights do not.
        let percent = if matches!(element, Element::I8 | Element::Block(_)) { 98 } else { 125 };
        let (trial, mut other) = (middle(chunk, 1), Vec::new());
        let is_hopeful = self.encode_zstd(trial, &mut other).is_some()
            && other.len() < trial.len()
            && other.len() * chunk.len() / trial.len() < frame.len() * percent / 100;
        let is_coded =
            is_hopeful && (trial == chunk || self.encode_zstd(chunk, &mut other).is_some());
        if is_coded && other.len() < frame.len() {
            *frame = other;
            return Some(());
        }
        planes
    }

    fn encode_zstd(&mut self, chunk: &[u8], frame: &mut Vec<u8>) -> Option<()> {
        start_frame(frame, ZSTD, chunk, &[]);
        self.entropy.code_bytes(chunk, frame).then_some(())
    }

    /// Codes a chunk as byte planes. `None` if no plane shrank.
    fn encode_planes(
        &mut self,
        chunk: &[u8],
        shape: PlaneSplit,
        frame: &mut Vec<u8>,
    ) -> Option<()> {
        let count = chunk.len() / shape.width();
        let (elements, tail) = chunk.split_at(count * shape.width());
        let planes = sized(&mut self.planes, elements.len());
        shape.split(elements, planes);
        start_frame(frame, PLANES, chunk, &[]);
        frame.extend([shape.width() as u8, shape.rotation()]);
        let mut coded = Vec::new();
        let mut any_shrank = false;
        for plane in planes.chunks_exact(count) {
            coded.clear();
            let shrank = self.entropy.code_plane(plane, &mut coded) && coded.len() < plane.len();
            frame.put_bytes(if shrank { &coded } else { plane });
            any_shrank |= shrank;
        }
        frame.extend_from_slice(tail);
        any_shrank.then_some(())
    }

    fn unframe<'a>(
        &'a mut self,
        frame: &'a [u8],
        bases: &[Base<'_>],
    ) -> Result<&'a [u8], FrameError> {
        if let Some(&codec) = frame.first().filter(|&&codec| codec > PATCH) {
            return Err(FrameError::UnknownCodec(codec));
        }
        let mut reader = WireReader(frame);
        let header = FrameHeader::read(&mut reader)
            .filter(|header| header.bases.iter().eq(bases.iter().map(|base| &base.hash)));
        let FrameHeader { codec, size, .. } = header.ok_or(FrameError::Malformed)?;
        let chunk = sized(&mut self.chunk, if codec == RAW { 0 } else { size });
        let decoded = match (codec, bases) {
            (RAW, []) if reader.0.len() == size => return Ok(reader.0),
            (ZSTD, []) => self.entropy.decode(reader.0, chunk),
            (PLANES, []) => decode_planes(&mut self.entropy, reader, &mut self.planes, chunk),
            (DIFFERENCE, [base]) => self.differences.decode(
                (&mut self.entropy, &mut self.planes),
                reader,
                base.bytes,
                chunk,
            ),
            (PATCH, _) => joined(bases).and_then(|prefix| patch::decode(reader.0, &prefix, chunk)),
            _ => None,
        };
        decoded.map(|()| &*chunk).ok_or(FrameError::Malformed)
    }
}

struct FrameHeader {
    codec: u8,
    size: usize,
    bases: Vec<Hash>,
}

impl FrameHeader {
    fn read(reader: &mut WireReader<'_>) -> Option<Self> {
        Some(Self {
            codec: reader.byte()?,
            size: reader.uint().filter(|&size| size <= CHUNK_BYTES_MAX)?,
            bases: reader.list(BASES_MAX, |reader| reader.array().map(Hash))?,
        })
    }
}

fn decode_planes(
    entropy: &mut Entropy,
    mut reader: WireReader<'_>,
    buffer: &mut Vec<u8>,
    chunk: &mut [u8],
) -> Option<()> {
    let shape = PlaneSplit::new(reader.byte()?, reader.byte()?)?;
    let count = Some(chunk.len() / shape.width()).filter(|&count| count > 0)?;
    let mut planes = Vec::with_capacity(shape.width());
    for room in sized(buffer, count * shape.width()).chunks_exact_mut(count) {
        let stored = reader.bytes()?;
        planes.push(if stored.len() == count {
            stored
        } else {
            entropy.decode(stored, room).map(|()| &*room)?
        });
    }
    let (elements, tail) = chunk.split_at_mut(count * shape.width());
    shape.join(&planes, elements);
    tail.copy_from_slice(reader.take(tail.len())?);
    reader.end()
}

fn start_frame(frame: &mut Vec<u8>, codec: u8, chunk: &[u8], bases: &[Base<'_>]) {
    frame.clear();
    frame.push(codec);
    frame.put_count(chunk.len());
    frame.put_count(bases.len());
    frame.extend(bases.iter().flat_map(|base| base.hash.0));
}

fn joined<'a>(bases: &[Base<'a>]) -> Option<Cow<'a, [u8]>> {
    match bases {
        [] => None,
        [base] => Some(base.bytes.into()),
        _ => Some(Vec::from_iter(bases.iter().map(|base| base.bytes)).concat().into()),
    }
}

/// The part that a trial codes. It starts at an element.
fn middle(chunk: &[u8], width: usize) -> &[u8] {
    let length = chunk.len().min(TRIAL_BYTES);
    &chunk[(chunk.len() - length) / 2 / width.max(1) * width..][..length]
}

/// The first `length` bytes of a buffer that only grows, so that it is zeroed once.
fn sized(buffer: &mut Vec<u8>, length: usize) -> &mut [u8] {
    if buffer.len() < length {
        buffer.resize(length, 0);
    }
    &mut buffer[..length]
}
