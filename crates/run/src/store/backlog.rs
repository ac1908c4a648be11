//! The queue between the watcher and the storer, and the cap on what may wait in it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use tender_pool::Progress;

use super::spool::Held;
use crate::Observer;
use crate::capture::hold::free_bytes;

/// A checkpoint waits this long for the files and pointers that follow it, so that it is stored once.
const SETTLE: Duration = Duration::from_millis(300);
/// One this large is still being stored when that time is up, and can be superseded until then.
const LARGE_BYTES: u64 = 128 << 20;
/// When a checkpoint has waited this long, the pool is behind, and the newest goes first.
const BEHIND: Duration = Duration::from_secs(30);
/// Bounds the time that a job which saves faster than the pool takes will need to drain.
const SERIES_WAITING_MAX: usize = 64;

/// A job that goes on saving after a signal must not keep each checkpoint from being finished.
const OVERTAKINGS_MAX: u32 = 3;

pub(crate) struct Backlog<'a> {
    observer: &'a dyn Observer,
    /// On the spool's file system.
    captures: PathBuf,
    cap: Option<u64>,
    queue: Arc<Mutex<Queue>>,
    changed: Condvar,
}

#[derive(Default)]
struct Queue {
    /// Oldest first.
    waiting: Vec<(Held, Instant)>,
    storing: Option<(Held, Arc<Progress>)>,
    /// Set when a fuller capture replaces the one being stored.
    is_superseded: bool,
    newest_first: bool,
    overtakings: u32,
    /// By series, the number of its last capture.
    newest: BTreeMap<String, u32>,
    /// By series, whether anything has followed a capture. One that has not been stored is absent.
    has_stragglers: BTreeMap<String, bool>,
    is_closed: bool,
    tally: Tally,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Tally {
    pub(crate) captured: u32,
    /// Checkpoints that will never be stored.
    pub(crate) skipped: Vec<String>,
    /// The series in which one of those is later than any that was captured.
    pub(crate) lost: BTreeSet<String>,
}

impl<'a> Backlog<'a> {
    pub(crate) fn new(captures: PathBuf, cap: Option<u64>, observer: &'a dyn Observer) -> Self {
        Self { observer, captures, cap, queue: Arc::default(), changed: Condvar::new() }
    }

    /// With `replaces`, it is a fuller capture of the last one at its path.
    pub(crate) fn push(&self, held: Held, replaces: bool) {
        let free = free_bytes(&self.captures);
        let mut queue = self.queue.lock();
        let is_replaced = |other: &Held| replaces && other.checkpoint.path == held.checkpoint.path;
        let replaced = queue
            .waiting
            .iter()
            .rposition(|(other, _)| is_replaced(other))
            .map(|at| queue.waiting.remove(at).0);
        if let Some((_, progress)) =
            queue.storing.as_ref().filter(|(other, _)| replaced.is_none() && is_replaced(other))
        {
            progress.cancel();
            queue.is_superseded = true;
        }
        if replaces {
            queue.has_stragglers.insert(held.checkpoint.series.clone(), true);
        }
        let at = queue.waiting.partition_point(|(other, _)| other.capture < held.capture);
        queue.tally.lost.remove(&held.checkpoint.series);
        let newest = queue.newest.entry(held.checkpoint.series.clone()).or_default();
        *newest = held.capture.number.max(*newest);
        queue.waiting.insert(at, (held, Instant::now()));
        queue.overtake();
        queue.tally.captured += 1;
        let evicted = queue.evict(self.cap, free);
        drop(queue);
        self.changed.notify_all();
        replaced.iter().chain(&evicted).for_each(Held::release);
        evicted
            .iter()
            .for_each(|held| self.skip(held.label(), "the pool is behind and the spool is full"));
    }

    /// Names a checkpoint that will not be stored, and that a later one makes up for.
    pub(crate) fn skip(&self, label: String, reason: &str) {
        self.observer.warn(&format!("skipped {label}: {reason}"));
        self.queue.lock().tally.skipped.push(label);
    }

    /// The same, for one that is the newest.
    pub(crate) fn lose(&self, label: String, series: String, reason: &str) {
        self.skip(label, reason);
        self.queue.lock().tally.lost.insert(series);
    }

    /// Whichever of those fits a capture.
    pub(crate) fn give_up(&self, held: &Held, reason: &str) {
        let is_newest =
            self.queue.lock().newest.get(&held.checkpoint.series) == Some(&held.capture.number);
        if is_newest {
            self.lose(held.label(), held.checkpoint.series.clone(), reason)
        } else {
            self.skip(held.label(), reason)
        }
    }

    /// Blocks until there is one to store. `None` once the backlog is closed.
    pub(crate) fn take(&self) -> Option<(Held, Arc<Progress>)> {
        let mut queue = self.queue.lock();
        while !queue.is_closed {
            let Some(at) = queue.next() else {
                self.changed.wait(&mut queue);
                continue;
            };
            let ready = queue.waiting[at].1 + queue.settle(&queue.waiting[at].0);
            if Instant::now() >= ready {
                return queue.begin(at);
            }
            self.changed.wait_until(&mut queue, ready);
        }
        None
    }

    /// Notes whether a capture has pointers, which a job writes after it.
    pub(crate) fn note_stragglers(&self, held: &Held, has_any: bool) {
        *self.queue.lock().has_stragglers.entry(held.checkpoint.series.clone()).or_default() |=
            has_any;
    }

    /// The next of those that a closed backlog has left.
    pub(crate) fn take_rest(&self) -> Option<(Held, Arc<Progress>)> {
        let mut queue = self.queue.lock();
        queue.next().and_then(|at| queue.begin(at))
    }

    /// Tells whether any checkpoint is on its way to the pool.
    pub(crate) fn business(&self) -> impl Fn() -> bool + Send + Sync + use<> {
        let queue = self.queue.clone();
        move || {
            let queue = queue.lock();
            !queue.waiting.is_empty() || queue.storing.is_some()
        }
    }

    /// Ends the turn of the one that was taken. Unless it is `done`, it waits for another.
    pub(crate) fn give_back(&self, done: bool) {
        let mut queue = self.queue.lock();
        let Some((held, _)) = queue.storing.take() else { return };
        if std::mem::take(&mut queue.is_superseded) || done {
            drop(queue);
            return held.release();
        }
        let at = queue.waiting.partition_point(|(other, _)| other.capture < held.capture);
        let long_ago = Instant::now().checked_sub(BEHIND).unwrap_or_else(Instant::now);
        queue.waiting.insert(at, (held, long_ago));
    }

    /// Sleeps, unless the backlog is closed first.
    pub(crate) fn pause(&self, duration: Duration) {
        self.changed.wait_while_for(&mut self.queue.lock(), |queue| !queue.is_closed, duration);
    }

    /// Tells whether the job has ended, or been told to.
    pub(crate) fn urgency(&self) -> impl Fn() -> bool + Send + Sync + use<> {
        let queue = self.queue.clone();
        move || {
            let queue = queue.lock();
            queue.is_closed || queue.newest_first
        }
    }

    /// Tells whether it has been told to.
    pub(crate) fn haste(&self) -> impl Fn() -> bool + Send + Sync + use<> {
        let queue = self.queue.clone();
        move || queue.lock().newest_first
    }

    /// The job has been told to stop, and the machine may soon be gone.
    pub(crate) fn hurry(&self) {
        let mut queue = self.queue.lock();
        queue.newest_first = true;
        queue.overtake();
        self.changed.notify_all();
    }

    /// Lets the storer end after the one that it is on, which is returned. The rest stay in the spool.
    pub(crate) fn close(&self) -> Option<(Held, Arc<Progress>)> {
        let mut queue = self.queue.lock();
        queue.is_closed = true;
        self.changed.notify_all();
        queue.storing.clone()
    }

    pub(crate) fn tally(&self) -> Tally {
        self.queue.lock().tally.clone()
    }
}

impl Queue {
    /// The link would stand idle meanwhile, so a large one waits only if its series may need that.
    fn settle(&self, held: &Held) -> Duration {
        let is_prompt = self.has_stragglers.get(&held.checkpoint.series) == Some(&false);
        match self.newest_first || is_prompt && held.share.is_none() && held.bytes() >= LARGE_BYTES
        {
            true => Duration::ZERO,
            false => SETTLE,
        }
    }

    /// The oldest, or in a hurry the newest of the run's own name.
    fn next(&self) -> Option<usize> {
        if !(self.newest_first || self.waiting.first()?.1.elapsed() > BEHIND) {
            return Some(0);
        }
        let main = self.waiting.iter().rposition(|(held, _)| held.name == held.capture.run);
        let (newest, _) = &self.waiting[main.or(self.waiting.len().checked_sub(1))?];
        self.waiting.iter().position(|(held, _)| save_of(held) == save_of(newest))
    }

    fn begin(&mut self, at: usize) -> Option<(Held, Arc<Progress>)> {
        self.storing = Some((self.waiting.remove(at).0, Arc::default()));
        self.storing.clone()
    }

    /// In a hurry, the one being stored makes way for its successor. What it has sent is not sent again.
    fn overtake(&mut self) {
        let Some((storing, progress)) = self.storing.as_ref().filter(|_| self.newest_first) else {
            return;
        };
        let is_outdone = self.waiting.iter().any(|(later, _)| {
            later.capture > storing.capture
                && later.checkpoint.series == storing.checkpoint.series
                && save_of(later) != save_of(storing)
        });
        if is_outdone && self.overtakings < OVERTAKINGS_MAX {
            progress.cancel();
            self.overtakings += 1;
        }
    }

    /// Drops the oldest until the rest fit. A series keeps its newest, its newest that can be
    /// resumed from, and their companions.
    fn evict(&mut self, cap: Option<u64>, free: u64) -> Vec<Held> {
        let storing = self.storing.as_ref().map_or(0, |(held, _)| held.bytes());
        let mut bytes = storing + self.waiting.iter().map(|(held, _)| held.bytes()).sum::<u64>();
        let cap = cap.unwrap_or(free.saturating_add(bytes) / 2);
        let (mut evicted, mut at) = (Vec::new(), 0);
        while let Some(((held, _), later)) = self.waiting[at..].split_first() {
            let successors = || {
                later
                    .iter()
                    .map(|(other, _)| &other.checkpoint)
                    .filter(|other| other.series == held.checkpoint.series)
            };
            let later_saves: BTreeSet<_> = later
                .iter()
                .map(|(other, _)| other)
                .filter(|other| {
                    other.checkpoint.series == held.checkpoint.series
                        && save_of(other) != save_of(held)
                })
                .map(save_of)
                .collect();
            let is_outdone = match held.share {
                // This node cannot tell whether the others have finished the newest.
                Some(_) => later_saves.len() >= 2,
                None => successors().any(|other| other.resumable || !held.checkpoint.resumable),
            };
            let is_companion = successors()
                .next_back()
                .is_some_and(|newest| newest.companions.contains(&held.checkpoint.path));
            if is_outdone
                && !is_companion
                && (bytes > cap || later_saves.len() >= SERIES_WAITING_MAX)
            {
                bytes -= held.bytes();
                evicted.push(self.waiting.remove(at).0);
            } else {
                at += 1;
            }
        }
        evicted
    }
}

/// The same for the shares of one save.
fn save_of(held: &Held) -> (&str, i128) {
    (
        &held.checkpoint.path,
        held.share.as_ref().map_or(held.capture.number.into(), |share| share.began),
    )
}

#[cfg(test)]
mod tests {
    use tender_pool::{Capture, Checkpoint, Stamp};

    use super::*;

    fn queue(checkpoints: &[(&str, bool, &[&str])]) -> Queue {
        let held = |(number, &(path, resumable, companions)): (u32, &(&str, bool, &[&str]))| Held {
            folder: PathBuf::new(),
            name: "run".parse().unwrap(),
            capture: Capture { run: "run".parse().unwrap(), attempt: 1, number },
            step: None,
            checkpoint: Checkpoint {
                path: path.into(),
                series: path[..1].into(),
                resumable,
                companions: companions.iter().map(|&path| path.into()).collect(),
                ..Checkpoint::default()
            },
            share: None,
            stamps: vec![Stamp { size: 100, modified: Default::default() }],
        };
        Queue {
            waiting: (1..).zip(checkpoints).map(|each| (held(each), Instant::now())).collect(),
            ..Queue::default()
        }
    }

    fn evicted(mut queue: Queue, cap: Option<u64>, free: u64) -> Vec<String> {
        queue.evict(cap, free).iter().map(Held::label).collect()
    }

    #[test]
    fn only_a_large_save_of_a_series_that_nothing_follows_starts_at_once() {
        let (small, _) = queue(&[("a1", true, &[])]).waiting.remove(0);
        let stamps = vec![Stamp { size: LARGE_BYTES, modified: Default::default() }];
        let large = Held { stamps, ..small.clone() };
        for (known, held, expected) in [
            (None, &large, SETTLE),
            (Some(true), &large, SETTLE),
            (Some(false), &small, SETTLE),
            (Some(false), &large, Duration::ZERO),
        ] {
            let has_stragglers = BTreeMap::from_iter(known.map(|known| ("a".into(), known)));
            assert_eq!(Queue { has_stragglers, ..Queue::default() }.settle(held), expected);
        }
    }

    #[test]
    fn the_oldest_go_until_the_rest_fit() {
        let four =
            || queue(&[("a1", true, &[]), ("a2", true, &[]), ("a3", true, &[]), ("a4", true, &[])]);
        assert_eq!(evicted(four(), Some(250), u64::MAX), ["a1", "a2"]);
        assert_eq!(evicted(four(), None, 200), ["a1"]);
        assert!(evicted(four(), None, 400).is_empty());
    }

    #[test]
    fn what_a_resume_needs_stays_whatever_the_cap() {
        let waiting = queue(&[
            ("b1", false, &[]),
            ("a1", true, &[]),
            ("a2", true, &[]),
            ("a3", true, &["a1"]),
            ("a4", false, &["a1"]),
        ]);
        assert_eq!(evicted(waiting, Some(0), 0), ["a2"]);
    }
}
