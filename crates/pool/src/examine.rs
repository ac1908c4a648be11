//! Reading a whole pack to find its damage, and putting right what parity can.
//!
//! A repair writes the same bytes under the same key, so it needs no entry. If a tidy has deleted the
//! pack meanwhile, the next one sweeps it again.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use tender_storage::{Bytes, ErrorKind, Stat, Store};

use crate::error::{if_present, if_readable};
use crate::parity::{self, SECTOR_BYTES};
use crate::read::open_frame;
use crate::table::{FramePlace, Table};
use crate::want::Want;
use crate::{Error, Lease, ObjectId, Pool, Result, ShelfId};

#[derive(Default)]
pub(crate) struct Examined {
    /// Each chunk that was asked about, with the cause if it is damaged.
    pub(crate) chunks: Vec<(Want<()>, Option<String>)>,
    /// The keys that were written again, and the failures to do so.
    pub(crate) repaired: Vec<String>,
    pub(crate) problems: Vec<String>,
    /// Whether the pack is now sound, and has sound parity.
    pub(crate) is_protected: bool,
}

/// By shelf, the chunks whose mark is wrong: the ordinal, the place that was read, and whether it was damaged.
#[derive(Default)]
pub(crate) struct WrongMarks(BTreeMap<ShelfId, Vec<(u32, FramePlace, bool)>>);

impl WrongMarks {
    pub(crate) fn note(&mut self, Want { address, slot, .. }: &Want<()>, is_damaged: bool) {
        if slot.damaged != is_damaged {
            self.0.entry(address.shelf).or_default().push((
                address.ordinal,
                slot.place,
                is_damaged,
            ));
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Lease {
    pub(crate) fn record(&self, marks: &WrongMarks) -> Result<()> {
        for (&shelf, marks) in &marks.0 {
            self.revise(shelf, |table| {
                for &(ordinal, place, damaged) in marks {
                    // A chunk that has moved since it was read has a new frame.
                    if let Some(slot) = table.slot_mut(ordinal).filter(|slot| slot.place == place) {
                        slot.damaged = damaged;
                    }
                }
            })?;
        }
        Ok(())
    }
}

/// A pack at its true length.
struct Salvaged {
    bytes: Bytes,
    parity: Option<Bytes>,
    /// Whether the store holds anything other than `bytes`.
    differs: bool,
}

impl Pool {
    /// Whether new packs on a tier get parity. A bucket checks and repairs its own bytes.
    pub fn wants_parity(&self, tier: &str) -> bool {
        let state = self.state();
        let is_folder = match state.tiers.get(tier) {
            Some(place) => place.is_folder(),
            None => self.location().folder().is_some(),
        };
        is_folder || state.parity.contains(tier)
    }

    /// About what this many bytes of new packs take on a tier, with any parity.
    pub fn bytes_with_parity(&self, tier: &str, bytes: u64) -> u64 {
        if bytes > 0 && self.wants_parity(tier) { bytes + parity::size(bytes) } else { bytes }
    }

    /// Whether a pack has parity, and has not been written to since that was made.
    pub(crate) fn is_protected(
        &self,
        store: &dyn Store,
        pack: ObjectId,
        own: Stat,
    ) -> Result<bool> {
        let found = if_present(store.stat(&pack.parity_key()))?;
        Ok(found.is_some_and(|found| {
            found.size == parity::size(own.size) && found.written >= own.written
        }))
    }

    /// The pack as its parity says it should be. `None` if it has no parity, holds pages, or has no
    /// readable table.
    pub(crate) fn repaired_pack(
        &self,
        store: &dyn Store,
        shelf: ShelfId,
        pack: ObjectId,
    ) -> Result<Option<Bytes>> {
        let table = if_readable(self.table(shelf))?.filter(|table| !table.pages);
        let Some(size) = table.and_then(|table| Some(table.packs.get(&pack)?.bytes)) else {
            return Ok(None);
        };
        let Some(parity) = parity_of(store, pack)? else { return Ok(None) };
        Ok(Some(salvage(store, pack, size, Some(parity))?.bytes))
    }

    /// Reads a pack, repairs it and its parity, and reports on the chosen chunks in it.
    pub(crate) fn examine(
        &self,
        table: &Table,
        pack: ObjectId,
        is_chosen: impl Fn(u32) -> bool,
    ) -> Result<Examined> {
        let Some(listed) = table.packs.get(&pack) else { return Ok(Examined::default()) };
        let store = &*self.tier_store(&listed.tier)?;
        let wants_parity = !table.pages && (listed.has_parity || self.wants_parity(&listed.tier));
        let parity = if wants_parity { parity_of(store, pack)? } else { None };
        let Salvaged { bytes, parity, differs } = salvage(store, pack, listed.bytes, parity)?;
        let (mut examined, mut doubtful, mut is_sound) = (Examined::default(), Vec::new(), true);
        for (want, opens) in self.open_all(&bytes, table.wants_in(pack).collect())? {
            is_sound &= opens != Some(false);
            if is_chosen(want.address.ordinal) {
                if opens == Some(true) {
                    examined.chunks.push((want, None))
                } else {
                    doubtful.push(want)
                }
            }
        }
        if is_sound && wants_parity {
            let fresh = parity::encode(std::slice::from_ref(&bytes))?;
            let mut rewrite = |key: String, bytes: Bytes, is_repair: bool| {
                let store = self.own_store(&listed.tier);
                match store.and_then(|store| Ok(store.put(&key, vec![bytes])?)) {
                    Ok(()) => examined.repaired.extend(is_repair.then_some(key)),
                    Err(error) => {
                        examined.problems.push(format!("{key} could not be written again: {error}"))
                    }
                }
            };
            let is_wrong = parity.as_ref() != Some(&fresh);
            if differs {
                rewrite(pack.pack_key(), bytes, true);
            }
            // Parity that is older than its pack makes each writer read the pack.
            let is_current = |own| self.is_protected(store, pack, own);
            if is_wrong
                || !if_present(store.stat(&pack.pack_key()))?.map_or(Ok(false), is_current)?
            {
                rewrite(pack.parity_key(), fresh, is_wrong && listed.has_parity);
            }
            examined.is_protected = examined.problems.is_empty();
        }
        // A read has the last word, since it tries a mirror and follows a chunk that a tidy has moved.
        self.fetch(doubtful, &mut |want, fetched| {
            examined.chunks.push((want, fetched.err()));
            Ok(())
        })?;
        Ok(examined)
    }

    /// Whether each chunk's frame in these bytes is sound. `None` for a delta whose base cannot be read.
    fn open_all(
        &self,
        pack: &[u8],
        mut wants: VecDeque<Want<()>>,
    ) -> Result<Vec<(Want<()>, Option<bool>)>> {
        let mut opened = Vec::with_capacity(wants.len());
        while !wants.is_empty() {
            let (count, bases) =
                if_readable(self.bases_of_first(&wants))?.unwrap_or((1, Default::default()));
            for want in wants.drain(..count) {
                let frame = pack.get(want.slot.place.offset as usize..).unwrap_or_default();
                let opens = bases.of(&want.slot).ok().map(|bases| {
                    self.with_codec(|codec| {
                        open_frame(codec, "", Ok(frame), &want.slot, &bases).is_ok()
                    })
                });
                opened.push((want, opens));
            }
        }
        Ok(opened)
    }
}

fn parity_of(store: &dyn Store, pack: ObjectId) -> Result<Option<Bytes>> {
    Ok(if_readable(if_present(store.get(&pack.parity_key())))?.flatten())
}

fn salvage(
    store: &dyn Store,
    pack: ObjectId,
    size: u64,
    parity: Option<Bytes>,
) -> Result<Salvaged> {
    let mut bytes = Vec::with_capacity(size as usize + SECTOR_BYTES);
    // Reading one extra byte reveals a pack that has grown.
    let is_whole = read_around_faults(store, &pack.pack_key(), 0..size + 1, &mut bytes)?;
    let is_intact = is_whole && bytes.len() as u64 == size;
    bytes.resize(size as usize, 0);
    let is_repaired = parity.as_ref().is_some_and(|parity| parity::repair(&mut bytes, parity));
    Ok(Salvaged { bytes: bytes.into(), parity, differs: is_repaired || !is_intact })
}

/// Appends a range, with zeros for each sector that the disk will not give. Returns whether it gave all.
fn read_around_faults(
    store: &dyn Store,
    key: &str,
    range: Range<u64>,
    bytes: &mut Vec<u8>,
) -> Result<bool> {
    let sectors = (range.end - range.start).div_ceil(SECTOR_BYTES as u64);
    match store.get_range(key, range.clone()) {
        Ok(read) => bytes.extend_from_slice(&read),
        Err(error) if error.kind == ErrorKind::NotFound => {}
        Err(error) if error.kind == ErrorKind::Unreadable => {
            if sectors > 1 {
                let middle = range.start + sectors / 2 * SECTOR_BYTES as u64;
                read_around_faults(store, key, range.start..middle, bytes)?;
                read_around_faults(store, key, middle..range.end, bytes)?;
            } else {
                bytes.resize(range.end as usize, 0);
            }
            return Ok(false);
        }
        Err(error) => return Err(Error::Storage(error)),
    }
    Ok(true)
}
