//! Finding the bytes that a sampled window would be shared with, or subtracted from.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;

use tender_codec::worth::{CLEAR_COST, SAME_PLACE_BONUS};
use tender_codec::{Element, Fit, Outline, Tensor};
use tender_layouts::is_tensors;

use super::{SampledByte, Sampler};
use crate::reach::Allowance;
use crate::{FileGroup, FileId, Survey, What};

const ALIKE_MAX: usize = 4;
/// The most files of one item that are searched for a counterpart.
const FILES_MAX: usize = 16;
const PROBES_NEAR: usize = 128;
const PROBES_FAR: usize = 3;
const PROBE_ELEMENTS: usize = 128;

/// Some of a tensor's elements.
pub(super) struct Window {
    pub(super) place: SampledByte,
    pub(super) tensor: Tensor,
    /// The tensor's index in its file.
    pub(super) index: usize,
    /// The index of the window's first element.
    pub(super) first: u64,
    pub(super) bytes: Vec<u8>,
}

/// The elements of another tensor that correspond to a window.
#[derive(Clone, Copy)]
pub(super) struct Counterpart {
    file: FileId,
    offset: u64,
    element: Element,
    /// About what share of its size the window would take as a difference from these elements.
    pub(super) cost: f32,
}

impl<'a> Sampler<'a> {
    pub(super) fn new(
        survey: &'a Survey,
        allowance: Allowance,
        items: Vec<&'a FileGroup>,
        places: &[SampledByte],
    ) -> Self {
        let tree = &survey.tree;
        let mut names = HashMap::<u64, Vec<&[u8]>>::new();
        places.iter().for_each(|place| {
            names.entry(tree.file(place.file).size).or_default().push(tree.name(place.file))
        });
        let (mut alike, mut named) = (HashMap::<u64, Vec<_>>::new(), HashMap::<_, usize>::new());
        for (at, id) in items
            .iter()
            .enumerate()
            .flat_map(|(at, item)| item.files.iter().map(move |&id| (at, id)))
        {
            let (size, name) = (tree.file(id).size, tree.name(id));
            let Some(names) = names.get(&size) else { continue };
            let files = alike.entry(size).or_default();
            let is_wanted = files.len() < ALIKE_MAX
                || names.contains(&name) && {
                    let count = named.entry((size, name)).or_default();
                    *count += 1;
                    *count <= ALIKE_MAX
                };
            files.extend(is_wanted.then_some((at, id)));
        }
        let models = (0..items.len())
            .filter(|&at| {
                !matches!(items[at].what, What::Dataset | What::Derived | What::Artifacts)
            })
            .collect();
        Self { survey, allowance, items, alike, models, outlines: Default::default() }
    }

    pub(super) fn read(&self, file: FileId, offset: u64, length: usize) -> Option<Vec<u8>> {
        self.survey.open(file, &self.allowance).and_then(|file| file.read_vec(offset, length)).ok()
    }

    pub(super) fn outline(&self, file: FileId) -> Option<Arc<Outline>> {
        let cell = self.outlines.lock().entry(file).or_default().clone();
        cell.get_or_init(|| {
            Outline::of(&*self.survey.open(file, &self.allowance).ok()?).ok().map(Arc::new)
        })
        .clone()
    }

    /// Whether a file of the same size, stored earlier, has these bytes at this offset.
    pub(super) fn is_repeated(&self, place: SampledByte, offset: u64, bytes: &[u8]) -> bool {
        let (tree, probe) = (&self.survey.tree, &bytes[..bytes.len().min(4096)]);
        let alike = self.alike.get(&tree.file(place.file).size).into_iter().flatten();
        let earlier = alike.filter(|&&other| other < (place.item, place.file)).enumerate();
        let mut likely = earlier
            .filter(|(at, (_, id))| *at < ALIKE_MAX || tree.name(*id) == tree.name(place.file));
        likely.any(|(_, &(_, id))| {
            [probe, bytes]
                .iter()
                .all(|own| self.read(id, offset, own.len()).as_deref() == Some(own))
        })
    }

    /// The tensor in an item that is most like the window's, among those that `allowed` accepts.
    pub(super) fn counterpart(
        &self,
        window: &Window,
        item: usize,
        allowed: impl Fn(FileId, &Tensor) -> bool,
    ) -> Option<Counterpart> {
        let (tree, element) = (&self.survey.tree, window.tensor.element);
        let count = |tensor: &Tensor| {
            (tensor.range.end - tensor.range.start) / tensor.element.width() as u64
        };
        let (own_name, least) = (tree.name(window.place.file), count(&window.tensor));
        let may_hold = |&id: &FileId| {
            tree.file(id).size >= least
                && (is_tensors(&tree.name_text(id)) || tree.name(id) == own_name)
        };
        let mut files =
            Vec::from_iter(self.items[item].files.iter().copied().filter(may_hold).take(1 << 12));
        files.sort_by_key(|&id| (tree.name(id) != own_name, Reverse(tree.file(id).size)));
        let probed = PROBE_ELEMENTS.min(window.bytes.len() / element.width());
        let probe = &window.bytes[..probed * element.width()];
        let is_far = self.survey.is_far(window.place.file);
        let (mut best, mut probes) =
            (None::<Counterpart>, if is_far { PROBES_FAR } else { PROBES_NEAR });
        for file in files.into_iter().take(if is_far { 2 } else { FILES_MAX }) {
            let Some(outline) = self.outline(file) else { continue };
            let fits = |(_, other): &(usize, &Tensor)| {
                count(other) == least
                    && (other.element == element || element.can_follow(other.element))
                    && allowed(file, other)
            };
            let mut rivals = Vec::from_iter(outline.tensors.iter().enumerate().filter(fits));
            rivals.sort_by_key(|(index, _)| index.abs_diff(window.index));
            let opened = self.survey.open(file, &self.allowance).ok()?;
            for (index, other) in rivals.into_iter().take(probes) {
                probes -= 1;
                let width = other.element.width();
                let offset = other.range.start + window.first * width as u64;
                let bytes = opened.read_vec(offset, probed * width).ok()?;
                let cost = if bytes == probe {
                    Some(0.0)
                } else {
                    Fit::best(probe, element, &bytes, 0).map(|fit| fit.cost)
                };
                let is_in_place = index == window.index && tree.name(file) == own_name;
                let bonus = if is_in_place { SAME_PLACE_BONUS } else { 0.0 };
                let Some(cost) = cost
                    .map(|cost| cost - bonus)
                    .filter(|&cost| best.is_none_or(|best| cost < best.cost))
                else {
                    continue;
                };
                best = Some(Counterpart { file, offset, element: other.element, cost });
                if cost <= CLEAR_COST {
                    return best;
                }
            }
        }
        best
    }

    pub(super) fn bytes_of(
        &self,
        window: &Window,
        other: Counterpart,
    ) -> Option<(Vec<u8>, Element)> {
        let length = window.bytes.len() / window.tensor.element.width() * other.element.width();
        Some((self.read(other.file, other.offset, length)?, other.element))
    }
}
