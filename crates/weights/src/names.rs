//! Which of a model's tensors are wanted, and what they are called.

use std::collections::BTreeSet;

use tender_pool::{Error, Result};

use crate::files::CheckpointFiles;

/// What `torch.compile`, FSDP and activation checkpointing put into names.
const WRAPPERS: [&str; 3] = ["_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"];

/// What the user has said about which weights are wanted.
#[derive(Clone, Copy, Default)]
pub struct WeightsChoice<'a> {
    /// The file or folder of the version that has the weights.
    pub from: Option<&'a str>,
    /// The keys, joined by dots, of the dictionary that has the weights.
    pub key: Option<&'a str>,
    pub strip_prefix: Option<&'a str>,
    /// Chooses tensors by their final names.
    pub only: Option<&'a (dyn Fn(&str) -> bool + Sync)>,
}

impl WeightsChoice<'_> {
    /// Gives tensors their final names, and leaves out those that are not wanted. A LightningModule
    /// holds its model as an attribute, whose name is no part of the model's own.
    pub(crate) fn select<T>(
        &self,
        files: &CheckpointFiles,
        tensors: Vec<(impl AsRef<str>, T)>,
        is_lightning: bool,
    ) -> Result<Vec<(String, T)>> {
        let (saved, values): (Vec<_>, Vec<_>) = tensors.into_iter().unzip();
        let saved = Vec::from_iter(saved.iter().map(AsRef::as_ref));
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
        if self.only.is_some_and(|only| !names.iter().any(|name| only(name))) {
            let (version, some) = (&files.version, names[..names.len().min(3)].join(", "));
            return Err(Error::Missing(format!(
                "no tensor of {version} matches; it has {}, such as {some}",
                names.len()
            )));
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
            // An `AveragedModel` keeps this count beside its module.
            let mut names = names.iter().filter(|name| *name != "n_averaged");
            let first = format!("{}.", names.next()?.split_once('.')?.0);
            names.all(|name| name.starts_with(&first)).then_some(first)
        };
        // DistributedDataParallel adds this prefix.
        while let Some(prefix) = shared(&names).filter(|prefix| prefix == "module.") {
            strip(&mut names, &prefix);
        }
        if let Some(prefix) = self.strip_prefix {
            strip(&mut names, &format!("{}.", prefix.trim_end_matches('.')));
        } else if let Some(prefix) = shared(&names).filter(|_| is_lightning)
            && names
                .iter()
                .any(|name| name.strip_prefix(&prefix).is_some_and(|rest| rest.contains('.')))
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
            assert_eq!(WeightsChoice::default().rename(&saved, is_lightning), expected);
        }
    }
}
