//! DeepSpeed: a folder for each tag, written in place. Rank 0 then rewrites `latest` beside it,
//! without waiting for the others, so the shards are counted too.

use std::collections::{BTreeMap, BTreeSet};

use super::Layout;
use super::companions::named_by;
use crate::evidence::{Judged, torn};
use crate::names::name_of;
use crate::{Evidence, Facts, Holds, Pointer, holds};

pub(super) const LAYOUT: Layout = Layout {
    name: "deepspeed",
    tells: |_, name| is_telling(name),
    recognises: |evidence| evidence.has(is_telling),
    judge,
};

pub(super) const POINTER: &str = "latest";
const MODEL: &str = "_model_states.pt";
const OPTIMIZER: &str = "_optim_states.pt";

fn is_telling(name: &str) -> bool {
    name.ends_with(MODEL) || name.ends_with(OPTIMIZER)
}

/// A ZeRO shard's rank among the replicas, and what its counterparts on the others end with.
fn shard_of(path: &str) -> Option<(u64, &str)> {
    let (rank, rest) = name_of(path).split_once("zero_pp_rank_")?.1.split_once('_')?;
    Some((rank.parse().ok()?, rest))
}

/// The one rank that reads each optimizer shard. Each replica loads only its own. With no other
/// parallelism, a replica's number is its rank.
pub(crate) fn sole_readers<'a>(
    paths: impl Iterator<Item = &'a str> + Clone,
    world: u64,
) -> BTreeMap<&'a str, u64> {
    let shards = paths.clone().filter(|path| path.ends_with(OPTIMIZER));
    let readers = BTreeMap::from_iter(shards.filter_map(|path| Some((path, shard_of(path)?.0))));
    let is_split = paths.map(name_of).any(|name| is_telling(name) && !name.contains("mp_rank_00"));
    let ranks = BTreeSet::from_iter(readers.values().copied());
    if !is_split && ranks.into_iter().eq(0..world) { readers } else { BTreeMap::new() }
}

fn judge(evidence: &Evidence<'_>) -> Judged {
    let Some(model) =
        evidence.files.iter().find(|file| file.path.ends_with(&format!("mp_rank_00{MODEL}")))
    else {
        return torn(format!("it has no mp_rank_00{MODEL}"));
    };
    // Lightning and Accelerate give DeepSpeed a folder of its own, and the pointer is then inside.
    let is_nested = model.path.contains('/');
    if is_nested {
        evidence.need(POINTER)?;
    } else {
        evidence.need_pointer(POINTER, evidence.name(), model)?;
    }
    let saved = evidence.need_intact()?;
    let state = evidence.survey(model)?.torch.unwrap_or_default();
    let count = |key: &str| state.counts.get(key).map_or(0, |&count| count.min(1 << 24) as usize);

    let kinds: BTreeSet<_> =
        evidence.files.iter().filter_map(|file| Some(shard_of(&file.path)?.1)).collect();
    let replicas = evidence.need_ranks(count("dp_world_size"), |path| Some(shard_of(path)?.0))?;
    for kind in &kinds {
        evidence.need_ranks(replicas, |path| {
            shard_of(path).filter(|(_, rest)| rest == kind).map(|(rank, _)| rank)
        })?;
    }
    let ranks = replicas * kinds.iter().filter(|kind| kind.ends_with(OPTIMIZER)).count();
    if (1..evidence.world.max(replicas * count("mp_world_size"))).contains(&ranks) {
        return torn(format!("only {ranks} ranks have saved their share"));
    }
    let pointer = Pointer { name: POINTER.into(), target: evidence.name().into(), is_link: false };
    Ok(Facts {
        step: state.step.or(evidence.step()),
        resumable: evidence.has(|path| holds(path) == Holds::Optimizer)
            || saved.iter().any(|saved| saved.has_optimizer),
        ranks,
        companions: named_by(evidence.candidate, &saved),
        pointers: Vec::from_iter((!is_nested).then_some(pointer)),
        ..Facts::default()
    })
}
