//! `torch.save` files: one alone, one for each rank, or some in a folder that is named for a step.
//! Lightning, NeMo, Composer, Ultralytics and timm save this way, and differ in their names.

use std::collections::{BTreeMap, BTreeSet};

use super::companions::named_by;
use super::{Layout, accelerate};
use crate::evidence::{FileStructure, Judged, Stop, torn};
use crate::names::{
    is_temporary, metrics_in, name_of, number_between, numbers_in, parent_of, step_in,
};
use crate::{Candidate, Certainty, Evidence, Facts, Form, Pointer, TorchFacts};

pub(super) const LAYOUT: Layout = Layout {
    name: "torch-save",
    tells: |_, _| false,
    recognises: |evidence| evidence.has(is_saved),
    judge,
};

/// The layouts that keep one model under several names.
pub(super) const SEVERAL_NAMES: [&str; 3] = ["lightning", "timm", "ultralytics"];

const EXTENSIONS: [&str; 6] = [".pt", ".pth", ".ckpt", ".pth.tar", ".pt.tar", ".bin"];
/// Words that show that a path is meant as a checkpoint.
const HINTS: [&str; 13] = [
    "ckpt",
    "checkpoint",
    "model",
    "weights",
    "state",
    "last",
    "latest",
    "best",
    "epoch",
    "step",
    "snapshot",
    "optim",
    "rank",
];
/// Parts of a model exported by `save_pretrained`, which belong with the files beside them.
const EXPORTED: [&str; 4] =
    ["training_args.", "pytorch_model", "adapter_model.", "diffusion_pytorch_model"];

pub(crate) fn is_hinted(path: &str) -> bool {
    let path = path.to_lowercase();
    HINTS.iter().any(|hint| path.contains(hint))
}

fn is_saved(path: &str) -> bool {
    let name = name_of(path);
    let is_anothers =
        EXPORTED.iter().any(|start| name.starts_with(start)) || accelerate::is_state(name);
    let is_passing = name.starts_with('.') || is_temporary(path);
    EXTENSIONS.iter().any(|extension| name.ends_with(extension)) && !is_anothers && !is_passing
}

/// Where the rank's number is in a path.
fn share_in(path: &str) -> Option<std::ops::Range<usize>> {
    numbers_in(path).filter(|number| number.is_share()).last().map(|number| number.at)
}

pub(super) fn claim(path: &str) -> Option<Candidate> {
    // A folder of numbered tensors is a dataset or a cache, and may have millions.
    let is_numbered = path.contains('/') && path.contains(|c: char| c.is_ascii_digit());
    let may_be =
        is_hinted(path) || is_timms(name_of(path)) || !(path.ends_with(".bin") || is_numbered);
    (may_be && is_saved(path)).then(|| {
        match share_in(path).filter(|at| at.start > parent_of(path).len()) {
            Some(at) => Candidate {
                path: format!("{}*{}", &path[..at.start], &path[at.end..]),
                form: Form::Files,
            },
            None => Candidate { path: path.into(), form: Form::File },
        }
    })
}

pub(super) fn is_composers(name: &str) -> bool {
    let name = name.strip_suffix("-rank*.pt").unwrap_or(name);
    name.split_once('-').is_some_and(|(epoch, batch)| {
        number_between(epoch, "ep", "").and(number_between(batch, "ba", "")).is_some()
    })
}

pub(super) fn composers_link(rank: u64, target: &str) -> Pointer {
    Pointer { name: format!("latest-rank{rank}.pt"), target: target.into(), is_link: true }
}

fn is_timms(name: &str) -> bool {
    name.strip_suffix(".pth.tar").is_some_and(|stem| {
        ["last", "model_best"].contains(&stem)
            || stem.starts_with("checkpoint-")
            || stem.starts_with("recovery-")
    })
}

fn is_ultralytics(path: &str) -> bool {
    let name = name_of(path);
    name_of(parent_of(path)) == "weights"
        && (["last.pt", "best.pt"].contains(&name)
            || number_between(name, "epoch", ".pt").is_some())
}

/// A file's metrics, without a score that a Lightning callback repeats from an earlier checkpoint.
fn own_metrics(name: &str, saved: &TorchFacts) -> BTreeMap<String, f64> {
    let is_of_this_save = |path: &String| {
        let number_after = |word: &str| {
            let number = numbers_in(path).filter(|number| number.word() == word).last()?;
            path[number.at].parse::<u64>().ok()
        };
        name_of(path) == name
            || match (number_after("step"), number_after("epoch")) {
                (Some(step), _) => saved.step == Some(step),
                (None, Some(epoch)) => saved.counts.get("epoch") == Some(&epoch),
                (None, None) => false,
            }
    };
    let mut metrics = saved.metrics.clone();
    metrics.retain(|metric, _| {
        saved.mentions.scored.get(metric).is_none_or(|paths| paths.iter().any(is_of_this_save))
    });
    metrics
}

fn judge(evidence: &Evidence<'_>) -> Judged {
    let Candidate { path, form } = evidence.candidate;
    let (mut facts, mut is_checkpoint) =
        (Facts { metrics: metrics_in(evidence.name()), ..Facts::default() }, false);
    let rank_of = |path: &str| share_in(path).and_then(|at| path[at].parse::<u64>().ok());
    // Some scripts number their shards from 1.
    let first = u64::from(!evidence.has(|path| rank_of(path) == Some(0) || path.contains("rank")));
    if *form != Form::File {
        facts.ranks = evidence.need_all_ranks_or_one(|path| rank_of(path)?.checked_sub(first))?;
        let kind_of =
            |path: &str| share_in(path).map(|at| [&path[..at.start], &path[at.end..]].join("*"));
        let tensors = evidence.files.iter().filter(|file| is_saved(&file.path));
        for kind in BTreeSet::from_iter(tensors.filter_map(|file| kind_of(&file.path))) {
            evidence.need_ranks(facts.ranks, |path| {
                rank_of(path).filter(|_| kind_of(path).as_ref() == Some(&kind))?.checked_sub(first)
            })?;
        }
    }
    let mut all_saved = Vec::new();
    for file in evidence.files {
        let is_meant = is_hinted(path) && is_saved(&file.path);
        match evidence.survey(file)? {
            FileStructure { is_cut_short: true, .. }
                if is_hinted(path) && (file.size > 0 || *form != Form::File) =>
            {
                return torn(if *form == Form::File {
                    "it is cut short".into()
                } else {
                    format!("{} is cut short", file.path)
                });
            }
            FileStructure { is_cut_short: true, .. } => return Err(Stop::Unrecognised),
            FileStructure { torch: Some(saved), has_tensors, .. } => {
                is_checkpoint |= saved.is_dict && has_tensors
                    || saved.step.is_some()
                    || saved.has_optimizer
                    || is_meant;
                if *form == Form::Files && facts.step.zip(saved.step).is_some_and(|(a, b)| a != b) {
                    return torn("its files are from different steps");
                }
                facts.step = facts.step.or(saved.step);
                facts.inner_epoch = facts.inner_epoch.or(saved.counts.get("epoch").copied());
                facts.resumable |= saved.has_optimizer;
                facts.metrics.extend(own_metrics(evidence.name(), &saved));
                all_saved.push(saved);
            }
            _ => {}
        }
    }
    if !is_checkpoint {
        return Err(Stop::Unrecognised);
    }
    facts.companions = named_by(evidence.candidate, &all_saved);
    facts.inner_step = facts.step;
    facts.step = if *form == Form::Folder {
        evidence.step().or(facts.step)
    } else {
        facts.step.or(step_in(path))
    };
    facts.certainty = match form {
        Form::File => Certainty::Proven,
        _ if facts.ranks > 0 && facts.ranks < evidence.world => Certainty::Unmarked,
        _ if facts.resumable && facts.ranks == 0
            || facts.ranks > 1 && facts.ranks == evidence.world =>
        {
            Certainty::Marked
        }
        _ => Certainty::Unmarked,
    };
    let name = evidence.name();
    facts.layout = if is_composers(name) {
        let links = evidence.files.iter().filter_map(|file| {
            Some(composers_link(evidence.candidate.rank_of(&file.path)?, &file.path))
        });
        (facts.pointers, facts.step) = (links.collect(), evidence.step());
        "composer"
    } else if name.ends_with(".ckpt") {
        "lightning"
    } else if is_timms(name) {
        "timm"
    } else if is_ultralytics(path) {
        "ultralytics"
    } else {
        ""
    }
    .into();
    Ok(facts)
}
