//! What differs between two checkpoints beyond their files: metrics, settings and tensors.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use serde::Serialize;
use serde_json::{Value, json};
use tender_codec::{Pickle, PickleNode, TorchArchive};
use tender_pool::{Error, Held, Kind, Pool, Progress, Version};
use tender_weights::{Weight, Weights, WeightsChoice};

const CONFIG_BYTES_MAX: u64 = 1 << 20;
/// The Trainer's pickled `TrainingArguments`.
const ARGUMENTS: &str = "training_args.bin";

/// A value that differs. `old` or `new` is null on the side that lacks it.
#[derive(Serialize)]
pub struct ValueChange {
    /// The file that a config's key is in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    pub name: String,
    pub old: Value,
    pub new: Value,
}

#[derive(Default, Serialize)]
pub struct Details {
    pub metrics: Vec<ValueChange>,
    pub config: Vec<ValueChange>,
    /// The tensors that differ. Each side has the tensor's `dtype` and `shape`.
    pub tensors: Vec<ValueChange>,
    /// How many tensors are equal, if both versions have weights that can be read.
    pub same_tensors: Option<usize>,
}

impl Details {
    /// Whether `diff` looks at the keys of a file that has changed.
    pub fn is_config(path: &str) -> bool {
        let name = path.rsplit('/').next().unwrap_or(path);
        path.matches('/').count() <= 1 && (name == ARGUMENTS || name.ends_with("config.json"))
    }

    /// Compares two versions. `configs` are the paths of the config files that have changed.
    pub fn of(
        pool: &Pool,
        versions: [&Version; 2],
        configs: &[String],
        progress: &Progress,
    ) -> Result<Self> {
        let state = pool.state();
        let metrics = versions.map(|version| {
            let all =
                state.find(&version.name, version.number).map(Held::metrics).unwrap_or_default();
            all.into_iter().map(|(name, metric)| (name.to_owned(), metric.value.into())).collect()
        });
        let mut details = Self { metrics: changes(None, metrics), ..Self::default() };
        for path in configs {
            let [old, new] = versions.map(|version| settings(pool, version, path));
            details.config.extend(
                old?.zip(new?).map(|both| changes(Some(path), both.into())).unwrap_or_default(),
            );
        }
        let has_weights = |version: &Version| {
            version.has_tensors() || !matches!(version.kind, Kind::Dataset | Kind::Derived)
        };
        if versions.into_iter().all(has_weights) {
            match details.compare_tensors(pool, versions, progress) {
                Err(Error::Missing(_)) => {}
                Err(error @ (Error::Refused(_) | Error::Storage(_))) => {
                    pool.warn(&format!("tensors are not compared: {error}"))
                }
                other => other?,
            }
        }
        Ok(details)
    }

    fn compare_tensors(
        &mut self,
        pool: &Pool,
        versions: [&Version; 2],
        progress: &Progress,
    ) -> tender_pool::Result<()> {
        let [old, new] = versions
            .map(|version| Weights::of(&pool.reading(version), version, &WeightsChoice::default()));
        let (old, new) = (old?, new?);
        let changed = tender_weights::compare(&old, &new, progress)?;
        let described = |weight: Option<&Weight>| {
            weight.map_or(Value::Null, |own| json!({"dtype": own.dtype.torch, "shape": own.shape}))
        };
        self.same_tensors = Some(
            new.tensors.len() - changed.iter().filter(|change| change.sides[1].is_some()).count(),
        );
        self.tensors.extend(changed.into_iter().map(|change| {
            let [old, new] = change.sides.map(described);
            ValueChange { path: None, name: change.name.into(), old, new }
        }));
        Ok(())
    }
}

fn changes(path: Option<&String>, [old, new]: [BTreeMap<String, Value>; 2]) -> Vec<ValueChange> {
    let change = |name: &String| {
        let [old, new] = [&old, &new].map(|side| side.get(name).cloned().unwrap_or_default());
        (old != new).then(|| ValueChange { path: path.cloned(), name: name.clone(), old, new })
    };
    BTreeSet::from_iter(old.keys().chain(new.keys())).into_iter().filter_map(change).collect()
}

/// A config's values by their keys, joined by dots. `None` if it cannot be read as one.
fn settings(pool: &Pool, version: &Version, path: &str) -> Result<Option<BTreeMap<String, Value>>> {
    let (reader, mut flat) = (pool.reading(version), BTreeMap::new());
    let entry = reader.lookup(version, path.as_bytes())?;
    let Some(entry) =
        entry.filter(|entry| entry.file().is_some_and(|file| file.size <= CONFIG_BYTES_MAX))
    else {
        return Ok(None);
    };
    let bytes = reader.read_to_vec(version, &entry)?;
    let parsed = if path.ends_with(ARGUMENTS) {
        arguments(&bytes)
    } else {
        serde_json::from_slice(&bytes).ok()
    };
    let Some(Value::Object(top)) = parsed else { return Ok(None) };
    let mut waiting = Vec::from_iter(top);
    while let Some((key, value)) = waiting.pop() {
        match value {
            Value::Object(inner) => waiting
                .extend(inner.into_iter().map(|(own, value)| (format!("{key}.{own}"), value))),
            // PEFT writes this set in any order.
            Value::Array(mut names) if key == "target_modules" => {
                names.sort_by_key(Value::to_string);
                flat.insert(key, names.into());
            }
            value => _ = flat.insert(key, value),
        }
    }
    Ok(Some(flat))
}

/// The Trainer's arguments that are plain values or members of an enum, except the Hub's token.
fn arguments(bytes: &[u8]) -> Option<Value> {
    let archive = TorchArchive::open(&bytes, 0..bytes.len() as u64).ok()??;
    let pickle = Pickle::read(&archive.pickle)?;
    let plain = |value: PickleNode<'_>| {
        value.scalar().or_else(|| value.arguments()?.items().next()?.text().map(Into::into))
    };
    let all = pickle
        .top()
        .state()?
        .entries()
        .filter_map(|(key, value)| Some((key.text()?, plain(value)?)));
    Some(all.filter(|(key, _)| !key.starts_with('_') && !key.ends_with("_token")).collect())
}
