//! Writing entries into a folder: requests, decoding and writing overlap, in whatever order is cheapest.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, Permissions};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::earlier::holds;
use super::join;
use super::staging::is_staging;
use super::target::{Target, set_modified};
use crate::error::catch_damage;
use crate::want::Want;
use crate::{Content, Entry, Error, Mtime, PathContext, Progress, Reader, Result};

/// Copying into a file is a fifth of a restore's work, so one writer at a time keeps up with this many cores.
const CORES_PER_WRITER: usize = 4;

/// The cause of the damage, for each path that has some. The empty path means the manifest.
pub(super) type DamageByPath = BTreeMap<Vec<u8>, String>;

pub(super) struct Unpacker<'a> {
    pub(super) pool: &'a Reader,
    pub(super) root: &'a Path,
    /// Whether files may be here already, wholly or in part.
    pub(super) resumed: bool,
    pub(super) progress: &'a Progress,
}

type WantedChunk = Want<(Arc<Target>, u64)>;
type Pieces<'a> = Box<dyn Iterator<Item = Result<WantedChunk>> + 'a>;

impl Unpacker<'_> {
    /// Writes the entries. Folders are left writable and private, for the caller to finish. Links
    /// are made last, so that nothing is written through one.
    pub(super) fn unpack(
        &self,
        entries: impl Iterator<Item = Result<Entry>>,
    ) -> Result<DamageByPath> {
        let (mut unplanned, mut damage, mut links) =
            (DamageByPath::new(), DamageByPath::new(), Vec::new());
        let mut last_folder = PathBuf::new();
        create_folders(self.root)?;
        let pieces = entries.flat_map(|entry| {
            let path = entry.as_ref().map(|entry| entry.path.clone()).unwrap_or_default();
            match catch_damage(
                entry.and_then(|entry| self.begin(entry, &mut last_folder, &mut links)),
            ) {
                Ok(Ok(pieces)) => pieces,
                Ok(Err(cause)) => {
                    unplanned.entry(path).or_insert(cause);
                    Box::new(std::iter::empty())
                }
                Err(error) => Box::new([Err(error)].into_iter()),
            }
        });
        let bytes = self.progress.position().1;
        self.pool.in_any_order(
            pieces,
            bytes,
            |pieces| self.write(pieces),
            |damaged| damage.extend(damaged),
        )?;
        damage.append(&mut unplanned);
        for (local, target, modified) in links {
            match std::os::unix::fs::symlink(&target, &local) {
                Err(_) if fs::read_link(&local).is_ok_and(|found| found == target) => {}
                made => made.at(&local)?,
            }
            set_modified(&local, modified).at(&local)?;
        }
        Ok(damage)
    }

    fn begin(
        &self,
        entry: Entry,
        last_folder: &mut PathBuf,
        links: &mut Vec<(PathBuf, PathBuf, Mtime)>,
    ) -> Result<Pieces<'_>> {
        if is_staging(&entry.path) {
            return Err(Error::Damaged("its name is reserved for a `get` under way".into()));
        }
        let local = join(self.root, &entry.path);
        let folder = local.parent().filter(|_| entry.content != Content::Folder).unwrap_or(&local);
        if folder.as_os_str() != last_folder.as_os_str() {
            create_folders(folder)?;
            *last_folder = folder.into();
        }
        let file = match entry.content {
            Content::File(file) => file,
            Content::Folder => return Ok(Box::new(std::iter::empty())),
            Content::Link(target) => {
                links.push((local, join(Path::new(""), &target), entry.modified));
                return Ok(Box::new(std::iter::empty()));
            }
        };
        let chunks = self.pool.chunks_of(&file)?;
        if self.resumed && fs::symlink_metadata(&local).is_ok_and(|metadata| metadata.is_file()) {
            fs::set_permissions(&local, Permissions::from_mode(0o600)).at(&local)?;
        }
        let limits = self.pool.options().limits;
        let mut target = Target::new(entry.path, local, entry.mode, entry.modified, file.size);
        if file.size > limits.read_bytes as u64 {
            target.keep_open();
            if self.is_dense(&file)? {
                target.reserve(!self.resumed && limits.cores > CORES_PER_WRITER);
            }
        }
        if file.size == 0 {
            target.count(0).at(&target.local)?;
        }
        let target = Arc::new(target);
        Ok(Box::new(chunks.map(move |want| {
            want.map(|Want { address, slot, tag }| Want {
                address,
                slot,
                tag: (target.clone(), tag.0),
            })
        })))
    }

    /// Whether no large chunk of a file shrank enough to be mostly zeros.
    fn is_dense(&self, file: &crate::FileContent) -> Result<bool> {
        for want in self.pool.chunks_of(file)? {
            let slot = want?.slot;
            if slot.size >= 256 << 10 && slot.place.length < slot.size / 5 * 3 {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn write(&self, pieces: Vec<WantedChunk>) -> Result<DamageByPath> {
        let (mut missing, mut buffer) = (Vec::with_capacity(pieces.len()), Vec::new());
        for piece in pieces {
            let (target, offset) = &piece.tag;
            let existing = self.resumed.then(|| target.open().ok()).flatten();
            if existing.is_some_and(|file| holds(&file, *offset, &piece.slot, &mut buffer)) {
                target.count(piece.slot.size.into()).at(&target.local)?;
                self.progress.advance(piece.slot.size.into())?;
            } else if self.pool.earlier().is_some_and(|earlier| {
                earlier.read(Some((&target.path, *offset)), &piece.slot, &mut buffer)
            }) {
                target.write(&buffer, *offset, self.resumed).at(&target.local)?;
                self.progress.advance(piece.slot.size.into())?;
            } else {
                missing.push(piece);
            }
        }
        let mut damage = DamageByPath::new();
        self.pool.read_chunks(
            missing,
            &mut |Want { slot, tag: (target, offset), .. }, fetched| match fetched {
                Ok(chunk) => {
                    target.write(chunk, offset, self.resumed).at(&target.local)?;
                    self.progress.advance(slot.size.into())
                }
                Err(cause) => {
                    damage.insert(target.path.clone(), cause);
                    Ok(())
                }
            },
        )?;
        Ok(damage)
    }
}

fn create_folders(folder: &Path) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder).at(folder)
}
