//! The Hugging Face Trainer: `checkpoint-N/`, written in place, with `trainer_state.json` last.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use super::{Layout, accelerate, dcp};
use crate::evidence::{Judged, torn};
use crate::names::{join, name_of, number_between};
use crate::{Certainty, Evidence, Facts, File, Holds, holds};

pub(super) const LAYOUT: Layout =
    Layout { name: "hf-trainer", tells: |_, _| false, recognises, judge };

const MARKER: &str = "trainer_state.json";
/// The file that is present while a save triggered by a signal is under way.
const INCOMPLETE: &str = "checkpoint-is-incomplete.txt";
const ARGUMENTS: &str = "training_args.bin";

/// How the names of the files that `save_pretrained` writes begin. The Trainer starts with those.
const EXPORT: [&str; 14] = [
    ".tmp",
    "README.md",
    "adapter_",
    "added_tokens.",
    "chat_template.",
    "config.json",
    "diffusion_pytorch_model",
    "generation_config.json",
    "merges.",
    "model-0",
    "model.safetensors",
    "special_tokens_map.",
    "tokenizer",
    "vocab.",
];

#[derive(Deserialize)]
struct TrainerState {
    global_step: u64,
    best_model_checkpoint: Option<String>,
    #[serde(default)]
    log_history: Vec<BTreeMap<String, Value>>,
}

pub(super) fn is_exported(name: &str) -> bool {
    name == ARGUMENTS || EXPORT.iter().any(|start| name.starts_with(start))
}

pub(super) fn is_named(name: &str) -> bool {
    number_between(name, "checkpoint-", "").is_some()
}

fn rank_of(path: &str) -> Option<u64> {
    number_between(path, "rng_state_", ".pth")
}

/// Whether a folder is the Trainer's. Other tools use the same folder names, but not these files.
fn recognises(evidence: &Evidence<'_>) -> bool {
    let is_trainers = |path: &str| {
        [MARKER, INCOMPLETE].contains(&path)
            || rank_of(path).is_some()
            || path.starts_with("pytorch_model_fsdp") && !evidence.has(accelerate::is_telling)
    };
    // `save_model` writes the arguments too, and nothing that a resume needs.
    let has_state = |path: &str| path.starts_with("global_step") || path.starts_with("optimizer");
    is_named(evidence.name())
        && (evidence.has(is_trainers)
            || evidence.file(ARGUMENTS).is_some() && evidence.has(has_state))
}

/// Judges a folder that has only the Trainer's first files. Whole weights alone may be another
/// script's export. Less than that is a save that was cut short.
pub(super) fn judge_start(evidence: &Evidence<'_>) -> Judged<()> {
    if !is_named(evidence.name()) || evidence.has(|path| !is_exported(path)) {
        return Ok(());
    }
    match evidence.files.iter().rfind(|file| holds(&file.path) == Holds::Weights) {
        Some(weights) if !evidence.survey(weights)?.is_cut_short => Ok(()),
        _ => torn(format!("it has no {MARKER}")),
    }
}

fn judge(evidence: &Evidence<'_>) -> Judged {
    if evidence.file(INCOMPLETE).is_some() {
        return torn(format!("it holds {INCOMPLETE}"));
    }
    let marker = evidence.need(MARKER)?;
    if !evidence.has(|path| holds(path) == Holds::Weights) {
        return torn("it has no weights");
    }
    evidence
        .need_before(marker, |path| ["optimizer.pt", "scheduler.pt", ARGUMENTS].contains(&path))?;
    // Ranks write their RNG state with no barrier before the marker.
    let ranks = evidence.need_ranks(evidence.world.max(2), rank_of)?;
    let state: TrainerState = evidence.json(marker)?;
    dcp::need_shards(evidence)?;
    evidence.need_intact()?;
    evidence.need_indexed_shards()?;

    let is_amendment = |file: &File| {
        file.modified > marker.modified
            && !file.path.contains('/')
            && (holds(&file.path) == Holds::Weights || is_exported(&file.path))
    };
    let has = |start: &str| evidence.has(|path| path.starts_with(start));
    // DeepSpeed keeps its optimizer and scheduler together, in `global_stepN/`.
    let has_optimizer = has("optimizer") && has("scheduler") || has("global_step");
    let best =
        state.best_model_checkpoint.as_deref().map(|best| name_of(best.trim_end_matches('/')));
    let best = best.filter(|best| is_named(best) && *best != evidence.name());
    let (metrics, metric_steps) = last_logged(&state);
    Ok(Facts {
        certainty: if evidence.files.iter().any(is_amendment) {
            Certainty::Amended
        } else {
            Certainty::Proven
        },
        step: Some(state.global_step),
        resumable: has_optimizer && has("rng_state"),
        ranks,
        companions: best.map(|best| join(evidence.candidate.parent(), best)).into_iter().collect(),
        metrics,
        metric_steps,
        ..Facts::default()
    })
}

/// Each metric's last value, and the steps of those that were logged before the checkpoint's.
fn last_logged(state: &TrainerState) -> (BTreeMap<String, f64>, BTreeMap<String, u64>) {
    let mut last = BTreeMap::new();
    for row in &state.log_history {
        let step = row.get("step").and_then(Value::as_u64).filter(|step| *step < state.global_step);
        last.extend(
            row.iter()
                .filter(|(name, _)| *name != "step")
                .map(|(name, value)| (name, (value, step))),
        );
    }
    let (mut metrics, mut steps) = (BTreeMap::new(), BTreeMap::new());
    for (name, (value, step)) in last {
        // A loss that has become NaN must not show as its last finite value.
        if let Some(value) = value.as_f64() {
            metrics.insert(name.clone(), value);
            steps.extend(step.map(|step| (name.clone(), step)));
        }
    }
    (metrics, steps)
}
