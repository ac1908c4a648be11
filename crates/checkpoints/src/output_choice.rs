//! Which version of a run's output each file is restored from.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tender_pool::{Mtime, State, Version};
use tender_saves::{History, StoredOutput, outputs_to_undo};

use crate::outputs::{Outputs, nans_in};
use crate::stored::{Stored, era_of};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct OutputChoice {
    pub newest: Option<Arc<Version>>,
    /// By series, the files that come from another version than the newest, or from none.
    pub undone: BTreeMap<String, Option<Arc<Version>>>,
    /// For each series of files, the last sound save that had it. Oldest first.
    pub saves: Vec<Arc<Version>>,
    /// The versions that are passed over because they have NaN weights.
    pub diverged: Vec<Arc<Version>>,
    /// By series, the last save that is passed over.
    skipped: BTreeMap<String, Arc<Version>>,
}

impl Outputs {
    /// Chooses the output versions for a resume from the newest sound saves among the run's
    /// checkpoints.
    pub fn choose_for(&self, state: &State, stored: &Stored, history: &History) -> OutputChoice {
        let first = self
            .0
            .first()
            .and_then(|output| output.capture.as_ref())
            .map_or(0, |capture| capture.attempt);
        let resume = history.resume(
            |at| history.members[at].lineage >= era_of(state, &stored.run).min(first),
            false,
        );
        let mut passed_over = BTreeSet::from_iter(
            resume.skipped.iter().filter_map(|(at, _)| stored.kept[*at].save()),
        );
        // A save whose checkpoints have been removed is passed over too, if it is later than what is left.
        let newest = resume.points.iter().filter_map(|at| stored.kept[*at].save()).max();
        let saves = self.0.iter().filter_map(|output| {
            Some((output.capture.as_ref()?.attempt, output.output_of.as_ref()?))
        });
        passed_over.extend(
            saves
                .filter(|(_, save)| save.size > 0)
                .map(|(attempt, save)| (attempt, save.id))
                .filter(|save| newest.is_some_and(|newest| *save > newest)),
        );
        let is_passed_over = |attempt, id| passed_over.contains(&(attempt, id));
        let is_stored = |path: &str| {
            stored.kept.iter().any(|kept| !kept.is_retired() && kept.record.path == path)
        };
        let is_alone =
            |output: &Version| output.output_of.as_ref().is_some_and(|save| save.size == 0);
        // By series, the last save with finite weights. Each trial of a sweep diverges by itself.
        let mut finite = BTreeMap::new();
        for (at, output) in self.0.iter().enumerate() {
            if is_alone(output) && nans_in(output) == Some(0) {
                let files = output.output_of.iter().flat_map(|save| &save.files);
                finite.extend(files.map(|file| (tender_saves::series_of(file), at)));
            }
        }
        let mut choice = OutputChoice { newest: self.0.last().cloned(), ..OutputChoice::default() };
        let mut shown = Vec::new();
        for (at, output) in self.0.iter().enumerate() {
            let Some((save, capture)) = output.output_of.as_ref().zip(output.capture.as_ref())
            else {
                shown.push(StoredOutput { files: &[], is_skipped: false });
                continue;
            };
            let last_finite = |file: &String| finite.get(&tender_saves::series_of(file));
            let has_diverged = is_alone(output)
                && save.files.iter().filter_map(last_finite).max().is_some_and(|last| *last < at)
                && nans_in(output) > Some(0);
            if has_diverged {
                choice.diverged.push(output.clone());
            }
            let is_dangling = is_alone(output)
                && at + 1 == self.0.len()
                && !save.targets.iter().all(|path| is_stored(path));
            let is_skipped = has_diverged
                || is_dangling
                || !state.is_closed(output)
                || is_passed_over(capture.attempt, save.id);
            if is_skipped {
                choice.skipped.extend(
                    save.files.iter().map(|file| (tender_saves::series_of(file), output.clone())),
                );
            }
            shown.push(StoredOutput { files: &save.files, is_skipped });
        }
        let undone = outputs_to_undo(&shown).into_iter();
        choice.undone =
            undone.map(|(series, at)| (series, at.map(|at| self.0[at].clone()))).collect();
        let mut seen = BTreeSet::new();
        for (output, own) in self.0.iter().zip(&shown).rev().filter(|(_, own)| !own.is_skipped) {
            let series = own.files.iter().map(|path| tender_saves::series_of(path));
            if series.filter(|series| seen.insert(series.clone())).count() > 0 {
                choice.saves.push(output.clone());
            }
        }
        choice.saves.reverse();
        choice
    }
}

impl OutputChoice {
    /// The version that a file is restored from.
    pub fn source_of(&self, path: &str) -> Option<&Arc<Version>> {
        if self.undone.is_empty() {
            return self.newest.as_ref();
        }
        self.undone.get(&tender_saves::series_of(path)).unwrap_or(&self.newest).as_ref()
    }

    /// Whether a file that was written at this time is from a save that is passed over, or from before one.
    pub fn has_skipped(&self, path: &str, written: Mtime) -> bool {
        self.skipped
            .get(&tender_saves::series_of(path))
            .is_some_and(|skipped| written.timestamp() <= Some(skipped.time))
    }

    /// Every version that something is restored from.
    pub fn sources(&self) -> Vec<&Arc<Version>> {
        let all = self.newest.iter().chain(self.undone.values().flatten());
        BTreeMap::from_iter(all.map(|version| (version.id(), version))).into_values().collect()
    }

    /// The older versions that must stay for a resume to choose as this does. Only a save that is
    /// passed over shows that a later snapshot's copies of its files are no good.
    pub fn needed(&self) -> impl Iterator<Item = &Arc<Version>> {
        let skipped = self.undone.keys().filter_map(|series| self.skipped.get(series));
        self.undone.values().flatten().chain(skipped).chain(self.saves.last())
    }

    /// The checkpoints that the restored links and pointer files name.
    pub fn targets(&self) -> &[String] {
        self.saves
            .last()
            .and_then(|output| output.output_of.as_ref())
            .map_or(&[], |save| &save.targets)
    }
}
