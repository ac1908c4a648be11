//! Which of a run's series has the best claim to the run's own name.

use crate::names::{is_pointers_name, name_of, parent_of, words};
use crate::purpose::{is_auxiliary, occasion_of};

/// How strong a series' claim to the run's name is, weakest first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    /// An optimizer or the like, which never has the name.
    Auxiliary,
    /// A best model, a moving average or an export: not where training has got to.
    Aside,
    Weights,
    Resumable,
}

pub fn rank_of(path: &str, is_resumable: bool) -> Rank {
    let is_average = words(path).any(|word| word == "ema" || word == "swa");
    if is_auxiliary(name_of(path)) {
        Rank::Auxiliary
    } else if occasion_of(path).is_some() || is_average && !is_resumable {
        Rank::Aside
    } else if is_resumable {
        Rank::Resumable
    } else {
        Rank::Weights
    }
}

/// Whether a path is named as the newest state of the training that saved `main`. `last.pt` is, and
/// `critic_latest.pt` beside `actor_4.pt` is not.
pub fn is_latest_of(path: &str, main: &str) -> bool {
    const PLAIN: [&str; 8] =
        ["checkpoint", "ckpt", "last", "latest", "model", "state", "train", "training"];
    let name = name_of(path);
    let is_shared =
        |word: String| PLAIN.contains(&&*word) || words(name_of(main)).any(|own| own == word);
    is_pointers_name(name)
        && parent_of(path) == parent_of(main)
        && words(name.split('.').next().unwrap_or(name)).all(is_shared)
}
