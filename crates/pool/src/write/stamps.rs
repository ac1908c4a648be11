//! Knowing that a file is unchanged since the last `put`, without reading it.
//!
//! This machine's cache keeps one hash for each file that it stored, over the file's stamp and the
//! digest that its bytes had. If today's stamp and the previous version's digest give a known hash,
//! that version's chunks are the file's.

use std::fs;
use std::iter::Peekable;
use std::path::PathBuf;
use std::sync::Arc;

use tender_codec::Hash;

use super::{Deltas, Draft, SourceEntry, SourceEntryKind};

use crate::manifest::path_order;
use crate::{Content, Entry, FileContent, Name, Pool, Result, Version};

type Seal = [u8; 16];

/// The version of the seals. It changes with the conditions under which a file gets a seal, so that
/// none made under weaker ones matches.
const SEALS: &[u8] = b"2";

fn seal(stamp: &Hash, file: &FileContent) -> Seal {
    Hash::of_parts(&[SEALS, &stamp.0, &file.digest]).prefix()
}

/// The seals of the files being stored now.
pub(super) struct Stamps {
    path: Option<PathBuf>,
    seals: Vec<Seal>,
}

impl Stamps {
    pub(super) fn new(pool: &Pool, name: &Name) -> Self {
        Self { path: pool.cache_file("stamps", name.as_str().as_bytes()), seals: Vec::new() }
    }

    pub(super) fn record(&mut self, stamp: Option<Hash>, entry: &Entry) {
        self.seals.extend(stamp.zip(entry.file()).map(|(stamp, file)| seal(&stamp, file)));
    }

    /// Writes the seals to the cache. A file that is torn or mixed with another's only fails to
    /// match.
    pub(super) fn save(mut self) {
        self.seals.sort_unstable();
        let _ = self.path.map(|path| fs::write(path, self.seals.as_flattened()));
    }
}

/// Walks the previous version beside the source.
pub(super) struct Unchanged<'a> {
    pool: &'a Pool,
    deltas: Deltas,
    seals: Vec<u8>,
    previous: Peekable<Box<dyn Iterator<Item = Entry> + 'a>>,
}

impl<'a> Unchanged<'a> {
    pub(super) fn new(pool: &'a Pool, draft: &Draft, stamps: &Stamps) -> Option<Self> {
        let path = stamps.path.as_ref().filter(|_| !draft.reread)?;
        let seals = fs::read(path).ok().filter(|seals| !seals.is_empty())?;
        // Which files have the NaNs and infinities is not recorded, so they are all counted again.
        let is_finite =
            |version: &Arc<Version>| version.nonfinite.is_none_or(|count| count.total() == 0);
        let entries =
            pool.entries(&*super::previous(&pool.state(), &draft.name).filter(is_finite)?);
        let previous: Box<dyn Iterator<Item = Entry>> = Box::new(entries.filter_map(Result::ok));
        Some(Self { pool, deltas: draft.deltas, seals, previous: previous.peekable() })
    }

    /// The stored content of an item, if it is unchanged. Items must come in path order.
    pub(super) fn content_of(&mut self, item: &SourceEntry) -> Result<Option<Content>> {
        let SourceEntryKind::File { stamp: Some(stamp), .. } = &item.kind else { return Ok(None) };
        while self.previous.next_if(|entry| path_order(&entry.path, &item.path).is_lt()).is_some() {
        }
        let Some(Entry { content: Content::File(file), .. }) =
            self.previous.next_if(|entry| entry.path == item.path)
        else {
            return Ok(None);
        };
        if self.seals.as_chunks().0.binary_search(&seal(stamp, &file)).is_err() {
            return Ok(None);
        }
        for address in file.extents.iter().flat_map(|extent| extent.chunks.addresses()) {
            if self
                .pool
                .usable(address)?
                .is_none_or(|slot| slot.is_delta() && self.deltas == Deltas::Off)
            {
                return Ok(None);
            }
        }
        Ok(Some(Content::File(file)))
    }
}
