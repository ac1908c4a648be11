//! `RUN/output`: everything in the output folder that is not a checkpoint, a secret or a tool's own.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use tender_checkpoints::{Site, Stored, adapter_in};
use tender_lifecycle::outlook;
use tender_pool::{
    Capture, Draft, Error, FolderSource, Kind, OUTPUT, Outcome, Progress, Report, Result, Source,
    SourceEntry, SourceEntryKind, Version, remove_tree,
};

use super::compose::{Composer, entries_before, is_unseen};
use super::held::HeldCheckpoint;
use super::run_lease::RunLease;
use super::settled::{OutputView, Settled};
use super::sorted::Sorted;
use super::spool::Record;
use super::tree::{Tree, is_log};
use crate::capture::places::LAST_OUTPUT;
use crate::nodes::crew::{Crew, folder_of};
use crate::observer::{Observer, list_some};

/// The most tries at storing the output. Each try leaves out one more file that changed while it
/// was being read.
const TRIES: u32 = 12;

pub(crate) struct Output<'a> {
    pub(crate) run_lease: &'a RunLease,
    /// The crew, if the nodes have several folders and this one's output is only a part.
    pub(crate) crew: Option<&'a Crew>,
    pub(crate) site: &'a Site,
    pub(crate) record: &'a Record,
    pub(crate) settled: &'a Settled,
    /// A folder in the spool, for copies of files that are in use.
    pub(crate) scratch: PathBuf,
    pub(crate) observer: &'a dyn Observer,
}

impl Output<'_> {
    fn composer<'a>(
        &'a self,
        view: &'a OutputView,
        capture: &'a Capture,
        has_succeeded: bool,
    ) -> Composer<'a> {
        let (pool, inside) =
            (self.run_lease.pool(), self.crew.map(|crew| folder_of(crew.seat.node.index)));
        let before = entries_before(pool, capture, inside.unwrap_or_default().as_bytes());
        let (extras, withheld) = Default::default();
        Composer { pool, site: self.site, view, capture, has_succeeded, before, extras, withheld }
    }

    fn draft(&self, capture: &Capture) -> Result<Draft> {
        let (pool, record) = (self.run_lease.pool(), self.record);
        let draft = Draft {
            capture: Some(capture.clone()),
            deltas: self.site.deltas,
            adapts: adapter_in(pool, &self.site.out, &record.inputs(&pool.state())).flatten(),
            ..Draft::new(record.run.join(OUTPUT)?, Kind::Artifact)
        };
        Ok(Draft { outlook: outlook(pool, &draft, Some(&record.run), None), ..draft })
    }

    /// Calls `store` until no file changes under it. `store` is given the paths that have changed
    /// so far.
    fn try_until_still<T>(&self, store: impl Fn(&BTreeSet<Vec<u8>>) -> Result<T>) -> Result<T> {
        let (mut restless, mut tries) = (BTreeSet::new(), 0);
        let start = format!("{}/", self.site.out.display());
        loop {
            tries += 1;
            let stored = store(&restless);
            match &stored {
                Err(Error::Changed(path))
                    if tries < TRIES
                        && restless.insert(path.strip_prefix(&start).unwrap_or(path).into()) => {}
                _ => return stored,
            }
        }
    }

    /// Stores the files of a save that are not checkpoints, in a version that has all else as it
    /// was.
    pub(crate) fn store_saved(
        &self,
        held: &HeldCheckpoint,
        report: Option<Report>,
        progress: &Progress,
    ) -> Result<()> {
        let view = &self.settled.view();
        let draft = &Draft {
            output_of: held.checkpoint.save.clone(),
            report,
            reread: true,
            ..self.draft(&held.capture)?
        };
        let version = self.try_until_still(|restless| {
            let mut composer = self.composer(view, &held.capture, false);
            if !composer.add_held(held) {
                return Err(Error::Changed(held.label()));
            }
            composer.add_saved(restless)?;
            composer.carry_the_rest()?;
            composer.carry_deleted()?;
            let tree = &Tree::new(None, composer.extras, &self.site.out);
            self.run_lease.under_lease(|lease| lease.put(tree, draft, progress))
        })?;
        if held.is_only_output() && !held.files.iter().all(|file| tender_layouts::is_note(file)) {
            self.observer.stored(&version);
        }
        Ok(())
    }

    /// Stores the output folder as it is, while the job runs.
    pub(crate) fn store_snapshot(&self, progress: &Progress) -> Result<()> {
        let (number, view) = (self.settled.next_output(), &self.settled.view());
        self.store(number, view, &Sorted::while_running(self.site, view), false, progress).map(drop)
    }

    /// Stores the output folder once the job has ended, unless that is done already, and says what
    /// was left out.
    pub(crate) fn store_last(&self, outcome: Option<Outcome>, progress: &Progress) -> Result<()> {
        let Self { run_lease, crew, site, record, observer, .. } = *self;
        let state = run_lease.pool().state();
        let capture =
            Capture { run: record.run.clone(), attempt: record.attempt, number: LAST_OUTPUT };
        if !site.out.is_dir() || crew.is_none() && state.has_committed(&capture) {
            return Ok(());
        }
        let (stored, has_succeeded) =
            (Stored::of(&state, &record.run), outcome == Some(Outcome::Succeeded));
        let sorted = &Sorted::at_the_end(site, &stored, has_succeeded && crew.is_none());
        let found =
            self.store(LAST_OUTPUT, &self.settled.view(), sorted, has_succeeded, progress)?;
        found.version.iter().for_each(|version| observer.stored(version));
        found.warnings.iter().for_each(|warning| observer.warn(warning));
        let name = record.run.join(OUTPUT)?;
        if !found.excluded.is_empty() {
            observer.note(&format!("{name} skips {}", list_some(&found.excluded)));
        }
        if !sorted.secrets.is_empty() {
            let secrets = list_some(&sorted.secrets);
            observer.note(&format!("checkpoints are stored without what may hold keys: {secrets}"));
        }
        if !sorted.torn.is_empty() && crew.is_none() {
            observer.note(&format!(
                "not stored, because the save did not finish: {}",
                list_some(&sorted.torn)
            ));
        }
        const ADVICE: &str =
            "to list and prune them as checkpoints, describe their layout in tender.toml";
        let has_no_checkpoint = stored.kept.is_empty() && crew.is_none();
        if !sorted.unrecognised.is_empty() {
            let paths = list_some(&sorted.unrecognised);
            observer.warn(&format!(
                "stored as output in {name}, because no known layout matches: {paths}; {ADVICE}"
            ));
        } else if has_no_checkpoint && sorted.checkpoints.is_empty() && found.has_state {
            observer.warn(&format!(
                "no checkpoint was recognised, so the job's files are stored as output in {name}, and restored from there; {ADVICE}"
            ));
        } else if has_no_checkpoint && found.is_empty && outcome != Some(Outcome::Failed) {
            observer.warn(
                "the job wrote nothing to --out, so nothing is stored; tell it to save there",
            );
        }
        Ok(())
    }

    fn store(
        &self,
        number: u32,
        view: &OutputView,
        sorted: &Sorted,
        has_succeeded: bool,
        progress: &Progress,
    ) -> Result<OutputRemarks> {
        let Self { run_lease, crew, site, record, .. } = *self;
        let capture = &Capture { run: record.run.clone(), attempt: record.attempt, number };
        let (draft, scratch) = (&self.draft(capture)?, &self.scratch.join(number.to_string()));
        let now = run_lease.pool().options().environment.now();
        let found = self.try_until_still(|restless| {
            let mut composer = self.composer(view, capture, has_succeeded);
            composer.add_saved(restless)?;
            restless.iter().try_for_each(|path| composer.carry(path).map(drop))?;
            let excluded = Mutex::new(BTreeSet::new());
            let walk = |withheld: BTreeSet<Vec<u8>>| {
                let excluded = &excluded;
                FolderSource::new(&site.out, now).map(|folder| {
                    folder.keeping(move |path, metadata| {
                        let note = || {
                            _ = excluded.lock().insert(String::from_utf8_lossy(path).into_owned())
                        };
                        sorted.keeps(site, path, metadata, note)
                            && !withheld.contains(path)
                            && !is_unseen(view, path, metadata)
                    })
                })
            };
            let _ = remove_tree(scratch);
            composer.check_recent(walk(composer.withheld.clone())?.items().flatten(), scratch)?;
            composer.carry_deleted()?;
            let folder = &walk(composer.withheld)?;
            let tree = &Tree::new(Some(folder), composer.extras, &site.out);
            let is_state = |item: SourceEntry| {
                matches!(
                    item.kind,
                    SourceEntryKind::File { size: 1.., .. } | SourceEntryKind::Stored(_)
                ) && !is_log(&item.path)
            };
            let mut found = OutputRemarks {
                is_empty: tree.items().nth(1).is_none(),
                has_state: tree.items().flatten().any(is_state),
                ..OutputRemarks::default()
            };
            if tree
                .items()
                .any(|item| !item.is_ok_and(|item| matches!(item.kind, SourceEntryKind::Folder)))
            {
                found.version = run_lease.under_lease(|lease| match crew {
                    Some(crew) => {
                        let folder = crate::nodes::crew::folder_of(crew.seat.node.index);
                        crew.send_output(lease, &lease.put_part(tree, &folder, draft, progress)?)
                            .map(|()| None)
                    }
                    None => lease.put(tree, draft, progress).map(Some),
                })?;
            }
            let is_followed = |warning: &String| {
                warning
                    .split_once(':')
                    .is_some_and(|(link, _)| site.linked_folder(&site.out.join(link)).is_some())
            };
            found.warnings =
                folder.warnings().into_iter().filter(|warning| !is_followed(warning)).collect();
            found.excluded = excluded.lock().clone();
            Ok(found)
        });
        let _ = remove_tree(scratch);
        found
    }
}

/// What storing the output folder came across.
#[derive(Default)]
struct OutputRemarks {
    version: Option<Arc<Version>>,
    warnings: Vec<String>,
    /// The paths that were left out: secrets, and tools' own folders.
    excluded: BTreeSet<String>,
    is_empty: bool,
    /// Whether the output has anything but logs.
    has_state: bool,
}
