//! Which checkpoint a loose file, such as `state.json`, was saved with, when each node has its own disk.
//!
//! No node sees the whole of such a save, so only order and time can bind it. A copy of a loose
//! file *follows* the checkpoint before it, unless it is much nearer to the next, which it then *leads*.

use std::collections::{BTreeMap, BTreeSet};

use crate::numbering::series_of;
use crate::watch::job::{LONG_QUIET, QUIET};

const QUIET_NANOS: i128 = QUIET.as_nanos() as i128;
/// How many times nearer is "much nearer".
pub(crate) const NEARER: i128 = 4;

/// When the nodes wrote one checkpoint, in nanoseconds.
#[derive(Debug, Clone, Copy)]
pub struct WriteSpan {
    pub began: i128,
    pub ended: i128,
}

/// A loose file as one node wrote it once, or its removal.
pub struct LooseCopy<'a> {
    pub node: u32,
    pub path: &'a str,
    pub written: i128,
    pub is_removal: bool,
}

/// A node, and a series of its loose files.
type NodeSeries = (u32, String);

/// The loose files that went with one checkpoint: for each series, how long after the checkpoint's
/// end each file came.
#[derive(Debug, Clone, Default)]
pub struct UsualLooseFiles(BTreeMap<NodeSeries, Vec<i128>>);

impl UsualLooseFiles {
    pub fn note(&mut self, node: u32, path: &str, lag: i128) {
        self.0.entry((node, series_of(path))).or_default().push(lag);
    }
}

/// One attempt's checkpoints of one series, and its loose files. Both are referred to by index.
pub struct SaveTimeline<'a> {
    checkpoints: Vec<WriteSpan>,
    copies: Vec<LooseCopy<'a>>,
    /// For each checkpoint, the copies that lead or follow it, oldest first.
    rounds: Vec<Vec<usize>>,
    /// The loose files of the save that the attempt resumed from.
    inherited: UsualLooseFiles,
}

impl<'a> SaveTimeline<'a> {
    /// Builds the timeline. `checkpoints` and `copies` must both be oldest first.
    pub fn new(
        checkpoints: Vec<WriteSpan>,
        copies: Vec<LooseCopy<'a>>,
        inherited: UsualLooseFiles,
    ) -> Self {
        let (mut rounds, mut seen) = (vec![Vec::new(); checkpoints.len()], BTreeSet::new());
        for (at, copy) in copies.iter().enumerate() {
            let next = checkpoints.partition_point(|span| span.began <= copy.written);
            let lead = checkpoints.get(next).map(|span| span.began - copy.written);
            let key = (copy.node, series_of(copy.path));
            let round = match (next.checked_sub(1), lead) {
                // What the job wrote as it started, such as its settings, is no part of a save.
                (None, lead) => Some(next).filter(|_| lead.is_some_and(|lead| lead <= QUIET_NANOS)),
                (Some(last), Some(lead))
                    if lead * NEARER < copy.written - checkpoints[last].ended
                        && (lead <= QUIET_NANOS || seen.contains(&(last, key.clone()))) =>
                {
                    Some(next)
                }
                (last, _) => last,
            };
            if let Some(round) = round {
                rounds[round].push(at);
                seen.insert((round, key));
            }
        }
        Self { checkpoints, copies, rounds, inherited }
    }

    pub fn checkpoints(&self) -> &[WriteSpan] {
        &self.checkpoints
    }

    /// The copies that lead or follow a checkpoint, or a later one.
    pub fn copies_from(&self, checkpoint: usize) -> BTreeSet<usize> {
        self.rounds.iter().skip(checkpoint).flatten().copied().collect()
    }

    fn key(&self, copy: usize) -> NodeSeries {
        (self.copies[copy].node, series_of(self.copies[copy].path))
    }

    /// The last copy of each node's path that goes with a checkpoint.
    pub fn copies_with(&self, checkpoint: usize) -> Vec<usize> {
        // After the newest checkpoint, what comes later than usual is the start of a save with no
        // checkpoint yet.
        let mut reach = BTreeMap::new();
        if checkpoint + 1 == self.checkpoints.len() {
            let lags = self.usual(checkpoint.checked_sub(1)).0.into_iter();
            reach.extend(lags.map(|(key, lags)| (key, lags.into_iter().fold(0, i128::max) * 2)));
        }
        let (span, mut chosen, mut keys) =
            (self.checkpoints[checkpoint], BTreeMap::new(), BTreeSet::new());
        for &at in &self.rounds[checkpoint] {
            let LooseCopy { node, path, written, is_removal } = self.copies[at];
            let (key, lag) = (self.key(at), written - span.ended);
            let is_first = keys.insert(key.clone());
            if checkpoint + 1 == self.checkpoints.len() && !is_removal {
                let own = (span.began - written).max(0) * NEARER + lag.max(0) * 2;
                let reach = reach.entry(key).or_insert(own);
                if !is_first && lag > *reach + QUIET_NANOS {
                    continue;
                }
            }
            chosen.insert((node, path), at);
        }
        chosen.into_values().collect()
    }

    /// The loose files that went with a checkpoint or, for `None`, with the save before the first.
    fn usual(&self, checkpoint: Option<usize>) -> UsualLooseFiles {
        let Some(checkpoint) = checkpoint else { return self.inherited.clone() };
        let mut usual = UsualLooseFiles::default();
        for copy in self.copies_with(checkpoint).into_iter().map(|at| &self.copies[at]) {
            if !copy.is_removal {
                usual.note(copy.node, copy.path, copy.written - self.checkpoints[checkpoint].ended);
            }
        }
        usual
    }

    /// The nodes that have yet to write for a checkpoint what they wrote for the two before. Each
    /// has a time: if its job lives quietly past that, the file is one that comes only sometimes.
    pub fn awaited(&self, checkpoint: usize) -> BTreeMap<u32, i128> {
        let (span, own) = (self.checkpoints[checkpoint], self.copies_with(checkpoint));
        let older = checkpoint.checked_sub(2).map(|older| self.usual(Some(older)).0);
        let mut awaited = BTreeMap::<_, i128>::new();
        for (key, lags) in self.usual(checkpoint.checked_sub(1)).0 {
            let lag = lags.iter().copied().fold(0, i128::max);
            // One earlier save is weak evidence, so no checkpoint waits long because of it.
            let is_usual = older
                .as_ref()
                .map_or(lag <= LONG_QUIET.as_nanos() as i128, |older| older.contains_key(&key));
            // A file that usually comes well after the checkpoint may also be written before it.
            let is_due = |at: &&usize| {
                let LooseCopy { written, is_removal, .. } = self.copies[**at];
                self.key(**at) == key && (lag < QUIET_NANOS / 2 || written >= span.began || is_removal)
                    // Deleting an earlier numbered file does not count as writing the next.
                    && !(is_removal && key.1.contains('#'))
            };
            if is_usual && own.iter().filter(is_due).count() < lags.len() {
                let until = awaited.entry(key.0).or_default();
                *until = (span.ended + QUIET_NANOS + 2 * lag).max(*until);
            }
        }
        awaited
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: i128 = 1_000_000_000;
    const STATE: &str = "state.json";

    /// A timeline whose checkpoints each take 10 s from the given second. All the copies are node
    /// 1's, and `-` marks a removal.
    fn timeline<'a>(checkpoints: &[i128], copies: &[(&'a str, i128)]) -> SaveTimeline<'a> {
        let span =
            |second: &i128| WriteSpan { began: second * SECOND, ended: (second + 10) * SECOND };
        let copy = |&(path, second): &(&'a str, i128)| LooseCopy {
            node: 1,
            path: path.trim_start_matches('-'),
            written: second * SECOND,
            is_removal: path.starts_with('-'),
        };
        let copies = copies.iter().map(copy).collect();
        SaveTimeline::new(
            checkpoints.iter().map(span).collect(),
            copies,
            UsualLooseFiles::default(),
        )
    }

    fn bound(copies: &[(&str, i128)]) -> [Vec<usize>; 2] {
        let timeline = timeline(&[100, 200], copies);
        [0, 1].map(|at| timeline.copies_with(at))
    }

    #[test]
    fn a_file_goes_with_its_checkpoint_whether_it_comes_before_or_long_after() {
        assert_eq!(bound(&[(STATE, 99), (STATE, 199)]), [[0], [1]]);
        assert_eq!(bound(&[("config.json", 0), (STATE, 130), (STATE, 230)]), [[1], [2]]);
        assert_eq!(bound(&[(STATE, 195), (STATE, 295)]), [[0], [1]]);
    }

    #[test]
    fn the_last_word_on_a_file_counts() {
        assert_eq!(bound(&[(STATE, 99), (STATE, 140), (STATE, 199), (STATE, 240)]), [[1], [3]]);
        assert_eq!(bound(&[(STATE, 111), ("STOP", 199), ("-STOP", 260)]), [[0], [2]]);
    }

    #[test]
    fn the_start_of_a_save_that_was_cut_short_is_left_out() {
        for [old, new] in [[STATE; 2], ["state_1.json", "state_2.json"]] {
            assert_eq!(timeline(&[100], &[(old, 99), (new, 199)]).copies_with(0), [0]);
        }
        assert_eq!(bound(&[(STATE, 99), (STATE, 199), (STATE, 299)]), [[0], [1]]);
    }

    #[test]
    fn a_checkpoint_waits_for_each_file_that_those_before_had() {
        let copies =
            [("rng_0.json", 115), ("rng_1.json", 115), ("rng_0.json", 215), ("rng_1.json", 215)];
        assert_eq!(timeline(&[100, 200], &copies[..3]).awaited(1), [(1, 221 * SECOND)].into());
        assert!(timeline(&[100, 200], &copies).awaited(1).is_empty());
        assert!(timeline(&[100, 200], &[("notes.json", 150)]).awaited(1).is_empty());
        assert!(timeline(&[100, 200], &[("STOP", 111), ("-STOP", 211)]).awaited(1).is_empty());
        assert!(timeline(&[100, 200, 300], &copies[2..]).awaited(2).is_empty());
    }

    #[test]
    fn an_attempts_first_checkpoint_waits_for_what_it_resumed_from() {
        let mut first = timeline(&[100], &[]);
        first.inherited.note(1, STATE, 0);
        assert_eq!(first.awaited(0), [(1, 111 * SECOND)].into());
    }
}
