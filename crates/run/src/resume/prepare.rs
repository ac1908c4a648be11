//! Bringing the output folder to the plan, and telling the user what the job will find.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use tender_checkpoints::{Kept, Site, candidate_of, signposts};
use tender_layouts::{Candidate, Rank, rank_of};
use tender_pool::{Checkpoint, Error, Form, Name, Occupied, PathContext, Pool, Restore, Result};

use super::fetch::Fetcher;
use super::lazy::{Lazy, clear_dead_links};
use super::local::Local;
use super::order::put_in_order;
use super::plan::{ResumePlan, ResumePoint, order_of};
use super::portion::Portion;
use super::reconcile::{Reconciled, Reconciler};
use super::replay::{Adopted, ResumedPieces};
use crate::observer::{Observer, list_some};

pub(crate) struct Resume<'a> {
    pub(crate) pool: &'a Pool,
    pub(crate) run: &'a Name,
    pub(crate) site: &'a Site,
    pub(crate) plan: &'a ResumePlan,
    pub(crate) observer: &'a dyn Observer,
    /// This folder's portion of each checkpoint, if other nodes have folders of their own.
    pub(crate) portion: Option<Portion<'a>>,
    pub(crate) node: u32,
}

#[derive(Default)]
pub(crate) struct Resumed {
    /// The stored checkpoints that the job will find.
    pub(crate) points: Vec<Kept>,
    /// The files of the points' saves that are not checkpoints.
    pub(crate) files: Vec<String>,
    /// Whole local saves that are newer than any stored. See [`Reconciled`] for this and `usual`.
    pub(crate) adopted: Vec<Adopted>,
    pub(crate) usual: Vec<ResumedPieces>,
    pub(crate) lazy: Option<Lazy>,
}

impl Resumed {
    pub(crate) fn has_checkpoint(&self) -> bool {
        !self.points.is_empty() || !self.adopted.is_empty()
    }
}

impl Resume<'_> {
    fn fetcher(&self) -> Fetcher<'_> {
        Fetcher {
            pool: self.pool,
            site: self.site,
            observer: self.observer,
            is_one_of_many: self.portion.is_some(),
        }
    }

    pub(crate) fn prepare(self) -> Result<Resumed> {
        let Self { pool, run, site, plan, node, .. } = self;
        let may_adopt = self.portion.is_none();
        if plan.is_scattered {
            clear_dead_links(site);
        }
        let fetcher = self.fetcher();
        let time = &pool.options().environment.now().strftime("%Y%m%dT%H%M%S%.3fZ").to_string();
        // The output comes first, since an earlier release stored in the output some of what are
        // checkpoints now.
        let mut files = match &plan.output.newest {
            Some(output) if node > 0 => fetcher.restore_node_output(output, node)?,
            _ if node > 0 => Vec::new(),
            _ => fetcher.restore_output(plan, None, time)?,
        };
        let Reconciled {
            aside, stale_files, adopted, usual, mut points, newer, mut missing, ..
        } = Reconciler { pool, run, site, plan, may_adopt }.reconcile()?;
        let mut moved = BTreeMap::from_iter(stale_files);
        for (Local { candidate, listing, .. }, reason) in &aside {
            moved.extend(listing.members(candidate).into_iter().map(|path| (path, reason.clone())));
        }
        moved.iter().try_for_each(|(path, reason)| fetcher.move_aside(path, reason, time))?;
        missing.sort_by(|a, b| order_of(a, run).cmp(&order_of(b, run)));
        points.sort_by(|a, b| order_of(&a.kept, run).cmp(&order_of(&b.kept, run)));
        let missing = self.restore(missing, &points)?;
        let in_place = points
            .iter()
            .map(|point| &point.kept)
            .filter(|kept| !missing.iter().any(|own| own.version == kept.version));
        missing
            .iter()
            .chain(in_place)
            .try_for_each(|kept| fetcher.restore_node_files(kept, node))?;
        let saves = plan.output.saves.iter().filter_map(|output| output.output_of.as_ref());
        let saved = Vec::from_iter(saves.flat_map(|save| save.files.clone()));
        let series = BTreeSet::from_iter(saved.iter().map(|path| tender_saves::series_of(path)));
        let displaced = BTreeSet::from_iter(
            moved.keys().filter(|path| series.contains(&tender_saves::series_of(path))),
        );
        if node == 0 && !displaced.is_empty() {
            files.extend(fetcher.restore_output(plan, Some(&displaced), time)?);
        }
        // What a job wrote after its last checkpoint stands if it succeeded, or if a newer save is on the disk.
        let is_at_main = newer.is_empty() && (plan.succeeded.is_none() || plan.lineage.is_none());
        if is_at_main {
            let loose = fetcher.restore_loose_files(plan, node, &files, time)?;
            files.retain(|file| !loose.contains(file));
            files.extend(loose);
        }
        self.announce(&points, &newer, &adopted);
        let points = Vec::from_iter(points.into_iter().map(|point| point.kept));
        if !missing.is_empty() || !files.is_empty() {
            let records = missing.iter().chain(&points).map(|kept| &kept.record).chain(&newer);
            let listed = |record: &Checkpoint| {
                let candidate = candidate_of(record);
                tender_checkpoints::Listing::of(site, &candidate)
                    .map(|listing| listing.members(&candidate))
                    .unwrap_or_default()
            };
            let checkpoints =
                BTreeSet::from_iter(records.flat_map(listed).map(|path| site.out.join(path)));
            put_in_order(&Vec::from_iter(checkpoints), &files);
        }
        self.set_signposts(&points, &aside, &newer, time)?;
        let lazy = self.portion.and_then(Portion::into_lazy);
        Ok(Resumed { points, files: saved, adopted, usual, lazy })
    }

    fn announce(&self, points: &[ResumePoint], newer: &[Checkpoint], adopted: &[Adopted]) {
        /// The most resume points that are listed. A sweep may have thousands.
        const LINES_MAX: usize = 12;
        let plan = self.plan;
        let diverged = plan.diverged.iter().map(|kept| &kept.version).chain(&plan.output.diverged);
        let diverged = Vec::from_iter(diverged.filter(|version| {
            version.nans() > 0 || plan.diverged.iter().all(|kept| kept.version.nans() == 0)
        }));
        if let Some(last) = diverged.last().filter(|_| adopted.is_empty()) {
            self.observer.warn(&format!(
                "the run diverged: {} has NaN weights, so it goes back to its last finite save; `--from {last}` goes on from the newest instead",
                list_some(diverged.iter().map(ToString::to_string))
            ));
        }
        let mut announced = BTreeSet::new();
        let stored = Vec::from_iter(
            points.iter().filter(|point| announced.insert(point.kept.version.to_string())),
        );
        let hidden = stored.len().saturating_sub(LINES_MAX);
        if hidden > 0 {
            self.observer.note(&format!(
                "restored {hidden} earlier checkpoints, since no later one is known to replace them"
            ));
        }
        let is_aside = |record: &Checkpoint| rank_of(&record.path, record.resumable) == Rank::Aside;
        let has_main = points
            .iter()
            .map(|point| &point.kept.record)
            .chain(newer)
            .any(|record| !is_aside(record));
        for ResumePoint { kept: Kept { version, record, .. }, is_resumable, .. } in
            &stored[hidden..]
        {
            if has_main && is_aside(record) && version.nans() == 0 {
                self.observer.note(&format!("restored {} from {version}", record.path));
                continue;
            }
            let details = [
                Some(record.path.clone()).filter(|_| record.form != Form::Files),
                version.step.map(|step| format!("step {step}")),
                Some("with no optimizer state".into())
                    .filter(|_| !is_resumable && plan.output.saves.is_empty()),
                Some("with NaN weights".into()).filter(|_| version.nans() > 0),
            ];
            let details = Vec::from_iter(details.into_iter().flatten()).join(", ");
            self.observer.note(&if details.is_empty() {
                format!("resuming from {version}")
            } else {
                format!("resuming from {version} ({details})")
            });
        }
        if let Some((path, other)) = self.made_by_another_run(newer) {
            self.observer.warn(&format!(
                "{path} in --out was saved by the run {other}, and the job may resume from it; to train {} from the start, launch it again with --fresh",
                self.run
            ));
        } else {
            for Checkpoint { path, .. } in newer.iter().rev().take(LINES_MAX).rev() {
                self.observer
                    .note(&format!("resuming from {path}, which is newer than anything stored"));
            }
        }
        let last_save = plan
            .output
            .saves
            .last()
            .filter(|_| points.is_empty() && adopted.is_empty() && self.node == 0);
        if let Some((output, save)) =
            last_save.and_then(|output| Some((output, output.output_of.as_ref()?)))
        {
            self.observer.note(&format!("resuming from {output} ({})", list_some(&save.files)));
        }
    }

    /// The path of a local checkpoint that another run has stored, and that run. Its path and its
    /// time to the nanosecond show that it is the same.
    fn made_by_another_run(&self, local: &[Checkpoint]) -> Option<(String, Name)> {
        let local =
            BTreeSet::from_iter(local.iter().filter_map(|own| Some((own.written?, &own.path))));
        if local.is_empty() {
            return None;
        }
        let state = self.pool.state();
        let versions = state.held().map(|held| &held.version);
        let found = versions.filter_map(|version| {
            let (capture, record) = version.capture.as_ref().zip(version.checkpoint.as_ref())?;
            let is_local = local.contains(&(record.written?, &record.path));
            (is_local && capture.run != *self.run).then_some((record, &capture.run))
        });
        let (record, run) = found.max_by_key(|(record, _)| (record.resumable, record.written))?;
        Some((record.path.clone(), run.clone()))
    }

    /// Restores checkpoints, oldest first, and returns those that it has restored. Frameworks
    /// rotate by time, and delete each new checkpoint if a restored one is dated later.
    fn restore(&self, wanted: Vec<Kept>, points: &[ResumePoint]) -> Result<Vec<Kept>> {
        let fetcher = self.fetcher();
        let (mut restored, mut places) = (Vec::new(), Vec::new());
        let mut files = BTreeMap::<_, PathBuf>::new();
        for kept in wanted {
            let Kept { version, record, .. } = &kept;
            let local = fetcher.place_of(version, &record.path)?;
            let get = |folder: &Path, occupied| match &self.portion {
                Some(portion) => {
                    let replaced = fetcher.paths_of_node_files(&kept, self.node)?;
                    portion.restore(fetcher, &kept, (folder, occupied), &replaced)
                }
                None => fetcher.get(version, folder, Restore { occupied, ..Restore::default() }),
            };
            let got = match record.form {
                Form::Folder => get(&local, Occupied::Refuse),
                Form::Files => get(local.parent().unwrap_or(&self.site.out), Occupied::Merge),
                Form::File => fetcher.get_file(version, &local, files.get(&version.id())),
            };
            let is_point = || points.iter().any(|point| point.kept.version.id() == version.id());
            if matches!(got, Err(Error::Damaged(_))) && !is_point() {
                self.observer.warn(&format!(
                    "{version} is damaged, so the job resumes without {}; run `tender verify --deep`",
                    record.path
                ));
                continue;
            }
            got?;
            if record.form == Form::File {
                files.insert(version.id(), local.clone());
            }
            places.extend((record.form != Form::Files).then_some(local));
            restored.push(kept);
        }
        let mut latest = SystemTime::now() - Duration::from_secs(2);
        for local in places.iter().rev() {
            let file = File::open(local).at(local)?;
            latest =
                latest.min(file.metadata().and_then(|metadata| metadata.modified()).at(local)?);
            file.set_modified(latest).at(local)?;
            latest -= Duration::from_millis(1);
        }
        Ok(restored)
    }

    /// Writes the signposts, such as `latest`. Call it last, so that none leads to something that
    /// is not there yet.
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
            // An adopted checkpoint's own signposts already lead to it.
            let is_led_on = adopted.iter().any(|newer| newer.series == candidate.series());
            let names = found
                .chain(self.site.layouts.siblings(candidate))
                .filter(|name| !is_led_on || name.ends_with("-unfinished"));
            wanted.extend(names.map(|name| (path_of(candidate, &name), None)));
        }
        let stored = points.iter().map(|kept| {
            Ok((self.fetcher().place_of(&kept.version, &kept.record.path)?, &kept.record))
        });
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
                self.fetcher().move_aside(&path, "it does not lead to the resume point", time)?;
            }
            signpost.map_or(Ok(()), |(folder, signpost)| {
                signposts::write(&folder, &signpost).at(out.join(path))
            })?;
        }
        Ok(())
    }
}
