//! Which files of a version hold its weights.

mod dcp;
mod safetensors;
mod torch;
mod zero;

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use tender_layouts::{Holds, holds};
use tender_pool::{Error, Result};

use crate::files::{Files, beside, split};
use crate::names::is_optimizers;
use crate::{Choice, Weight};

/// More files that might each be the model are not looked into.
const TRIED_MAX: usize = 16;

/// Of two in one folder, the first is taken.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Format {
    SafetensorsIndex,
    /// Named as `save_pretrained` names a model in one file.
    SafetensorsModel,
    Safetensors,
    TorchIndex,
    TorchModel,
    Dcp,
    Zero,
    Torch,
}

fn format_of(path: &str) -> Option<Format> {
    const NOT_WEIGHTS: [&str; 7] = [
        "training_args.",
        "rng_state",
        "random_states",
        "scheduler",
        "scaler",
        "sampler",
        "extra_state",
    ];
    let (folder, name) = split(path);
    let (stem, extension) = name.rsplit_once('.')?;
    let is_model =
        ["model", "pytorch_model", "adapter_model", "diffusion_pytorch_model"].contains(&stem);
    Some(match extension {
        "metadata" if stem.is_empty() && !is_optimizers(split(folder).1) => Format::Dcp,
        "json" if stem.ends_with(".safetensors.index") => Format::SafetensorsIndex,
        "json" if stem.ends_with(".bin.index") => Format::TorchIndex,
        _ if holds(path) == Holds::Optimizer => return None,
        "safetensors" if is_model => Format::SafetensorsModel,
        "safetensors" => Format::Safetensors,
        "pt" if stem.ends_with("model_states") => Format::Zero,
        "bin" if is_model => Format::TorchModel,
        "pt" | "pth" | "ckpt" | "bin" | "tar"
            if !NOT_WEIGHTS.iter().any(|start| name.starts_with(start)) =>
        {
            Format::Torch
        }
        _ => return None,
    })
}

/// The tensors, and the path of the file that led to them.
pub(crate) fn find(files: &Files, choice: &Choice<'_>) -> Result<(String, Vec<Weight>)> {
    let from = choice
        .from
        .map(|from| from.trim_start_matches("./").trim_matches('/'))
        .filter(|from| !["", "."].contains(from));
    let is_inside = |path: &&str| {
        from.is_none_or(|from| path.strip_prefix(from).is_some_and(|rest| rest.starts_with('/')))
    };
    let rank = |(format, path): &(Format, &str)| {
        (*format == Format::Torch, path.matches('/').count(), *format)
    };
    let mut found = Vec::from_iter(
        files.paths().filter(is_inside).filter_map(|path| Some((format_of(path)?, path))),
    );
    // A script may give its checkpoint any name.
    let only = files.paths().next().filter(|_| from.is_none() && files.version.files == 1);
    if let Some(path) = files.paths().find(|path| Some(*path) == from).or(only) {
        found = vec![(format_of(path).unwrap_or(Format::Torch), path)];
    }
    let best = found.iter().map(rank).min();
    found.retain(|own| Some(rank(own)) == best);
    // The ranks of a DeepSpeed save are one model.
    found
        .dedup_by_key(|(format, path)| if *format == Format::Zero { split(path).0 } else { *path });
    let mut mapped = Vec::new();
    let is_tried = found.len() == 1
        || found.len() <= TRIED_MAX && found.iter().all(|(format, _)| *format == Format::Torch);
    for &(format, path) in found.iter().filter(|_| is_tried) {
        let tensors = match format {
            Format::SafetensorsIndex | Format::TorchIndex => Some(indexed(files, path, choice)?),
            Format::SafetensorsModel | Format::Safetensors => {
                Some(safetensors::alone(files, path, choice)?)
            }
            Format::Dcp => dcp::tensors(files, path, choice)?,
            Format::Zero => Some(zero::tensors(files, path, choice)?),
            Format::Torch | Format::TorchModel => torch::tensors(files, path, choice)?,
        };
        mapped.extend(tensors.map(|tensors| (path.to_owned(), tensors)));
    }
    let version = &files.version;
    match mapped.pop() {
        Some(one) if mapped.is_empty() => Ok(one),
        None if is_tried => {
            let place = from.map_or(version.to_string(), |from| format!("{from} in {version}"));
            Err(Error::Missing(format!(
                "{place} has no weights in safetensors, torch.save, DCP or DeepSpeed files; `tender files {version}` lists what it has"
            )))
        }
        _ => {
            let paths = Vec::from_iter(found.iter().take(6).map(|(_, path)| *path)).join(", ");
            Err(Error::Refused(format!(
                "{version} has {} sets of weights, such as {paths}; choose one with --from",
                found.len()
            )))
        }
    }
}

/// Those of the shards that `save_pretrained` lists in an index.
fn indexed(files: &Files, path: &str, choice: &Choice<'_>) -> Result<Vec<Weight>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }

    let index = serde_json::from_slice(&files.read_all(path)?);
    let Index { weight_map } = index
        .or_else(|error| files.refuse(path, format_args!("is no index of shards: {error}")))?;
    let listed =
        weight_map.iter().map(|(name, shard)| (name.as_str(), (name.as_str(), shard.as_str())));
    let wanted = choice.select(files, listed.collect(), false)?;
    let shards = BTreeSet::from_iter(wanted.iter().map(|(_, (_, shard))| *shard));
    let read = |shard: &str| {
        let names = wanted
            .iter()
            .filter(|(_, (_, own))| *own == shard)
            .map(|(name, (saved, _))| (name.clone(), *saved));
        let (shard, names) = (beside(path, shard), Vec::from_iter(names));
        if shard.ends_with(".safetensors") {
            safetensors::named(files, &shard, names)
        } else {
            torch::named(files, &shard, names)
        }
    };
    Ok(files.map(shards, read)?.concat())
}
