//! A pool or a tier whose file system is unmounted for a while, under a command that has it open.

#![allow(clippy::unwrap_used)]

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tender_lifecycle::{Terms, apply, plan};
use tender_policy::Settings;
use tender_pool::testing::{MemoryFiles, TINY};
use tender_pool::{
    Draft, Kind, Options, Pool, Progress, Result, Source, SourceEntry, SourceFile, System,
};
use tender_storage::{ErrorKind, Location};

/// Leaves an empty mount point.
fn unmount(folder: &Path) {
    fs::rename(folder, folder.with_extension("away")).unwrap();
    fs::create_dir(folder).unwrap();
}

/// Hides whatever was written to the mount point.
fn mount(folder: &Path) {
    if folder.with_extension("away").exists() {
        fs::remove_dir_all(folder).unwrap();
        fs::rename(folder.with_extension("away"), folder).unwrap();
    }
}

fn pool_in(folder: &Path) -> Result<Pool> {
    let options = Options { limits: TINY, ..Options::new(Arc::new(System(|_| {})), "test".into()) };
    Ok(Pool::init(tender_storage::open(&Location::Folder(folder.into()))?, options)?.0)
}

fn files(seed: u64) -> MemoryFiles {
    let mut dice = SmallRng::seed_from_u64(seed);
    let mut noise = || Vec::from_iter((0..5000).map(|_| dice.random::<u8>()));
    MemoryFiles((b'a'..=b'h').map(|name| (vec![name], noise())).collect())
}

fn dataset() -> Draft {
    Draft::new("set".parse().unwrap(), Kind::Dataset)
}

/// The pool goes away as `b` is opened, and is back as `g` is, once the upload has begun.
struct Flickering<'a>(&'a MemoryFiles, PathBuf, &'a Pool);

impl Source for Flickering<'_> {
    fn items(&self) -> Box<dyn Iterator<Item = Result<SourceEntry>> + '_> {
        self.0.items()
    }

    fn open(&self, item: &SourceEntry) -> Result<Box<dyn SourceFile>> {
        match &item.path[..] {
            _ if self.2.state().leases.is_empty() => {}
            b"b" => unmount(&self.1),
            b"g" => mount(&self.1),
            _ => {}
        }
        self.0.open(item)
    }

    fn describe(&self, path: &[u8]) -> String {
        self.0.describe(path)
    }
}

#[test]
fn an_upload_never_commits_packs_that_went_to_the_mount_point() -> Result<()> {
    let scratch = tempfile::tempdir().unwrap();
    let (folder, files) = (scratch.path().join("pool"), files(0));
    let pool = pool_in(&folder)?;
    let source = Flickering(&files, folder.clone(), &pool);
    let stored = pool.put(&source, &dataset(), &Progress::default());
    let read = stored.and_then(|version| MemoryFiles::read(&pool, &version));
    let error = read.map(drop).unwrap_err();
    assert_eq!(error.storage_kind(), Some(ErrorKind::Unreachable), "{error}");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);

    mount(&folder);
    let version = pool.put(&files, &dataset(), &Progress::default())?;
    assert!(MemoryFiles::read(&pool, &version)? == files);
    Ok(())
}

#[test]
fn a_tier_that_is_unmounted_after_it_was_opened_takes_no_move_and_stops_no_upload() -> Result<()> {
    let scratch = tempfile::tempdir().unwrap();
    let (pool, tier) = (pool_in(&scratch.path().join("pool"))?, scratch.path().join("cool"));
    let settings = format!(
        "[tier.cool]\nurl = {tier:?}\nusd_per_tb_month = 1\n[[rule]]\nmove = {{ to = 'cool', after = '0' }}"
    );
    let terms = || Terms::new(&pool, Settings::parse(&settings).unwrap()).unwrap();
    pool.apply_settings(&terms().agreement(&pool, false))?;
    let planned = || plan(&pool, terms(), jiff::Timestamp::now());
    let first = pool.put(&files(1), &dataset(), &Progress::default())?;
    assert!(apply(&pool, &planned()?, &Progress::default())?.moved > 0);

    let second = pool.put(&files(2), &dataset(), &Progress::default())?;
    let next = planned()?;
    unmount(&tier);
    let done = apply(&pool, &next, &Progress::default())?;
    let while_away = MemoryFiles::read(&pool, &first).map(drop).unwrap_err();
    // Its chunks are on the tier, so it has to store them again.
    let third = pool.put(&files(1), &dataset(), &Progress::default())?;
    assert!(MemoryFiles::read(&pool, &third)? == files(1));
    mount(&tier);
    assert!(MemoryFiles::read(&pool, &second)? == files(2));
    assert!(done.failures[0].contains("is not mounted"), "{:?}", done.failures);
    assert_eq!(while_away.storage_kind(), Some(ErrorKind::Unreachable));
    assert!(MemoryFiles::read(&pool, &first)? == files(1));
    Ok(())
}
