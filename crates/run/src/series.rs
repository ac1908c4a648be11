//! A run's stored checkpoints: their series, the names that they are kept under, and their order.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tender_layouts::{Candidate, Facts, Form, Pointer, family};
use tender_pool::{Capture, Checkpoint, Error, Name, Result, Signpost, State, Version};

use crate::store::output::{FIRST_OUTPUT, OUTPUT};

/// Numbers leave this much room, since a checkpoint may be noticed after its successor.
const STRIDE: u32 = 4096;
const ASIDES: [&str; 4] = ["optim", "rng", "scheduler", "scaler"];
/// Twins are saved within moments of each other.
const TWINS_TRIED: usize = 4;

/// One stored checkpoint, or one twin of it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Kept {
    pub(crate) version: Arc<Version>,
    pub(crate) record: Checkpoint,
    pub(crate) capture: Option<Capture>,
    /// It is in the trash, or stripped, and so no place to resume from.
    pub(crate) is_retired: bool,
}

pub(crate) struct Stored {
    run: Name,
    /// By series, each oldest first.
    pub(crate) series: BTreeMap<String, Vec<Kept>>,
    /// By family.
    names: BTreeMap<String, Name>,
}

pub fn record_of(candidate: &Candidate, facts: Facts, written: Option<Timestamp>) -> Checkpoint {
    Checkpoint {
        layout: facts.layout,
        resumable: facts.resumable,
        stripped: false,
        path: candidate.path.clone(),
        form: match candidate.form {
            Form::Folder => tender_pool::Form::Folder,
            Form::File => tender_pool::Form::File,
            Form::Files => tender_pool::Form::Files,
        },
        written,
        series: candidate.series(),
        lineage: 1,
        companions: facts.companions,
        signposts: facts.pointers.into_iter().map(signpost_of).collect(),
        metrics: facts.metrics,
    }
}

pub(crate) fn signpost_of(Pointer { name, target, is_link }: Pointer) -> Signpost {
    Signpost { name, target, is_link }
}

pub fn candidate_of(record: &Checkpoint) -> Candidate {
    let form = match record.form {
        tender_pool::Form::Folder => Form::Folder,
        tender_pool::Form::File => Form::File,
        tender_pool::Form::Files => Form::Files,
    };
    Candidate { path: record.path.clone(), form }
}

impl Stored {
    pub(crate) fn of(state: &State, run: &Name) -> Self {
        let mut stored = Self { run: run.clone(), series: BTreeMap::new(), names: BTreeMap::new() };
        for (name, history) in
            state.names_under(run.as_str()).filter(|(name, _)| name.is_within(run))
        {
            for held in history.in_order() {
                let (version, is_retired) =
                    (&held.version, held.trashed_in.is_some() || held.version.is_stripped());
                let is_own = name == run
                    || version.capture.as_ref().is_some_and(|capture| capture.run == *run);
                let Some(record) = version.checkpoint.as_ref().filter(|_| is_own) else { continue };
                stored
                    .names
                    .entry(family(&record.layout, &record.series))
                    .or_insert_with(|| name.clone());
                let twins = held.twins.iter().map(|twin| (&twin.checkpoint, Some(&twin.capture)));
                for (record, capture) in
                    [(record, version.capture.as_ref())].into_iter().chain(twins)
                {
                    let kept = Kept {
                        version: version.clone(),
                        record: record.clone(),
                        capture: capture.cloned(),
                        is_retired,
                    };
                    stored.series.entry(record.series.clone()).or_default().push(kept);
                }
            }
        }
        // Through its twins, a series may have come from several names.
        let captured = stored
            .series
            .values_mut()
            .filter(|series| series.iter().all(|kept| kept.capture.is_some()));
        captured.for_each(|series| series.sort_by(|a, b| a.capture.cmp(&b.capture)));
        stored
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &Kept> {
        self.series.values().flatten()
    }

    /// Versions of this attempt and this size in other series, nearest in time first.
    pub(crate) fn possible_twins(
        &self,
        attempt: u32,
        record: &Checkpoint,
        bytes: u64,
    ) -> Vec<Arc<Version>> {
        let is_possible = |kept: &&Kept| {
            let is_own = kept.capture == kept.version.capture
                && kept.capture.as_ref().is_some_and(|capture| capture.attempt == attempt);
            is_own
                && !kept.is_retired
                && kept.version.bytes == bytes
                && kept.record.form == record.form
                && kept.record.series != record.series
        };
        let mut possible: Vec<_> = self.all().filter(is_possible).collect();
        let distance = |kept: &Kept| {
            kept.record.written.zip(record.written).map(|(a, b)| a.duration_since(b).abs())
        };
        possible.sort_by_key(|kept| distance(kept));
        possible.into_iter().take(TWINS_TRIED).map(|kept| kept.version.clone()).collect()
    }

    /// The first family has the run's name, and each later one a name below it. A file that can
    /// only go with a model is never the first.
    pub(crate) fn name_for(&mut self, record: &Checkpoint) -> Result<Name> {
        let family = family(&record.layout, &record.series);
        if let Some(name) = self.names.get(&family) {
            return Ok(name.clone());
        }
        let is_free = |name: &Name| !self.names.values().any(|taken| taken == name);
        let file = tender_layouts::name_of(&record.series).to_lowercase();
        let is_aside = record.form == tender_pool::Form::File
            && ASIDES.iter().any(|start| file.starts_with(start));
        let mut name = if is_aside { self.run.join(OUTPUT)? } else { self.run.clone() };
        for clash in 1.. {
            if is_free(&name) && name != self.run.join(OUTPUT)? {
                break;
            }
            name = self.run.join(&series_label(&family, clash))?;
        }
        self.names.insert(family, name.clone());
        Ok(name)
    }
}

/// The order of one attempt's captures.
pub(crate) struct Places {
    run: Name,
    attempt: u32,
    /// By number. Those whose versions are gone have no mark.
    made: BTreeMap<u32, Option<Mark>>,
}

struct Mark {
    series: String,
    step: Option<u64>,
    written: Option<Timestamp>,
}

impl Places {
    pub(crate) fn of(state: &State, run: &Name, attempt: u32) -> Self {
        let committed = state.runs.get(run).and_then(|run| run.captures.get(&attempt));
        let numbers = committed.into_iter().flat_map(|numbers| numbers.iter().cloned()).flatten();
        let made = numbers
            .take_while(|&number| number < FIRST_OUTPUT)
            .chain([0])
            .map(|number| (number, None));
        let mut places = Self { run: run.clone(), attempt, made: made.collect() };
        for kept in Stored::of(state, run).all() {
            if let Some(capture) =
                kept.capture.as_ref().filter(|capture| capture.attempt == attempt)
            {
                places.note(capture.number, &kept.record, kept.version.step);
            }
        }
        places
    }

    pub(crate) fn note(&mut self, number: u32, record: &Checkpoint, step: Option<u64>) {
        self.made.insert(
            number,
            Some(Mark { series: record.series.clone(), step, written: record.written }),
        );
    }

    pub(crate) fn has_later(&self, series: &str, written: Option<Timestamp>) -> bool {
        self.made.values().flatten().any(|mark| mark.series == series && mark.written > written)
    }

    /// A place after all the others, or before the first that is its successor by both time and step.
    pub(crate) fn take(&mut self, record: &Checkpoint, step: Option<u64>) -> Result<Capture> {
        let follows = |other: &Mark| {
            other.series == record.series && other.written > record.written && other.step >= step
        };
        let number = match self.made.iter().find(|(_, other)| other.as_ref().is_some_and(follows)) {
            Some((&next, _)) => {
                let first = self
                    .made
                    .range(..next)
                    .next_back()
                    .map(|(last, _)| last + 1)
                    .filter(|&first| first < next);
                // Late ones come in a row: oldest first from a watcher, and newest first from a spool.
                first.map(|first| match (first % STRIDE, next % STRIDE) {
                    (1, 0) => first + (next - first) / 2,
                    (_, 0) => first + (next - first) / 64,
                    _ => next - 1 - (next - first) / 64,
                })
            }
            None => self
                .made
                .last_key_value()
                .map(|(last, _)| last + STRIDE)
                .filter(|&number| number < FIRST_OUTPUT),
        };
        let number = number
            .ok_or_else(|| Error::Refused("it has no place in the order of captures".into()))?;
        self.note(number, record, step);
        Ok(Capture { run: self.run.clone(), attempt: self.attempt, number })
    }
}

/// `ema/weights_#.pt` is `ema-weights`.
pub fn series_label(series: &str, clash: u32) -> String {
    let stem = series
        .rsplit_once('.')
        .filter(|(_, end)| !end.contains('/'))
        .map_or(series, |(stem, _)| stem);
    let words: Vec<_> =
        stem.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).collect();
    let label = words.join("-");
    let label = if label.is_empty() { "series" } else { &label[..label.floor_char_boundary(48)] };
    if clash == 1 { label.into() } else { format!("{label}-{clash}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_save_that_is_noticed_late_goes_before_its_successor() {
        let mut places = Places::of(&State::default(), &"run".parse().unwrap(), 1);
        // The last is a rollback: an earlier step, written later.
        for (step, second) in [(10, 1), (40, 4), (20, 2), (30, 3), (15, 5)] {
            let record = Checkpoint {
                written: Timestamp::from_second(second).ok(),
                ..Checkpoint::default()
            };
            places.take(&record, Some(step)).unwrap();
        }
        let steps = places.made.values().flatten().flat_map(|mark| mark.step);
        assert_eq!(Vec::from_iter(steps), [10, 20, 30, 40, 15]);
    }

    #[test]
    fn each_series_keeps_a_name_of_its_own() {
        let mut stored = Stored::of(&State::default(), &"run".parse().unwrap());
        let series = [
            "t/rng_state.pth",
            "checkpoint-#",
            "ema/weights_#.pt",
            "output.pt",
            "best.pt",
            "best.pth",
            "#.pt",
            "checkpoint-#",
        ];
        let names = series.map(|series| {
            stored
                .name_for(&Checkpoint {
                    series: series.into(),
                    form: tender_pool::Form::File,
                    ..Checkpoint::default()
                })
                .unwrap()
                .to_string()
        });
        assert_eq!(
            names,
            [
                "run/t-rng-state",
                "run",
                "run/ema-weights",
                "run/output-2",
                "run/best",
                "run/best-2",
                "run/series",
                "run"
            ]
        );
    }
}
