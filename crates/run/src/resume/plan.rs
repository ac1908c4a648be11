//! Choosing where an attempt goes on from. It depends on the pool alone, so it is the same for every node.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tender_checkpoints::{Kept, OutputChoice, Outputs, Stored, candidate_of, era_of};
use tender_layouts::{name_of, parent_of, rank_of};
use tender_pool::{Attempt, Error, Form, Name, Outcome, Ref, Result, State, Version};
use tender_saves::{History, Skip};

use super::admission::{check_unfinished, last_attempt, outcome_of};
use crate::launch::{Launch, is_restart_of};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct ResumePlan {
    /// The lineage that the attempt continues, or `None` to begin a new one.
    pub(crate) lineage: Option<u32>,
    /// See [`era_of`].
    pub(crate) era: u32,
    /// The resume point of each strand.
    pub(crate) points: BTreeMap<String, ResumePoint>,
    /// The checkpoints of each point's save, oldest save first.
    pub(crate) saves: Vec<Vec<Kept>>,
    /// Newer checkpoints that are passed over because their saves have NaN weights.
    pub(crate) diverged: Vec<Kept>,
    pub(crate) output: OutputChoice,
    /// The ref of the point that stands for them all.
    pub(crate) from: Option<String>,
    /// Whether an unstored checkpoint in the output folder may be of another lineage.
    pub(crate) may_find_strangers: bool,
    pub(crate) run_began: Option<Timestamp>,
    /// If the attempt before may have stopped in a save, the least number of ranks that it had.
    pub(crate) cut_short: Option<usize>,
    /// When the attempt before ended, if Tender saw that.
    pub(crate) ended: Option<Timestamp>,
    /// When the attempt before ended, if it succeeded.
    pub(crate) succeeded: Option<Timestamp>,
    /// Whether some attempt's nodes each had a folder with only their share of a checkpoint.
    pub(crate) is_scattered: bool,
    /// What the attempt before resumed from, and how it ended, if Tender saw that.
    pub(crate) last_try: Option<(String, Outcome)>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct ResumePoint {
    pub(crate) kept: Kept,
    /// The checkpoints that the point, or a pointer of its save, names.
    pub(crate) companions: Vec<Kept>,
    /// Whether the point's save has optimizer state anywhere.
    pub(crate) is_resumable: bool,
}

/// What is chosen from one run's checkpoints.
#[derive(Default)]
struct ResumeChoice {
    points: BTreeMap<String, ResumePoint>,
    saves: Vec<Vec<Kept>>,
    diverged: Vec<Kept>,
    output: OutputChoice,
    /// The last attempt that left a save incomplete.
    last_incomplete: Option<u32>,
}

impl ResumePlan {
    pub(crate) fn of_launch(state: &State, launch: &Launch) -> Result<Self> {
        let (start, last) = (&launch.start, last_attempt(state, launch));
        let began = last.and_then(|(run, _)| run.attempts.get(&era_of(state, &launch.name)));
        let asked = start.from.as_ref().map(ToString::to_string);
        // A scheduler starts a job again with the flags that it had, and must not undo its progress.
        let is_repeated = began.filter(|began| began.asked_from == asked).is_some_and(|began| {
            let is_fork = !start.fresh
                && start.from.as_ref().is_some_and(|from| !is_runs(state, from, &launch.name));
            is_fork
                || began.asked_fresh == start.fresh
                    && began.job.as_deref().is_some_and(is_restart_of)
        });
        if is_repeated || !start.fresh && start.from.is_none() {
            check_unfinished(state, launch)?;
            return Self::resuming(state, &launch.name);
        }
        let origin = start.from.as_ref().map(|from| state.resolve(from)).transpose()?;
        let mut choice = origin
            .as_ref()
            .map(|origin| ResumeChoice::at(state, origin))
            .transpose()?
            .unwrap_or_default();
        // The files of the saves that are being left behind must go too.
        for output in Outputs::of(state, &launch.name, 0).0 {
            for file in output.output_of.iter().flat_map(|save| &save.files) {
                choice.output.undone.entry(tender_saves::series_of(file)).or_default();
            }
        }
        let from = origin.map(|origin| origin.to_string());
        Ok(Self {
            lineage: None,
            from,
            may_find_strangers: true,
            ..Self::with(state, &launch.name, choice)
        })
    }

    /// The plan that resumes from the newest saves since the run was last told where to start, or
    /// else from that start.
    pub(crate) fn resuming(state: &State, name: &Name) -> Result<Self> {
        let (stored, era) = (Stored::of(state, name), era_of(state, name));
        let attempt = |number: u32| state.runs.get(name)?.attempts.get(&number);
        let last = state.runs.get(name).and_then(|run| run.attempts.values().next_back());
        let newest = stored.kept.iter().rfind(|kept| !kept.is_retired() && kept.capture.is_some());
        let lineage =
            last.map_or(1, |last| last.lineage).max(newest.map_or(1, |kept| kept.record.lineage));
        let is_told =
            |began: &&Attempt| began.number > 1 || began.asked_fresh || began.asked_from.is_some();
        let era_began = attempt(era).filter(is_told).map(|began| began.started);
        let is_descendant = |kept: &Kept| match kept.capture {
            Some(_) => kept.record.lineage >= era,
            None => Some(kept.version.time) > era_began,
        };
        let history = &stored.history(state);
        let mut choice =
            ResumeChoice::of(state, &stored, history, |at| is_descendant(&stored.kept[at]), false);
        choice.choose_output(state, &stored, history, Outputs::of(state, name, era));
        let is_stripped =
            |kept: &&Kept| kept.record.stripped && is_descendant(kept) && !kept.is_trashed;
        if let Some(kept) =
            stored.kept.iter().rfind(is_stripped).filter(|_| choice.points.is_empty())
        {
            return Err(Error::Refused(format!(
                "{name} has only stripped checkpoints left, such as {}, and those cannot be resumed; `tender undelete` a whole one, or start over with --fresh",
                kept.version
            )));
        }
        if let Some(Attempt { asked_from: Some(_), resumed_from: Some(origin), .. }) = attempt(era)
        {
            match state
                .resolve(&origin.parse()?)
                .and_then(|origin| ResumeChoice::at(state, &origin))
            {
                Ok(inherited) => choice.inherit(inherited),
                Err(error) if choice.points.is_empty() && choice.output.saves.is_empty() => {
                    return Err(Error::Refused(format!(
                        "{name} goes on from {origin}, but {error}; or choose another start with --from or --fresh"
                    )));
                }
                Err(_) => {}
            }
        }
        let newest = state.newest_state(name).map_or(name, |newest| &newest.name);
        let main = choice.points.values().map(|point| &point.kept).max_by_key(|kept| {
            let rank = rank_of(&kept.record.path, kept.record.resumable);
            (kept.version.name == *newest, rank, order_of(kept, name))
        });
        let from = main.map(|kept| kept.version.to_string());
        Ok(Self {
            lineage: Some(lineage),
            era,
            from,
            may_find_strangers: attempt(lineage).filter(is_told).is_some(),
            ..Self::with(state, name, choice)
        })
    }

    fn with(
        state: &State,
        name: &Name,
        ResumeChoice { mut points, saves, diverged, output, last_incomplete }: ResumeChoice,
    ) -> Self {
        let run = state.runs.get(name);
        let attempts = || run.into_iter().flat_map(|run| run.attempts.values());
        let last = run.zip(attempts().next_back());
        let has_succeeded =
            last.is_some_and(|(run, last)| outcome_of(run, last) == Some(Outcome::Succeeded));
        let report = last.and_then(|(run, last)| run.reports.get(&last.number));
        // What was saved in a folder before the folder showed itself to be a checkpoint is part of
        // it.
        let folders = points.values().filter(|point| point.kept.record.form == Form::Folder);
        let folders = Vec::from_iter(folders.map(|point| format!("{}/", point.kept.record.path)));
        points.retain(|_, point| {
            !folders.iter().any(|folder| point.kept.record.path.starts_with(folder))
        });
        Self {
            points,
            saves,
            diverged,
            output,
            run_began: attempts().next().map(|first| first.started),
            cut_short: last
                .filter(|(_, last)| !has_succeeded || last_incomplete == Some(last.number))
                .and_then(|(run, last)| run.least_ranks(last.number)),
            ended: report.filter(|report| report.outcome.is_some()).map(|report| report.time),
            succeeded: report.filter(|_| has_succeeded).map(|report| report.time),
            last_try: last
                .and_then(|(run, last)| last.resumed_from.clone().zip(outcome_of(run, last))),
            is_scattered: attempts().any(|attempt| attempt.folders > 1),
            ..Self::default()
        }
    }

    /// Adjusts the plan for a folder whose last job, which Tender did not see end, was of the
    /// lineage `left_by`.
    pub(crate) fn for_folder_of(self, left_by: Option<u32>) -> Self {
        let is_other = |left_by: u32| self.lineage.is_none() || left_by < self.era;
        Self { may_find_strangers: left_by.map_or(self.may_find_strangers, is_other), ..self }
    }

    /// Whether a path is restored with one of the plan's checkpoints, as a file of it or a pointer
    /// to it.
    pub(super) fn has(&self, path: &str) -> bool {
        self.points.values().any(|ResumePoint { kept, .. }| {
            let (candidate, signposts) = (candidate_of(&kept.record), &kept.record.signposts);
            candidate.contains(path)
                || parent_of(path) == candidate.parent()
                    && signposts.iter().any(|signpost| signpost.name == name_of(path))
        })
    }

    pub(crate) fn main(&self) -> Option<&Kept> {
        let points = self.points.values().map(|point| &point.kept);
        points
            .filter(|kept| Some(kept.version.to_string()) == self.from)
            .min_by_key(|kept| &kept.capture)
    }
}

impl ResumeChoice {
    fn of(
        state: &State,
        stored: &Stored,
        history: &History,
        may_be: impl Fn(usize) -> bool,
        is_asked: bool,
    ) -> Self {
        let (resume, kept) =
            (history.resume(may_be, is_asked), |at: usize| stored.kept[at].clone());
        let mut choice = Self::default();
        for &at in &resume.points {
            let needs = history.needs(at);
            let own = needs.iter().filter(|need| !history.is_dropped(**need, at, &resume.points));
            let own = own.copied().chain(history.contenders(at, &resume.points));
            let mut companions = Vec::from_iter(own.map(kept));
            let missing = history.members[at]
                .targets
                .iter()
                .filter(|path| needs.iter().all(|need| stored.kept[*need].record.path != **path));
            let inherited = Vec::from_iter(
                missing.filter_map(|path| from_origin(state, &stored.kept[at], path)),
            );
            companions.extend(inherited);
            let is_resumable =
                history.fellows(at).iter().any(|fellow| history.members[*fellow].is_resumable);
            choice.points.insert(
                history.strand_name(at).into(),
                ResumePoint { kept: kept(at), companions, is_resumable },
            );
        }
        let saves = BTreeSet::from_iter(resume.points.iter().map(|at| history.fellows(*at)));
        choice.saves =
            saves.into_iter().map(|save| save.iter().copied().map(kept).collect()).collect();
        let diverged = resume.skipped.iter().filter(|(_, skip)| *skip == Skip::Diverged);
        choice.diverged = diverged.map(|(at, _)| kept(*at)).collect();
        choice
    }

    /// Chooses the save `origin` with its twins, and the run's other strands as they were at that
    /// point.
    fn at(state: &State, origin: &Version) -> Result<Self> {
        let stored = Stored::of(state, origin.run_or_name());
        let history = &stored.history(state);
        let of_save = origin
            .capture
            .as_ref()
            .zip(origin.output_of.as_ref())
            .map(|(capture, save)| (capture.attempt, save.id));
        let own = stored.kept.iter().position(|kept| {
            *kept.version == *origin || of_save.is_some() && kept.save() == of_save
        });
        if own.is_none() && origin.output_of.is_none() {
            return Err(Error::Refused(format!(
                "{origin} is not a checkpoint that Tender recognises, so it has no place in --out; `tender get` it where the job expects it"
            )));
        }
        if own.is_some_and(|own| {
            stored.kept[own].record.stripped
                || stored.kept[own].record.save.is_some() && !history.is_whole(own)
        }) {
            return Err(Error::Refused(format!(
                "{origin} is stripped of its optimizer state, or of other parts of its save, so it cannot be resumed; `tender get` it and load it as a model"
            )));
        }
        let is_of_its_time = |at: usize| match own {
            Some(own) => *stored.kept[at].version == *origin || history.is_of_its_time(at, own),
            None => {
                stored.kept[at].version.time <= origin.time
                    && stored.kept[at].capture < origin.capture
            }
        };
        let mut choice = Self::of(state, &stored, history, is_of_its_time, true);
        let save = own.and_then(|own| stored.kept[own].save());
        let mut outputs = Outputs::of(state, origin.run_or_name(), 0).0;
        outputs.retain(|output| output.output_of.is_some() && state.is_closed(output));
        let is_own = |output: &Arc<Version>| {
            let own = output.capture.as_ref().zip(output.output_of.as_ref());
            **output == *origin || own.map(|(capture, own)| (capture.attempt, own.id)) == save
        };
        let last = outputs
            .iter()
            .rposition(is_own)
            .or(outputs.iter().rposition(|output| output.time <= origin.time));
        outputs.truncate(last.map_or(0, |last| last + 1));
        for output in outputs {
            let files = output.output_of.iter().flat_map(|save| &save.files);
            choice
                .output
                .undone
                .extend(files.map(|file| (tender_saves::series_of(file), Some(output.clone()))));
            choice.output.saves = vec![output];
        }
        Ok(choice)
    }

    fn choose_output(
        &mut self,
        state: &State,
        stored: &Stored,
        history: &History,
        outputs: Outputs,
    ) {
        let versions = stored.kept.iter().map(|kept| &kept.version).chain(&outputs.0);
        let is_left_open =
            |version: &&Arc<Version>| version.save().is_some_and(|save| save.closing == 0);
        let open = versions.filter(is_left_open).filter_map(|version| version.capture.as_ref());
        self.last_incomplete = open.map(|capture| capture.attempt).max();
        self.output = outputs.choose_for(state, stored, history);
        // A link may have been made after the last checkpoint was stored.
        let at_path = |path: &String| {
            stored.kept.iter().rfind(|kept| !kept.is_retired() && kept.record.path == *path)
        };
        let is_diverged =
            |kept: &&Kept| self.diverged.iter().any(|other| other.capture == kept.capture);
        let named =
            self.output.targets().iter().filter_map(at_path).filter(|kept| !is_diverged(kept));
        let named = Vec::from_iter(named.cloned());
        if let Some(point) = self.points.values_mut().max_by_key(|point| point.kept.capture.clone())
        {
            let is_no_later = |kept: &Kept| kept.capture < point.kept.capture;
            point.companions.extend(Vec::from_iter(named.into_iter().filter(is_no_later)));
        }
    }

    /// Adds what a fork or a rollback began from, wherever the run has nothing better of its own yet.
    fn inherit(&mut self, origin: Self) {
        let mut is_used = false;
        for (strand, point) in origin.points {
            let is_same = |own: &ResumePoint| own.kept.record.path == point.kept.record.path;
            let own =
                self.points.get(&strand).or_else(|| self.points.values().find(|own| is_same(own)));
            let is_better = |own: &ResumePoint| {
                let [new, old] =
                    [own, &point].map(|point| point.kept.version.nonfinite.map(|count| count.nans));
                point.kept.record.resumable && !own.kept.record.resumable
                    || old == Some(0) && new > Some(0)
            };
            if own.is_none_or(is_better) {
                self.points.retain(|_, own| !is_same(own));
                let replaced = self.points.insert(strand, point).map(|own| own.kept);
                self.diverged.extend(replaced.filter(|kept| kept.version.nans() > 0));
                is_used = true;
            }
        }
        if is_used {
            self.saves.splice(..0, origin.saves);
        }
        if self.output.saves.is_empty() {
            self.output.undone.extend(origin.output.undone);
            self.output.saves = origin.output.saves;
        }
    }
}

/// A sort key that puts another run's checkpoints before this run's own.
pub(super) fn order_of<'a>(kept: &'a Kept, run: &Name) -> impl Ord + use<'a> {
    kept.capture.as_ref().map(|capture| (capture.run == *run, capture))
}

fn is_runs(state: &State, reference: &Ref, run: &Name) -> bool {
    state.resolve(reference).map_or(reference.name == *run, |version| version.run_or_name() == run)
}

/// The last checkpoint that was at a path in the run that a point's own run forked.
fn from_origin(state: &State, point: &Kept, path: &str) -> Option<Kept> {
    let began = state.runs.get(point.version.run_or_name())?.attempts.get(&point.record.lineage)?;
    let origin = state.resolve(&began.resumed_from.as_ref()?.parse().ok()?).ok()?;
    let is_it = |kept: &Kept| {
        !kept.is_retired() && kept.record.path == path && kept.capture <= origin.capture
    };
    Stored::of(state, origin.run_or_name()).kept.into_iter().rfind(is_it)
}
