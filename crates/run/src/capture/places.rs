//! The order of one attempt's captures.

use std::collections::BTreeMap;

use jiff::Timestamp;
use tender_checkpoints::Stored;
use tender_pool::{Capture, Checkpoint, Error, Name, Result, State};

/// The gap between capture numbers. It leaves room, since a checkpoint may be noticed after its
/// successor.
const STRIDE: u32 = 4096;
/// The first number for the output's captures, which are numbered above every checkpoint's.
pub(crate) const FIRST_OUTPUT: u32 = 0xf000_0000;
pub(crate) const LAST_OUTPUT: u32 = u32::MAX - 1;

pub(crate) struct Places {
    run: Name,
    attempt: u32,
    /// The captures made so far, by number. Those whose versions are gone have no mark.
    made: BTreeMap<u32, Option<StepMark>>,
}

struct StepMark {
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
        for kept in &Stored::of(state, run).kept {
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
            Some(StepMark { series: record.series.clone(), step, written: record.written }),
        );
    }

    /// The number of the latest checkpoint's capture.
    pub(crate) fn last(&self) -> u32 {
        self.made.last_key_value().map_or(0, |(last, _)| *last)
    }

    /// Numbers a new capture: after all the others, or before the first that is its successor by
    /// both time and step.
    pub(crate) fn take(&mut self, record: &Checkpoint, step: Option<u64>) -> Result<Capture> {
        let follows = |other: &StepMark| {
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
                // Late captures come in a row: oldest first from a watcher, and newest first from a
                // spool.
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
}
