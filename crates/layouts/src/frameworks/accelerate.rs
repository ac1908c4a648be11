//! Accelerate's `save_state`, which diffusers' scripts use: any folder, written in place, with each
//! rank's `random_states_R.pkl` after the rest.

use super::Layout;
use crate::evidence::Judged;
use crate::names::{name_of, number_between};
use crate::{Certainty, Evidence, Facts, Holds, holds};

pub(super) const LAYOUT: Layout = Layout {
    name: "accelerate",
    tells: |_, name| is_telling(name),
    recognises: |evidence| evidence.has(is_telling),
    judge,
};

fn rank_of(name: &str) -> Option<u64> {
    number_between(name, "random_states_", ".pkl")
}

pub(super) fn is_rank_file(name: &str) -> bool {
    rank_of(name).is_some()
}

/// Whether a name is `optimizer.bin`, `optimizer_1.bin` or a similar state file.
pub(super) fn is_state(name: &str) -> bool {
    ["optimizer", "scheduler", "sampler", "dl_state_dict"]
        .iter()
        .any(|start| name.starts_with(start))
        && name.ends_with(".bin")
}

pub(super) fn is_telling(name: &str) -> bool {
    is_rank_file(name) || is_state(name) || is_custom(name)
}

fn is_custom(name: &str) -> bool {
    number_between(name, "custom_checkpoint_", ".pkl").is_some()
}

pub(super) fn is_member(name: &str) -> bool {
    is_telling(name) || name == "scaler.pt" || holds(name) == Holds::Weights
}

fn judge(evidence: &Evidence<'_>) -> Judged {
    let marker = evidence.need("random_states_0.pkl")?;
    evidence.need_before(marker, |path| {
        is_state(path) || holds(path) == Holds::Weights && !path.contains('/')
    })?;
    let ranks = evidence.need_all_ranks_or_one(rank_of)?;
    evidence.need_intact()?;
    // Accelerate's automatic names count saves, and nothing in the files gives the step.
    let is_automatic = name_of(evidence.candidate.parent()) == "checkpoints"
        && number_between(evidence.name(), "checkpoint_", "").is_some();
    Ok(Facts {
        certainty: if ranks < evidence.world { Certainty::Unmarked } else { Certainty::Marked },
        step: evidence.step().filter(|_| !is_automatic),
        resumable: evidence.has(|path| holds(path) == Holds::Optimizer),
        ranks,
        ..Facts::default()
    })
}
