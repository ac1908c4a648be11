//! Which files belong to a candidate, by the frameworks' ways of naming them.

use crate::candidate::{Candidate, Form};
use crate::frameworks;
use crate::frameworks::tensorflow;
use crate::names::{name_of, number_between, parent_of};

impl Candidate {
    /// Whether an entry of the candidate's root folder is part of the candidate.
    pub fn owns(&self, name: &str) -> bool {
        match self.form {
            Form::File => name == self.name(),
            Form::Folder => true,
            Form::Files if let Some(prefix) = tensorflow::prefix_in(self.name()) => {
                tensorflow::prefix_of(name) == Some(prefix)
            }
            Form::Files => frameworks::spread_over_out(&self.path)
                .map_or_else(|| self.rank_of(name).is_some(), |owns| owns(name)),
        }
    }

    /// Whether a path in the output folder is the candidate, or is in it.
    pub fn contains(&self, path: &str) -> bool {
        match self.form {
            Form::Folder => path
                .strip_prefix(&self.path)
                .is_some_and(|rest| rest.is_empty() || rest.starts_with('/')),
            _ => parent_of(path) == self.parent() && self.owns(name_of(path)),
        }
    }

    pub(crate) fn rank_of(&self, name: &str) -> Option<u64> {
        let (before, after) = self.name().rsplit_once('*')?;
        number_between(name, before, after)
    }

    /// What a checkpoint's file has in common with its counterpart in the next save. `None` for
    /// files that a layout counts, since their number follows the number of ranks.
    pub fn pattern_of(file: &str) -> Option<String> {
        (!frameworks::is_counted(file))
            .then(|| Self { path: file.into(), form: Form::File }.series())
    }
}
