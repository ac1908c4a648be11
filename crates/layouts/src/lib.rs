//! What a listing means: which files form a checkpoint, whether it is whole, and which are weights.
//!
//! Paths are relative to a job's output folder, with `/` between their parts. The crate does no
//! I/O: the caller lists a [`Candidate`]'s files and lends them for reading.

mod hugging_face;
mod plain;
mod roles;

use std::collections::BTreeMap;
use std::io;

pub use roles::{Holds, holds};
use tender_codec::{Outline, ReadAt};

/// The first to claim a path has it.
const LAYOUTS: [&dyn Layout; 2] = [&hugging_face::Trainer, &plain::TorchSave];

/// One framework's habits.
trait Layout: Sync {
    /// As stored with each checkpoint.
    fn name(&self) -> &'static str;

    /// Whether its checkpoints are folders or single files.
    fn is_folder(&self) -> bool;

    /// The start of `path` that may be one of its checkpoints, going by names alone.
    fn claim<'a>(&self, path: &'a str, is_folder: bool) -> Option<&'a str>;

    /// Whether the listing has what the framework writes last.
    fn looks_finished(&self, files: &[File]) -> bool;

    /// Whether one that is not recognised has only what the framework writes first.
    fn may_be_begun(&self, files: &[File]) -> bool;

    fn judge(&self, evidence: &Evidence<'_>) -> io::Result<Verdict>;
}

/// A file or folder that is named like a checkpoint.
#[derive(Clone)]
pub struct Candidate {
    pub path: String,
    layout: &'static dyn Layout,
}

/// A file of a candidate. A candidate that is one file lists itself, by its name.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct File {
    pub path: String,
    pub size: u64,
    /// In nanoseconds. `None` where times say nothing about the order of writes, as after a copy.
    pub modified: Option<i128>,
}

/// Opens one of the listed files.
pub type Open<'a> = dyn Fn(&File) -> io::Result<Box<dyn ReadAt>> + 'a;

#[derive(Debug, Clone, PartialEq)]
pub enum Verdict {
    Whole(Facts),
    /// Whole, but with weights that were written after the rest: by a callback, or as the start of a second save.
    Amended(Facts),
    /// This framework's, and unfinished, for the reason given.
    Torn(String),
    /// Nothing shows that it is a checkpoint.
    Unrecognised,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Facts {
    pub step: Option<u64>,
    /// Whether training can go on from it exactly: it has more than weights.
    pub resumable: bool,
    /// The paths of other checkpoints that the framework expects to find on resuming.
    pub companions: Vec<String>,
    /// All finite.
    pub metrics: BTreeMap<String, f64>,
}

impl Candidate {
    /// The candidate that a path is, or lies in.
    pub fn at(path: &str, is_folder: bool) -> Option<Self> {
        LAYOUTS
            .into_iter()
            .find_map(|layout| Some(Self { path: layout.claim(path, is_folder)?.into(), layout }))
    }

    pub fn layout(&self) -> &'static str {
        self.layout.name()
    }

    pub fn is_folder(&self) -> bool {
        self.layout.is_folder()
    }

    /// What its predecessors and successors share: the path, with `#` for each number that moves on.
    pub fn series(&self) -> String {
        /// A number after one of these tells siblings apart.
        const SIBLINGS: [&str; 12] = [
            "rank", "fold", "shard", "seed", "part", "node", "worker", "trial", "run", "task",
            "client", "version",
        ];
        let kept = if self.is_folder() { self.path.len() - name_of(&self.path).len() } else { 0 };
        let (mut series, mut done) = (String::new(), 0);
        for number in numbers_in(&self.path)
            .filter(|number| number.at.start >= kept && !SIBLINGS.contains(&&*number.word))
        {
            series.extend([&self.path[done..number.at.start], "#"]);
            done = number.at.end;
        }
        series + &self.path[done..]
    }

    /// Whether the next save is likely to go to this very path.
    pub fn is_overwritten(&self) -> bool {
        self.series() == self.path
    }

    /// A quick look, which a torn checkpoint may pass.
    pub fn looks_finished(&self, files: &[File]) -> bool {
        self.layout.looks_finished(files)
    }

    /// Whether one that is not recognised could be a first save that was cut short.
    pub fn may_be_begun(&self, files: &[File]) -> bool {
        self.layout.may_be_begun(files)
    }

    pub fn judge(&self, files: &[File], open: &Open<'_>) -> io::Result<Verdict> {
        self.layout.judge(&Evidence { path: &self.path, files, open })
    }
}

/// What a layout judges from.
struct Evidence<'a> {
    path: &'a str,
    files: &'a [File],
    open: &'a Open<'a>,
}

impl Evidence<'_> {
    fn file(&self, path: &str) -> Option<&File> {
        self.files.iter().find(|file| file.path == path)
    }

    fn outline(&self, file: &File) -> io::Result<Outline> {
        Outline::of(&*(self.open)(file)?)
    }

    /// `None` unless it is whole JSON of this shape.
    fn json<T: serde::de::DeserializeOwned>(&self, file: &File) -> io::Result<Option<T>> {
        /// A log of a million steps is about 150 MB.
        const BYTES_MAX: u64 = 1 << 30;
        if file.size > BYTES_MAX {
            return Ok(None);
        }
        let mut text = (self.open)(file)?.read_vec(0, file.size as usize)?;
        blank_non_finite(&mut text);
        Ok(serde_json::from_slice(&text).ok())
    }
}

/// Python writes `NaN` and `Infinity`, which JSON lacks. Each becomes a string of spaces.
fn blank_non_finite(text: &mut [u8]) {
    let (mut at, mut quoted) = (0, false);
    while let Some(&byte) = text.get(at) {
        let word = [&b"NaN"[..], b"Infinity", b"-Infinity"];
        match byte {
            b'\\' => at += 1,
            b'"' => quoted = !quoted,
            b'N' | b'I' | b'-' if !quoted => {
                if let Some(word) = word.iter().find(|word| text[at..].starts_with(word)) {
                    text[at..at + word.len()].fill(b' ');
                    text[at] = b'"';
                    at += word.len() - 1;
                    text[at] = b'"';
                }
            }
            _ => {}
        }
        at += 1;
    }
}

/// A run of digits in a path.
struct Number {
    at: std::ops::Range<usize>,
    /// The letters before it, in lower case, past one `_`, `-` or `=`.
    word: String,
}

fn numbers_in(path: &str) -> impl Iterator<Item = Number> {
    let mut end = 0;
    std::iter::from_fn(move || {
        let start = end + path[end..].find(|c: char| c.is_ascii_digit())?;
        end = path[start..]
            .find(|c: char| !c.is_ascii_digit())
            .map_or(path.len(), |length| start + length);
        let before = path[..start].strip_suffix(['_', '-', '=']).unwrap_or(&path[..start]);
        Some(Number {
            at: start..end,
            word: before[before.trim_end_matches(char::is_alphabetic).len()..].to_lowercase(),
        })
    })
}

fn name_of(path: &str) -> &str {
    path.rsplit_once('/').map_or(path, |(_, name)| name)
}
