//! What passes between the watcher and the storer, and the tally of what never will.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use tender_pool::Progress;

use super::held::HeldCheckpoint;
use super::queue::{BEHIND, Queue};
use crate::capture::hold::free_bytes;
use crate::observer::Observer;

/// Making room looks at every file that waits, so it takes no more than this share of the watcher's time.
const EVICTING_IDLENESS: u32 = 20;

pub(crate) struct Backlog<'a> {
    observer: &'a dyn Observer,
    out: &'a Path,
    /// The folder of captures, on the spool's file system.
    captures: PathBuf,
    cap: Option<u64>,
    shared: Arc<Mutex<BacklogState>>,
    changed: Condvar,
}

#[derive(Default)]
struct BacklogState {
    queue: Queue,
    /// Set when a fuller capture replaces the one being stored.
    is_superseded: bool,
    is_closed: bool,
    next_eviction: Option<Instant>,
    /// How many captures of checkpoints have been stored.
    stored: u64,
    tally: Tally,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Tally {
    pub(crate) captured: u32,
    /// Checkpoints that this attempt has not stored.
    pub(crate) skipped: Vec<String>,
    /// The series whose newest checkpoint is in the output folder, and could not be captured.
    pub(crate) lost: BTreeSet<String>,
}

impl<'a> Backlog<'a> {
    pub(crate) fn new(
        out: &'a Path,
        captures: PathBuf,
        cap: Option<u64>,
        observer: &'a dyn Observer,
    ) -> Self {
        Self { observer, out, captures, cap, shared: Arc::default(), changed: Condvar::new() }
    }

    /// Queues the captures of one save. With `replaces`, it is a fuller capture of the last one at its path.
    pub(crate) fn push(&self, save: Vec<HeldCheckpoint>, replaces: bool) {
        let (free, now) = (free_bytes(&self.captures), Instant::now());
        let mut guard = self.shared.lock();
        let BacklogState { queue, is_superseded, next_eviction, tally, .. } = &mut *guard;
        let mut replaced = Vec::new();
        for held in save {
            if replaces {
                let is_replaced =
                    |other: &HeldCheckpoint| other.checkpoint.path == held.checkpoint.path;
                if let Some(at) = queue.waiting.iter().rposition(|(other, _)| is_replaced(other)) {
                    replaced.push(queue.waiting.remove(at).0);
                } else if let Some((_, progress)) =
                    queue.storing.as_ref().filter(|(other, _)| is_replaced(other))
                {
                    progress.cancel();
                    *is_superseded = true;
                }
                queue.has_stragglers.insert(held.checkpoint.series.clone(), true);
            }
            replaced.extend(queue.take_outdone_outputs(&held));
            tally.lost.remove(&held.checkpoint.series);
            tally.captured += u32::from(!held.is_output);
            queue.insert(held, now);
        }
        queue.overtake();
        let mut evicted = Vec::new();
        if next_eviction.is_none_or(|next| now >= next) {
            evicted = queue.evict(self.out, self.cap, free);
            let took = now.elapsed();
            *next_eviction =
                Some(now + took * EVICTING_IDLENESS).filter(|_| queue.waiting.len() > 256);
        }
        drop(guard);
        self.changed.notify_all();
        replaced.iter().chain(&evicted).for_each(HeldCheckpoint::release);
        for held in evicted {
            self.skip(
                held.label(),
                "the job has deleted or written over it, and the spool is full",
            );
        }
    }

    pub(crate) fn warn(&self, message: &str) {
        self.observer.warn(message);
    }

    /// Names a checkpoint that will not be stored.
    pub(crate) fn skip(&self, label: String, reason: &str) {
        self.observer.warn(&format!("skipped {label}: {reason}"));
        self.shared.lock().tally.skipped.push(label);
    }

    /// Skips a checkpoint that a later `flush` may yet store from the output folder.
    pub(crate) fn lose(&self, label: String, series: String, reason: &str) {
        self.skip(label, reason);
        self.shared.lock().tally.lost.insert(series);
    }

    /// Skips a capture whose files the job has written over.
    pub(crate) fn give_up(&self, held: &HeldCheckpoint, reason: &str) {
        self.shared.lock().queue.spoil(held);
        self.skip(held.label(), reason);
    }

    /// Blocks until there is a capture to store. `None` once the backlog is closed.
    pub(crate) fn take(&self) -> Option<(HeldCheckpoint, Arc<Progress>)> {
        let mut shared = self.shared.lock();
        while !shared.is_closed {
            match shared.queue.next() {
                Some((at, ready)) if Instant::now() >= ready => return shared.queue.begin(at),
                Some((_, ready)) => _ = self.changed.wait_until(&mut shared, ready),
                None => self.changed.wait(&mut shared),
            }
        }
        None
    }

    /// Notes whether a capture has pointers, which a job writes after it.
    pub(crate) fn note_stragglers(&self, held: &HeldCheckpoint, has_any: bool) {
        *self
            .shared
            .lock()
            .queue
            .has_stragglers
            .entry(held.checkpoint.series.clone())
            .or_default() |= has_any;
    }

    /// Takes the next of the captures that a closed backlog has left.
    pub(crate) fn take_rest(&self) -> Option<(HeldCheckpoint, Arc<Progress>)> {
        let queue = &mut self.shared.lock().queue;
        queue.next().and_then(|(at, _)| queue.begin(at))
    }

    /// Returns a function that tells whether any checkpoint is on its way to the pool.
    pub(crate) fn business(&self) -> impl Fn() -> bool + Send + Sync + use<> {
        let shared = self.shared.clone();
        move || {
            let queue = &shared.lock().queue;
            queue.waiting.iter().any(|(held, _)| !held.is_only_output()) || queue.storing.is_some()
        }
    }

    /// Ends the turn of the capture that was taken. Unless it is `done`, it waits for another.
    pub(crate) fn give_back(&self, done: bool) {
        let mut shared = self.shared.lock();
        let Some((held, _)) = shared.queue.storing.take() else { return };
        shared.stored += u64::from(done && !held.is_only_output());
        if std::mem::take(&mut shared.is_superseded) || done {
            drop(shared);
            return held.release();
        }
        shared.queue.insert(held, Instant::now().checked_sub(BEHIND).unwrap_or_else(Instant::now));
    }

    /// A count that rises with each checkpoint that is stored.
    pub(crate) fn stored(&self) -> u64 {
        self.shared.lock().stored
    }

    /// Sleeps, unless the backlog is closed first.
    pub(crate) fn pause(&self, duration: Duration) {
        self.changed.wait_while_for(&mut self.shared.lock(), |shared| !shared.is_closed, duration);
    }

    /// Returns a function that tells whether the job has ended, or been told to.
    pub(crate) fn urgency(&self) -> impl Fn() -> bool + Send + Sync + use<> {
        let shared = self.shared.clone();
        move || {
            let shared = shared.lock();
            shared.is_closed || shared.queue.newest_first
        }
    }

    /// Returns a function that tells whether the job has been told to stop.
    pub(crate) fn haste(&self) -> impl Fn() -> bool + Send + Sync + use<> {
        let shared = self.shared.clone();
        move || shared.lock().queue.newest_first
    }

    /// Stores the newest first from now on: the job has been told to stop, and the machine may soon
    /// be gone.
    pub(crate) fn hurry(&self) {
        let queue = &mut self.shared.lock().queue;
        queue.newest_first = true;
        queue.overtake();
        self.changed.notify_all();
    }

    /// Lets the storer end after the capture that it is on, which is returned. The rest stay in the
    /// spool.
    pub(crate) fn close(&self) -> Option<(HeldCheckpoint, Arc<Progress>)> {
        let mut shared = self.shared.lock();
        shared.is_closed = true;
        self.changed.notify_all();
        shared.queue.storing.clone()
    }

    pub(crate) fn tally(&self) -> Tally {
        self.shared.lock().tally.clone()
    }
}
