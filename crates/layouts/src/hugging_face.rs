//! The Hugging Face Trainer: `checkpoint-N/`, written in place, with `trainer_state.json` last.

use std::collections::BTreeMap;
use std::io;

use serde::Deserialize;
use serde_json::Value;

use crate::{Evidence, Facts, File, Holds, Layout, Verdict, holds, name_of};

const MARKER: &str = "trainer_state.json";
/// Present while a save that a signal began is under way.
const INCOMPLETE: &str = "checkpoint-is-incomplete.txt";
const ARGUMENTS: &str = "training_args.bin";

/// How the names of the files that `save_pretrained` writes begin. The Trainer starts with those.
const EXPORT: [&str; 13] = [
    ".tmp",
    "README.md",
    "adapter_",
    "added_tokens.",
    "chat_template.",
    "config.json",
    "generation_config.json",
    "merges.",
    "model-0",
    "model.safetensors",
    "special_tokens_map.",
    "tokenizer",
    "vocab.",
];

pub(crate) struct Trainer;

#[derive(Deserialize)]
struct State {
    global_step: u64,
    best_model_checkpoint: Option<String>,
    #[serde(default)]
    log_history: Vec<BTreeMap<String, Value>>,
}

/// `model.safetensors.index.json` and its kin.
#[derive(Deserialize)]
struct Shards {
    weight_map: BTreeMap<String, String>,
}

impl Layout for Trainer {
    fn name(&self) -> &'static str {
        "hf-trainer"
    }

    fn is_folder(&self) -> bool {
        true
    }

    fn claim<'a>(&self, path: &'a str, is_folder: bool) -> Option<&'a str> {
        let folders = path.match_indices('/').map(|(end, _)| &path[..end]);
        folders.chain(is_folder.then_some(path)).find(|folder| step_of(folder).is_some())
    }

    fn looks_finished(&self, files: &[File]) -> bool {
        files.iter().any(|file| file.path == MARKER && file.size > 0)
    }

    fn may_be_begun(&self, files: &[File]) -> bool {
        files.iter().all(|file| EXPORT.iter().any(|start| file.path.starts_with(start)))
    }

    fn judge(&self, evidence: &Evidence<'_>) -> io::Result<Verdict> {
        let torn = |reason: String| Ok(Verdict::Torn(reason));
        if evidence.file(INCOMPLETE).is_some() {
            return torn(format!("it holds {INCOMPLETE}"));
        }
        let Some(marker) = evidence.file(MARKER) else {
            // Other tools use the same folder names, and none of them writes the Trainer's arguments.
            let mut is_trainers = evidence.file(ARGUMENTS).is_some();
            if self.may_be_begun(evidence.files) {
                let weights =
                    evidence.files.iter().rfind(|file| holds(&file.path) == Holds::Weights);
                is_trainers =
                    weights.map_or(Ok(true), |weights| is_cut_short(evidence, weights))?;
            }
            return if is_trainers {
                torn(format!("it has no {MARKER}"))
            } else {
                Ok(Verdict::Unrecognised)
            };
        };
        let Some(state) = evidence.json::<State>(marker)? else {
            return torn(format!("{MARKER} is unfinished"));
        };
        let is_amendment = |file: &File| {
            file.modified > marker.modified
                && !file.path.contains('/')
                && holds(&file.path) == Holds::Weights
        };
        match find_fault(evidence, marker)? {
            Some(fault) => torn(fault),
            None if evidence.files.iter().any(is_amendment) => {
                Ok(Verdict::Amended(facts(evidence, &state)))
            }
            None => Ok(Verdict::Whole(facts(evidence, &state))),
        }
    }
}

fn step_of(folder: &str) -> Option<u64> {
    let digits = name_of(folder).strip_prefix("checkpoint-")?;
    digits.parse().ok().filter(|_| digits.bytes().all(|byte| byte.is_ascii_digit()))
}

fn find_fault(evidence: &Evidence<'_>, marker: &File) -> io::Result<Option<String>> {
    if !evidence.files.iter().any(|file| holds(&file.path) == Holds::Weights) {
        return Ok(Some("it has no weights".into()));
    }
    for file in evidence.files {
        let path = &file.path;
        // The main process writes these before the marker, so a later one is from a second save.
        let precedes_marker = ["optimizer.pt", "scheduler.pt", ARGUMENTS].contains(&&**path);
        if precedes_marker && file.modified > marker.modified {
            return Ok(Some(format!("{path} was written after {MARKER}")));
        }
        if is_cut_short(evidence, file)? {
            return Ok(Some(format!("{path} is cut short")));
        }
        if path.ends_with(".index.json") && !path.contains('/') {
            let Some(shards) = evidence.json::<Shards>(file)? else {
                return Ok(Some(format!("{path} is unfinished")));
            };
            if let Some(shard) =
                shards.weight_map.values().find(|shard| evidence.file(shard).is_none())
            {
                return Ok(Some(format!("{shard} is missing")));
            }
        }
    }
    // Ranks write theirs with no barrier before the marker.
    let rank = |file: &File| {
        file.path.strip_prefix("rng_state_")?.strip_suffix(".pth")?.parse::<usize>().ok()
    };
    let ranks: Vec<_> = evidence.files.iter().filter_map(rank).collect();
    let lacking = (0..ranks.len().max(2)).find(|rank| !ranks.is_empty() && !ranks.contains(rank));
    Ok(lacking.map(|rank| format!("rng_state_{rank}.pth is missing")))
}

/// Whether it is, or begins as, a container that does not parse.
fn is_cut_short(evidence: &Evidence<'_>, file: &File) -> io::Result<bool> {
    let is_container = match file.path.rsplit_once('.') {
        Some((_, "safetensors")) => true,
        Some((_, "pt" | "pth" | "bin")) if file.size < 4 => holds(&file.path) != Holds::Other,
        Some((_, "pt" | "pth" | "bin")) => (evidence.open)(file)?.read_vec(0, 4)? == b"PK\x03\x04",
        _ => false,
    };
    Ok(is_container && evidence.outline(file)?.format.is_none())
}

fn facts(evidence: &Evidence<'_>, state: &State) -> Facts {
    let has = |start: &str| evidence.files.iter().any(|file| file.path.starts_with(start));
    // DeepSpeed keeps its optimizer and scheduler together, in `global_stepN/`.
    let has_optimizer = has("optimizer") && has("scheduler") || has("global_step");
    let parent = &evidence.path[..evidence.path.len() - name_of(evidence.path).len()];
    let best =
        state.best_model_checkpoint.as_deref().map(|best| name_of(best.trim_end_matches('/')));
    let best = best.filter(|best| step_of(best).is_some()).map(|best| format!("{parent}{best}"));
    let mut metrics = BTreeMap::new();
    for (name, value) in state.log_history.iter().flatten().filter(|(name, _)| *name != "step") {
        // A loss that has become NaN must not show as its last finite value.
        match value.as_f64() {
            Some(value) => metrics.insert(name.clone(), value),
            None => metrics.remove(name),
        };
    }
    Facts {
        step: Some(state.global_step),
        resumable: has_optimizer && has("rng_state"),
        companions: best.into_iter().filter(|best| best != evidence.path).collect(),
        metrics,
    }
}
