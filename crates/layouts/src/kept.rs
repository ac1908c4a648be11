//! Checkpoints that were saved some time ago, and may have been copied since.
//!
//! Their times say nothing about the order of writes, their pointers may have moved on, and their
//! files may be out of reach. So "torn" is said only where the checkpoint itself shows it.

use std::collections::BTreeMap;
use std::io;

use crate::evidence::{Judged, Stop, torn};
use crate::names::{
    Number, is_temporary, metrics_in, name_of, numbers_in, shard_in, step_in, step_number, words,
};
use crate::{
    Candidate, Evidence, Facts, File, Form, Holds, Layouts, Open, Sibling, Verdict, frameworks,
    holds, is_tensors,
};

/// Words that mark a file as a checkpoint even if its name has no step.
const WORDS: [&str; 6] = ["ckpt", "checkpoint", "last", "latest", "best", "snapshot"];
/// Words after which a bare number may be a step. After `layer` or `states` it is not.
const SAVED: [&str; 9] =
    ["", "model", "models", "weights", "state", "dict", "net", "snapshot", "save"];
/// Scores for which lower is better. A score in a name differs from save to save, and is not a
/// setting of the run.
const LOWER_IS_BETTER: [&str; 4] = ["loss", "ppl", "wer", "fid"];
const HIGHER_IS_BETTER: [&str; 6] = ["acc", "accuracy", "bleu", "map", "miou", "psnr"];
const EITHER_IS_BETTER: [&str; 2] = ["val", "score"];
const EPOCHS: [&str; 2] = ["epoch", "ep"];
/// Words that count checkpoints. Beside a step or an epoch, the number after one is a fold or a
/// setting.
const COUNTERS: [&str; 3] = ["checkpoint", "ckpt", "chkpt"];

#[derive(Debug, Clone, PartialEq)]
pub enum Condition {
    Whole,
    Torn(String),
    /// The checkpoint cannot be judged, for the reason given. Its facts are then guessed from its
    /// names.
    Unknown(String),
}

impl Layouts {
    /// Whether a file's name could make it, or its folder, a candidate. Far quicker than the full
    /// check.
    pub fn may_concern(&self, name: &str) -> bool {
        !self.0.is_empty()
            || name == frameworks::ORBAX_METADATA
            || is_tensors(name)
            || unrenamed(name).is_some_and(is_tensors)
    }

    /// Like [`Self::file`], and also a save that still has its temporary name.
    pub fn kept_file(&self, path: &str) -> Option<Candidate> {
        let unfinished = || self.file(unrenamed(path)?).filter(|meant| has_save_name(meant.name()));
        self.file(path)
            .or_else(|| unfinished().map(|_| Candidate { path: path.into(), form: Form::File }))
    }

    /// Judges a candidate at rest. `None` if it is not a checkpoint. A file that `open` refuses
    /// makes it unknown, and never torn.
    pub fn judge_kept(
        &self,
        candidate: &Candidate,
        files: &[File],
        siblings: &[Sibling],
        open: &Open<'_>,
    ) -> Option<(Condition, Facts)> {
        let evidence = Evidence { candidate, files, siblings: Some(siblings), world: 1, open };
        let guess = Facts {
            layout: frameworks::recognised(&evidence).unwrap_or_default().into(),
            step: step_in(name_of(candidate.name().strip_suffix(".h5").unwrap_or(&candidate.path))),
            resumable: may_resume(candidate, files),
            metrics: metrics_in(candidate.name()),
            ..Facts::default()
        };
        let is_named = has_save_name(candidate.name()) || self.described(&candidate.path).is_some();
        let has_optimizer = evidence.has(|path| holds(path) == Holds::Optimizer);
        let unknown = |reason: String| {
            let is_evident = candidate.form != Form::Folder
                || guess.layout != frameworks::PLAIN && !guess.layout.is_empty()
                || evidence.has(|path| is_tensors(path) && frameworks::is_hinted(path));
            (is_evident && (is_named || has_optimizer))
                .then(|| (Condition::Unknown(reason), guess.clone()))
        };
        let unread = |error: io::Error| unknown(error.to_string());
        match self.judge(&evidence) {
            Ok(Verdict::Whole(facts)) => {
                (is_named || facts.resumable).then_some((Condition::Whole, facts))
            }
            // A folder such as `tmp_run` may hold a finished save.
            Ok(Verdict::Torn(reason)) if is_temporary(candidate.name()) => {
                if is_named && evidence.has(|path| self.may_concern(name_of(path))) {
                    Some((Condition::Torn(reason), guess))
                } else {
                    unknown("it has a temporary name".into())
                }
            }
            Ok(Verdict::Torn(reason)) if frameworks::is_marked_unfinished(&evidence) => {
                Some((Condition::Torn(reason), guess))
            }
            Ok(Verdict::Torn(reason)) if self.is_whole_but_for_strays(&evidence) => unknown(reason),
            Ok(Verdict::Torn(reason)) => match self.judge(&Evidence { siblings: None, ..evidence })
            {
                Ok(Verdict::Torn(reason)) => {
                    (is_named || has_optimizer).then_some((Condition::Torn(reason), guess))
                }
                Ok(Verdict::Whole(facts)) => Some((Condition::Unknown(reason), facts)),
                Ok(Verdict::Unrecognised) => None,
                Err(error) => unread(error),
            },
            // Weights alone, in a folder that is named for a step.
            Ok(Verdict::Unrecognised) => {
                let has_weights = evidence.has(|path| holds(path) == Holds::Weights)
                    && evidence.has(|path| is_models(name_of(path)));
                if !is_named || !has_weights || candidate.form != Form::Folder {
                    return None;
                }
                let facts = Facts { layout: "weights".into(), resumable: false, ..guess.clone() };
                let shards = need_named_shards(files).and_then(|()| evidence.need_indexed_shards());
                match shards.and_then(|()| evidence.need_intact().map(drop)) {
                    Ok(()) => Some((Condition::Whole, facts)),
                    Err(Stop::Torn(reason)) => Some((Condition::Torn(reason), facts)),
                    Err(Stop::Unrecognised) => None,
                    Err(Stop::Io(error)) => unread(error),
                }
            }
            Err(error) => unread(error),
        }
    }

    /// Whether a checkpoint is whole apart from stray arrays, which an evaluation may have left
    /// unfinished in it.
    fn is_whole_but_for_strays(&self, evidence: &Evidence<'_>) -> bool {
        let is_own = |file: &&File| {
            ![".npy", ".npz", ".pkl", ".pt", ".h5"].iter().any(|end| file.path.ends_with(end))
                || holds(&file.path) != Holds::Other
                || frameworks::is_hinted(&file.path)
                || file.path == "scheduler.pt"
        };
        let own = Vec::from_iter(evidence.files.iter().filter(is_own).cloned());
        own.len() < evidence.files.len()
            && matches!(
                self.judge(&Evidence { files: &own, siblings: None, ..*evidence }),
                Ok(Verdict::Whole(_))
            )
    }
}

/// Whether a file is named as part of a model. Activations and embeddings are saved as safetensors
/// too.
fn is_models(name: &str) -> bool {
    let known =
        ["model", "weights", "adapter", "adapters", "lora", "consolidated", "config", "params"];
    words(name).any(|word| known.contains(&&*word))
}

/// Requires all the shards that the `-of-N` names promise. The index is written last, so a save
/// without one may still lack some.
fn need_named_shards(files: &[File]) -> Judged<()> {
    let mut seen = BTreeMap::new();
    for shard in files.iter().filter_map(|file| shard_in(&file.path)) {
        seen.entry(shard.pattern).or_insert((0, shard.count)).0 += 1;
    }
    match seen.into_iter().find(|(_, (found, count))| found < count) {
        Some((pattern, (found, _))) => torn(format!("it has only {found} of {pattern}")),
        None => Ok(()),
    }
}

/// The name that a temporary file will be given: `model.pt` for `model.pt.tmp`.
fn unrenamed(path: &str) -> Option<&str> {
    path.rsplit_once('.').filter(|(_, end)| is_temporary(end)).map(|(meant, _)| meant)
}

fn has_save_name(name: &str) -> bool {
    let lower = name.to_lowercase();
    WORDS.iter().any(|word| lower.contains(word))
        || numbers_in(name).any(|number| number.is_progress())
        || name.bytes().all(|byte| byte.is_ascii_digit())
        || is_tensors(name)
            && frameworks::is_hinted(name)
            && step_number(name).is_some_and(|step| step.follows(&SAVED))
}

/// Whether a checkpoint may have optimizer state: in a file of its own, or in one whose name does
/// not say what it holds.
fn may_resume(candidate: &Candidate, files: &[File]) -> bool {
    let largest = files.iter().max_by_key(|file| file.size);
    candidate.form != Form::Folder
        || files.iter().any(|file| holds(&file.path) == Holds::Optimizer)
        || largest.is_some_and(|file| holds(&file.path) != Holds::Weights)
}

impl Candidate {
    /// The candidate's name, with `#` for progress and scores. Unlike [`Self::series`] it keeps
    /// every other number, since `lr0.1_step5.pt` and `lr0.2_step5.pt` in one folder are two runs.
    pub fn lineage(&self, layout: &str) -> String {
        let name = self.name();
        let name = name.split_once(".orbax-checkpoint-tmp").map_or(name, |(step, _)| step);
        let name = unrenamed(name).unwrap_or(name);
        let name = ["tmp-", "tmp_"].iter().find_map(|tmp| name.strip_prefix(tmp)).unwrap_or(name);
        let name = ["-tmp", "_tmp"].iter().find_map(|tmp| name.strip_suffix(tmp)).unwrap_or(name);
        // Folders such as `runs/1` and `lora_2` are as often separate trainings.
        let is_counted = self.form != Form::Folder
            || layout == "orbax"
            || self.name().contains(".orbax-checkpoint-tmp");
        let has_progress = numbers_in(name).any(|number| number.is_progress());
        let has_step =
            numbers_in(name).any(|number| number.is_progress() && !number.follows(&COUNTERS));
        let step = step_number(name).filter(|_| is_counted && !has_progress).map(|step| step.at);
        let (mut lineage, mut done) = (String::new(), 0);
        for number in numbers_in(name) {
            let Number { at, .. } = &number;
            let between = &name[done..at.start];
            let goes_on = done > 0 && between == ".";
            if number.is_progress() && !(has_step && number.follows(&COUNTERS))
                || is_score(&number)
                || step.as_ref() == Some(at)
                || goes_on
            {
                lineage.extend([between, "#"]);
                done = at.end;
            }
        }
        lineage + &name[done..]
    }

    /// Whether saves of this name may well be numbered 1, 2, 3. So are shards, the members of an
    /// ensemble, and the steps of an episode.
    pub fn may_count_by_one(&self) -> bool {
        let numbers = || numbers_in(self.name());
        numbers().any(|number| number.follows(&EPOCHS))
            || numbers().any(|number| number.is_progress() && !number.follows(&COUNTERS))
                && words(self.name()).any(|word| COUNTERS.contains(&&*word))
    }

    /// The scores in the candidate's name, each turned so that the lowest is the best. One whose
    /// sense is unknown is there both ways.
    pub fn shortfalls(&self) -> Vec<f64> {
        let (name, mut found) = (self.name(), Vec::new());
        for number in numbers_in(name).filter(is_score) {
            let rest = &name[number.at.start..];
            let digits = rest.split(|c: char| !c.is_ascii_digit() && c != '.').next();
            let value = digits.and_then(|digits| digits.trim_end_matches('.').parse().ok());
            let value: f64 = value.unwrap_or(f64::INFINITY);
            found.extend((!number.follows(&HIGHER_IS_BETTER)).then_some(value));
            found.extend((!number.follows(&LOWER_IS_BETTER)).then_some(-value));
        }
        found
    }
}

fn is_score(number: &Number) -> bool {
    [&LOWER_IS_BETTER[..], &HIGHER_IS_BETTER, &EITHER_IS_BETTER]
        .iter()
        .any(|words| number.follows(words))
}
