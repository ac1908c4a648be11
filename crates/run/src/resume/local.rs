//! The checkpoints that are in the output folder before the job starts.

use std::collections::BTreeMap;

use tender_checkpoints::{Belief, Listing, Scanner, Site, Stored};
use tender_layouts::{Candidate, Facts, OVERRULED_LAYOUT, Verdict};
use tender_pool::{Mtime, PathContext, Result};
use tender_saves::Habit;

use super::plan::ResumePlan;

pub(crate) struct Local {
    pub(crate) candidate: Candidate,
    pub(crate) listing: Listing,
    pub(super) verdict: Verdict,
}

impl Local {
    pub(super) fn facts(&self) -> Option<&Facts> {
        if let Verdict::Whole(facts) = &self.verdict { Some(facts) } else { None }
    }

    pub(super) fn habit(&self) -> Habit {
        Habit::of(self.listing.files().map(|file| (file.path.to_string_lossy(), file.stamp.size)))
    }

    pub(super) fn is_overruled(&self) -> bool {
        self.facts().is_some_and(|facts| facts.layout == OVERRULED_LAYOUT)
    }
}

/// The local checkpoints by series, each series oldest first. Every series that the plan has a
/// point in is there.
pub(super) fn find(
    site: &Site,
    stored: &Stored,
    plan: &ResumePlan,
    is_whole_job: bool,
) -> Result<BTreeMap<String, Vec<Local>>> {
    let points = || plan.points.values().map(|point| &point.kept);
    let series_of =
        |kept: &tender_checkpoints::Kept| tender_checkpoints::candidate_of(&kept.record).series();
    let mut locals = BTreeMap::from_iter(points().map(|kept| (series_of(kept), Vec::new())));
    let known =
        std::collections::BTreeSet::from_iter(stored.kept.iter().chain(points()).map(series_of));
    for (path, candidate) in Scanner::everything(site, known.iter()) {
        let listing = Listing::of(site, &candidate).at(site.out.join(&path))?;
        // A linked folder may hold someone else's checkpoints, such as the model that the job starts from.
        let is_old = plan
            .run_began
            .is_none_or(|began| listing.written().and_then(Mtime::timestamp) < Some(began));
        if is_old && !known.contains(&candidate.series()) && site.link_above(&path).is_some() {
            continue;
        }
        let verdict = listing
            .judge(site, &candidate, &listing.root, Belief::Nothing)
            .at(site.out.join(&path))?;
        locals.entry(candidate.series()).or_default().push(Local { candidate, listing, verdict });
    }
    for (series, locals) in &mut locals {
        let layouts = Vec::from_iter(
            stored
                .in_series(series)
                .chain(points().filter(|kept| kept.record.series == *series))
                .map(|kept| &kept.record.layout),
        );
        let is_overruled =
            layouts.last().map_or(is_whole_job && is_layout_wrong(locals, plan), |last| {
                *last == OVERRULED_LAYOUT
            });
        for local in locals
            .iter_mut()
            .filter(|local| is_overruled && matches!(local.verdict, Verdict::Torn(_)))
        {
            let verdict = local
                .listing
                .judge_without_layout(site, &local.candidate)
                .at(&local.listing.root)?;
            if matches!(verdict, Verdict::Whole(_)) {
                local.verdict = verdict;
            }
        }
        locals.sort_by_key(|local| {
            (local.facts().and_then(|facts| facts.step), local.listing.written())
        });
    }
    Ok(locals)
}

/// Whether the job has plainly finished checkpoints that a layout calls torn: it wrote two alike, or it went on to succeed.
fn is_layout_wrong(locals: &[Local], plan: &ResumePlan) -> bool {
    let torn =
        Vec::from_iter(locals.iter().filter(|local| matches!(local.verdict, Verdict::Torn(_))));
    let has_twin = |(at, local): (usize, &&Local)| {
        torn[..at].last().is_some_and(|other| other.habit().has_the_names_of(&local.habit()))
    };
    let is_finished = |local: &&Local| {
        let written = local.listing.written().and_then(Mtime::timestamp);
        plan.run_began <= written && written <= plan.succeeded
    };
    locals.iter().all(|local| local.facts().is_none())
        && (torn.iter().enumerate().any(has_twin) || torn.iter().any(is_finished))
}
