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
    /// The folder that the paths of the candidate's files start from.
    pub fn root(&self) -> &str {
        if self.form == Form::Folder { &self.path } else { self.parent() }
    }

    pub fn parent(&self) -> &str {
        parent_of(&self.path)
    }

    pub fn name(&self) -> &str {
        name_of(&self.path)
    }

    /// The numbers in the path that may differ in the next checkpoint.
    pub fn moving_numbers(&self) -> impl Iterator<Item = Number> {
        // A numbered folder's parents are as often a sweep's settings.
        let is_numbered = self.form == Form::Folder && numbers_in(self.name()).next().is_some();
        let kept = if is_numbered { self.parent().len() } else { 0 };
        // The digit of `.h5` is not a step number.
        let counted = self.path.strip_suffix(".h5").unwrap_or(&self.path);
        numbers_in(counted).filter(move |number| number.at.start >= kept && number.moves_on())
    }

    /// The path with `#` for each number that changes between saves, so the same for a whole
    /// series.
    pub fn series(&self) -> String {
        let (mut series, mut done) = (String::new(), 0);
        for number in self.moving_numbers() {
            series.extend([&self.path[done..number.at.start], "#"]);
            done = number.at.end;
        }
        series + &self.path[done..]
    }

    /// A key that sorts a series the way a framework does when it looks for the highest number.
    pub fn position(&self) -> Vec<u64> {
        self.moving_numbers().filter_map(|number| self.path[number.at].parse().ok()).collect()
    }

    /// Whether the next save is likely to go to this very path.
    pub fn is_overwritten(&self) -> bool {
        self.moving_numbers().all(|number| number.at.start < self.parent().len())
    }
}
