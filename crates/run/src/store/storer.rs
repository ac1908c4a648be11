//! Moving captures from the spool to the pool.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tender_checkpoints::{Stored, adapter_in, candidate_of, role_of, signposts};
use tender_layouts::Secrecy;
use tender_lifecycle::outlook;
use tender_pool::{
    Draft, Error, FolderSource, Form, Input, Kind, Outcome, Precondition, Progress, Report, Result,
    Source, SourceEntry, SourceFile, State, Twin, Version, show_path,
};

use super::backlog::Backlog;
use super::brake::Brake;
use super::held::{HeldCheckpoint, stamp_of, stamps_of};
use super::output::Output;
use crate::inputs::model_among;
use crate::job::probe::Probe;
use crate::observer::Observer;

const RETRY_MIN: Duration = Duration::from_secs(1);
const RETRY_MAX: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
pub(crate) struct Storer<'a> {
    pub(crate) output: &'a Output<'a>,
    pub(crate) backlog: &'a Backlog<'a>,
}

impl Storer<'_> {
    /// Stores what comes until the backlog is closed, and outlasts any failure of the pool.
    pub(crate) fn work_through(&self, probe: &Probe, report: &dyn Fn() -> Report) {
        let mut retry = RETRY_MIN;
        while let Some((held, progress)) = self.backlog.take() {
            progress.hold_back(while_saving(self.backlog.urgency(), probe.clone(), held.bytes()));
            match self.take_turn(&held, Some(report()), &progress) {
                Ok(()) => retry = RETRY_MIN,
                Err(Error::Cancelled) => {}
                Err(error) => {
                    if retry == RETRY_MIN {
                        self.output.observer.warn(&format!(
                            "{} waits in the spool, and Tender keeps trying: {error}",
                            held.label()
                        ));
                    }
                    self.backlog.pause(retry);
                    retry = RETRY_MAX.min(retry * 2);
                }
            }
        }
    }

    /// Stores what a closed backlog has left.
    pub(crate) fn drain(&self, brake: &Brake) -> Result<()> {
        while let Some((held, progress)) = self.backlog.take_rest() {
            let _ = brake.govern(progress.clone());
            let _shown =
                self.output.observer.show(&format!("storing {}", held.label()), progress.clone());
            match self.take_turn(&held, None, &progress) {
                // The capture has made way for a later one.
                Err(Error::Cancelled) if !brake.is_applied() => {}
                stored => stored?,
            }
        }
        Ok(())
    }

    pub(crate) fn store_last_output(&self, outcome: Option<Outcome>, brake: &Brake) -> Result<()> {
        let progress = brake.govern(Arc::default())?;
        let _shown = self.output.observer.show("storing the output", progress.clone());
        self.output.store_last(outcome, &progress)
    }

    /// Stores a capture that was taken from the backlog, and tells the user its fate. After an
    /// error it waits there again.
    pub(crate) fn take_turn(
        &self,
        held: &HeldCheckpoint,
        report: Option<Report>,
        progress: &Progress,
    ) -> Result<()> {
        progress.hurry_when(self.backlog.haste());
        let stored = match self.store(held, report, progress) {
            // An earlier try landed, and its reply was lost.
            Err(Error::Conflict(Precondition::CaptureIsNew)) => Ok(()),
            Err(Error::Changed(_)) => {
                self.backlog.give_up(held, "the job wrote over it before it was stored");
                Ok(())
            }
            stored => stored,
        };
        self.backlog.give_back(stored.is_ok());
        stored
    }

    fn store(
        &self,
        held: &HeldCheckpoint,
        report: Option<Report>,
        progress: &Progress,
    ) -> Result<()> {
        if held.is_output {
            let is_stored = self.output.run_lease.pool().state().has_committed(&held.capture);
            return if is_stored {
                Ok(())
            } else {
                self.output.store_saved(held, report, progress)
            };
        }
        let (pool, mut record) = (self.output.run_lease.pool(), held.checkpoint.clone());
        signposts::gather(
            &self.output.site.out,
            &candidate_of(&held.checkpoint),
            &mut record.signposts,
        );
        self.backlog.note_stragglers(held, !record.signposts.is_empty());
        let root = if held.is_borrowed { held.origin(&self.output.site.out) } else { held.tree() };
        if !root.is_dir() {
            return Err(Error::Changed(held.label()));
        }
        // The job's own folder may have gained files since, and may hold others that are no part of it.
        let files = BTreeSet::from_iter(&held.files);
        let folder = FolderSource::new(&root, pool.options().environment.now())?.keeping(
            |path, metadata| {
                !held.is_borrowed
                    || files.contains(&show_path(path))
                    || held.checkpoint.form == Form::Folder
                        && !metadata.is_file()
                        && Secrecy::of_path(&(show_path(path) + "/")) == Secrecy::Public
            },
        );
        let folder = &folder
            .with_roles(|file| role_of(&self.output.site.layouts, &held.checkpoint.path, file));
        let source = &AsCaptured { folder, held, out: &self.output.site.out };
        let inputs = self.output.record.inputs(&pool.state());
        let draft = Draft {
            step: held.step,
            base: first_base(&pool.state(), held, &inputs),
            deltas: self.output.site.deltas,
            reread: true,
            adapts: adapter_in(pool, &root, &inputs).flatten(),
            ..Draft::new(held.name.clone(), Kind::Checkpoint)
        };
        let draft = Draft {
            outlook: outlook(pool, &draft, Some(&held.capture.run), Some(&record)),
            ..draft
        };
        if let (Some(crew), Some(share)) = (self.output.crew, &held.share) {
            let folder = share.folder(crew.seat.node.index, &record);
            return self.output.run_lease.under_lease(|lease| {
                crew.send(lease, share, &record, lease.put_part(source, &folder, &draft, progress)?)
            });
        }
        if pool.state().has_committed(&held.capture) {
            return Ok(());
        }
        let stored = Stored::of(&pool.state(), &held.capture.run);
        let twin = Twin { capture: held.capture.clone(), checkpoint: record };
        for version in
            stored.possible_twins(&held.name, held.capture.attempt, &twin.checkpoint, held.bytes())
        {
            if !held.is_borrowed
                && self.is_copy(held, &version)?
                && pool.add_twin(&version, &twin)?
            {
                tell_of_twin(&twin, &version, self.output.observer);
                return Ok(());
            }
        }
        let draft = Draft {
            capture: Some(twin.capture),
            checkpoint: Some(twin.checkpoint),
            report,
            ..draft
        };
        self.output
            .run_lease
            .under_lease(|lease| lease.put(source, &draft, progress))
            .map(|version| self.output.observer.stored(&version))
    }

    fn is_copy(&self, held: &HeldCheckpoint, version: &Version) -> Result<bool> {
        let (pool, tree) = (self.output.run_lease.pool(), held.tree());
        let is_copy = match held.checkpoint.form {
            Form::File => {
                pool.is_copied_as(version, &tree.join(candidate_of(&held.checkpoint).name()))
            }
            _ => pool.is_copied_in(version, &tree),
        };
        match is_copy {
            Err(Error::Damaged(_)) => Ok(false),
            is_copy => Ok(is_copy?
                && version.files == held.stamps.len() as u64
                && stamps_of(&tree)? == held.stamps),
        }
    }
}

/// The first delta base: the checkpoint that the attempt started from, or else the model that it
/// reads, until the capture's name has a version of its own.
fn first_base(state: &State, held: &HeldCheckpoint, inputs: &[Input]) -> Option<Arc<Version>> {
    let attempt = state.runs.get(&held.capture.run)?.attempts.get(&held.capture.attempt)?;
    state.history(&held.name).err()?;
    let origin = || state.resolve(&attempt.resumed_from.as_ref()?.parse().ok()?).ok();
    origin().or_else(|| model_among(state, inputs))
}

pub(crate) fn tell_of_twin(twin: &Twin, version: &Version, observer: &dyn Observer) {
    observer.note(&format!("{} is the same as {version}", twin.checkpoint.path));
}

/// Returns a function that pauses storing while the job saves. Storing shares the disk and the
/// memory bus with a save, whatever its priority. The pauses are limited, or a job that is always
/// saving would starve it.
fn while_saving(is_urgent: impl Fn() -> bool, probe: Probe, bytes: u64) -> impl Fn() -> bool {
    const PAUSE: Duration = Duration::from_millis(20);
    /// The bytes that earn one pause: a second in all for each 50 MB.
    const BYTES_PER_PAUSE: u64 = 1_000_000;
    let pauses = AtomicU64::new(0);
    move || {
        let waits = probe.is_saving()
            && !is_urgent()
            && pauses.fetch_add(1, Ordering::Relaxed) < bytes / BYTES_PER_PAUSE;
        if waits {
            std::thread::sleep(PAUSE);
        }
        waits
    }
}

/// A held tree, which fails to list unless each file is as it was captured. The pool then checks
/// that each is still as listed once it has been read.
struct AsCaptured<'a> {
    folder: &'a FolderSource<'a>,
    held: &'a HeldCheckpoint,
    out: &'a Path,
}

impl Source for AsCaptured<'_> {
    fn items(&self) -> Box<dyn Iterator<Item = Result<SourceEntry>> + '_> {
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

    fn open(&self, item: &SourceEntry) -> Result<Box<dyn SourceFile>> {
        self.folder.open(item)
    }

    /// The job's folder for these files. The spool's copy is about to go, and the job's may stay.
    fn home(&self) -> Option<PathBuf> {
        let local = self.out.join(&self.held.checkpoint.path);
        if self.held.checkpoint.form == Form::Folder {
            Some(local)
        } else {
            local.parent().map(Into::into)
        }
    }

    fn describe(&self, path: &[u8]) -> String {
        self.folder.describe(path)
    }
}
