//! `get`: making a folder equal to a version.

use std::collections::{BTreeSet, VecDeque};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use tender_codec::Hash;
use tender_storage::ErrorKind;

use super::staging::{STAGING, Staging};
use super::target::set_modified;
use super::unpack::{DamageByPath, Unpacker};
use super::walk::{Links, Walk};
use super::{Earlier, join, remove_tree};
use crate::manifest::{is_below, path_order};
use crate::{
    Content, DamagedFile, Entry, Error, PathContext, Progress, Reader, Result, Version, show_path,
};

/// What to do about other things at the destination.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Occupied {
    #[default]
    Refuse,
    /// Delete the other things, once the version has arrived whole.
    Replace,
    /// Leave the other things, unless the version has the same path.
    Merge,
}

type PathFilter<'a> = dyn Fn(&[u8]) -> bool + Sync + 'a;

#[derive(Clone, Copy, Default)]
pub struct Restore<'a> {
    /// Chooses paths. The folders above a chosen path come with it.
    pub only: Option<&'a PathFilter<'a>>,
    pub occupied: Occupied,
    /// Deliver what is sound and list the rest, instead of failing.
    pub skip_damaged: bool,
}

#[derive(Debug, Default)]
pub struct Restored {
    pub files: u64,
    pub bytes: u64,
    pub damaged: Vec<DamagedFile>,
    /// The damaged files of which the destination already had a copy. It is left as it was, and is not checked.
    pub kept: Vec<String>,
}

impl Restore<'_> {
    pub(crate) fn selects(&self, path: &[u8]) -> bool {
        self.only.is_none_or(|only| only(path))
    }

    pub(crate) fn check_matched(&self, version: &Version, matched: bool) -> Result<()> {
        if matched || self.only.is_none() || self.occupied == Occupied::Merge {
            return Ok(());
        }
        Err(Error::Missing(format!(
            "nothing in {version} matches; `tender files {version}` lists what it has"
        )))
    }
}

impl Restored {
    pub(crate) fn count(&mut self, bytes: u64) {
        self.files += 1;
        self.bytes += bytes;
    }
}

impl Reader {
    /// Writes a version to a folder. Until it is all there and checked, the folder is untouched.
    pub fn get(
        &self,
        version: &Version,
        destination: &Path,
        restore: &Restore<'_>,
        progress: &Progress,
    ) -> Result<Restored> {
        let destination = &destination
            .canonicalize()
            .or_else(|_| std::path::absolute(destination))
            .at(destination)?;
        self.check_destination(destination, restore)?;
        let existed = destination.exists();
        let present = match restore.occupied {
            Occupied::Refuse if existed => {
                self.naming(version, b"", self.already_there(version, destination, restore))?
            }
            _ => BTreeSet::new(),
        };
        let mut restored =
            Restored { files: version.files, bytes: version.bytes, ..Restored::default() };
        let mut chosen = Hash::default();
        if restore.only.is_some() {
            restored = Restored::default();
            let mut matched = false;
            for entry in self.selected(version, restore) {
                let entry = match entry {
                    Err(Error::Damaged(_)) if restore.skip_damaged => continue,
                    entry => self.naming(version, b"", entry)?,
                };
                matched |= !entry.path.is_empty();
                entry.file().into_iter().for_each(|file| restored.count(file.size));
                chosen = Hash::of_parts(&[&chosen.0, &entry.path]);
            }
            restore.check_matched(version, matched)?;
        }
        progress.start(restored.bytes);

        let staging =
            Staging::open(destination, Hash::of_parts(&[&version.root.hash.0, &chosen.0]))?;
        let mut folders = Vec::new();
        let entries = self.selected(version, restore).filter(|entry| match entry {
            Ok(entry) if entry.content == Content::Folder => {
                folders.push(entry.clone());
                true
            }
            Ok(entry) => !present.contains(&entry.path),
            Err(_) => true,
        });
        let reader = match restore.occupied {
            Occupied::Replace if existed => {
                &self.reusing(Earlier::in_folder(self, destination, version, progress)?)
            }
            _ => self,
        };
        let damage = match reader.stage(version, entries, &staging, restore, progress) {
            Ok(damage) => damage,
            // What arrived is kept for the next try, unless that would fail the same way or the disk is full.
            Err(error)
                if matches!(error, Error::Cancelled)
                    || error.storage_kind().is_some_and(|kind| kind != ErrorKind::Full) =>
            {
                return Err(error);
            }
            Err(error) => return staging.discard().and(Err(error)),
        };
        // With part of the manifest lost, any file there may be one that could not be delivered.
        let mut replaces = restore.occupied == Occupied::Replace && !damage.contains_key(&b""[..]);
        for path in damage.keys().filter(|path| has_file(destination, path)) {
            restored.kept.push(show_path(path));
            replaces = replaces
                && fs::hard_link(join(destination, path), join(&staging.tree(), path)).is_ok();
        }
        restored.damaged = damaged_files(damage);
        for folder in &mut folders {
            // A folder that is there already is opened to nobody new.
            let found = fs::symlink_metadata(join(destination, &folder.path))
                .ok()
                .filter(fs::Metadata::is_dir);
            folder.mode &= found.map_or(u32::MAX, |found| found.permissions().mode() | !0o077);
        }
        staging.publish(destination, replaces)?;
        for Entry { path, mode, modified, .. } in folders.iter().rev() {
            if path.is_empty() && existed && restore.occupied == Occupied::Merge {
                continue;
            }
            let local = join(destination, path);
            let finished = set_modified(&local, *modified)
                .and_then(|()| fs::set_permissions(&local, Permissions::from_mode(*mode)));
            // A folder that was already there may be someone else's.
            if !existed {
                finished.at(&local)?;
            }
        }
        self.pool().note_copy(version, destination);
        Ok(restored)
    }

    /// Whether an interrupted `get` has left something in a folder.
    pub fn is_part_way(folder: &Path) -> bool {
        folder.join(STAGING).exists()
    }

    /// Empties a folder, provided that all in it is shown to be the version's.
    pub fn remove_copy(&self, version: &Version, folder: &Path) -> Result<()> {
        let present = self.already_there(version, folder, &Restore::default())?;
        present.iter().rev().map(|path| join(folder, path)).try_for_each(|local| {
            let is_folder = fs::symlink_metadata(&local).is_ok_and(|found| found.is_dir());
            if is_folder { fs::remove_dir(&local) } else { fs::remove_file(&local) }.at(&local)
        })
    }

    fn stage(
        &self,
        version: &Version,
        entries: impl Iterator<Item = Result<Entry>>,
        staging: &Staging,
        restore: &Restore<'_>,
        progress: &Progress,
    ) -> Result<DamageByPath> {
        let root = &staging.tree();
        let damage = self.naming(
            version,
            b"",
            Unpacker { pool: self, root, resumed: staging.resumed, progress }.unpack(entries),
        )?;
        for path in damage.keys().filter(|path| !path.is_empty()) {
            remove_tree(&join(root, path)).at(root)?;
        }
        if damage.is_empty() || restore.skip_damaged {
            Ok(damage)
        } else {
            Err(self.blame(version, damaged_files(damage)))
        }
    }

    fn check_destination(&self, destination: &Path, restore: &Restore<'_>) -> Result<()> {
        let state = self.state();
        let tiers = state.tiers.iter().filter_map(|(name, place)| place.root(name).ok());
        let own = tiers
            .chain([self.location().clone()])
            .filter_map(|place| place.folder()?.canonicalize().ok());
        let own = Vec::from_iter(own);
        let fault = if fs::symlink_metadata(destination).is_ok_and(|metadata| !metadata.is_dir()) {
            "is not a folder"
        } else if own.iter().any(|own| destination.starts_with(own)) {
            "is inside the pool"
        } else if restore.occupied == Occupied::Replace
            && own.iter().any(|own| own.starts_with(destination))
        {
            "holds the pool, or a tier of it"
        } else {
            return Ok(());
        };
        Err(Error::Refused(format!(
            "{} {fault}; choose another destination",
            destination.display()
        )))
    }

    /// The paths at the destination, provided that each is what the version has there.
    fn already_there(
        &self,
        version: &Version,
        destination: &Path,
        restore: &Restore<'_>,
    ) -> Result<BTreeSet<Vec<u8>>> {
        let mut present = BTreeSet::new();
        // All of the version is welcome, so that one part of it can be got after another.
        let mut entries = self.entries(version).peekable();
        for found in Walk::new(destination, Links::None, &|path, _| {
            path != STAGING.as_bytes() && path != b"lost+found"
        })
        .skip(1)
        {
            let (path, metadata) = found?;
            let before = |entry: &Result<Entry>| {
                entry
                    .as_ref()
                    .map_or(restore.skip_damaged, |entry| path_order(&entry.path, &path).is_lt())
            };
            while entries.next_if(before).is_some() {}
            let entry = entries.next().transpose()?.filter(|entry| entry.path == path);
            if !entry.map_or(Ok(false), |entry| {
                self.is_same(&entry, &join(destination, &path), &metadata)
            })? {
                let (folder, path) = (destination.display(), show_path(&path));
                return Err(Error::Refused(format!(
                    "{folder} holds {path}, which is not from {version}; choose an empty folder, or add --replace to delete what is there"
                )));
            }
            present.insert(path);
        }
        Ok(present)
    }

    /// The chosen entries, each after the folders above it.
    pub(super) fn selected<'a>(
        &'a self,
        version: &Version,
        restore: &'a Restore<'_>,
    ) -> impl Iterator<Item = Result<Entry>> + 'a {
        let mut above = VecDeque::<Entry>::new();
        self.entries(version).flat_map(move |entry| {
            let mut due = 0;
            let chosen = match entry {
                Ok(entry) => {
                    above.retain(|folder| is_below(&entry.path, &folder.path));
                    if entry.path.is_empty() || restore.selects(&entry.path) {
                        due = above.len();
                        Some(Ok(entry))
                    } else {
                        above.extend(Some(entry).filter(|entry| entry.content == Content::Folder));
                        None
                    }
                }
                Err(error) => Some(Err(error)),
            };
            above.drain(..due).map(Ok).collect::<Vec<_>>().into_iter().chain(chosen)
        })
    }
}

fn damaged_files(damage: DamageByPath) -> Vec<DamagedFile> {
    damage.into_iter().map(|(path, cause)| DamagedFile::new(&path, cause)).collect()
}

/// Whether a file or a link is at a path in the folder, with no link on the way to it.
fn has_file(folder: &Path, path: &[u8]) -> bool {
    let local = join(folder, path);
    fs::symlink_metadata(&local).is_ok_and(|found| !found.is_dir())
        && local.parent().is_some_and(|above| above.canonicalize().is_ok_and(|real| real == above))
}
