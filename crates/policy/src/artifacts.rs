//! Which folders hold what a job makes on the side, such as evaluation output and logs.

const SIDE_OUTPUT: [&str; 14] = [
    "eval",
    "evals",
    "evaluation",
    "evaluations",
    "predictions",
    "preds",
    "generations",
    "samples",
    "rollouts",
    "traces",
    "profiler",
    "logs",
    "tensorboard",
    "wandb",
];
/// Words that mark a folder as an evaluation's input, rather than its output.
const INPUT: [&str; 9] =
    ["data", "dataset", "datasets", "set", "sets", "benchmark", "benchmarks", "model", "models"];

/// Whether a folder holds artifacts, judging by the words of its name.
pub fn is_artifact_folder(name: &str) -> bool {
    let has = |known: &[&str]| {
        let mut words = name.split(|c: char| !c.is_alphabetic());
        words.any(|word| known.iter().any(|known| word.eq_ignore_ascii_case(known)))
    };
    has(&SIDE_OUTPUT) && !has(&INPUT)
}
