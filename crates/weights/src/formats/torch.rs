//! One `torch.save` file, such as a Lightning checkpoint.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use tender_codec::{Pickle, PickleNode, ReadAt, TensorView, TorchArchive};
use tender_pool::Result;

use crate::files::{CheckpointFile, CheckpointFiles};
use crate::tables::{self, TensorDict, is_model_key};
use crate::weight::{Side, WeightSlice, elements};
use crate::{Weight, WeightsChoice};

/// No script keeps its model under more keys than this.
const DEPTH_MAX: usize = 4;
/// The limit on an expanded tensor, since what `expand` makes costs nothing to save at any size.
const EXPANDED_BYTES_MAX: u64 = 1 << 30;

/// An archive, which may be only a part of its file.
pub(super) struct TorchFile<'a> {
    files: &'a CheckpointFiles,
    file: Arc<CheckpointFile>,
    archive: TorchArchive,
}

impl<'a> TorchFile<'a> {
    pub(super) fn open(files: &'a CheckpointFiles, path: &str) -> Result<Self> {
        let file = files.open(path)?;
        // The directory is at the file's end, and the pickle at its start.
        files.expect(&file, [0, file.stored.size().saturating_sub(1)])?;
        Self::within(files, &file, 0..file.stored.size())
    }

    pub(super) fn within(
        files: &'a CheckpointFiles,
        file: &Arc<CheckpointFile>,
        range: Range<u64>,
    ) -> Result<Self> {
        match files.checked(file, TorchArchive::open(&file.stored, range))? {
            Some(archive) => Ok(Self { files, file: file.clone(), archive }),
            None => files.refuse(
                &file.path,
                "is cut short, or was not written by torch.save of PyTorch 1.6 or later",
            ),
        }
    }

    pub(super) fn pickle(&self) -> Result<Pickle<'_>> {
        Pickle::read(&self.archive.pickle).map_or_else(
            || self.files.refuse(&self.file.path, "has a pickle that Tender cannot read"),
            Ok,
        )
    }

    pub(super) fn weight(&self, name: String, node: PickleNode<'_>) -> Result<Weight> {
        let what = || format!("{name} of {}", self.file.path);
        let Some(view) = TensorView::of(node).filter(|view| elements(&view.shape).is_some()) else {
            let class =
                node.class().map(|class| format!(" (it is made by {class})")).unwrap_or_default();
            return self.files.refuse(
                what(),
                format_args!("is not a plain, dense tensor{class}; choose the others with --only"),
            );
        };
        let Some(bytes) =
            self.files.checked(&self.file, self.archive.bytes_of(&self.file.stored, &view))?
        else {
            return self.files.refuse(what(), "has no data");
        };
        let size = view.shape.iter().product::<u64>() * view.dtype.bytes;
        if size > (bytes.end - bytes.start).max(EXPANDED_BYTES_MAX) {
            return self.files.refuse(
                what(),
                format_args!("is a view that repeats a few values over {size} bytes"),
            );
        }
        // A stride means nothing, and may be anything, where there is no step to take.
        let is_empty = bytes.is_empty();
        let side = |(&size, &stride): (&u64, &u64)| Side {
            offset: 0,
            size,
            stride: if size > 1 && !is_empty { stride } else { 0 },
        };
        let part = WeightSlice {
            file: self.file.clone(),
            start: bytes.start,
            sides: view.shape.iter().zip(&view.strides).map(side).collect(),
        };
        Ok(Weight {
            name,
            dtype: view.dtype,
            grid: view.shape.clone(),
            shape: view.shape,
            parts: vec![part],
        })
    }

    /// Describes these tensors. The headers of their storages are fetched together.
    pub(super) fn weights(&self, tensors: Vec<(String, PickleNode<'_>)>) -> Result<Vec<Weight>> {
        let headers =
            tensors.iter().filter_map(|(_, node)| self.archive.header_of(&TensorView::of(*node)?));
        self.files.expect(&self.file, headers)?;
        let weights = tensors.into_iter().map(|(name, node)| self.weight(name, node)).collect();
        self.files.expect(&self.file, []).and(weights)
    }
}

fn is_tensor(node: PickleNode<'_>) -> bool {
    node.class().is_some_and(|class| class.starts_with("_rebuild") || class.ends_with("Tensor"))
}

/// A state dict's tensors, with whatever else stands where only a tensor should, so that it is refused and not lost.
pub(super) fn tensors_in(mapping: PickleNode<'_>) -> Vec<(&str, PickleNode<'_>)> {
    let entries = mapping.entries().filter_map(|(key, value)| Some((key.text()?, value)));
    let is_weight = |(name, value): &(&str, PickleNode<'_>)| {
        let is_data = value.class().is_some() || value.items().any(is_tensor);
        is_tensor(*value) || is_data && name.contains('.') && !name.ends_with("._extra_state")
    };
    entries.filter(is_weight).collect()
}

fn tables_in(top: PickleNode<'_>) -> Vec<TensorDict<'_, PickleNode<'_>>> {
    let (mut tables, mut waiting, mut seen) =
        (Vec::new(), VecDeque::from([(Vec::new(), top)]), BTreeSet::new());
    while let Some((keys, mapping)) = waiting.pop_front() {
        let named =
            mapping.entries().filter_map(|(key, value)| Some((key.text()?.to_owned(), value)));
        let numbered = mapping.items().enumerate().map(|(at, value)| (at.to_string(), value));
        for (key, value) in named.chain(numbered).filter(|_| keys.len() < DEPTH_MAX) {
            let holds_more = value.entries().next().is_some()
                || value.items().any(|item| item.entries().next().is_some());
            if holds_more && value.get("param_groups").is_none() && seen.insert(value.identity()) {
                waiting.push_back(([&keys[..], &[key]].concat(), value));
            }
        }
        let tensors = tensors_in(mapping);
        if tensors.iter().any(|(_, value)| is_tensor(*value)) {
            tables.push(TensorDict { keys, tensors });
        }
    }
    tables
}

pub(super) fn is_lightning(top: PickleNode<'_>) -> bool {
    top.get("pytorch-lightning_version").is_some()
}

/// The tensors of a `torch.save` file. `None` if it has no weights.
pub(super) fn tensors(
    files: &CheckpointFiles,
    path: &str,
    choice: &WeightsChoice<'_>,
) -> Result<Option<Vec<Weight>>> {
    let saved = TorchFile::open(files, path)?;
    let pickle = saved.pickle()?;
    let top = pickle.top();
    let (keys, tensors) = tables::model(files, path, choice.key, tables_in(top))?;
    let is_the_model = |key: PickleNode<'_>| {
        keys.is_empty()
            || key.text().is_some_and(is_model_key) && !keys.iter().any(|own| is_model_key(own))
    };
    let mut values =
        top.entries().filter(|(key, _)| is_the_model(*key)).map(|(_, value)| value).chain([top]);
    if let Some(module) =
        values.find(|value| value.attribute("_parameters").is_some() && choice.key.is_none())
    {
        let class = module.class().unwrap_or("module");
        return files.refuse(
            path,
            format_args!("holds a whole pickled {class}; save its state_dict() instead"),
        );
    }
    if tensors.is_empty() {
        return Ok(None);
    }
    saved.weights(choice.select(files, tensors, is_lightning(top))?).map(Some)
}

/// Tensors of the dictionary under `key`, or of the top one. Each is given by its final name and its saved one.
pub(super) fn named(
    files: &CheckpointFiles,
    path: &str,
    key: Option<&str>,
    names: Vec<(String, &str)>,
) -> Result<Vec<Weight>> {
    let saved = TorchFile::open(files, path)?;
    let pickle = saved.pickle()?;
    let table = key.map_or(Some(pickle.top()), |key| pickle.top().get(key));
    let all = HashMap::<_, _>::from_iter(table.map(tensors_in).unwrap_or_default());
    let find = |(name, own): (String, &str)| match all.get(own) {
        Some(node) => Ok((name, *node)),
        None => files.refuse(format_args!("{own} of {path}"), "is missing"),
    };
    saved.weights(names.into_iter().map(find).collect::<Result<_>>()?)
}
