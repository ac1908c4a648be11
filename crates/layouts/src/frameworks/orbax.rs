//! Orbax: a folder for each step, renamed from a temporary one or closed by `commit_success.txt`.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use super::Layout;
use crate::evidence::{Judged, torn};
use crate::names::name_of;
use crate::{Certainty, Evidence, Facts};

pub(super) const LAYOUT: Layout = Layout {
    name: "orbax",
    tells: |_, name| name == METADATA,
    recognises: |evidence| evidence.file(METADATA).is_some(),
    judge,
};

pub(crate) const METADATA: &str = "_CHECKPOINT_METADATA";
const COMMITTED: &str = "commit_success.txt";
/// How Optax and Flax name an optimizer's state, as an item or as a key of a tree.
const OPTIMIZER_WORDS: [&str; 4] = ["opt_state", "optimizer", "'mu'", "'trace'"];

#[derive(Deserialize)]
struct Metadata {
    commit_timestamp_nsecs: Option<u64>,
    #[serde(default)]
    metrics: Value,
}

fn judge(evidence: &Evidence<'_>) -> Judged {
    let metadata: Metadata = evidence.json(evidence.need(METADATA)?)?;
    if metadata.commit_timestamp_nsecs.is_none() && evidence.file(COMMITTED).is_none() {
        return torn(format!("it has no {COMMITTED}"));
    }
    let is_optimizers = |text: &str| OPTIMIZER_WORDS.iter().any(|word| text.contains(word));
    let mut resumable = evidence.has(is_optimizers);
    for tree in evidence.files.iter().filter(|file| name_of(&file.path) == "_METADATA") {
        resumable = resumable || is_optimizers(&String::from_utf8_lossy(&evidence.read(tree)?));
    }
    let item = evidence.file("metrics/metrics").and_then(|file| evidence.json::<Value>(file).ok());
    let tables =
        [Some(&metadata.metrics), item.as_ref()].into_iter().flatten().filter_map(Value::as_object);
    let metrics: BTreeMap<_, _> = tables
        .flatten()
        .filter_map(|(name, value)| Some((name.clone(), value.as_f64()?)))
        .collect();
    Ok(Facts {
        certainty: Certainty::Proven,
        step: evidence.step(),
        resumable,
        metrics,
        ..Facts::default()
    })
}
