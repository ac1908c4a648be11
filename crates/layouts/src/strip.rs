//! What is left of a checkpoint without its optimizer state.
//!
//! A file goes only if it is named as an optimizer's is and nothing more, or if its content shows
//! that it is one. When in doubt the checkpoint stays whole.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use tender_codec::{Splice, StrippedIndex, StrippedTorch};

use crate::names::{join, name_of, parent_of};
use crate::{File, Holds, Open, holds};

/// The most bytes dropped for each byte kept. bf16 weights are a sixth of Adam's state with fp32
/// masters. Far less than that is not a model.
const DROPPED_PER_KEPT_MAX: u64 = 24;
/// A file smaller than the largest file's size divided by this is not worth a look inside.
const SHARE_MIN: u64 = 1000;
const INDEX_BYTES_MAX: u64 = 1 << 30;
const SAVED: [&str; 5] = [".pt", ".pth", ".ckpt", ".tar", ".bin"];

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Stripping {
    /// The paths to drop: files, and folders with all that is in them.
    pub dropped: BTreeSet<String>,
    pub rewritten: BTreeMap<String, Vec<Splice>>,
}

/// Why a checkpoint of this layout stays whole, if that is known without a look at it.
pub fn unstrippable(layout: &str) -> Option<&'static str> {
    match layout {
        "orbax" => Some(
            "Orbax keeps weights and optimizer state in a database that Tender does not rewrite",
        ),
        "keras" => {
            Some("Keras keeps weights and optimizer state in HDF5, which Tender does not rewrite")
        }
        _ => None,
    }
}

/// Plans how to strip a checkpoint. The inner error is the reason for keeping it whole.
pub fn strip(files: &[File], open: &Open<'_>) -> io::Result<Result<Stripping, String>> {
    let (mut stripping, total) =
        (Stripping::default(), files.iter().map(|file| file.size).sum::<u64>());
    if let Err(reason) = stripping.drop_zero3(files) {
        return Ok(Err(reason));
    }
    let largest = files.iter().map(|file| file.size).max().unwrap_or(0);
    for file in files {
        let name = name_of(&file.path);
        if stripping.drops(&file.path) {
            continue;
        } else if is_optimizers(name) {
            stripping.dropped.insert(file.path.clone());
        } else if name.ends_with(".metadata")
            && files.iter().any(|shard| is_shard_beside(shard, file))
        {
            if let Err(reason) = stripping.strip_shards(file, files, open)? {
                return Ok(Err(reason));
            }
        } else if SAVED.iter().any(|end| name.ends_with(end))
            && file.size >= largest / SHARE_MIN
            && (holds(&file.path) != Holds::Weights || name.ends_with("_model_states.pt"))
        {
            match StrippedTorch::of(&*open(file)?)? {
                StrippedTorch::OnlyOptimizer => _ = stripping.dropped.insert(file.path.clone()),
                StrippedTorch::Rewritten(splices) => {
                    _ = stripping.rewritten.insert(file.path.clone(), splices)
                }
                StrippedTorch::NoOptimizer | StrippedTorch::Unreadable => {}
            }
        }
    }
    let size = |file: &File| match stripping.rewritten.get(&file.path) {
        Some(splices) => splices.iter().map(Splice::size).fold(0, u64::saturating_add),
        None => file.size,
    };
    let kept = files
        .iter()
        .filter(|file| !stripping.drops(&file.path))
        .map(size)
        .fold(0, u64::saturating_add);
    Ok(match total.saturating_sub(kept) {
        0 => Err("Tender cannot tell its optimizer state from its weights".into()),
        dropped if dropped / DROPPED_PER_KEPT_MAX >= kept => Err(
            "too little would be left to be its weights, so they may be in the optimizer's files"
                .into(),
        ),
        _ => Ok(stripping),
    })
}

/// Whether a name can only be an optimizer's: `optimizer.pt`, `optimizer_1.bin`,
/// `rank3-of-8-optimizer.pt`, `optim_world_size_8_rank_3.pt`.
fn is_optimizers(name: &str) -> bool {
    const OWN: [&str; 3] = ["optim", "optimizer", "opt"];
    const FILLERS: [&str; 9] =
        ["state", "states", "rank", "of", "world", "size", "shard", "distrib", "dict"];
    let stem = name.split('.').next().unwrap_or_default();
    let words = || stem.split(|c: char| !c.is_alphabetic()).filter(|word| !word.is_empty());
    // `opt.pt` is as often a script's options.
    let is_named = words().any(|word| OWN[..2].contains(&word)) || stem.starts_with("opt_state");
    crate::is_tensors(name)
        && (name.ends_with("_optim_states.pt")
            || is_named && words().all(|word| OWN.contains(&word) || FILLERS.contains(&word)))
}

fn is_shard_beside(shard: &File, index: &File) -> bool {
    shard.path.ends_with(".distcp") && parent_of(&shard.path) == parent_of(&index.path)
}

impl Stripping {
    pub fn drops(&self, path: &str) -> bool {
        let ends = path.match_indices('/').map(|(end, _)| end).chain([path.len()]);
        ends.into_iter().any(|end| self.dropped.contains(&path[..end]))
    }

    /// Drops DeepSpeed's ZeRO stage 3 folder if it can. That stage keeps the only weights in the
    /// optimizer's shards, unless they were also gathered.
    fn drop_zero3(&mut self, files: &[File]) -> Result<(), String> {
        let is_shard = |file: &&File| {
            name_of(&file.path).starts_with("zero_pp_rank_")
                && file.path.ends_with("_model_states.pt")
        };
        let Some(folder) = files.iter().find(is_shard).map(|file| parent_of(&file.path)) else {
            return Ok(());
        };
        let is_gathered =
            |file: &File| parent_of(&file.path).is_empty() && holds(&file.path) == Holds::Weights;
        let is_alone = files.iter().filter(is_shard).all(|file| parent_of(&file.path) == folder);
        if folder.is_empty() || folder.contains('/') || !is_alone || !files.iter().any(is_gathered)
        {
            return Err("ZeRO stage 3 keeps its weights in the optimizer's shards".into());
        }
        self.dropped.extend([folder.into(), "latest".into()]);
        Ok(())
    }

    fn strip_shards(
        &mut self,
        index: &File,
        files: &[File],
        open: &Open<'_>,
    ) -> io::Result<Result<(), String>> {
        let unreadable = || Ok(Err(format!("Tender cannot read its {}", index.path)));
        if index.size > INDEX_BYTES_MAX {
            return unreadable();
        }
        let Some(stripped) = StrippedIndex::of(&open(index)?.read_vec(0, index.size as usize)?)
        else {
            return unreadable();
        };
        if stripped.dropped_items == 0 {
            return Ok(Ok(()));
        }
        let (folder, sizes) = (
            parent_of(&index.path),
            BTreeMap::from_iter(files.iter().map(|file| (&file.path, file.size))),
        );
        if stripped.shards.values().all(Vec::is_empty) {
            _ = self.dropped.insert(index.path.clone());
        } else {
            _ = self.rewritten.insert(index.path.clone(), vec![Splice::New(stripped.index)])
        }
        for (shard, splices) in stripped.shards {
            let path = join(folder, &shard);
            let fits = |size: &u64| {
                splices
                    .iter()
                    .all(|splice| matches!(splice, Splice::Kept(range) if range.end <= *size))
            };
            // Two indexes that name one shard would each close it up in their own way.
            if !sizes.get(&path).is_some_and(fits)
                || self.drops(&path)
                || self.rewritten.contains_key(&path)
            {
                return unreadable();
            }
            if splices.is_empty() {
                _ = self.dropped.insert(path);
            } else {
                _ = self.rewritten.insert(path, splices);
            }
        }
        Ok(Ok(()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The paths that stripping drops, given files that have no content to go by.
    fn dropped(files: &[(&str, u64)]) -> Result<Vec<String>, String> {
        let file = |&(path, size): &(&str, u64)| File {
            path: path.into(),
            size,
            modified: None,
            survey: None,
        };
        let stripping =
            strip(&Vec::from_iter(files.iter().map(file)), &|_| Ok(Box::new([]))).unwrap()?;
        Ok(stripping.dropped.into_iter().collect())
    }

    #[test]
    fn a_file_goes_by_its_name_only_if_that_can_mean_nothing_else() {
        let going = [
            "actor/optim_world_size_8_rank_3.pt",
            "mp_rank_00/distrib_optim.pt",
            "opt_state.npz",
            "optimizer_1.bin",
        ];
        let staying = [
            "optimized_model.safetensors",
            "optimizer_and_model.pt",
            "opt.pt",
            "optimizer.json",
            "optimum/model.bin",
        ];
        let files = Vec::from_iter(going.iter().chain(&staying).map(|path| (*path, 100)));
        assert_eq!(dropped(&files).unwrap(), going);
    }

    #[test]
    fn weights_that_are_only_in_the_optimizers_files_are_kept() {
        let model = ("global_step5/zero_pp_rank_0_mp_rank_00_model_states.pt", 500);
        let state = ("global_step5/bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt", 6000);
        assert!(dropped(&[model, state]).unwrap_err().contains("ZeRO stage 3"));
        assert!(
            dropped(&[model, state, ("adapter_model.safetensors", 48)])
                .unwrap_err()
                .contains("too little")
        );
        assert_eq!(
            dropped(&[model, state, ("model.safetensors", 1000)]).unwrap(),
            ["global_step5", "latest"]
        );
        assert_eq!(dropped(&[("mp_rank_00_model_states.pt", 1000), state]).unwrap(), [state.0]);
        let critic = ("critic/global_step5/zero_pp_rank_0_mp_rank_00_model_states.pt", 500);
        assert!(
            dropped(&[critic, model, state, ("model.safetensors", 1000)])
                .unwrap_err()
                .contains("ZeRO stage 3")
        );
        assert!(dropped(&[("state.h5", 1000)]).unwrap_err().contains("cannot tell"));
    }
}
