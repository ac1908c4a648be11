//! The metadata of a very large pool, without its data: real entries that name packs which do not exist.

use std::sync::Arc;

use tender_codec::Hash;

use crate::chunk_set::Stretch;
use crate::ids::Address;
use crate::table::{FramePlace, Kin, Slot, Table};
use crate::{
    Capture, Checkpoint, HOME_TIER, Kind, Lease, MetaRef, Name, Needs, Op, PackSpan, PageRef,
    Result, Shelf, ShelfId, Version,
};

const CHUNK_BYTES: u32 = 1 << 20;
const PACK_CHUNKS: u32 = 20;
/// Many versions share an entry, which leaves the state the same and the journal shorter.
const VERSIONS_PER_ENTRY: usize = 250;

pub struct Fabricator {
    lease: Lease,
    ops: Vec<Op>,
    versions: usize,
}

impl Fabricator {
    pub fn new(lease: Lease) -> Self {
        Self { lease, ops: Vec::new(), versions: 0 }
    }

    /// Adds a checkpoint of this many 1 MiB chunks. A sparse one needs only half of them, and has
    /// real tables, since a tidy will read those.
    pub fn add(&mut self, name: Name, number: u64, chunks: u32, is_sparse: bool) -> Result<()> {
        let full = self.lease.pool().options().limits.shelf_chunks as u32;
        let sizes = (0..chunks).step_by(full as usize).map(|first| full.min(chunks - first));
        let shelves = sizes
            .chain([1])
            .map(|slots| self.shelf(slots, is_sparse))
            .collect::<Result<Vec<_>>>()?;
        let needed = |shelf: &Arc<Shelf>| {
            Stretch(shelf.id, 0, if is_sparse { shelf.slots.div_ceil(2) } else { shelf.slots })
        };
        let random = || self.lease.pool().options().environment.random();
        let version = Version {
            number,
            kind: Kind::Checkpoint,
            step: Some(number * 500),
            time: self.lease.pool().options().environment.now(),
            lease: self.lease.id(),
            files: 8,
            bytes: u64::from(chunks) * u64::from(CHUNK_BYTES),
            added_bytes: shelves.iter().map(|shelf| shelf.stored_bytes()).sum(),
            root: PageRef {
                address: Address { shelf: shelves[shelves.len() - 1].id, ordinal: 0 },
                hash: self.any_hash(),
            },
            needs: Needs::Inline(shelves.iter().map(needed).collect()),
            shelves: Vec::new(),
            tensors: None,
            sketch: (0..16).map(|_| random() as u32).collect(),
            capture: Some(Capture { run: name.clone(), attempt: 1, number: number as u32 }),
            checkpoint: Some(Checkpoint {
                layout: "hf-trainer".into(),
                resumable: true,
                path: format!("checkpoint-{}", number * 500),
                series: "checkpoint-#".into(),
                lineage: 1,

                metrics: ["epoch", "grad_norm", "learning_rate", "loss"]
                    .map(|name| (name.into(), 1.0 / random() as f64))
                    .into(),
                ..Checkpoint::default()
            }),
            name,
            output_of: None,
            put_by: None,
            origin: None,
            nonfinite: Some(Default::default()),
            adapts: None,
            derived_from: Vec::new(),
            source: None,
        };
        self.ops
            .extend(shelves.into_iter().map(Op::AddShelf).chain([Op::Commit(Arc::new(version))]));
        self.versions += 1;
        if self.versions.is_multiple_of(VERSIONS_PER_ENTRY) { self.write() } else { Ok(()) }
    }

    pub fn finish(mut self) -> Result<()> {
        self.write()?;
        self.lease.close()
    }

    fn write(&mut self) -> Result<()> {
        let ops = std::mem::take(&mut self.ops);
        self.lease.pool().transact(|_| Ok(ops.clone())).map(drop)
    }

    fn any_hash(&self) -> Hash {
        Hash::of(&self.lease.pool().options().environment.random().to_le_bytes())
    }

    fn shelf(&self, slots: u32, with_table: bool) -> Result<Arc<Shelf>> {
        let id = ShelfId(self.lease.next_id());
        let packs: Vec<_> =
            (0..slots.div_ceil(PACK_CHUNKS)).map(|_| self.lease.next_id()).collect();
        if with_table {
            let mut table = Table::new(id);
            for ordinal in 0..slots {
                let (pack, offset) = (
                    packs[(ordinal / PACK_CHUNKS) as usize],
                    8 + ordinal % PACK_CHUNKS * CHUNK_BYTES,
                );
                table.push(Slot {
                    hash: self.any_hash(),
                    size: CHUNK_BYTES,
                    place: FramePlace { pack, offset, length: CHUNK_BYTES },
                    damaged: false,
                    kin: Kin::default(),
                });
            }
            return self.lease.write_table(table);
        }
        let bytes = u64::from(slots) * u64::from(CHUNK_BYTES);
        let span = PackSpan {
            tier: HOME_TIER.into(),
            first: packs[0],
            count: packs.len() as u32,
            bytes,
            has_parity: false,
        };
        let table = MetaRef {
            object: self.lease.next_id(),
            hash: self.any_hash(),
            bytes: 45 * u64::from(slots),
        };
        Ok(Arc::new(Shelf {
            id,
            pages: false,
            table,
            slots,
            held: slots,
            damaged: 0,
            deltas: 0,
            packs: vec![span],
        }))
    }
}
