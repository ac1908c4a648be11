//! Checking a pool, naming what is damaged, and repairing what has a sound twin.

mod journal;
mod shelves;

use std::sync::Arc;

use serde::Serialize;
use tender_storage::Bytes;

use crate::chunk_set::Stretch;
use crate::error::{catch_damage, if_readable};
use crate::{
    ChunkSet, DamagedFile, Error, FileContent, MetaRef, ObjectId, Pool, Progress, Result, Version,
};
use shelves::Damage;

#[derive(Debug, Default, Serialize)]
pub struct Verification {
    pub versions: u64,
    /// Stored bytes that were read and matched against their hashes.
    pub read_bytes: u64,
    /// Stored bytes that could not be checked, because they are in an archive and not thawed.
    pub archived_bytes: u64,
    pub damaged: Vec<DamagedVersion>,
    /// Copies that were missing or wrong and have been written again.
    pub repaired: Vec<String>,
    /// Faults outside any one version, and repairs that could not be written.
    pub problems: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct DamagedVersion {
    #[serde(rename = "ref")]
    pub version: String,
    pub files: Vec<DamagedFile>,
}

impl Verification {
    pub fn is_sound(&self) -> bool {
        self.damaged.is_empty() && self.problems.is_empty()
    }

    fn absorb(&mut self, other: Self) {
        self.versions += other.versions;
        self.read_bytes += other.read_bytes;
        self.damaged.extend(other.damaged);
        self.repaired.extend(other.repaired);
        self.problems.extend(other.problems);
    }
}

impl Pool {
    /// Checks some versions, or with `None` the journal and every version, the trash included.
    ///
    /// Without `deep` it reads the journal, tables and manifests, and checks that each pack is
    /// there at its size. With `deep` it also reads every chunk. Damage is recorded in the pool if
    /// this user may write there.
    pub fn verify(
        &self,
        only: Option<Vec<Arc<Version>>>,
        deep: bool,
        progress: &Progress,
    ) -> Result<Verification> {
        let mut found =
            if only.is_none() { self.verify_journal()? } else { Verification::default() };
        let versions =
            only.unwrap_or_else(|| self.state().held().map(|held| held.version.clone()).collect());
        let mut needed = ChunkSet::default();
        for version in &versions {
            needed.extend(catch_damage(self.stretches(&version.needs))?.unwrap_or_default());
        }
        let damage = self.verify_shelves(&needed, deep, progress, &mut found)?;
        self.transfers().run(
            versions.iter().map(Ok),
            |version| self.verify_version(version, &damage),
            |more| {
                found.absorb(more);
                progress.advance(0)
            },
        )?;
        Ok(found)
    }

    fn verify_version(&self, version: &Version, damage: &Damage) -> Result<Verification> {
        let mut found = Verification { versions: 1, ..Verification::default() };
        version
            .needs
            .pointer()
            .map_or(Ok(()), |pointer| self.verify_copies(pointer, &mut found))?;
        let mut files = Vec::new();
        let needs = catch_damage(self.needed_by([version]))?
            .inspect_err(|cause| files.push(DamagedFile::new(b"", cause.clone())));
        for entry in self.entries(version) {
            let (path, checked) = match entry {
                Ok(entry) => {
                    let checked = entry
                        .file()
                        .map_or(Ok(()), |file| self.verify_file(file, needs.as_ref().ok(), damage));
                    (entry.path, checked)
                }
                Err(error) => (Vec::new(), Err(error)),
            };
            files.extend(catch_damage(checked)?.err().map(|cause| DamagedFile::new(&path, cause)));
        }
        // A version that was removed during the check is not damaged.
        if let Some(held) = self.state().held_now(version.id()).filter(|_| !files.is_empty()) {
            found.damaged.push(DamagedVersion { version: held.version.to_string(), files });
        }
        Ok(found)
    }

    fn verify_file(
        &self,
        file: &FileContent,
        needs: Option<&ChunkSet>,
        damage: &Damage,
    ) -> Result<()> {
        let check_listed = |chunks: Stretch| {
            if needs.is_none_or(|needs| needs.covers(chunks)) {
                Ok(())
            } else {
                Err(Error::Damaged("it uses chunks that its version does not list".into()))
            }
        };
        let check_sound = |address| {
            damage.get(&address).map_or(Ok(()), |cause| Err(Error::Damaged(cause.to_string())))
        };
        file.extents.iter().try_for_each(|extent| check_listed(extent.chunks))?;
        for want in self.chunks_of(file)? {
            let want = want?;
            check_sound(want.address)?;
            for &base in want.slot.kin.bases() {
                check_listed(Stretch::of(base))?;
                self.slot(base).and_then(|_| check_sound(base))?;
            }
        }
        Ok(())
    }

    fn verify_copies(&self, pointer: &MetaRef, found: &mut Verification) -> Result<()> {
        self.repair_twin(pointer.object, pointer.keys(), |key| self.meta_copy(pointer, key), found)
    }

    /// Repairs either copy of a mirrored object from the other. `read` returns a copy only if it is sound.
    fn repair_twin(
        &self,
        object: ObjectId,
        [key, mirror]: [String; 2],
        read: impl Fn(&str) -> Result<Option<Bytes>>,
        found: &mut Verification,
    ) -> Result<()> {
        // A copy that the bucket has archived is written again too, since a read needs it at once.
        let read = |key: &str| if_readable(read(key)).map(Option::flatten);
        let (bad_key, sound) = match (read(&key)?, read(&mirror)?) {
            (None, Some(sound)) => (key, sound),
            (Some(sound), None) => (mirror, sound),
            // When both are lost, whatever needs them says so.
            _ => return Ok(()),
        };
        // A tidy deletes the two copies one after the other.
        self.refresh()?;
        if self.state().named_objects().contains(&object.position()) {
            self.repair(bad_key, sound, found);
        }
        Ok(())
    }

    fn repair(&self, key: String, sound: Bytes, found: &mut Verification) {
        match self.store().put(&key, vec![sound]) {
            Ok(()) => found.repaired.push(key),
            Err(error) => found.problems.push(format!(
                "{key} is missing or damaged, and its mirror could not be copied over it: {error}"
            )),
        }
    }
}
