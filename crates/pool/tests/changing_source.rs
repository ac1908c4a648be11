//! Folders that change while they are being stored.

#![allow(clippy::unwrap_used)]

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use tender_pool::{
    Draft, Error, FolderSource, Kind, Limits, Options, Pool, Progress, Result, Source, SourceEntry,
    SourceFile, System,
};
use tender_storage::MemoryStore;

/// Deletes `z` when `a` is opened to be stored, after the first look at both.
struct Rotating<'a>(FolderSource<'a>, &'a Path, AtomicU32);

impl Source for Rotating<'_> {
    fn items(&self) -> Box<dyn Iterator<Item = Result<SourceEntry>> + '_> {
        self.0.items()
    }

    fn open(&self, item: &SourceEntry) -> Result<Box<dyn SourceFile>> {
        if item.path == b"a" && self.2.fetch_add(1, Ordering::Relaxed) == 1 {
            fs::remove_file(self.1.join("z")).unwrap();
        }
        self.0.open(item)
    }

    fn describe(&self, path: &[u8]) -> String {
        self.0.describe(path)
    }
}

fn put_while_rotating(kind: Kind) -> Result<u64> {
    let folder = tempfile::tempdir().unwrap();
    ["a", "z"]
        .iter()
        .for_each(|name| fs::write(folder.path().join(name), vec![7; 2 << 20]).unwrap());
    let limits = Limits { cores: 0, ..Limits::default() };
    let (pool, _) = Pool::init(
        Arc::new(MemoryStore::default()),
        Options { limits, ..Options::new(Arc::new(System(|_| {})), "test".into()) },
    )?;
    let source =
        Rotating(FolderSource::new(folder.path(), Default::default())?, folder.path(), 0.into());
    Ok(pool.put(&source, &Draft::new("name".parse()?, kind), &Progress::default())?.files)
}

#[test]
fn a_checkpoint_that_loses_a_file_meanwhile_is_not_stored() {
    assert!(matches!(put_while_rotating(Kind::Checkpoint), Err(Error::Changed(_))));
}

#[test]
fn other_kinds_are_stored_with_the_files_that_remain() {
    assert_eq!(put_while_rotating(Kind::Artifact).unwrap(), 1);
}
