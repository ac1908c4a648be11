//! Turning a stream of entries and coded chunks into packs, tables and a manifest.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use tender_codec::{CHUNK_BYTES_MAX, Element, Hash, NonFinite};
use tender_storage::Bytes;

use super::Catalogue;
use super::chunk::Chunk;
use super::index::Index;
use super::packer::{OpenPack, Rewrite, Uploads};
use super::resume::UploadLog;
use crate::chunk_set::Stretch;
use crate::error::catch_damage;
use crate::ids::Address;
use crate::manifest::{FileBuilder, ManifestWriter};
use crate::table::{Slot, Table};
use crate::want::Want;
use crate::{
    ChunkSet, Content, Entry, Error, Lease, Needs, PageRef, Progress, Result, Role, Shelf, ShelfId,
};

/// A write that has filled this many shelves names them, so that its commit stays small.
const UNNAMED_SHELVES_MAX: usize = 64;

/// A version lists the shelves that it needs only up to this many.
const LISTED_SHELVES_MAX: usize = 64;

/// A version whose objects are all durable, ready to be committed.
pub(super) struct Built {
    pub(super) root: PageRef,
    pub(super) tensors: Option<PageRef>,
    pub(super) needs: Needs,
    pub(super) needed: ChunkSet,
    pub(super) nonfinite: Option<NonFinite>,
    /// See [`crate::Version::shelves`].
    pub(super) needed_shelves: Vec<ShelfId>,
    pub(super) files: u64,
    pub(super) bytes: u64,
    pub(super) shelves: Vec<Arc<Shelf>>,
    /// The bytes that the write has stored again, on earlier shelves, in place of damaged chunks.
    pub(super) healed_bytes: u64,
    named: usize,
}

impl Built {
    /// The new shelves that no entry names yet.
    pub(super) fn unnamed(&self) -> &[Arc<Shelf>] {
        &self.shelves[self.named..]
    }
}

pub(super) struct Builder<'a> {
    shelver: Shelver<'a>,
    manifest: ManifestWriter,
    tensors: Option<PageRef>,
    file: FileBuilder,
    files: u64,
    bytes: u64,
    /// See [`crate::Version::nonfinite`].
    pub(super) nonfinite: Option<NonFinite>,
}

impl<'a> Builder<'a> {
    pub(super) fn new(lease: &'a Lease, index: Arc<Index>, log: &'a mut UploadLog) -> Self {
        let shelver = Shelver {
            lease,
            index,
            log,
            uploads: Uploads::new(lease),
            open: [None, None],
            shelves: Vec::new(),
            named: 0,
            repairs: BTreeMap::new(),
            healed_bytes: 0,
            framed_bytes: 0,
            bytes_left: u64::MAX,
            needs: ChunkSet::default(),
        };
        let manifest = ManifestWriter::new(lease.pool().options().limits.page_entries);
        Self {
            shelver,
            manifest,
            tensors: None,
            file: FileBuilder::default(),
            files: 0,
            bytes: 0,
            nonfinite: None,
        }
    }

    pub(super) fn abandon_uploads_when(&mut self, cancelled: Arc<AtomicBool>) {
        self.shelver.uploads.cancelled = cancelled;
    }

    /// Counts bytes of the input as done. What is left decides the size of the last packs.
    pub(super) fn advance(&mut self, progress: &Progress, bytes: u64) -> Result<()> {
        progress.advance(bytes)?;
        let (done, total) = progress.position();
        let share = self.shelver.framed_bytes as f64 / done.max(1) as f64;
        self.shelver.bytes_left = (total.saturating_sub(done) as f64 * share) as u64;
        Ok(())
    }

    pub(super) fn index(&self) -> Arc<Index> {
        self.shelver.index.clone()
    }

    /// Takes on shelves that others have filled, to be named with this write's own.
    pub(super) fn adopt(&mut self, shelves: &[Arc<Shelf>]) {
        let state = self.shelver.lease.pool().state();
        let unnamed = shelves.iter().filter(|shelf| !state.has_named(shelf.table.object));
        self.shelver.shelves.extend(unnamed.cloned());
    }

    /// Adds the next chunk of the current file.
    pub(super) fn chunk(&mut self, chunk: Chunk) -> Result<()> {
        let address = self.shelver.shelve(ShelfKind::Data, &chunk)?;
        self.file.push(address, &chunk.hash, chunk.size, chunk.role);
        Ok(())
    }

    /// Adds a chunk that is stored already to the current file.
    pub(super) fn stored_chunk(&mut self, address: Address, slot: &Slot, role: Role) {
        self.file.push(address, &slot.hash, slot.size, role);
    }

    /// Stores a chunk ahead of its file, so that others can be coded against it.
    pub(super) fn base(&mut self, chunk: &Chunk) -> Result<Option<Want<()>>> {
        let address = self.shelver.shelve(ShelfKind::Data, chunk)?;
        Ok(self.shelver.slot(address)?.map(|slot| Want::new(address, slot)))
    }

    pub(super) fn catalogue(&mut self, catalogue: &Catalogue) -> Result<()> {
        let bytes = catalogue.encode();
        if !catalogue.0.is_empty() && bytes.len() <= CHUNK_BYTES_MAX {
            self.tensors = Some(self.shelver.page(&bytes)?);
        }
        Ok(())
    }

    /// The content made by the chunks since the last call.
    pub(super) fn take_file(&mut self) -> Content {
        Content::File(std::mem::take(&mut self.file).finish())
    }

    pub(super) fn entry(&mut self, entry: &Entry) -> Result<()> {
        if let Some(file) = entry.file() {
            self.shelver.needs.extend(file.extents.iter().map(|extent| extent.chunks));
            self.files += 1;
            self.bytes += file.size;
        }
        self.manifest.push(entry, &mut |page| self.shelver.page(page))
    }

    pub(super) fn finish(self) -> Result<Built> {
        let Self { mut shelver, manifest, tensors, files, bytes, nonfinite, .. } = self;
        let root = manifest.finish(&mut |page| shelver.page(page))?;
        shelver.finish()?;
        shelver.lease.unless_swept(shelver.need_bases())?;
        let Shelver { lease, shelves, named, needs: needed, healed_bytes, .. } = shelver;
        let stretches: Vec<_> = needed.stretches().collect();
        let mut needed_shelves: Vec<_> = needed.shelves().map(|(shelf, _)| shelf).collect();
        let needs = match serde_json::to_vec(&stretches) {
            Ok(json) if stretches.len() > lease.pool().options().limits.inline_needs => {
                Needs::Object(lease.write_meta(json)?)
            }
            _ => Needs::Inline(stretches),
        };
        if needs.pointer().is_none() || needed_shelves.len() > LISTED_SHELVES_MAX {
            needed_shelves.clear();
        }
        Ok(Built {
            root,
            tensors,
            needs,
            needed,
            nonfinite,
            needed_shelves,
            files,
            bytes,
            shelves,
            healed_bytes,
            named,
        })
    }
}

/// Pages have shelves of their own. Listing a version then reads no table of data, and pages can
/// be mirrored, and stay on the home tier when data moves.
#[derive(Clone, Copy, PartialEq)]
enum ShelfKind {
    Data,
    Pages,
}

struct OpenShelf {
    table: Table,
    /// The pack being filled, with the ordinal of its first chunk.
    pack: Option<(OpenPack, usize)>,
}

/// Finds each chunk an address: one that it already has, or a new one.
struct Shelver<'a> {
    lease: &'a Lease,
    index: Arc<Index>,
    log: &'a mut UploadLog,
    uploads: Uploads<'a>,
    /// The shelves being filled, by [`ShelfKind`].
    open: [Option<OpenShelf>; 2],
    shelves: Vec<Arc<Shelf>>,
    named: usize,
    repairs: BTreeMap<ShelfId, Rewrite>,
    healed_bytes: u64,
    /// The bytes of new frames so far, and about how many are to come.
    framed_bytes: u64,
    bytes_left: u64,
    needs: ChunkSet,
}

impl Shelver<'_> {
    fn page(&mut self, bytes: &[u8]) -> Result<PageRef> {
        let mut chunk = Chunk::of(bytes, Role::Other);
        if self.index.lacks(&chunk.hash) {
            chunk.frame = Some(self.lease.pool().plain_frame(bytes, Element::Bytes)?);
        }
        let address = self.shelve(ShelfKind::Pages, &chunk)?;
        self.needs.insert(Stretch::of(address));
        Ok(PageRef { address, hash: chunk.hash })
    }

    fn shelve(&mut self, kind: ShelfKind, chunk: &Chunk) -> Result<Address> {
        self.lease.keep_alive();
        // A damaged chunk may be a base, so only a plain frame heals.
        let is_delta = !chunk.kin.bases().is_empty();
        let plain = chunk.frame.as_ref().filter(|_| !is_delta);
        let healed = plain.map(|frame| self.heal(&chunk.hash, frame)).transpose()?.flatten();
        let address = match (self.index.get(&chunk.hash), healed, &chunk.frame) {
            (Some(known), ..) => return Ok(known),
            (None, Some(healed), _) => healed,
            (None, None, Some(frame)) => self.append(kind, chunk, frame.clone())?,
            (None, None, None) => {
                return Err(Error::Internal("a new chunk came without its frame"));
            }
        };
        self.index.insert(chunk.hash, address, is_delta);
        Ok(address)
    }

    /// A shelf's table. `None` if a tidy has released the shelf.
    fn table(&self, id: ShelfId) -> Result<Option<Arc<Table>>> {
        let pool = self.lease.pool();
        let is_held = || pool.state().shelves.contains_key(&id);
        match self.shelves[self.named..].iter().find(|shelf| shelf.id == id) {
            Some(unnamed) => pool.table_of(unnamed).map(Some),
            None => catch_damage(pool.table(id))?.map_or_else(
                |cause| if is_held() { Err(Error::Damaged(cause)) } else { Ok(None) },
                |table| Ok(Some(table)),
            ),
        }
    }

    fn slot(&self, Address { shelf, ordinal }: Address) -> Result<Option<Slot>> {
        if let Some(open) = self.open.iter().flatten().find(|open| open.table.shelf == shelf) {
            return Ok(open.table.slot(ordinal).cloned());
        }
        let table = catch_damage(self.table(shelf))?.ok().flatten();
        Ok(table.and_then(|table| table.slot(ordinal).cloned()))
    }

    /// Adds the bases of the needed chunks to the needs. A chunk that is gone adds nothing, and the
    /// commit is refused for it. A frame never gains a base.
    fn need_bases(&mut self) -> Result<()> {
        let (state, mut bases) = (self.lease.pool().state(), ChunkSet::default());
        let own: BTreeMap<_, _> = self.shelves.iter().map(|shelf| (shelf.id, shelf)).collect();
        for (id, ordinals) in self.needs.shelves() {
            if state
                .shelves
                .get(&id)
                .or(own.get(&id).copied())
                .is_some_and(|shelf| shelf.deltas > 0)
                && let Some(table) = self.table(id)?
            {
                bases.extend(table.bases_of(ordinals));
            }
        }
        self.needs.extend(bases.stretches());
        Ok(())
    }

    /// Gives every damaged copy of a chunk a fresh frame, and returns the address of one.
    fn heal(&mut self, hash: &Hash, frame: &Bytes) -> Result<Option<Address>> {
        let damaged = self.index.take_damaged(hash);
        for address in &damaged {
            // One repair pack is open at a time, however many shelves are damaged.
            let mut others = self.repairs.iter_mut().filter(|(shelf, _)| **shelf != address.shelf);
            others.try_for_each(|(_, repair)| repair.flush(&mut self.uploads))?;
            let is_mirrored = self.lease.pool().holds_pages(address.shelf);
            self.healed_bytes += frame.len() as u64;
            self.repairs.entry(address.shelf).or_insert_with(|| Rewrite::new(is_mirrored)).push(
                &mut self.uploads,
                address.ordinal,
                frame.clone(),
            )?;
        }
        Ok(damaged.first().copied())
    }

    fn append(&mut self, kind: ShelfKind, chunk: &Chunk, frame: Bytes) -> Result<Address> {
        let lease = self.lease;
        self.framed_bytes += frame.len() as u64;
        let pages = kind == ShelfKind::Pages;
        let new_shelf = || OpenShelf {
            table: Table { pages, ..Table::new(ShelfId(lease.next_id())) },
            pack: None,
        };
        let OpenShelf { table, pack } = self.open[kind as usize].get_or_insert_with(new_shelf);
        let (pack, _) =
            pack.get_or_insert_with(|| (OpenPack::new(lease, pages), table.slots.len()));
        let address = table.push(Slot {
            hash: chunk.hash,
            size: chunk.size,
            place: pack.push(frame),
            damaged: false,
            kin: chunk.kin.clone(),
        });
        if table.slots.len() >= lease.pool().options().limits.shelf_chunks {
            self.close_shelf(kind)?;
        } else if pack.bytes >= self.uploads.pack_bytes(self.bytes_left) {
            self.close_pack(kind)?;
        }
        Ok(address)
    }

    fn close_pack(&mut self, kind: ShelfKind) -> Result<()> {
        let Some(OpenShelf { table, pack }) = &mut self.open[kind as usize] else { return Ok(()) };
        let Some((pack, first)) = pack.take() else { return Ok(()) };
        if kind == ShelfKind::Data {
            self.log.record(table, first);
        }
        self.uploads.start(pack)
    }

    fn close_shelf(&mut self, kind: ShelfKind) -> Result<()> {
        self.close_pack(kind)?;
        let Some(shelf) = self.open[kind as usize].take() else { return Ok(()) };
        self.shelves.push(self.lease.write_table(shelf.table)?);
        if kind == ShelfKind::Data
            && self.shelves.len() - self.named >= UNNAMED_SHELVES_MAX
            && !self.lease.is_rehearsal
        {
            self.uploads.finish()?;
            self.lease.add_shelves(&self.shelves[self.named..])?;
            self.named = self.shelves.len();
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        self.repairs.values_mut().try_for_each(|repair| repair.flush(&mut self.uploads))?;
        self.close_shelf(ShelfKind::Data)?;
        self.close_shelf(ShelfKind::Pages)?;
        self.uploads.finish()?;
        self.repairs.iter().try_for_each(|(&shelf, repair)| {
            self.lease.revise(shelf, |table| {
                repair.places.iter().for_each(|&(ordinal, place)| table.heal(ordinal, place))
            })
        })
    }
}
