//! Turning a whole checkpoint into a capture: held in the spool, named, and given its place in order.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use tender_layouts::{Candidate, Facts, Verdict};
use tender_pool::{Capture, Mtime, Name, State, remove_tree};

use crate::hold::{Attempted, Hold};
use crate::listing::{Listing, record_of};
use crate::output::LAST_CAPTURE;
use crate::series::Stored;
use crate::spool::{Held, Record, Spool};
use crate::store::stamps_of;

/// Numbers leave this much room, since a checkpoint may be noticed after its successor.
const STRIDE: u32 = 256;

pub(crate) struct Capturer {
    out: PathBuf,
    captures: PathBuf,
    run: Name,
    attempt: u32,
    stored: Stored,
    /// By number. Those from before this capturer have no mark.
    made: BTreeMap<u32, Option<Mark>>,
}

struct Mark {
    series: String,
    step: Option<u64>,
    written: Option<Mtime>,
}

/// How far the times of a checkpoint's files are believed.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Order {
    /// They may have been copied there.
    Unknown,
    Strict,
    /// What the layout finds [`Verdict::Amended`] is whole.
    Amendable,
}

pub(crate) enum Taken {
    Held(Box<Held>),
    Refused(Verdict),
    Busy,
}

impl Capturer {
    pub(crate) fn new(state: &State, spool: &Spool, record: &Record) -> Self {
        let committed =
            state.runs.get(&record.run).and_then(|run| run.captures.get(&record.attempt));
        let committed =
            committed.into_iter().flat_map(|numbers| numbers.iter().map(|range| range.end - 1));
        let held = spool.held();
        let last = committed
            .chain(held.iter().map(|held| held.capture.number))
            .filter(|&number| number < LAST_CAPTURE)
            .max();
        Self {
            out: record.out(),
            captures: spool.captures(),
            run: record.run.clone(),
            attempt: record.attempt,
            stored: Stored::of(state, &record.run),
            made: [(last.unwrap_or(0), None)].into(),
        }
    }

    /// Captures a checkpoint that no job is writing.
    pub(crate) fn adopt(&mut self, candidate: &Candidate) -> io::Result<Held> {
        match self.take(candidate, &Listing::of(&self.out, candidate)?, false, Order::Unknown)? {
            Taken::Held(held) => Ok(*held),
            _ => Err(io::Error::other("it changed while it was being read")),
        }
    }

    /// `is_repeat` says that this path has held another checkpoint.
    pub(crate) fn take(
        &mut self,
        candidate: &Candidate,
        listing: &Listing,
        is_repeat: bool,
        order: Order,
    ) -> io::Result<Taken> {
        let must_copy = candidate.is_overwritten() || is_repeat && !candidate.is_folder();
        let folder = self.captures.join("taking");
        remove_tree(&folder)?;
        let hold = Hold {
            out: &self.out,
            candidate,
            listing,
            must_copy,
            in_order: order != Order::Unknown,
        };
        let taken = hold.take(&folder.join("tree")).and_then(|attempted| match attempted {
            Attempted::Judged(Verdict::Amended(facts)) if order != Order::Strict => {
                self.seal(candidate, listing, facts, &folder)
            }
            Attempted::Judged(Verdict::Whole(facts)) => {
                self.seal(candidate, listing, facts, &folder)
            }
            Attempted::Judged(verdict) => Ok(Taken::Refused(verdict)),
            Attempted::Busy => Ok(Taken::Busy),
        });
        remove_tree(&folder).and(taken)
    }

    /// Whether a checkpoint of its series that was written later has been captured.
    pub(crate) fn is_outdated(&self, candidate: &Candidate, listing: &Listing) -> bool {
        self.made
            .values()
            .flatten()
            .any(|mark| mark.series == candidate.series() && mark.written > listing.written())
    }

    fn seal(
        &mut self,
        candidate: &Candidate,
        listing: &Listing,
        facts: Facts,
        taking: &Path,
    ) -> io::Result<Taken> {
        let mark =
            Mark { series: candidate.series(), step: facts.step, written: listing.written() };
        let name = self.stored.name_for(&mark.series).map_err(io::Error::other)?;
        let number = place(&mut self.made, mark)
            .ok_or_else(|| io::Error::other("it has no place in the order of captures"))?;
        let held = Held {
            stamps: stamps_of(&taking.join("tree")).map_err(io::Error::other)?,
            folder: self.captures.join(number.to_string()),
            name,
            capture: Capture { run: self.run.clone(), attempt: self.attempt, number },
            step: facts.step,
            checkpoint: record_of(candidate, facts),
        };
        remove_tree(&held.folder).and_then(|()| std::fs::rename(taking, &held.folder))?;
        held.seal().map_err(io::Error::other).map(|()| Taken::Held(Box::new(held)))
    }
}

/// A number after all the others, or before the first that is its successor by both time and step.
fn place(made: &mut BTreeMap<u32, Option<Mark>>, mark: Mark) -> Option<u32> {
    let follows = |other: &Mark| {
        other.series == mark.series && other.written > mark.written && other.step > mark.step
    };
    let number = match made.iter().find(|(_, other)| other.as_ref().is_some_and(follows)) {
        Some((&next, _)) => made
            .range(..next)
            .next_back()
            .map(|(last, _)| last + 1)
            .filter(|&number| number < next)
            .map(|first| first + (next - first) / 16),
        None => {
            made.last_key_value()?.0.checked_add(STRIDE).filter(|&number| number < LAST_CAPTURE)
        }
    }?;
    made.insert(number, Some(mark));
    Some(number)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_save_that_is_noticed_late_goes_before_its_successor() {
        let mut made = BTreeMap::from([(0, None)]);
        // The last is a rollback: an earlier step, written later.
        for (step, seconds) in [(10, 1), (40, 4), (20, 2), (30, 3), (15, 5)] {
            let mark = Mark {
                series: "s".into(),
                step: Some(step),
                written: Some(Mtime { seconds, nanos: 0 }),
            };
            place(&mut made, mark).unwrap();
        }
        assert_eq!(
            Vec::from_iter(made.values().flatten().flat_map(|mark| mark.step)),
            [10, 20, 30, 40, 15]
        );
    }
}
