//! The watcher: noticing each checkpoint as it becomes whole, and putting it in the spool.
//!
//! File events make it prompt and polling makes it right, since events are lost on network file
//! systems and under load. Nothing here touches the pool, and no failure here reaches the job.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use tender_layouts::{Candidate, Verdict};

use crate::Observer;
use crate::backlog::Backlog;
use crate::capture::{Capturer, Order, Taken};
use crate::events::{Events, Hint};
use crate::listing::{Listing, Shape};
use crate::output::Exclusions;
use crate::scan::Scanner;

const POLL_MIN: Duration = Duration::from_millis(100);
const POLL_MAX: Duration = Duration::from_secs(30);
/// The pause between polls is this many times a poll's length, which keeps polling to 0.5% of a core.
const POLL_IDLENESS: u32 = 200;
/// How long a folder that changed after its marker must stay as it is, to show that it is not
/// being deleted or saved again.
const QUIET: Duration = Duration::from_secs(1);
const DELETED: &str = "the job deleted it before it could be captured";

type Candidates = BTreeMap<String, Candidate>;

/// What is known of a candidate that is there now.
struct Seen {
    candidate: Candidate,
    listing: Listing,
    since: Instant,
    /// Whether this listing needs no further look.
    is_settled: bool,
    /// The listing that was last captured, or was there before the job.
    captured: Option<Listing>,
    is_inherited: bool,
    /// Whether it has looked finished, and has not been captured since.
    is_owed: bool,
}

pub(crate) struct Watcher<'a> {
    out: &'a Path,
    exclusions: &'a Exclusions,
    observer: &'a dyn Observer,
    backlog: &'a Backlog,
    capturer: Capturer,
    seen: BTreeMap<String, Seen>,
    /// Once the job has ended, whether it succeeded.
    ended: Option<bool>,
}

impl Seen {
    fn new(candidate: Candidate, listing: Listing) -> Self {
        Self {
            candidate,
            listing,
            since: Instant::now(),
            is_settled: false,
            captured: None,
            is_inherited: false,
            is_owed: false,
        }
    }
}

impl<'a> Watcher<'a> {
    /// What is in the folder now is captured only if it is adopted, or changes.
    pub(crate) fn new(
        out: &'a Path,
        exclusions: &'a Exclusions,
        observer: &'a dyn Observer,
        backlog: &'a Backlog,
        capturer: Capturer,
    ) -> Self {
        let inherit = |(path, candidate): (String, Candidate)| {
            let listing = Listing::of(out, &candidate).ok()?;
            Some((
                path,
                Seen {
                    captured: Some(listing.clone()),
                    is_settled: true,
                    is_inherited: true,
                    ..Seen::new(candidate, listing)
                },
            ))
        };
        let seen =
            Scanner::new(out, exclusions).scan(|_| {}).into_iter().filter_map(inherit).collect();
        Self { out, exclusions, observer, backlog, capturer, seen, ended: None }
    }

    pub(crate) fn adopt(&mut self, candidate: &Candidate) {
        match self.capturer.adopt(candidate) {
            Ok(held) => self.backlog.push(held, false, self.observer),
            Err(error) => self.fail(&candidate.path, &error),
        }
    }

    /// Returns once the job has ended and its last saves are captured.
    pub(crate) fn watch(mut self, mut events: Events, hints: Receiver<Hint>) {
        let mut scanner = Scanner::new(self.out, self.exclusions);
        let mut next_poll = Instant::now();
        while self.ended.is_none() {
            // Those that are waiting to settle are looked at again without a poll.
            let unsettled = self.seen.iter().filter(|(_, seen)| !seen.is_settled);
            let mut due: Candidates =
                unsettled.map(|(path, seen)| (path.clone(), seen.candidate.clone())).collect();
            let pause = next_poll.saturating_duration_since(Instant::now());
            let first = match hints.recv_timeout(if due.is_empty() {
                pause
            } else {
                pause.min(POLL_MIN)
            }) {
                Err(RecvTimeoutError::Disconnected) => Some(Hint::JobEnded { succeeded: false }),
                hint => hint.ok(),
            };
            for hint in first.into_iter().chain(hints.try_iter().take(10_000)) {
                match hint {
                    Hint::Changed(path) => self.follow(&path, &mut events, &mut due),
                    Hint::JobEnded { succeeded } => self.ended = Some(succeeded),
                }
            }
            let start = Instant::now();
            let is_poll = self.ended.is_some() || start >= next_poll;
            if is_poll {
                due = scanner.scan(|folder| events.watch(folder));
                for (path, seen) in self.seen.extract_if(.., |path, _| !due.contains_key(path)) {
                    events.forget(&self.out.join(&path));
                    if seen.is_owed {
                        self.backlog.skip(path, DELETED, self.observer);
                    }
                }
            }
            let changed = self.changed(due);
            if is_poll {
                next_poll =
                    Instant::now() + (start.elapsed() * POLL_IDLENESS).clamp(POLL_MIN, POLL_MAX);
            }
            changed.into_iter().for_each(|(candidate, listing)| self.examine(candidate, listing));
        }
    }

    /// Adds the candidates that a change at this path may concern.
    fn follow(&self, local: &Path, events: &mut Events, due: &mut Candidates) {
        let Some(path) = local.strip_prefix(self.out).ok().and_then(Path::to_str) else { return };
        // A name with an extension is taken for a file's. If it is a folder's, polling finds it.
        let is_folder = local.extension().is_none()
            && local.symlink_metadata().is_ok_and(|found| found.is_dir());
        let candidate = Candidate::at(path, is_folder);
        if !is_folder && candidate.is_none() || self.exclusions.covers(local, is_folder) {
            return;
        }
        if is_folder {
            events.watch(local);
        }
        match candidate {
            Some(candidate) => _ = due.insert(candidate.path.clone(), candidate),
            // What was written there before the watch began has made no event.
            None => due.extend(
                Scanner::new(self.out, self.exclusions)
                    .scan_below(path, |folder| events.watch(folder)),
            ),
        }
    }

    /// Those that need a look, in the order that they were written.
    fn changed(&self, candidates: Candidates) -> Vec<(Candidate, Listing)> {
        let listed = candidates.into_values().filter_map(|candidate| {
            Listing::of(self.out, &candidate).ok().map(|listing| (candidate, listing))
        });
        let is_known = |(candidate, listing): &(Candidate, Listing)| {
            self.seen
                .get(&candidate.path)
                .is_some_and(|seen| seen.is_settled && seen.listing == *listing)
        };
        let mut changed: Vec<_> = listed.filter(|found| !is_known(found)).collect();
        changed.sort_by_key(|(candidate, listing)| (listing.written(), candidate.path.len()));
        // One that may be going waits until its successor, if it has one, is known.
        changed.sort_by_key(|(_, listing)| may_be_going(listing));
        changed
    }

    fn examine(&mut self, candidate: Candidate, listing: Listing) {
        let mut seen = match self.seen.remove(&candidate.path) {
            Some(seen) if seen.listing == listing => seen,
            Some(seen) => Seen { listing, since: Instant::now(), ..seen },
            None => Seen::new(candidate, listing),
        };
        seen.is_settled = self.settle(&mut seen).unwrap_or_else(|error| {
            seen.is_owed = false;
            self.fail(&seen.candidate.path, &error);
            true
        });
        self.seen.insert(seen.candidate.path.clone(), seen);
    }

    /// Captures it if it is new and whole. Returns false if the same listing may be judged otherwise later.
    fn settle(&mut self, seen: &mut Seen) -> io::Result<bool> {
        let Seen { candidate, listing, captured, .. } = &*seen;
        let is_remnant = captured.as_ref().is_some_and(|captured| listing.is_within(captured));
        if is_remnant || !candidate.looks_finished(&listing.for_layout(true)) {
            return Ok(true);
        }
        let is_quiet = self.ended.unwrap_or(seen.since.elapsed() >= QUIET);
        if may_be_going(listing) && !is_quiet && self.ended.is_none() {
            seen.is_owed = captured.is_none();
            return Ok(false);
        }
        // Frameworks delete a checkpoint once it has a successor, and a kill can stop that half-way.
        if may_be_going(listing) && !is_quiet && self.capturer.is_outdated(candidate, listing) {
            self.backlog.skip(candidate.path.clone(), DELETED, self.observer);
            return Ok(true);
        }
        // In a folder from an earlier attempt, new weights beside an old marker are a second save.
        let order = if is_quiet && (!seen.is_inherited || self.ended.is_some()) {
            Order::Amendable
        } else {
            Order::Strict
        };
        let is_settled = match self.capturer.take(candidate, listing, captured.is_some(), order)? {
            Taken::Held(held) => {
                // A callback or another rank has added files to a checkpoint that was already captured.
                let has_grown = captured.as_ref().is_some_and(|before| before.is_within(listing));
                self.backlog.push(*held, has_grown, self.observer);
                seen.captured = Some(listing.clone());
                true
            }
            Taken::Refused(Verdict::Amended(_)) if self.ended.is_none() => false,
            Taken::Refused(Verdict::Amended(_)) if captured.is_none() => {
                return Err(io::Error::other("the job ended while saving its weights again"));
            }
            Taken::Refused(_) => true,
            Taken::Busy if self.ended.is_some() => {
                return Err(io::Error::other("something is still writing to it"));
            }
            Taken::Busy => false,
        };
        seen.is_owed = !is_settled && seen.candidate.is_folder() && seen.captured.is_none();
        Ok(is_settled)
    }

    fn fail(&self, path: &str, error: &io::Error) {
        self.backlog.lose(
            path.into(),
            &format!("it could not be captured: {error}"),
            self.observer,
        );
    }
}

/// A folder that changed after its last write may be losing its files one by one.
fn may_be_going(listing: &Listing) -> bool {
    let folders = listing.items.iter().filter(|item| item.shape == Shape::Folder);
    folders.map(|folder| folder.stamp.modified).max() > listing.written()
}
