//! The watcher: noticing each change to a candidate, and showing it to whoever takes hold of them.
//!
//! File events make it prompt and polling makes it right, since events are lost on network file
//! systems and under load.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use tender_layouts::{Candidate, Form, is_by_product};

use super::emptying::Emptying;
use super::events::{Events, Hint};
use super::hold::age_of;
use super::listing::{Listed, Listing, Shape};
use super::scan::{Candidates, Scanner};
use crate::job::Ending;
use crate::site::Site;

const POLL_MIN: Duration = Duration::from_millis(100);
const POLL_MAX: Duration = Duration::from_secs(120);
/// The pause between polls is this many times a poll's length, which keeps polling to 0.25% of a core.
const POLL_IDLENESS: u32 = 400;

/// The watcher wakes at least this often.
const TICK: Duration = Duration::from_millis(500);
/// If it has not looked for this long, it was paused or busy.
const AWAY: Duration = Duration::from_secs(1);

/// A candidate as it is now.
pub(crate) struct Sighting {
    pub(crate) candidate: Candidate,
    pub(crate) listing: Listing,
    /// When it was first seen like this.
    pub(crate) since: Instant,
    /// Whether the watcher had been away, so that whole saves may have come and gone.
    pub(crate) is_late: bool,
}

/// When a sighting must be shown again, even if it has not changed.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Again {
    Never,
    Soon,
    /// It is unfinished, and may be finished by a file that makes no event of its own.
    OnAnyEvent,
}

pub(crate) trait Taker: Send {
    /// It was there before the job.
    fn inherit(&mut self, sighting: &Sighting);

    fn look(&mut self, sighting: &Sighting, ending: Option<Ending>) -> Again;

    /// It has gone.
    fn forget(&mut self, sighting: &Sighting);

    /// The job is alive, and all that it has written so far has been shown.
    fn caught_up(&mut self) {}
}

/// What the taker was last shown of a candidate.
struct Seen {
    sighting: Sighting,
    again: Again,
    emptying: Emptying,
    /// A later one, which the taker has not been shown.
    held_back: Option<Sighting>,
}

impl Seen {
    fn new(sighting: Sighting, again: Again) -> Self {
        Self { sighting, again, emptying: Emptying::default(), held_back: None }
    }
}

pub(crate) struct Watcher<'a> {
    site: &'a Site,
    taker: Box<dyn Taker + 'a>,
    seen: BTreeMap<String, Seen>,
    ending: Option<Ending>,
}

impl<'a> Watcher<'a> {
    /// What is in the folder now is shown to the taker only if it changes.
    pub(crate) fn new(site: &'a Site, mut taker: Box<dyn Taker + 'a>) -> Self {
        let inherit = |(path, candidate): (String, Candidate)| {
            let sighting = Sighting {
                listing: Listing::of(site, &candidate).ok()?,
                candidate,
                since: Instant::now(),
                is_late: false,
            };
            taker.inherit(&sighting);
            Some((path, Seen::new(sighting, Again::Never)))
        };
        let seen = Scanner::new(site).scan("", |_| {}).into_iter().filter_map(inherit).collect();
        Self { site, taker, seen, ending: None }
    }

    /// Returns once the job has ended and its last saves are captured.
    pub(crate) fn watch(mut self, mut events: Events, hints: Receiver<Hint>) {
        let mut scanner = Scanner::new(self.site);
        let (mut next_poll, mut last_wake, mut back) = (Instant::now(), Instant::now(), None);
        while self.ending.is_none() {
            let mut due = self.waiting_for(Again::Soon);
            let pause = next_poll.saturating_duration_since(Instant::now());
            let first =
                match hints.recv_timeout(pause.min(if due.is_empty() { TICK } else { POLL_MIN })) {
                    Err(RecvTimeoutError::Disconnected) => Some(Hint::JobEnded(Ending::Died)),
                    hint => hint.ok(),
                };
            let mut is_stirred = false;
            for hint in first.into_iter().chain(hints.try_iter().take(10_000)) {
                match hint {
                    Hint::Changed(path) => {
                        is_stirred |= self.follow(&path, &mut events, &mut due).is_some()
                    }
                    Hint::JobEnded(ending) => self.ending = Some(ending),
                }
            }
            due.extend(
                is_stirred.then(|| self.waiting_for(Again::OnAnyEvent)).into_iter().flatten(),
            );
            let start = Instant::now();
            if start - std::mem::replace(&mut last_wake, start) > AWAY {
                back = Some(start);
            }
            // The events of that time are still on their way.
            let is_late = back.is_some_and(|back| back.elapsed() < TICK);
            let is_poll = self.ending.is_some() || start >= next_poll;
            if is_poll {
                due = scanner.scan("", |folder| events.watch(folder));
                for (path, seen) in self.seen.extract_if(.., |path, _| !due.contains_key(path)) {
                    events.forget(&self.site.out.join(&path));
                    self.taker.forget(&seen.sighting);
                }
            }
            let changed = self.changed(due);
            if is_poll {
                next_poll =
                    Instant::now() + (start.elapsed() * POLL_IDLENESS).clamp(POLL_MIN, POLL_MAX);
            }
            let mut has_shown_all = true;
            for (candidate, listing) in changed {
                has_shown_all &= self.show(candidate, listing, is_late);
            }
            if has_shown_all && !is_late && self.ending.is_none() && start.elapsed() < TICK {
                self.taker.caught_up();
            }
        }
    }

    fn waiting_for(&self, wanted: Again) -> Candidates {
        let waiting = self.seen.iter().filter(|(_, seen)| seen.again == wanted);
        waiting.map(|(path, seen)| (path.clone(), seen.sighting.candidate.clone())).collect()
    }

    /// Adds the candidates that a change at this path may concern. `None` if it concerns none.
    fn follow(&self, local: &Path, events: &mut Events, due: &mut Candidates) -> Option<()> {
        let (site, layouts) = (self.site, &self.site.layouts);
        let path =
            local.strip_prefix(&site.out).ok()?.to_str().filter(|path| !is_by_product(path))?;
        let is_folder = local.symlink_metadata().is_ok_and(|found| found.is_dir());
        if site.excludes(local, is_folder) {
            return None;
        }
        let is_candidate = |folder: &&str| {
            layouts.is_named_folder(folder)
                || self
                    .seen
                    .get(*folder)
                    .is_some_and(|seen| seen.sighting.candidate.form == Form::Folder)
        };
        let mut above = path.match_indices('/').map(|(end, _)| &path[..end]);
        // What was written in a folder before the watch began has made no event.
        let mut scan = |folder| Scanner::new(site).scan(folder, |folder| events.watch(folder));
        let one = |candidate: Candidate| (candidate.path.clone(), candidate);
        match above.clone().find(is_candidate) {
            Some(folder) => {
                due.extend([one(Candidate { path: folder.into(), form: Form::Folder })]);
                is_folder.then(|| events.watch(local));
            }
            None if layouts.is_telling(path) => due.extend(scan(above.next_back()?)),
            None if is_folder => due.extend(scan(path)),
            None => due.extend(layouts.file(path).map(one)),
        }
        Some(())
    }

    /// Those that need a look, in the order that they were written.
    fn changed(&self, candidates: Candidates) -> Vec<(Candidate, Listing)> {
        let listed = candidates.into_values().filter_map(|candidate| {
            Listing::of(self.site, &candidate).ok().map(|listing| (candidate, listing))
        });
        let is_known = |(candidate, listing): &(Candidate, Listing)| {
            self.seen.get(&candidate.path).is_some_and(|Seen { sighting, again, .. }| {
                sighting.listing == *listing
                    && (*again == Again::Never
                        || *again == Again::OnAnyEvent && self.ending.is_none())
            })
        };
        let mut changed: Vec<_> = listed.filter(|found| !is_known(found)).collect();
        changed.sort_by_key(|(candidate, listing)| (listing.written(), candidate.path.len()));
        // One that may be going waits until its successor, if it has one, is known.
        changed.sort_by_key(|(_, listing)| may_be_going(listing));
        changed
    }

    /// Returns false if it is held back, because the job may be in the middle of opening one of its files.
    fn show(&mut self, candidate: Candidate, listing: Listing, was_away: bool) -> bool {
        let seen = self.seen.remove(&candidate.path);
        let held_back = seen.as_ref().and_then(|seen| seen.held_back.as_ref());
        let shown = seen.as_ref().map(|seen| &seen.sighting.listing);
        let has_missed =
            was_away || has_old_news(&listing, held_back.map(|held| &held.listing).or(shown));
        let is_late = has_missed || held_back.is_some_and(|held| held.is_late);
        let now = Instant::now();
        let mut sighting = Sighting { candidate, listing, since: now, is_late };
        if let Some(mut seen) = seen {
            if has_missed {
                // What is empty now may be so for another save than before.
                seen.emptying = Emptying::default();
            }
            let (path, shown) = (sighting.candidate.path.clone(), &seen.sighting.listing);
            if self.ending.is_none() && seen.emptying.goes_on(shown, &sighting.listing, now) {
                self.seen
                    .insert(path, Seen { again: Again::Soon, held_back: Some(sighting), ..seen });
                return false;
            }
            if *shown == sighting.listing {
                sighting = seen.sighting;
            }
        }
        let again = self.taker.look(&sighting, self.ending);
        self.seen.insert(sighting.candidate.path.clone(), Seen::new(sighting, again));
        true
    }
}

/// Whether a write since the look before is long past. One that made no event is found only by a poll.
fn has_old_news(listing: &Listing, before: Option<&Listing>) -> bool {
    // A file that is being emptied keeps its time, which is no news.
    let is_emptying = |file: &Listed| {
        let old = before.and_then(|before| before.find(&file.path));
        file.stamp.size == 0 && old.is_some_and(|old| old.stamp.modified == file.stamp.modified)
    };
    listing.since(before).any(|file| age_of(&file.stamp) > AWAY && !is_emptying(file))
}

/// A folder that changed after its last write may be losing its files one by one.
pub(crate) fn may_be_going(listing: &Listing) -> bool {
    let folders = listing.items.iter().filter(|item| item.shape == Shape::Folder);
    folders.map(|folder| folder.stamp.modified).max() > listing.written()
}
