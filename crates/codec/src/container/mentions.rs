//! The other files that a `torch.save` dictionary mentions, as the job spelt their paths.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::PickleNode;
use crate::pickle::Pickle;

pub(super) const CALLBACKS_MAX: usize = 16;

/// A longer list of checkpoints is taken for a history of all saves, and not the few that are kept.
const LISTED_MAX: usize = 8;
const LISTED_EXTENSIONS: [&str; 5] = [".pt", ".pth", ".ckpt", ".tar", ".bin"];

/// How deep, and in how many dictionaries, the best checkpoint's path is looked for. Lightning has
/// it in `callbacks`, and mmengine in `message_hub`, each three deep.
const TABLE_DEPTH: usize = 4;
const TABLES_AT_ONE_DEPTH_MAX: usize = 256;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Mentions {
    /// The texts under keys such as `best_model_path`.
    pub best: BTreeSet<String>,
    /// The checkpoints in the dictionary's lists and tables, such as a list of the best three.
    pub listed: BTreeSet<String>,
    /// The folders that Lightning's callbacks save in.
    pub folders: BTreeSet<String>,
    /// For each metric that a Lightning callback monitors, the files whose score it last took. The
    /// callback repeats that score in every save until another is among the best.
    pub scored: BTreeMap<String, BTreeSet<String>>,
}

impl Mentions {
    pub(super) fn of(pickle: &Pickle<'_>) -> Self {
        let tables = tables(pickle.top());
        // A Lightning callback that monitors nothing calls its newest checkpoint the best.
        let is_scoring = |table: &PickleNode<'_>| {
            table.get("monitor").is_none_or(|own| own.short_text().is_some())
        };
        let mut scored = BTreeMap::<_, BTreeSet<_>>::new();
        for (metric, path) in tables.iter().filter_map(last_scored).take(CALLBACKS_MAX) {
            scored.entry(metric.into()).or_default().insert(path.into());
        }
        Self {
            best: texts(tables.iter().copied().filter(is_scoring), |key| key.starts_with("best")),
            listed: listed(pickle),
            folders: texts(tables.iter().copied(), |key| key == "dirpath"),
            scored,
        }
    }
}

/// What a Lightning callback monitors, and the last file that it added to its best.
fn last_scored<'a>(callback: &PickleNode<'a>) -> Option<(&'a str, &'a str)> {
    let metric = callback.get("monitor")?.short_text()?;
    Some((metric, callback.get("best_k_models")?.entries().last()?.0.short_text()?))
}

/// See [`Mentions::listed`]. A path under a name of its own, such as `resume`, is only a setting.
fn listed(pickle: &Pickle<'_>) -> BTreeSet<String> {
    let is_entry = |key: PickleNode<'_>| {
        key.short_text().is_none_or(|key| ["path", "file", "filename"].contains(&key))
    };
    let members = pickle.nodes().flat_map(|node| {
        let values = node.entries().filter(|(key, _)| is_entry(*key)).map(|(_, value)| value);
        node.items().chain(node.entries().map(|(key, _)| key)).chain(values)
    });
    let is_path = |text: &&str| LISTED_EXTENSIONS.iter().any(|end| text.ends_with(end));
    let mut paths = BTreeSet::new();
    for path in members.filter_map(PickleNode::short_text).filter(is_path) {
        if paths.insert(path) && paths.len() > LISTED_MAX {
            return BTreeSet::new();
        }
    }
    paths.into_iter().map(String::from).collect()
}

/// The dictionaries with texts for keys, from the top down.
fn tables(top: PickleNode<'_>) -> Vec<PickleNode<'_>> {
    let (mut all, mut seen, mut level) = (vec![top], BTreeSet::new(), 0..1);
    for _ in 1..TABLE_DEPTH {
        let inner = all[level.clone()].iter().flat_map(|table| table.entries());
        let is_new_table = |value: &PickleNode<'_>| {
            value.entries().next().is_some_and(|(key, _)| key.short_text().is_some())
                && seen.insert(value.identity())
        };
        let inner = inner.map(|(_, value)| value).filter(is_new_table);
        all.extend(Vec::from_iter(inner.take(TABLES_AT_ONE_DEPTH_MAX)));
        level = level.end..all.len();
    }
    all
}

/// The texts that these dictionaries have under some keys.
fn texts<'a>(
    tables: impl Iterator<Item = PickleNode<'a>>,
    is_wanted: impl Fn(&str) -> bool,
) -> BTreeSet<String> {
    let entries = tables.flat_map(PickleNode::entries);
    let wanted = entries.filter(|(key, _)| key.short_text().is_some_and(&is_wanted));
    let texts = wanted.filter_map(|(_, value)| value.short_text()).filter(|text| !text.is_empty());
    texts.take(CALLBACKS_MAX).map(String::from).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The pickle of `{"best_path": text}`.
    fn best_in(text: &str) -> BTreeSet<String> {
        let length = (text.len() as u32).to_le_bytes();
        let bytes = [b"\x80\x02}\x8c\x09best_pathX", &length[..], text.as_bytes(), b"s."].concat();
        Mentions::of(&Pickle::parse(&bytes).unwrap()).best
    }

    #[test]
    fn a_text_that_is_too_long_for_a_path_is_not_copied() {
        assert_eq!(best_in("a.pt"), ["a.pt".into()].into());
        assert_eq!(best_in(&"a".repeat(2000)), BTreeSet::new());
    }
}
