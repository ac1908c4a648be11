//! Moving captures from the spool to the pool.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tender_pool::{
    Draft, Error, FolderSource, Item, ItemKind, Kind, Lease, Name, Pool, Precondition, Progress,
    Report, Result, Source, SourceFile, Stamp, Version,
};

use crate::backlog::Backlog;
use crate::listing::role_of;
use crate::spool::Held;
use crate::{Observer, probe};

const RETRY_MIN: Duration = Duration::from_secs(1);
const RETRY_MAX: Duration = Duration::from_secs(60);

/// A run's lease, which is replaced if a tidy or a later attempt closes it.
pub(crate) struct Storer {
    pub(crate) lease: Arc<Lease>,
    pub(crate) run: Name,
}

pub(crate) enum Fate {
    Stored(Arc<Version>),
    /// An earlier try landed, and its reply was lost.
    AlreadyStored,
    /// The job wrote over it while it was held by a link.
    Overwritten,
}

impl Storer {
    pub(crate) fn open(pool: &Pool, run: &Name) -> Result<Self> {
        Ok(Self {
            lease: Arc::new(pool.open_lease(&format!("run {run}"), Some(run))?),
            run: run.clone(),
        })
    }

    pub(crate) fn under_lease<T>(&mut self, write: impl Fn(&Lease) -> Result<T>) -> Result<T> {
        match write(&self.lease) {
            Err(Error::Conflict(Precondition::LeaseOpen)) => {
                *self = Self::open(self.lease.pool(), &self.run)?;
                write(&self.lease)
            }
            written => written,
        }
    }

    pub(crate) fn store(
        &mut self,
        held: &Held,
        report: Option<Report>,
        progress: &Progress,
    ) -> Result<Fate> {
        let pool = self.lease.pool();
        if pool.state().has_committed(&held.capture) {
            return Ok(Fate::AlreadyStored);
        }
        let draft = Draft {
            step: held.step,
            reread: true,
            capture: Some(held.capture.clone()),
            checkpoint: Some(held.checkpoint.clone()),
            report,
            ..Draft::new(held.name.clone(), Kind::Checkpoint)
        };
        let folder =
            FolderSource::new(&held.tree(), pool.options().environment.now())?.with_roles(role_of);
        match self
            .under_lease(|lease| lease.put(&AsCaptured { folder: &folder, held }, &draft, progress))
        {
            Err(Error::Conflict(Precondition::CaptureIsNew)) => Ok(Fate::AlreadyStored),
            Err(Error::Changed(_)) => Ok(Fate::Overwritten),
            stored => stored.map(Fate::Stored),
        }
    }

    /// Stores what comes until the backlog is closed, and outlasts any failure of the pool.
    pub(crate) fn work_through(
        &mut self,
        backlog: &Arc<Backlog>,
        spool: &Path,
        report: &dyn Fn() -> Report,
        observer: &dyn Observer,
    ) {
        let mut retry = RETRY_MIN;
        while let Some((held, progress)) = backlog.take() {
            progress.hold_back(while_saving(backlog.clone(), spool.into(), held.bytes()));
            let fate = self.store(&held, Some(report()), &progress);
            backlog.give_back(fate.is_ok());
            match fate {
                Ok(fate) => {
                    retry = RETRY_MIN;
                    match fate {
                        Fate::Stored(version) => observer.stored(&version),
                        Fate::Overwritten => backlog.skip(held.label(), OVERWRITTEN, observer),
                        Fate::AlreadyStored => {}
                    }
                }
                Err(Error::Cancelled) => {}
                Err(error) => {
                    if retry == RETRY_MIN {
                        observer.warn(&format!(
                            "{} waits in the spool, and Tender keeps trying: {error}",
                            held.label()
                        ));
                    }
                    backlog.pause(retry);
                    retry = RETRY_MAX.min(retry * 2);
                }
            }
        }
    }
}

/// Storing shares the disk and the memory bus with a save, whatever its priority, so it stands
/// still during one. The pauses are limited, or a job that is always saving would starve it.
fn while_saving(backlog: Arc<Backlog>, spool: PathBuf, bytes: u64) -> impl Fn() -> bool {
    const PAUSE: Duration = Duration::from_millis(20);
    /// A second in all for each 50 MB.
    const BYTES_PER_PAUSE: u64 = 1_000_000;
    let pauses = AtomicU64::new(0);
    move || {
        let waits = probe::is_saving(&spool)
            && !backlog.is_urgent()
            && pauses.fetch_add(1, Ordering::Relaxed) < bytes / BYTES_PER_PAUSE;
        if waits {
            std::thread::sleep(PAUSE);
        }
        waits
    }
}

pub(crate) const OVERWRITTEN: &str = "the job wrote over it before it was stored";

fn stamp_of(item: &Item) -> Option<Stamp> {
    match item.kind {
        ItemKind::File { size, .. } => Some(Stamp { size, modified: item.modified }),
        _ => None,
    }
}

/// Of the files in a folder, in path order.
pub(crate) fn stamps_of(folder: &Path) -> Result<Vec<Stamp>> {
    let source = FolderSource::new(folder, Default::default())?;
    source.items().filter_map(|item| item.map(|item| stamp_of(&item)).transpose()).collect()
}

/// A held tree, which fails to list unless each file is as it was captured. The pool then checks
/// that each is still as listed once it has been read.
struct AsCaptured<'a> {
    folder: &'a FolderSource<'a>,
    held: &'a Held,
}

impl Source for AsCaptured<'_> {
    fn items(&self) -> Box<dyn Iterator<Item = Result<Item>> + '_> {
        let (mut items, mut expected) = (self.folder.items(), self.held.stamps.iter());
        let changed = || Err(Error::Changed(self.held.label()));
        Box::new(std::iter::from_fn(move || match items.next() {
            Some(Ok(item))
                if stamp_of(&item).is_some_and(|stamp| expected.next() != Some(&stamp)) =>
            {
                Some(changed())
            }
            None => expected.next().map(|_| changed()),
            item => item,
        }))
    }

    fn open(&self, item: &Item) -> Result<Box<dyn SourceFile>> {
        self.folder.open(item)
    }

    fn describe(&self, path: &[u8]) -> String {
        self.folder.describe(path)
    }
}
