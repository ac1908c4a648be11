//! What a listing means: which files form a checkpoint, whether it is whole, and which are weights.
//!
//! Paths are relative to a job's output folder, with `/` between their parts. The crate does no
//! I/O: names alone make a [`Candidate`], and the caller then lists its files and lends them for
//! reading. Each framework is one file in `frameworks/`.

mod candidate;
mod described;
mod end;
mod evidence;
mod frameworks;
mod kept;
mod membership;
mod names;
mod purpose;
mod rank;
mod roles;
mod secrets;
mod shards;
mod strip;
mod unknown;

use std::collections::BTreeMap;
use std::io;

pub use candidate::{Candidate, Form};
pub use described::UserLayout;
pub use end::{COUNTER_BYTES, Content, End};
pub use evidence::{Evidence, File, FileStructure, OVERRULED_LAYOUT, Open, Sibling, is_unknown};
use evidence::{Judged, Stop};
use frameworks::FRAMEWORKS;
pub use frameworks::peft::{ADAPTER_CONFIG, base_model_in, with_base_model};
pub use frameworks::{family, may_be_begun, numbers_its_saves};
pub use kept::Condition;
pub use names::{
    Number, Shard, is_dated, is_pointers_name, is_temporary, join, name_of, numbers_in, parent_of,
    shard_in, step_in, words,
};
pub use purpose::{
    is_auxiliary, is_note, is_progress_note, is_result, may_be_result, may_hold_state,
    may_name_checkpoints, occasion_of, training_folder, training_of,
};
pub use rank::{Rank, is_latest_of, rank_of};
pub use roles::{FolderKind, Holds, folder_of, holds, is_by_product, is_tensors};
pub use secrets::{Secrecy, is_token};
use serde::{Deserialize, Serialize};
pub use shards::{is_of_one_rank, shards_among, sole_readers};
pub use strip::{Stripping, strip, unstrippable};
pub use tender_codec::{ReadAt, TorchFacts};

/// The built-in layouts, after those that a user has described.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Layouts(pub Vec<UserLayout>);

#[derive(Debug, Clone, PartialEq)]
pub enum Verdict {
    Whole(Facts),
    /// A framework's checkpoint that is unfinished, for the reason given.
    Torn(String),
    /// Nothing shows that the candidate is a checkpoint.
    Unrecognised,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Facts {
    pub layout: String,
    pub certainty: Certainty,
    pub step: Option<u64>,
    /// The step that the files themselves state, where the layout would otherwise go by the path.
    pub inner_step: Option<u64>,
    /// The epoch that the files themselves state. A step may start again with each.
    pub inner_epoch: Option<u64>,
    /// Whether training can go on from the checkpoint exactly: it has more than weights.
    pub resumable: bool,
    /// How many ranks were found to have written their share. Zero if the checkpoint has no shares.
    pub ranks: usize,
    /// The paths of other checkpoints that the framework expects to find on resuming.
    pub companions: Vec<String>,
    pub pointers: Vec<Pointer>,
    /// The checkpoint's metrics by name. Every value is finite.
    pub metrics: BTreeMap<String, f64>,
    /// For each metric that was measured before the checkpoint's own step, the step at which it
    /// was.
    pub metric_steps: BTreeMap<String, u64>,
}

/// How far the files themselves show that the save has ended.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Certainty {
    /// Nothing that a resume needs can follow.
    Proven,
    /// The framework has finished, and the script may add files of its own.
    #[default]
    Marked,
    /// Each file is whole, and nothing says that there are no more.
    Unmarked,
    /// The checkpoint is an export, or only what some framework writes first.
    Begun,
    /// The model was written after the marker: by a callback, or as the start of a second save.
    Amended,
}

/// A file or link beside a checkpoint, by which the framework finds it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Pointer {
    pub name: String,
    pub target: String,
    pub is_link: bool,
}

impl Layouts {
    /// The candidate that a file is or belongs to, if no folder above it is one.
    pub fn file(&self, path: &str) -> Option<Candidate> {
        if self.described(path).is_some() {
            return Some(Candidate { path: path.into(), form: Form::File });
        }
        frameworks::claim_file(path)
    }

    /// Whether a folder's name alone makes it a candidate.
    pub fn is_named_folder(&self, path: &str) -> bool {
        !path.is_empty() && (self.described(path).is_some() || names::is_checkpoints(name_of(path)))
    }

    /// Whether this entry shows that the folder which holds it is a checkpoint.
    pub fn is_telling(&self, path: &str) -> bool {
        let (folder, name) = (parent_of(path), name_of(path));
        !folder.is_empty() && FRAMEWORKS.iter().any(|layout| (layout.tells)(name_of(folder), name))
    }

    /// The names beside a candidate that may say whether it is whole.
    pub fn siblings(&self, candidate: &Candidate) -> Vec<String> {
        match self.described(&candidate.path) {
            Some(layout) => layout.sibling(candidate).into_iter().collect(),
            None => frameworks::siblings(candidate),
        }
    }

    pub fn judge(&self, evidence: &Evidence<'_>) -> io::Result<Verdict> {
        let path = &evidence.candidate.path;
        let judged = match self.described(path) {
            Some(layout) => layout.judge(evidence),
            None if is_temporary(name_of(path)) => Err(Stop::Torn("it was never renamed".into())),
            None => frameworks::judge(evidence),
        };
        verdict_of(judged)
    }

    /// What a file of this checkpoint holds.
    pub fn holds(&self, checkpoint: &str, file: &str) -> Holds {
        self.described(checkpoint).and_then(|layout| layout.holds(file)).unwrap_or(holds(file))
    }

    /// Whether a user has described the checkpoint at this path.
    pub fn is_described(&self, path: &str) -> bool {
        self.described(path).is_some()
    }

    fn described(&self, path: &str) -> Option<&UserLayout> {
        self.0.iter().find(|layout| layout.matches(path))
    }
}

fn verdict_of(judged: Judged) -> io::Result<Verdict> {
    match judged {
        Ok(facts) => Ok(Verdict::Whole(facts)),
        Err(Stop::Torn(reason)) => Ok(Verdict::Torn(reason)),
        Err(Stop::Unrecognised) => Ok(Verdict::Unrecognised),
        Err(Stop::Io(error)) => Err(error),
    }
}

/// A small file or a link beside a checkpoint, made to lead to that checkpoint. `None` unless it
/// is named like a pointer, and now names some checkpoint of the same series.
pub fn repoint(found: Pointer, candidate: &Candidate) -> Option<Pointer> {
    let old = name_of(found.target.trim().trim_end_matches('/'));
    let other = Candidate { path: join(candidate.parent(), old), form: candidate.form };
    let (before, after) = found.target.rsplit_once(old)?;
    // The folder that a link spells out may be elsewhere on the next machine.
    let (before, after) = if found.is_link { ("", "") } else { (before, after) };
    let target = format!("{before}{}{after}", candidate.name());
    (is_pointers_name(&found.name) && other.series() == candidate.series())
        .then_some(Pointer { target, ..found })
}
