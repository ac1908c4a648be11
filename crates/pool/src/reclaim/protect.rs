//! Adding parity to packs that were written without it.

use std::collections::BTreeSet;

use crate::error::{if_present, if_readable};
use crate::examine::WrongMarks;
use crate::table::Pack;
use crate::{Lease, ObjectId, Progress, Result, ShelfId};

/// What [`Lease::add_parity`] did.
#[derive(Debug, Default)]
pub struct Protected {
    pub packs: usize,
    /// What the shelf has grown by.
    pub added_bytes: u64,
    /// Why some of the shelf's packs have no parity.
    pub problems: Vec<String>,
}

impl Lease {
    /// Adds parity to a shelf's packs. Each pack is checked first, since parity would keep its
    /// damage. What is damaged is marked.
    pub fn add_parity(&self, id: ShelfId, progress: &Progress) -> Result<Protected> {
        let (pool, mut done) = (self.pool(), Protected::default());
        let Some((before, table)) = if_readable(pool.shelf_and_table(id))? else { return Ok(done) };
        let bare = table
            .packs
            .iter()
            .filter(|(_, pack)| !pack.has_parity && pool.wants_parity(&pack.tier));
        let (mut protected, mut marks) = (BTreeSet::new(), WrongMarks::default());
        let protect = |(&pack, listed): (&ObjectId, &Pack)| {
            let store = &*pool.own_store(&listed.tier)?;
            // A writer that shared the pack has already made its parity.
            let found = if_present(store.stat(&pack.pack_key()))?;
            let has_parity =
                found.map_or(Ok(false), |found| pool.is_protected(store, pack, found))?;
            let examined =
                (!has_parity).then(|| pool.examine(&table, pack, |_| true)).transpose()?;
            Ok((pack, listed.bytes, examined))
        };
        pool.downloads().run(bare.map(Ok), protect, |(pack, bytes, examined)| {
            self.keep_alive();
            if examined.as_ref().is_none_or(|examined| examined.is_protected) {
                protected.insert(pack);
            } else if let Some(examined) = examined {
                examined.chunks.iter().for_each(|(want, cause)| marks.note(want, cause.is_some()));
                let damage = examined.chunks.into_iter().find_map(|(_, cause)| cause);
                done.problems.extend(damage.into_iter().chain(examined.problems));
            }
            progress.advance(bytes)
        })?;
        self.record(&marks)?;
        self.revise(id, |table| {
            table.packs.iter_mut().for_each(|(id, pack)| pack.has_parity |= protected.contains(id))
        })?;
        let after = pool.state().shelves.get(&id).map_or(0, |shelf| shelf.stored_bytes());
        Ok(Protected {
            packs: protected.len(),
            added_bytes: after.saturating_sub(before.stored_bytes()),
            ..done
        })
    }
}
