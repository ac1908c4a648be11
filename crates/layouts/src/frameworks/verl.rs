//! verl: `global_step_N/`, with a folder for each role, and `data.pt` once those are saved.

use std::collections::BTreeSet;

use super::{Layout, dcp, megatron};
use crate::evidence::{Judged, torn};
use crate::names::{number_between, parent_of};
use crate::{Certainty, Evidence, Facts, Holds, holds};

pub(super) const LAYOUT: Layout = Layout { name: "verl", tells: |_, _| false, recognises, judge };

const MARKER: &str = "data.pt";

fn step_of(name: &str) -> Option<u64> {
    number_between(name, "global_step_", "")
}

/// `actor/optim_world_size_8_rank_3.pt` is rank 3 of the 8 of `actor/optim`.
fn share_of(path: &str) -> Option<(&str, usize, u64)> {
    let (kind, rest) = path.strip_suffix(".pt")?.split_once("_world_size_")?;
    let (world, rank) = rest.split_once("_rank_")?;
    Some((kind, world.parse::<u16>().ok()?.into(), rank.parse().ok()?))
}

fn recognises(evidence: &Evidence<'_>) -> bool {
    step_of(evidence.name()).is_some()
        && evidence
            .has(|path| path == MARKER || path.starts_with("actor/") || path.starts_with("critic/"))
}

fn judge(evidence: &Evidence<'_>) -> Judged {
    let marker = evidence.need(MARKER)?;
    // Rotation removes the roles' folders and leaves the rest.
    if !evidence.has(|path| path.starts_with("actor/")) {
        return torn("it has no actor");
    }
    evidence.need_before(marker, |path| share_of(path).is_some() && !parent_of(path).is_empty())?;
    let kinds: BTreeSet<_> = evidence
        .files
        .iter()
        .filter_map(|file| share_of(&file.path))
        .map(|(kind, world, _)| (kind, world))
        .collect();
    let mut facts = dcp::need_shards(evidence)?;
    for (kind, world) in kinds {
        let rank_of =
            |path: &str| share_of(path).filter(|share| share.0 == kind).map(|share| share.2);
        facts.ranks = facts.ranks.max(evidence.need_ranks(world, rank_of)?);
    }
    evidence.need_intact()?;
    let step = step_of(evidence.name());
    Ok(Facts {
        certainty: Certainty::Proven,
        step,
        resumable: facts.resumable || evidence.has(|path| holds(path) == Holds::Optimizer),
        pointers: Vec::from_iter(step.map(megatron::tracker)),
        ..facts
    })
}
