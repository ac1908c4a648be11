//! What a path in a job's output folder is for, going by its words.

use crate::frameworks::TRACKER;
use crate::names::{
    Number, has_checkpoint_word, is_temporary, name_of, numbers_in, parent_of, words,
};
use crate::roles::{has_extension, is_by_product, is_tensors};

/// Words for what a job writes now and then, beside the state that it resumes from.
const OCCASIONAL: [&str; 6] = ["best", "top", "final", "export", "exported", "merged"];
/// Words for what a model puts out. A step in such a name is when it was made, and no later one
/// replaces it.
const RESULTS: [&str; 28] = [
    "activations",
    "embedding",
    "embeddings",
    "eval",
    "evals",
    "evaluation",
    "features",
    "generations",
    "grads",
    "images",
    "logits",
    "metrics",
    "plots",
    "pred",
    "prediction",
    "predictions",
    "preds",
    "profile",
    "result",
    "results",
    "rollout",
    "rollouts",
    "sample",
    "samples",
    "scores",
    "stats",
    "trace",
    "videos",
];
/// The words in `RESULTS` that also name parts of a model.
const PARTS: [&str; 5] = ["embedding", "embeddings", "eval", "features", "stats"];
/// Words for state that is of no use without the weights that it was saved with.
const AUXILIARY: [&str; 17] = [
    "adam",
    "adamw",
    "buffer",
    "dataloader",
    "loader",
    "opt",
    "optim",
    "optimiser",
    "optimizer",
    "optimizers",
    "recipe",
    "replay",
    "rng",
    "sampler",
    "scaler",
    "sched",
    "scheduler",
];
const POINTING: [&str; 8] =
    ["best", "current", "last", "latest", "manager", "resume", "top", "topk"];

fn first_word_among(path: &str, among: &[&'static str]) -> Option<&'static str> {
    words(path).find_map(|word| among.iter().copied().find(|known| word == *known))
}

fn stem_of(name: &str) -> &str {
    name.rsplit_once('.').map_or(name, |(stem, _)| stem)
}

/// The word that shows a path to be written only sometimes, as `best` does.
pub fn occasion_of(path: &str) -> Option<&'static str> {
    first_word_among(stem_of(name_of(path)), &OCCASIONAL)
        .or_else(|| first_word_among(name_of(parent_of(path)), &OCCASIONAL))
        .or_else(|| is_result(path).then_some("result"))
}

/// Whether a path is named as predictions, samples or the like. `ckpt_eval_loss=0.4.pt` is not.
pub fn is_result(path: &str) -> bool {
    let (name, folder) = (name_of(path), name_of(parent_of(path)));
    let is_state = |text: &str| {
        has_checkpoint_word(text)
            || first_word_among(text, &["best", "last", "loss", "model", "state", "weights"])
                .is_some()
    };
    // `results/` and `eval/` are as often a trainer's whole output folder.
    let is_results_folder = first_word_among(folder, &RESULTS)
        .is_some_and(|word| !["result", "results"].contains(&word))
        && !is_state(folder);
    // `eval_net.pth` and `obs_stats.pkl`, saved over and over, are parts of a model.
    let may_be_part = is_tensors(name) && !stem_of(name).contains(|c: char| c.is_ascii_digit());
    let is_telling =
        |word: String| RESULTS.contains(&&*word) && !(may_be_part && PARTS.contains(&&*word));
    !is_state(name) && !is_auxiliary(path) && (words(name).any(is_telling) || is_results_folder)
}

/// Whether a name leaves it open if the file is a part of the model or what an evaluation put out.
pub fn may_be_result(path: &str) -> bool {
    let name = name_of(path);
    first_word_among(name, &PARTS).is_some()
        && first_word_among(name, &["model", "net", "network", "state"]).is_none()
}

/// Whether a path is named as an optimizer, a scheduler or the like.
pub fn is_auxiliary(path: &str) -> bool {
    let name = name_of(path);
    let words = Vec::from_iter(words(name));
    // OPT is also a model: `opt-125m.pt`.
    let is_opt_model =
        name.starts_with("opt-") && words.iter().any(|word| word == "m" || word == "b");
    let says_weights = words.first().is_some_and(|first| first == "model")
        && words.iter().any(|word| word == "and" || word == "adam" || word == "adamw");
    words.iter().any(|word| AUXILIARY.contains(&&**word)) && !is_opt_model && !says_weights
}

/// Whether a file is a note (settings, a counter or a marker): small text that goes with a save,
/// and holds no tensors.
pub fn is_note(path: &str) -> bool {
    const TEXT: [&str; 14] = [
        "cfg", "ini", "jinja", "json", "lock", "md", "py", "sh", "toml", "tsv", "txt", "xml",
        "yaml", "yml",
    ];
    has_extension(path, &TEXT)
}

/// Whether a file that is not named like a checkpoint could still be something that a job resumes
/// from. Logs, most results, code, a database's journal and the marks that layouts look after are not.
pub fn may_hold_state(path: &str) -> bool {
    const TOOLS: [&str; 5] = ["__pycache__", "mlruns", "node_modules", "tensorboard", "wandb"];
    const NEVER: [&str; 12] = [
        "arrow", "done", "err", "ipynb", "lock", "md", "out", "parquet", "pid", "py", "sh", "wandb",
    ];
    if is_by_product(path) {
        return false;
    }
    let name = name_of(path);
    let is_log =
        first_word_among(name, &["log", "logs", "stderr", "stdout"]).is_some() && !is_tensors(name);
    let is_mark = name == TRACKER
        || ["-unfinished", "-journal", "-wal", "-shm"].iter().any(|end| name.ends_with(end));
    let may_be_part = is_tensors(name) && first_word_among(name, &PARTS).is_some();
    let is_hidden =
        name.strip_prefix('.').is_some_and(|rest| rest.contains('.') || !is_progress_note(rest));
    !(is_log
        || is_mark
        || is_hidden
        || is_temporary(path)
        || is_result(path) && !may_be_part
        || has_extension(name, &NEVER)
        || TOOLS.contains(&name)
        || parent_of(path).split('/').any(|part| part.starts_with('.') || TOOLS.contains(&part)))
}

/// Whether a note is named as one that says where training has got to.
pub fn is_progress_note(path: &str) -> bool {
    const WORDS: [&str; 6] = ["epoch", "iter", "iteration", "resume", "state", "step"];
    let name = name_of(path);
    has_checkpoint_word(name) || first_word_among(name, &WORDS).is_some()
}

/// Whether a note is named as one that holds the names of checkpoints.
pub fn may_name_checkpoints(path: &str) -> bool {
    let name = name_of(path);
    has_checkpoint_word(name) || first_word_among(name, &POINTING).is_some()
}

/// What tells a path's training from others in the same output folder: `seed_3/`, `lr0.01/`,
/// `fold2`, or a Hydra trial's `1/`. Empty for most paths.
pub fn training_of(path: &str) -> String {
    let folder = training_folder(path);
    let siblings =
        numbers_in(path).filter(|number| number.is_sibling() && number.at.start >= folder.len());
    siblings.fold(folder.into(), |training, number| {
        format!("{training} {}{}", number.word(), &path[number.at.clone()])
    })
}

/// The start of a path, up to the last folder that is named for a trial or a setting.
pub fn training_folder(path: &str) -> &str {
    const SETTINGS: [&str; 16] = [
        "alpha",
        "beta",
        "bs",
        "depth",
        "dim",
        "dropout",
        "exp",
        "experiment",
        "gamma",
        "hidden",
        "layers",
        "lr",
        "size",
        "version",
        "wd",
        "width",
    ];
    let names_a_trial = |number: &Number| {
        let at = &number.at;
        let is_only_digits =
            (at.start == 0 || path[..at.start].ends_with('/')) && path[at.end..].starts_with('/');
        !number.is_progress()
            && (is_only_digits || number.is_sibling() || number.follows(&SETTINGS))
    };
    let last = numbers_in(parent_of(path)).filter(names_a_trial).last();
    last.and_then(|number| Some(&path[..number.at.end + path[number.at.end..].find('/')?]))
        .unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn results_are_told_from_checkpoints_that_are_named_for_a_score() {
        for path in ["preds_step_10.npy", "samples/step_10.pt", "embeddings_3.pt"] {
            assert!(is_result(path), "{path}");
        }
        for path in ["ckpt_eval_loss=0.4.pt", "results/step_10.pt", "eval/model_3.pt"] {
            assert!(!is_result(path), "{path}");
        }
    }

    #[test]
    fn a_models_parts_and_counters_may_hold_state_whatever_their_words() {
        for path in
            ["eval_net.pth", "obs_stats.pkl", "embeddings_100.pt", ".step", "temp_0.07/a.json"]
        {
            assert!(may_hold_state(path), "{path}");
        }
        for path in ["preds_10.pt", "eval_results.json", ".ckpt_5.pt", ".nfs0001", ".cache/state"] {
            assert!(!may_hold_state(path), "{path}");
        }
    }

    #[test]
    fn an_optimizers_file_is_told_from_a_model_with_such_a_word() {
        let paths = ["epoch.002.opt.pt", "optim_000100.pt", "opt-125m.pt", "model_adamw.pt"];
        assert_eq!(paths.map(is_auxiliary), [true, true, false, false]);
    }

    #[test]
    fn trials_are_separate_trainings_and_roles_are_not() {
        let of = training_of;
        assert_ne!(of("sweep/0/checkpoint.pt"), of("sweep/1/checkpoint.pt"));
        assert_ne!(of("model_fold1.pt"), of("model_fold2.pt"));
        assert_eq!(of("model_fold1.pt"), of("optimizer_fold1.pt"));
        assert_eq!(of("actor/step_1"), of("critic/step_2"));
        assert_eq!(of("checkpoints/000100/model.pt"), of("checkpoints/000200/model.pt"));
    }
}
