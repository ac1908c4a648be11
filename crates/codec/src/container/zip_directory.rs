//! A zip archive's directory, which says where its members are.

use std::ops::Range;

use super::{Parsed, TENSORS_MAX, read, require, span, sure};
use crate::ReadAt;
use crate::wire::WireReader;

const END_BYTES: u64 = 22;
const LOCATOR_BYTES: u64 = 20;
const END64_BYTES: u64 = 56;
const LOCAL_HEADER_BYTES: u64 = 30;
const IN_ZIP64_FIELD: u64 = 0xffff_ffff;

/// An uncompressed member of an archive.
pub(super) struct ZipMember {
    pub(super) name: Vec<u8>,
    pub(super) header_offset: u64,
    pub(super) size: u64,
    pub(super) flags: u16,
    pub(super) crc: u32,
    /// Where the member's record in the directory begins.
    pub(super) entry_offset: u64,
    /// Set where a read of each header would be a request, and PyTorch wrote the archive.
    pub(super) is_aligned: bool,
}

pub(super) struct Archive {
    /// The range from the archive's first byte to its directory.
    pub(super) body: Range<u64>,
    pub(super) members: Vec<ZipMember>,
    pub(super) has_compressed: bool,
}

impl ZipMember {
    pub(super) fn range(&self, file: &dyn ReadAt) -> Parsed<Range<u64>> {
        if self.is_aligned {
            return self.aligned_range();
        }
        let header = read(file, self.header_offset, LOCAL_HEADER_BYTES)?;
        require(header.starts_with(b"PK\x03\x04"))?;
        let variable = field(&header, 26, 2)? + field(&header, 28, 2)?;
        span(self.header_offset + LOCAL_HEADER_BYTES + variable, self.size)
    }

    /// The member's range, found without a read if PyTorch wrote it. PyTorch pads each header, with
    /// a field of its own, to 64 bytes.
    fn aligned_range(&self) -> Parsed<Range<u64>> {
        let wide = |number: u64, bytes: u64| if number >= IN_ZIP64_FIELD { bytes } else { 0 };
        let zip64 = wide(self.size.max(self.header_offset), 4)
            + wide(self.size, 16)
            + wide(self.header_offset, 8);
        let header = LOCAL_HEADER_BYTES + self.name.len() as u64 + 4 + zip64;
        span((self.header_offset + header).next_multiple_of(64), self.size)
    }
}

/// The archive whose last byte is before `end`.
pub(super) fn archive_ending_at(file: &dyn ReadAt, end: u64) -> Parsed<Archive> {
    let mut directory_end = sure(end.checked_sub(END_BYTES))?;
    let record = read(file, directory_end, END_BYTES)?;
    require(record.starts_with(b"PK\x05\x06"))?;
    let (mut size, mut offset) = (field(&record, 12, 4)?, field(&record, 16, 4)?);
    if let Some(start) = directory_end.checked_sub(END64_BYTES + LOCATOR_BYTES) {
        let record = read(file, start, END64_BYTES + LOCATOR_BYTES)?;
        if record.starts_with(b"PK\x06\x06")
            && record[END64_BYTES as usize..].starts_with(b"PK\x06\x07")
        {
            (size, offset, directory_end) = (field(&record, 40, 8)?, field(&record, 48, 8)?, start);
        }
    }
    let directory_start = sure(directory_end.checked_sub(size))?;
    let archive_start = sure(directory_start.checked_sub(offset))?;
    let directory = read(file, directory_start, size)?;
    let mut reader = WireReader(&directory);
    let (mut members, mut has_compressed) = (Vec::new(), false);
    while reader.end().is_none() {
        let entry_offset = directory_end - reader.0.len() as u64;
        if let Some(mut member) = next_member(&mut reader, entry_offset)? {
            require(member.header_offset < offset && members.len() < TENSORS_MAX)?;
            member.header_offset += archive_start;
            members.push(member);
        } else {
            has_compressed = true;
        }
    }
    if let Some(first) = members.first().filter(|first| first.name.ends_with(b"/data.pkl"))
        && file.is_far()
        && archive_start == 0
        && first.aligned_range()? == first.range(file)?
    {
        members.iter_mut().for_each(|member| member.is_aligned = true);
    }
    // Members that overlap could have the same bytes parsed again and again.
    let claimed = members.iter().fold(0u64, |sum, member| sum.saturating_add(member.size));
    require(claimed <= offset).map(|()| Archive {
        body: archive_start..directory_start,
        members,
        has_compressed,
    })
}

/// Reads one directory record. `None` for a compressed member.
fn next_member(reader: &mut WireReader<'_>, entry_offset: u64) -> Parsed<Option<ZipMember>> {
    let record = sure(reader.take(46))?;
    require(record.starts_with(b"PK\x01\x02"))?;
    let mut variable = |at| sure(reader.take(field(record, at, 2)? as usize));
    let (name, extra, _comment) = (variable(28)?, variable(30)?, variable(32)?);
    let mut wide = WireReader(zip64_field(extra).unwrap_or_default());
    let mut widened = |at| match field(record, at, 4)? {
        IN_ZIP64_FIELD => sure(wide.fixed(8)),
        value => Ok(value),
    };
    let (size, _stored_size, header_offset) = (widened(24)?, widened(20)?, widened(42)?);
    let (flags, crc) = (field(record, 8, 2)? as u16, field(record, 16, 4)? as u32);
    Ok((field(record, 10, 2)? == 0).then(|| ZipMember {
        name: name.to_vec(),
        header_offset,
        size,
        flags,
        crc,
        entry_offset,
        is_aligned: false,
    }))
}

fn zip64_field(extra: &[u8]) -> Option<&[u8]> {
    let mut reader = WireReader(extra);
    loop {
        let (id, length) = (reader.fixed(2)?, reader.fixed(2)?);
        let value = reader.take(length as usize)?;
        if id == 1 {
            return Some(value);
        }
    }
}

fn field(record: &[u8], at: usize, width: usize) -> Parsed<u64> {
    sure(record.get(at..).and_then(|bytes| WireReader(bytes).fixed(width)))
}
