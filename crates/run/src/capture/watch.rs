//! The watcher: noticing each change to a piece of a save, and showing it to whoever takes hold of them.
//!
//! File events make it prompt and polling makes it right, since events are lost on network file
//! systems and under load.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant, SystemTime};

use tender_checkpoints::{Candidates, FileShape, ListedFile, Listing, Scanner, Site};
use tender_layouts::{Candidate, Form, is_by_product, may_hold_state};
use tender_pool::{Mtime, on_demand_target};
use tender_saves::{Again, Ending};

use super::emptying::Emptying;
use super::events::{Events, Hint};
use super::hold::{age_of, time_to_settle};
use crate::deferred::marks::Marks;
use crate::job::processes::written_by_job;

const POLL_MIN: Duration = Duration::from_millis(100);
const POLL_MAX: Duration = Duration::from_secs(120);
/// The pause between polls is this many times a poll's length, which keeps polling to 0.25% of a core.
const POLL_IDLENESS: u32 = 400;

/// How often to look while a deferred file is unwritten, since no event says when it is whole.
const WHILE_UNWRITTEN: Duration = Duration::from_millis(25);

/// The watcher wakes at least this often.
const TICK: Duration = Duration::from_millis(500);
/// A save that waits for more is looked at often for this long, which outlasts every timed wait.
const PROMPT_FOR: Duration = Duration::from_secs(6);
/// An unfinished piece that nothing happens to is shown again this often.
const STALLED_EVERY: Duration = Duration::from_secs(5);
/// If the watcher has not looked for this long, it was paused or busy.
const AWAY: Duration = Duration::from_secs(1);

/// A candidate as it is now.
pub(crate) struct Sighting {
    pub(crate) candidate: Candidate,
    pub(crate) listing: Listing,
    /// When the candidate was first seen like this.
    pub(crate) since: Instant,
    /// Whether the watcher had been away, so that whole saves may have come and gone.
    pub(crate) is_late: bool,
}

/// One round of the watcher's.
pub(crate) struct Look<'a> {
    pub(crate) ending: Option<Ending>,
    pub(crate) was_killed: bool,
    /// Whether this look is at the whole folder.
    pub(crate) is_poll: bool,
    pub(crate) began: SystemTime,
    /// Whether the job is alive, and all that it has written so far has been shown.
    pub(crate) is_caught_up: bool,
    /// The output folder, and where its links lead.
    roots: &'a [PathBuf],
    /// The inodes that the job had open to write, once the files of these listings had settled.
    open: Option<BTreeSet<u64>>,
    /// The deferred files that were unwritten at any time during those listings.
    unwritten: BTreeMap<u64, Mtime>,
    /// See [`Marks::failed`].
    pub(crate) failed: BTreeSet<(u64, i128)>,
    listed: Instant,
    unsettled: Duration,
}

impl Look<'_> {
    /// Whether the job has a listed file open to write. If not, any later write will change its time.
    pub(crate) fn is_open(&mut self, inode: u64) -> bool {
        if self.is_unwritten(inode) {
            return true;
        }
        let open = self.open.get_or_insert_with(|| {
            std::thread::sleep(self.unsettled.saturating_sub(self.listed.elapsed()));
            written_by_job(self.roots)
        });
        open.contains(&inode)
    }

    /// Whether an inode is a deferred file, so that opening it would wait until it is written.
    pub(crate) fn is_unwritten(&self, inode: u64) -> bool {
        self.unwritten.contains_key(&inode)
    }

    /// Whether any deferred file is unwritten. Until the last is written, its save goes on,
    /// whatever the job does meanwhile.
    pub(crate) fn has_unwritten(&self) -> bool {
        !self.unwritten.is_empty()
    }
}

/// What a taker asks of the next look.
#[derive(Default)]
pub(crate) struct Wish {
    pub(crate) look_soon: bool,
    pub(crate) poll_now: bool,
}

pub(crate) trait Taker: Send {
    /// Tells the taker of a candidate that was there before the job.
    fn inherit(&mut self, sighting: &Sighting);

    fn look(&mut self, sighting: &Sighting, look: &mut Look<'_>) -> Again;

    /// Tells the taker that a candidate has gone.
    fn forget(&mut self, sighting: &Sighting);

    /// Ends a look, once all that has changed has been shown.
    fn end_look(&mut self, look: &Look<'_>) -> Wish;
}

/// What the taker was last shown of a candidate.
struct Seen {
    sighting: Sighting,
    again: Again,
    emptying: Emptying,
    /// A later sighting, which the taker has not been shown.
    held_back: Option<Sighting>,
}

impl Seen {
    fn new(sighting: Sighting, again: Again) -> Self {
        Self { sighting, again, emptying: Emptying::default(), held_back: None }
    }
}

pub(crate) struct Watcher<'a> {
    site: &'a Site,
    marks: Marks,
    taker: Box<dyn Taker + 'a>,
    seen: BTreeMap<String, Seen>,
    ending: Option<Ending>,
    was_killed: bool,
    /// The output folder, and where its links lead.
    roots: Vec<PathBuf>,
}

impl<'a> Watcher<'a> {
    /// Makes a watcher. The taker inherits what is in the folder now, and looks at it only if it
    /// changes.
    pub(crate) fn new(site: &'a Site, marks: Marks, mut taker: Box<dyn Taker + 'a>) -> Self {
        let found = Scanner::new(site).with_loose().scan("", |_| {});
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
        let seen = found.into_iter().filter_map(inherit).collect();
        Self {
            site,
            marks,
            taker,
            seen,
            ending: None,
            was_killed: false,
            roots: vec![site.out.clone()],
        }
    }

    /// Watches until the job has ended and its last saves are captured. It calls `on_wake` at least
    /// twice a second.
    pub(crate) fn watch(
        mut self,
        mut events: Events,
        hints: Receiver<Hint>,
        mut on_wake: impl FnMut(bool),
    ) {
        let mut scanner = Scanner::new(self.site).with_loose();
        let (mut next_poll, mut last_wake, mut back) = (Instant::now(), Instant::now(), None);
        let (mut wish, mut last_change, mut last_stir) =
            (Wish::default(), Instant::now(), Instant::now());
        let mut was_unwritten = false;
        while self.ending.is_none() {
            let mut due = self.waiting_for(Again::Soon);
            let is_prompt = !due.is_empty() || wish.look_soon && last_change.elapsed() < PROMPT_FOR;
            let pause = next_poll.saturating_duration_since(Instant::now());
            let pause = if was_unwritten { pause.min(WHILE_UNWRITTEN) } else { pause };
            let first = match hints.recv_timeout(pause.min(if is_prompt { POLL_MIN } else { TICK }))
            {
                Err(RecvTimeoutError::Disconnected) => Some(Hint::JobEnded(Ending::Died, true)),
                hint => hint.ok(),
            };
            let mut is_stirred = was_unwritten;
            for hint in first.into_iter().chain(hints.try_iter().take(10_000)) {
                match hint {
                    Hint::Changed(path) => {
                        is_stirred |= self.follow(&path, &mut events, &mut due).is_some()
                    }
                    Hint::JobEnded(ending, was_killed) => {
                        (self.ending, self.was_killed) = (Some(ending), was_killed)
                    }
                }
            }
            let is_overdue = last_stir.elapsed() > STALLED_EVERY;
            if is_stirred || is_overdue {
                due.extend(self.waiting_for(Again::OnAnyEvent));
            }
            let (start, began) = (Instant::now(), SystemTime::now());
            if is_overdue {
                last_stir = start;
            }
            if start - std::mem::replace(&mut last_wake, start) > AWAY {
                back = Some(start);
            }
            // The events from while the watcher was away are still on their way.
            let is_late = back.is_some_and(|back| back.elapsed() < TICK);
            let is_poll = self.ending.is_some() || start >= next_poll;
            if is_poll {
                due = self.poll(&mut scanner, &mut events);
            }
            let (changed, unwritten) = self.changed(due, is_overdue);
            was_unwritten = !unwritten.is_empty();
            if is_poll {
                next_poll =
                    Instant::now() + (start.elapsed() * POLL_IDLENESS).clamp(POLL_MIN, POLL_MAX);
            }
            let roots = self.roots.clone();
            let mut look = Look {
                ending: self.ending,
                was_killed: self.was_killed,
                is_poll,
                began,
                is_caught_up: !is_late && self.ending.is_none(),
                roots: &roots,
                open: None,
                unwritten,
                failed: self.marks.failed(),
                listed: Instant::now(),
                unsettled: changed
                    .iter()
                    .map(|(_, listing)| time_to_settle(listing))
                    .max()
                    .unwrap_or_default(),
            };
            for (candidate, listing) in changed {
                last_change = start;
                look.is_caught_up &= self.show(candidate, listing, is_late, &mut look);
            }
            look.is_caught_up &= start.elapsed() < TICK;
            wish = self.taker.end_look(&look);
            if wish.poll_now {
                next_poll = Instant::now();
            }
            on_wake(self.ending.is_some());
        }
    }

    /// Finds every candidate in the folder. The taker is told of what has gone.
    fn poll(&mut self, scanner: &mut Scanner<'_>, events: &mut Events) -> Candidates {
        let mut found = scanner.scan("", |folder| events.watch(folder));
        self.roots =
            [&self.site.out].into_iter().chain(scanner.linked_folders()).cloned().collect();
        let mut gone =
            Vec::from_iter(self.seen.extract_if(.., |path, _| !found.contains_key(path)));
        // Rotation shows in the order in which a job deletes.
        gone.sort_by_key(|(_, seen)| seen.sighting.listing.written());
        for (path, seen) in gone {
            let local = self.site.out.join(&path);
            let is_only_left_out = self.site.is_loose(&seen.sighting.candidate)
                && seen.again != Again::Never
                && local.is_file();
            if is_only_left_out {
                found.insert(path.clone(), seen.sighting.candidate.clone());
                self.seen.insert(path, seen);
            } else {
                events.forget(&local);
                self.taker.forget(&seen.sighting);
            }
        }
        found
    }

    fn waiting_for(&self, wanted: Again) -> Candidates {
        let waiting = self.seen.iter().filter(|(_, seen)| seen.again == wanted);
        waiting.map(|(path, seen)| (path.clone(), seen.sighting.candidate.clone())).collect()
    }

    /// Adds the candidates that a change at this path may concern. `None` if it concerns none.
    fn follow(&mut self, local: &Path, events: &mut Events, due: &mut Candidates) -> Option<()> {
        let (site, layouts) = (self.site, &self.site.layouts);
        let path =
            local.strip_prefix(&site.out).ok()?.to_str().filter(|path| !is_by_product(path))?;
        let found = local.symlink_metadata().ok();
        let is_link = found.as_ref().is_some_and(|found| found.is_symlink())
            && on_demand_target(local).is_none();
        let linked = if is_link { site.linked_folder(local) } else { None };
        let is_folder = found.is_some_and(|found| found.is_dir()) || linked.is_some();
        self.roots.extend(linked);
        if site.excludes(local, is_folder) {
            return None;
        }
        let is_candidate = |folder: &&str| {
            layouts.is_saved_folder(folder)
                || self
                    .seen
                    .get(*folder)
                    .is_some_and(|seen| seen.sighting.candidate.form == Form::Folder)
        };
        let mut above = path.match_indices('/').map(|(end, _)| &path[..end]);
        // What was written in a folder before the watch began has made no event.
        let mut scan =
            |folder| Scanner::new(site).with_loose().scan(folder, |folder| events.watch(folder));
        let one = |candidate: Candidate| (candidate.path.clone(), candidate);
        match above.clone().find(is_candidate) {
            Some(folder) => {
                due.extend([one(Candidate { path: folder.into(), form: Form::Folder })]);
                if is_folder {
                    events.watch(local);
                }
            }
            None if layouts.is_telling(path) => due.extend(scan(above.next_back()?)),
            None if is_folder => due.extend(scan(path)),
            None => {
                let loose = || {
                    Some(Candidate { path: path.into(), form: Form::File })
                        .filter(|_| may_hold_state(path))
                };
                due.extend(layouts.saved_file(path).filter(|_| !is_link).or_else(loose).map(one))
            }
        }
        Some(())
    }

    /// The candidates that need a look, in the order that they were written, and the files that are
    /// unwritten.
    fn changed(
        &self,
        candidates: Candidates,
        with_stalled: bool,
    ) -> (Vec<(Candidate, Listing)>, BTreeMap<u64, Mtime>) {
        let mut unwritten = self.marks.unwritten();
        let mut listed = Vec::from_iter(candidates.into_values().filter_map(|candidate| {
            Listing::of(self.site, &candidate).ok().map(|listing| (candidate, listing))
        }));
        unwritten.append(&mut self.marks.unwritten());
        if self.ending.is_some() {
            // Files still unwritten have lost their writer, and show that they are cut short.
            unwritten.clear();
        }
        // Each of the writer's writes moves a file's time for a moment.
        for item in listed.iter_mut().flat_map(|(_, listing)| &mut listing.items) {
            item.stamp.modified = *unwritten.get(&item.inode).unwrap_or(&item.stamp.modified);
        }
        let is_known = |(candidate, listing): &(Candidate, Listing)| {
            self.seen.get(&candidate.path).is_some_and(|Seen { sighting, again, .. }| {
                sighting.listing == *listing
                    && (*again == Again::Never
                        || *again == Again::OnAnyEvent && self.ending.is_none() && !with_stalled)
            })
        };
        let mut changed: Vec<_> = listed.into_iter().filter(|found| !is_known(found)).collect();
        changed.sort_by_key(|(candidate, listing)| {
            (
                listing.written().or(listing.items.first().map(|item| item.stamp.modified)),
                candidate.path.len(),
            )
        });
        // A folder that may be half deleted waits until its successor, if it has one, is known.
        changed.sort_by_key(|(_, listing)| may_be_going(listing));
        (changed, unwritten)
    }

    /// Shows a candidate to the taker. Returns false if it is held back, because the job may be in
    /// the middle of opening one of its files.
    fn show(
        &mut self,
        candidate: Candidate,
        listing: Listing,
        was_away: bool,
        look: &mut Look<'_>,
    ) -> bool {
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
        let again = self.taker.look(&sighting, look);
        self.seen.insert(sighting.candidate.path.clone(), Seen::new(sighting, again));
        true
    }
}

/// Whether a write since the look before is long past. One that made no event is found only by a poll.
fn has_old_news(listing: &Listing, before: Option<&Listing>) -> bool {
    // A file that is being emptied keeps its time, which is no news.
    let is_emptying = |file: &ListedFile| {
        let old = before.and_then(|before| before.find(&file.path));
        file.stamp.size == 0 && old.is_some_and(|old| old.stamp.modified == file.stamp.modified)
    };
    listing.since(before).any(|file| age_of(&file.stamp) > AWAY && !is_emptying(file))
}

/// Whether a folder may be losing its files one by one, because it changed after its last write.
fn may_be_going(listing: &Listing) -> bool {
    let folders = listing.items.iter().filter(|item| item.shape == FileShape::Folder);
    folders.map(|folder| folder.stamp.modified).max() > listing.written()
}
