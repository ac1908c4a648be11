//! Whether a save has ended, where its framework's marker does not settle that.
//!
//! The best witness is the save before it: a script writes the same files each time.

use std::collections::BTreeSet;
use std::time::Duration;

use tender_layouts::{Candidate, Certainty, is_by_product, is_temporary, is_tensors};

/// How long a checkpoint must stay as it is, to show that nothing more is coming.
pub(crate) const QUIET: Duration = Duration::from_secs(1);
/// The same, when its predecessor had more.
pub(crate) const LONG_QUIET: Duration = Duration::from_secs(5);

/// What one save wrote.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Habit {
    /// Without their steps.
    names: BTreeSet<String>,
    /// How many files it had of the kinds that each rank writes.
    shares: usize,
}

impl Habit {
    pub(crate) fn of(files: impl Iterator<Item = impl AsRef<std::path::Path>>) -> Self {
        let mut habit = Self::default();
        for file in files {
            let is_state = |file: &&str| !is_by_product(file) && !is_temporary(file);
            match file.as_ref().to_str().filter(is_state).map(Candidate::pattern_of) {
                Some(Some(name)) => _ = habit.names.insert(name),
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
