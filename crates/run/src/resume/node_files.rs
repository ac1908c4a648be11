//! Giving a node that has a folder of its own what was its alone: its output, the loose files that
//! it saved beside a checkpoint, and its own copies of the files that several nodes save at one path.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use tender_checkpoints::{Kept, candidate_of, loose_folder_of, node_files_of};
use tender_pool::{Content, PathContext, Restore, Result, Stamp, Version, is_below, remove_tree};

use super::fetch::{Fetcher, STAGING, cannot_restore};
use crate::nodes::crew::folder_of;

impl Fetcher<'_> {
    /// Call it once the checkpoint is in place.
    pub(super) fn restore_node_files(
        &self,
        Kept { version, record, .. }: &Kept,
        node: u32,
    ) -> Result<()> {
        let (state, root) = (self.pool.state(), self.site.out.join(candidate_of(record).root()));
        for own in node_files_of(&state, version)
            .into_iter()
            .filter(|_| Some(record) == version.checkpoint.as_ref())
        {
            self.restore_below(own, &node.to_string(), &root, |_| true)?;
        }
        Ok(())
    }

    /// Puts a node's loose files back as they were at a checkpoint. Other copies are moved aside,
    /// unless they have only just been `restored` from the output.
    pub(super) fn restore_loose_files(
        &self,
        checkpoint: &Version,
        node: u32,
        restored: &[PathBuf],
        time: &str,
    ) -> Result<Vec<PathBuf>> {
        let (state, folder, out) = (self.pool.state(), loose_folder_of(node), &self.site.out);
        for version in node_files_of(&state, checkpoint).into_iter().rev() {
            let mut stamps = BTreeMap::new();
            for entry in self.pool.entries(version) {
                let entry = entry.map_err(|error| cannot_restore(version, error))?;
                let path = entry.path.strip_prefix(format!("{folder}/").as_bytes());
                let stamp =
                    entry.file().map(|file| Stamp { size: file.size, modified: entry.modified });
                stamps
                    .extend(path.map(|path| String::from_utf8_lossy(path).into_owned()).zip(stamp));
            }
            if stamps.is_empty() {
                continue;
            }
            let mut wanted = BTreeSet::new();
            for (path, stamp) in stamps {
                let local = out.join(&path);
                match fs::symlink_metadata(&local) {
                    Ok(found) if Stamp::of(&found) == stamp => continue,
                    Ok(_) if !restored.contains(&local) => self.move_aside(
                        &path,
                        &format!("it is not as it was at {checkpoint}"),
                        time,
                    )?,
                    _ => {}
                }
                wanted.insert(local);
            }
            return self.restore_below(version, &folder, out, |local| wanted.contains(local));
        }
        Ok(Vec::new())
    }

    /// Never over what the folder has. Returns what it has restored.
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
        let mut paths = BTreeSet::new();
        for entry in self.pool.entries(version) {
            let entry = entry.map_err(|error| cannot_restore(version, error))?;
            if entry.content != Content::Folder
                && is_below(&entry.path, folder.as_bytes())
                && is_wanted(&local(&entry.path))
            {
                paths.insert(entry.path);
            }
        }
        if paths.is_empty() {
            return Ok(Vec::new());
        }
        let staging = &root.join(STAGING);
        remove_tree(staging).at(staging)?;
        self.get(
            version,
            staging,
            Restore { only: Some(&|path| paths.contains(path)), ..Restore::default() },
        )?;
        for path in &paths {
            let (from, to) = (staging.join(OsStr::from_bytes(path)), local(path));
            to.parent()
                .map_or(Ok(()), fs::create_dir_all)
                .and_then(|()| fs::rename(from, &to))
                .at(&to)?;
        }
        remove_tree(staging).at(staging).map(|()| paths.iter().map(|path| local(path)).collect())
    }
}
