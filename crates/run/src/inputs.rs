//! `--data`: choosing the versions that a job reads, and showing each as a folder.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tender_lifecycle::Frozen;
use tender_mount::{Guest, Mount, MountPoint, Occupant, Staged};
use tender_pool::{
    Attempt, Error, ForeignInput, Input, InputRead, Kind, Pool, Progress, Ref, Result, State,
    Version,
};
use tender_storage::Warmth;

use crate::job::processes::threads;
use crate::launch::Data;
use crate::resume::admission::last_attempt;
use crate::resume::plan::ResumePlan;
use crate::stage::Stage;

/// The absolute paths of the `--data` folders, once they are known not to clash.
pub(crate) fn folders_of(data: &[Data], out: &Path) -> Result<Vec<PathBuf>> {
    let folders = data.iter().map(Data::folder).collect::<Result<Vec<_>>>()?;
    for (index, folder) in folders.iter().enumerate() {
        let nests = |other: &PathBuf| other.starts_with(folder) || folder.starts_with(other);
        let held = if out.starts_with(folder) {
            "--out"
        } else if std::env::current_dir().is_ok_and(|here| here.starts_with(folder)) {
            "the current folder"
        } else if folders[..index].iter().any(nests) {
            "another --data, or lies in one"
        } else {
            continue;
        };
        return Err(Error::Refused(format!(
            "{} holds {held}; give --data another folder",
            data[index].path
        )));
    }
    Ok(folders)
}

/// Chooses the versions that the job reads. An attempt that resumes reads what the one before read,
/// wherever its refs lead now.
pub(crate) fn choose(
    stage: Stage<'_>,
    plan: &ResumePlan,
) -> Result<(Vec<Input>, Vec<ForeignInput>)> {
    let (Stage { pool, launch, .. }, state) = (stage, stage.pool.state());
    let last = last_attempt(&state, launch).map(|(_, last)| last);
    let last = last.filter(|last| plan.lineage.is_some() && last.lineage >= plan.era);
    let (mut own, mut foreign) = (Vec::new(), Vec::new());
    for data in &launch.data {
        if let Some(location) = data.other_pool(pool) {
            let other = pool.open_other(location)?;
            let (id, earlier) =
                (other.state().pool.clone(), last.iter().flat_map(|last| &last.foreign_inputs));
            let before = Vec::from_iter(earlier.filter(|old| old.pool == id).map(|old| &old.input));
            let input = choose_in(stage, &other, data, &before).map_err(|error| match error {
                Error::Missing(cause) => Error::Missing(format!("in {location}: {cause}")),
                other => other,
            })?;
            foreign.push(ForeignInput { pool: id, location: location.to_string(), input });
        } else if data.reference.name == launch.name {
            return Err(Error::Refused(format!(
                "the run's checkpoints would become versions of its input {}; choose another --name",
                launch.name
            )));
        } else {
            let before = Vec::from_iter(last.iter().flat_map(|last| &last.inputs));
            own.push(choose_in(stage, pool, data, &before)?);
        }
    }
    Ok((own, foreign))
}

/// Chooses one input's version in a pool. `before` is what the last attempt read from that pool.
fn choose_in(
    Stage { launch, observer, .. }: Stage<'_>,
    pool: &Pool,
    data: &Data,
    before: &[&Input],
) -> Result<Input> {
    let state = pool.state();
    let (asked, now) = (data.reference.to_string(), state.resolve(&data.reference));
    let version = match before.iter().find(|input| input.asked == asked) {
        Some(Input { version: pinned, .. })
            if !now.as_ref().is_ok_and(|now| now.id() == *pinned) =>
        {
            let version = state.resolve(&Ref::from(&state.id_now(pinned.clone()))).map_err(|error| {
                Error::Missing(format!("this run has been reading {pinned}, so name another by its number if you want one: {error}"))
            })?;
            if let Some(now) = now.ok().filter(|_| launch.node.index == 0) {
                observer.note(&format!(
                    "going on with {pinned}, as before; {now} in --data changes that"
                ));
            }
            version
        }
        _ => now?,
    };
    let path = String::from(data.folder()?.to_string_lossy());
    let same_name = Vec::from_iter(before.iter().filter(|old| old.version.name == version.name));
    let same_path =
        before.iter().find(|old| old.path == path).filter(|old| old.version != version.id());
    if let Some(Input { version: old, .. }) = same_path {
        observer.warn(&format!(
            "the last attempt read {old}, and this one reads {version}, at {}",
            data.path
        ));
    } else if let Some(Input { version: old, .. }) = same_name.first()
        && same_name.iter().all(|old| old.version != version.id())
    {
        observer.warn(&format!("the last attempt read {old}, and this one reads {version}"));
    }
    let frozen = Frozen::of(pool, &[&*version], tender_pool::ArchiveSearch::ArchiveTiers)?;
    if frozen.bytes(Warmth::Frozen) + frozen.bytes(Warmth::Thawing) > 0 {
        return Err(Error::Refused(format!(
            "{version} is archived; `tender thaw {version} --wait` makes it readable"
        )));
    }
    Ok(Input { version: version.id(), asked, path })
}

/// The model that a run's first checkpoint is likeliest to resemble.
pub(crate) fn model_among(state: &State, inputs: &[Input]) -> Option<Arc<Version>> {
    let held = inputs.iter().filter_map(|input| state.held_now(input.version.clone()));
    let models = held.map(|held| &held.version).filter(|version| version.has_tensors());
    models.min_by_key(|version| !matches!(version.kind, Kind::Model | Kind::Checkpoint)).cloned()
}

enum Shown {
    Mounted(Mount),
    Joined(Guest),
    Staged(Staged, Duration),
}

/// An attempt's inputs, for as long as its job may read them.
#[derive(Default)]
pub(crate) struct Inputs {
    /// The pool, reopened with connections of its own, so that no read waits behind an upload.
    pool: Option<Pool>,
    shown: Vec<Shown>,
    /// The threads that serve the mounts. The job waits for them, so they keep its priority.
    pub(crate) threads: BTreeSet<u32>,
}

impl Inputs {
    /// Shows each input as a folder. Those from the run's own pool come first, as in its reports.
    pub(crate) fn show(stage: Stage<'_>, attempt: &Attempt) -> Result<Self> {
        let mut given = Vec::from_iter(&stage.launch.data);
        given.sort_by_key(|data| data.other_pool(stage.pool).is_some());
        let foreign = attempt.foreign_inputs.iter().map(|other| (&other.input, Some(&other.pool)));
        let inputs =
            Vec::from_iter(attempt.inputs.iter().map(|input| (input, None)).chain(foreign));
        let differs = || {
            Error::Refused(
                "node 0 was given other versions in --data; give every node the same".into(),
            )
        };
        let asked = given.iter().map(|data| data.reference.to_string());
        if !asked.eq(inputs.iter().map(|(input, _)| input.asked.clone())) {
            return Err(differs());
        }
        if inputs.is_empty() {
            return Ok(Self::default());
        }
        let (before, own) = (threads(), stage.pool.reopen()?);
        crate::job::unmount_at_signals()?;
        let shown = given.into_iter().zip(inputs).map(|(data, (input, id))| {
            let other =
                data.other_pool(&own).map(|location| own.open_other(location)).transpose()?;
            if other.as_ref().map(|other| other.state().pool.clone()).as_ref() != id {
                return Err(differs());
            }
            let pool = other.as_ref().unwrap_or(&own);
            show(stage, pool, &pool.state().resolve(&Ref::from(&input.version))?, data)
        });
        let shown = shown.collect::<Result<_>>()?;
        Ok(Self { pool: Some(own), shown, threads: &threads() - &before })
    }

    pub(crate) fn fetched_bytes(&self) -> u64 {
        let traffic = self.pool.as_ref().map(|pool| pool.traffic());
        traffic.map_or(0, |traffic| traffic.pool_bytes() + traffic.zone_bytes())
    }

    pub(crate) fn reads(&self) -> Vec<InputRead> {
        let read = |shown: &Shown| match shown {
            Shown::Mounted(mount) => {
                InputRead { bytes: Some(mount.bytes_read()), staging_micros: 0 }
            }
            Shown::Joined(_) => InputRead { bytes: None, staging_micros: 0 },
            Shown::Staged(staged, time) => {
                InputRead { bytes: Some(staged.bytes), staging_micros: time.as_micros() as u64 }
            }
        };
        self.shown.iter().map(read).collect()
    }

    fn mounts(&self) -> impl Iterator<Item = &Mount> {
        self.shown
            .iter()
            .filter_map(|shown| if let Shown::Mounted(mount) = shown { Some(mount) } else { None })
    }

    /// Unmounts all that no other job reads, and returns whether that is all.
    pub(crate) fn withdraw(&self) -> bool {
        // Two jobs may each be the other's guest.
        for shown in &self.shown {
            if let Shown::Joined(guest) = shown {
                guest.leave();
            }
        }
        self.mounts().filter(|mount| !mount.unmount_unless_shared()).count() == 0
    }

    /// The folders that hold what the job wrote in its mounts.
    pub(crate) fn overlays(&self) -> impl Iterator<Item = &Path> {
        self.mounts().filter_map(Mount::overlay)
    }

    pub(crate) fn withdraw_now(&self) {
        self.mounts().for_each(Mount::unmount);
    }
}

fn show(stage: Stage<'_>, pool: &Pool, version: &Arc<Version>, data: &Data) -> Result<Shown> {
    let (Stage { launch, observer, .. }, path) = (stage, &data.path);
    let site = MountPoint::prepare(pool, version, &data.folder()?)?;
    let reason = loop {
        match site.occupant()? {
            Occupant::Same => {
                let Some(guest) = site.join()? else { continue };
                observer.note(&format!("{version} is mounted at {path} already, by another Tender, which must outlast this job"));
                return Ok(Shown::Joined(guest));
            }
            Occupant::Other => {
                return Err(Error::Refused(format!(
                    "another version is mounted at {path}; give --data another folder"
                )));
            }
            _ if launch.stage => break "--stage was given".into(),
            Occupant::Files => break "the folder is not empty".into(),
            Occupant::Nothing => match site.mount(pool.feed(version.clone())?, None)? {
                Ok(mount) => {
                    observer.note(&format!("mounted {version} at {path}"));
                    return Ok(Shown::Mounted(mount));
                }
                Err(cause) => break format!("FUSE does not work here: {cause}"),
            },
        }
    };
    let (progress, start) = (Arc::<Progress>::default(), Instant::now());
    let shown = observer.show(&format!("staging {version}"), progress.clone());
    let staged = tender_mount::stage(pool, version, &site.folder, &progress)?;
    drop(shown);
    observer.note(&if staged.was_there {
        format!("{version} is staged in {path} already")
    } else {
        format!("staged {version} in {path} as ordinary files, since {reason}")
    });
    Ok(Shown::Staged(staged, start.elapsed()))
}
