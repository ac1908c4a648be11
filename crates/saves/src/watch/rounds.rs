//! Telling one save from the next in a folder that the job writes over, when no pause does.
//!
//! A file that is written a second time begins a new round. The folder holds one save only when
//! the present round has every file of the round before.

use std::collections::{BTreeMap, BTreeSet};

use tender_layouts::{Candidate, End, numbers_in};

use super::patience::has_shrunk;
use super::sighting::SeenFile;

#[derive(Default)]
pub(super) struct Rounds {
    /// Each file as it was last seen, and those that were unfinished then.
    seen: BTreeMap<String, SeenFile>,
    unfinished: BTreeSet<String>,
    /// By path, the times of the files of the last full round and of the present one.
    before: BTreeMap<String, i128>,
    present: BTreeMap<String, i128>,
    /// Set if the present round was begun by a file that came out of order, and not by a repeat.
    is_guess: bool,
}

impl Rounds {
    /// Records that these files are one save.
    pub(super) fn settle(&mut self, files: &[SeenFile]) {
        self.seen = files.iter().map(|file| (file.path.clone(), file.clone())).collect();
        self.is_guess = false;
    }

    pub(super) fn is_news(&self, file: &SeenFile) -> bool {
        self.seen.get(&file.path) != Some(file) || self.unfinished.contains(&file.path)
    }

    /// Takes the files that one look found changed, and where each ends. An open one's end is missing.
    pub(super) fn note(&mut self, mut changed: Vec<(&SeenFile, End)>) {
        changed.sort_by_key(|(file, _)| file.modified);
        let mut latest = None;
        for (file, end) in changed {
            let old = self.seen.insert(file.path.clone(), file.clone());
            let was_unfinished = self.unfinished.remove(&file.path);
            // Another machine's writer is out of sight, so a file that grows may be the same write.
            let has_grown = end == End::Unknown
                && old.is_some_and(|old| {
                    old.inode == file.inode && has_shrunk(old.size, Some(file.size))
                });
            // Ranks write side by side, in no order.
            let is_share = numbers_in(&file.path).any(|number| number.is_share())
                || Candidate::pattern_of(&file.path).is_none();
            let place = self.before.get(&file.path).copied().filter(|_| !is_share);
            if self.present.contains_key(&file.path) && !has_grown && !was_unfinished {
                let round = std::mem::take(&mut self.present);
                // After a wrong guess, two half rounds must not be taken for the habit.
                if !std::mem::take(&mut self.is_guess) || round.len() >= self.before.len() {
                    self.before = round;
                }
                latest = None;
            } else if let (Some(place), Some((later_place, time))) = (place, latest)
                && place < later_place
                && time < file.modified
            {
                // The write of this file that went with the others was missed.
                (self.is_guess, latest) = (true, None);
                self.present.clear();
            }
            self.present.insert(file.path.clone(), file.modified);
            if end == End::Missing {
                self.unfinished.insert(file.path.clone());
            } else {
                latest =
                    latest.max(self.before.get(&file.path).map(|place| (*place, file.modified)));
            }
        }
    }

    /// Whether the job has written the same files at least once before.
    pub(super) fn has_come_round(&self) -> bool {
        !self.before.is_empty() && self.before.keys().eq(self.present.keys())
    }

    /// A file that is left from an earlier save, and whether that is only a guess.
    pub(super) fn stale<'a>(&self, files: &'a [SeenFile]) -> Option<(&'a str, bool)> {
        let is_stale = |file: &&SeenFile| {
            self.before.contains_key(&file.path) && !self.present.contains_key(&file.path)
        };
        files.iter().find(is_stale).map(|file| (&*file.path, self.is_guess))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each look is the files that it finds new, with their times. Returns what is stale after each.
    fn stale_after(looks: &[&[(&str, i128)]]) -> Vec<Option<String>> {
        let (mut rounds, mut disk) = (Rounds::default(), BTreeMap::new());
        let look = |new: &&[(&str, i128)]| {
            let new = Vec::from_iter(new.iter().map(|&(path, modified)| SeenFile {
                path: path.into(),
                size: 9,
                inode: 1,
                modified,
            }));
            rounds.note(new.iter().map(|file| (file, End::Reached)).collect());
            disk.extend(new.into_iter().map(|file| (file.path.clone(), file)));
            rounds.stale(&Vec::from_iter(disk.values().cloned())).map(|(path, _)| path.into())
        };
        looks.iter().map(look).collect()
    }

    #[test]
    fn the_first_file_of_the_next_save_leaves_the_others_stale() {
        let stale = stale_after(&[&[("a", 1)], &[("b", 2), ("a", 3)], &[("b", 4)]]);
        assert_eq!(stale, [None, Some("b".into()), None]);
    }

    #[test]
    fn a_write_that_was_missed_shows_in_the_order() {
        let stale = stale_after(&[&[("a", 1), ("b", 2)], &[("b", 4), ("a", 5)], &[("b", 6)]]);
        assert_eq!(stale, [None, Some("b".into()), None]);
    }
}
