//! Whether one checkpoint is finished, where its framework's marker does not settle that.
//!
//! The best witness is the checkpoint before it: a script writes the same files each time.

use std::collections::BTreeMap;
use std::time::Duration;

use tender_layouts::{
    COUNTER_BYTES, Candidate, Certainty, is_by_product, is_note, is_result, is_temporary,
};

use super::job::{Ending, LONG_QUIET, QUIET};

/// What one checkpoint's save wrote.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Habit {
    /// For each file name without its steps: how many files had it, and the size of the smallest.
    names: BTreeMap<String, (usize, u64)>,
    /// How many files the save had of the kinds that each rank writes.
    shares: usize,
}

impl Habit {
    /// Builds a habit from each file's path and size.
    pub fn of(files: impl Iterator<Item = (impl AsRef<str>, u64)>) -> Self {
        let mut habit = Self::default();
        for (file, size) in files {
            let file = file.as_ref();
            if is_by_product(file) || is_temporary(file) {
                continue;
            }
            match Candidate::pattern_of(file) {
                Some(name) => {
                    let (count, least) = habit.names.entry(name).or_insert((0, size));
                    (*count, *least) = (*count + 1, size.min(*least));
                }
                None => habit.shares += 1,
            }
        }
        habit
    }

    /// The file names that `before` had, and this save has none or fewer of.
    pub fn lacks<'a>(&'a self, before: &'a Self) -> impl Iterator<Item = &'a String> {
        let is_lacking = |(name, (count, _)): &(&String, &(usize, u64))| {
            self.names.get(*name).is_none_or(|(own, _)| own < count)
        };
        before.names.iter().filter(is_lacking).map(|(name, _)| name)
    }

    /// A file that is empty in this save, and was not in `before`.
    pub fn unfilled<'a>(&'a self, before: &'a Self) -> Option<&'a String> {
        let is_unfilled = |(name, (_, size)): &(&String, &(usize, u64))| {
            *size == 0 && before.names.get(*name).is_some_and(|(_, old)| *old > 0)
        };
        self.names.iter().find(is_unfilled).map(|(name, _)| name)
    }

    /// The size of a file's counterpart in this save.
    pub fn size_of(&self, file: &str) -> Option<u64> {
        self.names.get(&Candidate::pattern_of(file)?).map(|(_, size)| *size)
    }

    pub fn has_the_names_of(&self, other: &Self) -> bool {
        self.shares == other.shares && self.names.keys().eq(other.names.keys())
    }
}

/// Whether a file whose format shows no end is too small beside its predecessor to be believed.
/// Compressed state varies by a few percent from save to save.
pub fn has_shrunk(size: u64, before: Option<u64>) -> bool {
    before.is_some_and(|before| size < before - before / 16)
}

/// Why a save may have been cut off between opening a file and filling it.
pub fn cut_off(certainty: Certainty, own: &Habit, before: Option<&Habit>) -> Option<String> {
    let file = own.unfilled(before?).filter(|_| certainty != Certainty::Proven)?;
    Some(format!("its {file} is empty, unlike that of the save before it"))
}

/// Whether the job has shown that it meant to leave a file as it is, by ending well or by living
/// on after closing it. A job that is dying closes its files before its end is known.
pub fn has_outlived(ending: Option<Ending>, closed_for: Duration) -> bool {
    ending.map_or(closed_for >= LONG_QUIET, |ending| ending != Ending::Died)
}

/// How long a whole checkpoint must be quiet to be believed, or the file without which it never is.
pub fn patience(
    certainty: Certainty,
    own: &Habit,
    before: Option<&Habit>,
    world: usize,
) -> Result<Duration, String> {
    let lacking: Vec<_> = before.into_iter().flat_map(|before| own.lacks(before)).collect();
    let is_state = |file: &&&String| {
        file.contains('.') && !is_note(file) && !is_result(file)
            || before.and_then(|before| before.names.get(**file)).is_some_and(|(_, size)| {
                *size > COUNTER_BYTES && !is_note(file) && !is_result(file)
            })
    };
    match (certainty, lacking.iter().find(is_state)) {
        (Certainty::Proven, _) => Ok(Duration::ZERO),
        (Certainty::Amended, _) => Ok(QUIET),
        (_, Some(file)) => Err(format!("it has no new {file}, which the save before it had")),
        _ if before.is_some_and(|before| own.shares < before.shares.min(world)) => {
            Err("fewer ranks have saved than in the save before it".into())
        }
        _ if !lacking.is_empty() => Ok(LONG_QUIET),
        (Certainty::Begun, _) if before.is_none() => Ok(LONG_QUIET),
        (Certainty::Unmarked, _) if before.is_none() => Ok(QUIET),
        _ => Ok(Duration::ZERO),
    }
}
