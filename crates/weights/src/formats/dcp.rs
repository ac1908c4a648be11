//! A PyTorch distributed checkpoint. Its `.metadata` says which boxes each tensor was cut into, and
//! where in the ranks' files each box is, as a `torch.save` archive of its own.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use tender_codec::{Dtype, Pickle, PickleNode, ReadAt};
use tender_pool::Result;

use super::torch::TorchFile;
use crate::files::{CheckpointFiles, beside};
use crate::tables::{self, TensorDict};
use crate::weight::{WeightSlice, elements};
use crate::{Weight, WeightsChoice};

/// One box of a tensor.
struct TensorBox {
    tensor: usize,
    offsets: Vec<u64>,
    sizes: Vec<u64>,
    range: Range<u64>,
}

/// The boxes of tensors, by the path of their file.
type Pieces = BTreeMap<String, Vec<TensorBox>>;

pub(super) fn tensors(
    files: &CheckpointFiles,
    path: &str,
    choice: &WeightsChoice<'_>,
) -> Result<Option<Vec<Weight>>> {
    // The index may take hundreds of megabytes, so it is let go before the files are looked at.
    let Some((mut weights, pieces)) = plan(files, path, choice)? else { return Ok(None) };
    let locate = |(shard, pieces): (String, Vec<TensorBox>)| {
        let file = files.open(&beside(path, &shard))?;
        if pieces.iter().any(|piece| piece.range.end > file.stored.size()) {
            return files.refuse(&file.path, "is cut short");
        }
        files.expect(
            &file,
            pieces.iter().flat_map(|piece| [piece.range.start, piece.range.end - 1]),
        )?;
        let part = |TensorBox { tensor, offsets, sizes, range }| {
            let (whole, saved): (&Weight, _) =
                (&weights[tensor], TorchFile::within(files, &file, range)?);
            let mut found = saved.weight(whole.name.clone(), saved.pickle()?.top())?;
            match found.parts.pop().filter(|_| (found.dtype, &found.shape) == (whole.dtype, &sizes))
            {
                Some(mut part) => {
                    part.sides
                        .iter_mut()
                        .zip(offsets)
                        .for_each(|(side, offset)| side.offset = offset);
                    Ok((tensor, part))
                }
                None => files.refuse(
                    format_args!("{} of {}", whole.name, file.path),
                    "is not as .metadata says",
                ),
            }
        };
        let parts = pieces.into_iter().map(part).collect::<Result<Vec<(usize, WeightSlice)>>>();
        files.expect(&file, []).and(parts)
    };
    for (tensor, part) in files.map(pieces, locate)?.into_iter().flatten() {
        weights[tensor].parts.push(part);
    }
    Ok(Some(weights))
}

/// The tensors with no parts yet, and their pieces.
fn plan(
    files: &CheckpointFiles,
    path: &str,
    choice: &WeightsChoice<'_>,
) -> Result<Option<(Vec<Weight>, Pieces)>> {
    let bytes = files.read_all(path)?;
    let pickle = Pickle::read(&bytes);
    let attribute = |name| pickle.as_ref()?.top().attribute(name);
    let Some((items, places)) = attribute("state_dict_metadata").zip(attribute("storage_data"))
    else {
        return files.refuse(
            path,
            "is not the index of a distributed checkpoint, or lists more than 500,000 pieces",
        );
    };
    let (keys, tensors) =
        tables::model(files, path, choice.key, tables_in(items, attribute("planner_data")))?;
    if tensors.is_empty() {
        return Ok(None);
    }
    let is_lightning =
        keys == ["state_dict"] && files.paths().any(|own| own == beside(path, "meta.pt"));
    let wanted = choice.select(files, tensors, is_lightning)?;

    let mut stored =
        HashMap::<_, _>::from_iter(wanted.iter().map(|(_, (fqn, _))| (*fqn, HashMap::new())));
    for (index, place) in places.entries() {
        if let Some(own) = index.attribute("fqn").and_then(|fqn| stored.get_mut(fqn.text()?)) {
            own.insert(index.attribute("offset").and_then(PickleNode::counts), place);
        }
    }
    let (mut weights, mut pieces) = (Vec::new(), Pieces::new());
    for (name, (fqn, item)) in wanted {
        let Some((dtype, shape)) = described(item) else {
            return files.refuse(
                format_args!("{name} of {path}"),
                "is not a plain, dense tensor; choose the others with --only",
            );
        };
        let mut covered = 0u64;
        for chunk in item.attribute("chunks").into_iter().flat_map(PickleNode::items) {
            let Some((shard, piece)) = piece_of(chunk, weights.len(), &shape, &stored[fqn]) else {
                continue;
            };
            covered = covered.saturating_add(piece.sizes.iter().product());
            pieces.entry(shard.into()).or_default().push(piece);
        }
        if Some(covered) != elements(&shape) {
            return files.refuse(
                format_args!("{name} of {path}"),
                "has pieces that are missing, overlap or are compressed",
            );
        }
        weights.push(Weight { name, dtype, grid: shape.clone(), shape, parts: Vec::new() });
    }
    Ok(Some((weights, pieces)))
}

/// The dictionaries of tensors in an index. `plans` has, for each flat name, the keys that led to
/// it in the saved dictionary.
fn tables_in<'a>(
    items: PickleNode<'a>,
    plans: Option<PickleNode<'a>>,
) -> Vec<TensorDict<'a, (&'a str, PickleNode<'a>)>> {
    let plans = plans
        .into_iter()
        .flat_map(PickleNode::entries)
        .filter_map(|(fqn, keys)| Some((fqn.text()?, keys)));
    let (plans, mut tables) = (HashMap::<_, _>::from_iter(plans), BTreeMap::<_, Vec<_>>::new());
    for (fqn, item) in
        items.entries().filter(|(_, item)| item.class() == Some("TensorStorageMetadata"))
    {
        let Some(fqn) = fqn.text() else { continue };
        let mut keys = Vec::from_iter(plans.get(fqn).into_iter().flat_map(|keys| keys.items()));
        let name = keys.pop().and_then(PickleNode::text).unwrap_or(fqn);
        let text = |key: PickleNode<'_>| {
            key.text().map_or_else(|| key.count().unwrap_or(0).to_string(), Into::into)
        };
        tables
            .entry(Vec::from_iter(keys.into_iter().map(text)))
            .or_default()
            .push((name, (fqn, item)));
    }
    tables.into_iter().map(|(keys, tensors)| TensorDict { keys, tensors }).collect()
}

fn described(item: PickleNode<'_>) -> Option<(Dtype, Vec<u64>)> {
    let properties = item.attribute("properties")?.state()?;
    let dtype = Dtype::of_torch(properties.items().next().or(properties.get("dtype"))?.global()?)?;
    Some((dtype, item.attribute("size")?.counts().filter(|shape| elements(shape).is_some())?))
}

/// Reads one box of a tensor. `None` if it is empty, or cannot be read.
fn piece_of<'a>(
    chunk: PickleNode<'a>,
    tensor: usize,
    shape: &[u64],
    stored: &HashMap<Option<Vec<u64>>, PickleNode<'a>>,
) -> Option<(&'a str, TensorBox)> {
    let (offsets, sizes) =
        (chunk.attribute("offsets")?.counts()?, chunk.attribute("sizes")?.counts()?);
    let fits = |at: usize| {
        sizes[at] > 0 && offsets[at].checked_add(sizes[at]).is_some_and(|end| end <= shape[at])
    };
    let is_inside = [offsets.len(), sizes.len()] == [shape.len(); 2] && (0..shape.len()).all(fits);
    let place = stored.get(&Some(offsets.clone())).filter(|_| is_inside)?;
    let is_coded =
        place.attribute("transform_descriptors").is_some_and(|all| all.items().len() > 0);
    let (start, length) =
        (place.attribute("offset")?.count()?, place.attribute("length")?.count()?);
    let range =
        Some(start..start.checked_add(length)?).filter(|range| !range.is_empty() && !is_coded)?;
    Some((place.attribute("relative_path")?.text()?, TensorBox { tensor, offsets, sizes, range }))
}
