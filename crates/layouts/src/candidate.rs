//! Something in the output folder that is named like a checkpoint.

use serde::{Deserialize, Serialize};

use crate::names::{Number, name_of, numbers_in, parent_of};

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
}
