//! Rewriting a shelf's packs: without their dead chunks, or onto other tiers.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tender_storage::Bytes;

use crate::chunk_set::Stretch;
use crate::error::catch_damage;
use crate::read::{held_bytes, streamed_bytes};
use crate::table::{Slot, Table};
use crate::want::Want;
use crate::write::packer::{Rewrite, Uploads};
use crate::{
    ChunkSet, Error, HOME_TIER, Lease, ObjectId, Op, Ordinals, Pool, Precondition, Result, Shelf,
    State,
};

/// How much of a pack is still needed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PackUse {
    pub pack: ObjectId,
    pub tier: String,
    /// The pack's size, with its parity.
    pub bytes: u64,
    pub parity_bytes: u64,
    /// For each set of chunks that was asked about, the frames that are in it and in no earlier one.
    pub needed_bytes: Vec<u64>,
    /// What the pack's other chunks take in the table and its mirror.
    pub dead_table_bytes: u64,
}

/// Packs of one shelf to replace.
#[derive(Debug, Clone)]
pub struct Rework {
    pub shelf: Arc<Shelf>,
    pub routes: Vec<Route>,
}

/// Packs that are treated alike.
#[derive(Debug, Clone)]
pub struct Route {
    /// The packs to replace. `None` means all of them.
    pub packs: Option<BTreeSet<ObjectId>>,
    /// Where the chunks go. Each goes to the first tier here that lists it, or else is dropped.
    pub kept: Vec<(String, Ordinals)>,
}

impl Pool {
    /// The use of each pack on a shelf by some sets of chunks, or the reason that its table is unreadable.
    pub fn pack_use(
        &self,
        shelf: &Shelf,
        sets: &[&Ordinals],
    ) -> Result<std::result::Result<Vec<PackUse>, String>> {
        let table = match catch_damage(self.table(shelf.id))? {
            Ok(table) => table,
            // Another tidy has released the shelf.
            Err(_) if !self.state().shelves.contains_key(&shelf.id) => return Ok(Ok(Vec::new())),
            Err(cause) => return Ok(Err(cause)),
        };
        let mut uses = BTreeMap::from_iter(table.packs.iter().map(|(&pack, listed)| {
            let (tier, needed_bytes) = (listed.tier.clone(), vec![0; sets.len()]);
            (
                pack,
                PackUse {
                    pack,
                    tier,
                    bytes: listed.stored_bytes(),
                    parity_bytes: listed.stored_bytes() - listed.bytes,
                    needed_bytes,
                    dead_table_bytes: 0,
                },
            )
        }));
        for (address, slot) in table.held() {
            let Some(used) = uses.get_mut(&slot.place.pack) else { continue };
            match sets.iter().position(|set| set.contains(&address.ordinal)) {
                Some(set) => used.needed_bytes[set] += u64::from(slot.place.length),
                None => used.dead_table_bytes += 2 * slot.table_bytes(),
            }
        }
        Ok(Ok(uses.into_values().collect()))
    }

    /// Reads the chosen chunks from where this table puts them, and fails unless all are sound.
    pub(crate) fn read_back(&self, table: &Table, chosen: impl Fn(&Slot) -> bool) -> Result<()> {
        let wants = table.held().filter(|(_, slot)| chosen(slot)).map(|(address, slot)| Want {
            address,
            slot: slot.clone(),
            tag: slot.place,
        });
        let check = |wants| {
            self.fetch(wants, &mut |want: Want<_>, fetched| match fetched {
                // A read that fell back on the chunk's old place proves nothing about the new one.
                Ok(_) if want.slot.place == want.tag => Ok(()),
                _ => Err(Error::Damaged(format!(
                    "{} did not read back as it was written",
                    want.tag.pack.pack_key()
                ))),
            })
        };
        let jobs = self.plan_requests(wants.collect(), || self.read_pace().bytes_max).map(Ok);
        self.transfers().in_any_order().run_weighed(jobs, |wants| streamed_bytes(wants), check, Ok)
    }
}

impl Lease {
    /// Rewrites a shelf's packs. Returns the bytes written, or `None`, having changed nothing, if
    /// since the state `planned` someone has revised the shelf, come to need more of it, or used or
    /// renamed what was to be moved.
    pub fn rework(&self, rework: &Rework, planned: &State) -> Result<Option<u64>> {
        let shelf = &rework.shelf;
        match self.unless_swept(self.rewrite(rework, planned)) {
            Err(Error::Conflict(
                Precondition::TableUnchanged | Precondition::Unneeded | Precondition::StillCold,
            )) => Ok(None),
            // Another tidy has dropped the chunks that this one was copying.
            Err(Error::Damaged(_)) if !self.pool().state().has_shelf(shelf) => Ok(None),
            // Another tidy may also have dropped the bases of a version that has been removed since
            // the plan was made.
            Err(Error::Damaged(_)) if shelf.deltas > 0 && self.needs_less(rework)? => Ok(None),
            written => written.map(Some),
        }
    }

    fn needs_less(&self, Rework { shelf, routes }: &Rework) -> Result<bool> {
        let state = self.pool().state();
        let needed = self.pool().needed_by(state.held().map(|held| &*held.version))?;
        let mut planned =
            routes.iter().flat_map(|route| &route.kept).flat_map(|(_, ordinals)| ordinals.iter());
        Ok(!planned.all(|range| needed.covers(Stretch(shelf.id, range.start, range.len() as u32))))
    }

    fn rewrite(&self, Rework { shelf, routes }: &Rework, planned: &State) -> Result<u64> {
        let (pool, mut moved) = (self.pool(), ChunkSet::default());
        let before = pool.table_of(shelf)?;
        let (mut table, mut bound_for) = (Table::clone(&before), BTreeMap::<_, Vec<_>>::new());
        for (address, slot) in before.held() {
            let takes = |route: &&Route| {
                route.packs.as_ref().is_none_or(|packs| packs.contains(&slot.place.pack))
            };
            let Some(Route { kept, .. }) = routes.iter().find(takes) else { continue };
            let Some((tier, _)) =
                kept.iter().find(|(_, ordinals)| ordinals.contains(&address.ordinal))
            else {
                table.slots[address.ordinal as usize] = None;
                continue;
            };
            moved.extend((tier != before.tier_of(slot)).then_some(Stretch::of(address)));
            bound_for.entry(tier).or_default().push(Want::new(address, slot.clone()));
        }
        let leaves_home = bound_for.keys().any(|tier| *tier != HOME_TIER);
        for (tier, wants) in bound_for {
            self.copy_frames(wants, tier, &mut table)?;
        }
        let is_fresh = |pack: &ObjectId| !before.packs.contains_key(pack);
        // A pack on another tier was checked against what was sent.
        pool.read_back(&table, |slot| {
            is_fresh(&slot.place.pack) && table.tier_of(slot) == HOME_TIER
        })?;
        // Nothing needs a pack that is dropped without a copy, so on a full disk its parity can go first.
        table.forget_unused_packs();
        let dropped = before.packs.iter().filter(|(id, pack)| {
            pack.tier == HOME_TIER && pack.has_parity && !table.packs.contains_key(id)
        });
        let revised = if table.packs.keys().any(is_fresh) {
            self.write_table(table)?
        } else {
            let spares = dropped.map(|(id, _)| id.parity_key()).collect();
            pool.with_room(spares, || self.write_table(table.clone()))?
        };
        let table = pool.table_of(&revised)?;
        let fresh = table.packs.iter().filter(|(id, _)| is_fresh(id));
        let copied: u64 = fresh.map(|(_, pack)| pack.stored_bytes()).sum();
        pool.transact(|state| {
            if leaves_home {
                // Rules go by name, so the plan no longer holds for a version that has been renamed.
                let is_used = |held: &&crate::Held| {
                    held.trashed_in.is_none()
                        && (held.used_in > planned.head
                            || state.is_renamed_since(&held.version.name, planned.head))
                };
                let used =
                    pool.needed_by(state.held().filter(is_used).map(|held| &*held.version))?;
                let is_as_planned =
                    (&state.settings, &state.tiers) == (&planned.settings, &planned.tiers);
                pool.require(
                    Precondition::StillCold,
                    is_as_planned && used.shared_with(&moved).is_empty(),
                )?;
            }
            Ok(vec![Op::ReviseShelf { was: shelf.table.object, shelf: revised.clone() }])
        })?;
        Ok(copied * shelf.pack_copies() + 2 * revised.table.bytes)
    }

    /// Checks each chunk as it is read, and points the table at the copies.
    fn copy_frames(&self, wants: Vec<Want<()>>, tier: &str, table: &mut Table) -> Result<()> {
        let (pool, mut rewrite) = (self.pool(), Rewrite::new(table.pages));
        let mut uploads = match tier {
            HOME_TIER => Uploads::new(self),
            _ => Uploads::checked(self, tier)?,
        };
        let frames_of = |wants| {
            let mut frames = Vec::new();
            pool.fetch(wants, &mut |want, fetched| {
                frames.push((
                    want.address.ordinal,
                    Bytes::copy_from_slice(fetched.map_err(Error::Damaged)?.frame),
                ));
                Ok(())
            })?;
            Ok(frames)
        };
        pool.transfers().run_weighed(
            pool.plan_requests(wants, || pool.held_job_bytes(u64::MAX)).map(Ok),
            |wants| held_bytes(wants),
            frames_of,
            |frames| {
                self.keep_alive();
                frames
                    .into_iter()
                    .try_for_each(|(ordinal, frame)| rewrite.push(&mut uploads, ordinal, frame))
            },
        )?;
        rewrite.flush(&mut uploads)?;
        uploads.finish()?;
        for &(ordinal, place) in &rewrite.places {
            table.relocate(ordinal, place);
            table.packs.entry(place.pack).and_modify(|pack| tier.clone_into(&mut pack.tier));
        }
        Ok(())
    }
}
