//! Making the output folder what the job needs to go on: for each series, its newest whole
//! checkpoint with nothing later beside it. Nothing local is ever deleted.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tender_layouts::{Candidate, Facts, Verdict};
use tender_pool::{Error, Name, Occupied, PathContext, Pool, Progress, Restore, Result, Version};

use crate::Observer;
use crate::listing::Listing;
use crate::output::{Exclusions, OUTPUT};
use crate::scan::Scanner;
use crate::series::{Kept, Stored};

pub(crate) struct Resume<'a> {
    pub(crate) pool: &'a Pool,
    pub(crate) run: &'a Name,
    pub(crate) out: &'a Path,
    pub(crate) exclusions: &'a Exclusions,
    pub(crate) observer: &'a dyn Observer,
}

#[derive(Default)]
pub(crate) struct Resumed {
    /// The stored checkpoint of the run's main series that the job will find.
    pub(crate) from: Option<Arc<Version>>,
    /// Whole local checkpoints that are newer than any stored, oldest first.
    pub(crate) adopted: Vec<Candidate>,
}

/// A whole checkpoint in the output folder.
struct Local {
    candidate: Candidate,
    listing: Listing,
    facts: Facts,
}

impl Resume<'_> {
    pub(crate) fn prepare(&self) -> Result<Resumed> {
        self.restore_output()?;
        let stored = Stored::of(&self.pool.state(), self.run);
        let mut locals = self.whole_locals(&stored)?;
        stored.series.keys().for_each(|series| _ = locals.entry(series.clone()).or_default());
        let mut resumed = Resumed::default();
        for (series, locals) in locals {
            self.prepare_series(
                stored.series.get(&series).map_or(&[], Vec::as_slice),
                locals,
                &mut resumed,
            )?;
        }
        Ok(resumed)
    }

    /// Only into an empty folder: whatever is there is newer, or is the user's.
    fn restore_output(&self) -> Result<()> {
        let mut entries = fs::read_dir(self.out).at(self.out)?.flatten();
        let is_empty = entries.all(|entry| {
            entry.file_name() == "lost+found" || self.exclusions.covers(&entry.path(), true)
        });
        let (state, name) = (self.pool.state(), self.run.join(OUTPUT)?);
        match state
            .names
            .get(&name)
            .and_then(|history| history.live().next_back())
            .filter(|_| is_empty)
        {
            Some(version) => self.get(version, self.out, Occupied::Merge),
            None => Ok(()),
        }
    }

    /// By series, oldest first. Torn ones are moved aside, since frameworks take the highest number unchecked.
    fn whole_locals(&self, stored: &Stored) -> Result<BTreeMap<String, Vec<Local>>> {
        let (mut whole, mut doubtful) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for (path, candidate) in Scanner::new(self.out, self.exclusions).scan(|_| {}) {
            let judged = Listing::of(self.out, &candidate).and_then(|listing| {
                Ok((listing.judge(&candidate, &listing.root, false)?, listing))
            });
            match judged.at(self.out.join(&path))? {
                (Verdict::Whole(facts), listing) => whole
                    .entry(candidate.series())
                    .or_default()
                    .push(Local { candidate, listing, facts }),
                (Verdict::Torn(reason), _) => self.move_aside(&path, &reason)?,
                (Verdict::Unrecognised, _) => doubtful.push(candidate),
            }
        }
        for candidate in doubtful.iter().filter(|found| {
            stored.has_series(&found.series()) || whole.contains_key(&found.series())
        }) {
            self.move_aside(&candidate.path, "it is not a whole checkpoint")?;
        }
        whole.values_mut().for_each(|locals| {
            locals.sort_by_key(|local| (local.facts.step, local.listing.written()))
        });
        Ok(whole)
    }

    fn prepare_series(
        &self,
        kept: &[Kept],
        locals: Vec<Local>,
        resumed: &mut Resumed,
    ) -> Result<()> {
        let live = || kept.iter().rev().filter(|kept| !kept.is_trashed);
        let point = live().find(|kept| kept.record.resumable).or(live().next());
        let (mut adopted, mut is_in_place) = (Vec::new(), false);
        for local in locals {
            let path = &local.candidate.path;
            let is_point = point.is_some_and(|point| point.record.path == *path);
            let is_later = point.map_or(Ok(true), |point| self.is_later(&local, point))?;
            if !is_point && !is_later {
                continue;
            }
            let mut twins = point
                .into_iter()
                .chain(kept.iter().rev())
                .filter(|kept| kept.record.path == *path && kept.version.step == local.facts.step);
            let twin = twins
                .find_map(|kept| {
                    self.pool
                        .is_copied_in(&kept.version, &local.listing.root)
                        .map(|same| same.then_some(kept))
                        .transpose()
                })
                .transpose()?;
            let is_worse =
                point.is_some_and(|point| point.record.resumable && !local.facts.resumable);
            match twin {
                Some(twin) if point.is_some_and(|point| point.version == twin.version) => {
                    is_in_place = true
                }
                Some(twin) => self.move_aside(
                    path,
                    &format!("it is {}, which is not the resume point", twin.version),
                )?,
                None if is_later && !is_worse => adopted.push(local),
                None if is_later => self.move_aside(path, "it has weights only")?,
                None => self.move_aside(path, "it differs from the stored checkpoint")?,
            }
        }
        let companions = match (adopted.last(), point) {
            (Some(newest), _) => {
                self.observer.note(&format!(
                    "resuming from {}, which is newer than anything stored",
                    newest.candidate.path
                ));
                &newest.facts.companions
            }
            (None, Some(point)) => &point.record.companions,
            (None, None) => return Ok(()),
        };
        let missing = companions.iter().filter(|path| !self.out.join(path).exists());
        let mut wanted: Vec<_> =
            missing.filter_map(|path| live().find(|kept| kept.record.path == *path)).collect();
        let point = point.filter(|_| adopted.is_empty());
        wanted.extend(point.filter(|_| !is_in_place));
        self.restore(&wanted)?;
        if let Some(Kept { version, record, .. }) = point {
            let step = version.step.map(|step| format!(", step {step}")).unwrap_or_default();
            let caveat = if record.resumable { "" } else { ", with no optimizer state" };
            self.observer.note(&format!("resuming from {version} ({}{step}{caveat})", record.path));
            resumed.from = resumed
                .from
                .take()
                .or(Some(version.clone()).filter(|version| version.name == *self.run));
        }
        resumed.adopted.extend(adopted.into_iter().map(|local| local.candidate));
        Ok(())
    }

    fn is_later(&self, local: &Local, point: &Kept) -> Result<bool> {
        if let (Some(own), Some(stored)) = (local.facts.step, point.version.step)
            && own != stored
        {
            return Ok(own > stored);
        }
        // The same step saved again has its files in the framework's order, which an edited one has not.
        let is_one_save = matches!(
            local.listing.judge(&local.candidate, &local.listing.root, true),
            Ok(Verdict::Whole(_))
        );
        let times = self
            .pool
            .entries(&point.version)
            .map(|entry| entry.map(|entry| entry.file().map(|_| entry.modified)));
        let stored = times
            .collect::<Result<Vec<_>>>()
            .map_err(|error| cannot_restore(&point.version, error))?;
        Ok(is_one_save && local.listing.written() > stored.into_iter().flatten().max())
    }

    /// Oldest first. Frameworks rotate by time, and delete each new checkpoint if a restored one is dated later.
    fn restore(&self, wanted: &[&Kept]) -> Result<()> {
        let mut latest = SystemTime::now() - Duration::from_secs(2);
        for Kept { version, record, .. } in wanted.iter().rev() {
            let local = self.place_of(version, &record.path)?;
            let is_file =
                Candidate::at(&record.path, false).is_some_and(|found| !found.is_folder());
            match local.parent().filter(|_| is_file) {
                Some(folder) => self.get(version, folder, Occupied::Merge),
                None => self.get(version, &local, Occupied::Refuse),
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

    fn get(&self, version: &Version, folder: &Path, occupied: Occupied) -> Result<()> {
        let progress = Arc::new(Progress::default());
        let _shown = self.observer.show(&format!("restoring {version}"), progress.clone());
        let got =
            self.pool.get(version, folder, &Restore { occupied, ..Restore::default() }, &progress);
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

fn cannot_restore(version: &Version, error: Error) -> Error {
    match error {
        Error::Damaged(_) | Error::DamagedFiles { .. } => {
            Error::Refused(format!("{error}; or `tender rm {version}` to go on without it"))
        }
        other => other,
    }
}
