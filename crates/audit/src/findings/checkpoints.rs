//! Torn saves, checkpoints beyond the keep rule, and old optimizer state.
//!
//! The rules are `tidy`'s. An audit knows less than a pool does, so it holds on to more.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use tender_layouts::Condition;
use tender_policy::{Candidate, Retention, Stay};

use super::spared::{SETTLED, SparedSave, pinned};
use super::{Claims, FindingEntry, Waste};
use crate::FileGroup;

const MAY_BE_BEST: &str = "it may be the Trainer's best checkpoint, which a listing does not show; audit the folder itself, or add --ignore-best";

impl<'a> Claims<'a> {
    pub(super) fn claim_checkpoints(&mut self) {
        let (survey, tree) = (self.survey, self.tree);
        let saved = |item: &'a FileGroup| {
            let bytes = item.files.iter().map(|&id| tree.file(id).size).sum();
            Some(SparedSave {
                item,
                own: item.checkpoint()?,
                bytes,
                written: tree.newest(&item.files),
            })
        };
        let mut doubts = BTreeSet::new();
        for run in survey.items.chunk_by(|a, b| a.run == b.run) {
            let saved = Vec::from_iter(run.iter().filter_map(saved));
            // Find the best checkpoint, as the newest of each lineage names it.
            let newest = saved
                .chunk_by(|a, b| a.item.is_related_to(b.item))
                .filter_map(|lineage| lineage.iter().rfind(|one| one.is_whole()));
            let companions = newest.flat_map(|one| &one.own.facts.companions);
            let companions =
                BTreeSet::from_iter(companions.filter_map(|path| path.rsplit('/').next()));
            for lineage in saved.chunk_by(|a, b| a.item.is_related_to(b.item)) {
                let counted = counted(lineage);
                for one in lineage.iter().filter(|one| !companions.contains(&one.own.name[..])) {
                    self.claim_if_torn(one, lineage, &counted);
                }
                doubts.extend(self.claim_old(&counted, &companions));
            }
        }
        self.findings.notes.extend(doubts);
    }

    fn claim_if_torn(
        &mut self,
        one: &SparedSave<'_>,
        lineage: &[SparedSave<'_>],
        counted: &[&SparedSave<'_>],
    ) {
        let Condition::Torn(reason) = &one.own.condition else { return };
        let path = one.item.path(self.tree);
        if !counted.iter().any(|other| other.own.facts.resumable || !one.own.facts.resumable) {
            let path = String::from_utf8_lossy(&path);
            return self.findings.notes.push(format!(
                "{path} is torn ({reason}), and is left alone since its run has nothing better"
            ));
        } else if one.item.is_linked(self.tree) {
            return;
        }
        let is_superseded = lineage
            .iter()
            .any(|other| other.written > one.written && other.own.facts.step > one.own.facts.step);
        let mut entry = self.delete(path, &one.item.files, reason.clone());
        if !is_superseded && self.age_of(one.written) < SETTLED {
            entry.reason += "; it may still be being written, so no saving counts it";
            (entry.to_delete, entry.sum.per_month) = Default::default();
        }
        self.add(Waste::Torn, entry);
    }

    /// Claims the checkpoints beyond the keep rule. Returns why the rule keeps any that it cannot
    /// judge.
    fn claim_old(
        &mut self,
        lineage: &[&SparedSave<'_>],
        companions: &BTreeSet<&str>,
    ) -> Option<String> {
        let pinned = pinned(self.tree, lineage);
        let is_best_unknown = !self.rules.ignore_best
            && lineage
                .last()
                .is_some_and(|last| last.own.facts.layout == "hf-trainer" && !last.is_whole());
        let candidates = Vec::from_iter(lineage.iter().enumerate().map(|(at, one)| {
            Candidate {
                step: one.own.facts.step,
                saved: Timestamp::from_second(one.written.into()).unwrap_or_default(),
                age: if one.written == 0 { SignedDuration::ZERO } else { self.age_of(one.written) },
                is_resumable: one.own.facts.resumable,
                metric_steps: Some(&one.own.facts.metric_steps),
                metrics: Some(&one.own.facts.metrics),
                pinned: (pinned.contains(&at)
                    || companions.contains(&one.own.name[..])
                    || one.item.is_linked(self.tree))
                .then_some(Stay::Lasting),
                ..Candidate::default()
            }
        }));
        let (keep, keep_optimizer) = (&self.rules.keep, &self.rules.keep_optimizer);
        let keeping = Retention { keep: keep.for_run(false), ..Retention::default() };
        let stripping =
            Retention { keep_optimizer: keep_optimizer.for_run(false), ..Retention::default() };
        let fates =
            keeping.fates(&candidates, false).into_iter().zip(stripping.fates(&candidates, false));
        for (one, (kept, stripped)) in lineage.iter().zip(fates) {
            let path = || one.item.path(self.tree);
            if is_best_unknown {
                let going = match (kept.weights, stripped.optimizer) {
                    (None, _) => &one.item.files[..],
                    (_, None) => &one.own.optimizer_files,
                    _ => &[],
                };
                self.doubt(path(), going, MAY_BE_BEST.into());
            } else if kept.weights.is_none() {
                let entry =
                    self.delete(path(), &one.item.files, format!("`{keep}` does not keep it"));
                self.add(Waste::OldCheckpoints, entry);
            } else if stripped.optimizer.is_none() {
                let (path, reason) =
                    (path(), format!("`{keep_optimizer}` does not keep its optimizer state"));
                let entry = self.delete(path.clone(), &one.own.optimizer_files, reason.clone());
                self.add(Waste::OldOptimizer, entry);
                let inside = one
                    .own
                    .optimizer_inside
                    .iter()
                    .filter(|(id, _)| self.tree.inode(*id).is_none());
                let sum = Vec::from_iter(inside)
                    .into_iter()
                    .map(|&(id, bytes)| self.claim(id).split_off(bytes))
                    .sum();
                let reason = format!("{reason}, which shares files with its weights");
                self.add(
                    Waste::OldOptimizer,
                    FindingEntry { path, sum, reason, ..FindingEntry::default() },
                );
            }
        }
        keeping.doubt(&candidates).filter(|_| lineage.len() > 1)
    }
}

/// The saves that a keep rule counts. A save not known to be whole, and smaller than the one before
/// it, may be torn: it stays, and displaces no other.
fn counted<'a, 'b>(lineage: &'a [SparedSave<'b>]) -> Vec<&'a SparedSave<'b>> {
    let mut counted = Vec::<&SparedSave<'_>>::new();
    for one in lineage.iter().filter(|one| !one.own.is_torn()) {
        let before =
            counted.iter().rfind(|before| before.own.facts.resumable == one.own.facts.resumable);
        if one.is_whole()
            || before.is_none_or(|before| one.bytes >= before.bytes - before.bytes / 100)
        {
            counted.push(one);
        }
    }
    counted
}
