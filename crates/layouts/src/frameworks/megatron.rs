//! Megatron-LM: `iter_0001000/`, as a distributed checkpoint or a folder for each rank. The tracker
//! beside it is rewritten once all ranks have finished, and without one the job starts from nothing.

use super::{Layout, dcp};
use crate::evidence::{Judged, torn};
use crate::names::number_between;
use crate::{Evidence, Facts, Holds, Pointer, holds};

pub(super) const LAYOUT: Layout =
    Layout { name: "megatron", tells: |_, _| false, recognises, judge };

pub(crate) const TRACKER: &str = "latest_checkpointed_iteration.txt";
const METADATA: &str = "metadata.json";

pub(super) fn tracker(step: u64) -> Pointer {
    Pointer { name: TRACKER.into(), target: step.to_string(), is_link: false }
}

fn step_of(name: &str) -> Option<u64> {
    number_between(name, "iter_", "").filter(|_| name.len() == "iter_0001000".len())
}

fn recognises(evidence: &Evidence<'_>) -> bool {
    step_of(evidence.name()).is_some()
        && evidence
            .has(|path| dcp::is_shard(path) || path.starts_with("mp_rank_") || path == "common.pt")
}

fn judge(evidence: &Evidence<'_>) -> Judged {
    let step = step_of(evidence.name()).unwrap_or_default();
    let legacy = evidence.files.iter().filter(|file| file.path.starts_with("mp_rank_"));
    let last = match legacy.max_by_key(|file| file.modified) {
        Some(last) => last,
        // `torch_dist` writes `metadata.json` last. `fsdp_dtensor` and `torch_dcp` are bare DCP.
        None if evidence.file("common.pt").or(evidence.file(METADATA)).is_some() => {
            evidence.need(METADATA)?
        }
        None => evidence.need(".metadata")?,
    };
    evidence.need_pointer(TRACKER, &step.to_string(), last)?;
    evidence.need_ranks(0, |path| path.strip_prefix("mp_rank_")?.get(..2)?.parse().ok())?;
    if !evidence.has(|path| dcp::is_shard(path) || path.ends_with("/model_optim_rng.pt")) {
        return torn("it has no weights");
    }
    let shards = dcp::need_shards(evidence)?;
    let has_optimizer = evidence.need_intact()?.iter().any(|saved| saved.has_optimizer);
    Ok(Facts {
        step: Some(step),
        resumable: shards.resumable
            || has_optimizer
            || evidence.has(|path| holds(path) == Holds::Optimizer),
        pointers: vec![tracker(step)],
        ..shards
    })
}
