//! verl: `global_step_N/`, and in it `data.pt` once the shards are saved. Its RL trainers have a
//! folder for each role. Its SFT trainers have none, and may write a `data_R.pt` for each replica.

use std::collections::BTreeSet;

use super::{Layout, dcp, megatron};
use crate::evidence::{Judged, torn};
use crate::names::number_between;
use crate::{Certainty, Evidence, Facts, Holds, holds};

pub(super) const LAYOUT: Layout = Layout { name: "verl", tells: |_, _| false, recognises, judge };

const MARKER: &str = "data.pt";

fn step_of(name: &str) -> Option<u64> {
    number_between(name, "global_step_", "")
}

/// A shard's kind, world size and rank: `actor/optim_world_size_8_rank_3.pt` is rank 3 of the 8 of
/// `actor/optim`.
fn share_of(path: &str) -> Option<(&str, usize, u64)> {
    let (kind, rest) = path.strip_suffix(".pt")?.split_once("_world_size_")?;
    let (world, rank) = rest.split_once("_rank_")?;
    Some((kind, world.parse::<u16>().ok()?.into(), rank.parse().ok()?))
}

/// The one rank that reads a file. Each rank loads only the files that are named for it and for its
/// job's size.
pub(crate) fn sole_reader(path: &str, world: u64) -> Option<u64> {
    share_of(path).filter(|(_, own, _)| *own as u64 == world).map(|(.., rank)| rank)
}

fn recognises(evidence: &Evidence<'_>) -> bool {
    step_of(evidence.name()).is_some()
        && evidence.has(|path| {
            path == MARKER || is_roles(path) || share_of(path).is_some() || is_engines(path)
        })
}

fn is_roles(path: &str) -> bool {
    path.starts_with("actor/") || path.starts_with("critic/")
}

/// Whether a path is where the Megatron engine puts its shards.
fn is_engines(path: &str) -> bool {
    path.starts_with("dist_ckpt/") || path.starts_with("model/dist_ckpt/")
}

fn replica_of(path: &str) -> Option<u64> {
    number_between(path, "data_", ".pt")
}

fn judge(evidence: &Evidence<'_>) -> Judged {
    let marker = evidence.need(MARKER).or_else(|no_marker| match evidence.file("data_0.pt") {
        Some(first) => evidence.need_ranks(0, replica_of).map(|_| first),
        None => Err(no_marker),
    })?;
    // Rotation removes the weights and leaves the rest.
    let is_weights = |path: &str| {
        path.starts_with("actor/") || path.starts_with("model_world_size") || is_engines(path)
    };
    if !evidence.has(is_weights) {
        return torn("it has no actor");
    }
    evidence.need_before(marker, |path| share_of(path).is_some() && is_roles(path))?;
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
        // Replicas write their `data_R.pt` with no barrier, and nothing says how many there are.
        certainty: if marker.path == MARKER { Certainty::Proven } else { Certainty::Unmarked },
        step,
        resumable: facts.resumable || evidence.has(|path| holds(path) == Holds::Optimizer),
        pointers: Vec::from_iter(step.map(megatron::tracker)),
        ..facts
    })
}
