//! Choosing which writes of a node's loose files, such as `state.json`, may be part of a save.
//!
//! A node may have no share of any checkpoint, and so cannot tell when the job saves. It sends each
//! file once that is still, except those that are written too often to be anything but progress.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use tender_saves::series_of;

/// A file that is rewritten faster than this is never sent.
const STILL: Duration = Duration::from_millis(300);
/// The files of one series that come within this time are one burst, such as one for each rank.
const BURST: Duration = Duration::from_secs(1);
const BURST_FILES_MAX: u32 = 64;
/// The least pause between a series' bursts grows by this with each one that is sent.
const PAUSE_STEP: Duration = Duration::from_millis(100);
const PAUSE_MAX: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Loose {
    /// The paths of the pointers that layouts restore by themselves.
    pub(super) pointers: BTreeSet<String>,
    /// By series.
    bursts: BTreeMap<String, Burst>,
    /// When this node last took a share of a checkpoint.
    pub(super) last_share: Option<Instant>,
}

/// A series' last burst.
struct Burst {
    began: Instant,
    files: u32,
    is_sent: bool,
    /// How many of the series' bursts have been sent.
    count: u32,
}

impl Loose {
    /// For a file that has been as it is since `since`.
    pub(super) fn is_still(since: Instant) -> bool {
        since.elapsed() >= STILL
    }

    /// Ask once for each write, which was first seen at `seen`.
    pub(super) fn is_wanted(&mut self, path: &str, seen: Instant) -> bool {
        let first = Burst { began: seen, files: 0, is_sent: true, count: 1 };
        let burst = self.bursts.entry(series_of(path)).or_insert(first);
        let pause = seen.saturating_duration_since(burst.began);
        if pause > BURST {
            let is_sent = pause >= PAUSE_MAX.min(PAUSE_STEP * burst.count)
                || self.last_share > Some(burst.began);
            *burst =
                Burst { began: seen, files: 0, is_sent, count: burst.count + u32::from(is_sent) };
        }
        burst.files += 1;
        burst.is_sent && burst.files <= BURST_FILES_MAX && !self.pointers.contains(path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of an hour's writes are sent.
    fn sent(seconds_apart: usize, is_with_shares: bool) -> usize {
        let (mut loose, start) = (Loose::default(), Instant::now());
        let is_sent = |second: &u64| {
            let now = start + Duration::from_secs(*second);
            loose.last_share = Some(now).filter(|_| is_with_shares);
            loose.is_wanted("state.json", now)
        };
        (0..3600).step_by(seconds_apart).filter(is_sent).count()
    }

    #[test]
    fn a_file_that_is_written_at_each_step_is_given_up_and_one_that_is_saved_is_not() {
        assert_eq!(sent(2, false), 21);
        assert_eq!(sent(2, true), 1800);
        assert_eq!(sent(60, false), 60);
    }
}
