//! Where this machine has plain copies of stored versions, so that a base need not be downloaded.
//!
//! The cache lists the folders that versions were put from or got to. A listed folder may have
//! changed or gone, so each chunk that is read from one is checked against its hash.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::earlier::holds;
use super::join;
use crate::chunk_set::Stretch;
use crate::ids::Address;
use crate::want::Want;
use crate::{Name, Pool, Result, ShelfId, Version, VersionId};

const LISTED_MAX: usize = 256;
/// The most copies that are walked, since each walk reads a manifest.
const WALKS_MAX: usize = 8;
/// The most chunks whose places are remembered, at 48 bytes each.
const CHUNKS_MAX: usize = 450_000;

#[derive(Serialize, Deserialize)]
struct KnownCopy {
    name: Name,
    number: u64,
    folder: PathBuf,
}

impl Pool {
    fn listed_copies(&self) -> Option<(PathBuf, Vec<KnownCopy>)> {
        let path = self.cache_file("copies", b"")?;
        let listed = fs::read(&path).ok().and_then(|json| serde_json::from_slice(&json).ok());
        Some((path, listed.unwrap_or_default()))
    }

    /// The live version that this machine last put from a folder, or got to it.
    pub fn version_in(&self, folder: &Path) -> Option<Arc<Version>> {
        let (folder, (_, listed)) = (folder.canonicalize().ok()?, self.listed_copies()?);
        let last = listed
            .into_iter()
            .rfind(|copy| copy.folder.canonicalize().is_ok_and(|own| own == folder))?;
        let state = self.state();
        state
            .held_now(VersionId { name: last.name, number: last.number })
            .map(|held| held.version.clone())
            .filter(|version| state.is_live(version))
    }

    /// Records that `folder` holds a copy of `version`. Of two processes that do this at once, one
    /// may not be remembered.
    pub(crate) fn note_copy(&self, version: &Version, folder: &Path) {
        let Some((path, mut listed)) = self.listed_copies() else { return };
        listed.retain(|old| old.folder != folder || old.name != version.name);
        listed.push(KnownCopy {
            name: version.name.clone(),
            number: version.number,
            folder: folder.into(),
        });
        let newest = &listed[listed.len().saturating_sub(LISTED_MAX)..];
        let _ = serde_json::to_vec(newest).map(|json| fs::write(path, json));
    }
}

pub(crate) struct Copies<'a> {
    pool: &'a Pool,
    found: Mutex<LocalCopies>,
}

#[derive(Default)]
struct LocalCopies {
    /// The copies that have not been walked, oldest first. `None` until they are needed.
    waiting: Option<Vec<(Arc<Version>, PathBuf)>>,
    walks: usize,
    /// Shelves for which no copy is left to walk.
    hopeless: BTreeSet<ShelfId>,
    /// The files of the walked copies. `None` for a file that has changed.
    files: Vec<Option<PathBuf>>,
    /// Where each chunk is: an index into `files`, and an offset.
    chunks: HashMap<Address, (usize, u64)>,
}

impl<'a> Copies<'a> {
    pub(crate) fn new(pool: &'a Pool) -> Self {
        Self { pool, found: Mutex::default() }
    }

    pub(crate) fn read(&self, chunk: &Want<()>) -> Option<Vec<u8>> {
        let (index, offset) = self.locate(chunk.address)?;
        let (path, mut bytes) = (self.found.lock().files[index].clone()?, Vec::new());
        if File::open(path).is_ok_and(|file| holds(&file, offset, &chunk.slot, &mut bytes)) {
            return Some(bytes);
        }
        self.found.lock().files[index] = None;
        None
    }

    fn locate(&self, address: Address) -> Option<(usize, u64)> {
        let found = &mut *self.found.lock();
        while !found.chunks.contains_key(&address)
            && found.walks < WALKS_MAX
            && !found.hopeless.contains(&address.shelf)
        {
            let waiting = found.waiting.get_or_insert_with(|| self.candidates());
            // The oldest version that needs a chunk is the one that has it in a file.
            match waiting
                .iter()
                .position(|(version, folder)| self.needs(version, address) && folder.exists())
            {
                Some(index) => {
                    let (version, folder) = waiting.remove(index);
                    found.walks += 1;
                    let _ = self.walk(&version, &folder, found);
                }
                None => _ = found.hopeless.insert(address.shelf),
            }
        }
        found.chunks.get(&address).copied()
    }

    fn candidates(&self) -> Vec<(Arc<Version>, PathBuf)> {
        let (state, (_, listed)) =
            (self.pool.state(), self.pool.listed_copies().unwrap_or_default());
        let held = |KnownCopy { name, number, folder }| {
            Some((state.held_now(VersionId { name, number })?.version.clone(), folder))
        };
        let mut candidates: Vec<_> = listed.into_iter().filter_map(held).collect();
        candidates.sort_by_key(|(version, _)| version.time);
        candidates
    }

    fn needs(&self, version: &Version, address: Address) -> bool {
        let covers = |stretch: &Stretch| {
            stretch.0 == address.shelf && stretch.ordinals().contains(&address.ordinal)
        };
        version.known_shelves().is_none_or(|shelves| shelves.contains(&address.shelf))
            && self.pool.stretches(&version.needs).is_ok_and(|needs| needs.iter().any(covers))
    }

    fn walk(&self, version: &Version, folder: &Path, found: &mut LocalCopies) -> Result<()> {
        let bytes_min = self.pool.options().limits.cut.base_bytes_min();
        for entry in self.pool.entries(version) {
            let entry = entry?;
            let Some(file) = entry.file().filter(|file| file.size >= bytes_min) else { continue };
            if found.chunks.len() >= CHUNKS_MAX {
                break;
            }
            let local = join(folder, &entry.path);
            if fs::metadata(&local)
                .is_ok_and(|metadata| metadata.is_file() && metadata.len() == file.size)
            {
                found.files.push(Some(local));
                for want in self.pool.chunks_of(file)?.take(CHUNKS_MAX - found.chunks.len()) {
                    let Want { address, slot, tag: (offset, _) } = want?;
                    if !slot.is_delta() {
                        found.chunks.insert(address, (found.files.len() - 1, offset));
                    }
                }
            }
        }
        Ok(())
    }
}
