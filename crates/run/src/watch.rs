//! The watcher: noticing each checkpoint as it becomes whole, and putting it in the spool.
//!
//! File events make it prompt and polling makes it right, since events are lost on network file
//! systems and under load. Nothing here touches the pool, and no failure here reaches the job.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use notify::event::EventKindMask;
use notify::{RecommendedWatcher, RecursiveMode, Watcher as _};
use tender_layouts::{Candidate, Facts, Verdict};
use tender_pool::{Capture, Name, remove_tree};

use crate::Observer;
use crate::backlog::Backlog;
use crate::hold::{Attempted, Hold};
use crate::listing::{Listing, Shape, record_of};
use crate::output::Exclusions;
use crate::scan::Scanner;
use crate::series::Stored;
use crate::spool::Held;

const POLL_MIN: Duration = Duration::from_millis(100);
const POLL_MAX: Duration = Duration::from_secs(30);
/// The pause between polls is this many times a poll's length, which keeps polling to 0.5% of a core.
const POLL_IDLENESS: u32 = 200;
/// How long a folder that has lost a file must stay as it is, to show that it is not being deleted.
const QUIET: Duration = Duration::from_secs(1);
/// Folders beyond this many are only polled: the kernel's watches are shared.
const WATCHES_MAX: usize = 2000;

pub(crate) enum Hint {
    Changed(PathBuf),
    JobEnded,
}

/// What is known of a candidate that is there now.
struct Seen {
    listing: Listing,
    since: Instant,
    /// Whether this listing needs no further look.
    is_settled: bool,
    /// The listing that was last captured, or found to be stored.
    captured: Option<Listing>,
    /// Whether it has looked finished since then.
    is_owed: bool,
}

pub(crate) struct Watcher<'a> {
    pub(crate) out: &'a Path,
    pub(crate) exclusions: &'a Exclusions,
    pub(crate) observer: &'a dyn Observer,
    pub(crate) backlog: &'a Backlog,
    pub(crate) captures: PathBuf,
    pub(crate) stored: Stored,
    /// The last capture's. Numbers start from 1.
    pub(crate) last: Capture,
    pub(crate) memory: Memory,
}

#[derive(Default)]
pub(crate) struct Memory {
    seen: BTreeMap<String, Seen>,
    has_ended: bool,
}

/// The kernel's file events, where it has them.
pub(crate) struct Events {
    source: Option<RecommendedWatcher>,
    watched: BTreeSet<PathBuf>,
}

impl Events {
    pub(crate) fn new(out: &Path, hints: Sender<Hint>) -> Self {
        let send = move |event: notify::Result<notify::Event>| {
            event
                .into_iter()
                .flat_map(|event| event.paths)
                .for_each(|path| drop(hints.send(Hint::Changed(path))))
        };
        let kinds =
            EventKindMask::CREATE | EventKindMask::MODIFY_NAME | EventKindMask::ACCESS_CLOSE;
        let source =
            RecommendedWatcher::new(send, notify::Config::default().with_event_kinds(kinds)).ok();
        let mut events = Self { source, watched: BTreeSet::new() };
        events.watch(out);
        events
    }

    fn watch(&mut self, folder: &Path) {
        if self.watched.len() >= WATCHES_MAX {
            return;
        }
        if let Some(source) = &mut self.source
            && source.watch(folder, RecursiveMode::NonRecursive).is_ok()
        {
            self.watched.insert(folder.into());
        }
    }
}

impl Watcher<'_> {
    /// Notes a checkpoint that was there before the job, and is not to be captured unless it changes.
    pub(crate) fn pass_over(&mut self, candidate: &Candidate) {
        if let Ok(listing) = Listing::of(self.out, candidate) {
            let seen = Seen {
                captured: Some(listing.clone()),
                listing,
                since: Instant::now(),
                is_settled: true,
                is_owed: false,
            };
            self.memory.seen.insert(candidate.path.clone(), seen);
        }
    }

    /// Captures a checkpoint that was there before the job.
    pub(crate) fn adopt(&mut self, candidate: &Candidate) {
        if let Ok(listing) = Listing::of(self.out, candidate)
            && let Err(error) = self.capture(candidate, &listing, None, false)
        {
            self.fail(&candidate.path, &error);
        }
        self.pass_over(candidate);
    }

    /// Returns once the job has ended and its last saves are captured.
    pub(crate) fn watch(mut self, mut events: Events, hints: Receiver<Hint>) {
        let mut scanner = Scanner::new(self.out, self.exclusions);
        let mut next_poll = Instant::now();
        while !self.memory.has_ended {
            let mut hinted = BTreeMap::new();
            let first =
                match hints.recv_timeout(next_poll.saturating_duration_since(Instant::now())) {
                    Err(RecvTimeoutError::Disconnected) => Some(Hint::JobEnded),
                    hint => hint.ok(),
                };
            for hint in first.into_iter().chain(hints.try_iter().take(10_000)) {
                match hint {
                    Hint::Changed(path) => hinted.extend(
                        self.candidate_at(&path, &mut events)
                            .map(|found| (found.path.clone(), found)),
                    ),
                    Hint::JobEnded => self.memory.has_ended = true,
                }
            }
            self.examine_all(hinted);
            if self.memory.has_ended || Instant::now() >= next_poll {
                let start = Instant::now();
                let found = scanner.scan(|folder| events.watch(folder));
                let gone: Vec<_> = self
                    .memory
                    .seen
                    .keys()
                    .filter(|path| !found.contains_key(*path))
                    .cloned()
                    .collect();
                gone.iter().for_each(|path| self.forget(path, &mut events));
                let due = self.changed(found);
                next_poll =
                    Instant::now() + (start.elapsed() * POLL_IDLENESS).clamp(POLL_MIN, POLL_MAX);
                due.into_iter().for_each(|(candidate, listing)| self.examine(&candidate, listing));
            }
        }
    }

    fn candidate_at(&self, local: &Path, events: &mut Events) -> Option<Candidate> {
        let path = local.strip_prefix(self.out).ok()?.to_str()?;
        // A name with an extension is taken for a file's. If it is a folder's, polling finds it.
        let is_folder = local.extension().is_none()
            && local.symlink_metadata().is_ok_and(|found| found.is_dir());
        if is_folder && !self.exclusions.covers(local, true) {
            events.watch(local);
        }
        Candidate::at(path, is_folder).filter(|_| !self.exclusions.covers(local, is_folder))
    }

    fn examine_all(&mut self, candidates: BTreeMap<String, Candidate>) {
        self.changed(candidates)
            .into_iter()
            .for_each(|(candidate, listing)| self.examine(&candidate, listing));
    }

    /// Those that need a look, in the order that they were written.
    fn changed(&self, candidates: BTreeMap<String, Candidate>) -> Vec<(Candidate, Listing)> {
        let listed = candidates.into_values().filter_map(|candidate| {
            Listing::of(self.out, &candidate).ok().map(|listing| (candidate, listing))
        });
        let is_known = |(candidate, listing): &(Candidate, Listing)| {
            self.memory
                .seen
                .get(&candidate.path)
                .is_some_and(|seen| seen.is_settled && seen.listing == *listing)
        };
        let mut due: Vec<_> = listed.filter(|found| !is_known(found)).collect();
        due.sort_by_key(|(candidate, listing)| (listing.written(), candidate.path.len()));
        due
    }

    fn forget(&mut self, path: &str, events: &mut Events) {
        events.watched.remove(&self.out.join(path));
        if self.memory.seen.remove(path).is_some_and(|seen| seen.is_owed) {
            self.backlog.skip(
                path.into(),
                "the job deleted it before it could be captured",
                self.observer,
            );
        }
    }

    fn examine(&mut self, candidate: &Candidate, listing: Listing) {
        let mut seen = match self.memory.seen.remove(&candidate.path) {
            Some(seen) if seen.listing == listing => seen,
            Some(seen) => Seen { listing, since: Instant::now(), ..seen },
            None => Seen {
                listing,
                since: Instant::now(),
                is_settled: false,
                captured: None,
                is_owed: false,
            },
        };
        seen.is_settled = match self.settle(candidate, &mut seen) {
            Ok(is_settled) => is_settled,
            Err(error) => {
                self.fail(&candidate.path, &error);
                true
            }
        };
        seen.is_owed &= !seen.is_settled;
        self.memory.seen.insert(candidate.path.clone(), seen);
    }

    /// Captures it if it is new and whole. Returns false if the same listing may be judged otherwise later.
    fn settle(&mut self, candidate: &Candidate, seen: &mut Seen) -> io::Result<bool> {
        let listing = &seen.listing;
        let is_remnant = seen.captured.as_ref().is_some_and(|captured| listing.is_within(captured));
        if is_remnant || !candidate.looks_finished(&listing.for_layout(true)) {
            return Ok(true);
        }
        seen.is_owed = candidate.is_folder();
        // A folder that changed after its last write may be losing its files one by one.
        let folders = listing.items.iter().filter(|item| item.shape == Shape::Folder);
        let may_be_going = folders.map(|folder| folder.stamp.modified).max() > listing.written();
        if may_be_going && seen.since.elapsed() < QUIET && !self.memory.has_ended {
            return Ok(false);
        }
        match self.capture(candidate, listing, seen.captured.as_ref(), true)? {
            Attempted::Judged(Verdict::Whole(_)) => seen.captured = Some(listing.clone()),
            Attempted::Judged(_) => {}
            Attempted::Busy if self.memory.has_ended => {
                return Err(io::Error::other("something is still writing to it"));
            }
            Attempted::Busy => return Ok(false),
        }
        Ok(true)
    }

    fn capture(
        &mut self,
        candidate: &Candidate,
        listing: &Listing,
        before: Option<&Listing>,
        in_order: bool,
    ) -> io::Result<Attempted> {
        // A callback or another rank has added files to a checkpoint that was already captured.
        let has_grown = before.is_some_and(|before| before.is_within(listing));
        let must_copy = candidate.is_overwritten() || before.is_some() && !candidate.is_folder();
        let folder = self.captures.join((self.last.number + 1).to_string());
        remove_tree(&folder)?;
        let attempted = Hold { out: self.out, candidate, listing, must_copy, in_order }
            .take(&folder.join("tree"));
        match &attempted {
            Ok(Attempted::Judged(Verdict::Whole(facts))) => {
                let held = self
                    .describe(candidate, facts.clone(), folder)
                    .and_then(|held| held.seal().map(|()| held));
                self.last.number += 1;
                self.backlog.push(held.map_err(io::Error::other)?, has_grown, self.observer);
            }
            _ => remove_tree(&folder)?,
        }
        attempted
    }

    fn describe(
        &mut self,
        candidate: &Candidate,
        facts: Facts,
        folder: PathBuf,
    ) -> tender_pool::Result<Held> {
        let name: Name = self.stored.name_for(&candidate.series())?;
        Ok(Held {
            stamps: crate::store::stamps_of(&folder.join("tree"))?,
            folder,
            name,
            capture: Capture { number: self.last.number + 1, ..self.last.clone() },
            step: facts.step,
            checkpoint: record_of(candidate, facts),
        })
    }

    fn fail(&self, path: &str, error: &io::Error) {
        self.backlog.lose(
            path.into(),
            &format!("it could not be captured: {error}"),
            self.observer,
        );
    }
}
