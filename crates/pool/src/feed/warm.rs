//! `warm`: filling the cache with a version, for as long as there is room.

use super::Feed;
use crate::cache::Cell;
use crate::ids::Address;
use crate::transfer::STREAM_BYTES;
use crate::{Error, Progress, Result};

/// What `warm` did, in decoded bytes. A chunk that several files share counts once.
#[derive(Debug, Default)]
pub struct Warmed {
    pub cached_bytes: u64,
    pub uncached_bytes: u64,
}

impl Feed {
    /// Fills the cache with the version. Chunks that are already there are checked, and fetched
    /// again if they are damaged.
    pub fn warm(&self, progress: &Progress) -> Result<Warmed> {
        let (reader, version) = (self.reader(), self.version());
        // Reading the manifest and the tables caches them. Bases are left out, since chunks are cached decoded.
        let (chunks, mut order) = (self.chunks_of_files()?, Vec::new());
        let firsts = chunks.shelves().filter_map(|(shelf, own)| Some((shelf, own.first()?.start)));
        let first_cell = |(shelf, ordinal)| reader.cell_of(Address { shelf, ordinal });
        for first in reader.naming(version, b"", reader.transfers().map(firsts, first_cell))? {
            order.extend(std::iter::successors(Some(first), |cell| cell.next(&chunks)));
        }
        let bytes_of = |cell: &Cell| {
            cell.wants(&chunks).iter().map(|want| u64::from(want.slot.size)).sum::<u64>()
        };
        progress.start(order.iter().map(bytes_of).sum());
        let fill = |cell: Cell| {
            let mut damage = None;
            let is_cached = reader.fill(&cell, cell.wants(&chunks), &mut |want, chunk| {
                damage = damage.take().or(chunk.err());
                progress.advance(want.slot.size.into())
            })?;
            Ok((bytes_of(&cell), is_cached, damage))
        };
        let (mut warmed, mut damage) = (Warmed::default(), None);
        reader.transfers().each_holding(STREAM_BYTES).in_any_order().run(
            order.into_iter().map(Ok),
            fill,
            |(bytes, is_cached, cause)| {
                *if is_cached { &mut warmed.cached_bytes } else { &mut warmed.uncached_bytes } +=
                    bytes;
                damage = damage.take().or(cause);
                Ok(())
            },
        )?;
        let named = |cause| {
            format!("{version} is damaged: {cause}; `tender verify --deep` names the files")
        };
        damage.map_or(Ok(warmed), |cause| Err(Error::Damaged(named(cause))))
    }
}
