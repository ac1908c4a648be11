//! Telling a writer which of its relatives the rules will keep, so that a delta pays for its base.

use std::sync::Arc;

use tender_policy::{Candidate, Stay};
use tender_pool::{Capture, Checkpoint, Draft, Kind, Name, Outlook, Pool, Version};

use crate::Terms;
use crate::ages::Ages;
use crate::judge::{Judge, JudgedVersion, line_of};

/// What a delta on a passing base may add to each version that is held, in thousandths: under 2%.
const EXCESS_PERMILLE: usize = 18;

/// The outlook for a draft that will belong to `run` and have `record`. `None` if no rule touches
/// the draft or its base.
pub fn outlook(
    pool: &Pool,
    draft: &Draft,
    run: Option<&Name>,
    record: Option<&Checkpoint>,
) -> Option<Outlook> {
    let (state, terms, ages) = (pool.state(), Terms::in_force(pool).ok()?, Ages::default());
    if terms.settings.rules.is_empty()
        && state.runs.values().all(|run| {
            run.attempts.values().all(|one| one.keep.is_none() && one.keep_optimizer.is_none())
        })
    {
        return None;
    }
    let judge = Judge::new(&state, &terms, &ages);
    if draft.kind == Kind::Artifact
        && run.is_some_and(|run| judge.drops_snapshots(&draft.name, run))
    {
        return Some(Outlook {
            anchor: None,
            strips_anchor: false,
            is_lasting: false,
            permille: EXCESS_PERMILLE,
        });
    }
    let line = (draft.kind.as_str(), run, record.map_or(1, |record| record.lineage));
    let (retention, own) = (judge.retention(&draft.name, line), judge.name(&draft.name, drop));
    let lasts = |one: &JudgedVersion<'_>| one.fate.weights == Some(Stay::Lasting);
    let fate_of = |version: &Version| {
        judge
            .name(&version.name, drop)
            .into_iter()
            .find(|one| one.held.version.number == version.number)
    };
    let named = draft.base.as_deref().map(fate_of);
    if retention.keeps_all()
        && named.as_ref().is_none_or(|base| {
            base.as_ref().is_none_or(|base| base.fate.optimizer == Some(Stay::Lasting))
        })
    {
        return None;
    }

    let before = own.iter().filter(|one| line_of(&one.held.version) == line);
    let mut lineage = Vec::from_iter(before.map(|one| judge.candidate(one.held, None)));
    lineage.push(Candidate {
        step: draft.step,
        saved: pool.options().environment.now(),
        ..Candidate::default()
    });
    let is_lasting = retention
        .fates(&lineage, false)
        .last()
        .is_some_and(|fate| fate.weights == Some(Stay::Lasting));

    let forked_from = || {
        let origin = state.runs.get(run?)?.attempts.get(&line.2)?.origin()?;
        fate_of(&state.find(&origin.name, origin.number)?.version)
    };
    let newest = |own: Vec<_>| {
        own.into_iter().filter(lasts).max_by_key(|one: &JudgedVersion<'_>| order(&one.held.version))
    };
    let anchor = named.unwrap_or_else(|| newest(own).or_else(forked_from)).filter(lasts);
    // The best checkpoint, which the newest names, may keep a second base alive.
    let bases = 1 + usize::from(record.is_some_and(|record| !record.companions.is_empty()));
    let window = if is_lasting { 1 } else { retention.window() };
    Some(Outlook {
        strips_anchor: anchor
            .as_ref()
            .is_some_and(|anchor| anchor.fate.optimizer != Some(Stay::Lasting)),
        anchor: anchor.map(|anchor| anchor.held.version.clone()),
        is_lasting,
        permille: (EXCESS_PERMILLE.saturating_mul(window) / bases).min(1000),
    })
}

fn order(version: &Arc<Version>) -> (Option<Capture>, u64) {
    (version.capture.clone(), version.place())
}
