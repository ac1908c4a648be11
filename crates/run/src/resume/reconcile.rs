//! Comparing the output folder with a plan. It only reads.

use std::collections::BTreeMap;

use tender_checkpoints::{Belief, Kept, Site, Stored, began_afresh, candidate_of, era_of};
use tender_layouts::{Candidate, Certainty, Facts, Form, Verdict, may_be_begun, training_of};
use tender_pool::{Checkpoint, Entry, Mtime, Name, PathContext, Pool, Result, Stamp};
use tender_saves::{Grouper, Habit, History, SaveEnd as SaveFate, cut_off, patience};

use super::fetch::cannot_restore;
use super::local::{self, Local};
use super::plan::{ResumePlan, ResumePoint};
use super::replay::{Adopted, Replay, ResumedPieces};

#[derive(Default)]
pub(crate) struct Reconciled {
    /// What the job must not find, each with the reason. Frameworks take the highest number unchecked.
    pub(crate) aside: Vec<(Local, String)>,
    /// The other files that the job must not find, each with the reason.
    pub(crate) stale_files: Vec<(String, String)>,
    /// Whole local saves that are newer than any stored, oldest first.
    pub(crate) adopted: Vec<Adopted>,
    /// What has been learnt from the adopted saves about the numbers in their paths.
    pub(crate) grouper: Grouper<(Candidate, Option<Facts>)>,
    /// The saves that the job will find, and so write more of.
    pub(crate) usual: Vec<ResumedPieces>,
    /// The points that the job will find, and the adopted checkpoints that stand in for others.
    pub(crate) points: Vec<ResumePoint>,
    pub(crate) newer: Vec<Checkpoint>,
    /// What must be fetched.
    pub(crate) missing: Vec<Kept>,
}

pub(crate) struct Reconciler<'a> {
    pub(crate) pool: &'a Pool,
    pub(crate) run: &'a Name,
    pub(crate) site: &'a Site,
    pub(crate) plan: &'a ResumePlan,
    /// Whether local saves may be adopted. False if other nodes have folders of their own, which
    /// would lack what this one adopted.
    pub(crate) may_adopt: bool,
}

/// What becomes of a local checkpoint.
enum LocalFate {
    Left,
    IsThePoint,
    /// The checkpoint is newer than any stored, and is adopted if the rest of its save is there.
    Newer,
    /// The checkpoint is a later save than the point, and was cut short.
    Unfinished(String),
    Aside(String),
}

/// What is stored of one series.
struct StoredSeries<'a> {
    /// The series' checkpoints whose saves were committed whole.
    kept: Vec<&'a Kept>,
    points: Vec<(&'a String, &'a ResumePoint)>,
}

impl Reconciler<'_> {
    pub(crate) fn reconcile(&self) -> Result<Reconciled> {
        let state = self.pool.state();
        let stored = Stored::of(&state, self.run);
        let history = &stored.history(&state);
        let mut kept = BTreeMap::<_, Vec<_>>::new();
        for (at, member) in history
            .members
            .iter()
            .enumerate()
            .filter(|(at, member)| member.binding.is_none() || history.is_closed(*at))
        {
            kept.entry(member.candidate.series()).or_default().push(&stored.kept[at]);
        }
        let (mut reconciled, mut in_place) = (Reconciled::default(), Vec::new());
        let (mut newer, mut replay) =
            (BTreeMap::new(), Replay::new(self.pool, self.site, self.plan, history)?);
        for (series, locals) in
            local::find(self.site, &stored, self.plan, self.may_adopt && !self.plan.is_scattered)?
        {
            let points = self
                .plan
                .points
                .iter()
                .filter(|(_, point)| candidate_of(&point.kept.record).series() == series);
            let series = &StoredSeries {
                points: points.collect(),
                kept: kept.remove(&series).unwrap_or_default(),
            };
            let fates = locals
                .iter()
                .map(|local| self.fate(local, &locals, series, history))
                .collect::<Result<Vec<_>>>()?;
            for (local, fate) in locals.into_iter().zip(fates) {
                match fate {
                    LocalFate::Left => {}
                    LocalFate::IsThePoint => in_place.push(local.candidate.path),
                    LocalFate::Aside(reason) => reconciled.aside.push((local, reason)),
                    LocalFate::Unfinished(reason) => {
                        replay.add(&local, false);
                        reconciled.aside.push((local, reason));
                    }
                    LocalFate::Newer => {
                        replay.add(&local, true);
                        newer.insert(local.candidate.path.clone(), local);
                    }
                }
            }
        }
        let replayed = replay.finish(self.may_adopt)?;
        let mut newest = BTreeMap::new();
        for save in &replayed.saves {
            for local in save.pieces.iter().filter_map(|(path, _)| newer.remove(path)) {
                match (&save.fate, local.facts()) {
                    (SaveFate::CutShort(reason), _) => {
                        reconciled.aside.push((local, reason.clone()))
                    }
                    (SaveFate::Whole, Some(facts)) => {
                        newest.insert(
                            history.strand_of(&local.candidate, &facts.layout, facts.step),
                            local,
                        );
                    }
                    _ if replayed.is_outdone(&local) => {}
                    _ => reconciled
                        .aside
                        .push((local, "the rest of its save has been written over".into())),
                }
            }
        }
        let is_kept = |save: &Adopted| {
            !save.pieces.iter().any(|(path, _)| {
                reconciled.aside.iter().any(|(local, _)| local.candidate.path == *path)
            })
        };
        reconciled.adopted = replayed
            .saves
            .into_iter()
            .filter(|save| !matches!(save.fate, SaveFate::CutShort(_)) && is_kept(save))
            .collect();
        (reconciled.stale_files, reconciled.grouper, reconciled.usual) =
            (replayed.stale_files, replayed.grouper, replayed.usual);
        self.add_points(&mut reconciled, &stored, &newest, &in_place)?;
        Ok(reconciled)
    }

    /// Adds the points that the job will find. `newest` has, by strand, the local checkpoints that
    /// stand in for points.
    fn add_points(
        &self,
        reconciled: &mut Reconciled,
        stored: &Stored,
        newest: &BTreeMap<String, Local>,
        in_place: &[String],
    ) -> Result<()> {
        let (mut companions, era) = (Vec::new(), era_of(&self.pool.state(), self.run));
        let first = if began_afresh(&self.pool.state(), self.run, era) { era } else { 0 };
        for local in newest.values() {
            // The job may have died before it pointed to this one.
            let facts = match self.judge(local, Belief::Siblings)? {
                Verdict::Whole(facts) => facts,
                _ => Facts::default(),
            };
            reconciled.newer.push(local.listing.record(&local.candidate, facts));
            let paths = local.facts().into_iter().flat_map(|facts| &facts.companions);
            companions.extend(paths.filter_map(|path| {
                let live = stored.kept.iter().filter(|kept| !kept.is_retired());
                live.rev().find(|kept| kept.record.path == *path && kept.record.lineage >= first)
            }));
        }
        let is_replaced =
            |path: &String| newest.values().any(|local| local.candidate.path == *path);
        for (strand, point) in &self.plan.points {
            let path = &point.kept.record.path;
            if !newest.contains_key(strand) && !is_replaced(path) {
                reconciled.points.push(point.clone());
                reconciled
                    .missing
                    .extend(Some(point.kept.clone()).filter(|_| !in_place.contains(path)));
                companions.extend(&point.companions);
            }
        }
        for kept in companions {
            let path = &kept.record.path;
            let is_there =
                candidate_of(&kept.record).form != Form::Files && self.site.out.join(path).exists();
            let is_moved = reconciled.aside.iter().any(|(moved, _)| moved.candidate.path == *path);
            let is_taken = reconciled.missing.iter().any(|other| other.record.path == *path)
                || in_place.contains(path);
            if (!is_there || is_moved) && !is_taken {
                reconciled.missing.push(kept.clone());
            }
        }
        Ok(())
    }

    fn fate(
        &self,
        local: &Local,
        locals: &[Local],
        series: &StoredSeries<'_>,
        history: &History,
    ) -> Result<LocalFate> {
        let path = &local.candidate.path;
        let points = || series.points.iter().map(|(_, point)| &point.kept);
        let is_of_training = |kept: &&Kept| training_of(&kept.record.path) == training_of(path);
        let before = points().filter(is_of_training).max_by_key(|kept| &kept.capture);
        let is_next = || {
            let whole = locals
                .iter()
                .filter(|local| local.facts().is_some())
                .map(|local| local.candidate.position());
            let newest = before.map(|kept| candidate_of(&kept.record).position()).or(whole.max());
            newest
                .or(series.kept.first().map(|_| Vec::new()))
                .is_some_and(|newest| local.candidate.position() >= newest)
        };
        let is_later = before.is_none_or(|kept| {
            kept.record.written < local.listing.written().and_then(Mtime::timestamp)
        });
        let unfinished = |reason: String| {
            if is_later { LocalFate::Unfinished(reason) } else { LocalFate::Aside(reason) }
        };
        Ok(match &local.verdict {
            Verdict::Whole(facts) => {
                let strand = history.strand_of(&local.candidate, &facts.layout, facts.step);
                let in_strand = || self.plan.points.get(&strand).map(|point| &point.kept);
                let point = points().find(|kept| kept.record.path == *path).or_else(in_strand);
                if self.is_false_companion(local, facts)? {
                    return Ok(LocalFate::Aside("it differs from the stored checkpoint".into()));
                }
                let is_lone_start =
                    facts.certainty == Certainty::Begun && locals.len() == 1 && before.is_none();
                match self.fate_of_whole(local, facts, point, point.or(before), &series.kept)? {
                    LocalFate::Newer if is_lone_start && self.plan.cut_short.is_some() => {
                        unfinished("it is not a whole checkpoint".into())
                    }
                    fate => fate,
                }
            }
            _ if self.is_someone_elses(local, before.is_some()) => LocalFate::Left,
            Verdict::Torn(_) | Verdict::Unrecognised
                if self.plan.is_scattered
                    && series.kept.iter().any(|kept| kept.record.path == *path) =>
            {
                LocalFate::Aside("it is only this node's share of a checkpoint".into())
            }
            Verdict::Torn(reason) => unfinished(reason.clone()),
            Verdict::Unrecognised => {
                let is_first_save = locals.len() == 1
                    && self.plan.cut_short.is_some()
                    && may_be_begun(&local.candidate, &local.listing.for_layout(false));
                if is_first_save || is_next() {
                    unfinished("it is not a whole checkpoint".into())
                } else {
                    LocalFate::Left
                }
            }
        })
    }

    /// Whether a checkpoint is one node's share from before Tender. Such a share cannot be judged,
    /// and is all that the job has.
    fn is_someone_elses(&self, local: &Local, has_point: bool) -> bool {
        let is_older = self
            .plan
            .run_began
            .is_none_or(|began| local.listing.written().and_then(Mtime::timestamp) < Some(began));
        !self.may_adopt && !has_point && is_older && self.plan.lineage == Some(1)
    }

    /// What becomes of a whole local checkpoint. `point` is the one that it would supersede, and
    /// `before` the last whole one of its kind.
    fn fate_of_whole(
        &self,
        local: &Local,
        facts: &Facts,
        point: Option<&Kept>,
        before: Option<&Kept>,
        kept: &[&Kept],
    ) -> Result<LocalFate> {
        let files = before.map(|before| self.files_of(before)).transpose()?;
        let is_later = match (point, facts.step.zip(point.and_then(|point| point.version.step))) {
            (None, _) => true,
            (_, Some((own, stored))) if own != stored => own > stored,
            // The same step saved again has its files in the framework's order, which an edited one has not.
            _ => {
                local.listing.written() > files.iter().flatten().map(|file| file.modified).max()
                    && self.is_one_save(local)
            }
        };
        if !is_later && point.is_some_and(|point| point.record.path != local.candidate.path) {
            return Ok(LocalFate::Left);
        }
        let reason =
            match self.twin(local, facts, point.into_iter().chain(kept.iter().rev().copied()))? {
                Some(twin) if point.is_some_and(|point| point.version == twin.version) => {
                    return Ok(LocalFate::IsThePoint);
                }
                // Nothing shows that a later one supersedes it, and the job would not take it for its newest.
                Some(twin)
                    if point.is_none()
                        && before.is_some_and(|before| {
                            before.capture > twin.capture
                                && before.record.lineage == twin.record.lineage
                        }) =>
                {
                    return Ok(LocalFate::Left);
                }
                Some(twin) => {
                    format!("it is {}, and this attempt does not start from that", twin.version)
                }
                None if !is_later => "it differs from the stored checkpoint".into(),
                None if self.plan.may_find_strangers => {
                    "it is not known to descend from where this run now starts".into()
                }
                None if self.is_someone_elses(local, point.is_some()) => {
                    return Ok(LocalFate::Left);
                }
                None if !self.may_adopt => "it is not stored, so the other nodes lack it".into(),
                None if self.plan.is_scattered
                    && local.candidate.form != Form::File
                    && facts.ranks < 2 =>
                {
                    "it may be one node's share".into()
                }
                None if point.is_some_and(|point| {
                    tender_saves::has_optimizer(&point.record.layout, point.record.resumable)
                        && !facts.resumable
                }) =>
                {
                    return Ok(LocalFate::Unfinished("it has weights only".into()));
                }
                None => match self.doubt(local, facts, files.as_deref())? {
                    Some(doubt) => return Ok(LocalFate::Unfinished(doubt)),
                    None if self.has_diverged(local, before)? => {
                        return Ok(LocalFate::Unfinished("it has NaN weights".into()));
                    }
                    None => return Ok(LocalFate::Newer),
                },
            };
        Ok(LocalFate::Aside(reason))
    }

    fn has_diverged(&self, local: &Local, before: Option<&Kept>) -> Result<bool> {
        let was_finite =
            before.and_then(|before| before.version.nonfinite).is_some_and(|count| count.nans == 0);
        let is_weights = !tender_layouts::is_auxiliary(&local.candidate.path);
        Ok(was_finite
            && is_weights
            && local.listing.has_nans(self.site, &local.candidate).at(&local.listing.root)?)
    }

    /// Whether a local checkpoint is another lineage's, at the path of one that a point names.
    fn is_false_companion(&self, local: &Local, facts: &Facts) -> Result<bool> {
        let path = &local.candidate.path;
        let companions = self.plan.points.values().flat_map(|point| &point.companions);
        let is_numbered = !local.candidate.is_overwritten();
        let mut there =
            companions.filter(|kept| is_numbered && kept.record.path == *path).peekable();
        Ok(there.peek().is_some() && self.twin(local, facts, there)?.is_none())
    }

    fn judge(&self, local: &Local, belief: Belief) -> Result<Verdict> {
        if local.is_overruled() {
            return Ok(local.verdict.clone());
        }
        local
            .listing
            .judge(self.site, &local.candidate, &local.listing.root, belief)
            .at(&local.listing.root)
    }

    fn is_one_save(&self, local: &Local) -> bool {
        matches!(self.judge(local, Belief::Job { world: 1 }), Ok(Verdict::Whole(facts)) if facts.certainty != Certainty::Amended)
    }

    /// Why a save that nobody watched may not have finished. `before` is the files of the last one that did.
    fn doubt(
        &self,
        local: &Local,
        found: &Facts,
        before: Option<&[Entry]>,
    ) -> Result<Option<String>> {
        let belief = self.plan.cut_short.map_or(Belief::Siblings, |world| Belief::Job { world });
        let facts = match self.judge(local, belief)? {
            Verdict::Torn(reason) => return Ok(Some(reason)),
            Verdict::Whole(facts) if self.plan.cut_short.is_some() => facts,
            _ => return Ok(None),
        };
        let path_of = |file: &Entry| String::from_utf8_lossy(&file.path).into_owned();
        let stamp_of =
            |file: &Entry| Some(Stamp { size: file.file()?.size, modified: file.modified });
        let old = BTreeMap::from_iter(
            before.into_iter().flatten().filter_map(|file| Some((path_of(file), stamp_of(file)?))),
        );
        let is_new = |file: &&tender_checkpoints::ListedFile| {
            file.path.to_str().and_then(|path| old.get(path)) != Some(&file.stamp)
        };
        let new = Vec::from_iter(local.listing.files().filter(is_new));
        let own = Habit::of(new.iter().map(|file| (file.path.to_string_lossy(), file.stamp.size)));
        let before = before.map(|_| Habit::of(old.iter().map(|(path, stamp)| (path, stamp.size))));
        if let Some(reason) = cut_off(facts.certainty, &own, before.as_ref()) {
            return Ok(Some(reason));
        }
        if facts.certainty != Certainty::Proven {
            let reason = super::replay::why_unfinished(local, &new, &old, before.as_ref())
                .at(&local.listing.root)?;
            if reason.is_some() {
                return Ok(reason);
            }
        }
        let certainty =
            if local.candidate.form == Form::File { Certainty::Proven } else { facts.certainty };
        Ok(match patience(certainty, &own, before.as_ref(), self.plan.cut_short.unwrap_or(1)) {
            Err(reason) => Some(reason),
            Ok(wait) if wait.is_zero() || certainty == Certainty::Amended => None,
            // With nothing to compare it with, it is what the job would find without Tender.
            Ok(_)
                if before.is_none()
                    && (found.resumable || tender_layouts::is_unknown(&found.layout)) =>
            {
                None
            }
            Ok(_) => Some("the job ended before the save was seen to finish".into()),
        })
    }

    fn files_of(&self, point: &Kept) -> Result<Vec<Entry>> {
        let files = self
            .pool
            .entries(&point.version)
            .filter(|entry| !entry.as_ref().is_ok_and(|entry| entry.file().is_none()));
        files.collect::<Result<_>>().map_err(|error| cannot_restore(&point.version, error))
    }

    /// The first stored checkpoint in `among` that the local one matches byte for byte.
    fn twin<'k>(
        &self,
        local: &Local,
        facts: &Facts,
        among: impl Iterator<Item = &'k Kept>,
    ) -> Result<Option<&'k Kept>> {
        let is_possible = |kept: &&Kept| {
            kept.record.path == local.candidate.path
                && (kept.version.step == facts.step || kept.is_twin())
        };
        for kept in among.filter(is_possible) {
            let is_same = match local.candidate.form {
                Form::File => self
                    .pool
                    .is_copied_as(&kept.version, &self.site.out.join(&local.candidate.path)),
                _ => self.pool.is_copied_in(&kept.version, &local.listing.root),
            };
            if is_same.map_err(|error| cannot_restore(&kept.version, error))? {
                return Ok(Some(kept));
            }
        }
        Ok(None)
    }
}
