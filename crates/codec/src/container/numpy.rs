//! NumPy's `.npy`: a header written as a Python literal, then one array.

use std::ops::Range;

use super::{Parsed, Tensor, read, read_uint, require, sure};
use crate::{Element, ReadAt};

const HEADER_BYTES_MAX: u64 = 1 << 20;

/// The array in the `.npy` file that occupies `within`.
pub(super) fn tensor(file: &dyn ReadAt, within: Range<u64>) -> Parsed<Tensor> {
    let length_width = match read(file, within.start, 7)?.as_slice() {
        b"\x93NUMPY\x01" => 2,
        other => require(other.starts_with(b"\x93NUMPY")).map(|()| 4)?,
    };
    let header_start = within.start + 8 + length_width as u64;
    let header_length = read_uint(file, within.start + 8, length_width)?;
    require(header_length <= HEADER_BYTES_MAX.min(within.end - within.start))?;
    let header = read(file, header_start, header_length)?;
    let header = String::from_utf8_lossy(&header);
    let element = match between(&header, "'descr': '", '\'') {
        Some("<f2") => Element::F16,
        Some("<f4") => Element::F32,
        Some("<f8") => Element::F64,
        Some("|i1" | "|u1" | "|b1") => Element::I8,
        Some("<i2" | "<u2") => Element::I16,
        Some("<i4" | "<u4") => Element::I32,
        Some("<i8" | "<u8") => Element::I64,
        _ => Element::Bytes,
    };
    let width = if element == Element::Bytes { 0 } else { element.width() as u64 };
    let mut sizes = sure(between(&header, "'shape': (", ')'))?
        .split(',')
        .map(str::trim)
        .filter(|size| !size.is_empty());
    let bytes =
        sure(sizes.try_fold(width, |bytes: u64, size| bytes.checked_mul(size.parse().ok()?)))?;
    let start = header_start + header_length;
    require(start.saturating_add(bytes) <= within.end)?;
    Ok(Tensor { range: start..within.end, element })
}

fn between<'a>(text: &'a str, opening: &str, closing: char) -> Option<&'a str> {
    Some(text.split_once(opening)?.1.split_once(closing)?.0)
}
