//! Checking tables and packs, and recording which chunks are damaged.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rangemap::RangeMap;
use tender_storage::{Bytes, ErrorKind};

use super::Verification;
use crate::error::{catch_damage, if_present};
use crate::ids::{Address, MIRROR, OBJECTS};
use crate::read::{Want, open_frame};
use crate::table::{Place, Slot};
use crate::{ChunkSet, ObjectId, Ordinals, Pool, Progress, Result, Shelf, ShelfId};

/// Each damaged chunk, with the cause.
pub(super) type Damage = BTreeMap<Address, Arc<str>>;

/// Chunks whose mark is wrong: the ordinal, the place that was read, and whether it was damaged.
type Marks = Vec<(u32, Place, bool)>;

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

        let mut to_read = shelves;
        if !deep {
            let listed = self.listed_pack_bytes(to_read.iter().map(|(shelf, _)| *shelf))?;
            let is_short = |shelf: &Shelf| {
                listed.get(&shelf.id) != Some(&shelf.packs.iter().map(|span| span.bytes).sum())
            };
            to_read.retain(|(shelf, _)| shelf.damaged > 0 || is_short(shelf));
        }
        progress
            .start(to_read.iter().flat_map(|(shelf, _)| &shelf.packs).map(|span| span.bytes).sum());
        let (damage, marks) = self.read_shelves(&to_read, progress, found)?;
        if let Err(error) = self.record(&marks) {
            found.problems.push(format!(
                "what was found could not be recorded, so a later `put` may not heal it: {error}"
            ));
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
            shelf.packs.iter().map(|span| (span.positions(), (shelf.id, span.tier.as_str())))
        });
        let owners: RangeMap<_, _> = spans.filter(|(positions, _)| !positions.is_empty()).collect();
        let mut listed = BTreeMap::new();
        for tier in BTreeSet::from_iter(owners.iter().map(|(_, (_, tier))| *tier)) {
            self.tier_store(tier)?.list(OBJECTS, "", &mut |object| {
                let pack = ObjectId::of_key(&object.key).filter(|id| id.pack_key() == object.key);
                if let Some(&(shelf, _)) =
                    pack.and_then(|id| owners.get(&id.position())).filter(|(_, own)| *own == tier)
                {
                    *listed.entry(shelf).or_default() += object.size;
                }
            })?;
        }
        Ok(listed)
    }

    fn read_shelves(
        &self,
        shelves: &[(&Shelf, &Ordinals)],
        progress: &Progress,
        found: &mut Verification,
    ) -> Result<(Damage, BTreeMap<ShelfId, Marks>)> {
        let requests =
            shelves.iter().flat_map(|(shelf, needed)| match catch_damage(self.table(shelf.id)) {
                Ok(Ok(table)) => {
                    let chunks =
                        table.held().filter(|(address, _)| needed.contains(&address.ordinal));
                    let wants = chunks.map(|(address, slot)| Want::new(address, slot.clone()));
                    self.plan_requests(wants.collect(), self.options().limits.pack_bytes)
                        .into_iter()
                        .map(Ok)
                        .collect()
                }
                // The files that need the table will say that it is lost.
                Ok(Err(_)) => Vec::new(),
                Err(error) => vec![Err(error)],
            });
        let read = |wants: Vec<Want<()>>| {
            let (mut results, mut unread) = (
                Vec::new(),
                wants.iter().map(|want| u64::from(want.slot.place.length)).sum::<u64>(),
            );
            let fetched = self.fetch(wants, &mut |want, fetched| {
                unread = unread.saturating_sub(want.slot.place.length.into());
                results.push((want, fetched.err()));
                Ok(())
            });
            match fetched {
                Err(error) if error.storage_kind() != Some(ErrorKind::Archived) => Err(error),
                _ => Ok((results, unread)),
            }
        };
        let (mut damage, mut marks) = (Damage::new(), BTreeMap::<_, Marks>::new());
        self.transfers().run(requests, read, |(results, unread)| {
            found.archived_bytes += unread;
            progress.advance(unread)?;
            for (Want { address, slot, .. }, cause) in results {
                if slot.damaged != cause.is_some() {
                    marks.entry(address.shelf).or_default().push((
                        address.ordinal,
                        slot.place,
                        cause.is_some(),
                    ));
                }
                damage.extend(cause.map(|cause| (address, cause.into())));
                found.read_bytes += u64::from(slot.place.length);
                progress.advance(slot.place.length.into())?;
            }
            Ok(())
        })?;
        Ok((damage, marks))
    }

    fn record(&self, marks: &BTreeMap<ShelfId, Marks>) -> Result<()> {
        if marks.is_empty() {
            return Ok(());
        }
        let lease = self.open_lease("verify", None)?;
        for (&shelf, marks) in marks {
            lease.revise(shelf, |table| {
                for &(ordinal, place, damaged) in marks {
                    // A chunk that has moved since it was read has a new frame.
                    if let Some(slot) = table.slot_mut(ordinal).filter(|slot| slot.place == place) {
                        slot.damaged = damaged;
                    }
                }
            })?;
        }
        lease.close()
    }
}
