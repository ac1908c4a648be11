//! What the simulation, the fuzzers and the benchmark need from inside the pool.

mod fabricate;
pub mod parsers;

use std::collections::BTreeMap;
use std::io;

pub use fabricate::Fabricator;
use tender_codec::{CutSizes, Hash, ReadAt};

use crate::{
    Content, Limits, Mtime, ObjectId, Pool, Result, Role, Source, SourceEntry, SourceEntryKind,
    SourceFile, State, Version,
};

/// Limits so small that a few kilobytes cross every boundary, and all on the caller's thread.
pub const TINY: Limits = Limits {
    cores: 0,
    memory_bytes: 0,
    cut: CutSizes { chunk_bytes: 256, tensor_bytes_min: 32 },
    pack_bytes: 600,
    read_bytes: 512,
    shelf_chunks: 9,
    page_entries: 3,
    inline_needs: 3,
    summary_entries: 3,
};

/// A folder of files, in memory. Names have no `/`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct MemoryFiles(pub BTreeMap<Vec<u8>, Vec<u8>>);

impl MemoryFiles {
    pub fn read(pool: &Pool, version: &Version) -> Result<Self> {
        let mut files = Self::default();
        for entry in pool.entries(version) {
            let entry = pool.naming(version, b"", entry)?;
            if entry.file().is_some() {
                files.0.insert(entry.path.clone(), pool.read_to_vec(version, &entry)?);
            }
        }
        Ok(files)
    }
}

/// The keys of the packs and tables that shelves name.
pub fn named_keys(state: &State) -> Vec<String> {
    let spans = state.shelves.values().flat_map(|shelf| &shelf.packs);
    let packs = spans.flat_map(|span| span.ids().map(ObjectId::pack_key));
    packs.chain(state.shelves.values().map(|shelf| shelf.table.object.meta_key())).collect()
}

/// The first byte of each frame of a version's files.
pub fn codecs_in(pool: &Pool, version: &Version) -> Result<Vec<u8>> {
    let mut codecs = Vec::new();
    let read = pool.entries(version).try_for_each(|entry| {
        let Content::File(file) = entry?.content else { return Ok(()) };
        pool.fetch(pool.chunks_of(&file)?.collect::<Result<_>>()?, &mut |_, fetched| {
            codecs.extend(fetched.ok().and_then(|fetched| fetched.frame.first()));
            Ok(())
        })
    });
    pool.naming(version, b"", read).map(|()| codecs)
}

impl Source for MemoryFiles {
    fn items(&self) -> Box<dyn Iterator<Item = Result<SourceEntry>> + '_> {
        let item = |path: &[u8], kind| {
            Ok(SourceEntry { path: path.into(), mode: 0o700, modified: Mtime::default(), kind })
        };
        let files = self.0.iter().map(move |(path, bytes)| {
            item(
                path,
                SourceEntryKind::File {
                    size: bytes.len() as u64,
                    role: Role::Other,
                    stamp: Some(Hash::of(bytes)),
                },
            )
        });
        Box::new([item(b"", SourceEntryKind::Folder)].into_iter().chain(files))
    }

    fn open(&self, item: &SourceEntry) -> Result<Box<dyn SourceFile>> {
        Ok(Box::new(Unchanging(self.0.get(&item.path).cloned().unwrap_or_default())))
    }

    fn describe(&self, path: &[u8]) -> String {
        crate::show_path(path)
    }
}

struct Unchanging(Vec<u8>);

impl ReadAt for Unchanging {
    fn size(&self) -> u64 {
        self.0.size()
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.0.read_at(offset, buffer)
    }
}

impl SourceFile for Unchanging {
    fn is_unchanged(&self) -> bool {
        true
    }
}
