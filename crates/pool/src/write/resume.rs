//! Continuing an interrupted write without sending again what arrived.
//!
//! Before a pack is uploaded, its chunks' hashes are appended to a log in this machine's cache. The
//! next write of the same name puts the logged packs that did arrive on shelves of its own, and
//! then shares their chunks like any others. Without the log, nothing is lost but time.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{BufReader, Read, Write};
use std::path::PathBuf;

use tender_codec::Hash;

use crate::chunk_set::Stretch;
use crate::ids::Address;
use crate::table::{Kin, Slot, Table};
use crate::{Error, Lease, LeaseId, Name, Pool, Result, ShelfId, State};

#[derive(Default)]
pub(super) struct UploadLog {
    /// The log's file. It is locked, so that a log with a living writer is left to it.
    file: Option<(File, PathBuf)>,
    /// The leases of the writes that this one continues.
    leases: BTreeSet<LeaseId>,
}

impl UploadLog {
    pub(super) fn open(pool: &Pool, name: &Name) -> Self {
        let open = |path: PathBuf| {
            let file = File::options().read(true).append(true).create(true).open(&path).ok()?;
            file.try_lock().ok().map(|()| (file, path))
        };
        Self {
            file: pool.cache_file("uploads", name.as_str().as_bytes()).and_then(open),
            ..Self::default()
        }
    }

    /// Notes a pack's chunks, which are the last on their shelf from `first` on, as a table of their own.
    pub(super) fn record(&mut self, shelf: &Table, first: usize) {
        let Some((file, _)) = &mut self.file else { return };
        let mut table = Table::new(shelf.shelf);
        shelf.slots[first..].iter().flatten().for_each(|slot| _ = table.push(slot.clone()));
        let bytes = [&(first as u32).to_le_bytes()[..], &table.encode()].concat();
        let _ = file.write_all(
            &[&(bytes.len() as u32).to_le_bytes()[..], &Hash::of(&bytes).0, &bytes].concat(),
        );
    }

    /// Names the packs that arrived, and returns the shelves that hold what earlier tries uploaded.
    pub(super) fn recover(&mut self, lease: &Lease) -> Result<BTreeSet<ShelfId>> {
        let Some((file, _)) = &self.file else { return Ok(BTreeSet::new()) };
        let (pool, mut reader) = (lease.pool(), BufReader::new(file));
        let (mut sizes, mut shelves, mut open, mut whole_bytes) =
            (BTreeMap::new(), Vec::new(), None, 0);
        let mut moves = Moves::default();
        while let Some((first, logged, length)) = read_record(&mut reader) {
            whole_bytes += length;
            let state = pool.state();
            let Some((&id, pack)) = logged
                .packs
                .first_key_value()
                .filter(|(id, _)| state.leases.contains_key(&id.lease))
            else {
                continue;
            };
            if self.leases.insert(id.lease) {
                pool.store().list(&id.lease.folder(), "", &mut |object| {
                    _ = sizes.insert(object.key, object.size)
                })?;
            }
            if sizes.remove(&id.pack_key()) == Some(pack.bytes) && !state.has_named(id) {
                let table = open.get_or_insert_with(|| Table::new(ShelfId(lease.next_id())));
                moves.reshelve(&logged, first, table);
                let has_parity = sizes.contains_key(&id.parity_key());
                table.packs.entry(id).and_modify(|pack| pack.has_parity = has_parity);
                let full =
                    open.take_if(|table| table.slots.len() >= pool.options().limits.shelf_chunks);
                shelves.extend(full.map(|table| lease.write_table(table)).transpose()?);
            }
        }
        // Cut off a record that a crash left half written, or those after it would be unreadable.
        let _ = file.set_len(whole_bytes);
        shelves.extend(open.map(|table| lease.write_table(table)).transpose()?);
        if !shelves.is_empty() {
            match lease.add_shelves(&shelves) {
                Ok(()) | Err(Error::Conflict(_)) => {}
                Err(error) => return Err(error),
            }
        }
        // Any open lease with the same purpose may have named packs that the log lists.
        let state = pool.state();
        let purpose =
            state.leases.get(&lease.id()).map(|own| &own.purpose).filter(|_| whole_bytes > 0);
        let alike = state
            .leases
            .iter()
            .filter(|(id, other)| self.leases.contains(id) || Some(&other.purpose) == purpose);
        Ok(alike.flat_map(|(_, lease)| &lease.pending).copied().collect())
    }

    /// The leases whose writers are known to be dead. A run's lease is its own to close.
    pub(super) fn abandoned_leases(&self, state: &State) -> BTreeSet<LeaseId> {
        self.leases
            .iter()
            .copied()
            .filter(|id| state.leases.get(id).is_some_and(|lease| lease.run.is_none()))
            .collect()
    }

    pub(super) fn discard(&mut self) {
        if let Some((_, path)) = &self.file {
            let _ = fs::remove_file(path);
        }
    }
}

/// For the first old address of each recovered pack, the new ones. A delta may have its base in one.
#[derive(Default)]
struct Moves(BTreeMap<Address, Stretch>);

impl Moves {
    fn reshelve(&mut self, logged: &Table, first: u32, table: &mut Table) {
        let moved = Stretch(table.shelf, table.slots.len() as u32, logged.slots.len() as u32);
        self.0.insert(Address { shelf: logged.shelf, ordinal: first }, moved);
        for (_, slot) in logged.held() {
            let bases = slot.kin.bases().iter().map(|&base| self.find(base).unwrap_or(base));
            table.push(Slot { kin: Kin::new(bases.collect(), slot.kin.marks().into()), ..*slot });
        }
    }

    fn find(&self, old: Address) -> Option<Address> {
        let (first, moved) =
            self.0.range(..=old).next_back().filter(|(first, _)| first.shelf == old.shelf)?;
        moved.addresses().nth((old.ordinal - first.ordinal) as usize)
    }
}

/// The ordinal of a pack's first chunk, its chunks, and the record's length.
fn read_record(reader: &mut impl Read) -> Option<(u32, Table, u64)> {
    let (mut length, mut hash, mut bytes) = ([0; 4], Hash::default(), Vec::new());
    reader.read_exact(&mut length).and_then(|()| reader.read_exact(&mut hash.0)).ok()?;
    reader.take(u32::from_le_bytes(length).into()).read_to_end(&mut bytes).ok()?;
    let (first, table) = bytes.split_first_chunk().filter(|_| Hash::of(&bytes) == hash)?;
    Some((
        u32::from_le_bytes(*first),
        Table::decode(table)?,
        (length.len() + hash.0.len() + bytes.len()) as u64,
    ))
}

impl Pool {
    /// A path in the cache, for this pool and this key, whose folder exists.
    pub(crate) fn cache_file(&self, kind: &str, key: &[u8]) -> Option<PathBuf> {
        let folder = self.options().cache.as_ref()?.join(kind);
        fs::create_dir_all(&folder).ok()?;
        // A copy of a pool has its id, and must not be taken for it.
        let name = Hash::of_parts(&[
            self.state().pool.as_bytes(),
            self.location().to_string().as_bytes(),
            key,
        ]);
        Some(folder.join(format!("{name:.32}")))
    }
}
