//! GGUF versions 2 and 3: typed metadata, a list of tensors, then their aligned data.

use super::{HEADER_BYTES_MAX, Parsed, Stop, TENSORS_MAX, Tensor, read, require, span, sure};
use crate::wire::WireReader;
use crate::{Element, ReadAt};

const STRING: u64 = 8;
const ARRAY: u64 = 9;
const ARRAY_DEPTH_MAX: u32 = 8;
const DIMENSIONS_MAX: u64 = 8;
const DEFAULT_ALIGNMENT: u64 = 32;

pub(super) fn tensors(file: &dyn ReadAt) -> Parsed<Vec<Tensor>> {
    // The header does not state its length, so read more of the file until it parses.
    let most = file.size().min(HEADER_BYTES_MAX);
    let mut length = most.min(1 << 20);
    loop {
        let header = read(file, 0, length)?;
        require(matches!(header.get(4..8), Some([2 | 3, 0, 0, 0])))?;
        match parse_header(&header) {
            Some((data_start, described)) => return place(described, data_start, file.size()),
            None if length < most => length = most.min(length * 16),
            None => return Err(Stop::Malformed),
        }
    }
}

struct GgufTensor {
    offset: u64,
    element: Element,
    /// The tensor's size. Unknown for quantised types, which run up to the next tensor.
    bytes: Option<u64>,
}

fn parse_header(header: &[u8]) -> Option<(u64, Vec<GgufTensor>)> {
    let mut reader = WireReader(header.get(8..)?);
    let tensor_count = reader.fixed(8).filter(|&count| count <= TENSORS_MAX as u64)?;
    let mut alignment = DEFAULT_ALIGNMENT;
    for _ in 0..reader.fixed(8)? {
        let (key, kind) = (string(&mut reader)?, reader.fixed(4)?);
        if key == b"general.alignment" {
            alignment = reader.clone().fixed(4)?;
        }
        skip_value(&mut reader, kind, 0)?;
    }
    let described = (0..tensor_count).map(|_| describe(&mut reader)).collect::<Option<_>>()?;
    Some((((header.len() - reader.0.len()) as u64).checked_next_multiple_of(alignment)?, described))
}

fn describe(reader: &mut WireReader<'_>) -> Option<GgufTensor> {
    string(reader)?;
    let dimensions = reader.fixed(4).filter(|&count| count <= DIMENSIONS_MAX)?;
    let count = (0..dimensions).try_fold(1u64, |count, _| count.checked_mul(reader.fixed(8)?))?;
    let element = element_of(reader.fixed(4)?);
    let width = (element.code() != 0).then_some(element.width() as u64);
    Some(GgufTensor {
        offset: reader.fixed(8)?,
        element,
        bytes: width.map(|width| count.saturating_mul(width)),
    })
}

/// The element type for one of ggml's type numbers.
fn element_of(kind: u64) -> Element {
    match kind {
        0 => Element::F32,
        1 => Element::F16,
        24 => Element::I8,
        25 => Element::I16,
        26 => Element::I32,
        27 => Element::I64,
        28 => Element::F64,
        30 => Element::Bf16,
        2 | 20 => Element::Block(18), // Q4_0, IQ4_NL
        3 => Element::Block(20),      // Q4_1
        6 => Element::Block(22),      // Q5_0
        7 => Element::Block(24),      // Q5_1
        8 => Element::Block(34),      // Q8_0
        10 => Element::Block(84),     // Q2_K
        11 => Element::Block(110),    // Q3_K
        12 => Element::Block(144),    // Q4_K
        13 => Element::Block(176),    // Q5_K
        14 => Element::Block(210),    // Q6_K
        23 => Element::Block(136),    // IQ4_XS
        39 => Element::Block(17),     // MXFP4
        _ => Element::Bytes,
    }
}

fn place(mut described: Vec<GgufTensor>, data_start: u64, file_size: u64) -> Parsed<Vec<Tensor>> {
    described.sort_by_key(|tensor| std::cmp::Reverse(tensor.offset));
    let mut next_start = file_size;
    let placed = described.into_iter().map(|GgufTensor { offset, element, bytes }| {
        let start = sure(data_start.checked_add(offset))?;
        let range = bytes.map_or(Ok(start..next_start), |bytes| span(start, bytes))?;
        next_start = start;
        Ok(Tensor { range, element })
    });
    placed.collect()
}

fn string<'a>(reader: &mut WireReader<'a>) -> Option<&'a [u8]> {
    let length = reader.fixed(8)?;
    reader.take(length.try_into().ok()?)
}

fn skip_value(reader: &mut WireReader<'_>, kind: u64, depth: u32) -> Option<()> {
    match kind {
        0 | 1 | 7 => reader.take(1),
        2 | 3 => reader.take(2),
        4..=6 => reader.take(4),
        10..=12 => reader.take(8),
        STRING => string(reader),
        ARRAY if depth < ARRAY_DEPTH_MAX => {
            let kind = reader.fixed(4)?;
            return (0..reader.fixed(8)?).try_for_each(|_| skip_value(reader, kind, depth + 1));
        }
        _ => None,
    }
    .map(drop)
}
