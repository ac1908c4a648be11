//! Giving a node that has a folder of its own what was its alone: its output, the loose files that
//! it saved beside a checkpoint, and its own copies of the files that several nodes save at one path.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tender_checkpoints::{Kept, LooseFiles, candidate_of, loose_folder_of, node_files_of};
use tender_pool::{Content, PathContext, Restore, Result, Stamp, Version, is_below, remove_tree};

use super::fetch::{Fetcher, STAGING, cannot_restore};
use super::plan::ResumePlan;
use crate::nodes::crew::folder_of;

impl Fetcher<'_> {
    fn node_files(&self, Kept { version, record, .. }: &Kept) -> Vec<Arc<Version>> {
        let is_own_record = Some(record) == version.checkpoint.as_ref();
        node_files_of(&self.pool.state(), version)
            .into_iter()
            .filter(|_| is_own_record)
            .cloned()
            .collect()
    }

    /// The paths in a checkpoint at which [`Self::restore_node_files`] puts a node's own copy.
    pub(super) fn paths_of_node_files(&self, kept: &Kept, node: u32) -> Result<BTreeSet<Vec<u8>>> {
        let (folder, mut paths) = (format!("{node}/"), BTreeSet::new());
        for own in self.node_files(kept) {
            for entry in self.pool.entries(&own) {
                let entry = entry.map_err(|error| cannot_restore(&own, error))?;
                let path = entry.path.strip_prefix(folder.as_bytes());
                paths.extend(path.filter(|_| entry.content != Content::Folder).map(Vec::from));
            }
        }
        Ok(paths)
    }

    /// Restores a node's own copies of a checkpoint's files. Call it once the checkpoint is in
    /// place.
    pub(super) fn restore_node_files(&self, kept: &Kept, node: u32) -> Result<()> {
        let root = self.site.out.join(candidate_of(&kept.record).root());
        for own in self.node_files(kept) {
            self.restore_below(&own, &node.to_string(), &root, |_| true)?;
        }
        Ok(())
    }

    /// Puts a node's loose files back as they were at the plan's checkpoint. The job's later copies
    /// are moved aside, unless they have only just been `restored` from the output.
    pub(super) fn restore_loose_files(
        &self,
        plan: &ResumePlan,
        node: u32,
        restored: &[PathBuf],
        time: &str,
    ) -> Result<Vec<PathBuf>> {
        let (Some(Kept { version: checkpoint, .. }), out) = (plan.main(), &self.site.out) else {
            return Ok(Vec::new());
        };
        let loose = LooseFiles::of(self.pool, checkpoint)
            .map_err(|error| cannot_restore(checkpoint, error))?;
        let Some(LooseFiles { version, files }) = loose else { return Ok(Vec::new()) };
        let mut wanted = BTreeSet::new();
        for (_, path, stamp) in files.into_iter().filter(|(own, ..)| *own == node) {
            let local = out.join(&path);
            if let Ok(found) = fs::symlink_metadata(&local).map(|found| Stamp::of(&found)) {
                let is_edited = plan.ended.is_some() && found.modified.timestamp() > plan.ended;
                if found == stamp || is_edited {
                    continue;
                }
                if !restored.contains(&local) {
                    self.move_aside(&path, &format!("it is not as it was at {checkpoint}"), time)?;
                }
            }
            wanted.insert(local);
        }
        self.restore_below(&version, &loose_folder_of(node), out, |local| wanted.contains(local))
    }

    /// Restores a node's output, but never over what the folder has. Returns what it has restored.
    pub(super) fn restore_node_output(&self, output: &Version, node: u32) -> Result<Vec<PathBuf>> {
        let is_missing = |local: &Path| {
            fs::symlink_metadata(local)
                .is_err_and(|error| error.kind() == std::io::ErrorKind::NotFound)
        };
        self.restore_below(output, &folder_of(node), &self.site.out, is_missing)
    }

    /// Moves the wanted files and links that a version has in `folder` to `root`.
    fn restore_below(
        &self,
        version: &Version,
        folder: &str,
        root: &Path,
        is_wanted: impl Fn(&Path) -> bool,
    ) -> Result<Vec<PathBuf>> {
        let local = |path: &[u8]| root.join(OsStr::from_bytes(&path[folder.len() + 1..]));
        // A link may lead to another file system, and a file is staged on its own.
        let mut by_link = BTreeMap::<_, BTreeSet<_>>::new();
        for entry in self.pool.entries(version) {
            let entry = entry.map_err(|error| cannot_restore(version, error))?;
            if entry.content != Content::Folder
                && is_below(&entry.path, folder.as_bytes())
                && is_wanted(&local(&entry.path))
            {
                let local = local(&entry.path);
                let inside = local.strip_prefix(&self.site.out).ok().and_then(Path::to_str);
                let link = inside.and_then(|path| self.site.link_above(path));
                by_link.entry(link).or_default().insert(entry.path);
            }
        }
        for (link, paths) in &by_link {
            link.iter().try_for_each(|link| self.open_link(link))?;
            let staging = &link.as_deref().unwrap_or(root).join(STAGING);
            remove_tree(staging).at(staging)?;
            let only = |path: &[u8]| paths.contains(path);
            // No other node wants these, so they do not pass through the zone.
            self.get_by(
                self.pool,
                version,
                staging,
                Restore { only: Some(&only), ..Restore::default() },
            )?;
            for path in paths {
                let (from, to) = (staging.join(OsStr::from_bytes(path)), local(path));
                to.parent()
                    .map_or(Ok(()), fs::create_dir_all)
                    .and_then(|()| fs::rename(from, &to))
                    .at(&to)?;
            }
            remove_tree(staging).at(staging)?;
        }
        Ok(by_link.values().flatten().map(|path| local(path)).collect())
    }
}
