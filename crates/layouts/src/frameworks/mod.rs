//! The built-in layouts. To add one, write its file and put it in [`FRAMEWORKS`].

mod accelerate;
mod companions;
mod dcp;
pub(crate) mod deepspeed;
mod keras;
mod megatron;
mod olmo;
mod orbax;
pub(crate) mod peft;
mod plain;
pub(crate) mod tensorflow;
mod trainer;
pub(crate) mod verl;

use crate::evidence::{Judged, Stop, torn};
use crate::names::{name_of, parent_of};
use crate::{Candidate, Evidence, Facts, File, Form};
pub(crate) use megatron::TRACKER;
pub(crate) use orbax::METADATA as ORBAX_METADATA;
pub(crate) use plain::is_hinted;

pub(crate) const PLAIN: &str = plain::LAYOUT.name;

/// The built-in layouts, in order. The first that recognises a candidate judges it, so a layout
/// that wraps another's files comes before that other.
pub(crate) const FRAMEWORKS: [Layout; 11] = [
    trainer::LAYOUT,
    accelerate::LAYOUT,
    verl::LAYOUT,
    olmo::LAYOUT,
    megatron::LAYOUT,
    deepspeed::LAYOUT,
    orbax::LAYOUT,
    dcp::LAYOUT,
    peft::LAYOUT,
    keras::LAYOUT,
    plain::LAYOUT,
];

/// How to recognise and judge one framework's checkpoints.
pub(crate) struct Layout {
    /// The name stored with each checkpoint, unless `judge` gives another.
    name: &'static str,
    /// Given a folder's name and an entry's, whether the entry makes the folder a candidate. Folders
    /// that are named for a step are candidates anyway.
    pub(crate) tells: fn(&str, &str) -> bool,
    /// Whether a candidate is this framework's, by file names alone. It should be true from the
    /// first file that a later layout would take for its own.
    recognises: fn(&Evidence<'_>) -> bool,
    /// Decides whether the checkpoint is whole. It runs at every write, so it looks for the marker
    /// before it reads anything.
    judge: fn(&Evidence<'_>) -> Judged,
}

/// Saves that may be made straight into the output folder, among its other files.
const SPREAD: [(&str, IsMember, IsMember); 2] = [
    ("__*.distcp", dcp::is_member, dcp::is_member),
    ("random_states_*.pkl", accelerate::is_rank_file, accelerate::is_member),
];
type IsMember = fn(&str) -> bool;

pub(crate) fn spread_over_out(path: &str) -> Option<IsMember> {
    SPREAD.into_iter().find(|(pattern, ..)| *pattern == path).map(|(.., owns)| owns)
}

pub(crate) fn claim_file(path: &str) -> Option<Candidate> {
    match SPREAD.into_iter().find(|(_, tells, _)| !path.contains('/') && tells(path)) {
        Some((pattern, ..)) => Some(Candidate { path: pattern.into(), form: Form::Files }),
        None if keras::is_model(path) => Some(Candidate { path: path.into(), form: Form::File }),
        None => plain::claim(path),
    }
}

pub(crate) fn siblings(candidate: &Candidate) -> Vec<String> {
    let pointers = [deepspeed::POINTER, megatron::TRACKER].map(String::from);
    let pointers = pointers.into_iter().filter(|_| candidate.form == Form::Folder);
    pointers.chain(unfinished_marks(candidate.name())).collect()
}

/// The names of the mark that NeMo keeps beside a checkpoint while it saves it, whatever is inside.
fn unfinished_marks(name: &str) -> impl Iterator<Item = String> {
    name.strip_suffix(".ckpt").into_iter().chain([name]).map(|stem| format!("{stem}-unfinished"))
}

pub(crate) fn is_marked_unfinished(evidence: &Evidence<'_>) -> bool {
    unfinished_marks(evidence.name()).any(|mark| evidence.sibling(&mark).is_some())
}

/// The layout that a candidate's file names suggest.
pub(crate) fn recognised(evidence: &Evidence<'_>) -> Option<&'static str> {
    FRAMEWORKS.iter().find(|layout| (layout.recognises)(evidence)).map(|layout| layout.name)
}

pub(crate) fn judge(evidence: &Evidence<'_>) -> Judged {
    if let Some(mark) =
        unfinished_marks(evidence.name()).find(|mark| evidence.sibling(mark).is_some())
    {
        return torn(format!("{mark} is beside it"));
    }
    let Some(layout) = FRAMEWORKS.iter().find(|layout| (layout.recognises)(evidence)) else {
        return trainer::judge_start(evidence).and(Err(Stop::Unrecognised));
    };
    let facts = (layout.judge)(evidence)?;
    Ok(if facts.layout.is_empty() { Facts { layout: layout.name.into(), ..facts } } else { facts })
}

/// Whether a layout checks for itself that it has all the files like this one.
pub(crate) fn is_counted(path: &str) -> bool {
    let name = name_of(path);
    dcp::is_shard(name) || accelerate::is_rank_file(name) || name.contains("zero_pp_rank_")
}

/// Whether an unrecognised candidate has only what some framework writes first.
pub fn may_be_begun(candidate: &Candidate, files: &[File]) -> bool {
    match candidate.form {
        Form::Folder => files.iter().all(|file| trainer::is_exported(name_of(&file.path))),
        _ => files.iter().all(|file| file.size == 0 && plain::is_hinted(&file.path)),
    }
}

/// Whether a layout vouches that the number in a checkpoint's name counts its saves. Other layouts
/// take any name that a script gives them.
pub fn numbers_its_saves(layout: &str) -> bool {
    const ANY_NAME: [&str; 7] = [PLAIN, "", "accelerate", "dcp", "keras", "lightning", "peft"];
    !ANY_NAME.contains(&layout) && !crate::is_unknown(layout)
}

/// What the series that are stored under one name have in common. Some frameworks save one model
/// under several names, such as `last` and `best`.
pub fn family(layout: &str, series: &str) -> String {
    if plain::SEVERAL_NAMES.contains(&layout) {
        format!("{}/{layout}/", parent_of(series))
    } else {
        series.into()
    }
}
