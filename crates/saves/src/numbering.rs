//! What the numbers in checkpoints' paths mean: which count saves, and which tell things apart.
//!
//! A number counts saves only on evidence: a word such as `step` before it, a layout, a step inside
//! the files that rises with it, or the job's own deleting of the oldest.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;

use tender_layouts::{
    Candidate, Form, is_dated, name_of, numbers_its_saves, occasion_of, parent_of, training_folder,
    words,
};

/// How many writes a learner remembers: enough for one save's files that differ only by a number.
const RECENT_MAX: usize = 1024;
/// A number that rises with the step inside counts saves once both have risen evenly this many times
/// in a row, or unevenly that many. Three folds' best epochs rise by chance one time in six.
const EVEN_RISES_MIN: usize = 2;
const RISES_MIN: usize = 5;

/// What a job has shown about one series. Bit 0 of a mask is the first number that may move.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Numbering {
    pub counting: u64,
    /// The mask of numbers that tell separate things apart. It wins over `counting`.
    pub separating: u64,
    /// The strand that the series continues, if its folder is a new launch's.
    pub continues: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Sort {
    Progress,
    Score,
    /// A number in the name of a folder above the checkpoint.
    Folder,
    Bare,
}

#[derive(Debug, Clone)]
struct Slot {
    at: Range<usize>,
    value: u64,
    sort: Sort,
}

/// A checkpoint's path, and the numbers in it that may move.
#[derive(Debug, Clone)]
pub(crate) struct Numbers {
    pub(crate) path: String,
    slots: Vec<Slot>,
    /// The length of the start of the path that names its trial.
    trial: usize,
}

impl Numbers {
    pub(crate) fn of(candidate: &Candidate) -> Self {
        let (path, mut slots) = (&candidate.path, Vec::<Slot>::new());
        for number in candidate.moving_numbers().take(u64::BITS as usize) {
            let whole_part = slots.last().filter(|last| &path[last.at.end..number.at.start] == ".");
            let sort = match whole_part {
                Some(whole) if whole.sort == Sort::Score => Sort::Score,
                _ if number.is_progress() => Sort::Progress,
                _ if number.at.start < candidate.parent().len() => Sort::Folder,
                _ if number.is_score() => Sort::Score,
                _ => Sort::Bare,
            };
            let value = path[number.at.clone()].parse().unwrap_or(u64::MAX);
            slots.push(Slot { at: number.at, value, sort });
        }
        Self { path: path.clone(), slots, trial: training_folder(path).len() }
    }

    /// A key for the checkpoints whose numbers mean the same as this one's. Each trial has its own,
    /// unless the trial's number is the last in the path, and so may be a step after all.
    pub(crate) fn family(&self) -> String {
        let own = self.mask(|_, slot| slot.at.start >= self.trial);
        self.blanking(if own == 0 { u64::MAX } else { own })
    }

    fn mask(&self, is_it: impl Fn(usize, &Slot) -> bool) -> u64 {
        let chosen = self.slots.iter().enumerate().filter(|(at, slot)| is_it(*at, slot));
        chosen.fold(0, |mask, (at, _)| mask | 1 << at)
    }

    fn of_sort(&self, sort: Sort) -> u64 {
        self.mask(|_, slot| slot.sort == sort)
    }

    fn differing_from(&self, other: &Self) -> u64 {
        self.mask(|at, slot| other.slots.get(at).is_none_or(|other| other.value != slot.value))
    }

    fn values(&self, mask: u64) -> impl Iterator<Item = u64> {
        let chosen = self.slots.iter().enumerate().filter(move |(at, _)| mask >> at & 1 == 1);
        chosen.map(|(_, slot)| slot.value)
    }

    pub(crate) fn has(&self, value: u64) -> bool {
        self.slots.iter().any(|slot| slot.value == value)
    }

    /// The last number that is worded as progress, or else the last that is no score.
    pub(crate) fn count(&self) -> Option<u64> {
        self.progress().last().or(self.values(self.of_sort(Sort::Bare)).last())
    }

    /// The numbers that are worded as progress.
    pub(crate) fn progress(&self) -> impl Iterator<Item = u64> {
        self.values(self.of_sort(Sort::Progress))
    }

    fn blanking(&self, mask: u64) -> String {
        let (mut text, mut done) = (String::with_capacity(self.path.len()), 0);
        for (_, slot) in self.slots.iter().enumerate().filter(|(at, _)| mask >> at & 1 == 1) {
            text.extend([&self.path[done..slot.at.start], "#"]);
            done = slot.at.end;
        }
        text + &self.path[done..]
    }

    /// A `[[layout]]` pattern that matches both paths, with `{step}` for the first number that
    /// differs.
    pub(crate) fn pattern(&self, other: &Self) -> Option<String> {
        let differing = self.differing_from(other);
        let pattern = self.blanking(differing).replacen('#', "{step}", 1).replace('#', "*");
        Some(pattern).filter(|_| differing != 0)
    }

    /// The key that a checkpoint shares with those of its trial that it may supersede: only known
    /// parts are told apart.
    pub(crate) fn key(&self, numbering: &Numbering) -> String {
        let has_progress = self.of_sort(Sort::Progress) != 0;
        let settings = if has_progress { self.of_sort(Sort::Folder) } else { 0 };
        let own = self.mask(|_, slot| slot.at.start >= self.trial);
        let blanked = self.blanking(own & !(numbering.separating | settings));
        let (trial, rest) = blanked.split_at(self.trial);
        if trial.is_empty() { blanked } else { format!("{}#{rest}", shape_of(trial)) }
    }

    /// The strand's name: what a checkpoint shares with those that it is shown to supersede.
    pub(crate) fn strand(&self, numbering: &Numbering, layout: &str, step: Option<u64>) -> String {
        let mut moving =
            (self.of_sort(Sort::Progress) | numbering.counting) & !numbering.separating;
        if moving == 0 && numbers_its_saves(layout) {
            let named = self.mask(|_, slot| slot.sort != Sort::Folder);
            let stepped = self.mask(|_, slot| Some(slot.value) == step);
            moving = if named != 0 { named } else { stepped };
        }
        self.blanking(if moving == 0 { 0 } else { moving | self.of_sort(Sort::Score) })
    }
}

/// One write of a series.
#[derive(Debug, Clone)]
pub(crate) struct Recent {
    pub(crate) numbers: Numbers,
    pub(crate) time: i128,
    pub(crate) inner_step: Option<u64>,
    pub(crate) inner_epoch: Option<u64>,
}

/// Learns one series' [`Numbering`] from its writes, in order.
#[derive(Default)]
pub(crate) struct Learner {
    pub(crate) numbering: Numbering,
    pub(crate) recent: VecDeque<Recent>,
    /// By how much the number and the step have risen at each of the last writes.
    rises: Vec<(u64, u64)>,
    last_risen: String,
    /// How many of the oldest checkpoints the job has deleted, in order.
    rotated: usize,
    /// The checkpoint that was deleted last, if it had no successor yet.
    deleted: Option<Numbers>,
}

impl Learner {
    /// Learns from a write. If the step inside is not known yet, call this again for the same write
    /// once it is.
    pub(crate) fn note(&mut self, new: Recent, is_new_write: bool) {
        let same = self.recent.iter().rposition(|old| old.numbers.path == new.numbers.path);
        let at = match same.filter(|_| !is_new_write) {
            Some(at) => {
                self.recent[at] = new;
                at
            }
            None => {
                if self.recent.len() == RECENT_MAX {
                    self.recent.pop_front();
                    self.rotated = self.rotated.saturating_sub(1);
                }
                self.recent.push_back(new);
                self.recent.len() - 1
            }
        };
        if let Some(deleted) = self.deleted.take() {
            self.note_rotation(&deleted, at);
        }
        if at > 0 {
            self.compare(at);
            self.find_return(at);
        }
    }

    /// Records that the job has deleted a checkpoint.
    pub(crate) fn forget(&mut self, path: &str) {
        let Some(oldest) = self.recent.get(self.rotated).filter(|old| old.numbers.path == path)
        else {
            return;
        };
        let deleted = oldest.numbers.clone();
        self.rotated += 1;
        if self.rotated < self.recent.len() {
            self.note_rotation(&deleted, self.rotated);
        } else {
            self.deleted = Some(deleted);
        }
    }

    fn note_rotation(&mut self, deleted: &Numbers, successor: usize) {
        let moved = self.recent[successor].numbers.differing_from(deleted);
        let folders = deleted.of_sort(Sort::Folder);
        // A sweep may delete a bad trial's folder, and a launch the folder of the one before.
        let is_folders_turn = self.rotated > 1 && deleted.of_sort(Sort::Progress) == 0;
        if moved & folders == 0 || is_folders_turn {
            self.numbering.counting |= moved;
        }
    }

    /// Compares a write with the one before it, to learn what their numbers mean.
    fn compare(&mut self, at: usize) {
        let (old, new) = (&self.recent[at - 1], &self.recent[at]);
        let (numbers, known) = (&new.numbers, &mut self.numbering);
        let (bare, folders) = (numbers.of_sort(Sort::Bare), numbers.of_sort(Sort::Folder));
        let moved = numbers.differing_from(&old.numbers);
        let steps = old.inner_step.zip(new.inner_step);
        if numbers.of_sort(Sort::Progress) != 0 {
            if numbers.progress().eq(old.numbers.progress()) {
                // Two paths that differ by their time of day are two saves, and not the parts of
                // one.
                if steps.is_none_or(|(old, new)| old == new) && !is_dated(name_of(&numbers.path)) {
                    known.separating |= moved & bare & !known.counting;
                }
            } else if numbers.progress().gt(old.numbers.progress()) && moved & known.separating == 0
            {
                known.separating |= bare & !moved & !known.counting;
                known.counting |= bare & moved;
                if is_next_model(old, new, moved) {
                    known.separating |= moved;
                }
            }
            return;
        }
        let Some((old_step, step)) = steps.filter(|_| moved & known.separating == 0) else {
            return;
        };
        let unworded = moved & (bare | folders);
        if step == old_step {
            known.separating |= unworded & !known.counting;
        } else if moved == 0 {
            known.separating |= (bare | folders) & !known.counting;
        } else if step > old_step && numbers.values(unworded).gt(old.numbers.values(unworded)) {
            let pairs = Vec::from_iter(old.numbers.values(unworded).zip(numbers.values(unworded)));
            let is_the_step = pairs.iter().any(|&(old, new)| {
                old.abs_diff(old_step) <= 1 && new.wrapping_sub(old) == step - old_step
            });
            // The same write is compared again whenever it changes.
            self.rises.truncate(self.rises.len() - usize::from(self.last_risen == numbers.path));
            self.rises.push((pairs[0].1.wrapping_sub(pairs[0].0), step - old_step));
            self.last_risen.clone_from(&numbers.path);
            let even = self.rises.iter().rev().take_while(|rise| Some(*rise) == self.rises.last());
            // Numbered folders are more often trials, so their numbers must also be in proportion
            // to the step.
            let may_count = unworded & folders == 0 || is_in_proportion(pairs[0], (old_step, step));
            let is_steady = even.count() >= EVEN_RISES_MIN && may_count
                || self.rises.len() >= RISES_MIN && unworded & folders == 0;
            if is_the_step || is_steady && occasion_of(&numbers.path).is_none() {
                known.counting |= moved;
                self.rises.drain(..self.rises.len().saturating_sub(RISES_MIN));
            }
        } else {
            (self.rises, self.last_risen) = Default::default();
        }
    }

    /// Finds a number that goes 0, 1, 0 while all else stands still: it numbers the parts of each
    /// save.
    fn find_return(&mut self, at: usize) {
        let (last, new) = (&self.recent[at - 1], &self.recent[at]);
        let unworded = new.numbers.of_sort(Sort::Bare) | new.numbers.of_sort(Sort::Folder);
        let open = unworded & !self.numbering.separating & !self.numbering.counting;
        let moved = new.numbers.differing_from(&last.numbers) & open;
        for bit in (0..u64::BITS).map(|at| 1 << at).filter(|bit| moved & bit != 0) {
            let is_same_save = |old: &&Recent| {
                old.numbers.differing_from(&last.numbers) & !bit == 0
                    && old.inner_step == last.inner_step
            };
            let mut same_save = self.recent.range(..at).rev().take_while(is_same_save);
            if same_save.any(|old| old.numbers.values(bit).eq(new.numbers.values(bit))) {
                self.numbering.separating |= bit;
            }
        }
    }
}

/// Whether the steps inside show that `checkpoint_0.pt` and `checkpoint_1.pt` are two folds, trials
/// or members of an ensemble. Two early saves of one model may hold the same epoch.
fn is_next_model(old: &Recent, new: &Recent, moved: u64) -> bool {
    let is_unsure = |at: usize, slot: &Slot| {
        let word = words(&new.numbers.path[..slot.at.start]).last().unwrap_or_default();
        moved >> at & 1 == 1 && ["checkpoint", "chkpt", "ckpt"].contains(&&*word)
    };
    let counts = [old, new].map(|own| Vec::from_iter(own.numbers.values(moved))).concat();
    let (&[first, second], Some((old_step, step))) =
        (&counts[..], old.inner_step.zip(new.inner_step))
    else {
        return false;
    };
    new.numbers.mask(is_unsure) == moved
        && first.checked_add(1) == Some(second)
        && new.inner_epoch <= old.inner_epoch
        && (step < old_step || step == old_step && step > 2 && first <= 1)
}

/// Whether two numbers count, from 0 or from 1, the saves or epochs that these steps are.
fn is_in_proportion((old, new): (u64, u64), (old_step, step): (u64, u64)) -> bool {
    let [old, new, old_step, step] = [old, new, old_step, step].map(u128::from);
    [0, 1].iter().any(|first| (old + first) * step == (new + first) * old_step)
}

/// A path without its digits, which the checkpoints of every launch and trial share.
pub fn shape_of(path: &str) -> String {
    path.chars().filter(|c| !c.is_ascii_digit()).collect()
}

/// What a file shares with those that differ from it only by their numbers. Each trial of a sweep has its own.
pub fn series_of(file: &str) -> String {
    let (trial, rest) = file.split_at(training_folder(file).len());
    format!("{trial}{}", Candidate { path: rest.into(), form: Form::File }.series())
}

/// Whether a checkpoint is at an earlier step than one that it would supersede. A count that starts
/// again with each epoch is not, and nor is the first step of another size or trial.
pub fn goes_back((old, old_step): (&Candidate, u64), (new, step): (&Candidate, u64)) -> bool {
    let (old, new) = (Numbers::of(old), Numbers::of(new));
    let moved = new.differing_from(&old);
    let is_the_step = |numbers: &Numbers, step: u64| numbers.values(moved).eq([step]);
    let is_same_thing = moved & (new.of_sort(Sort::Bare) | new.of_sort(Sort::Folder)) == 0
        || is_the_step(&old, old_step) && is_the_step(&new, step);
    step < old_step && is_same_thing && !new.progress().gt(old.progress())
}

/// Whether two checkpoints differ only in the numbers, dates or ids of their folders, and those are
/// no sweep's settings. That is enough to pass on the run's name, and no evidence for a rule.
pub fn is_next_launch(old: &str, new: &str) -> bool {
    let [old_folders, new_folders] =
        [old, new].map(|path| Vec::from_iter(parent_of(path).split('/')));
    let is_alike = |(old, new): (&&str, &&str)| {
        old == new
            || !is_setting(new)
                && (shape_of(old) == shape_of(new) || is_stamp(old) && is_stamp(new))
    };
    shape_of(name_of(old)) == shape_of(name_of(new))
        && old_folders != new_folders
        && old_folders.len() == new_folders.len()
        && old_folders.iter().zip(&new_folders).all(is_alike)
}

/// A folder that is named for a time, or is an id such as `ab3kx9zq`.
fn is_stamp(folder: &str) -> bool {
    let runs = folder.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    let is_id = folder.len() >= 8
        && folder.bytes().all(|byte| byte.is_ascii_alphanumeric())
        && runs.count() >= 4;
    is_id || folder.bytes().filter(u8::is_ascii_digit).count() >= 6
}

fn is_setting(folder: &str) -> bool {
    const SETTINGS: [&str; 11] =
        ["bs", "client", "fold", "lr", "rank", "seed", "size", "stage", "task", "trial", "wd"];
    words(folder).any(|word| SETTINGS.contains(&&*word))
}

/// The strands that earlier attempts stored, which a new launch's folder may continue.
#[derive(Default)]
pub(crate) struct Launches {
    /// Each strand's newest checkpoint and its step, oldest first.
    earlier: Vec<(String, Candidate, Option<u64>)>,
    /// The strand that each series continues, if any, by series and folder.
    continued: BTreeMap<(String, String), Option<String>>,
    /// The strands that this launch has continued. Any more folders that it makes are a sweep's.
    taken: BTreeSet<String>,
}

impl Launches {
    pub(crate) fn add(
        &mut self,
        strand: &str,
        newest: Candidate,
        step: Option<u64>,
        is_heir: bool,
    ) {
        let place = (newest.series(), newest.parent().into());
        self.continued.insert(place, is_heir.then(|| strand.into()));
        self.earlier.push((strand.into(), newest, step));
    }

    /// The strand that a checkpoint continues: one whose steps it goes on from, in a folder that
    /// differs only by a date or a version. A folder's first checkpoint settles it.
    pub(crate) fn continued_by(&mut self, new: &Candidate, step: Option<u64>) -> Option<String> {
        if self.earlier.is_empty() || occasion_of(&new.path).is_some() {
            return None;
        }
        let is_like = |(_, old, _): &&(String, Candidate, Option<u64>)| {
            let mut folders = old.parent().split('/').zip(new.parent().split('/'));
            let name =
                |one: &Candidate| Candidate { path: one.name().into(), form: one.form }.series();
            old.parent() != new.parent()
                && shape_of(old.parent()) == shape_of(new.parent())
                && name(old) == name(new)
                && folders.all(|(old, new)| old == new || is_launch(new))
        };
        let place = (new.series(), new.parent().into());
        let newest = self.earlier.iter().rfind(is_like).filter(|(strand, _, old_step)| {
            old_step.zip(step).is_some_and(|(old, new)| old < new) && !self.taken.contains(strand)
        });
        let found = || {
            newest
                .map(|(strand, ..)| strand.clone())
                .inspect(|strand| _ = self.taken.insert(strand.clone()))
        };
        self.continued.entry(place).or_insert_with(found).clone()
    }
}

/// Whether a folder is named for a launch, like `v1-20260302-091500`, `2026-03-02` and `version_3`.
/// A sweep's `lr0.001` and `3` are not.
fn is_launch(folder: &str) -> bool {
    const WORDS: [&str; 6] = ["attempt", "job", "launch", "restart", "v", "version"];
    let is_dated = folder.bytes().filter(u8::is_ascii_digit).count() >= 6;
    let words = Vec::from_iter(words(folder));
    let is_worded = words.len() == 1 && WORDS.contains(&&*words[0]);
    is_worded || is_dated && !is_setting(folder)
}

#[cfg(test)]
mod tests {

    use super::*;

    fn file(path: &str) -> Candidate {
        Candidate { path: path.into(), form: Form::File }
    }

    /// How many strands these writes make. A path that starts with `-` is a delete.
    fn strands(writes: &[(&str, Option<u64>)]) -> usize {
        let mut learner = Learner::default();
        for &(path, inner_step) in writes {
            match path.strip_prefix('-') {
                Some(path) => learner.forget(path),
                None => learner.note(
                    Recent {
                        numbers: Numbers::of(&file(path)),
                        time: 0,
                        inner_step,
                        inner_epoch: None,
                    },
                    true,
                ),
            }
        }
        let strand = |old: &Recent| old.numbers.strand(&learner.numbering, "torch-save", None);
        BTreeSet::from_iter(learner.recent.iter().map(strand)).len()
    }

    fn stepped(writes: &[(&str, u64)]) -> usize {
        strands(&Vec::from_iter(writes.iter().map(|(path, step)| (*path, Some(*step)))))
    }

    fn bare(paths: &[&str]) -> usize {
        strands(&Vec::from_iter(paths.iter().map(|path| (*path, None))))
    }

    #[test]
    fn a_number_counts_saves_on_evidence() {
        assert_eq!(bare(&["ckpt_1.pt", "ckpt_2.pt"]), 1);
        assert_eq!(bare(&["epoch1_loss0.9.pt", "epoch2_loss0.7.pt"]), 1);
        assert_eq!(bare(&["ckpt_1_0.95.pt", "ckpt_2_0.97.pt"]), 1);
        assert_eq!(bare(&["net_5.pt", "net_9.pt", "-net_5.pt"]), 1);
        assert_eq!(bare(&["net_5.pt", "-net_5.pt", "net_9.pt"]), 1);
        assert_eq!(stepped(&[("net_1.pt", 500), ("net_2.pt", 1000), ("net_3.pt", 1500)]), 1);
        assert_eq!(strands(&[("100/a.pt", Some(100)), ("200/a.pt", Some(200))]), 1);
    }

    #[test]
    fn trials_sizes_and_results_are_separate() {
        assert_eq!(bare(&["net_64.pt", "net_128.pt"]), 2);
        assert_eq!(stepped(&[("net_64.pt", 1000), ("net_128.pt", 2000), ("net_256.pt", 3000)]), 3);
        assert_eq!(stepped(&[("net_0.pt", 7), ("net_1.pt", 12), ("net_2.pt", 19)]), 3);
        assert_eq!(stepped(&[("best_0.pt", 10), ("best_1.pt", 20), ("best_2.pt", 30)]), 3);
        assert_eq!(bare(&["net64_step1.pt", "net64_step2.pt", "net128_step3.pt"]), 2);
        assert_eq!(bare(&["lr1/ckpt_1.pt", "lr2/ckpt_2.pt"]), 2);
        assert_eq!(strands(&[("0/a.pt", Some(5)), ("1/a.pt", Some(7)), ("2/a.pt", Some(9))]), 3);
        assert_eq!(strands(&[("0/a.pt", Some(1)), ("0/a.pt", Some(5)), ("1/a.pt", Some(10))]), 2);
    }

    #[test]
    fn only_a_dated_folder_whose_steps_go_on_continues_a_strand() {
        let continues = |old: &str, new: &str, step| {
            let mut launches = Launches::default();
            launches.add("old", file(old), Some(20), false);
            launches.continued_by(&file(new), Some(step)).is_some()
        };
        assert!(continues("v0-20260301/ckpt_20.pt", "v1-20260302/ckpt_30.pt", 30));
        assert!(!continues("v0-20260301/ckpt_20.pt", "v1-20260302/ckpt_10.pt", 10));
        assert!(!continues("20260301/0/ckpt.pt", "20260302/1/ckpt.pt", 30));
        assert!(!continues("lr0.000001/ckpt.pt", "lr0.000002/ckpt.pt", 30));
        assert!(!continues("20260301/best.pt", "20260302/best.pt", 30));
    }

    #[test]
    fn only_one_of_a_launchs_folders_continues_a_strand() {
        let mut launches = Launches::default();
        launches.add("old", file("20260301/ckpt.pt"), Some(20), false);
        let paths = ["20260302/ckpt.pt", "20260303/ckpt.pt", "20260302/ckpt.pt"];
        let continued = paths.map(|path| launches.continued_by(&file(path), Some(30)).is_some());
        assert_eq!(continued, [true, false, true]);
    }
}
