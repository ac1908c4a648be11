//! The checkpoints of a lineage that no finding claims.

use std::collections::{BTreeMap, BTreeSet};

use jiff::SignedDuration;
use tender_layouts::Condition;

use crate::{Checkpoint, FileGroup, FileId, Tree};

/// How long a save takes to settle. A younger save may still be going on, and files written closer
/// together may be from one copy.
pub const SETTLED: SignedDuration = SignedDuration::from_hours(1);

pub(super) struct SparedSave<'a> {
    pub(super) item: &'a FileGroup,
    pub(super) own: &'a Checkpoint,
    pub(super) bytes: u64,
    /// When the save was written, in seconds. Zero means unknown.
    pub(super) written: u32,
}

impl SparedSave<'_> {
    pub(super) fn is_whole(&self) -> bool {
        self.own.condition == Condition::Whole
    }
}

/// The indices of the checkpoints that stay whatever the rule.
pub(super) fn pinned(tree: &Tree, lineage: &[&SparedSave<'_>]) -> BTreeSet<usize> {
    let places = || lineage.iter().enumerate();
    let resumable = || places().filter(|(_, one)| one.own.facts.resumable);
    let mut pinned = BTreeSet::new();
    pinned.extend(resumable().rfind(|(_, one)| one.is_whole()).map(|(at, _)| at));
    // The newest may turn out to be torn.
    pinned.extend(
        resumable()
            .rev()
            .take(2)
            .skip(1)
            .filter(|_| resumable().next_back().is_some_and(|(_, last)| !last.is_whole()))
            .map(|(at, _)| at),
    );
    let Some(newest) = lineage.last() else { return pinned };
    pinned.extend(
        places().filter(|(_, one)| one.own.facts.step == newest.own.facts.step).map(|(at, _)| at),
    );
    // A run that was started again, or rolled back, is now at a lower step.
    let later = resumable()
        .filter(|(_, one)| i64::from(one.written) - i64::from(newest.written) > SETTLED.as_secs());
    pinned.extend(later.max_by_key(|(_, one)| one.written).map(|(at, _)| at));
    pinned.extend(best(lineage));
    pinned.extend(added_to(tree, lineage));
    pinned
}

/// The indices of the checkpoints that their names mark as best. Scripts that put a score in the
/// name keep the best on purpose.
fn best(lineage: &[&SparedSave<'_>]) -> Vec<usize> {
    let scores = Vec::from_iter(lineage.iter().map(|one| one.own.candidate().shortfalls()));
    let lowest = |which: usize| {
        let all = scores.iter().enumerate().filter_map(|(at, own)| Some((at, own.get(which)?)));
        all.min_by(|a, b| a.1.total_cmp(b.1)).map(|(at, _)| at)
    };
    let is_called_so = |at: &usize| lineage[*at].own.name.to_lowercase().contains("best");
    let by_score = (0..scores.iter().map(Vec::len).max().unwrap_or(0)).filter_map(lowest);
    by_score.chain((0..lineage.len()).filter(is_called_so)).collect()
}

/// The indices of the checkpoints with extras, such as a merged model or notes, that most others
/// and the newest like them lack.
fn added_to(tree: &Tree, lineage: &[&SparedSave<'_>]) -> Vec<usize> {
    let entries = |one: &&SparedSave<'_>| {
        let entry = |&id: &FileId| {
            let path = tree.path_from(one.item.folder, id);
            let top = path.into_iter().take_while(|byte| *byte != b'/');
            Vec::from_iter(top.filter(|byte| !byte.is_ascii_digit()))
        };
        BTreeSet::from_iter(one.item.files.iter().filter(|_| one.item.name.is_none()).map(entry))
    };
    let (entries, mut counts) = (Vec::from_iter(lineage.iter().map(entries)), BTreeMap::new());
    entries.iter().flatten().for_each(|entry| *counts.entry(entry).or_insert(0) += 1);
    let newest = [false, true]
        .map(|resumable| lineage.iter().rposition(|one| one.own.facts.resumable == resumable));
    let is_added_to = |&at: &usize| {
        let newest = &entries[newest[usize::from(lineage[at].own.facts.resumable)].unwrap_or(at)];
        entries[at].difference(newest).any(|entry| 2 * counts[entry] <= lineage.len())
    };
    (0..lineage.len()).filter(is_added_to).collect()
}
