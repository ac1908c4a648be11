//! Capturing each checkpoint once it is whole, where one folder holds all of it.

use std::collections::BTreeMap;
use std::io;
use std::time::{Duration, Instant};

use tender_layouts::{Candidate, Certainty, Facts, Form, Verdict};

use super::capturer::Capturer;
use super::hold::Attempted;
use super::listing::{Belief, Listing};
use super::patience::{Habit, LONG_QUIET, QUIET, cut_off, has_outlived, patience};
use super::watch::{Again, Sighting, Taker, may_be_going};
use crate::job::Ending;
use crate::job::probe::Probe;
use crate::resume::uptake::Uptake;
use crate::site::Site;
use crate::store::backlog::Backlog;

const DELETED: &str = "the job deleted it before it could be captured";

pub(crate) struct Whole<'a> {
    site: &'a Site,
    backlog: &'a Backlog<'a>,
    probe: &'a Probe,
    uptake: &'a Uptake<'a>,
    capturer: Capturer<'a>,
    /// By path.
    known: BTreeMap<String, Known>,
    /// By series, what its last save wrote.
    habits: BTreeMap<String, Habit>,
}

#[derive(Default)]
struct Known {
    /// The listing that was last captured, or was there before the job.
    captured: Option<Listing>,
    /// The one that the captured save replaced.
    replaced: Option<Listing>,
    is_inherited: bool,
    /// Set if it was written over unseen, so that its files may be of two saves until the job is seen to rest.
    may_be_mixed: bool,
    /// When the job was last found writing to it.
    last_busy: Option<Instant>,
    /// The habit that it fell short of, once its series has been given a lesser one.
    expected: Option<Habit>,
    /// What it had written when it looked finished, if it has not been captured since.
    owed: Option<Habit>,
}

/// Why a checkpoint is not taken.
enum Doubt {
    NotWhole,
    /// It has not been quiet for long enough.
    Early,
    Lacking(String),
}

impl<'a> Whole<'a> {
    pub(crate) fn new(
        site: &'a Site,
        backlog: &'a Backlog<'a>,
        probe: &'a Probe,
        uptake: &'a Uptake<'a>,
        capturer: Capturer<'a>,
    ) -> Self {
        Self {
            site,
            backlog,
            probe,
            uptake,
            capturer,
            known: BTreeMap::new(),
            habits: BTreeMap::new(),
        }
    }

    /// Captures it if it is new and whole.
    fn settle(
        &mut self,
        known: &mut Known,
        sighting: &Sighting,
        ending: Option<Ending>,
    ) -> io::Result<Again> {
        let Sighting { candidate, listing, since, is_late } = sighting;
        let (series, world) = (candidate.series(), self.probe.least_world());
        let belief = Belief::Job { world };
        known.owed = None;
        if known.captured.as_ref().is_some_and(|captured| listing.is_within(captured)) {
            return Ok(Again::Never);
        }
        match listing.glance(self.site, candidate, belief) {
            Some(Verdict::Torn(_)) => return Ok(Again::OnAnyEvent),
            Some(Verdict::Unrecognised) => return Ok(Again::Never),
            _ => {}
        }
        // A callback or another rank has added files to a checkpoint that was already captured.
        let has_grown = known.captured.as_ref().is_some_and(|before| before.is_within(listing));
        let before = if has_grown { &known.replaced } else { &known.captured };
        let habit = Habit::of(listing.since(before.as_ref()));
        known.may_be_mixed |= *is_late
            && before.is_some()
            && !has_grown
            && listing.since(before.as_ref()).count() > 1;
        let quiet = match ending {
            Some(Ending::Succeeded) => Duration::MAX,
            Some(Ending::Stopped) => since.elapsed().max(QUIET),
            Some(Ending::Died) if self.probe.has_unfinished_save() => Duration::ZERO,
            None if self.probe.is_saving() => Duration::ZERO,
            _ => since.elapsed(),
        };
        // Frameworks delete a checkpoint once it has a successor, and a kill can stop that half-way.
        if may_be_going(listing) && quiet < QUIET && self.capturer.is_outdated(candidate, listing) {
            return Ok(self.put_off(known, habit, candidate, ending.map(|_| DELETED)));
        }
        let expected = known.expected.as_ref().or(self.habits.get(&series)).filter(|_| !has_grown);
        let believe = |verdict| {
            let Verdict::Whole(facts @ Facts { certainty, .. }) = verdict else {
                return Err(Doubt::NotWhole);
            };
            if let Some(reason) = cut_off(certainty, &habit, expected)
                && !has_outlived(ending, *since, known.last_busy)
            {
                return Err(ending.map_or(Doubt::Early, |_| Doubt::Lacking(reason)));
            }
            match patience(certainty, &habit, expected, world) {
                _ if quiet == Duration::MAX => Ok(facts),
                // In a folder from an earlier attempt, new weights beside an old marker are a second save.
                Ok(_) if certainty == Certainty::Amended && known.is_inherited => {
                    Err(Doubt::NotWhole)
                }
                Ok(_) if known.may_be_mixed && certainty != Certainty::Proven && quiet < QUIET => {
                    Err(Doubt::Early)
                }
                Ok(patience) if quiet >= patience => Ok(facts),
                Ok(_) => Err(Doubt::Early),
                Err(reason) => Err(Doubt::Lacking(reason)),
            }
        };
        let must_copy = candidate.is_overwritten()
            || known.captured.is_some() && candidate.form != Form::Folder;
        let is_taken_up = self.uptake.look();
        let lineage = |series: &str| self.uptake.lineage_after_saving(series, is_taken_up);
        Ok(match self.capturer.take(candidate, listing, must_copy, belief, believe, lineage)? {
            Attempted::Held(held) => {
                self.backlog.push(held, has_grown);
                self.habits.insert(series, habit);
                (known.expected, known.may_be_mixed) = (None, false);
                let earlier = known.captured.replace(listing.clone());
                known.replaced = if has_grown { known.replaced.take() } else { earlier };
                Again::Never
            }
            Attempted::Refused(Doubt::NotWhole) => Again::OnAnyEvent,
            Attempted::Refused(Doubt::Early) => self.put_off(
                known,
                habit,
                candidate,
                ending.map(|_| "the job ended before the save was seen to finish"),
            ),
            Attempted::Refused(Doubt::Lacking(_)) if ending.is_none() && quiet < LONG_QUIET => {
                self.put_off(known, habit, candidate, None)
            }
            Attempted::Refused(Doubt::Lacking(reason)) => {
                if ending.is_some() {
                    self.backlog.skip(candidate.path.clone(), &reason);
                }
                // If the script has changed its habit, the next save will show it.
                known.expected = known.expected.take().or(self.habits.insert(series, habit));
                Again::OnAnyEvent
            }
            Attempted::Busy if ending.is_some() => {
                return Err(io::Error::other("something is still writing to it"));
            }
            Attempted::Busy => {
                known.last_busy = Some(Instant::now());
                self.put_off(known, habit, candidate, None)
            }
        })
    }

    /// With `last_word`, there will be no other look.
    fn put_off(
        &self,
        known: &mut Known,
        habit: Habit,
        candidate: &Candidate,
        last_word: Option<&str>,
    ) -> Again {
        last_word.iter().for_each(|reason| self.backlog.skip(candidate.path.clone(), reason));
        known.owed = (candidate.form == Form::Folder && known.captured.is_none()).then_some(habit);
        Again::Soon
    }
}

impl Taker for Whole<'_> {
    fn inherit(&mut self, Sighting { candidate, listing, .. }: &Sighting) {
        if listing.glance(self.site, candidate, Belief::Nothing) != Some(Verdict::Unrecognised) {
            self.habits.insert(candidate.series(), Habit::of(listing.files()));
        }
        let known =
            Known { captured: Some(listing.clone()), is_inherited: true, ..Known::default() };
        self.known.insert(candidate.path.clone(), known);
    }

    fn look(&mut self, sighting: &Sighting, ending: Option<Ending>) -> Again {
        let path = &sighting.candidate.path;
        let mut known = self.known.remove(path).unwrap_or_default();
        let again = self.settle(&mut known, sighting, ending).unwrap_or_else(|error| {
            self.backlog.lose(
                path.clone(),
                sighting.candidate.series(),
                &format!("it could not be captured: {error}"),
            );
            Again::Never
        });
        self.known.insert(path.clone(), known);
        again
    }

    fn forget(&mut self, Sighting { candidate, .. }: &Sighting) {
        if let Some(habit) = self.known.remove(&candidate.path).and_then(|known| known.owed) {
            self.backlog.skip(candidate.path.clone(), DELETED);
            self.habits.insert(candidate.series(), habit);
        }
    }
}
