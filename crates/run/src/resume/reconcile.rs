//! Setting the checkpoints in the output folder against the stored ones. It only reads.

use std::collections::BTreeMap;
use std::path::Path;

use tender_layouts::{Candidate, Facts, Verdict};
use tender_pool::{Name, Outcome, PathContext, Pool, Result};

use crate::listing::Listing;
use crate::output::Exclusions;
use crate::resume::cannot_restore;
use crate::scan::Scanner;
use crate::series::{Kept, Stored};

#[derive(Default)]
pub(crate) struct Reconciled {
    /// What the job must not find, each with the reason. Frameworks take the highest number unchecked.
    pub(crate) aside: Vec<(String, String)>,
    /// Whole local checkpoints that are newer than any stored, oldest first.
    pub(crate) adopted: Vec<Candidate>,
    pub(crate) starts: Vec<Start>,
}

/// Where one series goes on from.
pub(crate) struct Start {
    pub(crate) path: String,
    /// `None` for an adopted checkpoint.
    pub(crate) point: Option<Kept>,
    /// What must be fetched, with the point last.
    pub(crate) missing: Vec<Kept>,
}

/// A whole checkpoint in the output folder.
struct Local {
    candidate: Candidate,
    listing: Listing,
    facts: Facts,
}

pub(crate) fn reconcile(
    pool: &Pool,
    run: &Name,
    out: &Path,
    exclusions: &Exclusions,
) -> Result<Reconciled> {
    let state = pool.state();
    let (stored, mut reconciled) = (Stored::of(&state, run), Reconciled::default());
    let mut whole: BTreeMap<_, _> =
        stored.series.keys().map(|series| (series.clone(), Vec::new())).collect();
    let mut doubtful = BTreeMap::<_, Vec<_>>::new();
    for (path, candidate) in Scanner::new(out, exclusions).scan(|_| {}) {
        let listing = Listing::of(out, &candidate).at(out.join(&path))?;
        match listing.judge(&candidate, &listing.root, false).at(out.join(&path))? {
            Verdict::Whole(facts) | Verdict::Amended(facts) => whole
                .entry(candidate.series())
                .or_default()
                .push(Local { candidate, listing, facts }),
            Verdict::Torn(reason) => reconciled.aside.push((path, reason)),
            Verdict::Unrecognised => {
                doubtful.entry(candidate.series()).or_default().push((candidate, listing))
            }
        }
    }
    let last_outcome = state.runs.get(run).and_then(|run| {
        Some(run.reports.get(run.attempts.keys().last()?).and_then(|report| report.outcome))
    });
    let was_cut_short = last_outcome.is_some_and(|outcome| outcome != Some(Outcome::Succeeded));
    for (series, found) in doubtful {
        let is_first_save = matches!(&found[..], [(only, listing)] if was_cut_short && only.may_be_begun(&listing.for_layout(false)));
        if is_first_save || whole.contains_key(&series) {
            reconciled.aside.extend(
                found
                    .into_iter()
                    .map(|(candidate, _)| (candidate.path, "it is not a whole checkpoint".into())),
            );
        }
    }
    for (series, mut locals) in whole {
        locals.sort_by_key(|local| (local.facts.step, local.listing.written()));
        reconciled.add_series(
            pool,
            out,
            stored.series.get(&series).map_or(&[], Vec::as_slice),
            locals,
        )?;
    }
    Ok(reconciled)
}

impl Reconciled {
    fn add_series(
        &mut self,
        pool: &Pool,
        out: &Path,
        kept: &[Kept],
        locals: Vec<Local>,
    ) -> Result<()> {
        let live = || kept.iter().rev().filter(|kept| !kept.is_trashed);
        let point = live().find(|kept| kept.record.resumable).or(live().next());
        let (mut adopted, mut is_in_place) = (Vec::new(), false);
        for local in locals {
            let is_later = point.map_or(Ok(true), |point| local.is_later(pool, point))?;
            if !is_later && point.is_some_and(|point| point.record.path != local.candidate.path) {
                continue;
            }
            let is_worse =
                point.is_some_and(|point| point.record.resumable && !local.facts.resumable);
            let reason = match local.twin(pool, point.into_iter().chain(kept.iter().rev()))? {
                Some(twin) if point.is_some_and(|point| point.version == twin.version) => {
                    is_in_place = true;
                    continue;
                }
                None if is_later && !is_worse => {
                    adopted.push(local);
                    continue;
                }
                Some(twin) => format!("it is {}, which is not the resume point", twin.version),
                None if is_later => "it has weights only".into(),
                None => "it differs from the stored checkpoint".into(),
            };
            self.aside.push((local.candidate.path, reason));
        }
        let point = point.filter(|_| adopted.is_empty());
        let (path, companions) = match (adopted.last(), point) {
            (Some(newest), _) => (&newest.candidate.path, &newest.facts.companions),
            (None, Some(point)) => (&point.record.path, &point.record.companions),
            (None, None) => return Ok(()),
        };
        let is_missing = |path: &&String| {
            !out.join(path).exists() || self.aside.iter().any(|(moved, _)| moved == *path)
        };
        let companions = companions
            .iter()
            .filter(is_missing)
            .filter_map(|path| live().find(|kept| kept.record.path == *path));
        let missing = companions.chain(point.filter(|_| !is_in_place)).cloned().collect();
        self.starts.push(Start { path: path.clone(), point: point.cloned(), missing });
        self.adopted.extend(adopted.into_iter().map(|local| local.candidate));
        Ok(())
    }
}

impl Local {
    fn is_later(&self, pool: &Pool, point: &Kept) -> Result<bool> {
        if let (Some(own), Some(stored)) = (self.facts.step, point.version.step)
            && own != stored
        {
            return Ok(own > stored);
        }
        // The same step saved again has its files in the framework's order, which an edited one has not.
        let is_one_save = matches!(
            self.listing.judge(&self.candidate, &self.listing.root, true),
            Ok(Verdict::Whole(_))
        );
        let times = pool
            .entries(&point.version)
            .map(|entry| entry.map(|entry| entry.file().map(|_| entry.modified)));
        let stored = times
            .collect::<Result<Vec<_>>>()
            .map_err(|error| cannot_restore(&point.version, error))?;
        Ok(is_one_save && self.listing.written() > stored.into_iter().flatten().max())
    }

    /// The first that it matches byte for byte.
    fn twin<'a>(
        &self,
        pool: &Pool,
        among: impl Iterator<Item = &'a Kept>,
    ) -> Result<Option<&'a Kept>> {
        for kept in among.filter(|kept| {
            kept.record.path == self.candidate.path && kept.version.step == self.facts.step
        }) {
            if pool
                .is_copied_in(&kept.version, &self.listing.root)
                .map_err(|error| cannot_restore(&kept.version, error))?
            {
                return Ok(Some(kept));
            }
        }
        Ok(None)
    }
}
