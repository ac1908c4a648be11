//! Filling in what `torch.save` works out from its tensors' bytes, in an archive that was laid out without them.
//!
//! Each member's CRC follows its data, and is repeated in the directory. The last member is an id,
//! whose second half is a hash of the CRCs before it. All come after the bytes that they depend on,
//! so one pass over the file is enough.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;

use super::{Parsed, Stop, require, zip_directory};
use crate::ReadAt;

const HAS_DESCRIPTOR: u16 = 1 << 3;
const DESCRIPTOR: &[u8] = b"PK\x07\x08";
const ID: &[u8] = b"/.data/serialization_id";
const ID_DIGITS: u64 = 20;

pub struct TorchChecksums {
    /// The ranges of the file that matter to the checksums, in file order and not overlapping.
    parts: VecDeque<(Range<u64>, ChecksumPart)>,
    /// The checksum of every member with any bytes, in order.
    members: Vec<Sum>,
    /// False if the job has turned CRCs off, so that each is zero.
    is_on: bool,
}

enum ChecksumPart {
    Data(usize),
    Crc(usize),
    /// The digits in the last of these members, which are a hash of the others.
    Id(Range<usize>),
}

#[derive(Default)]
struct Sum {
    crc: crc32fast::Hasher,
    start: Vec<u8>,
}

impl TorchChecksums {
    /// Plans the checksums of the archives that end at these offsets, in ascending order.
    pub fn of(file: &dyn ReadAt, ends: &[u64], is_on: bool) -> io::Result<Self> {
        let mut sums = Self { parts: VecDeque::new(), members: Vec::new(), is_on };
        match ends.iter().try_for_each(|&end| sums.plan(file, end)) {
            Ok(()) => Ok(sums),
            Err(Stop::Io(error)) => Err(error),
            Err(Stop::Malformed) => Err(io::Error::other("it is no archive of PyTorch's")),
        }
    }

    fn plan(&mut self, file: &dyn ReadAt, end: u64) -> Parsed<()> {
        let (first, mut entries) = (self.members.len(), Vec::new());
        for member in
            zip_directory::archive_ending_at(file, end)?.members.iter().filter(|one| one.size > 0)
        {
            require(member.flags & HAS_DESCRIPTOR != 0)?;
            let (Range { start, end }, index) = (member.range(file)?, self.members.len());
            if member.name.ends_with(ID) && member.size == 2 * ID_DIGITS {
                self.parts.push_back((start..end - ID_DIGITS, ChecksumPart::Data(index)));
                self.parts.push_back((end - ID_DIGITS..end, ChecksumPart::Id(first..index)));
            } else {
                self.parts.push_back((start..end, ChecksumPart::Data(index)));
            }
            self.parts.push_back((end + 4..end + 8, ChecksumPart::Crc(index)));
            entries.push((
                member.entry_offset + 16..member.entry_offset + 20,
                ChecksumPart::Crc(index),
            ));
            self.members.push(Sum::default());
        }
        self.parts.extend(entries);
        Ok(())
    }

    /// Fills in the checksums in a block. It must be given every byte of the file, in order.
    pub fn fill(&mut self, offset: u64, block: &mut [u8]) {
        let end = offset + block.len() as u64;
        while let Some((range, part)) = self.parts.front().filter(|(range, _)| range.start < end) {
            let (from, to) = (range.start.max(offset), range.end.min(end));
            let bytes = block.get_mut((from - offset) as usize..to.saturating_sub(offset) as usize);
            let (bytes, passed) = (bytes.unwrap_or_default(), (from - range.start) as usize);
            let mut set = |value: &[u8]| {
                bytes.iter_mut().zip(value.iter().skip(passed)).for_each(|(to, from)| *to = *from)
            };
            let summed = match part {
                ChecksumPart::Data(index) => Some(*index),
                ChecksumPart::Crc(index) => {
                    set(&self.crc(*index).to_le_bytes());
                    None
                }
                ChecksumPart::Id(others) => {
                    set(format!("{:020}", self.id(others.clone())).as_bytes());
                    Some(others.end)
                }
            };
            if let Some(Sum { crc, start }) = summed.map(|index| &mut self.members[index]) {
                start.extend(bytes.iter().take(8 - start.len()));
                crc.update(bytes);
            }
            if range.end > end {
                return;
            }
            self.parts.pop_front();
        }
    }

    fn crc(&self, index: usize) -> u32 {
        if self.is_on { self.members[index].crc.clone().finalize() } else { 0 }
    }

    /// The hash of these members' CRCs. PyTorch takes a CRC from any write that begins as a
    /// descriptor does, even a tensor's.
    fn id(&self, members: Range<usize>) -> u64 {
        let crcs = members.flat_map(|index| {
            let lookalike = self.members[index].start.strip_prefix(DESCRIPTOR);
            let lookalike = lookalike.and_then(|rest| rest.try_into().ok()).map(u32::from_le_bytes);
            lookalike.into_iter().chain([self.crc(index)])
        });
        crcs.fold(0, |hash: u64, crc| {
            hash ^ (u64::from(crc) + 0x9e37_79b9).wrapping_add(hash << 6).wrapping_add(hash >> 2)
        })
    }
}
