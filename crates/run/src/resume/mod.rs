//! Making the output folder what the job needs to go on: for each series, its newest whole
//! checkpoint with nothing later beside it. Nothing local is ever deleted.

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tender_layouts::Candidate;
use tender_pool::{Error, Name, Occupied, PathContext, Pool, Progress, Restore, Result, Version};

use crate::Observer;
use crate::output::{Exclusions, OUTPUT};
use crate::reconcile::{Reconciled, Start, reconcile};
use crate::series::{Kept, Stored};

pub(crate) struct Resume<'a> {
    pub(crate) pool: &'a Pool,
    pub(crate) run: &'a Name,
    pub(crate) out: &'a Path,
    pub(crate) exclusions: &'a Exclusions,
    pub(crate) observer: &'a dyn Observer,
}

pub(crate) struct Resumed {
    /// The stored checkpoint of the run's main series that the job will find.
    pub(crate) from: Option<Arc<Version>>,
    /// See [`Reconciled::adopted`].
    pub(crate) adopted: Vec<Candidate>,
}

impl Resume<'_> {
    pub(crate) fn prepare(&self) -> Result<Resumed> {
        self.restore_output()?;
        let Reconciled { aside, adopted, starts } =
            reconcile(self.pool, self.run, self.out, self.exclusions)?;
        aside.iter().try_for_each(|(path, reason)| self.move_aside(path, reason))?;
        let mut from = None;
        for Start { path, point, missing } in starts {
            self.restore(&missing)?;
            let Some(Kept { version, record, .. }) = point else {
                self.observer
                    .note(&format!("resuming from {path}, which is newer than anything stored"));
                continue;
            };
            let step = version.step.map(|step| format!(", step {step}")).unwrap_or_default();
            let caveat = if record.resumable { "" } else { ", with no optimizer state" };
            self.observer.note(&format!("resuming from {version} ({path}{step}{caveat})"));
            from = from.or(Some(version).filter(|version| version.name == *self.run));
        }
        Ok(Resumed { from, adopted })
    }

    /// Only into a new folder, since whatever is there is newer or is the user's. And only if no
    /// checkpoint is from a later attempt, since the output may hold a pointer to the newest.
    fn restore_output(&self) -> Result<()> {
        let (state, name) = (self.pool.state(), self.run.join(OUTPUT)?);
        let Some(output) = state.names.get(&name).and_then(|history| history.live().next_back())
        else {
            return Ok(());
        };
        let attempt = |version: &Version| version.capture.as_ref().map(|capture| capture.attempt);
        let is_stale = Stored::of(&state, self.run)
            .series
            .values()
            .flatten()
            .any(|kept| attempt(&kept.version) > attempt(output));
        if !self.is_new(self.out) {
            return Ok(());
        }
        if is_stale {
            self.observer.note(&format!(
                "{output} is older than the newest checkpoint, so it is not restored"
            ));
            return Ok(());
        }
        let is_absent = |path: &[u8]| {
            fs::symlink_metadata(self.out.join(std::ffi::OsStr::from_bytes(path))).is_err()
        };
        self.get(
            output,
            self.out,
            Restore { only: Some(&is_absent), occupied: Occupied::Merge, ..Restore::default() },
        )
    }

    /// Whether it holds no more than a launch script makes: folders, and the log that this process writes to.
    fn is_new(&self, folder: &Path) -> bool {
        let logs = [1, 2].map(|stream| {
            fs::metadata(format!("/dev/fd/{stream}")).ok().map(|log| (log.dev(), log.ino()))
        });
        fs::read_dir(folder).into_iter().flatten().flatten().all(|entry| match entry.metadata() {
            _ if self.exclusions.covers(&entry.path(), true) => true,
            Ok(found) if found.is_dir() => self.is_new(&entry.path()),
            Ok(found) => found.len() == 0 || logs.contains(&Some((found.dev(), found.ino()))),
            Err(_) => false,
        })
    }

    /// Oldest first. Frameworks rotate by time, and delete each new checkpoint if a restored one is dated later.
    fn restore(&self, wanted: &[Kept]) -> Result<()> {
        let mut latest = SystemTime::now() - Duration::from_secs(2);
        for Kept { version, record, .. } in wanted.iter().rev() {
            let local = self.place_of(version, &record.path)?;
            let is_file =
                Candidate::at(&record.path, false).is_some_and(|found| !found.is_folder());
            match local.parent().filter(|_| is_file) {
                Some(folder) => self.get(
                    version,
                    folder,
                    Restore { occupied: Occupied::Merge, ..Restore::default() },
                ),
                None => self.get(version, &local, Restore::default()),
            }?;
            let file = File::open(&local).at(&local)?;
            latest =
                latest.min(file.metadata().and_then(|metadata| metadata.modified()).at(&local)?);
            file.set_modified(latest).at(&local)?;
            latest -= Duration::from_millis(1);
        }
        Ok(())
    }

    /// The path comes from the pool, so it is trusted no more than a manifest's.
    fn place_of(&self, version: &Version, path: &str) -> Result<PathBuf> {
        let local = self.out.join(path);
        let is_plain = !path.is_empty()
            && Path::new(path).components().all(|part| matches!(part, Component::Normal(_)));
        if is_plain
            && !local.ancestors().take_while(|above| *above != self.out).any(Path::is_symlink)
        {
            return Ok(local);
        }
        Err(Error::Refused(format!(
            "{version} belongs at {path:?}, which leads out of {}",
            self.out.display()
        )))
    }

    fn get(&self, version: &Version, folder: &Path, restore: Restore<'_>) -> Result<()> {
        let progress = Arc::new(Progress::default());
        let _shown = self.observer.show(&format!("restoring {version}"), progress.clone());
        let got = self.pool.get(version, folder, &restore, &progress);
        got.map(drop).map_err(|error| cannot_restore(version, error))
    }

    /// To a folder beside the output, or inside it if it is a mount point.
    fn move_aside(&self, path: &str, reason: &str) -> Result<()> {
        let mut name = OsString::from(self.out.file_name().unwrap_or_default());
        name.push(".tender-aside");
        let time = self.pool.options().environment.now().strftime("%Y%m%dT%H%M%S%.3fZ").to_string();
        let (from, mut failure) = (self.out.join(path), Ok(()));
        for aside in [self.out.with_file_name(name), self.out.join(".tender-aside")] {
            let to = aside.join(&time).join(path);
            failure = to
                .parent()
                .map_or(Ok(()), fs::create_dir_all)
                .and_then(|()| fs::rename(&from, &to));
            if failure.is_ok() {
                self.observer.warn(&format!("moved {path} to {}: {reason}", to.display()));
                break;
            }
            to.ancestors()
                .skip(1)
                .take_while(|folder| folder.starts_with(&aside))
                .for_each(|folder| _ = fs::remove_dir(folder));
        }
        failure.at(&from)
    }
}

pub(crate) fn cannot_restore(version: &Version, error: Error) -> Error {
    match error {
        Error::Damaged(_) | Error::DamagedFiles { .. } => {
            Error::Refused(format!("{error}; or `tender rm {version}` to go on without it"))
        }
        other => other,
    }
}
