//! Making the output folder what the job needs to go on: for each series, its newest whole
//! checkpoint with nothing later beside it. Nothing local is ever deleted.

pub(crate) mod admission;
pub(crate) mod plan;
pub(crate) mod reconcile;
pub(crate) mod signposts;
pub(crate) mod uptake;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use plan::{Plan, order_of};
use reconcile::{Local, Reconciled, Reconciler};
use tender_layouts::Candidate;
use tender_pool::{
    Checkpoint, Error, Form, Name, Occupied, PathContext, Pool, Progress, Restore, Result, Version,
    remove_tree,
};

use crate::Observer;
use crate::series::{Kept, candidate_of};
use crate::site::Site;
use crate::store::output::{OTHER_NODES, OUTPUT};

pub(crate) struct Resume<'a> {
    pub(crate) pool: &'a Pool,
    pub(crate) run: &'a Name,
    pub(crate) site: &'a Site,
    pub(crate) plan: &'a Plan,
    pub(crate) observer: &'a dyn Observer,
    /// See [`Reconciler::may_adopt`].
    pub(crate) may_adopt: bool,
    pub(crate) with_output: bool,
}

#[derive(Default)]
pub(crate) struct Resumed {
    /// The stored checkpoints that the job will find.
    pub(crate) points: Vec<Kept>,
    /// See [`Reconciled::adopted`].
    pub(crate) adopted: Vec<Candidate>,
}

impl Resumed {
    pub(crate) fn has_checkpoint(&self) -> bool {
        !self.points.is_empty() || !self.adopted.is_empty()
    }
}

impl Resume<'_> {
    pub(crate) fn prepare(&self) -> Result<Resumed> {
        let Self { pool, run, site, plan, may_adopt, .. } = *self;
        self.restore_output()?;
        let Reconciled { aside, adopted, mut points, newer, mut missing } =
            Reconciler { pool, run, site, plan, may_adopt }.reconcile()?;
        let time = &pool.options().environment.now().strftime("%Y%m%dT%H%M%S%.3fZ").to_string();
        for (Local { candidate, listing, .. }, reason) in &aside {
            listing
                .members(candidate)
                .iter()
                .try_for_each(|path| self.move_aside(path, reason, time))?;
        }
        for list in [&mut missing, &mut points] {
            list.sort_by(|a, b| order_of(a, run).cmp(&order_of(b, run)));
        }
        self.restore(&missing)?;
        self.set_signposts(&points, &aside, &newer, time)?;
        let mut announced = BTreeSet::new();
        for Kept { version, record, .. } in
            points.iter().filter(|kept| announced.insert(kept.version.to_string()))
        {
            let place = (record.form != Form::Files).then(|| record.path.clone());
            let step = version.step.map(|step| format!("step {step}"));
            let caveat = (!record.resumable).then(|| "with no optimizer state".into());
            self.observer.note(&match Vec::from_iter([place, step, caveat].into_iter().flatten())
                .join(", ")
            {
                details if details.is_empty() => format!("resuming from {version}"),
                details => format!("resuming from {version} ({details})"),
            });
        }
        for Checkpoint { path, .. } in newer {
            self.observer
                .note(&format!("resuming from {path}, which is newer than anything stored"));
        }
        Ok(Resumed { points, adopted })
    }

    /// Only into a new folder, since whatever is there is newer or is the user's, and only from this lineage.
    fn restore_output(&self) -> Result<()> {
        let (state, out) = (self.pool.state(), &self.site.out);
        let newest =
            state.names.get(&self.run.join(OUTPUT)?).and_then(|history| history.live().next_back());
        let is_of_lineage = |output: &&Arc<Version>| {
            self.plan.lineage.is_some_and(|lineage| {
                output.capture.as_ref().is_none_or(|capture| capture.attempt >= lineage)
            })
        };
        let Some(output) =
            newest.filter(is_of_lineage).filter(|_| self.with_output && self.is_new(out))
        else {
            return Ok(());
        };
        let is_wanted = |path: &[u8]| {
            let path = Path::new(std::ffi::OsStr::from_bytes(path));
            !path.starts_with(OTHER_NODES) && fs::symlink_metadata(out.join(path)).is_err()
        };
        self.get(
            output,
            out,
            Restore { only: Some(&is_wanted), occupied: Occupied::Merge, ..Restore::default() },
        )
    }

    /// Whether it holds no more than a launch script makes: folders, and the log that this process writes to.
    fn is_new(&self, folder: &Path) -> bool {
        let logs = [1, 2].map(|stream| {
            fs::metadata(format!("/dev/fd/{stream}")).ok().map(|log| (log.dev(), log.ino()))
        });
        fs::read_dir(folder).into_iter().flatten().flatten().all(|entry| match entry.metadata() {
            _ if self.site.excludes(&entry.path(), true) => true,
            Ok(found) if found.is_dir() => self.is_new(&entry.path()),
            Ok(found) => found.len() == 0 || logs.contains(&Some((found.dev(), found.ino()))),
            Err(_) => false,
        })
    }

    /// Oldest first. Frameworks rotate by time, and delete each new checkpoint if a restored one is dated later.
    fn restore(&self, wanted: &[Kept]) -> Result<()> {
        let (mut places, mut files) = (Vec::new(), BTreeMap::<_, PathBuf>::new());
        for Kept { version, record, .. } in wanted {
            let local = self.place_of(version, &record.path)?;
            let folder = local.parent().unwrap_or(&self.site.out);
            match (record.form, files.get(&version.to_string())) {
                (Form::Folder, _) => self.get(version, &local, Restore::default())?,
                (Form::Files, _) => self.get(
                    version,
                    folder,
                    Restore { occupied: Occupied::Merge, ..Restore::default() },
                )?,
                (Form::File, twin) => {
                    self.get_file(version, &local, twin)?;
                    files.insert(version.to_string(), local.clone());
                }
            }
            places.extend((record.form != Form::Files).then_some(local));
        }
        let mut latest = SystemTime::now() - Duration::from_secs(2);
        for local in places.iter().rev() {
            let file = File::open(local).at(local)?;
            latest =
                latest.min(file.metadata().and_then(|metadata| metadata.modified()).at(local)?);
            file.set_modified(latest).at(local)?;
            latest -= Duration::from_millis(1);
        }
        Ok(())
    }

    /// The version's one file may have been stored under its twin's name, and `twin` may have it already.
    fn get_file(&self, version: &Version, local: &Path, twin: Option<&PathBuf>) -> Result<()> {
        let staging = &local.with_file_name(".restoring.tender-spool");
        remove_tree(staging).at(staging)?;
        match twin {
            Some(twin) => fs::create_dir_all(staging)
                .and_then(|()| fs::copy(twin, staging.join("twin")))
                .map(drop)
                .at(twin)?,
            None => self.get(version, staging, Restore::default())?,
        }
        let file = fs::read_dir(staging).at(staging)?.flatten().next();
        let file = file.ok_or_else(|| Error::Refused(format!("{version} has no file")))?.path();
        fs::rename(file, local).and_then(|()| remove_tree(staging)).at(local)
    }

    /// Last, so that none leads to something that is not there yet.
    fn set_signposts(
        &self,
        points: &[Kept],
        aside: &[(Local, String)],
        adopted: &[Checkpoint],
        time: &str,
    ) -> Result<()> {
        let out = &self.site.out;
        let path_of = |candidate: &Candidate, name: &str| {
            Path::new(candidate.parent()).join(name).to_string_lossy().into_owned()
        };
        let mut wanted = BTreeMap::new();
        for (Local { candidate, .. }, _) in aside {
            let found = signposts::beside(out, candidate).into_iter().map(|signpost| signpost.name);
            // What an adopted checkpoint's framework wrote leads to that.
            let is_led_on = adopted.iter().any(|newer| newer.series == candidate.series());
            let names = found
                .chain(self.site.layouts.siblings(candidate))
                .filter(|name| !is_led_on || name.ends_with("-unfinished"));
            wanted.extend(names.map(|name| (path_of(candidate, &name), None)));
        }
        let stored = points
            .iter()
            .map(|kept| Ok((self.place_of(&kept.version, &kept.record.path)?, &kept.record)));
        let local = adopted.iter().map(|record| Ok::<_, Error>((out.join(&record.path), record)));
        for point in stored.chain(local) {
            let (place, record) = point?;
            let (candidate, mut all) = (&candidate_of(record), record.signposts.clone());
            signposts::gather(out, candidate, &mut all);
            for signpost in all {
                let (path, folder) = (path_of(candidate, &signpost.name), place.with_file_name(""));
                let is_a_name =
                    Path::new(&signpost.name).file_name() == Some(signpost.name.as_ref());
                wanted.extend(is_a_name.then_some((path, Some((folder, signpost)))));
            }
        }
        for (path, signpost) in wanted {
            if signpost
                .as_ref()
                .is_some_and(|(folder, signpost)| signposts::is_in_place(folder, signpost))
            {
                continue;
            }
            if fs::symlink_metadata(out.join(&path)).is_ok() {
                self.move_aside(&path, "it does not lead to the resume point", time)?;
            }
            signpost.map_or(Ok(()), |(folder, signpost)| {
                signposts::write(&folder, &signpost).at(out.join(path))
            })?;
        }
        Ok(())
    }

    /// The path comes from the pool, so it is trusted no more than a manifest's.
    fn place_of(&self, version: &Version, path: &str) -> Result<PathBuf> {
        let local = self.site.out.join(path);
        let is_plain = !path.is_empty()
            && Path::new(path).components().all(|part| matches!(part, Component::Normal(_)));
        if is_plain
            && !local.ancestors().take_while(|above| *above != self.site.out).any(Path::is_symlink)
        {
            return Ok(local);
        }
        Err(Error::Refused(format!(
            "{version} belongs at {path:?}, which leads out of {}",
            self.site.out.display()
        )))
    }

    fn get(&self, version: &Version, folder: &Path, restore: Restore<'_>) -> Result<()> {
        let progress = Arc::new(Progress::default());
        let _shown = self.observer.show(&format!("restoring {version}"), progress.clone());
        let got = self.pool.get(version, folder, &restore, &progress);
        got.map(drop).map_err(|error| cannot_restore(version, error))
    }

    /// To a folder beside the output, or inside it if it is a mount point.
    fn move_aside(&self, path: &str, reason: &str, time: &str) -> Result<()> {
        let mut name = OsString::from(self.site.out.file_name().unwrap_or_default());
        name.push(".tender-aside");
        let (from, mut failure) = (self.site.out.join(path), Ok(()));
        for aside in [self.site.out.with_file_name(name), self.site.out.join(".tender-aside")] {
            let to = aside.join(time).join(path);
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
        _ if error.storage_kind() == Some(tender_storage::ErrorKind::Archived) => {
            Error::Refused(format!(
                "{version} is archived; `tender thaw {version} --dry-run` says what a thaw would cost and take"
            ))
        }
        other => other,
    }
}
