//! Which of a checkpoint's dictionaries is the model, and what its tensors are called.

use std::collections::BTreeSet;

use tender_pool::Result;

use crate::files::Files;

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
/// What `torch.compile`, FSDP and activation checkpointing put into names.
const WRAPPERS: [&str; 3] = ["_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"];
const KEYS_SHOWN: usize = 8;

/// What the user has said about which weights are wanted.
#[derive(Clone, Copy, Default)]
pub struct Choice<'a> {
    /// The file or folder of the version that has them.
    pub from: Option<&'a str>,
    /// The keys, joined by dots, of the dictionary that has them.
    pub key: Option<&'a str>,
    pub strip_prefix: Option<&'a str>,
    /// By their final names.
    pub only: Option<&'a (dyn Fn(&str) -> bool + Sync)>,
}

/// A dictionary with tensors directly in it.
pub(crate) struct Table<'a, T> {
    /// The keys that lead to it.
    pub(crate) keys: Vec<String>,
    pub(crate) tensors: Vec<(&'a str, T)>,
}

pub(crate) fn is_optimizers(key: &str) -> bool {
    key == "opt"
        || key == "param_groups"
        || key.starts_with("opt_")
        || key.to_lowercase().contains("optim")
}

impl<T> Table<'_, T> {
    fn key(&self) -> String {
        self.keys.join(".")
    }

    /// Lower is likelier. A module's state dict has dots in its names, and a stray tensor has none.
    fn rank(&self) -> (bool, usize, usize) {
        let named =
            MODEL_KEYS.iter().position(|key| self.keys.last().is_some_and(|last| last == key));
        let has_dots = self.tensors.iter().any(|(name, _)| name.contains('.'));
        match named {
            Some(place) => (false, self.keys.len(), place),
            None if self.keys.is_empty() && has_dots => (false, 0, 0),
            None => (true, usize::from(!has_dots), 0),
        }
    }
}

impl Choice<'_> {
    /// `None` if there is no table but an optimizer's.
    pub(crate) fn model<'a, T>(
        &self,
        files: &Files,
        path: &str,
        mut tables: Vec<Table<'a, T>>,
    ) -> Result<Option<Table<'a, T>>> {
        let list = |tables: &[Table<'a, T>]| {
            let keys = tables.iter().take(KEYS_SHOWN).map(|table| format!("{:?}", table.key()));
            Vec::from_iter(keys).join(", ")
        };
        if let Some(key) = self.key {
            return match tables.iter().position(|table| table.key() == key) {
                Some(at) => Ok(Some(tables.swap_remove(at))),
                None => files.refuse(
                    path,
                    format_args!(
                        "has no tensors under {key:?}; it has some under {}",
                        list(&tables)
                    ),
                ),
            };
        }
        tables.retain(|table| !table.keys.iter().any(|key| is_optimizers(key)));
        let best = tables.iter().map(Table::rank).min();
        tables.retain(|table| Some(table.rank()) == best);
        if tables.len() > 1 {
            return files.refuse(
                path,
                format_args!("has weights under {}; choose one with --key", list(&tables)),
            );
        }
        Ok(tables.pop())
    }

    /// Gives tensors their final names, and leaves out those that are not wanted. A LightningModule
    /// holds its model as an attribute, whose name is no part of the model's own.
    pub(crate) fn select<T>(
        &self,
        files: &Files,
        tensors: Vec<(&str, T)>,
        is_lightning: bool,
    ) -> Result<Vec<(String, T)>> {
        let (saved, values): (Vec<_>, Vec<_>) = tensors.into_iter().unzip();
        let names = self.rename(&saved, is_lightning);
        let mut seen = BTreeSet::new();
        if let Some(name) = names.iter().find(|name| !seen.insert(*name)) {
            return files.refuse(format_args!("the name {name}"), "would belong to two tensors");
        }
        if let Some(prefix) = self
            .strip_prefix
            .filter(|_| names == Self { strip_prefix: None, ..*self }.rename(&saved, false))
        {
            return files
                .refuse("no tensor", format_args!("has a name that starts with {prefix:?}"));
        }
        Ok(names
            .into_iter()
            .zip(values)
            .filter(|(name, _)| self.only.is_none_or(|only| only(name)))
            .collect())
    }

    fn rename(&self, saved: &[&str], is_lightning: bool) -> Vec<String> {
        let unwrapped = |name: &&str| {
            Vec::from_iter(name.split('.').filter(|part| !WRAPPERS.contains(part))).join(".")
        };
        let mut names = Vec::from_iter(saved.iter().map(unwrapped));
        let strip = |names: &mut Vec<String>, prefix: &str| {
            names
                .iter_mut()
                .filter(|name| name.starts_with(prefix))
                .for_each(|name| drop(name.drain(..prefix.len())))
        };
        let shared = |names: &[String]| {
            let first = format!("{}.", names.first()?.split_once('.')?.0);
            names.iter().all(|name| name.starts_with(&first)).then_some(first)
        };
        // DistributedDataParallel's.
        while let Some(prefix) = shared(&names).filter(|prefix| prefix == "module.") {
            strip(&mut names, &prefix);
        }
        if let Some(prefix) = self.strip_prefix {
            strip(&mut names, &format!("{}.", prefix.trim_end_matches('.')));
        } else if let Some(prefix) = shared(&names).filter(|_| is_lightning)
            && names.iter().any(|name| name[prefix.len()..].contains('.'))
        {
            strip(&mut names, &prefix);
        }
        names
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_a_wrapper_added_is_taken_from_a_name() {
        for (saved, is_lightning, expected) in [
            (
                ["module._orig_mod.a.weight", "module._orig_mod.b.bias"],
                false,
                ["a.weight", "b.bias"],
            ),
            (["module.weight", "head.weight"], false, ["module.weight", "head.weight"]),
            (["model.a.weight", "model.b.weight"], false, ["model.a.weight", "model.b.weight"]),
            (["model.model.a", "model.lm_head.weight"], true, ["model.a", "lm_head.weight"]),
            (["layer.weight", "layer.bias"], true, ["layer.weight", "layer.bias"]),
        ] {
            assert_eq!(Choice::default().rename(&saved, is_lightning), expected);
        }
    }
}
