//! Checkpoints of a running job that no layout knows: any file or folder that is named for a step.
//!
//! Nothing in such a checkpoint says that it is finished, so its verdict is always unmarked, and
//! what the job does next settles it. Tools that look at files at rest do not use these rules.

use std::io;

use crate::evidence::{Judged, OVERRULED_LAYOUT, Stop, UNKNOWN_LAYOUT, torn};
use crate::frameworks::tensorflow;
use crate::names::{is_temporary, metrics_in, name_of, numbers_in, shard_in, step_in, words};
use crate::purpose::{is_auxiliary, is_note, is_result};
use crate::roles::has_extension;
use crate::{
    Candidate, Certainty, Evidence, Facts, File, Form, Layouts, Verdict, frameworks, is_by_product,
    verdict_of,
};

impl Layouts {
    /// Like [`Self::file`], for a job's output folder.
    pub fn saved_file(&self, path: &str) -> Option<Candidate> {
        if self.is_described(path) {
            return self.file(path);
        }
        let stepped = || {
            let alone = || Candidate { path: path.into(), form: Form::File };
            let candidate =
                tensorflow::prefix_of(path).map_or_else(alone, tensorflow::candidate_at);
            Some(candidate).filter(|candidate| is_stepped_file(&candidate.path))
        };
        // This file is Megatron-Bridge's copy of its newest checkpoint's counters.
        let is_copy = name_of(path) == "latest_train_state.pt";
        self.file(path).or_else(stepped).filter(|_| !is_copy && !is_result(path))
    }

    /// Like [`Self::is_named_folder`], for a job's output folder.
    pub fn is_saved_folder(&self, path: &str) -> bool {
        self.is_named_folder(path) || is_stepped_folder(path)
    }

    /// Like [`Self::judge`], but what no layout recognises is judged by its files alone.
    pub fn judge_saved(&self, evidence: &Evidence<'_>) -> io::Result<Verdict> {
        let Candidate { path, form } = evidence.candidate;
        let is_stepped = match form {
            Form::Folder => self.is_saved_folder(path) && !is_result(path),
            Form::File => is_stepped_file(path),
            Form::Files => tensorflow::prefix_in(path).is_some(),
        };
        match self.judge(evidence)? {
            Verdict::Unrecognised if is_stepped => verdict_of(judge(evidence)),
            verdict => Ok(verdict),
        }
    }

    /// Judges the files alone, for when a built-in layout is wrong about a job. A user's own layout
    /// is never overruled.
    pub fn judge_without_layout(&self, evidence: &Evidence<'_>) -> io::Result<Verdict> {
        let path = &evidence.candidate.path;
        if self.is_described(path)
            || is_temporary(name_of(path))
            || frameworks::is_marked_unfinished(evidence)
        {
            return self.judge(evidence);
        }
        verdict_of(judge(evidence).map(|facts| Facts { layout: OVERRULED_LAYOUT.into(), ..facts }))
    }
}

fn is_stepped_file(path: &str) -> bool {
    if is_by_product(path) {
        return false;
    }
    let name = name_of(path);
    let stem = name.rsplit_once('.').map_or(name, |(stem, _)| stem);
    let start = path.len() - name.len();
    let mut own = numbers_in(path).filter(|number| number.at.start >= start);
    // Weights such as `style_000000250.safetensors` and `model_3.safetensors`. A dataset's names
    // are only numbers.
    let is_weights = has_extension(name, &["safetensors"])
        && words(stem).next().is_some()
        && !words(stem).any(|word| ["data", "train", "val", "latents", "cache"].contains(&&*word));
    let is_stepped = own.any(|number| {
        number.is_progress()
            || is_weights
                && number.moves_on()
                && number.at.end == start + stem.len()
                && path[..number.at.start].ends_with(['_', '-'])
                && (number.at.len() >= 6 || frameworks::is_hinted(name))
    });
    is_stepped
        && shard_in(name).is_none()
        && !name.ends_with("-unfinished")
        && !(name.starts_with('.') || is_temporary(path) || is_note(path))
        && !has_extension(name, &["done", "out", "err", "parquet", "arrow", "wandb"])
}

/// Whether a folder is like `checkpoints/000100`, or is named with only a step and a word for what
/// is saved.
fn is_stepped_folder(path: &str) -> bool {
    const SAVED: [&str; 7] = ["global", "model", "policy", "save", "snapshot", "state", "weights"];
    let name = name_of(path);
    let Some(number) = numbers_in(path).last().filter(|last| last.at.end == path.len()) else {
        return false;
    };
    number.is_progress() && words(name).all(|word| word == number.word() || SAVED.contains(&&*word))
}

fn judge(evidence: &Evidence<'_>) -> Judged {
    let is_state = |file: &&File| {
        let path = &file.path;
        file.size > 0 && !is_by_product(path) && !is_note(path) && !is_result(path)
    };
    let state = Vec::from_iter(evidence.files.iter().filter(is_state));
    if state.is_empty() {
        return Err(Stop::Unrecognised);
    }
    if let Some(file) = evidence.files.iter().find(|file| name_of(&file.path).ends_with(".tmp")) {
        return torn(format!("{} was never renamed", file.path));
    }
    let saved = evidence.need_intact()?;
    evidence.need_indexed_shards()?;
    if tensorflow::prefix_in(&evidence.candidate.path).is_some() {
        tensorflow::need_index(evidence)?;
    }
    let mut is_only_weights = true;
    for file in &state {
        let is_optimizer = file.path.split('/').any(is_auxiliary);
        is_only_weights &= !is_optimizer && evidence.survey(file)?.is_tensor_file();
    }
    let inner_step = saved.iter().find_map(|saved| saved.step);
    Ok(Facts {
        layout: UNKNOWN_LAYOUT.into(),
        certainty: if frameworks::may_be_begun(evidence.candidate, evidence.files) {
            Certainty::Begun
        } else {
            Certainty::Unmarked
        },
        step: step_in(&evidence.candidate.path).or(inner_step),
        inner_step,
        // A format that Tender cannot read may hold anything.
        resumable: !is_only_weights || saved.iter().any(|saved| saved.has_optimizer),
        metrics: metrics_in(evidence.name()),
        ..Facts::default()
    })
}
