//! A DeepSpeed save.
//!
//! At ZeRO stages 0 to 2, one `model_states` file has the whole model. At stage 3 each rank has an
//! equal, padded share of every parameter: the trained ones end to end in fp32, in its `optim_states`
//! file, and the frozen ones in its `model_states` file.

use std::collections::HashMap;

use tender_codec::PickleNode;
use tender_pool::Result;

use super::torch::{TorchFile, is_lightning, named, tensors_in};
use crate::files::{CheckpointFiles, split};
use crate::weight::{WeightSlice, elements};
use crate::{Weight, WeightsChoice};

/// Where one of stage 3's tensors is.
#[derive(Clone)]
enum PartitionOffset<'a> {
    /// A buffer, which is whole in rank 0's file.
    Buffer(PickleNode<'a>),
    /// A trained parameter, with its shape, and where its share begins among each rank's elements.
    Trained(Vec<u64>, u64),
    Frozen(Vec<u64>, &'a str),
}

pub(super) fn tensors(
    files: &CheckpointFiles,
    path: &str,
    choice: &WeightsChoice<'_>,
) -> Result<Vec<Weight>> {
    let folder = split(path).0;
    let own = || files.paths().filter(move |own| split(own).0 == folder);
    let is_slice = |own: &&str| {
        let name = split(own).1;
        name.ends_with("_states.pt")
            && (!name.contains("mp_rank_00_") || name.contains("expert") || name.contains("expp_"))
    };
    if let Some(slice) = own().find(is_slice) {
        return files.refuse(
            slice,
            "is a part of a tensor-, pipeline- or expert-parallel model, which Tender cannot join",
        );
    }
    let is_stage_3 = split(path).1.starts_with("zero_pp_rank_");
    match choice.key.filter(|key| *key != "module") {
        Some(_) if is_stage_3 => {
            return files
                .refuse(path, "has only one rank's share of its other keys; leave out --key");
        }
        Some(_) => {
            return super::torch::tensors(files, path, choice).map(Option::unwrap_or_default);
        }
        None => {}
    }
    let saved = TorchFile::open(files, path)?;
    let pickle = saved.pickle()?;
    let top = pickle.top();
    let module = top.get("module").map(tensors_in).unwrap_or_default();
    if module.is_empty()
        || top.get("mp_world_size").and_then(PickleNode::count).is_some_and(|size| size > 1)
    {
        return files.refuse(path, "does not hold a whole model");
    }
    if !is_stage_3 {
        return saved.weights(choice.select(files, module, is_lightning(top))?);
    }

    let by_rank = |end: &str| {
        let rank_of =
            |own: &str| own.strip_suffix(end)?.rsplit_once("zero_pp_rank_")?.1.parse::<u64>().ok();
        HashMap::<_, _>::from_iter(own().filter_map(|own| Some((rank_of(own)?, own))))
    };
    let world = top.get("dp_world_size").and_then(PickleNode::count).unwrap_or(1).max(1);
    let of_ranks = |end: &str| {
        let found = by_rank(end);
        let of = |rank| {
            found.get(&rank).map_or_else(
                || files.refuse(format_args!("zero_pp_rank_{rank}{end}"), "is missing"),
                |own| Ok(*own),
            )
        };
        (0..world).map(of).collect::<Result<Vec<_>>>()
    };
    let Some((places, share)) = places(top, &module, world)
        .filter(|_| by_rank("_mp_rank_00_model_states.pt").get(&0) == Some(&path))
    else {
        return files.refuse(path, "is not rank 0's, or does not say where its parameters are");
    };
    let wanted = choice.select(files, places, is_lightning(top))?;

    let frozen = Vec::from_iter(wanted.iter().filter_map(|(_, place)| {
        if let PartitionOffset::Frozen(_, name) = place { Some(*name) } else { None }
    }));
    let has_trained = wanted.iter().any(|(_, place)| matches!(place, PartitionOffset::Trained(..)));
    let trained = if has_trained { of_ranks("_mp_rank_00_optim_states.pt")? } else { Vec::new() };
    let trained = files.map(trained, |path| flat_groups(files, path, share))?;
    let fragments =
        if frozen.is_empty() { Vec::new() } else { of_ranks("_mp_rank_00_model_states.pt")? };
    let fragments = files.map(fragments, |path| {
        let names = frozen.iter().map(|&name| (name.into(), name)).collect();
        named(files, path, Some("frozen_param_fragments"), names)
    })?;

    let mut frozen_at = 0..;
    let weight = |(name, place): (String, PartitionOffset<'_>)| {
        let (shape, joined) = match place {
            PartitionOffset::Buffer(node) => return saved.weight(name, node),
            PartitionOffset::Trained(shape, start) => (
                shape.clone(),
                join(trained.iter().map(|groups| &groups[..]), start, &shape, world),
            ),
            PartitionOffset::Frozen(shape, _) => {
                let at = frozen_at.next().unwrap_or(0);
                (shape.clone(), join(fragments.iter().map(|own| &own[at..=at]), 0, &shape, world))
            }
        };
        match joined {
            Some(joined) => Ok(Weight { name, shape, ..joined }),
            None => files.refuse(
                format_args!("{name} of {path}"),
                "has shares that do not add up to its shape",
            ),
        }
    };
    wanted.into_iter().map(weight).collect()
}

/// Where each tensor is, in the model's own order, with how many trained elements each rank has.
fn places<'a>(
    top: PickleNode<'a>,
    module: &[(&'a str, PickleNode<'a>)],
    world: u64,
) -> Option<(Vec<(&'a str, PartitionOffset<'a>)>, u64)> {
    let shapes = |table: PickleNode<'a>| {
        table.entries().map(|(name, shape)| {
            Some((name.text()?, shape.counts().filter(|own| elements(own).is_some())?))
        })
    };
    let (mut known, mut share) = (HashMap::new(), 0u64);
    for entry in top.get("param_shapes")?.items().flat_map(shapes) {
        let (name, shape) = entry?;
        let end = share.checked_add(elements(&shape)?.div_ceil(world))?;
        known.insert(name, PartitionOffset::Trained(shape, std::mem::replace(&mut share, end)));
    }
    for entry in top.get("frozen_param_shapes").into_iter().flat_map(shapes) {
        let (name, shape) = entry?;
        known.insert(name, PartitionOffset::Frozen(shape, name));
    }
    for (alias, source) in top.get("shared_params").into_iter().flat_map(PickleNode::entries) {
        if let Some(place) = known.get(source.text()?).cloned() {
            known.entry(alias.text()?).or_insert(place);
        }
    }
    let buffers = Vec::from_iter(
        top.get("buffer_names")
            .into_iter()
            .flat_map(PickleNode::items)
            .filter_map(PickleNode::text),
    );
    let mut places = Vec::new();
    for &(name, node) in module {
        // A parameter is only an empty placeholder here.
        places.push((
            name,
            known
                .remove(name)
                .or(buffers.contains(&name).then_some(PartitionOffset::Buffer(node)))?,
        ));
    }
    let mut rest = Vec::from_iter(known);
    rest.sort_by_key(|(name, _)| *name);
    places.extend(rest);
    Some((places, share))
}

fn flat_groups(files: &CheckpointFiles, path: &str, share: u64) -> Result<Vec<Weight>> {
    let saved = TorchFile::open(files, path)?;
    let pickle = saved.pickle()?;
    let groups =
        pickle.top().get("optimizer_state_dict").and_then(|state| state.get("fp32_flat_groups"));
    let groups = saved.weights(
        groups
            .into_iter()
            .flat_map(PickleNode::items)
            .map(|group| ("fp32_flat_groups".into(), group))
            .collect(),
    )?;
    if groups.iter().try_fold(0u64, |sum, group| sum.checked_add(elements(&group.shape)?))
        != Some(share)
    {
        return files.refuse(path, "does not hold one rank's share of the parameters");
    }
    Ok(groups)
}

/// One flat tensor from each rank's share of it, which begins `start` elements into that rank's flat tensors.
fn join<'a>(
    ranks: impl Iterator<Item = &'a [Weight]>,
    start: u64,
    shape: &[u64],
    world: u64,
) -> Option<Weight> {
    let (count, mut parts, mut filled, mut dtype) = (elements(shape)?, Vec::new(), 0, None);
    for (rank, flats) in (1..).zip(ranks) {
        let (end, mut skipped) = (count.min(rank * count.div_ceil(world)), start);
        for flat in flats {
            let ([part], [size]) = (&flat.parts[..], &flat.shape[..]) else { return None };
            let is_plain = *dtype.get_or_insert(flat.dtype) == flat.dtype
                && (*size <= 1 || part.sides[0].stride == 1);
            let taken = is_plain.then(|| size.saturating_sub(skipped).min(end - filled))?;
            if taken > 0 {
                parts.push(WeightSlice::flat(
                    &part.file,
                    part.start + skipped * flat.dtype.bytes,
                    filled,
                    taken,
                ));
            }
            (filled, skipped) = (filled + taken, skipped.saturating_sub(*size));
        }
        if filled != end {
            return None;
        }
    }
    Some(Weight { name: String::new(), dtype: dtype?, shape: Vec::new(), grid: vec![count], parts })
}
