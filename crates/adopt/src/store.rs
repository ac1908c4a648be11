//! Storing one item.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use anyhow::Result;
use jiff::Timestamp;
use tender_audit::{Checkpoint, FileGroup, TreeFile};
use tender_layouts::{Candidate, Facts, Form};
use tender_pool::{
    Deltas, Draft, Error, Kind, Name, Progress, Role, Source, SourceEntryKind, SourceFile, Version,
};

use crate::Adoption;
use crate::adopted::is_listed_time;
use crate::originals::Originals;

impl Adoption<'_> {
    pub fn store(
        &self,
        item: &FileGroup,
        name: &Name,
        kind: Kind,
        deltas: Deltas,
        progress: &Progress,
    ) -> Result<Arc<Version>> {
        let tree = &self.survey.tree;
        let files = BTreeMap::from_iter(
            item.files.iter().map(|&id| (tree.path_from(item.folder, id), *tree.file(id))),
        );
        let originals = Originals::new(
            self.location,
            tree.folder_path(item.folder),
            Some(files.keys().cloned().collect()),
        )?;
        let time = Timestamp::from_second(tree.newest(&item.files).into())
            .ok()
            .filter(|time| time.as_second() > 0);
        let checkpoint = item.checkpoint().map(|own| self.record_of(item, own, time));
        let has_roles = matches!(kind, Kind::Checkpoint | Kind::Model);
        let folder = originals.folder().filter(|_| has_roles && item.name.is_none());
        let mut draft = Draft {
            step: item.checkpoint().and_then(|own| own.facts.step),
            adapts: folder
                .and_then(|folder| tender_checkpoints::adapter_in(self.pool, folder, &[]))
                .flatten(),
            source: Some(self.url_of(item)),
            time: time.map(|time| time.min(self.survey.now)),
            deltas,
            checkpoint,
            ..Draft::new(name.clone(), kind)
        };
        draft.outlook =
            tender_lifecycle::outlook(self.pool, &draft, None, draft.checkpoint.as_ref());
        let own_path = draft.checkpoint.as_ref().map_or("", |record| &record.path);
        let role_of = |file: &[u8]| {
            if has_roles {
                tender_checkpoints::role_of(self.layouts, own_path, file)
            } else {
                Role::Other
            }
        };
        let source = originals.list(Timestamp::now(), role_of)?;
        Ok(match kind {
            Kind::Checkpoint => {
                self.pool.put(&AsJudged { source: &*source, files: &files }, &draft, progress)
            }
            _ => self.pool.put(&*source, &draft, progress),
        }?)
    }

    /// A checkpoint's record as `tender run` would have made it, with the run's folder for `--out`.
    fn record_of(
        &self,
        item: &FileGroup,
        own: &Checkpoint,
        written: Option<Timestamp>,
    ) -> tender_pool::Checkpoint {
        let (tree, run) = (&self.survey.tree, item.run.unwrap_or(item.folder));
        let parent = own
            .parent
            .map_or(&[][..], |parent| &tree.folder_path(parent)[tree.folder_path(run).len()..]);
        let beside = |path: &str| {
            format!("{}{}", String::from_utf8_lossy(parent), tender_layouts::name_of(path))
        };
        let candidate = Candidate { path: beside(&own.name), form: own.form };
        let facts = Facts {
            companions: own.facts.companions.iter().map(|path| beside(path)).collect(),
            ..own.facts.clone()
        };
        let mut record = tender_checkpoints::record_of(&candidate, facts, written);
        if self.location.folder().is_some() && (own.parent.is_some() || own.form != Form::Folder) {
            tender_checkpoints::signposts::gather(
                Path::new(OsStr::from_bytes(&tree.full_folder(run))),
                &candidate,
                &mut record.signposts,
            );
        }
        record
    }
}

/// A checkpoint's files. Listing them fails unless they are the files that were found whole.
struct AsJudged<'a> {
    source: &'a dyn Source,
    files: &'a BTreeMap<Vec<u8>, TreeFile>,
}

impl Source for AsJudged<'_> {
    fn items(
        &self,
    ) -> Box<dyn Iterator<Item = tender_pool::Result<tender_pool::SourceEntry>> + '_> {
        let seen = Rc::new(Cell::new(0));
        let counted = seen.clone();
        let check = move |item: tender_pool::Result<tender_pool::SourceEntry>| {
            let item = item?;
            let is_same = match (&item.kind, self.files.get(&item.path)) {
                (SourceEntryKind::Folder, _) => return Ok(item),
                (SourceEntryKind::File { size, .. }, Some(file)) => {
                    *size == file.size && is_listed_time(item.modified.seconds, file.modified)
                }
                (_, file) => file.is_some_and(TreeFile::is_link),
            };
            counted.set(counted.get() + 1);
            if is_same { Ok(item) } else { Err(Error::Changed(self.describe(&item.path))) }
        };
        let missing = std::iter::once_with(move || {
            (seen.get() < self.files.len()).then(|| Err(Error::Changed(self.describe(b""))))
        });
        Box::new(self.source.items().map(check).chain(missing.flatten()))
    }

    fn open(&self, item: &tender_pool::SourceEntry) -> tender_pool::Result<Box<dyn SourceFile>> {
        self.source.open(item)
    }

    fn home(&self) -> Option<PathBuf> {
        self.source.home()
    }

    fn pace(&self) -> Option<tender_storage::Pace> {
        self.source.pace()
    }

    fn describe(&self, path: &[u8]) -> String {
        self.source.describe(path)
    }
}
