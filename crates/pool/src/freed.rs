//! What removing a version would free: the stored bytes that no other version needs.

use std::collections::{BTreeMap, BTreeSet};

use crate::chunk_set::Stretch;
use crate::error::catch_damage;
use crate::{ChunkSet, Name, Ordinals, Pool, Result, Shelf, ShelfId, State, Version};

/// How many reads a listing may spend on freed sizes, unless it is asked to be exact. A full table
/// is 2 MB.
const READS_MAX: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Freed {
    Measured(u64),
    Estimated(u64),
    Unknown,
}

/// Who needs the chunks of the shelves in question.
#[derive(Default)]
struct Users {
    once: ChunkSet,
    twice: ChunkSet,
    /// Shelves of which an unread version is taken to need everything.
    vague: BTreeSet<ShelfId>,
    /// Whether a version was left out altogether.
    is_incomplete: bool,
}

impl Users {
    fn add(&mut self, stretch: Stretch) {
        let wanted = stretch.ordinals();
        let shared = self.once.on(stretch.0).into_iter().flat_map(|once| once.overlapping(&wanted));
        self.twice.extend(shared.map(|other| {
            let start = other.start.max(wanted.start);
            Stretch(stretch.0, start, other.end.min(wanted.end) - start)
        }));
        self.once.insert(stretch);
    }

    /// The chunks of `own` that no one else needs.
    fn only(&self, shelf: ShelfId, own: &Ordinals) -> Ordinals {
        let mut only = own.clone();
        self.twice
            .on(shelf)
            .into_iter()
            .flat_map(Ordinals::iter)
            .for_each(|shared| only.remove(shared.clone()));
        only
    }
}

type VersionKey<'a> = (&'a Name, u64);

fn key(version: &Version) -> VersionKey<'_> {
    (&version.name, version.number)
}

impl Pool {
    /// What removing each version would free. Versions in the trash count as users of chunks.
    pub fn freed_by(&self, versions: &[&Version], is_exact: bool) -> Result<Vec<Freed>> {
        let (state, mut reads) = (self.state(), if is_exact { usize::MAX } else { READS_MAX });
        // The newest versions are likeliest to be looked at.
        let mut own = self.read_needs(&state, versions.iter().rev().copied(), &mut reads)?;
        let shelves: BTreeSet<_> =
            own.values().flat_map(|(needs, _)| needs.iter().map(|stretch| stretch.0)).collect();
        let touches = |version: &&Version| {
            !own.contains_key(&key(version))
                && version
                    .known_shelves()
                    .is_none_or(|needed| needed.iter().any(|shelf| shelves.contains(shelf)))
        };
        let others = Vec::from_iter(state.held().map(|held| &*held.version).filter(touches));
        let other_needs = self.read_needs(&state, others.iter().copied(), &mut reads)?;
        let mut users =
            Users { is_incomplete: other_needs.len() < others.len(), ..Users::default() };
        for (needs, is_vague) in own.values().chain(other_needs.values()) {
            for &stretch in needs.iter().filter(|stretch| shelves.contains(&stretch.0)) {
                users.add(stretch);
                users.vague.extend(is_vague.then_some(stretch.0));
            }
        }
        let mut freed = Vec::new();
        for version in versions.iter().rev() {
            freed.push(match own.remove(&key(version)) {
                Some((needs, _)) => self.sum_freed(&state, version, needs, &users, &mut reads)?,
                None => Freed::Unknown,
            });
        }
        freed.reverse();
        Ok(freed)
    }

    /// Each version's needs, and whether those are only its whole shelves. A version that lists
    /// neither is left out.
    fn read_needs<'a>(
        &self,
        state: &State,
        versions: impl Iterator<Item = &'a Version>,
        reads: &mut usize,
    ) -> Result<BTreeMap<VersionKey<'a>, (Vec<Stretch>, bool)>> {
        let (apart, inline): (Vec<_>, Vec<_>) =
            versions.partition(|version| version.needs.pointer().is_some());
        let (read, unread) = apart.split_at(apart.len().min(*reads));
        *reads -= read.len();
        let exact = |version: &&'a Version| {
            Ok((key(version), catch_damage(self.stretches_unless_removed(version))?.ok()))
        };
        let exact = [self.serially().map(&inline, exact)?, self.transfers().map(read, exact)?];
        let whole = |id: &ShelfId| Some(Stretch(*id, 0, state.shelves.get(id)?.slots));
        let vague = |version: &&'a Version| {
            Some((
                key(version),
                (version.known_shelves()?.iter().filter_map(whole).collect(), true),
            ))
        };
        let exact =
            exact.into_iter().flatten().filter_map(|(key, needs)| Some((key, (needs?, false))));
        Ok(exact.chain(unread.iter().filter_map(vague)).collect())
    }

    fn sum_freed(
        &self,
        state: &State,
        version: &Version,
        needs: Vec<Stretch>,
        users: &Users,
        reads: &mut usize,
    ) -> Result<Freed> {
        let (mut own, mut is_exact) = (ChunkSet::default(), !users.is_incomplete);
        own.extend(needs);
        let mut total = version.list_bytes();
        for (shelf, own) in
            own.shelves().filter_map(|(id, own)| Some((state.shelves.get(&id)?, own)))
        {
            let only = users.only(shelf.id, own);
            let bytes = if only.is_empty() {
                Some(0)
            } else if users.once.on(shelf.id) == Some(&only) {
                Some(shelf.stored_bytes())
            } else if let Some(left) = reads.checked_sub(1) {
                *reads = left;
                self.frame_bytes(shelf, &only)?
            } else {
                None
            };
            is_exact &= bytes.is_some() && !users.vague.contains(&shelf.id);
            let count: u64 = only.iter().map(|range| range.len() as u64).sum();
            let share = (shelf.stored_bytes() / u64::from(shelf.held.max(1))).saturating_mul(count);
            total = total.saturating_add(bytes.unwrap_or(share));
        }
        Ok(if is_exact { Freed::Measured(total) } else { Freed::Estimated(total) })
    }

    /// The chunks of a version's files, and the bases of those that are deltas.
    pub fn chunks_and_bases(&self, version: &Version) -> Result<(ChunkSet, ChunkSet)> {
        let (state, mut own, mut bases) = (self.state(), ChunkSet::default(), ChunkSet::default());
        for entry in self.entries(version) {
            own.extend(
                entry?
                    .file()
                    .into_iter()
                    .flat_map(|file| &file.extents)
                    .map(|extent| extent.chunks),
            );
        }
        for (id, ordinals) in own
            .shelves()
            .filter(|(id, _)| state.shelves.get(id).is_some_and(|shelf| shelf.deltas > 0))
        {
            bases.extend(self.table(id)?.bases_of(ordinals));
        }
        Ok((own, bases))
    }

    /// The stored size of some chunks of a shelf. `None` if the table is lost.
    pub fn frame_bytes(&self, shelf: &Shelf, ordinals: &Ordinals) -> Result<Option<u64>> {
        let Ok(table) = catch_damage(self.table(shelf.id))? else { return Ok(None) };
        let slots = table.held().filter(|(address, _)| ordinals.contains(&address.ordinal));
        Ok(Some(slots.map(|(_, slot)| u64::from(slot.place.length) * shelf.pack_copies()).sum()))
    }
}
