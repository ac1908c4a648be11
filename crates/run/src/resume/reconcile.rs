//! Setting the checkpoints in the output folder against a plan. It only reads.

use std::collections::BTreeMap;

use tender_layouts::{Candidate, Certainty, Facts, Form, Verdict, may_be_begun};
use tender_pool::{Checkpoint, Entry, Mtime, Name, PathContext, Pool, Result, Stamp};

use super::cannot_restore;
use super::plan::{Plan, Point};
use crate::capture::listing::{Belief, Listing};
use crate::capture::patience::{Habit, cut_off, patience};
use crate::capture::scan::Scanner;
use crate::series::{Kept, Stored};
use crate::site::Site;

#[derive(Default)]
pub(crate) struct Reconciled {
    /// What the job must not find, each with the reason. Frameworks take the highest number unchecked.
    pub(crate) aside: Vec<(Local, String)>,
    /// Whole local checkpoints that are newer than any stored, oldest first.
    pub(crate) adopted: Vec<Candidate>,
    /// The points that the job will find, and the adopted checkpoints that stand in for others.
    pub(crate) points: Vec<Kept>,
    pub(crate) newer: Vec<Checkpoint>,
    /// What must be fetched.
    pub(crate) missing: Vec<Kept>,
}

/// A candidate in the output folder.
pub(crate) struct Local {
    pub(crate) candidate: Candidate,
    pub(crate) listing: Listing,
    verdict: Verdict,
}

pub(crate) struct Reconciler<'a> {
    pub(crate) pool: &'a Pool,
    pub(crate) run: &'a Name,
    pub(crate) site: &'a Site,
    pub(crate) plan: &'a Plan,
    /// False if other nodes have folders of their own, which would lack what this one adopted.
    pub(crate) may_adopt: bool,
}

/// What becomes of a local checkpoint.
enum Fate {
    Left,
    IsThePoint,
    Adopted,
    Aside(String),
}

impl Reconciler<'_> {
    pub(crate) fn reconcile(&self) -> Result<Reconciled> {
        let (stored, site) = (Stored::of(&self.pool.state(), self.run), self.site);
        let mut locals: BTreeMap<_, _> =
            self.plan.points.keys().map(|series| (series.clone(), Vec::new())).collect();
        for (path, candidate) in
            Scanner::everything(site, stored.series.keys().chain(self.plan.points.keys()))
        {
            let listing = Listing::of(site, &candidate).at(site.out.join(&path))?;
            let verdict = listing
                .judge(site, &candidate, &listing.root, Belief::Nothing)
                .at(site.out.join(&path))?;
            locals.entry(candidate.series()).or_default().push(Local {
                candidate,
                listing,
                verdict,
            });
        }
        let mut reconciled = Reconciled::default();
        for (series, mut locals) in locals {
            locals.sort_by_key(|local| {
                (local.facts().and_then(|facts| facts.step), local.listing.written())
            });
            let kept = stored.series.get(&series).map_or(&[][..], Vec::as_slice);
            self.add_series(&mut reconciled, self.plan.points.get(&series), kept, locals)?;
        }
        Ok(reconciled)
    }

    fn add_series(
        &self,
        reconciled: &mut Reconciled,
        point: Option<&Point>,
        kept: &[Kept],
        locals: Vec<Local>,
    ) -> Result<()> {
        let whole =
            locals.iter().filter(|local| local.facts().is_some()).map(|local| &local.candidate);
        let newest = point.map(|point| crate::series::candidate_of(&point.kept.record).position());
        let newest =
            newest.or(whole.map(Candidate::position).max()).or((!kept.is_empty()).then(Vec::new));
        let is_lone = locals.len() == 1;
        let (mut adopted, mut is_in_place) = (None, false);
        for local in locals {
            let fate = match &local.verdict {
                Verdict::Whole(facts) if self.is_false_companion(&local, facts, point)? => {
                    Fate::Aside("it differs from the stored checkpoint".into())
                }
                Verdict::Whole(facts) => {
                    self.fate_of(&local, facts, point.map(|point| &point.kept), kept)?
                }
                _ if self.is_someone_elses(&local, point.is_some()) => Fate::Left,
                Verdict::Torn(_)
                    if self.plan.is_scattered
                        && kept.iter().any(|kept| kept.record.path == local.candidate.path) =>
                {
                    Fate::Aside("it is only this node's share of a checkpoint".into())
                }
                Verdict::Torn(reason) => Fate::Aside(reason.clone()),
                Verdict::Unrecognised => {
                    let is_first_save = is_lone
                        && self.plan.cut_short.is_some()
                        && may_be_begun(&local.candidate, &local.listing.for_layout(false));
                    let is_next =
                        newest.as_ref().is_some_and(|newest| local.candidate.position() >= *newest);
                    if is_first_save || is_next {
                        Fate::Aside("it is not a whole checkpoint".into())
                    } else {
                        Fate::Left
                    }
                }
            };
            match fate {
                Fate::Left => {}
                Fate::IsThePoint => is_in_place = true,
                Fate::Aside(reason) => reconciled.aside.push((local, reason)),
                Fate::Adopted => {
                    reconciled.adopted.push(local.candidate.clone());
                    adopted = Some(local);
                }
            }
        }
        let companions = match (&adopted, point) {
            (Some(newest), _) => {
                // The job may have died before it pointed to this one.
                let facts = match self.judge(newest, Belief::Siblings)? {
                    Verdict::Whole(facts) => facts,
                    _ => Facts::default(),
                };
                reconciled.newer.push(newest.listing.record(&newest.candidate, facts));
                let paths = newest.facts().into_iter().flat_map(|facts| &facts.companions);
                paths
                    .filter_map(|path| {
                        kept.iter().rfind(|kept| !kept.is_retired && kept.record.path == *path)
                    })
                    .collect()
            }
            (None, Some(Point { kept, companions })) => {
                reconciled.points.push(kept.clone());
                reconciled.missing.extend((!is_in_place).then(|| kept.clone()));
                Vec::from_iter(companions)
            }
            (None, None) => Vec::new(),
        };
        let is_missing = |kept: &&Kept| {
            let path = &kept.record.path;
            !self.site.out.join(path).exists()
                || reconciled.aside.iter().any(|(moved, _)| moved.candidate.path == *path)
        };
        let companions: Vec<_> = companions.into_iter().filter(is_missing).cloned().collect();
        reconciled.missing.extend(companions);
        Ok(())
    }

    /// One node's share of a checkpoint from before Tender cannot be judged, and is all that the job has.
    fn is_someone_elses(&self, local: &Local, has_point: bool) -> bool {
        let is_older = self
            .plan
            .run_began
            .is_none_or(|began| local.listing.written().and_then(Mtime::timestamp) < Some(began));
        !self.may_adopt && !has_point && is_older && self.plan.lineage == Some(1)
    }

    fn fate_of(
        &self,
        local: &Local,
        facts: &Facts,
        point: Option<&Kept>,
        kept: &[Kept],
    ) -> Result<Fate> {
        let files = point.map(|point| self.files_of(point)).transpose()?;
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
            return Ok(Fate::Left);
        }
        let reason = match self.twin(local, facts, point.into_iter().chain(kept.iter().rev()))? {
            Some(twin) if point.is_some_and(|point| point.version == twin.version) => {
                return Ok(Fate::IsThePoint);
            }
            Some(twin) => format!("it is {}, which is not the resume point", twin.version),
            None if !is_later => "it differs from the stored checkpoint".into(),
            None if self.plan.may_find_strangers => {
                "it is not known to descend from where this run now starts".into()
            }
            None if self.is_someone_elses(local, point.is_some()) => return Ok(Fate::Left),
            None if !self.may_adopt => "it is not stored, so the other nodes lack it".into(),
            None if self.plan.is_scattered
                && local.candidate.form != Form::File
                && facts.ranks < 2 =>
            {
                "it may be one node's share".into()
            }
            None if point.is_some_and(|point| point.record.resumable && !facts.resumable) => {
                "it has weights only".into()
            }
            None => match self.doubt(local, files.as_deref())? {
                Some(doubt) => doubt,
                None => return Ok(Fate::Adopted),
            },
        };
        Ok(Fate::Aside(reason))
    }

    /// Another lineage's checkpoint may be at the path of the one that the point calls best.
    fn is_false_companion(
        &self,
        local: &Local,
        facts: &Facts,
        point: Option<&Point>,
    ) -> Result<bool> {
        let companions = point.into_iter().flat_map(|point| &point.companions);
        let mut there =
            companions.filter(|kept| kept.record.path == local.candidate.path).peekable();
        Ok(there.peek().is_some() && self.twin(local, facts, there)?.is_none())
    }

    fn judge(&self, local: &Local, belief: Belief) -> Result<Verdict> {
        local
            .listing
            .judge(self.site, &local.candidate, &local.listing.root, belief)
            .at(&local.listing.root)
    }

    fn is_one_save(&self, local: &Local) -> bool {
        matches!(self.judge(local, Belief::Job { world: 1 }), Ok(Verdict::Whole(facts)) if facts.certainty != Certainty::Amended)
    }

    /// Why a save that nobody watched may not have finished. `before` is the files of the last one that did.
    fn doubt(&self, local: &Local, before: Option<&[Entry]>) -> Result<Option<String>> {
        let facts = match self.judge(
            local,
            self.plan.cut_short.map_or(Belief::Siblings, |world| Belief::Job { world }),
        )? {
            Verdict::Torn(reason) => return Ok(Some(reason)),
            Verdict::Whole(facts) if self.plan.cut_short.is_some() => facts,
            _ => return Ok(None),
        };
        let path_of = |file: &Entry| String::from_utf8_lossy(&file.path).into_owned();
        let stamp_of =
            |file: &Entry| Some(Stamp { size: file.file()?.size, modified: file.modified });
        let old: BTreeMap<_, _> = before
            .into_iter()
            .flatten()
            .filter_map(|file| Some((path_of(file), stamp_of(file)?)))
            .collect();
        let new = local
            .listing
            .files()
            .filter(|file| file.path.to_str().and_then(|path| old.get(path)) != Some(&file.stamp));
        let sizes = old.iter().map(|(path, stamp)| (path, stamp.size));
        let (own, before) = (Habit::of(new), before.map(|_| Habit::of_sizes(sizes)));
        if let Some(reason) = cut_off(facts.certainty, &own, before.as_ref()) {
            return Ok(Some(reason));
        }
        Ok(
            match patience(facts.certainty, &own, before.as_ref(), self.plan.cut_short.unwrap_or(1))
            {
                Err(reason) => Some(reason),
                Ok(wait)
                    if wait.is_zero()
                        || facts.certainty == Certainty::Amended
                        || before.is_none() && facts.resumable =>
                {
                    None
                }
                Ok(_) => Some("the job ended before the save was seen to finish".into()),
            },
        )
    }

    fn files_of(&self, point: &Kept) -> Result<Vec<Entry>> {
        let files = self
            .pool
            .entries(&point.version)
            .filter(|entry| !entry.as_ref().is_ok_and(|entry| entry.file().is_none()));
        files.collect::<Result<_>>().map_err(|error| cannot_restore(&point.version, error))
    }

    /// The first that it matches byte for byte.
    fn twin<'k>(
        &self,
        local: &Local,
        facts: &Facts,
        among: impl Iterator<Item = &'k Kept>,
    ) -> Result<Option<&'k Kept>> {
        let is_possible = |kept: &&Kept| {
            kept.record.path == local.candidate.path
                && (kept.version.step == facts.step || kept.capture != kept.version.capture)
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

impl Local {
    fn facts(&self) -> Option<&Facts> {
        if let Verdict::Whole(facts) = &self.verdict { Some(facts) } else { None }
    }
}
