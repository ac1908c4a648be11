//! The queue between the watcher and the storer, and the cap on what may wait in it.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use tender_pool::Progress;

use crate::Observer;
use crate::spool::Held;

/// A folder waits this long for files that a callback or another rank adds, so that it is stored once.
const SETTLE: Duration = Duration::from_millis(300);
/// When a checkpoint has waited this long, the pool is behind, and the newest goes first.
const BEHIND: Duration = Duration::from_secs(30);
/// Bounds the time that a job which saves faster than the pool takes will need to drain.
const SERIES_WAITING_MAX: usize = 64;

pub(crate) struct Backlog {
    /// On the spool's file system.
    captures: PathBuf,
    cap: Option<u64>,
    queue: Mutex<Queue>,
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
    is_closed: bool,
    tally: Tally,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Tally {
    pub(crate) captured: u32,
    /// Checkpoints that will never be stored.
    pub(crate) skipped: Vec<String>,
    /// Whether one of those is later than any that was captured.
    pub(crate) lost_newest: bool,
}

impl Backlog {
    pub(crate) fn new(captures: PathBuf, cap: Option<u64>) -> Self {
        Self { captures, cap, queue: Mutex::default(), changed: Condvar::new() }
    }

    /// With `replaces`, it is a fuller capture of the last one at its path.
    pub(crate) fn push(&self, held: Held, replaces: bool, observer: &dyn Observer) {
        let free = rustix::fs::statvfs(&self.captures)
            .map_or(u64::MAX, |disk| disk.f_bavail.saturating_mul(disk.f_frsize));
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
        let at = queue.waiting.partition_point(|(other, _)| other.capture < held.capture);
        queue.waiting.insert(at, (held, Instant::now()));
        queue.tally.captured += 1;
        queue.tally.lost_newest = false;
        let evicted = queue.evict(self.cap, free);
        drop(queue);
        self.changed.notify_all();
        replaced.iter().chain(&evicted).for_each(Held::release);
        evicted.iter().for_each(|held| {
            self.skip(held.label(), "the pool is behind and the spool is full", observer)
        });
    }

    /// Names a checkpoint that will not be stored, and that a later one makes up for.
    pub(crate) fn skip(&self, label: String, reason: &str, observer: &dyn Observer) {
        observer.warn(&format!("skipped {label}: {reason}"));
        self.queue.lock().tally.skipped.push(label);
    }

    /// The same, for one that is the newest.
    pub(crate) fn lose(&self, label: String, reason: &str, observer: &dyn Observer) {
        self.skip(label, reason, observer);
        self.queue.lock().tally.lost_newest = true;
    }

    /// Blocks until there is one to store. `None` once the backlog is closed.
    pub(crate) fn take(&self) -> Option<(Held, Arc<Progress>)> {
        let mut queue = self.queue.lock();
        while !queue.is_closed {
            let Some((_, since)) = queue.waiting.first() else {
                self.changed.wait(&mut queue);
                continue;
            };
            let at = if queue.newest_first || since.elapsed() > BEHIND {
                queue.waiting.len() - 1
            } else {
                0
            };
            let (held, since) = &queue.waiting[at];
            let ready = *since
                + if held.stamps.len() > 1 && !queue.newest_first {
                    SETTLE
                } else {
                    Duration::ZERO
                };
            if Instant::now() < ready {
                self.changed.wait_until(&mut queue, ready);
                continue;
            }
            queue.storing = Some((queue.waiting.remove(at).0, Arc::default()));
            return queue.storing.clone();
        }
        None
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

    /// Whether the job has ended, or been told to.
    pub(crate) fn is_urgent(&self) -> bool {
        let queue = self.queue.lock();
        queue.is_closed || queue.newest_first
    }

    /// The job has been told to stop, and the machine may soon be gone.
    pub(crate) fn hurry(&self) {
        self.queue.lock().newest_first = true;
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
            let is_outdone =
                successors().any(|other| other.resumable || !held.checkpoint.resumable);
            let is_companion = successors()
                .next_back()
                .is_some_and(|newest| newest.companions.contains(&held.checkpoint.path));
            if is_outdone
                && !is_companion
                && (bytes > cap || successors().count() >= SERIES_WAITING_MAX)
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
