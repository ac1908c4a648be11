//! Copying a version to another pool: only the chunks missing there, as the frames that they are.
//!
//! A delta stays one if the target has its bases, and is otherwise coded again by itself.

use std::sync::Arc;

use tender_codec::Codec;
use tender_storage::Bytes;

use super::builder::Builder;
use super::chunk::Chunk;
use super::index::Index;
use super::{Deltas, Draft, WriteInput};
use crate::chunk_set::Stretch;
use crate::read::{Fetched, held_bytes};
use crate::table::{Kin, Slot};
use crate::transfer::batches_of;
use crate::want::Want;
use crate::{
    ChunkSet, Entry, Error, History, Name, Pool, Progress, Result, Role, ShelfId, Version,
    VersionId,
};

impl Pool {
    /// Stores `version` of this pool in `target`, as the next version of `name`. Each chunk is
    /// checked as it leaves this pool, and read back from the target before the commit.
    pub fn copy(
        &self,
        version: &Version,
        target: &Pool,
        name: Name,
        deltas: Deltas,
        progress: &Progress,
    ) -> Result<Arc<Version>> {
        let state = self.state();
        let held = state.find(&version.name, version.number);
        let draft = Draft {
            notes: held.map(|held| held.notes.clone()).unwrap_or_default(),
            tags: state.tags_of(version).into_iter().map(String::from).collect(),
            step: version.step,
            deltas,
            adapts: version
                .adapts
                .as_ref()
                .and_then(|base| self.counterpart(version, base, target)),
            checkpoint: version.checkpoint.clone(),
            source: version.source.clone(),
            ..Draft::new(name, version.kind)
        };
        target.store_alone(
            "copy",
            &draft,
            &mut Copying { from: self, to: target, version, progress },
        )
    }

    /// The newest version in `target` that looks like the base model of an adapter.
    fn counterpart(&self, adapter: &Version, base: &VersionId, target: &Pool) -> Option<VersionId> {
        let (base, there) =
            (self.state().find(&base.name, base.number)?.version.clone(), target.state());
        let is_alike = |other: &&Arc<Version>| {
            (&other.sketch, other.files, other.bytes) == (&base.sketch, base.files, base.bytes)
        };
        let found = there
            .names
            .values()
            .flat_map(History::live)
            .filter(is_alike)
            .max_by_key(|other| (other.name == base.name, other.number));
        if found.is_none() {
            self.warn(&format!("{adapter} needs {base}, which the other pool lacks; copy that first, or no rule there will know to keep it"));
        }
        found.map(|found| found.id())
    }
}

struct Copying<'a> {
    from: &'a Pool,
    to: &'a Pool,
    version: &'a Version,
    progress: &'a Progress,
}

enum CopyStep<C> {
    Chunk(C),
    /// A manifest entry, which comes after its chunks.
    Entry(Entry),
}

/// A chunk, with its role and the path of its file.
type Wanted = Want<(Role, Arc<[u8]>)>;

impl WriteInput for Copying<'_> {
    fn fingerprints(&self) -> &[u32] {
        &self.version.sketch
    }

    fn reads_back(&self) -> bool {
        true
    }

    fn fill(&mut self, builder: &mut Builder<'_>) -> Result<()> {
        self.progress.start(self.version.bytes);
        builder.catalogue(&self.from.catalogue(self.version.tensors)?)?;
        builder.nonfinite = self.version.nonfinite;
        let index = builder.index();
        let bases = if index.allows_deltas() { self.bases()? } else { ChunkSet::default() };
        if bases != ChunkSet::default() {
            // Bases that are in the version's own files go ahead of their deltas.
            let is_base = |piece: &CopyStep<Wanted>| matches!(piece, CopyStep::Chunk(want) if bases.covers(Stretch::of(want.address)));
            self.send(&index, is_base, |piece| match piece {
                CopyStep::Chunk(chunk) => {
                    self.progress.advance(0).and_then(|()| builder.base(&chunk).map(drop))
                }
                CopyStep::Entry(_) => Ok(()),
            })?;
        }
        self.send(
            &index,
            |_| true,
            |piece| match piece {
                CopyStep::Chunk(chunk) => builder
                    .advance(self.progress, chunk.size.into())
                    .and_then(|()| builder.chunk(chunk)),
                CopyStep::Entry(entry) if entry.file().is_some() => {
                    let content = builder.take_file();
                    builder.entry(&Entry { content, ..entry })
                }
                CopyStep::Entry(entry) => builder.entry(&entry),
            },
        )
    }
}

impl Copying<'_> {
    /// The bases of the deltas in the version's files.
    fn bases(&self) -> Result<ChunkSet> {
        let (state, mut bases) = (self.from.state(), ChunkSet::default());
        let has_deltas = |id: &ShelfId| state.shelves.get(id).is_some_and(|shelf| shelf.deltas > 0);
        if self.version.known_shelves().is_none_or(|shelves| shelves.iter().any(has_deltas)) {
            for piece in self.pieces() {
                if let CopyStep::Chunk(want) = piece? {
                    bases.extend(want.slot.kin.bases().iter().copied().map(Stretch::of));
                }
            }
        }
        Ok(bases)
    }

    fn send(
        &self,
        index: &Index,
        wanted: impl Fn(&CopyStep<Wanted>) -> bool,
        mut take: impl FnMut(CopyStep<Chunk>) -> Result<()>,
    ) -> Result<()> {
        let pieces = self.pieces().filter(|piece| piece.as_ref().map_or(true, &wanted));
        let weight = |piece: &CopyStep<Wanted>| {
            if let CopyStep::Chunk(want) = piece { want.slot.size as usize } else { 0 }
        };
        let limit = |passed| self.from.held_job_bytes(self.version.bytes.saturating_sub(passed));
        let held = |pieces: &Vec<CopyStep<Wanted>>| {
            held_bytes(pieces.iter().filter_map(|piece| {
                if let CopyStep::Chunk(want) = piece { Some(want) } else { None }
            }))
        };
        // One budget holds what is read and what is being sent.
        self.to.pipeline(|| self.from.read_pace().requests).run_weighed(
            batches_of(pieces, limit, weight),
            held,
            |pieces| self.fetch(pieces, index),
            |pieces| pieces.into_iter().try_for_each(&mut take),
        )
    }

    fn pieces(&self) -> impl Iterator<Item = Result<CopyStep<Wanted>>> {
        self.from.entries(self.version).flat_map(|entry| match self.pieces_of(entry) {
            Ok(pieces) => pieces,
            Err(error) => Box::new([Err(error)].into_iter()),
        })
    }

    fn pieces_of(
        &self,
        entry: Result<Entry>,
    ) -> Result<Box<dyn Iterator<Item = Result<CopyStep<Wanted>>> + '_>> {
        let entry = self.from.naming(self.version, b"", entry)?;
        let path = Arc::<[u8]>::from(&entry.path[..]);
        let chunks = self.from.naming(
            self.version,
            &path,
            entry.file().map(|file| self.from.chunks_of(file)).transpose(),
        )?;
        let piece = move |want| {
            let Want { address, slot, tag: (_, role) } =
                self.from.naming(self.version, &path, want)?;
            Ok(CopyStep::Chunk(Want { address, slot, tag: (role, path.clone()) }))
        };
        Ok(Box::new(chunks.into_iter().flatten().map(piece).chain([Ok(CopyStep::Entry(entry))])))
    }

    fn fetch(&self, pieces: Vec<CopyStep<Wanted>>, index: &Index) -> Result<Vec<CopyStep<Chunk>>> {
        let (mut done, mut lacking) = (Vec::new(), Vec::new());
        for piece in pieces {
            done.push(match piece {
                CopyStep::Entry(entry) => CopyStep::Entry(entry),
                CopyStep::Chunk(Want { address, slot, tag: (role, path) }) => {
                    let (hash, size) = (slot.hash, slot.size);
                    if index.lacks(&hash) {
                        lacking.push(Want { address, slot, tag: (done.len(), path) });
                    }
                    CopyStep::Chunk(Chunk { hash, size, role, frame: None, kin: Kin::default() })
                }
            });
        }
        self.from.fetch(lacking, &mut |Want { slot, tag: (position, path), .. }, fetched| {
            let fetched = self.from.naming(self.version, &path, fetched.map_err(Error::Damaged))?;
            if let CopyStep::Chunk(chunk) = &mut done[position] {
                let (frame, kin) = self.frame_for_target(&slot, fetched, index)?;
                (chunk.frame, chunk.kin) = (Some(frame), kin);
            }
            Ok(())
        })?;
        Ok(done)
    }

    fn frame_for_target(
        &self,
        slot: &Slot,
        Fetched { chunk, frame }: Fetched<'_>,
        index: &Index,
    ) -> Result<(Bytes, Kin)> {
        let may_be_delta = index.allows_deltas() && !index.is_damaged(&slot.hash);
        let in_target =
            |&base| index.get_plain(&self.from.slot(base).ok().filter(|_| may_be_delta)?.hash);
        if let Some(bases) = slot.kin.bases().iter().map(in_target).collect() {
            return Ok((Bytes::copy_from_slice(frame), Kin::new(bases, slot.kin.marks().into())));
        }
        let marks = self.from.options().limits.cut.marks(chunk);
        Ok((self.from.plain_frame(chunk, Codec::element_of(frame))?, Kin::new(Vec::new(), marks)))
    }
}
