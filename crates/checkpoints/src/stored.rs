//! A run's stored checkpoints, in the order in which they were saved.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tender_pool::{Capture, Checkpoint, Name, Outcome, Run, State, Version};
use tender_saves::{Binding, History, Member};

use crate::outputs::{Outputs, nans_in};
use crate::records::{candidate_of, numbering_of};

/// How many versions are tried as a checkpoint's twin. Twins are saved within moments of each
/// other.
const TWINS_TRIED: usize = 4;

/// One stored checkpoint, or one twin of it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Kept {
    pub version: Arc<Version>,
    pub record: Checkpoint,
    pub capture: Option<Capture>,
    pub is_trashed: bool,
}

impl Kept {
    pub fn is_twin(&self) -> bool {
        self.capture != self.version.capture
    }

    /// Whether the checkpoint is in the trash, or stripped, and so no place to resume from.
    pub fn is_retired(&self) -> bool {
        self.is_trashed || self.version.is_stripped()
    }

    /// The checkpoint's attempt, and the id of its save in that attempt.
    pub fn save(&self) -> Option<(u32, u32)> {
        let capture = self.capture.as_ref()?;
        Some((capture.attempt, self.record.save.as_ref().map_or(capture.number, |save| save.id)))
    }
}

pub struct Stored {
    pub run: Name,
    /// The run's checkpoints, oldest first.
    pub kept: Vec<Kept>,
}

/// The last of a run's attempts that was told where to start. Nothing from before it is resumed.
pub fn era_of(state: &State, run: &Name) -> u32 {
    state.runs.get(run).map_or(1, Run::era)
}

/// Whether a run's lineage was told to begin from nothing.
pub fn began_afresh(state: &State, run: &Name, lineage: u32) -> bool {
    let began = state.runs.get(run).and_then(|run| run.attempts.get(&lineage));
    began.is_some_and(|began| began.asked_fresh && began.asked_from.is_none())
}

/// The URL of the job's folder that an adopted checkpoint was found in.
fn adopted_from(version: &Version) -> Option<&str> {
    let depth = version.checkpoint.as_ref()?.path.split('/').count();
    version.source.as_ref()?.trim_end_matches('/').rsplitn(depth + 1, '/').nth(depth)
}

fn folders_adopted_as<'a>(state: &'a State, name: &Name) -> BTreeSet<&'a str> {
    let held = state.names.get(name).into_iter().flat_map(|history| history.versions.values());
    held.filter_map(|held| adopted_from(&held.version)).collect()
}

/// The run that the checkpoints adopted under a name belong to, if it has any. A folder's main
/// series has the run's name, and each other series one just below that.
pub fn adopting_run(state: &State, name: &Name) -> Option<Name> {
    let own = Some(folders_adopted_as(state, name)).filter(|own| !own.is_empty())?;
    let above = name.as_str().rsplit_once('/').and_then(|(above, _)| above.parse().ok());
    let above = above.filter(|above| !folders_adopted_as(state, above).is_disjoint(&own));
    Some(above.unwrap_or_else(|| name.clone()))
}

impl Stored {
    pub fn of(state: &State, run: &Name) -> Self {
        let (mut kept, folders) = (Vec::new(), folders_adopted_as(state, run));
        for (_, history) in state.names_within(run) {
            // A version that was put by hand follows the capture that it was put after.
            let mut after = None;
            for held in history.in_order() {
                let version = &held.version;
                let is_own = version.belongs_to(run)
                    || adopted_from(version).is_some_and(|folder| folders.contains(folder));
                let Some(record) = version.checkpoint.as_ref().filter(|_| is_own) else { continue };
                after = version.capture.as_ref().or(after);
                let twins = held.twins.iter().map(|twin| (&twin.checkpoint, Some(&twin.capture)));
                for (record, capture) in
                    [(record, version.capture.as_ref())].into_iter().chain(twins)
                {
                    let is_trashed = held.trashed_in.is_some();
                    let own = Kept {
                        version: version.clone(),
                        record: record.clone(),
                        capture: capture.cloned(),
                        is_trashed,
                    };
                    kept.push((capture.or(after), own));
                }
            }
        }
        kept.sort_by_key(|(order, _)| *order);
        Self { run: run.clone(), kept: kept.into_iter().map(|(_, kept)| kept).collect() }
    }

    pub fn in_series<'a>(
        &'a self,
        series: &'a str,
    ) -> impl DoubleEndedIterator<Item = &'a Kept> + Clone {
        self.kept.iter().filter(move |kept| kept.record.series == series)
    }

    /// The run's history, whose members are `kept` in the same order.
    pub fn history(&self, state: &State) -> History {
        let outputs = Outputs::of(state, &self.run, 0).0;
        let nans = BTreeMap::from_iter(outputs.iter().filter_map(|output| {
            Some((
                (output.capture.as_ref()?.attempt, output.output_of.as_ref()?.id),
                nans_in(output)?,
            ))
        }));
        let reports = state.runs.get(&self.run).map(|run| &run.reports);
        let member = |kept: &Kept| {
            let Kept { version, record, capture, .. } = kept;
            let binding =
                record.save.as_ref().zip(capture.as_ref()).map(|(save, capture)| Binding {
                    id: save.id,
                    size: save.size,
                    is_closed: state
                        .has_committed(&Capture { number: save.closing, ..capture.clone() }),
                    output_nans: nans.get(&(capture.attempt, save.id)).copied(),
                });
            let attempt = capture.as_ref().map(|capture| capture.attempt);
            let report = attempt.and_then(|attempt| reports?.get(&attempt));
            Member {
                candidate: candidate_of(record),
                layout: record.layout.clone(),
                step: version.step,
                attempt,
                is_adopted: version.source.is_some(),
                written: record.written.map(|written| written.as_nanosecond()),
                ordinal: version.place(),
                lineage: record.lineage,
                is_afresh: began_afresh(state, &self.run, record.lineage),
                is_resumable: record.resumable,
                is_intact: !kept.is_retired(),
                nans: version.nonfinite.map(|count| count.nans),
                binding,
                numbering: record.numbering.clone().map(numbering_of),
                targets: record
                    .companions
                    .iter()
                    .chain(record.save.iter().flat_map(|save| &save.targets))
                    .cloned()
                    .collect(),
                has_succeeded: report
                    .is_some_and(|report| report.outcome == Some(Outcome::Succeeded)),
            }
        };
        History::new(self.kept.iter().map(member).collect())
    }

    /// Versions of this attempt and this size in other series, nearest in time first. A checkpoint
    /// is never the twin of a version under another name if its own `name` is the run's, or has
    /// versions, since that name would then mean an older save.
    pub fn possible_twins(
        &self,
        name: &Name,
        attempt: u32,
        record: &Checkpoint,
        bytes: u64,
    ) -> Vec<Arc<Version>> {
        let is_name_in_use =
            *name == self.run || self.kept.iter().any(|kept| kept.version.name == *name);
        let is_possible = |kept: &&Kept| {
            kept.capture.as_ref().is_some_and(|capture| capture.attempt == attempt)
                && !kept.is_twin()
                && !kept.is_retired()
                && (!is_name_in_use || kept.version.name == *name)
                && kept.version.bytes == bytes
                && kept.record.form == record.form
                && kept.record.series != record.series
                // Only a version's own metrics are ranked.
                && record.metrics.keys().all(|metric| kept.record.metrics.contains_key(metric))
        };
        let mut possible: Vec<_> = self.kept.iter().filter(is_possible).collect();
        possible.sort_by_key(|kept| {
            kept.record.written.zip(record.written).map(|(a, b)| a.duration_since(b).abs())
        });
        possible.into_iter().take(TWINS_TRIED).map(|kept| kept.version.clone()).collect()
    }
}
