//! Reading paths: their parts, their numbers, and the words before those.

use std::collections::BTreeMap;
use std::ops::Range;

/// Words after which a number counts progress. The most specific come first.
const PROGRESS: [&str; 10] =
    ["step", "steps", "ba", "iter", "iteration", "epoch", "ep", "checkpoint", "ckpt", "chkpt"];
/// More words after which a number counts progress. These do not make a folder a checkpoint.
const MORE_PROGRESS: [&str; 7] =
    ["it", "iters", "iterations", "itr", "snapshot", "update", "updates"];
/// Words before which a number counts progress, as in `ppo_2048_steps.zip`.
const UNITS: [&str; 5] = ["epochs", "iterations", "iters", "steps", "updates"];
/// Words after which a number tells apart the shares of one save.
const SHARES: [&str; 5] = ["rank", "shard", "part", "node", "worker"];
/// Words after which a number tells apart the parts of one model.
const PARTS: [&str; 8] = ["stage", "expert", "layer", "block", "pp", "tp", "gpu", "device"];
/// Words after which a number tells apart trainings that run side by side.
const SIBLINGS: [&str; 6] = ["fold", "seed", "trial", "run", "task", "client"];
/// Words after which a number is a score, which differs from save to save.
const SCORES: [&str; 14] = [
    "acc", "accuracy", "auc", "bleu", "dice", "fid", "loss", "map", "miou", "ppl", "psnr",
    "reward", "score", "wer",
];
const TEMPORARY: [&str; 3] = ["tmp", "temp", "partial"];

/// A run of digits in a path.
#[derive(Debug, Clone)]
pub struct Number {
    pub at: Range<usize>,
    /// The letters before the number, in lower case, past one `_`, `-`, `=` or `.`.
    word: String,
    /// Whether the number's surroundings show it to be a step, though its word does not.
    is_step_by_place: bool,
}

impl Number {
    pub fn word(&self) -> &str {
        &self.word
    }

    pub fn is_score(&self) -> bool {
        self.follows(&SCORES)
    }

    pub(crate) fn is_sibling(&self) -> bool {
        self.follows(&SIBLINGS)
    }

    pub fn is_share(&self) -> bool {
        self.follows(&SHARES)
    }

    pub fn is_progress(&self) -> bool {
        self.follows(&PROGRESS) || self.follows(&MORE_PROGRESS) || self.is_step_by_place
    }

    pub(crate) fn follows(&self, words: &[&str]) -> bool {
        words.contains(&&*self.word)
    }

    /// Whether the next save is likely to have a different number here.
    pub fn moves_on(&self) -> bool {
        self.is_step_by_place || !self.is_share() && !self.is_sibling() && !self.follows(&PARTS)
    }
}

pub fn numbers_in(path: &str) -> impl Iterator<Item = Number> {
    let mut end = 0;
    std::iter::from_fn(move || {
        let start = end + path[end..].find(|c: char| c.is_ascii_digit())?;
        end = path[start..]
            .find(|c: char| !c.is_ascii_digit())
            .map_or(path.len(), |length| start + length);
        let before = path[..start].strip_suffix(['_', '-', '=', '.']).unwrap_or(&path[..start]);
        let word = before[before.trim_end_matches(char::is_alphabetic).len()..].to_lowercase();
        let is_step_by_place = has_unit(&path[end..])
            || word == "batch" && before.contains("epoch")
            // A folder `epochs_20/` is more often one trial of a sweep.
            || word == "epochs" && !path[end..].contains('/') && path[end..].contains('.')
            || is_step_folder(path, start..end);
        Some(Number { at: start..end, word, is_step_by_place })
    })
}

/// Whether what follows a number starts with a unit of progress that has no number of its own.
fn has_unit(after: &str) -> bool {
    let after = after.strip_prefix(['_', '-']).unwrap_or(after);
    UNITS.iter().filter_map(|unit| after.strip_prefix(unit)).any(|rest| {
        let rest = rest.strip_prefix(['_', '-', '=']).unwrap_or(rest);
        !rest.starts_with(|c: char| c.is_ascii_digit())
    })
}

/// Whether a number names a step's folder, as in `checkpoints/000100` and `checkpoints/2500`.
/// Trials and ranks are numbered 0, 1, 2.
fn is_step_folder(path: &str, at: Range<usize>) -> bool {
    let digits = &path[at.clone()];
    let is_padded = digits.len() >= 4 && digits.starts_with('0');
    let is_round = (3..=7).contains(&digits.len()) && digits.ends_with('0');
    (is_padded || is_round)
        && (at.end == path.len() || path[at.end..].starts_with('/'))
        && path[..at.start]
            .strip_suffix('/')
            .is_some_and(|parent| has_checkpoint_word(name_of(parent)))
}

pub(crate) fn has_checkpoint_word(text: &str) -> bool {
    words(text)
        .any(|word| ["checkpoint", "checkpoints", "chkpt", "ckpt", "ckpts"].contains(&&*word))
}

/// The digits that fill a name between `before` and `after`.
pub(crate) fn number_between(name: &str, before: &str, after: &str) -> Option<u64> {
    let digits = name.strip_prefix(before)?.strip_suffix(after)?;
    digits.parse().ok().filter(|_| digits.bytes().all(|byte| byte.is_ascii_digit()))
}

pub fn step_in(path: &str) -> Option<u64> {
    path[step_number(path)?.at].parse().ok()
}

/// The number after a word for progress, or else the last whole one that stands apart. `resnet50.pt` has none.
pub(crate) fn step_number(path: &str) -> Option<Number> {
    let numbers: Vec<_> =
        numbers_in(path).filter(|number| number.moves_on() && !is_in_date(path, number)).collect();
    let stands_apart = |Number { at, .. }: &&Number| {
        let is_decimal = path[at.end..]
            .strip_prefix('.')
            .is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()));
        !is_decimal && !path[..at.start].ends_with(|c: char| c.is_alphabetic() || c == '.')
    };
    let named =
        PROGRESS.iter().find_map(|word| numbers.iter().rfind(|number| number.word == *word));
    let named = named.or_else(|| numbers.iter().rfind(|number| number.is_progress()));
    named.or_else(|| numbers.iter().rfind(stands_apart)).cloned()
}

/// Whether a name has a date in it.
pub fn is_dated(name: &str) -> bool {
    numbers_in(name).any(|number| is_in_date(name, &number))
}

/// Whether a number is part of a stamp such as Ray's `checkpoint_2026-05-04_09-30-10.52`.
fn is_in_date(path: &str, number: &Number) -> bool {
    const DATE: &[u8] = b"0000-00-00";
    let before = path[..number.at.start]
        .trim_end_matches(|c: char| c.is_ascii_digit() || "-_.:".contains(c));
    let is_date = |text: &[u8]| {
        text.iter()
            .zip(DATE)
            .all(|(own, date)| own == date || own.is_ascii_digit() && *date == b'0')
    };
    let starts = number.at.start + 1 - before.len();
    path.as_bytes()[before.len()..].windows(DATE.len()).take(starts).any(is_date)
}

/// The metrics in a name, such as Lightning's `val_loss=0.41`.
pub(crate) fn metrics_in(name: &str) -> BTreeMap<String, f64> {
    let metric = |(at, _): (usize, &str)| {
        let key = name[..at].rsplit(['-', '=']).next()?;
        let rest = &name[at + 1..];
        let sign = usize::from(rest.starts_with('-'));
        let digits = rest[sign..].find(|c: char| !c.is_ascii_digit() && c != '.');
        let value = rest[..digits.map_or(rest.len(), |digits| sign + digits)].trim_end_matches('.');
        let value: f64 = value.parse().ok()?;
        (key != "step" && !key.is_empty() && value.is_finite()).then(|| (key.into(), value))
    };
    name.match_indices('=').filter_map(metric).collect()
}

pub fn words(name: &str) -> impl Iterator<Item = String> {
    name.split(|c: char| !c.is_alphabetic()).filter(|word| !word.is_empty()).map(str::to_lowercase)
}

/// Whether a name is that of something that moves on with each save, such as `latest`.
pub fn is_pointers_name(name: &str) -> bool {
    let name = name.to_lowercase();
    name.contains("latest") || name.starts_with("last") || name.ends_with("-last")
}

/// Whether a folder is named for nothing but a point in training, as `step-500` and `ep1-ba20` are.
pub(crate) fn is_checkpoints(name: &str) -> bool {
    let is_progress = |word: String| PROGRESS.contains(&&*word);
    let is_filler = |word: &String| TEMPORARY.contains(&&**word) || word == "global";
    let is_stepped = numbers_in(name).next().is_some()
        && words(name).any(is_progress)
        && words(name).filter(|word| !is_filler(word)).all(is_progress);
    is_stepped || name.ends_with(".ckpt") || name.contains(".orbax-checkpoint-tmp")
}

/// One of the files that weights are split into.
pub struct Shard {
    /// The shard's name, with `*` for its number.
    pub pattern: String,
    pub count: u64,
}

/// Parses a name such as `model-00002-of-00005.gguf`.
pub fn shard_in(name: &str) -> Option<Shard> {
    let (before, after) = name.rsplit_once("-of-")?;
    let stem = before.trim_end_matches(|c: char| c.is_ascii_digit());
    let count = after.split('.').next()?.parse().ok().filter(|_| stem.len() < before.len())?;
    Some(Shard { pattern: format!("{stem}*-of-{after}"), count })
}

/// Whether a path is named as something that will be renamed. `temp_0.07` and `partial_finetune`
/// are settings.
pub fn is_temporary(path: &str) -> bool {
    let is_passing = |name: &str| {
        let words = Vec::from_iter(name.split(|c: char| !c.is_alphanumeric()));
        let is_setting = |at: usize| match words[at..] {
            ["temp", whole, part, ..] => {
                whole.len() == 1
                    && part.parse::<u64>().is_ok()
                    && name.contains(&format!("{whole}.{part}"))
            }
            ["partial", next, ..] => {
                at + 2 == words.len()
                    && !name.contains('.')
                    && next.chars().all(char::is_alphabetic)
                    && !has_checkpoint_word(next)
            }
            _ => false,
        };
        (0..words.len()).any(|at| TEMPORARY.contains(&words[at]) && !is_setting(at))
    };
    let may_be = TEMPORARY.iter().any(|word| path.contains(word));
    may_be && (path.split('/').any(is_passing) || name_of(path).starts_with(".tmp"))
}

pub fn name_of(path: &str) -> &str {
    path.rsplit_once('/').map_or(path, |(_, name)| name)
}

pub fn parent_of(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(parent, _)| parent)
}

pub fn join(folder: &str, name: &str) -> String {
    if folder.is_empty() { name.into() } else { format!("{folder}/{name}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_setting_is_no_temporary_name() {
        for path in
            ["temp_0.07/model.pt", "model_temp=1.5.pt", "partial_finetune/model.pt", "attempt.pt"]
        {
            assert!(!is_temporary(path), "{path}");
        }
        for path in
            ["temp_100/model.pt", "temp_5.pt", "ckpt.pt.partial", "partial_ckpt/a", "a/.tmpX1"]
        {
            assert!(is_temporary(path), "{path}");
        }
    }

    #[test]
    fn a_step_is_not_taken_from_a_metric_a_rank_or_a_model_name() {
        let paths = [
            "epoch=3-step=700.ckpt",
            "model_epoch2_loss0.41.pt",
            "ckpt_0012_0.95.pt",
            "resnet50.pt",
            "ep1-ba20-rank0.pt",
            "model_rank_3.pt",
        ];
        assert_eq!(paths.map(step_in), [Some(700), Some(2), Some(12), None, Some(20), None]);
    }

    #[test]
    fn a_date_is_no_step() {
        let paths =
            ["checkpoint_2026-05-04_09-30-10.52", "2026-05-04/ckpt_7.pt", "7_2026-05-04.pt"];
        assert_eq!(paths.map(step_in), [None, Some(7), Some(7)]);
    }

    #[test]
    fn metrics_are_read_from_a_name() {
        let found = metrics_in("gpt--val_loss=-0.41-step=700-epoch=3.ckpt");
        assert_eq!(found, [("epoch".into(), 3.0), ("val_loss".into(), -0.41)].into());
    }
}
