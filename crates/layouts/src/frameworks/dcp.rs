//! PyTorch's distributed checkpoints, bare or as torchtitan, Composer and NeMo name them: each
//! rank's shards in place, then `.metadata` by a rename. A second save leaves the old one there meanwhile.

use std::collections::BTreeSet;

use tender_codec::ShardIndex;

use super::companions::named_by;
use super::{Layout, plain};
use crate::evidence::{Judged, torn};
use crate::names::{join, metrics_in, name_of, number_between, parent_of};
use crate::{Certainty, Evidence, Facts, File, Holds, holds};

pub(super) const LAYOUT: Layout = Layout { name: "dcp", tells, recognises, judge };

const INDEX: &str = ".metadata";
/// The index that torchtitan's last save has when it is told to export.
const EXPORT: &str = "model.safetensors.index.json";

fn rank_of(name: &str) -> Option<u64> {
    name.strip_prefix("__")?.strip_suffix(".distcp")?.split_once('_')?.0.parse().ok()
}

pub(super) fn is_shard(name: &str) -> bool {
    name.ends_with(".distcp")
}

pub(super) fn is_member(name: &str) -> bool {
    is_shard(name) || name == INDEX || number_between(name, "__", INDEX).is_some()
}

/// Whether an entry marks its folder as a checkpoint. NeMo puts the shards in `weights/`, beside
/// `context/`.
fn tells(folder: &str, name: &str) -> bool {
    is_shard(name) || is_nemos(folder) && ["weights", "context"].contains(&name)
}

fn is_nemos(folder: &str) -> bool {
    folder.contains("step=") || folder.contains("epoch=") || folder.ends_with("-last")
}

fn recognises(evidence: &Evidence<'_>) -> bool {
    evidence.has(is_shard)
        || evidence.file(INDEX).is_some()
        || evidence.name().starts_with("step-") && evidence.file(EXPORT).is_some()
}

fn judge(evidence: &Evidence<'_>) -> Judged {
    let name = evidence.name();
    let mut facts = need_shards(evidence)?;
    let saved = evidence.need_intact()?;
    evidence.need_indexed_shards()?;
    // Lightning adds its own state afterwards.
    if name.ends_with(".ckpt") && evidence.file("metadata.json").is_none() {
        evidence.need("meta.pt")?;
    }
    // A script that saves several checkpoints into one folder may have another to come.
    if evidence.file(INDEX).is_none() && !facts.resumable {
        facts.certainty = Certainty::Unmarked;
    }
    facts.resumable |= saved.iter().any(|saved| saved.has_optimizer);
    if plain::is_composers(name) {
        facts.pointers = vec![plain::composers_link(0, name)];
        facts.layout = "composer".into();
    } else if name.ends_with(".ckpt") || is_nemos(name) {
        facts.layout = "lightning".into();
    }
    let step = evidence.step().or(saved.iter().find_map(|saved| saved.step));
    let companions = named_by(evidence.candidate, &saved);
    Ok(Facts { step, metrics: metrics_in(name), companions, ..facts })
}

/// Checks each folder of shards against its index. Returns what the shards and indexes show.
pub(super) fn need_shards(evidence: &Evidence<'_>) -> Judged {
    let members = evidence.files.iter().filter(|file| is_member(name_of(&file.path)));
    let folders: BTreeSet<_> = members.map(|file| parent_of(&file.path)).collect();
    let mut facts = Facts::default();
    for folder in folders {
        let rank_here = |path: &str| rank_of(name_of(path)).filter(|_| parent_of(path) == folder);
        let indexes = match evidence.file(&join(folder, INDEX)) {
            Some(index) => vec![index],
            // Without collectives, each rank writes an index of its own.
            None if evidence.file(&join(folder, &format!("__0{INDEX}"))).is_some() => {
                let ranks = 0..evidence.need_ranks(evidence.world, rank_here)?;
                ranks
                    .map(|rank| evidence.need(&join(folder, &format!("__{rank}{INDEX}"))))
                    .collect::<Judged<_>>()?
            }
            None => return torn(format!("it has no {}", join(folder, INDEX))),
        };
        for index in indexes {
            facts.resumable |= need_listed(evidence, folder, index)?;
        }
        facts.ranks = facts.ranks.max(
            evidence
                .files
                .iter()
                .filter_map(|file| rank_here(&file.path))
                .collect::<BTreeSet<_>>()
                .len(),
        );
    }
    facts.resumable |= evidence.has(|path| holds(path) == Holds::Optimizer);
    Ok(facts)
}

/// Requires every shard that an index lists. Returns whether the index has optimizer state, or may
/// have.
fn need_listed(evidence: &Evidence<'_>, folder: &str, index: &File) -> Judged<bool> {
    evidence.need(&index.path)?;
    let parsed = ShardIndex::parse(&evidence.read(index)?).filter(|parsed| !parsed.ends.is_empty());
    let Some(ShardIndex { ends, has_optimizer }) = parsed else {
        // The index is too large to parse, so check the shards themselves.
        let is_here = |path: &str| is_shard(path) && parent_of(path) == folder;
        evidence.need_before(index, is_here)?;
        evidence
            .need_ranks(evidence.world, |path| rank_of(name_of(path)).filter(|_| is_here(path)))?;
        for shard in evidence.files.iter().filter(|file| is_here(&file.path)) {
            if evidence.survey(shard)?.is_cut_short {
                return torn(format!("{} is cut short", shard.path));
            }
        }
        return if evidence.has(is_here) { Ok(true) } else { torn("it has no shards") };
    };
    evidence
        .need_before(index, |path| parent_of(path) == folder && ends.contains_key(name_of(path)))?;
    for (shard, end) in &ends {
        let shard = evidence.need(&join(folder, shard))?;
        if shard.size < *end || is_unwritten(evidence, shard)? {
            return torn(format!("{} is cut short", shard.path));
        }
    }
    Ok(has_optimizer)
}

/// Whether a shard is still being filled in. A deferred save has its full size from the start, and
/// its last archive's end is written last.
fn is_unwritten(evidence: &Evidence<'_>, shard: &File) -> Judged<bool> {
    const END_BYTES: usize = 22;
    let (None, Some(start)) = (&shard.survey, shard.size.checked_sub(END_BYTES as u64)) else {
        return Ok(false);
    };
    let file = (evidence.open)(shard)?;
    Ok(file.read_vec(0, 4)? == b"PK\x03\x04" && file.read_vec(start, END_BYTES)? == [0; END_BYTES])
}
