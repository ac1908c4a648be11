//! `RUN/output`: everything in the output folder that is not a checkpoint, a secret or a tool's own.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{File, Metadata};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use parking_lot::Mutex;
use tender_codec::ReadAt;
use tender_layouts::{Form, Verdict, is_by_product, is_tensors};
use tender_lifecycle::outlook;
use tender_pool::{
    Capture, Draft, Error, FolderSource, Item, ItemKind, Kind, LocalFile, Outcome, Progress,
    Result, Source, SourceFile, Stamp,
};

use super::spool::Record;
use super::storer::Storer;
use crate::capture::listing::{Belief, Listing};
use crate::capture::scan::Scanner;
use crate::list_some;
use crate::series::Stored;
use crate::site::Site;

pub(crate) const OUTPUT: &str = "output";
/// Where `RUN/output` has the output of the nodes that do not share node 0's folder.
pub(crate) const OTHER_NODES: &str = "other-nodes";
/// The output's captures are numbered above every checkpoint's.
pub(crate) const FIRST_OUTPUT: u32 = 0xf000_0000;
pub(crate) const LAST_OUTPUT: u32 = u32::MAX - 1;
/// A logger that outlives the job may still be writing.
const TRIES: u32 = 5;

/// The candidates in the output folder, by what becomes of them.
#[derive(Default)]
pub(super) struct Sorted {
    /// Paths that are no part of the output.
    checkpoints: BTreeSet<Vec<u8>>,
    torn: Vec<String>,
    /// Stored as output, though they are named like checkpoints.
    unrecognised: Vec<String>,
}

impl Sorted {
    /// While the job runs, nothing is opened, and whatever might be a checkpoint is left out.
    pub(super) fn while_running(site: &Site) -> Self {
        let mut sorted = Self::default();
        for candidate in Scanner::new(site).scan("", |_| {}).into_values() {
            let Ok(listing) = Listing::of(site, &candidate) else { continue };
            if listing.files().any(|file| !is_by_product(&file.path.to_string_lossy())) {
                sorted
                    .checkpoints
                    .extend(listing.members(&candidate).into_iter().map(String::into_bytes));
            }
        }
        sorted
    }

    /// A job that has succeeded is in no save, so what looks torn then is of some layout that Tender does not know.
    fn at_the_end(site: &Site, stored: &Stored, is_whole_job: bool) -> Self {
        let mut sorted = Self::default();
        for (path, candidate) in Scanner::everything(site, stored.series.keys()) {
            let Ok(listing) = Listing::of(site, &candidate) else { continue };
            let series = stored.series.get(&candidate.series());
            let is_stored =
                series.is_some_and(|series| series.iter().any(|kept| kept.record.path == path));
            let is_only_logs = candidate.form == Form::Folder
                && listing.files().next().is_some()
                && listing.files().all(|file| is_by_product(&file.path.to_string_lossy()));
            match listing
                .judge(site, &candidate, &listing.root, Belief::Siblings)
                .unwrap_or(Verdict::Unrecognised)
            {
                _ if is_only_logs => continue,
                Verdict::Whole(_) => {}
                _ if is_stored && !candidate.is_overwritten() => {}
                Verdict::Unrecognised if series.is_none() || is_whole_job => {
                    sorted.unrecognised.extend((candidate.form == Form::Folder).then_some(path));
                    continue;
                }
                Verdict::Torn(reason) if is_whole_job && series.is_none() => {
                    sorted.unrecognised.push(format!("{path} ({reason})"));
                    continue;
                }
                _ => sorted.torn.push(path),
            }
            sorted
                .checkpoints
                .extend(listing.members(&candidate).into_iter().map(String::into_bytes));
        }
        sorted
    }

    /// `on_excluded` is told of each secret and each tool's folder.
    pub(super) fn keeps(
        &self,
        site: &Site,
        path: &[u8],
        metadata: &Metadata,
        on_excluded: impl Fn(),
    ) -> bool {
        let is_excluded = site.excludes(&site.out.join(OsStr::from_bytes(path)), metadata.is_dir());
        is_excluded.then(on_excluded);
        !is_excluded && !self.checkpoints.contains(path)
    }
}

pub(crate) struct Output<'a> {
    pub(crate) storer: &'a Storer<'a>,
    pub(crate) record: &'a Record,
}

impl Output<'_> {
    /// Stores the output folder as this capture, unless it holds nothing else or that is stored already.
    pub(crate) fn store(&self, number: u32, progress: &Progress) -> Result<()> {
        let (Storer { tenancy, crew, site, observer, .. }, record) = (*self.storer, self.record);
        let (pool, is_last) = (tenancy.pool(), number == LAST_OUTPUT);
        let capture = Capture { run: record.run.clone(), attempt: record.attempt, number };
        if !site.out.is_dir() || crew.is_none() && pool.state().has_committed(&capture) {
            return Ok(());
        }
        let stored = Stored::of(&pool.state(), &record.run);
        let has_succeeded =
            record.report.as_ref().is_some_and(|report| report.outcome == Some(Outcome::Succeeded));
        let sorted = match is_last {
            true => Sorted::at_the_end(site, &stored, has_succeeded && crew.is_none()),
            false => Sorted::while_running(site),
        };
        let (skipped, restless) = (Mutex::new(BTreeSet::new()), Mutex::new(BTreeSet::new()));
        let folder = &FolderSource::new(&site.out, pool.options().environment.now())?.keeping(
            |path, metadata| {
                let is_unfinished = || {
                    restless
                        .lock()
                        .contains(&site.out.join(OsStr::from_bytes(path)).to_string_lossy()[..])
                        || is_new_tensors(path, metadata)
                };
                sorted.keeps(site, path, metadata, || {
                    _ = skipped.lock().insert(String::from_utf8_lossy(path).into_owned())
                }) && (is_last || !is_unfinished())
            },
        );
        let is_content = |item: &Result<Item>| {
            !item.as_ref().is_ok_and(|item| matches!(item.kind, ItemKind::Folder))
        };
        let (source, name) = (&Growing { folder, out: &site.out }, record.run.join(OUTPUT)?);
        let draft = Draft {
            capture: Some(capture),
            deltas: site.deltas,
            adapts: crate::adapter_in(pool, &site.out, &record.inputs(&pool.state())).flatten(),
            ..Draft::new(name.clone(), Kind::Artifact)
        };
        let draft = &Draft { outlook: outlook(pool, &draft, Some(&record.run), None), ..draft };
        for tries in (1..=TRIES).take_while(|_| folder.items().any(|item| is_content(&item))) {
            let stored = tenancy.under_lease(|lease| match crew {
                Some(crew) => crew.send_output(lease, &lease.put_part(source, draft, progress)?),
                None => lease
                    .put(source, draft, progress)
                    .map(|version| _ = is_last.then(|| observer.stored(&version))),
            });
            match stored {
                Err(Error::Changed(path)) if tries < TRIES => _ = restless.lock().insert(path),
                stored => {
                    stored?;
                    break;
                }
            }
        }
        if !is_last {
            return Ok(());
        }
        folder.warnings().iter().for_each(|warning| observer.warn(warning));
        if !skipped.lock().is_empty() {
            observer.note(&format!("{name} skips {}", list_some(skipped.lock().iter())));
        }
        if !sorted.torn.is_empty() && crew.is_none() {
            observer.note(&format!(
                "not stored, because the save did not finish: {}",
                list_some(&sorted.torn)
            ));
        }
        const ADVICE: &str = "to resume from checkpoints, describe their layout in tender.toml";
        let is_state = |item: Item| {
            matches!(item.kind, ItemKind::File { size: 1.., .. }) && !is_log(&item.path)
        };
        if !sorted.unrecognised.is_empty() {
            observer.warn(&format!(
                "stored as output in {name}, because no known layout matches: {}; {ADVICE}",
                list_some(&sorted.unrecognised)
            ));
        } else if stored.series.is_empty()
            && sorted.checkpoints.is_empty()
            && crew.is_none()
            && folder.items().flatten().any(is_state)
        {
            observer.warn(&format!("no checkpoint was recognised, so all that the job wrote is stored as output in {name}; {ADVICE}"));
        } else if stored.series.is_empty()
            && crew.is_none()
            && folder.items().flatten().all(|item| item.path.is_empty())
        {
            observer.warn(
                "the job wrote nothing to --out, so nothing is stored; tell it to save there",
            );
        }
        Ok(())
    }
}

fn is_log(path: &[u8]) -> bool {
    let path = String::from_utf8_lossy(path);
    is_by_product(&path) || [".txt", ".out", ".err", ".wandb"].iter().any(|end| path.ends_with(end))
}

/// It may be half of a save, in a layout that Tender does not know.
fn is_new_tensors(path: &[u8], metadata: &Metadata) -> bool {
    const SETTLED: std::time::Duration = std::time::Duration::from_secs(10);
    is_tensors(&String::from_utf8_lossy(path))
        && metadata.modified().is_ok_and(|time| time.elapsed().is_ok_and(|age| age < SETTLED))
}

/// A folder whose logs may grow while they are read. Each is stored as far as it went when it was listed.
struct Growing<'a> {
    folder: &'a FolderSource<'a>,
    out: &'a Path,
}

struct Log(LocalFile);

impl Source for Growing<'_> {
    fn items(&self) -> Box<dyn Iterator<Item = Result<Item>> + '_> {
        self.folder.items()
    }

    fn open(&self, item: &Item) -> Result<Box<dyn SourceFile>> {
        let log = is_log(&item.path)
            .then(|| File::open(self.out.join(OsStr::from_bytes(&item.path))).ok())
            .flatten();
        match (log, &item.kind) {
            (Some(file), &ItemKind::File { size, .. }) => Ok(Box::new(Log(LocalFile {
                file,
                stamp: Stamp { size, modified: item.modified },
            }))),
            _ => self.folder.open(item),
        }
    }

    fn describe(&self, path: &[u8]) -> String {
        self.folder.describe(path)
    }
}

impl ReadAt for Log {
    fn size(&self) -> u64 {
        self.0.size()
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> std::io::Result<()> {
        self.0.read_at(offset, buffer)
    }
}

impl SourceFile for Log {
    fn is_unchanged(&self) -> bool {
        self.0.is_unchanged() || self.0.file.metadata().is_ok_and(|now| now.len() > self.size())
    }
}
