//! Which checkpoint a loose file, such as `state.json`, was saved with, when each node has its own disk.
//!
//! No node sees the whole of such a save, so only time can bind it: each copy of a loose file goes
//! with the checkpoint that was written nearest to it.

use std::collections::BTreeMap;

use crate::{QUIET, series_of};

const QUIET_NANOS: i128 = QUIET.as_nanos() as i128;

/// When the nodes wrote one checkpoint, in nanoseconds.
#[derive(Debug, Clone, Copy)]
pub struct Span {
    pub began: i128,
    pub ended: i128,
}

impl Span {
    fn distance(self, time: i128) -> i128 {
        (self.began - time).max(time - self.ended).max(0)
    }
}

/// A loose file as one node wrote it once.
pub struct LooseCopy<'a> {
    pub node: u32,
    pub path: &'a str,
    pub written: i128,
}

/// One attempt's checkpoints of one series, and its loose files. Both are oldest first, and are known by their places.
pub struct Timeline<'a> {
    pub checkpoints: Vec<Span>,
    pub copies: Vec<LooseCopy<'a>>,
}

impl Timeline<'_> {
    /// `None` for what the job wrote as it started, such as its settings.
    pub fn nearest_to(&self, copy: &LooseCopy<'_>) -> Option<usize> {
        let next = self.checkpoints.partition_point(|span| span.began <= copy.written);
        let distance = |at: &usize| self.checkpoints[*at].distance(copy.written);
        // The later of two wins a tie.
        let around = (next.saturating_sub(1)..self.checkpoints.len().min(next + 1)).rev();
        around.min_by_key(distance).filter(|at| next > 0 || distance(at) <= QUIET_NANOS)
    }

    /// The copies that go with a checkpoint: at most one of each node's path.
    pub fn copies_with(&self, checkpoint: usize) -> Vec<usize> {
        let distance = |at: usize| self.checkpoints[checkpoint].distance(self.copies[at].written);
        let is_near = |at: &usize| self.nearest_to(&self.copies[*at]) == Some(checkpoint);
        let mut near = Vec::from_iter((0..self.copies.len()).filter(is_near));
        near.sort_by_key(|&at| distance(at));
        let (mut least, mut chosen) = (BTreeMap::new(), BTreeMap::new());
        for at in near {
            let LooseCopy { node, path, .. } = self.copies[at];
            // A much later `state_200.json` is the start of a save that has no checkpoint yet.
            let least = *least.entry((node, series_of(path))).or_insert(distance(at));
            if distance(at) <= least + QUIET_NANOS {
                chosen.entry((node, path)).or_insert(at);
            }
        }
        chosen.into_values().collect()
    }

    /// The nodes that have yet to write for a checkpoint what they wrote for the one before. Each
    /// has a time: if its job lives quietly past that, the file is one that comes only sometimes.
    pub fn awaited(&self, checkpoint: usize) -> BTreeMap<u32, i128> {
        let Some(before) = checkpoint.checked_sub(1) else { return BTreeMap::new() };
        let (old, new) = (self.checkpoints[before], self.checkpoints[checkpoint]);
        let key = |at: usize| (self.copies[at].node, series_of(self.copies[at].path));
        let mut written = BTreeMap::<_, usize>::new();
        self.copies_with(checkpoint)
            .into_iter()
            .for_each(|at| *written.entry(key(at)).or_default() += 1);
        let mut awaited = BTreeMap::<_, i128>::new();
        for at in self.copies_with(before) {
            let copy = &self.copies[at];
            if let Some(count) = written.get_mut(&key(at)).filter(|count| **count > 0) {
                *count -= 1;
            } else if before > 0 || copy.written >= old.began {
                let until = new.ended + QUIET_NANOS + 2 * (copy.written - old.ended).max(0);
                awaited.entry(copy.node).and_modify(|own| *own = until.max(*own)).or_insert(until);
            }
        }
        awaited
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: i128 = 1_000_000_000;

    /// Each checkpoint takes 10 s, from a second that is given. All the copies are node 1's.
    fn timeline<'a>(checkpoints: &[i128], copies: &[(&'a str, i128)]) -> Timeline<'a> {
        let span = |second: &i128| Span { began: second * SECOND, ended: (second + 10) * SECOND };
        let copy = |&(path, second): &(&'a str, i128)| LooseCopy {
            node: 1,
            path,
            written: second * SECOND,
        };
        Timeline {
            checkpoints: checkpoints.iter().map(span).collect(),
            copies: copies.iter().map(copy).collect(),
        }
    }

    #[test]
    fn a_file_goes_with_the_nearest_checkpoint_whether_it_comes_before_or_after() {
        let after =
            timeline(&[100, 200], &[("config.json", 0), ("state.json", 130), ("state.json", 230)]);
        assert_eq!([after.copies_with(0), after.copies_with(1)], [[1], [2]]);
        let before = timeline(&[100, 200], &[("state.json", 99), ("state.json", 199)]);
        assert_eq!([before.copies_with(0), before.copies_with(1)], [[0], [1]]);
    }

    #[test]
    fn the_start_of_a_save_that_was_cut_short_is_left_out() {
        for [old, new] in [["state.json"; 2], ["state_1.json", "state_2.json"]] {
            assert_eq!(timeline(&[100], &[(old, 99), (new, 199)]).copies_with(0), [0]);
        }
    }

    #[test]
    fn a_checkpoint_waits_for_each_file_that_the_one_before_had() {
        let copies =
            [("rng_0.json", 115), ("rng_1.json", 115), ("rng_0.json", 215), ("rng_1.json", 215)];
        assert_eq!(timeline(&[100, 200], &copies[..3]).awaited(1), [(1, 221 * SECOND)].into());
        assert!(timeline(&[100, 200], &copies).awaited(1).is_empty());
        assert!(timeline(&[100, 200], &[("config.json", 99)]).awaited(1).is_empty());
    }
}
