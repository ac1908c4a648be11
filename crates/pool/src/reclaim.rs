//! The steps that free space. Each is safe beside any writer, reader or other tidier, because it
//! takes effect only through an entry whose preconditions hold. What to do is decided elsewhere.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;
use tender_storage::{Bytes, Object, Unfinished};

use crate::chunk_set::Stretch;
use crate::error::catch_damage;
use crate::ids::OBJECTS;
use crate::lease::HEARTBEAT;
use crate::notes::NOTES;
use crate::read::Want;
use crate::table::{Slot, Table};
use crate::versions::OPS_PER_ENTRY;
use crate::write::packer::{Rewrite, Uploads};
use crate::{
    Error, Held, Lease, LeaseId, ObjectId, Op, Ordinals, Pool, Precondition, Result, Shelf,
    ShelfId, State,
};

/// How much of a pack is still needed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PackUse {
    pub pack: ObjectId,
    pub bytes: u64,
    pub needed_bytes: u64,
}

/// What a listing of the store adds to the journal.
#[derive(Debug, Default)]
pub struct Survey {
    /// The count and size of objects that nothing names or can name.
    pub garbage: (u64, u64),
    /// For each open lease, when it last wrote, and the count and size of what it has not named.
    pub leases: BTreeMap<LeaseId, (Timestamp, (u64, u64))>,
    pub unfinished: Vec<Unfinished>,
}

/// What an object is to a state.
enum Standing {
    Named,
    /// Its lease is open, and may yet name it.
    Claimed,
    Garbage,
}

impl Pool {
    /// Visits every object that Tender wrote under a lease that `state` knows. Anything else there is left alone.
    fn list_objects(
        &self,
        state: &State,
        mut visit: impl FnMut(Object, LeaseId, Standing),
    ) -> Result<()> {
        // With an entry lost, an object that seems unnamed may be all that is left of a version.
        self.folded().broken.map_or(Ok(()), |number| Err(Error::JournalBroken(number)))?;
        state.features.check_writable()?;
        let named = state.named_objects();
        let mut judge = |object: Object| {
            let (lease, rest) =
                LeaseId::of_key(&object.key).filter(|(lease, _)| lease.0 <= state.head)?;
            let is_note = rest == HEARTBEAT || rest.starts_with(NOTES);
            let id = if is_note { None } else { Some(ObjectId::of_key(&object.key)?) };
            let standing = match id {
                Some(id) if named.contains(&id.position()) => Standing::Named,
                _ if state.has_closed(lease) || id.is_some_and(|id| state.has_named(id)) => {
                    Standing::Garbage
                }
                _ => Standing::Claimed,
            };
            visit(object, lease, standing);
            Some(())
        };
        Ok(self.store().list(OBJECTS, "", &mut |object| _ = judge(object))?)
    }

    /// Lists the store, in memory that does not grow with the number of objects.
    pub fn survey(&self, state: &State) -> Result<Survey> {
        let mut survey = Survey { unfinished: self.store().unfinished()?, ..Survey::default() };
        // Only what Tender's own keys could have left.
        survey.unfinished.retain(|upload| {
            ["tmp/", OBJECTS, "journal/", "summary/"].iter().any(|own| upload.key.starts_with(own))
        });
        self.list_objects(state, |object, lease, standing| {
            let add = |(count, bytes): &mut (u64, u64)| {
                (*count, *bytes) = (*count + 1, *bytes + object.size)
            };
            if let Standing::Garbage = standing {
                add(&mut survey.garbage);
            } else if state.leases.contains_key(&lease) {
                let (last_wrote, unnamed) = survey.leases.entry(lease).or_default();
                *last_wrote = object.modified.max(*last_wrote);
                if let Standing::Claimed = standing {
                    add(unnamed);
                }
            }
        })?;
        Ok(survey)
    }

    /// Deletes the garbage, and returns its count and size.
    pub fn sweep(&self) -> Result<(u64, u64)> {
        /// Deleting in rounds bounds the memory.
        const ROUND: usize = 500_000;
        let mut swept = (0, 0);
        loop {
            let mut garbage = Vec::new();
            self.list_objects(&self.state(), |object, _, standing| {
                if matches!(standing, Standing::Garbage) && garbage.len() < ROUND {
                    garbage.push(object);
                }
            })?;
            self.transfers().map(&garbage, |object| Ok(self.store().delete(&object.key)?))?;
            swept = (
                swept.0 + garbage.len() as u64,
                swept.1 + garbage.iter().map(|object| object.size).sum::<u64>(),
            );
            if garbage.len() < ROUND {
                return Ok(swept);
            }
        }
    }

    pub fn abandon(&self, uploads: &[Unfinished]) -> Result<()> {
        self.transfers().map(uploads, |upload| Ok(self.store().abandon(upload)?)).map(drop)
    }

    /// Ends versions that are still in the trash since the entry that `Held` gives. Returns how many.
    pub fn expire(&self, versions: &[Held]) -> Result<usize> {
        let expiry = |Held { version, trashed_in, .. }: &Held| {
            Some(Op::Expire {
                name: version.name.clone(),
                number: version.number,
                trashed_in: (*trashed_in)?,
            })
        };
        self.write_those_allowed(&versions.iter().filter_map(expiry).collect::<Vec<_>>())
    }

    /// Drops shelves that no version needs. Returns how many.
    pub fn release(&self, shelves: &[ShelfId]) -> Result<usize> {
        self.write_those_allowed(
            &shelves.iter().map(|&shelf| Op::ReleaseShelf { shelf }).collect::<Vec<_>>(),
        )
    }

    /// Writes independent changes in few entries, leaving out those whose precondition no longer holds.
    fn write_those_allowed(&self, ops: &[Op]) -> Result<usize> {
        let mut written = 0;
        for ops in ops.chunks(OPS_PER_ENTRY) {
            let mut count = 0;
            self.transact(|state| {
                crate::journal::allowed(self, state, ops).inspect(|ops| count = ops.len())
            })?;
            written += count;
        }
        Ok(written)
    }

    /// Calls `visit` with the use of each pack on each shelf, or with the reason that its table is unreadable.
    pub fn pack_use<'a>(
        &self,
        shelves: impl Iterator<Item = (&'a Arc<Shelf>, &'a Ordinals)>,
        mut visit: impl FnMut(&Arc<Shelf>, &Ordinals, std::result::Result<Vec<PackUse>, String>),
    ) -> Result<()> {
        let uses = |table: &Table, needed: &Ordinals| {
            let unused = |(&pack, listed): (&ObjectId, &crate::table::Pack)| {
                (pack, PackUse { pack, bytes: listed.bytes, needed_bytes: 0 })
            };
            let mut uses: BTreeMap<_, _> = table.packs.iter().map(unused).collect();
            for (_, slot) in table.held().filter(|(address, _)| needed.contains(&address.ordinal)) {
                uses.entry(slot.place.pack)
                    .and_modify(|used| used.needed_bytes += u64::from(slot.place.length));
            }
            uses.into_values().collect()
        };
        self.downloads().run(
            shelves.map(Ok),
            |(shelf, needed)| {
                Ok((
                    shelf,
                    needed,
                    match catch_damage(self.table(shelf.id))? {
                        // Another tidy has released it.
                        Err(_) if !self.state().shelves.contains_key(&shelf.id) => Ok(Vec::new()),
                        table => table.map(|table| uses(&table, needed)),
                    },
                ))
            },
            |(shelf, needed, uses)| {
                visit(shelf, needed, uses);
                Ok(())
            },
        )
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
        self.transfers()
            .map(self.plan_requests(wants.collect(), self.options().limits.pack_bytes), check)
            .map(drop)
    }
}

impl Lease {
    /// Rewrites `packs` with only their needed chunks. Returns the bytes written, or `None`,
    /// having changed nothing, if someone revised the shelf or came to need more of it meanwhile.
    pub fn compact(
        &self,
        shelf: &Shelf,
        needed: &Ordinals,
        packs: &BTreeSet<ObjectId>,
    ) -> Result<Option<u64>> {
        match self.unless_swept(self.rewrite(shelf, needed, packs)) {
            Err(Error::Conflict(Precondition::TableUnchanged | Precondition::Unneeded)) => Ok(None),
            // Another tidy has dropped the chunks that this one was copying.
            Err(Error::Damaged(_)) if !self.pool().state().has_shelf(shelf) => Ok(None),
            // Or the bases of a version that has been removed since the plan was made.
            Err(Error::Damaged(_)) if shelf.deltas > 0 && self.needs_less(shelf, needed)? => {
                Ok(None)
            }
            written => written.map(Some),
        }
    }

    fn needs_less(&self, shelf: &Shelf, planned: &Ordinals) -> Result<bool> {
        let state = self.pool().state();
        let needed = self.pool().needed_by(state.held().map(|held| &*held.version))?;
        Ok(!planned
            .iter()
            .all(|range| needed.covers(Stretch(shelf.id, range.start, range.len() as u32))))
    }

    fn rewrite(&self, shelf: &Shelf, needed: &Ordinals, packs: &BTreeSet<ObjectId>) -> Result<u64> {
        let pool = self.pool();
        let mut table = Table::clone(&*pool.table_of(shelf)?);
        let (kept, dead): (Vec<_>, Vec<_>) =
            (table.held().filter(|(_, slot)| packs.contains(&slot.place.pack)))
                .map(|(address, slot)| Want::new(address, slot.clone()))
                .partition(|want| needed.contains(&want.address.ordinal));
        let (mut uploads, mut rewrite) = (Uploads::new(self), Rewrite::new(shelf.pages));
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
        pool.downloads().run(
            pool.plan_requests(kept, pool.options().limits.read_bytes).into_iter().map(Ok),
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
        for want in dead {
            table.slots[want.address.ordinal as usize] = None;
        }
        rewrite.places.iter().for_each(|&(ordinal, place)| table.relocate(ordinal, place));
        let fresh: BTreeSet<_> = rewrite.places.iter().map(|(_, place)| place.pack).collect();
        pool.read_back(&table, |slot| fresh.contains(&slot.place.pack))?;
        let copied: u64 = table
            .packs
            .iter()
            .filter(|(id, _)| fresh.contains(id))
            .map(|(_, pack)| pack.bytes)
            .sum();
        let table = self.replace_table(shelf, table)?;
        Ok(copied * shelf.pack_copies() + 2 * table.bytes)
    }
}
