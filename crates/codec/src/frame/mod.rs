//! A chunk's stored form. `docs/format.md` gives the layout.
//!
//! Everything entropy-coded is a standard zstd frame (RFC 8878), so any zstd decoder reads it.

mod entropy;
mod huffman;
mod planes;

use crate::Hash;
use crate::wire::{Put, Reader};
use entropy::Entropy;
use planes::Shape;

/// The largest chunk that a frame may claim to hold. File chunks stop at 4 MiB; the rest is room
/// for the manifest page of a file made of millions of pieces.
pub const CHUNK_BYTES_MAX: usize = 64 << 20;

const RAW: u8 = 0;
const ZSTD: u8 = 1;
const PLANES: u8 = 2;

/// Below this, the planes' Huffman tables cost more than splitting saves.
const PLANES_BYTES_MIN: usize = 512;

/// What a chunk's bytes are known to hold.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Element {
    /// Text, integers, quantised blocks and anything unknown.
    Bytes,
    F8,
    F16,
    Bf16,
    F32,
    F64,
}

impl Element {
    fn shape(self) -> Option<Shape> {
        match self {
            Self::Bytes => None,
            Self::F8 => Shape::new(1, 0),
            Self::F16 => Shape::new(2, 0),
            // These two have eight exponent bits, which fill the top byte once the sign is rotated out.
            Self::Bf16 => Shape::new(2, 1),
            Self::F32 => Shape::new(4, 1),
            Self::F64 => Shape::new(8, 0),
        }
    }
}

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

/// One thread's coder, with the buffers that it reuses.
#[derive(Default)]
pub struct Codec {
    entropy: Entropy,
    planes: Vec<u8>,
    chunk: Vec<u8>,
    frame: Vec<u8>,
}

impl Codec {
    /// Codes a chunk. The frame is decoded once and compared; if it differs, or is no smaller than
    /// the chunk, the chunk is framed as it is.
    pub fn encode(&mut self, chunk: &[u8], element: Element) -> Result<Vec<u8>, FrameError> {
        if chunk.len() > CHUNK_BYTES_MAX {
            return Err(FrameError::TooLarge(chunk.len()));
        }
        let mut frame = std::mem::take(&mut self.frame);
        let coded = match element.shape().filter(|_| chunk.len() >= PLANES_BYTES_MIN) {
            Some(shape) => self.encode_planes(chunk, shape, &mut frame),
            None => {
                start_frame(&mut frame, ZSTD, chunk);
                self.entropy.code_bytes(chunk, &mut frame)
            }
        };
        if !(coded && frame.len() < chunk.len() && self.unframe(&frame) == Ok(chunk)) {
            start_frame(&mut frame, RAW, chunk);
            frame.extend_from_slice(chunk);
        }
        let exact = frame.clone();
        self.frame = frame;
        Ok(exact)
    }

    /// The chunk in `frame`, only if it has this hash.
    pub fn decode<'a>(&'a mut self, frame: &'a [u8], hash: &Hash) -> Result<&'a [u8], FrameError> {
        let chunk = self.unframe(frame)?;
        if Hash::of(chunk) == *hash { Ok(chunk) } else { Err(FrameError::WrongHash) }
    }

    fn encode_planes(&mut self, chunk: &[u8], shape: Shape, frame: &mut Vec<u8>) -> bool {
        let count = chunk.len() / shape.width();
        let (elements, tail) = chunk.split_at(count * shape.width());
        let planes = sized(&mut self.planes, elements.len());
        shape.split(elements, planes);
        start_frame(frame, PLANES, chunk);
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
        any_shrank
    }

    fn unframe<'a>(&'a mut self, frame: &'a [u8]) -> Result<&'a [u8], FrameError> {
        let mut reader = Reader(frame);
        let codec = reader.byte().ok_or(FrameError::Malformed)?;
        if codec > PLANES {
            return Err(FrameError::UnknownCodec(codec));
        }
        // None of today's codecs takes a base, so the list of base hashes must be empty.
        let size =
            reader.uint().filter(|&size| size <= CHUNK_BYTES_MAX && reader.byte() == Some(0));
        size.and_then(|size| match codec {
            RAW => Some(reader.0).filter(|chunk| chunk.len() == size),
            ZSTD => {
                let chunk = sized(&mut self.chunk, size);
                self.entropy.decode(reader.0, chunk).map(|()| &*chunk)
            }
            _ => self.decode_planes(reader, size),
        })
        .ok_or(FrameError::Malformed)
    }

    fn decode_planes(&mut self, mut reader: Reader<'_>, size: usize) -> Option<&[u8]> {
        let shape = Shape::new(reader.byte()?, reader.byte()?)?;
        let count = Some(size / shape.width()).filter(|&count| count > 0)?;
        let mut planes = Vec::with_capacity(shape.width());
        for room in sized(&mut self.planes, count * shape.width()).chunks_exact_mut(count) {
            let stored = reader.bytes()?;
            planes.push(if stored.len() == count {
                stored
            } else {
                self.entropy.decode(stored, room).map(|()| &*room)?
            });
        }
        let chunk = sized(&mut self.chunk, size);
        let (elements, tail) = chunk.split_at_mut(count * shape.width());
        shape.join(&planes, elements);
        tail.copy_from_slice(reader.take(tail.len())?);
        reader.end().map(|()| &*chunk)
    }
}

fn start_frame(frame: &mut Vec<u8>, codec: u8, chunk: &[u8]) {
    frame.clear();
    frame.push(codec);
    frame.put_count(chunk.len());
    frame.put_count(0);
}

/// The first `length` bytes of a buffer that only grows, so that it is zeroed once.
fn sized(buffer: &mut Vec<u8>, length: usize) -> &mut [u8] {
    if buffer.len() < length {
        buffer.resize(length, 0);
    }
    &mut buffer[..length]
}
