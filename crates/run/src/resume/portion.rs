//! Restoring a checkpoint to one of several folders, each of which needs only some of it.
//!
//! What is not a shard is restored everywhere, through the zone if there is one. A shard that the
//! layout gives to one of this folder's ranks is restored here. With FUSE, the other shards are
//! fetched as they are read. Without it, only those that are known to be other ranks' are left empty.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::path::Path;

use tender_checkpoints::Kept;
use tender_layouts::{shards_among, sole_readers};
use tender_pool::{Content, Entry, Occupied, Outcome, PathContext, Restore, Result};

use super::fetch::{Fetcher, cannot_restore};
use super::lazy::Lazy;
use crate::capture::hold::system_time;
use crate::job::processes::threads;
use crate::nodes::ranks::FolderRanks;

/// Shards that are fewer and smaller than this are restored everywhere, as plain files.
const SHARDS_MIN: usize = 32;
const SHARD_BYTES_MIN: u64 = 1 << 20;

pub(crate) struct Portion<'a> {
    pub(crate) ranks: Option<&'a FolderRanks>,
    /// Whether every node that uses this folder can see this Tender's mounts.
    pub(crate) shares_mounts: bool,
    /// See [`crate::job::whereabouts::program_id`].
    pub(crate) program: u32,
    pub(crate) restores_all: bool,
    /// How the last attempt ended, if it resumed from this very point.
    pub(crate) last_try: Option<Outcome>,
    /// The mount that serves shards on demand, made when first wanted. The error is why there is
    /// none.
    pub(crate) lazy: OnceCell<std::result::Result<Lazy, String>>,
    /// The process's threads before the restore.
    pub(crate) earlier_threads: BTreeSet<u32>,
}

/// A checkpoint's files, by path.
type FilesByPath<'e> = BTreeMap<&'e str, &'e Entry>;

/// What becomes of a checkpoint's shards. Its other files are restored as on every node.
#[derive(Default)]
struct Shards<'a> {
    /// The shards that only this folder's ranks read.
    own: BTreeSet<&'a str>,
    left_out: BTreeSet<&'a str>,
    /// The mount that serves the shards that are left out. Without one, they are empty files.
    lazy: Option<&'a Lazy>,
}

impl Portion<'_> {
    /// Takes the on-demand mount, if one was made. Call it once the restore is over.
    pub(super) fn into_lazy(self) -> Option<Lazy> {
        let mut lazy = self.lazy.into_inner()?.ok()?;
        lazy.threads = &threads() - &self.earlier_threads;
        Some(lazy)
    }

    /// Chooses which shards to restore here, and tells the user.
    fn choose<'a>(
        &'a self,
        fetcher: Fetcher<'_>,
        kept: &Kept,
        files: &FilesByPath<'a>,
    ) -> Shards<'a> {
        let (Fetcher { pool, site, observer, .. }, path) = (fetcher, &kept.record.path);
        let all = shards_among(files.keys().copied());
        let bytes: u64 =
            all.iter().filter_map(|path| files[path].file()).map(|file| file.size).sum();
        if self.restores_all || all.len() < SHARDS_MIN && bytes < SHARD_BYTES_MIN {
            return Shards::default();
        }
        let has_room =
            tender_pool::free_bytes(&site.out).is_ok_and(|free| free > kept.version.bytes);
        if self.last_try == Some(Outcome::Failed) && has_room {
            observer.note(&format!(
                "restoring every shard of {path}, in case the last attempt failed for want of one"
            ));
            return Shards::default();
        }
        let (mut own, mut others) = (BTreeSet::new(), BTreeSet::new());
        if let Some(ranks) = self.ranks {
            for (path, rank) in sole_readers(all.iter().copied(), ranks.world) {
                if ranks.has(rank) { &mut own } else { &mut others }.insert(path);
            }
        }
        let lazy = if self.shares_mounts && kept.record.local_program == Some(self.program) {
            self.lazy.get_or_init(|| Lazy::mount(pool, site)).as_ref().map_err(String::as_str)
        } else {
            Err("the job may run where it cannot see Tender's mounts, such as in a container")
        };
        // A rank that fails for want of a shard may get the other nodes a signal.
        let may_have_failed = self.last_try == Some(Outcome::Preempted) && has_room;
        match lazy {
            Ok(lazy) => {
                let left_out = &all - &own;
                observer.note(&format!(
                    "{} shards of {path} are fetched only if this node's ranks read them",
                    left_out.len()
                ));
                Shards { own, left_out, lazy: Some(lazy) }
            }
            Err(cause) if others.is_empty() || may_have_failed => {
                observer.note(&format!("restoring every shard of {path}, since {cause}"));
                Shards::default()
            }
            Err(_) => {
                observer.note(&format!(
                    "{} shards of {path} are empty here, since only other nodes' ranks read them",
                    others.len()
                ));
                Shards { own, left_out: others, lazy: None }
            }
        }
    }

    /// Restores this folder's portion of a checkpoint. `replaced` are the paths at which this node
    /// has a file of its own.
    pub(super) fn restore(
        &self,
        fetcher: Fetcher<'_>,
        kept @ Kept { version, .. }: &Kept,
        (folder, occupied): (&Path, Occupied),
        replaced: &BTreeSet<Vec<u8>>,
    ) -> Result<()> {
        let through_zone = &fetcher.pool.reading(version);
        let entries = through_zone.entries(version).collect::<Result<Vec<_>>>();
        let entries = entries.map_err(|error| cannot_restore(version, error))?;
        let named =
            || entries.iter().filter_map(|entry| Some((str::from_utf8(&entry.path).ok()?, entry)));
        let files =
            named().filter(|(_, entry)| entry.file().is_some() && !replaced.contains(&entry.path));
        let files = FilesByPath::from_iter(files);
        let Shards { own, left_out, lazy } = self.choose(fetcher, kept, &files);

        let is_in = |paths: &BTreeSet<&str>, path: &[u8]| {
            str::from_utf8(path).is_ok_and(|path| paths.contains(path))
        };
        let is_common =
            |path: &[u8]| !is_in(&left_out, path) && !is_in(&own, path) && !replaced.contains(path);
        // Only a merge may choose nothing.
        let has_common = entries.iter().skip(1).any(|entry| is_common(&entry.path));
        let occupied = if has_common { occupied } else { Occupied::Merge };
        let common = Restore { only: Some(&is_common), occupied, ..Restore::default() };
        fetcher.get_by(through_zone, version, folder, common)?;

        // Frameworks rotate by their folders' times, which the shards will move.
        let folders = named()
            .filter(|(_, entry)| entry.content == Content::Folder)
            .map(|(path, _)| folder.join(path));
        let times = Vec::from_iter(
            folders.filter_map(|local| Some((fs::metadata(&local).ok()?.modified().ok()?, local))),
        );
        if !own.is_empty() {
            let only = |path: &[u8]| is_in(&own, path);
            let restore =
                Restore { only: Some(&only), occupied: Occupied::Merge, ..Restore::default() };
            fetcher.get_by(fetcher.pool, version, folder, restore)?;
        }
        let mut left_out = left_out.iter().map(|path| (*path, files[path]));
        match lazy {
            Some(lazy) => lazy.link(version, left_out, folder)?,
            None => {
                left_out.try_for_each(|(path, entry)| leave_empty(&folder.join(path), entry))?
            }
        }
        for (time, local) in times {
            let _ = File::open(local).and_then(|folder| folder.set_modified(time));
        }
        Ok(())
    }
}

/// DeepSpeed checks that every rank's shard exists, and otherwise goes on without its optimizer state.
fn leave_empty(place: &Path, entry: &Entry) -> Result<()> {
    File::create(place).and_then(|file| file.set_modified(system_time(entry.modified))).at(place)
}
