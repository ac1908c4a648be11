//! The `.metadata` of a PyTorch distributed checkpoint: a pickle that places each item in a shard.

use std::collections::BTreeMap;

use crate::pickle::{Pickle, Value};

/// The longest name that a file system takes.
const NAME_BYTES_MAX: usize = 255;
const OPTIMIZER_WORDS: [&str; 4] = ["optim", "exp_avg", "param_groups", "momentum_buffer"];

#[derive(Debug, Default, PartialEq, Eq)]
pub struct ShardIndex {
    /// For each shard, where its last item ends.
    pub ends: BTreeMap<String, u64>,
    pub has_optimizer: bool,
}

impl ShardIndex {
    /// Parses an index. `None` if it is no pickle, or is over the limit of opcodes.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (pickle, mut index) = (Pickle::parse(bytes)?, Self::default());
        let place = |value| {
            let Value::Text(shard) = pickle.field(value, "relative_path")? else { return None };
            let [offset, length] =
                ["offset", "length"].map(|key| pickle.field(value, key)?.count());
            Some((text(shard)?, offset?.checked_add(length?)?))
        };
        for value in pickle.values() {
            if let Some((shard, end)) = place(value) {
                let known = index.ends.entry(shard.into()).or_default();
                *known = end.max(*known);
            }
            index.has_optimizer = index.has_optimizer
                || pickle.entries(value).any(|(key, _)| {
                    let key = if let Value::Text(key) = key { text(key) } else { None };
                    key.is_some_and(|key| OPTIMIZER_WORDS.iter().any(|word| key.contains(word)))
                });
        }
        Some(index)
    }
}

fn text(bytes: &[u8]) -> Option<&str> {
    str::from_utf8(bytes.get(..bytes.len().min(NAME_BYTES_MAX))?).ok()
}
