//! Remembering the packs in which any reader has found damage.
//!
//! A note is one empty object, so a reader needs no lease and no entry. It is only a hint: the next
//! writer that would share the pack, or `verify`, reads the pack, records what it finds, and removes
//! the note. A reader that may not write to the pool leaves the note in this machine's cache.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use crate::{ObjectId, Pool, Result};

const SUSPECTS: &str = "suspects/";

impl Pool {
    fn local_suspects(&self) -> Option<PathBuf> {
        self.cache_file("suspects", b"")
    }

    /// Notes a pack as suspect. Returns false if this handle has already noted it.
    pub(crate) fn suspect(&self, pack: ObjectId) -> bool {
        if !self.suspected().insert(pack) {
            return false;
        }
        let is_noted = self.state().features.check_writable().is_ok()
            && self.store().put(&format!("{SUSPECTS}{pack}"), Vec::new()).is_ok();
        if let Some(folder) = self.local_suspects().filter(|_| !is_noted) {
            let _ = fs::create_dir_all(&folder)
                .and_then(|()| fs::write(folder.join(pack.to_string()), ""));
        }
        true
    }

    pub(crate) fn suspects(&self) -> Result<BTreeSet<ObjectId>> {
        let mut packs = self.suspected().clone();
        self.store().list(SUSPECTS, "", &mut |note| {
            packs.extend(ObjectId::parse(&note.key[SUSPECTS.len()..]))
        })?;
        let local = self.local_suspects().and_then(|folder| fs::read_dir(folder).ok());
        let names = local.into_iter().flatten().flatten().map(|note| note.file_name());
        packs.extend(names.filter_map(|name| ObjectId::parse(name.to_str()?)));
        Ok(packs)
    }

    /// Removes the note for a pack that is gone, or whose damage has been repaired or recorded. A
    /// note that stays only costs a read.
    pub(crate) fn clear_suspect(&self, pack: ObjectId) {
        self.suspected().remove(&pack);
        let _ = self.store().delete(&format!("{SUSPECTS}{pack}"));
        let _ = self.local_suspects().map(|folder| fs::remove_file(folder.join(pack.to_string())));
    }
}
