//! Which files of a version hold its weights.

mod dcp;
mod safetensors;
mod torch;
mod zero;

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use tender_layouts::{Holds, holds};
use tender_pool::{Error, Result};

use crate::files::{CheckpointFiles, beside, split};
use crate::tables::{is_optimizers, is_parameter};
use crate::{Weight, WeightsChoice};

/// The most files that are examined as possibly being the model.
const TRIED_MAX: usize = 16;

/// The formats of weights. Of two in one folder, the one listed first is taken.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum WeightsFormat {
    SafetensorsIndex,
    /// Named as `save_pretrained` names a model in one file.
    SafetensorsModel,
    TorchIndex,
    TorchModel,
    Dcp,
    Zero,
    Safetensors,
    Torch,
}

fn format_of(path: &str) -> Option<WeightsFormat> {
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
        "metadata" if stem.is_empty() && !is_optimizers(split(folder).1) => WeightsFormat::Dcp,
        "json" if stem.ends_with(".safetensors.index") => WeightsFormat::SafetensorsIndex,
        "json" if stem.ends_with(".bin.index") => WeightsFormat::TorchIndex,
        _ if holds(path) == Holds::Optimizer => return None,
        "safetensors" if is_model => WeightsFormat::SafetensorsModel,
        "safetensors" => WeightsFormat::Safetensors,
        "pt" if stem.ends_with("model_states") => WeightsFormat::Zero,
        "bin" | "pt" | "pth" | "ckpt" if is_model => WeightsFormat::TorchModel,
        "pt" | "pth" | "ckpt" | "bin" | "tar"
            if !NOT_WEIGHTS.iter().any(|start| name.starts_with(start)) =>
        {
            WeightsFormat::Torch
        }
        _ => return None,
    })
}

type FormatAt<'a> = (WeightsFormat, &'a str);

/// The files that might each lead to a model.
fn candidates<'a>(files: &'a CheckpointFiles, from: Option<&str>) -> Vec<FormatAt<'a>> {
    // A script may give its checkpoint any name.
    let only = files.paths().next().filter(|_| from.is_none() && files.version.files == 1);
    if let Some(path) = files.paths().find(|path| Some(*path) == from).or(only) {
        return vec![(format_of(path).unwrap_or(WeightsFormat::Torch), path)];
    }
    let is_inside = |path: &&str| {
        from.is_none_or(|from| path.strip_prefix(from).is_some_and(|rest| rest.starts_with('/')))
    };
    let mut found = Vec::from_iter(
        files.paths().filter(is_inside).filter_map(|path| Some((format_of(path)?, path))),
    );
    // The shards of an index, and the ranks of a DeepSpeed save, are one model.
    let indexed = found.iter().filter(|(format, _)| {
        matches!(format, WeightsFormat::SafetensorsIndex | WeightsFormat::TorchIndex)
    });
    let indexed = BTreeSet::from_iter(indexed.map(|(_, path)| split(path).0));
    found.retain(|(_, path)| !(is_shard(path) && indexed.contains(split(path).0)));
    found.dedup_by_key(
        |(format, path)| if *format == WeightsFormat::Zero { split(path).0 } else { *path },
    );
    found
}

fn is_shard(path: &str) -> bool {
    let name = split(path).1;
    name.contains("-of-0") && !name.contains("00001-of-00001")
}

fn tensors_of(
    files: &CheckpointFiles,
    (format, path): FormatAt<'_>,
    choice: &WeightsChoice<'_>,
) -> Result<Option<Vec<Weight>>> {
    if is_shard(path) && choice.from != Some(path) {
        return files.refuse(path, "is one of several shards, and their index is missing");
    }
    match format {
        WeightsFormat::SafetensorsIndex | WeightsFormat::TorchIndex => {
            indexed(files, path, choice).map(Some)
        }
        WeightsFormat::SafetensorsModel | WeightsFormat::Safetensors => {
            safetensors::alone(files, path, choice).map(Some)
        }
        WeightsFormat::Dcp => dcp::tensors(files, path, choice),
        WeightsFormat::Zero => zero::tensors(files, path, choice).map(Some),
        WeightsFormat::Torch | WeightsFormat::TorchModel => torch::tensors(files, path, choice),
    }
}

/// The tensors, and the path of the file that led to them. That is the model nearest to the top.
pub(crate) fn find(
    files: &CheckpointFiles,
    choice: &WeightsChoice<'_>,
) -> Result<(String, Vec<Weight>)> {
    let from = choice
        .from
        .map(|from| from.trim_start_matches("./").trim_matches('/'))
        .filter(|from| !["", "."].contains(from));
    let (version, mut found) = (&files.version, candidates(files, from));
    if choice.key.is_some() {
        found.retain(|(format, _)| {
            matches!(
                format,
                WeightsFormat::Dcp
                    | WeightsFormat::Zero
                    | WeightsFormat::Torch
                    | WeightsFormat::TorchModel
            )
        });
    }
    let depth = |path: &str| path.matches('/').count();
    // In one folder, the likeliest format is taken. A file of any name counts beside others only if it has layers.
    let is_outdone = |own: &FormatAt<'_>, found: &[FormatAt<'_>]| {
        found.iter().any(|other| split(other.1).0 == split(own.1).0 && other.0 < own.0)
    };
    let mut rivals = Vec::from_iter(
        found.iter().copied().take(TRIED_MAX * TRIED_MAX).filter(|own| !is_outdone(own, &found)),
    );
    if (2..=TRIED_MAX).contains(&rivals.len()) {
        let whole = WeightsChoice { key: choice.key, ..WeightsChoice::default() };
        let has_layers = |own: FormatAt<'_>| -> Result<bool> {
            match tensors_of(files, own, &whole) {
                Err(Error::Refused(_)) => Ok(choice.key.is_none()),
                tensors => {
                    Ok(tensors?.into_iter().flatten().any(|weight| is_parameter(&weight.name)))
                }
            }
        };
        let is_sure =
            |format: WeightsFormat| format < WeightsFormat::Safetensors && choice.key.is_none();
        let nearest =
            rivals.iter().filter(|(format, _)| is_sure(*format)).map(|(_, path)| depth(path)).min();
        rivals.retain(|(_, path)| nearest.is_none_or(|nearest| depth(path) <= nearest));
        let kept = files
            .map(rivals.clone(), |own| Ok((is_sure(own.0) || has_layers(own)?).then_some(own)))?;
        let kept = Vec::from_iter(kept.into_iter().flatten());
        rivals = if kept.is_empty() { rivals } else { kept };
    }
    let nearest = rivals.iter().map(|(_, path)| depth(path)).min();
    rivals.retain(|(_, path)| Some(depth(path)) == nearest);
    let some =
        |all: &[FormatAt<'_>]| Vec::from_iter(all.iter().take(6).map(|(_, path)| *path)).join(", ");
    let tensors = match rivals[..] {
        [] => None,
        [one] => tensors_of(files, one, choice)?.map(|tensors| (one.1, tensors)),
        _ => {
            return Err(Error::Refused(format!(
                "{version} has {} sets of weights, such as {}; choose one with --from",
                rivals.len(),
                some(&rivals)
            )));
        }
    };
    let Some((path, tensors)) = tensors else {
        let place = from.map_or(version.to_string(), |from| format!("{from} in {version}"));
        let formats = if choice.key.is_some() { "under keys, as in" } else { "in safetensors," };
        return Err(Error::Missing(format!(
            "{place} has no weights {formats} torch.save, DCP or DeepSpeed files; `tender files {version}` lists what it has"
        )));
    };
    // The others are copies of the model in another format, or a trainer's own state.
    found.retain(|(format, other)| {
        let is_elsewhere = split(other).0 != split(path).0;
        *other != path
            && (*format == WeightsFormat::Safetensors
                || *format < WeightsFormat::Dcp && is_elsewhere)
    });
    if !found.is_empty() {
        files.reader.warn(&format!(
            "the weights are those of {path} in {version}, without {}; --from chooses others",
            some(&found)
        ));
    }
    Ok((path.into(), tensors))
}

/// The tensors in the shards that `save_pretrained` lists in an index.
fn indexed(files: &CheckpointFiles, path: &str, choice: &WeightsChoice<'_>) -> Result<Vec<Weight>> {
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
            torch::named(files, &shard, None, names)
        }
    };
    Ok(files.map(shards, read)?.concat())
}
