//! A shelf's table: the hash of each chunk, and where its frame is.
//!
//! A shelf is a numbered row of chunks that one writer stored. Manifests name chunks by shelf and
//! ordinal, and only the table knows packs. So compacting, moving or healing writes a new table and
//! no manifest, and the journal holds one record for up to 32,768 chunks.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use tender_codec::wire::{WireReader, WireWriter};
use tender_codec::{BASES_MAX, CHUNK_BYTES_MAX, Hash, MARKS_MAX};

use crate::chunk_set::Stretch;
use crate::ids::Address;
use crate::{HOME_TIER, MetaRef, ObjectId, Ordinals, PackSpan, Shelf, ShelfId, parity};

const MAGIC: &[u8; 8] = b"TNDRTABL";
const SLOTS_MAX: usize = 1 << 20;

const DROPPED: u8 = 0;
const HELD: u8 = 1;
const DAMAGED: u8 = 2;

/// Where a frame is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct FramePlace {
    pub(crate) pack: ObjectId,
    pub(crate) offset: u32,
    pub(crate) length: u32,
}

impl FramePlace {
    pub(crate) fn range(self) -> Range<u64> {
        self.offset.into()..u64::from(self.offset) + u64::from(self.length)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Slot {
    pub(crate) hash: Hash,
    pub(crate) size: u32,
    pub(crate) place: FramePlace,
    /// Set by whoever finds the chunk damaged. No new version may rely on the chunk until it is
    /// healed.
    pub(crate) damaged: bool,
    pub(crate) kin: Kin,
}

impl Slot {
    pub(crate) fn is_delta(&self) -> bool {
        !self.kin.bases().is_empty()
    }

    /// Appends the slot's bytes. `pack` is its pack's index in the table's list.
    fn write(&self, pack: usize, out: &mut Vec<u8>) {
        out.push(if self.damaged { DAMAGED } else { HELD });
        out.extend(self.hash.0);
        out.put_uint(self.size);
        out.put_count(pack);
        out.put_uint(self.place.offset);
        out.put_uint(self.place.length);
        out.put_count(self.kin.bases().len());
        self.kin.bases().iter().for_each(|base| base.write(out));
        out.put_count(self.kin.marks().len());
        out.extend(self.kin.marks().iter().flat_map(|mark| mark.to_le_bytes()));
    }

    /// What dropping the slot takes off its table, to within a byte.
    pub(crate) fn table_bytes(&self) -> u64 {
        let mut written = Vec::with_capacity(128);
        self.write(0, &mut written);
        written.len() as u64 - 1
    }
}

/// What ties a chunk to others. Many have nothing, so it takes one word.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Kin(Option<Arc<(Vec<Address>, Vec<u32>)>>);

impl Kin {
    pub(crate) fn new(bases: Vec<Address>, marks: Vec<u32>) -> Self {
        Self((bases.len() + marks.len() > 0).then(|| Arc::new((bases, marks))))
    }

    /// The chunks that this chunk's frame is coded against. They have none themselves.
    pub(crate) fn bases(&self) -> &[Address] {
        self.0.as_ref().map_or(&[], |kin| &kin.0)
    }

    /// Hashes of a few of the chunk's bytes, by which a chunk that resembles it finds it.
    pub(crate) fn marks(&self) -> &[u32] {
        self.0.as_ref().map_or(&[], |kin| &kin.1)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Pack {
    pub(crate) tier: String,
    pub(crate) bytes: u64,
    /// Whether the pack has parity. The shelf's record says this, and the stored table does not.
    pub(crate) has_parity: bool,
}

impl Pack {
    pub(crate) fn stored_bytes(&self) -> u64 {
        self.bytes + if self.has_parity { parity::size(self.bytes) } else { 0 }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Table {
    pub(crate) shelf: ShelfId,
    /// See [`Shelf::pages`].
    pub(crate) pages: bool,
    /// Every pack that a slot names.
    pub(crate) packs: BTreeMap<ObjectId, Pack>,
    /// The slots by ordinal. `None` where a chunk was dropped. An ordinal is never used again.
    pub(crate) slots: Vec<Option<Slot>>,
}

impl Table {
    pub(crate) fn new(shelf: ShelfId) -> Self {
        Self { shelf, pages: false, packs: BTreeMap::new(), slots: Vec::new() }
    }

    pub(crate) fn slot(&self, ordinal: u32) -> Option<&Slot> {
        self.slots.get(ordinal as usize)?.as_ref()
    }

    pub(crate) fn slot_mut(&mut self, ordinal: u32) -> Option<&mut Slot> {
        self.slots.get_mut(ordinal as usize)?.as_mut()
    }

    pub(crate) fn held(&self) -> impl Iterator<Item = (Address, &Slot)> {
        (0..).zip(&self.slots).filter_map(|(ordinal, slot)| {
            Some((Address { shelf: self.shelf, ordinal }, slot.as_ref()?))
        })
    }

    pub(crate) fn tier_of(&self, slot: &Slot) -> &str {
        self.packs.get(&slot.place.pack).map_or(HOME_TIER, |pack| &pack.tier)
    }

    pub(crate) fn bases_of(&self, ordinals: &Ordinals) -> impl Iterator<Item = Stretch> {
        let slots = ordinals.iter().cloned().flatten().filter_map(|ordinal| self.slot(ordinal));
        slots.flat_map(|slot| slot.kin.bases()).copied().map(Stretch::of)
    }

    /// The packs that hold any of these chunks.
    pub(crate) fn packs_with(
        &self,
        ordinals: &Ordinals,
    ) -> impl Iterator<Item = (ObjectId, &Pack)> {
        let wanted = self.held().filter(|(address, _)| ordinals.contains(&address.ordinal));
        let ids: BTreeSet<_> = wanted.map(|(_, slot)| slot.place.pack).collect();
        ids.into_iter().filter_map(|id| Some((id, self.packs.get(&id)?)))
    }

    /// Adds a chunk whose frame is the last so far in a new pack.
    pub(crate) fn push(&mut self, slot: Slot) -> Address {
        self.extend_pack(slot.place);
        self.slots.push(Some(slot));
        Address { shelf: self.shelf, ordinal: self.slots.len() as u32 - 1 }
    }

    /// Points a held chunk at a fresh frame, which is the last so far in a new pack.
    pub(crate) fn relocate(&mut self, ordinal: u32, place: FramePlace) {
        self.extend_pack(place);
        if let Some(slot) = self.slot_mut(ordinal) {
            (slot.place, slot.damaged) = (place, false);
        }
    }

    /// Points a held chunk at a fresh frame that needs no base.
    pub(crate) fn heal(&mut self, ordinal: u32, place: FramePlace) {
        self.relocate(ordinal, place);
        if let Some(slot) = self.slot_mut(ordinal).filter(|slot| slot.is_delta()) {
            slot.kin = Kin::default();
        }
    }

    fn extend_pack(&mut self, place: FramePlace) {
        self.packs
            .entry(place.pack)
            .or_insert_with(|| Pack { tier: HOME_TIER.into(), bytes: 0, has_parity: false })
            .bytes = place.range().end;
    }

    pub(crate) fn forget_unused_packs(&mut self) {
        let used: BTreeSet<_> = self.held().map(|(_, slot)| slot.place.pack).collect();
        self.packs.retain(|pack, _| used.contains(pack));
    }

    /// Takes from the journal's record which packs have parity.
    pub(crate) fn described_by(mut self, shelf: &Shelf) -> Self {
        for span in shelf.packs.iter().filter(|span| span.has_parity) {
            let packs = self.packs.range_mut(span.first..);
            let own = packs.take_while(|(id, _)| span.positions().contains(&id.position()));
            own.for_each(|(_, pack)| pack.has_parity = true);
        }
        self
    }

    /// The journal's record of the shelf, once this table is stored at `pointer`.
    pub(crate) fn record(&self, pointer: MetaRef) -> Shelf {
        let mut packs = Vec::<PackSpan>::new();
        for (&id, pack @ &Pack { ref tier, has_parity, .. }) in &self.packs {
            let bytes = pack.stored_bytes();
            match packs.last_mut() {
                Some(span)
                    if span.positions().end == id.position()
                        && (&span.tier, span.has_parity) == (tier, has_parity) =>
                {
                    span.count += 1;
                    span.bytes += bytes;
                }
                _ => packs.push(PackSpan {
                    tier: tier.clone(),
                    first: id,
                    count: 1,
                    bytes,
                    has_parity,
                }),
            }
        }
        Shelf {
            id: self.shelf,
            pages: self.pages,
            table: pointer,
            slots: self.slots.len() as u32,
            held: self.held().count() as u32,
            damaged: self.held().filter(|(_, slot)| slot.damaged).count() as u32,
            deltas: self.held().filter(|(_, slot)| slot.is_delta()).count() as u32,
            packs,
        }
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut out = MAGIC.to_vec();
        self.shelf.0.write(&mut out);
        out.push(self.pages.into());
        out.put_count(self.packs.len());
        for (id, pack) in &self.packs {
            id.write(&mut out);
            out.put_bytes(pack.tier.as_bytes());
            out.put_uint(pack.bytes);
        }
        let ids: Vec<_> = self.packs.keys().collect();
        out.put_count(self.slots.len());
        for slot in &self.slots {
            match slot {
                Some(slot) => {
                    slot.write(ids.partition_point(|&&id| id < slot.place.pack), &mut out)
                }
                None => out.push(DROPPED),
            }
        }
        out
    }

    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        let mut reader = WireReader(bytes.strip_prefix(MAGIC)?);
        let mut table = Self::new(ShelfId(ObjectId::read(&mut reader)?));
        table.pages = reader.byte()?.try_into().ok()?;
        let packs = reader.list(SLOTS_MAX, |reader| {
            let id = ObjectId::read(reader)?;
            let tier = String::from_utf8(reader.bytes()?.into()).ok()?;
            Some((id, Pack { tier, bytes: reader.uint::<u32>()?.into(), has_parity: false }))
        })?;

        table.slots = reader.list(SLOTS_MAX, |reader| {
            let damaged = match reader.byte()? {
                DROPPED => return Some(None),
                state @ (HELD | DAMAGED) => state == DAMAGED,
                _ => return None,
            };
            let hash = Hash(reader.array()?);
            let size = reader.uint().filter(|&size: &u32| size as usize <= CHUNK_BYTES_MAX)?;
            let (id, pack) = packs.get(reader.uint::<usize>()?)?;
            let place = FramePlace { pack: *id, offset: reader.uint()?, length: reader.uint()? };
            let bases = reader.list(BASES_MAX, Address::read)?;
            let marks = reader.list(MARKS_MAX, |reader| reader.array().map(u32::from_le_bytes))?;
            let sound = (1..=2 * CHUNK_BYTES_MAX).contains(&(place.length as usize))
                && place.range().end <= pack.bytes;
            sound.then_some(Some(Slot { hash, size, place, damaged, kin: Kin::new(bases, marks) }))
        })?;
        reader.end().filter(|()| packs.is_sorted_by(|a, b| a.0 < b.0))?;
        table.packs = packs.into_iter().collect();
        Some(table)
    }
}
