//! Turning what the job saved into a capture: held in the spool, named, and given its place in order.

use std::io;
use std::path::{Path, PathBuf};

use tender_layouts::{Candidate, Facts, Verdict};
use tender_pool::{Checkpoint, Mtime, State, remove_tree};

use super::hold::{Attempted, Hold};
use super::listing::{Belief, Listing};
use crate::nodes::Share;
use crate::series::{Places, Stored};
use crate::site::Site;
use crate::store::spool::{Held, Record, Spool};
use crate::store::storer::stamps_of;

/// A capture's step and record, and what it is of a save if it is not the whole.
type Described = (Option<u64>, Checkpoint, Option<Share>);

pub(crate) struct Capturer<'a> {
    site: &'a Site,
    captures: PathBuf,
    lineage: u32,
    stored: Stored,
    places: Places,
}

impl<'a> Capturer<'a> {
    pub(crate) fn new(site: &'a Site, state: &State, spool: &Spool, record: &Record) -> Self {
        let mut places = Places::of(state, &record.run, record.attempt);
        spool
            .held()
            .iter()
            .for_each(|held| places.note(held.capture.number, &held.checkpoint, held.step));
        Self {
            site,
            captures: spool.captures(),
            lineage: record.lineage,
            stored: Stored::of(state, &record.run),
            places,
        }
    }

    /// Captures a checkpoint that no job is writing.
    pub(crate) fn adopt(&mut self, candidate: &Candidate) -> io::Result<Held> {
        let believe =
            |verdict| if let Verdict::Whole(facts) = verdict { Ok(facts) } else { Err(()) };
        let listing = Listing::of(self.site, candidate)?;
        match self.take(
            candidate,
            &listing,
            candidate.is_overwritten(),
            Belief::Nothing,
            believe,
            |_| None,
        )? {
            Attempted::Held(held) => Ok(held),
            _ => Err(io::Error::other("it changed while it was being read")),
        }
    }

    /// `lineage` is told the series of what was captured, and may give it another than the attempt's.
    pub(crate) fn take<Why>(
        &mut self,
        candidate: &Candidate,
        listing: &Listing,
        must_copy: bool,
        belief: Belief,
        believe: impl Fn(Verdict) -> Result<Facts, Why>,
        lineage: impl Fn(&str) -> Option<u32>,
    ) -> io::Result<Attempted<Held, Why>> {
        let (site, own) = (self.site, self.lineage);
        let judge = |root: &Path| listing.judge(site, candidate, root, belief).map(&believe);
        self.hold(candidate, listing, must_copy, judge, |facts| {
            let (step, record) = (facts.step, listing.record(candidate, facts));
            (step, Checkpoint { lineage: lineage(&record.series).unwrap_or(own), ..record }, None)
        })
    }

    /// Holds the listed files, if `judge` accepts them.
    pub(crate) fn hold<T, Why>(
        &mut self,
        candidate: &Candidate,
        listing: &Listing,
        must_copy: bool,
        judge: impl Fn(&Path) -> io::Result<Result<T, Why>>,
        describe: impl FnOnce(T) -> Described,
    ) -> io::Result<Attempted<Held, Why>> {
        let taking = self.captures.join("taking");
        remove_tree(&taking)?;
        let hold = Hold { site: self.site, candidate, listing, must_copy };
        let taken = hold.take(&taking.join("tree"), judge).and_then(|attempted| match attempted {
            Attempted::Held(judged) => self.seal(describe(judged), &taking).map(Attempted::Held),
            Attempted::Refused(why) => Ok(Attempted::Refused(why)),
            Attempted::Busy => Ok(Attempted::Busy),
        });
        remove_tree(&taking).and(taken)
    }

    fn seal(&mut self, (step, checkpoint, share): Described, taking: &Path) -> io::Result<Held> {
        let capture = self.places.take(&checkpoint, step).map_err(io::Error::other)?;
        let held = Held {
            stamps: stamps_of(&taking.join("tree")).map_err(io::Error::other)?,
            folder: self.captures.join(capture.number.to_string()),
            name: self.stored.name_for(&checkpoint).map_err(io::Error::other)?,
            capture,
            step,
            checkpoint,
            share,
        };
        remove_tree(&held.folder).and_then(|()| std::fs::rename(taking, &held.folder))?;
        held.seal().map_err(io::Error::other).map(|()| held)
    }

    /// Whether a checkpoint of its series that was written later has been captured.
    pub(crate) fn is_outdated(&self, candidate: &Candidate, listing: &Listing) -> bool {
        self.places.has_later(&candidate.series(), listing.written().and_then(Mtime::timestamp))
    }
}
