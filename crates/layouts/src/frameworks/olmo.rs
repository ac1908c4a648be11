//! OLMo-core: `stepN/`, renamed from `stepN-tmp`. An asynchronous save renames it before the weights are in.

use super::{Layout, dcp};
use crate::evidence::Judged;
use crate::names::number_between;
use crate::{Certainty, Evidence, Facts};

pub(super) const LAYOUT: Layout =
    Layout { name: "olmo-core", tells: |_, _| false, recognises, judge };

const MARKER: &str = ".metadata.json";

fn rank_of(path: &str) -> Option<u64> {
    number_between(path, "train/rank", ".pt")
}

fn recognises(evidence: &Evidence<'_>) -> bool {
    number_between(evidence.name(), "step", "").is_some()
        && evidence.has(|path| {
            path == MARKER || path.starts_with("model_and_optim/") || rank_of(path).is_some()
        })
}

fn judge(evidence: &Evidence<'_>) -> Judged {
    let marker = evidence.need(MARKER)?;
    evidence.need("model_and_optim/.metadata")?;
    let ranks = evidence.need_ranks(evidence.world, rank_of)?;
    evidence.json::<serde::de::IgnoredAny>(marker)?;
    dcp::need_shards(evidence)?;
    evidence.need_intact()?;
    Ok(Facts {
        certainty: Certainty::Proven,
        step: evidence.step(),
        resumable: ranks > 0,
        ranks,
        ..Facts::default()
    })
}
