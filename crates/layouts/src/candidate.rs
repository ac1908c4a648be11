//! Something in the output folder that is named like a checkpoint.

use serde::{Deserialize, Serialize};

use crate::frameworks::{self, tensorflow};
use crate::names::{Number, name_of, number_between, numbers_in, parent_of};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Candidate {
    pub path: String,
    pub form: Form,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Form {
    File,
    Folder,
    /// Some of a folder's files. The path ends in a pattern, with `*` for the rank or the extension.
    Files,
}

impl Candidate {
    /// The folder that its files' paths start from.
    pub fn root(&self) -> &str {
        if self.form == Form::Folder { &self.path } else { self.parent() }
    }

    pub fn parent(&self) -> &str {
        parent_of(&self.path)
    }

    pub fn name(&self) -> &str {
        name_of(&self.path)
    }

    /// Whether an entry of its root is part of it.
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

    /// Whether a path in the output folder is it, or is in it.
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

    /// The numbers that may differ in its successor.
    pub fn moving_numbers(&self) -> impl Iterator<Item = Number> {
        // A numbered folder's parents are as often a sweep's settings.
        let is_numbered = self.form == Form::Folder && numbers_in(self.name()).next().is_some();
        let kept = if is_numbered { self.parent().len() } else { 0 };
        // The digit of `.h5` is no count.
        let counted = self.path.strip_suffix(".h5").unwrap_or(&self.path);
        numbers_in(counted).filter(move |number| number.at.start >= kept && number.moves_on())
    }

    /// What its predecessors and successors share: the path, with `#` for each number that moves on.
    pub fn series(&self) -> String {
        let (mut series, mut done) = (String::new(), 0);
        for number in self.moving_numbers() {
            series.extend([&self.path[done..number.at.start], "#"]);
            done = number.at.end;
        }
        series + &self.path[done..]
    }

    /// Sorts a series as a framework that looks for the highest number does.
    pub fn position(&self) -> Vec<u64> {
        self.moving_numbers().filter_map(|number| self.path[number.at].parse().ok()).collect()
    }

    /// Whether the next save is likely to go to this very path.
    pub fn is_overwritten(&self) -> bool {
        self.moving_numbers().all(|number| number.at.start < self.parent().len())
    }

    /// What one of its files has in common with its counterpart in the next save. `None` for those
    /// that a layout counts, since their number follows the number of ranks.
    pub fn pattern_of(file: &str) -> Option<String> {
        (!frameworks::is_counted(file))
            .then(|| Self { path: file.into(), form: Form::File }.series())
    }
}
