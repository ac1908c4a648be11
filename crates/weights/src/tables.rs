//! Which of a checkpoint's dictionaries is the model. Where that is not clear, the user is asked.

use tender_pool::Result;

use crate::files::CheckpointFiles;

/// The keys that scripts keep a model's state under, likeliest first.
const MODEL_KEYS: [&str; 11] = [
    "state_dict",
    "model",
    "model_state_dict",
    "model_state",
    "model_dict",
    "module",
    "net",
    "network",
    "weights",
    "params",
    "model_weights",
];
/// Keys that only hold other things.
const OUTER_KEYS: [&str; 5] = ["app", "app_state", "state", "checkpoint", "train_state"];
const KEYS_SHOWN: usize = 8;

type Named<T> = Vec<(String, T)>;

/// A dictionary with tensors directly in it.
pub(crate) struct TensorDict<'a, T> {
    /// The keys that lead to the dictionary.
    pub(crate) keys: Vec<String>,
    pub(crate) tensors: Vec<(&'a str, T)>,
}

pub(crate) fn is_optimizers(key: &str) -> bool {
    key == "opt"
        || key == "param_groups"
        || key.starts_with("opt_")
        || key.to_lowercase().contains("optim")
}

pub(crate) fn is_model_key(key: &str) -> bool {
    MODEL_KEYS.contains(&key)
}

/// Whether a tensor is named as PyTorch's layers name their own.
pub(crate) fn is_parameter(name: &str) -> bool {
    name.rsplit('.').next().is_some_and(|last| {
        last.starts_with("weight") && last != "weights" || last.starts_with("bias")
    })
}

impl<T> TensorDict<'_, T> {
    fn key(&self) -> String {
        self.keys.join(".")
    }

    fn has_parameters(&self) -> bool {
        self.tensors.iter().any(|(name, _)| is_parameter(name))
    }

    /// If the dictionary is the model or a part of it, how many of its keys lead to the model.
    fn model_depth(&self) -> Option<usize> {
        let known = self
            .keys
            .iter()
            .take_while(|key| is_model_key(key) || OUTER_KEYS.contains(&key.as_str()));
        let depth =
            (1..).zip(known).filter(|(_, key)| is_model_key(key)).last().map(|(depth, _)| depth);
        depth.or((self.keys.is_empty() && self.has_parameters()).then_some(0))
    }

    /// How likely the dictionary is to be the model. Lower is likelier.
    fn rank(&self) -> Option<(bool, usize, Option<usize>)> {
        let depth = self.model_depth()?;
        let place = MODEL_KEYS
            .iter()
            .position(|key| self.keys[..depth].last().is_some_and(|last| last == key));
        Some((depth < self.keys.len(), depth, place))
    }
}

enum Chosen {
    /// These keys, and all that is below them.
    Within(Vec<String>),
    /// The table at the top, and none below it.
    Top,
    Unclear,
}

fn choose<T>(tables: &[TensorDict<'_, T>]) -> Chosen {
    if let Some((table, (_, depth, _))) =
        tables.iter().filter_map(|own| Some((own, own.rank()?))).min_by_key(|(_, rank)| *rank)
    {
        return if depth == 0 { Chosen::Top } else { Chosen::Within(table.keys[..depth].to_vec()) };
    }
    let has_parameters = tables.iter().any(TensorDict::has_parameters);
    match Vec::from_iter(tables.iter().filter(|table| table.has_parameters() == has_parameters))[..]
    {
        [] => Chosen::Top,
        [only] => Chosen::Within(only.keys.clone()),
        _ => Chosen::Unclear,
    }
}

fn list<'a, T: 'a>(tables: impl IntoIterator<Item = &'a TensorDict<'a, T>>) -> String {
    Vec::from_iter(tables.into_iter().take(KEYS_SHOWN).map(|table| format!("{:?}", table.key())))
        .join(", ")
}

/// The model's tensors, with the keys that lead to it. A dictionary inside it gives its key to its tensors' names.
/// There are none if the file has only an optimizer's.
pub(crate) fn model<T>(
    files: &CheckpointFiles,
    path: &str,
    key: Option<&str>,
    mut tables: Vec<TensorDict<'_, T>>,
) -> Result<(Vec<String>, Named<T>)> {
    if !key.is_some_and(is_optimizers) {
        tables.retain(|table| !table.keys.iter().any(|key| is_optimizers(key)));
    }
    let chosen = match key {
        Some(key) => {
            let mut starts = tables
                .iter()
                .flat_map(|table| (0..=table.keys.len()).map(|depth| &table.keys[..depth]));
            match starts.find(|keys| keys.join(".") == key) {
                Some(keys) => Chosen::Within(keys.to_vec()),
                None => {
                    return files.refuse(
                        path,
                        format_args!(
                            "has no tensors under {key:?}; it has some under {}",
                            list(&tables)
                        ),
                    );
                }
            }
        }
        None => choose(&tables),
    };
    let (keys, is_deep) = match chosen {
        Chosen::Within(keys) => (keys, true),
        Chosen::Top => (Vec::new(), false),
        Chosen::Unclear => {
            return files.refuse(
                path,
                format_args!(
                    "has tensors under {}; choose one with --key, or all with --key ''",
                    list(&tables)
                ),
            );
        }
    };
    let (own, others): (Vec<_>, Vec<_>) = tables
        .into_iter()
        .partition(|table| table.keys == keys || is_deep && table.keys.starts_with(&keys));
    let left_out = list(others.iter().filter(|table| table.has_parameters() && key.is_none()));
    if !left_out.is_empty() {
        files.reader.warn(&format!("{path} in {} also has weights under {left_out}, which are left out; --key chooses them", files.version));
    }
    let named = own.into_iter().flat_map(|table| {
        let start = String::from_iter(table.keys[keys.len()..].iter().map(|key| format!("{key}.")));
        table.tensors.into_iter().map(move |(name, value)| (format!("{start}{name}"), value))
    });
    let tensors = named.collect();
    Ok((keys, tensors))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What is chosen among `tables`, each of which is written `KEYS:NAME`.
    fn chosen(tables: &str) -> String {
        let table = |text: &'static str| {
            let (keys, name) = text.split_once(':').unwrap_or_default();
            TensorDict {
                keys: keys.split_terminator('/').map(String::from).collect(),
                tensors: vec![(name, ())],
            }
        };
        match choose(&Vec::from_iter(tables.to_owned().leak().split(' ').map(table))) {
            Chosen::Within(keys) => keys.join("/"),
            Chosen::Top => "top".into(),
            Chosen::Unclear => "?".into(),
        }
    }

    #[test]
    fn the_model_is_chosen_only_where_that_is_clear() {
        for (tables, expected) in [
            (":mAP_0.5 model:a.weight", "model"),
            (":a.weight train_state:step", "top"),
            ("model:a.weight ema:a.weight", "model"),
            ("app/model:a.weight app/rng:cpu", "app/model"),
            ("model:logit_scale model/encoder:a.weight", "model"),
            ("model/encoder:a.weight model/decoder:a.weight", "model"),
            ("model/state_dict:a.weight model/ema:a.weight", "model/state_dict"),
            (":rng generator:a.weight", "generator"),
            ("backbone:a.weight head:weight", "?"),
            (":rng_state models/0:a.weight models/1:a.weight", "?"),
            ("generator:a.weight ema/module:a.weight", "?"),
            ("generator:a.weight disc/state_dict:a.weight", "?"),
        ] {
            assert_eq!(chosen(tables), expected, "{tables}");
        }
    }
}
