//! Storing the output while the job runs, so that a lost machine does not take its logs with it.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use tender_checkpoints::Site;
use tender_pool::{FolderSource, Progress, Source, SourceEntryKind};

use super::backlog::Backlog;
use super::brake::Brake;
use super::output::Output;
use super::settled::OutputView;
use super::sorted::Sorted;
use crate::job::probe::Probe;

/// Jobs fail early more often than late, so the pause starts at this and doubles.
const FIRST_PAUSE: Duration = Duration::from_secs(15);
/// The pause is at least this many times what a look takes, which keeps looking to 0.25% of a core.
const IDLENESS: u32 = 400;
const FILES_MANY: usize = 10_000;
const HELD_BACK: Duration = Duration::from_millis(50);
const TICK: Duration = Duration::from_secs(1);

/// When the next snapshot is due.
struct Schedule {
    pause: Duration,
    /// How long the last look took.
    cost: Duration,
    /// See [`Backlog::stored`], at the last look.
    checkpoints: u64,
}

impl Schedule {
    /// The time from the last snapshot to the next. A new checkpoint shortens it, since a job that
    /// resumes from there will not write its logs up to that step again.
    fn wait(&self, checkpoints: u64) -> Duration {
        let has_saved = checkpoints != self.checkpoints;
        let pause = if has_saved { self.pause.min(FIRST_PAUSE) } else { self.pause };
        pause.max(self.cost * IDLENESS)
    }
}

impl Output<'_> {
    /// Stores snapshots until `stop` is dropped, or the brake applied. A snapshot stands still
    /// while any checkpoint is on its way.
    pub(crate) fn store_periodically(
        &self,
        every: Duration,
        probe: &Probe,
        backlog: &Backlog<'_>,
        stop: Receiver<()>,
        brake: &Brake,
    ) {
        let look = || look(self.site, &self.settled.view());
        let (found, cost, files) = look();
        let mut schedule = Schedule { pause: FIRST_PAUSE.min(every), cost, checkpoints: 0 };
        // A large folder that the job leaves as it found it can wait for the end.
        let mut stored = (files > FILES_MANY).then_some(found);
        loop {
            let last = Instant::now();
            while let Some(left) = schedule.wait(backlog.stored()).checked_sub(last.elapsed()) {
                if stop.recv_timeout(left.min(TICK)) != Err(RecvTimeoutError::Timeout) {
                    return;
                }
            }
            schedule.pause = every.min(schedule.pause * 2);
            let Ok(progress) = brake.govern(Arc::new(Progress::default())) else { return };
            let (is_busy, probe) = (backlog.business(), probe.clone());
            progress.hold_back(move || {
                let waits = is_busy() || probe.is_saving();
                if waits {
                    std::thread::sleep(HELD_BACK);
                }
                waits
            });
            if progress.advance(0).is_err() {
                continue;
            }
            let (now, took, _) = look();
            (schedule.cost, schedule.checkpoints) = (took, backlog.stored());
            // A failure is not worth a word: the next snapshot makes up for it, and the last one is reported.
            if Some(now) != stored && self.store_snapshot(&progress).is_ok() {
                stored = Some(now);
            }
        }
    }
}

/// A hash that changes if any file of the output does, how long it took to find, and the count of
/// files.
fn look(site: &Site, view: &OutputView) -> (u64, Duration, usize) {
    let mut files = 0;
    let (start, mut hasher, sorted) =
        (Instant::now(), DefaultHasher::new(), Sorted::while_running(site, view));
    view.changes.hash(&mut hasher);
    if let Ok(folder) = FolderSource::new(&site.out, Default::default()) {
        for item in folder
            .keeping(|path, metadata| sorted.keeps(site, path, metadata, || {}))
            .items()
            .flatten()
        {
            if let SourceEntryKind::File { size, .. } = item.kind {
                (item.path, size, item.modified.seconds, item.modified.nanos).hash(&mut hasher);
                files += 1;
            }
        }
    }
    (hasher.finish(), start.elapsed(), files)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checkpoint_brings_the_next_snapshot_forward_unless_looking_is_slow() {
        let [pause, slow] = [600, 1].map(Duration::from_secs);
        let schedule = Schedule { pause, cost: Duration::ZERO, checkpoints: 3 };
        assert_eq!([3, 4].map(|stored| schedule.wait(stored)), [pause, FIRST_PAUSE]);
        assert_eq!(Schedule { cost: slow, ..schedule }.wait(4), slow * IDLENESS);
    }
}
