//! `RUN/output`: everything in the output folder that is not a checkpoint, a secret or a tool's own.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use tender_layouts::Verdict;
use tender_pool::{
    Capture, Draft, Error, FolderSource, ItemKind, Kind, Lease, Pool, Progress, Result, Source,
    Version,
};

use crate::listing::Listing;
use crate::scan::Scanner;
use crate::series::Stored;
use crate::spool::Record;
use crate::{Observer, list_some};

pub(crate) const OUTPUT: &str = "output";
/// It sorts after every capture that the attempt made.
pub(crate) const LAST_CAPTURE: u32 = u32::MAX - 1;
/// A logger that outlives the job may still be writing.
const TRIES: u32 = 5;

/// What is neither watched nor stored.
pub(crate) struct Exclusions(Vec<PathBuf>);

impl Exclusions {
    pub(crate) fn new(pool: &Pool, spools: &Path) -> Self {
        let own = [pool.location().folder(), pool.options().cache.as_deref(), Some(spools)];
        Self(
            own.into_iter()
                .flatten()
                .map(|path| path.canonicalize().unwrap_or(path.into()))
                .collect(),
        )
    }

    /// `path` has no symbolic link above it.
    pub(crate) fn covers(&self, path: &Path, is_folder: bool) -> bool {
        let name = path.file_name().unwrap_or_default().as_bytes();
        let is_own = || {
            [".tender-partial", ".tender-spool", ".tender-aside"]
                .iter()
                .any(|end| name.ends_with(end.as_bytes()))
        };
        let is_environment =
            || ["pyvenv.cfg", "conda-meta"].iter().any(|mark| path.join(mark).exists());
        name == b".git"
            || name.starts_with(b".env")
            || is_folder && (is_own() || self.0.iter().any(|own| own == path) || is_environment())
    }

    /// Whether `out` lies in one of Tender's own folders.
    pub(crate) fn holds(&self, out: &Path) -> bool {
        self.0.iter().any(|own| out.starts_with(own))
    }
}

/// The candidates in the output folder, by what becomes of them.
#[derive(Default)]
struct Sorted {
    checkpoints: BTreeSet<Vec<u8>>,
    torn: Vec<String>,
    unrecognised: Vec<String>,
}

impl Sorted {
    fn of(out: &Path, exclusions: &Exclusions, stored: &Stored) -> Self {
        let mut sorted = Self::default();
        for (path, candidate) in Scanner::new(out, exclusions).scan(|_| {}) {
            let judged = Listing::of(out, &candidate)
                .and_then(|listing| listing.judge(&candidate, &listing.root, false));
            match judged.unwrap_or(Verdict::Unrecognised) {
                Verdict::Whole(_) | Verdict::Amended(_) => {}
                Verdict::Unrecognised if !stored.has_series(&candidate.series()) => {
                    sorted.unrecognised.extend(candidate.is_folder().then_some(path));
                    continue;
                }
                _ => sorted.torn.push(path.clone()),
            }
            sorted.checkpoints.insert(path.into_bytes());
        }
        sorted
    }
}

/// Stores the output folder, unless it holds nothing else, or this attempt has stored it already.
pub(crate) fn store_output(
    lease: &Lease,
    record: &Record,
    exclusions: &Exclusions,
    progress: &Progress,
    observer: &dyn Observer,
) -> Result<Option<Arc<Version>>> {
    let (pool, out) = (lease.pool(), &record.out());
    let capture =
        Capture { run: record.run.clone(), attempt: record.attempt, number: LAST_CAPTURE };
    if !out.is_dir() || pool.state().has_committed(&capture) {
        return Ok(None);
    }
    let sorted = Sorted::of(out, exclusions, &Stored::of(&pool.state(), &record.run));
    let skipped = Mutex::new(BTreeSet::new());
    let source =
        FolderSource::new(out, pool.options().environment.now())?.keeping(|path, metadata| {
            let is_excluded =
                exclusions.covers(&out.join(OsStr::from_bytes(path)), metadata.is_dir());
            if is_excluded {
                skipped.lock().insert(String::from_utf8_lossy(path).into_owned());
            }
            !is_excluded && !sorted.checkpoints.contains(path)
        });
    let name = record.run.join(OUTPUT)?;
    let draft = Draft { capture: Some(capture), ..Draft::new(name.clone(), Kind::Artifact) };
    let mut stored = Ok(None);
    if source.items().any(|item| !item.is_ok_and(|item| matches!(item.kind, ItemKind::Folder))) {
        for _ in 0..TRIES {
            stored = lease.put(&source, &draft, progress).map(Some);
            if !matches!(stored, Err(Error::Changed(_))) {
                break;
            }
        }
    }
    let stored = stored?;
    source.warnings().iter().for_each(|warning| observer.warn(warning));
    if !skipped.lock().is_empty() {
        observer.note(&format!("{name} skips {}", list_some(skipped.lock().iter())));
    }
    if !sorted.torn.is_empty() {
        observer.note(&format!(
            "not stored, because the save did not finish: {}",
            list_some(&sorted.torn)
        ));
    }
    if !sorted.unrecognised.is_empty() {
        observer.warn(&format!(
            "stored in {name}, because no known layout matches: {}",
            list_some(&sorted.unrecognised)
        ));
    }
    Ok(stored)
}
