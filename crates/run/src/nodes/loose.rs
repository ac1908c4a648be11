//! Choosing which writes of a node's loose files, such as `state.json`, may be part of a save.
//!
//! A node may have no share of any checkpoint, and so cannot tell when the job saves. It sends each
//! file once that is still, except those that are too many or too often written to be a save's.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use tender_saves::series_of;

/// A file that is rewritten faster than this is never sent.
const STILL: Duration = Duration::from_millis(300);
/// The files of one series that come within this time are one burst, such as one for each rank.
const BURST: Duration = Duration::from_secs(1);
const BURST_FILES_MAX: u32 = 32;
/// Where no checkpoint comes between a series' bursts, the least pause between them grows by this
/// with each burst, and with the file's size.
const PAUSE_STEP: Duration = Duration::from_millis(100);
const BYTES_PER_SECOND: u64 = 1_000_000;
const PAUSE_MAX: Duration = Duration::from_secs(60);
/// The most new series that are sent within `PAUSE_MAX`. The others are sent if they are written
/// again.
const NEW_SERIES_MAX: u32 = 32;

#[derive(Default)]
pub(super) struct Loose {
    /// The paths of the pointers that layouts restore by themselves.
    pub(super) pointers: BTreeSet<String>,
    /// The paths that have been sent, and not removed since.
    pub(super) sent: BTreeSet<String>,
    /// The last burst of each series.
    bursts: BTreeMap<String, Burst>,
    /// Since when new series have been counted, and how many.
    news: Option<(Instant, u32)>,
}

/// One write of a loose file.
#[derive(Clone, Copy)]
pub(super) struct Write<'a> {
    pub(super) path: &'a str,
    pub(super) bytes: u64,
    pub(super) seen: Instant,
    /// A count that rises with each checkpoint that this node knows of.
    pub(super) checkpoints: u64,
}

/// A series' last burst.
struct Burst {
    began: Instant,
    checkpoints: u64,
    files: u32,
    is_sent: bool,
    /// How many of the series' bursts have been sent with no checkpoint since the one before.
    unanswered: u32,
}

impl Loose {
    /// Whether a file that has not changed since `since` has been still for long enough to send.
    pub(super) fn is_still(since: Instant) -> bool {
        since.elapsed() >= STILL
    }

    /// Whether a write should be sent. Ask once for each write.
    pub(super) fn is_wanted(
        &mut self,
        Write { path, bytes, seen, checkpoints }: Write<'_>,
    ) -> bool {
        let new = Burst { began: seen, checkpoints, files: 0, is_sent: true, unanswered: 0 };
        let series = series_of(path);
        let mut burst = match self.bursts.remove(&series) {
            None => Burst { is_sent: self.has_room_for_new(seen), ..new },
            Some(last) if seen - last.began <= BURST => last,
            Some(last) if last.checkpoints != checkpoints => {
                Burst { unanswered: last.unanswered, ..new }
            }
            Some(last) => {
                let pause =
                    PAUSE_STEP * last.unanswered + Duration::from_secs(bytes / BYTES_PER_SECOND);
                let is_sent = seen - last.began >= pause.min(PAUSE_MAX);
                Burst { is_sent, unanswered: last.unanswered + u32::from(is_sent), ..new }
            }
        };
        burst.files += 1;
        let is_wanted =
            burst.is_sent && burst.files <= BURST_FILES_MAX && !self.pointers.contains(path);
        self.bursts.insert(series, burst);
        is_wanted
    }

    fn has_room_for_new(&mut self, now: Instant) -> bool {
        let (since, count) =
            self.news.filter(|(since, _)| now - *since < PAUSE_MAX).unwrap_or((now, 0));
        self.news = Some((since, count + 1));
        count < NEW_SERIES_MAX
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of an hour's writes are sent.
    fn sent(seconds_apart: usize, bytes: u64, is_with_checkpoints: bool) -> usize {
        let (mut loose, start) = (Loose::default(), Instant::now());
        let is_sent = |second: &u64| {
            let seen = start + Duration::from_secs(*second);
            let checkpoints = second * u64::from(is_with_checkpoints);
            loose.is_wanted(Write { path: "state.json", bytes, seen, checkpoints })
        };
        (0..3600).step_by(seconds_apart).filter(is_sent).count()
    }

    #[test]
    fn a_file_that_is_written_at_each_step_is_given_up_and_one_that_is_saved_is_not() {
        assert_eq!(sent(2, 100, false), 22);
        assert_eq!(sent(2, 20_000_000, false), 1);
        assert_eq!(sent(2, 20_000_000, true), 1800);
        assert_eq!(sent(60, 100, false), 60);
    }

    #[test]
    fn few_of_a_great_many_files_are_sent() {
        let (mut loose, seen) = (Loose::default(), Instant::now());
        let is_sent = |length: &usize| {
            loose.is_wanted(Write { path: &"a".repeat(*length), bytes: 1, seen, checkpoints: 0 })
        };
        assert_eq!((1..200).filter(is_sent).count(), NEW_SERIES_MAX as usize);
    }
}
