//! The order in which captures are stored, and what gives way when too much waits.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tender_pool::Progress;

use super::held::HeldCheckpoint;

/// A checkpoint waits this long for the files and pointers that follow it, so that it is stored once.
const SETTLE: Duration = Duration::from_millis(300);
/// A checkpoint this large is still being stored when `SETTLE` is up, and can be superseded until
/// then.
const LARGE_BYTES: u64 = 128 << 20;
/// When a checkpoint has waited this long, the pool is behind, and the newest goes first.
pub(super) const BEHIND: Duration = Duration::from_secs(30);
/// The most saves of one series that may wait. It bounds the time that a job which saves faster
/// than the pool takes will need to drain.
const SERIES_WAITING_MAX: usize = 64;
/// How many times a capture may make way for its successor. A job that goes on saving after a
/// signal must not keep each checkpoint from being finished.
const OVERTAKINGS_MAX: u32 = 3;
/// Saves that have no checkpoint each make a version of the whole output. The pause between them
/// grows by this with each one, so that a file which is rewritten every second makes few.
const OUTPUT_PAUSE_STEP: Duration = Duration::from_millis(100);
const OUTPUT_PAUSE_MAX: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Queue {
    /// The waiting captures, in the order in which they are to be committed.
    pub(super) waiting: Vec<(HeldCheckpoint, Instant)>,
    pub(super) storing: Option<(HeldCheckpoint, Arc<Progress>)>,
    pub(super) newest_first: bool,
    overtakings: u32,
    /// By series, the order of the newest capture that has been begun.
    begun: BTreeMap<String, u32>,
    /// By series, whether anything has followed a capture. A series that has not been stored is
    /// absent.
    pub(super) has_stragglers: BTreeMap<String, bool>,
    /// How many saves with no checkpoint have been begun, and when the last was.
    outputs: (u32, Option<Instant>),
}

/// A key that is the same for the captures of one save, and for the shares of one.
pub(super) fn save_of(held: &HeldCheckpoint) -> (&str, i128) {
    match (&held.share, &held.checkpoint.save) {
        (Some(share), _) => (&held.checkpoint.path, share.began),
        (_, Some(save)) => ("", save.id.into()),
        _ => ("", held.capture.number.into()),
    }
}

impl Queue {
    pub(super) fn insert(&mut self, held: HeldCheckpoint, since: Instant) {
        let place = |held: &HeldCheckpoint| {
            (
                held.order,
                held.is_only_output(),
                held.is_closing(),
                // A save's output goes before its checkpoints, unless it was added to a save that had ended.
                held.is_output == held.is_closing(),
                held.capture.number,
            )
        };
        let at = self.waiting.partition_point(|(other, _)| place(other) < place(&held));
        self.waiting.insert(at, (held, since));
    }

    /// The index of the next capture to be stored, and when.
    pub(super) fn next(&self) -> Option<(usize, Instant)> {
        let checkpoints = || self.waiting.iter().filter(|(held, _)| !held.is_only_output());
        let is_behind = checkpoints().next().is_some_and(|(_, since)| since.elapsed() > BEHIND);
        if self.newest_first || is_behind {
            let at = self.most_urgent()?;
            return Some((at, self.ready(at)));
        }
        let checkpoint = self.waiting.iter().position(|(held, _)| !held.is_only_output());
        let first = Some(0).filter(|_| !self.waiting.is_empty());
        first
            .into_iter()
            .chain(checkpoint)
            .map(|at| (at, self.ready(at)))
            .min_by_key(|(_, ready)| *ready)
    }

    /// The first capture of the newest save. One of the run's own name comes before the others, and
    /// each series' newest before any that it has outdone.
    fn most_urgent(&self) -> Option<usize> {
        let urgency = |(_, (held, _)): &(usize, &(HeldCheckpoint, Instant))| {
            let is_outdone =
                self.begun.get(&held.checkpoint.series).is_some_and(|newest| *newest > held.order)
                    && !held.is_output;
            (!is_outdone, held.name == held.capture.run, !held.is_output || held.is_only_output())
        };
        let (_, (newest, _)) = self.waiting.iter().enumerate().max_by_key(urgency)?;
        self.waiting.iter().position(|(held, _)| save_of(held) == save_of(newest))
    }

    fn ready(&self, at: usize) -> Instant {
        let (held, since) = &self.waiting[at];
        let (count, last) = self.outputs;
        match last.filter(|_| held.is_only_output() && !self.newest_first) {
            Some(last) => (*since + self.settle(held))
                .max(last + OUTPUT_PAUSE_MAX.min(OUTPUT_PAUSE_STEP * count)),
            None => *since + self.settle(held),
        }
    }

    /// How long a capture waits for what may follow it. The network would stand idle meanwhile, so
    /// a large one waits only if its series may need that.
    fn settle(&self, held: &HeldCheckpoint) -> Duration {
        let is_prompt = self.has_stragglers.get(&held.checkpoint.series) == Some(&false);
        if self.newest_first
            || held.is_output
            || is_prompt && held.share.is_none() && held.bytes() >= LARGE_BYTES
        {
            Duration::ZERO
        } else {
            SETTLE
        }
    }

    pub(super) fn begin(&mut self, at: usize) -> Option<(HeldCheckpoint, Arc<Progress>)> {
        let (held, _) = self.waiting.remove(at);
        if held.is_only_output() {
            self.outputs = (self.outputs.0 + 1, Some(Instant::now()));
        }
        let newest = self.begun.entry(held.checkpoint.series.clone()).or_default();
        *newest = held.order.max(*newest);
        self.storing = Some((held, Arc::default()));
        self.storing.clone()
    }

    /// In a hurry, the capture being stored makes way for its successor. What it has sent is not
    /// sent again.
    pub(super) fn overtake(&mut self) {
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

    /// Takes out the saves with no checkpoint whose every file a new one has too.
    pub(super) fn take_outdone_outputs(&mut self, new: &HeldCheckpoint) -> Vec<HeldCheckpoint> {
        let is_outdone = |(old, _): &mut (HeldCheckpoint, Instant)| {
            new.is_only_output()
                && old.is_only_output()
                && old.files.iter().all(|file| new.files.contains(file))
        };
        self.waiting.extract_if(.., is_outdone).map(|(held, _)| held).collect()
    }

    /// Marks a save as no place to resume from, because one of its captures will never be stored.
    pub(super) fn spoil(&mut self, lost: &HeldCheckpoint) {
        for (held, _) in self.waiting.iter_mut().filter(|(held, _)| save_of(held) == save_of(lost))
        {
            if let Some(save) = &mut held.checkpoint.save {
                save.closing = 0;
                held.seal();
            }
        }
    }

    /// Makes room. What the job still has is borrowed, and never dropped. Of what it has deleted or
    /// written over, the oldest go, but never a series' newest, its newest that can be resumed from,
    /// or what those name. Returns the ones that are dropped.
    pub(super) fn evict(&mut self, out: &Path, cap: Option<u64>, free: u64) -> Vec<HeldCheckpoint> {
        let all = || {
            self.waiting
                .iter()
                .map(|(held, _)| held)
                .chain(self.storing.as_ref().map(|(held, _)| held))
        };
        let most = all().map(HeldCheckpoint::bytes).sum::<u64>();
        if most <= cap.unwrap_or(free.saturating_add(most) / 2)
            && self.waiting.len() <= SERIES_WAITING_MAX
        {
            return Vec::new();
        }
        let mut bytes =
            all().filter(|held| held.takes_room()).map(HeldCheckpoint::bytes).sum::<u64>();
        let cap = cap.unwrap_or(free.saturating_add(bytes) / 2);
        let (mut evicted, mut spoilt) = (Vec::new(), BTreeSet::new());
        let later_saves = self.later_saves();
        for ((mut held, since), later) in
            std::mem::take(&mut self.waiting).into_iter().zip(later_saves)
        {
            let is_over = bytes > cap && held.takes_room();
            let may_go = later.is_some_and(|later| {
                is_over || later >= SERIES_WAITING_MAX || spoilt.contains(&held.order)
            });
            if (is_over || may_go) && held.is_on_disk(out) {
                if is_over && later.is_some() {
                    bytes = bytes.saturating_sub(held.bytes());
                    held.borrow();
                }
            } else if may_go {
                bytes = bytes.saturating_sub(held.bytes());
                spoilt.extend(held.checkpoint.save.as_ref().map(|_| held.order));
                evicted.push(held);
                continue;
            }
            self.waiting.push((held, since));
        }
        evicted.iter().for_each(|held| self.spoil(held));
        evicted
    }

    /// For each capture that waits, how many later saves of its series do. `None` if a resume may
    /// need it.
    fn later_saves(&self) -> Vec<Option<usize>> {
        #[derive(Default)]
        struct Later<'a> {
            saves: BTreeSet<(&'a str, i128)>,
            has_resumable: bool,
        }
        let (mut by_series, mut named, mut needed) =
            (BTreeMap::<_, Later<'_>>::new(), BTreeSet::new(), BTreeSet::new());
        let mut counts = Vec::new();
        for (held, _) in self.waiting.iter().rev() {
            let record = &held.checkpoint;
            let files = Vec::from_iter(
                held.files
                    .iter()
                    .filter(|_| held.is_output)
                    .map(|file| tender_saves::series_of(file)),
            );
            let later = by_series
                .entry((&record.series, tender_layouts::training_of(&record.path), files))
                .or_default();
            let count = later.saves.len() - usize::from(later.saves.contains(&save_of(held)));
            let is_outdone = match held.share {
                // This node cannot tell whether the others have finished the newest.
                Some(_) => count >= 2,
                None => count >= 1 && (later.has_resumable || !record.resumable),
            };
            if count == 0 {
                named.extend(
                    record
                        .companions
                        .iter()
                        .chain(record.save.iter().flat_map(|save| &save.targets)),
                );
            }
            later.has_resumable |= record.resumable;
            later.saves.insert(save_of(held));
            if !is_outdone || named.contains(&record.path) {
                needed.insert(save_of(held));
            }
            counts.push((save_of(held), count));
        }
        counts
            .into_iter()
            .rev()
            .map(|(save, count)| Some(count).filter(|_| !needed.contains(&save)))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use tender_pool::{Capture, Checkpoint, Form, Save, Stamp};

    use super::*;

    fn queue(checkpoints: &[(&str, bool, &[&str])]) -> Queue {
        let held = |(number, &(path, resumable, companions)): (u32, &(&str, bool, &[&str]))| {
            HeldCheckpoint {
                folder: Path::new("/dev/null").join(path),
                name: "run".parse().unwrap(),
                capture: Capture { run: "run".parse().unwrap(), attempt: 1, number },
                order: number,
                step: None,
                checkpoint: Checkpoint {
                    path: path.into(),
                    form: Form::File,
                    series: path[..1].into(),
                    resumable,
                    companions: companions.iter().map(|&path| path.into()).collect(),
                    ..Checkpoint::default()
                },
                share: None,
                is_output: false,
                is_borrowed: false,
                files: Vec::new(),
                stamps: vec![Stamp { size: 100, modified: Default::default() }],
            }
        };
        Queue {
            waiting: (1..).zip(checkpoints).map(|each| (held(each), Instant::now())).collect(),
            ..Queue::default()
        }
    }

    fn evicted(mut queue: Queue, cap: Option<u64>, free: u64) -> Vec<String> {
        queue.evict("/dev/null".as_ref(), cap, free).iter().map(HeldCheckpoint::label).collect()
    }

    #[test]
    fn in_a_hurry_a_saves_closing_capture_still_comes_after_its_others() {
        let mut queue =
            queue(&[("a1", true, &[]), ("b1", true, &[]), ("a2", true, &[]), ("b2", true, &[])]);
        for (mut held, since) in std::mem::take(&mut queue.waiting) {
            let id = held.capture.number - u32::from(held.checkpoint.series == "b");
            (held.order, held.checkpoint.save) =
                (id, Some(Save { id, size: 2, closing: id, ..Save::default() }));
            queue.insert(held, since);
        }
        queue.newest_first = true;
        let order = std::iter::from_fn(|| Some(queue.begin(queue.next()?.0)?.0.label()));
        assert_eq!(Vec::from_iter(order), ["b2", "a2", "b1", "a1"]);
    }

    #[test]
    fn only_a_large_save_of_a_series_that_nothing_follows_starts_at_once() {
        let (small, _) = queue(&[("a1", true, &[])]).waiting.remove(0);
        let stamps = vec![Stamp { size: LARGE_BYTES, modified: Default::default() }];
        let large = HeldCheckpoint { stamps, ..small.clone() };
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
