//! Checking tables and packs, and recording which chunks are damaged.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rangemap::RangeMap;
use tender_storage::{Bytes, ErrorKind};

use super::Verification;
use crate::error::{catch_damage, if_present};
use crate::examine::{Examined, WrongMarks};
use crate::ids::{Address, MIRROR, OBJECTS};
use crate::read::open_frame;
use crate::table::{Slot, Table};
use crate::transfer::STREAM_BYTES;
use crate::{ChunkSet, ObjectId, Ordinals, PackSpan, Pool, Progress, Result, Shelf, ShelfId};

/// Each damaged chunk, with the cause.
pub(super) type Damage = BTreeMap<Address, Arc<str>>;

impl Pool {
    pub(super) fn verify_shelves(
        &self,
        needed: &ChunkSet,
        deep: bool,
        progress: &Progress,
        found: &mut Verification,
    ) -> Result<Damage> {
        let state = self.state();
        let shelves: Vec<_> = needed
            .shelves()
            .filter_map(|(id, ordinals)| Some((&**state.shelves.get(&id)?, ordinals)))
            .collect();
        let copies = |&(shelf, _): &(&Shelf, _)| {
            let mut found = Verification::default();
            self.verify_copies(&shelf.table, &mut found)?;
            self.verify_page_packs(shelf, &mut found).map(|()| found)
        };
        self.transfers().map(&shelves, copies)?.into_iter().for_each(|more| found.absorb(more));

        let (mut to_read, suspects) = (shelves, self.suspects()?);
        if !deep {
            let listed = self.listed_pack_bytes(to_read.iter().map(|(shelf, _)| *shelf))?;
            let is_short = |shelf: &Shelf| {
                listed.get(&shelf.id) != Some(&shelf.packs.iter().map(|span| span.bytes).sum())
            };
            let has_suspect = |span: &PackSpan| {
                let next = suspects.range(span.first..).next();
                next.is_some_and(|pack| span.positions().contains(&pack.position()))
            };
            to_read.retain(|(shelf, _)| {
                shelf.damaged > 0 || is_short(shelf) || shelf.packs.iter().any(has_suspect)
            });
        }
        progress
            .start(to_read.iter().flat_map(|(shelf, _)| &shelf.packs).map(|span| span.bytes).sum());
        let (damage, marks, settled) = self.read_shelves(&to_read, &suspects, progress, found)?;
        match self.record(&marks) {
            Ok(()) => settled.into_iter().for_each(|pack| self.clear_suspect(pack)),
            Err(error) => found.problems.push(format!(
                "what was found could not be recorded, so a later `put` may not heal it: {error}"
            )),
        }
        Ok(damage)
    }

    /// Repairs either copy of a pack of manifest pages from the other.
    fn verify_page_packs(&self, shelf: &Shelf, found: &mut Verification) -> Result<()> {
        let table = shelf.pages.then(|| catch_damage(self.table(shelf.id))).transpose()?;
        let Some(Ok(table)) = table else { return Ok(()) };
        for &pack in table.packs.keys() {
            let is_sound = |bytes: &Bytes| {
                let mut slots =
                    table.held().map(|(_, slot)| slot).filter(|slot| slot.place.pack == pack);
                let from =
                    |slot: &Slot| Ok(bytes.get(slot.place.offset as usize..).unwrap_or_default());
                self.with_codec(|codec| {
                    slots.all(|slot| open_frame(codec, "", from(slot), slot, &[]).is_ok())
                })
            };
            let read = |key: &str| Ok(if_present(self.store().get(key))?.filter(is_sound));
            self.repair_twin(pack, [pack.pack_key(), pack.pack_key() + MIRROR], read, found)?;
        }
        Ok(())
    }

    /// For each shelf, the total size of those of its packs that a listing shows.
    fn listed_pack_bytes<'a>(
        &self,
        shelves: impl Iterator<Item = &'a Shelf>,
    ) -> Result<BTreeMap<ShelfId, u64>> {
        let spans = shelves.flat_map(|shelf| {
            shelf
                .packs
                .iter()
                .map(|span| (span.positions(), (shelf.id, span.tier.as_str(), span.has_parity)))
        });
        let owners: RangeMap<_, _> = spans.filter(|(positions, _)| !positions.is_empty()).collect();
        let mut listed = BTreeMap::new();
        for tier in BTreeSet::from_iter(owners.iter().map(|(_, (_, tier, _))| *tier)) {
            self.tier_store(tier)?.list(OBJECTS, "", &mut |object| {
                if let Some(pack) = ObjectId::of_key(&object.key)
                    && let Some(&(shelf, own, has_parity)) = owners.get(&pack.position())
                    && own == tier
                    && pack.is_stored_at(&object.key, has_parity)
                {
                    *listed.entry(shelf).or_default() += object.size;
                }
            })?;
        }
        Ok(listed)
    }

    /// Reads the chosen chunks. Returns their damage, the wrong marks, and the suspect packs that
    /// need no note any more.
    fn read_shelves(
        &self,
        shelves: &[(&Shelf, &Ordinals)],
        suspects: &BTreeSet<ObjectId>,
        progress: &Progress,
        found: &mut Verification,
    ) -> Result<(Damage, WrongMarks, Vec<ObjectId>)> {
        let packs =
            shelves.iter().flat_map(|&(shelf, needed)| match catch_damage(self.table(shelf.id)) {
                Ok(Ok(table)) => Vec::from_iter(
                    table.packs_with(needed).map(|(pack, _)| Ok((table.clone(), pack, needed))),
                ),
                // The files that need the table will say that it is lost.
                Ok(Err(_)) => Vec::new(),
                Err(error) => vec![Err(error)],
            });
        let read = |(table, pack, needed): (Arc<Table>, ObjectId, &Ordinals)| {
            let is_chosen = |ordinal| needed.contains(&ordinal) || suspects.contains(&pack);
            let wants =
                Vec::from_iter(table.wants_in(pack).filter(|want| is_chosen(want.address.ordinal)));
            let bytes: u64 = wants.iter().map(|want| u64::from(want.slot.place.length)).sum();
            let mut examined = Examined::default();
            let read = if table.packs.get(&pack).is_some_and(|pack| pack.has_parity)
                || suspects.contains(&pack)
            {
                self.examine(&table, pack, is_chosen).map(|whole| examined = whole)
            } else {
                self.plan_requests(wants, || usize::MAX).try_for_each(|wants| {
                    self.fetch(wants, &mut |want, fetched| {
                        examined.chunks.push((want, fetched.err()));
                        Ok(())
                    })
                })
            };
            match read {
                Err(error) if error.storage_kind() != Some(ErrorKind::Archived) => Err(error),
                _ => Ok((pack, bytes, examined)),
            }
        };
        let (mut damage, mut marks, mut settled) =
            (Damage::new(), WrongMarks::default(), Vec::new());
        // A pack that has parity is read whole, and any other as it arrives.
        let weight = |(table, pack, _): &(Arc<Table>, ObjectId, _)| {
            let whole =
                table.packs.get(pack).filter(|pack| pack.has_parity).map_or(0, |pack| pack.bytes);
            3 * STREAM_BYTES + 2 * whole as usize
        };
        let readers = || {
            self.read_pace().requests.div_ceil(if self.location().folder().is_some() {
                2
            } else {
                1
            })
        };
        self.pipeline(readers).in_any_order().run_weighed(
            packs,
            weight,
            read,
            |(pack, bytes, examined)| {
                let mut unread = bytes;
                for (want, cause) in examined.chunks {
                    marks.note(&want, cause.is_some());
                    damage.extend(cause.map(|cause| (want.address, cause.into())));
                    found.read_bytes += u64::from(want.slot.place.length);
                    unread = unread.saturating_sub(want.slot.place.length.into());
                }
                if suspects.contains(&pack) && unread == 0 && examined.problems.is_empty() {
                    settled.push(pack);
                }
                found.archived_bytes += unread;
                found.repaired.extend(examined.repaired);
                found.problems.extend(examined.problems);
                progress.advance(bytes)
            },
        )?;
        Ok((damage, marks, settled))
    }

    fn record(&self, marks: &WrongMarks) -> Result<()> {
        if marks.is_empty() {
            return Ok(());
        }
        let lease = self.open_lease("verify", None)?;
        lease.record(marks).and_then(|()| lease.close())
    }
}
