//! Removing an original, once the pool is shown to hold it.
//!
//! The version is read back in full, each file is hashed against it, and the files are listed once
//! more before the first goes. One doubt keeps them all.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use jiff::Timestamp;
use tender_audit::FileId;
use tender_pool::{
    Content, Entry, Form, Kind, Progress, Role, Source, SourceEntry, SourceEntryKind, Version,
    show_path,
};

use crate::originals::Originals;
use crate::{Adopted, Adoption};

/// An original that the pool has a version of.
pub struct Removal {
    adopted: Adopted,
    /// The original's path, including its source's root.
    pub path: Vec<u8>,
    /// The original's files that still exist.
    pub files: Vec<FileId>,
    /// Why the original stays, if that is known without reading it.
    pub obstacle: Option<String>,
}

impl Removal {
    pub fn version(&self) -> &Arc<Version> {
        &self.adopted.version
    }
}

impl Adoption<'_> {
    /// The originals that the pool has versions of. Each run's newest checkpoint comes after its
    /// others.
    pub fn removals(&self, is_chosen: &dyn Fn(&[u8]) -> bool) -> Result<Vec<Removal>> {
        let (tree, mut removals) = (&self.survey.tree, Vec::new());
        let (mut seen, mut in_outputs) = (HashSet::new(), HashSet::new());
        for adopted in self.adopted().into_iter().rev() {
            let path = [&adopted.folder[..], &adopted.name].concat();
            if !is_chosen(path.strip_suffix(b"/").unwrap_or(&path))
                || !seen.insert((adopted.version.name.clone(), path.clone()))
            {
                continue;
            }
            let files = Vec::from_iter(self.files_of(&adopted)?.into_iter().map(|(id, _)| id));
            in_outputs.extend(
                files.iter().copied().filter(|&id| {
                    adopted.version.kind == Kind::Artifact && tree.file(id).is_link()
                }),
            );
            let mut path = [tree.full_folder(0), path].concat();
            path.pop_if(|last| *last == b'/');
            removals.extend((!files.is_empty()).then_some(Removal {
                adopted,
                path,
                files,
                obstacle: None,
            }));
        }
        for removal in &mut removals {
            let link = tree.links_to(&removal.files).find(|link| !in_outputs.contains(link));
            removal.obstacle =
                link.map(|link| format!("{} is a link to it", show_path(&tree.full_path(link))));
        }
        removals.reverse();
        Ok(removals)
    }

    pub fn remove(&self, Removal { adopted, .. }: &Removal, progress: &Progress) -> Result<()> {
        let (version, started) = (&adopted.version, Timestamp::now());
        let entries = self
            .pool
            .entries(version)
            .map(|entry| Ok(entry.map(|entry| (entry.path.clone(), entry))?));
        let entries: BTreeMap<Vec<u8>, Entry> = entries.collect::<Result<_>>()?;
        // A file that was added to a checkpoint would be left alone, and useless.
        let is_folder =
            version.checkpoint.as_ref().is_some_and(|record| record.form == Form::Folder);
        let originals = Originals::new(
            self.location,
            &adopted.folder,
            (!is_folder).then(|| entries.keys().cloned().collect()),
        )?;
        let list = || {
            let source = originals.list(started, |_| Role::Other)?;
            let items = source.items().collect::<Result<Vec<_>, _>>()?;
            anyhow::Ok((source, items))
        };
        let (source, items) = list()?;
        let found = self.pool.verify(Some(vec![version.clone()]), true, progress)?;
        ensure!(
            found.is_sound(),
            "{version} is damaged in the pool; `tender verify --deep {version}` says where"
        );
        ensure!(found.archived_bytes == 0, "{version} is in an archive, and cannot be read back");
        for item in &items {
            self.compare(version, item, entries.get(&item.path), &*source)?;
        }
        let inodes =
            BTreeSet::from_iter(items.iter().filter_map(|item| {
                Some(originals.local(&item.path)?.symlink_metadata().ok()?.ino())
            }));
        ensure!(
            !originals
                .folder()
                .is_some_and(|root| tender_checkpoints::is_anyone_writing(root, &inodes)),
            "a process has it open to write"
        );
        self.pool.refresh()?;
        ensure!(self.pool.state().is_live(version), "{version} was removed from the pool");
        let marks = |items: &[SourceEntry]| {
            let mark = |item: &SourceEntry| match item.kind {
                SourceEntryKind::File { size, stamp, .. } => {
                    Some((item.path.clone(), item.modified, size, stamp))
                }
                _ => None,
            };
            Vec::from_iter(items.iter().filter_map(mark))
        };
        ensure!(marks(&list()?.1) == marks(&items), "it changed while it was being checked");
        originals.delete(self.location, items)
    }

    fn compare(
        &self,
        version: &Version,
        item: &SourceEntry,
        entry: Option<&Entry>,
        source: &dyn Source,
    ) -> Result<()> {
        let name = show_path(&item.path);
        let is_same = match (&item.kind, entry) {
            (SourceEntryKind::Folder, _) => true,
            (_, None) => bail!("{name} is not in {version}"),
            (SourceEntryKind::Link(target), Some(Entry { content: Content::Link(stored), .. })) => {
                let leads_out = target.starts_with(b"/")
                    || target.split(|byte| *byte == b'/').any(|part| part == b"..");
                ensure!(
                    !leads_out || version.kind == Kind::Artifact,
                    "{name} is a link, and {version} does not hold what it leads to"
                );
                target == stored
            }
            (
                SourceEntryKind::File { .. },
                Some(Entry { content: Content::File(stored), modified, .. }),
            ) => {
                let file = source.open(item)?;
                *modified == item.modified
                    && self.pool.is_content_of(stored, &*file)?
                    && file.is_unchanged()
            }
            _ => false,
        };
        ensure!(is_same, "{name} has changed since it was stored as {version}");
        Ok(())
    }
}
