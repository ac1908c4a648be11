//! Whether a save has ended, where its framework's marker does not settle that.
//!
//! The best witness is the save before it: a script writes the same files each time.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::{Duration, Instant};

use tender_layouts::{Candidate, Certainty, is_by_product, is_temporary, is_tensors};

use super::listing::Listed;
use crate::job::Ending;

/// How long a checkpoint must stay as it is, to show that nothing more is coming.
pub(crate) const QUIET: Duration = Duration::from_secs(1);
/// The same, when its predecessor had more.
pub(crate) const LONG_QUIET: Duration = Duration::from_secs(5);

/// What one save wrote.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Habit {
    /// Without their steps.
    names: BTreeSet<String>,
    /// Those of them that had no bytes.
    empty: BTreeSet<String>,
    /// How many files it had of the kinds that each rank writes.
    shares: usize,
}

impl Habit {
    pub(crate) fn of<'a>(files: impl Iterator<Item = &'a Listed>) -> Self {
        Self::of_sizes(files.map(|file| (&file.path, file.stamp.size)))
    }

    pub(crate) fn of_sizes(files: impl Iterator<Item = (impl AsRef<Path>, u64)>) -> Self {
        let mut habit = Self::default();
        for (file, size) in files {
            let is_state = |file: &&str| !is_by_product(file) && !is_temporary(file);
            match file.as_ref().to_str().filter(is_state).map(Candidate::pattern_of) {
                Some(Some(name)) => {
                    habit.empty.extend((size == 0).then(|| name.clone()));
                    habit.names.insert(name);
                }
                Some(None) => habit.shares += 1,
                None => {}
            }
        }
        habit
    }

    /// What `before` had and this has not.
    pub(crate) fn lacks<'a>(&'a self, before: &'a Self) -> impl Iterator<Item = &'a String> {
        before.names.difference(&self.names)
    }

    /// A file that has no bytes here, and had some in `before`.
    pub(crate) fn unfilled<'a>(&'a self, before: &'a Self) -> Option<&'a String> {
        self.empty.difference(&before.empty).find(|file| before.names.contains(*file))
    }
}

/// Why a save may have been cut off between opening a file and filling it.
pub(crate) fn cut_off(certainty: Certainty, own: &Habit, before: Option<&Habit>) -> Option<String> {
    let file = own.unfilled(before?).filter(|_| certainty != Certainty::Proven)?;
    Some(format!("its {file} is empty, unlike that of the save before it"))
}

/// Whether the job has shown that it meant to leave a file empty, by ending well or by living on.
/// A job that is dying closes its files before its end is known.
pub(crate) fn has_outlived(
    ending: Option<Ending>,
    changed: Instant,
    open: Option<Instant>,
) -> bool {
    let closed = open.map_or(changed, |open| open.max(changed));
    ending.map_or(closed.elapsed() >= LONG_QUIET, |ending| ending != Ending::Died)
}

/// How long a whole checkpoint must be quiet to be believed, or the file without which it never is.
pub(crate) fn patience(
    certainty: Certainty,
    own: &Habit,
    before: Option<&Habit>,
    world: usize,
) -> Result<Duration, String> {
    let lacking: Vec<_> = before.into_iter().flat_map(|before| own.lacks(before)).collect();
    match (certainty, lacking.iter().find(|file| is_tensors(file))) {
        (Certainty::Proven, _) => Ok(Duration::ZERO),
        (Certainty::Amended, _) => Ok(QUIET),
        (_, Some(file)) => Err(format!("it has no new {file}, which the save before it had")),
        _ if before.is_some_and(|before| own.shares < before.shares.min(world)) => {
            Err("fewer ranks have saved than in the save before it".into())
        }
        _ if !lacking.is_empty() => Ok(LONG_QUIET),
        (Certainty::Unmarked, _) if before.is_none() => Ok(QUIET),
        _ => Ok(Duration::ZERO),
    }
}
