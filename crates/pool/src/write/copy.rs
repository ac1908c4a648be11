//! Copying a version to another pool: only the chunks missing there, as the frames that they are.

use std::sync::Arc;

use tender_storage::Bytes;

use super::builder::{Builder, Chunk};
use super::index::Index;
use super::{Draft, Filling};
use crate::pipeline::batches;
use crate::read::Want;
use crate::{Entry, Error, Name, Pool, Progress, Result, Role, Version};

impl Pool {
    /// Stores `version` of this pool in `target`, as the next version of `name`. Each chunk is
    /// checked as it leaves this pool, and read back from the target before the commit.
    pub fn copy(
        &self,
        version: &Version,
        target: &Pool,
        name: Name,
        progress: &Progress,
    ) -> Result<Arc<Version>> {
        let draft = Draft {
            step: version.step,
            checkpoint: version.checkpoint.clone(),
            ..Draft::new(name, version.kind)
        };
        target.store_alone("copy", &draft, &mut Copying { from: self, version, progress })
    }
}

struct Copying<'a> {
    from: &'a Pool,
    version: &'a Version,
    progress: &'a Progress,
}

enum Piece<C> {
    Chunk(C),
    /// Comes after its chunks.
    Entry(Entry),
}

/// A chunk, with its role and the path of its file.
type Wanted = Want<(Role, Arc<[u8]>)>;

impl Filling for Copying<'_> {
    fn fingerprints(&self) -> &[u32] {
        &self.version.sketch
    }

    fn reads_back(&self) -> bool {
        true
    }

    fn fill(&mut self, builder: &mut Builder<'_>) -> Result<()> {
        self.progress.start(self.version.bytes);
        let index = builder.index();
        let pieces =
            self.from.entries(self.version).flat_map(|entry| match self.pieces_of(entry) {
                Ok(pieces) => pieces,
                Err(error) => Box::new([Err(error)].into_iter()),
            });
        let weight = |piece: &Piece<Wanted>| {
            if let Piece::Chunk(want) = piece { want.slot.size as usize } else { 0 }
        };
        let jobs = batches(pieces, self.from.options().limits.read_bytes, weight);
        let mut take = |piece: Piece<Chunk>| match piece {
            Piece::Chunk(chunk) => {
                self.progress.advance(chunk.size.into()).and_then(|()| builder.chunk(chunk))
            }
            Piece::Entry(entry) if entry.file().is_some() => {
                let content = builder.take_file();
                builder.entry(&Entry { content, ..entry })
            }
            Piece::Entry(entry) => builder.entry(&entry),
        };
        self.from.downloads().run(
            jobs,
            |pieces| self.fetch(pieces, &index),
            |pieces| pieces.into_iter().try_for_each(&mut take),
        )
    }
}

impl Copying<'_> {
    fn pieces_of(
        &self,
        entry: Result<Entry>,
    ) -> Result<Box<dyn Iterator<Item = Result<Piece<Wanted>>> + '_>> {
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
            Ok(Piece::Chunk(Want { address, slot, tag: (role, path.clone()) }))
        };
        Ok(Box::new(chunks.into_iter().flatten().map(piece).chain([Ok(Piece::Entry(entry))])))
    }

    fn fetch(&self, pieces: Vec<Piece<Wanted>>, index: &Index) -> Result<Vec<Piece<Chunk>>> {
        let (mut done, mut lacking) = (Vec::new(), Vec::new());
        for piece in pieces {
            done.push(match piece {
                Piece::Entry(entry) => Piece::Entry(entry),
                Piece::Chunk(Want { address, slot, tag: (role, path) }) => {
                    if index.lacks(&slot.hash) {
                        lacking.push(Want { address, slot, tag: (done.len(), path) });
                    }
                    Piece::Chunk(Chunk { hash: slot.hash, size: slot.size, role, frame: None })
                }
            });
        }
        self.from.fetch(lacking, &mut |Want { tag: (position, path), .. }, fetched| {
            let fetched = self.from.naming(self.version, &path, fetched.map_err(Error::Damaged))?;
            if let Piece::Chunk(chunk) = &mut done[position] {
                chunk.frame = Some(Bytes::copy_from_slice(fetched.frame));
            }
            Ok(())
        })?;
        Ok(done)
    }
}
