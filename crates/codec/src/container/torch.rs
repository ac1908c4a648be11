//! The inside of a `torch.save` archive: `STEM/data.pkl` describes the storages in `STEM/data/`.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};

use super::mentions::{CALLBACKS_MAX, Mentions};
use super::zip_directory::ZipMember;
use super::{HEADER_BYTES_MAX, Parsed, Tensor, TensorView, read};
use crate::pickle::{Pickle, Value};
use crate::{Dtype, Element, PickleNode, ReadAt};

/// The keys under which training scripts keep their progress, most specific first.
const STEP_KEYS: [&str; 10] = [
    "global_step",
    "global_steps",
    "step",
    "iter_num",
    "iteration",
    "iter",
    "steps",
    "num_updates",
    "it",
    "epoch",
];

/// The most numbers taken from a pickle, which keeps a checkpoint's record small.
const NUMBERS_MAX: usize = 64;

/// The longest storage key. PyTorch's keys are only numbers.
const KEY_BYTES_MAX: usize = 256;

/// What the pickle of a `torch.save` file says about the saved object.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct TorchFacts {
    pub is_dict: bool,
    /// Whether an optimizer's state is in the saved object, at any depth.
    pub has_optimizer: bool,
    pub step: Option<u64>,
    /// The whole numbers at the top of the dictionary.
    pub counts: BTreeMap<String, u64>,
    /// The finite floats at the top of the dictionary and in any there whose key ends in `metrics`,
    /// and the scores that Lightning monitors.
    pub metrics: BTreeMap<String, f64>,
    #[serde(default)]
    pub mentions: Mentions,
}

/// Adds the archive's storages to `tensors`. `None` if PyTorch did not write the archive.
pub(super) fn find_tensors(
    file: &dyn ReadAt,
    members: &[ZipMember],
    tensors: &mut Vec<Tensor>,
) -> Parsed<Option<TorchFacts>> {
    let Some((index, stem)) =
        members.iter().find_map(|member| Some((member, member.name.strip_suffix(b"/data.pkl")?)))
    else {
        return Ok(None);
    };
    let range = index.range(file)?;
    let length = range.end - range.start;
    // A pickle that is too large or too strange to read leaves the storages' types unknown.
    let bytes =
        if length <= HEADER_BYTES_MAX { read(file, range.start, length)? } else { Vec::new() };
    let pickle = Pickle::parse(&bytes);
    let elements = pickle.as_ref().map(storage_elements).unwrap_or_default();
    for member in members {
        if let Some(key) =
            member.name.strip_prefix(stem).and_then(|rest| rest.strip_prefix(b"/data/"))
        {
            let element = elements.get(key).copied().unwrap_or(Element::Bytes);
            tensors.push(Tensor { range: member.range(file)?, element });
        }
    }
    let Some(pickle) = pickle else { return Ok(Some(TorchFacts::default())) };
    let mut facts = facts(&pickle);
    for (name, view) in scalar_tensors(pickle.top()).take(NUMBERS_MAX) {
        let member = [stem, b"/data/", view.storage.as_bytes()].concat();
        let Some(member) = members.iter().find(|own| own.name == member) else { continue };
        if let Some(bytes) = view.within(&member.range(file)?) {
            let score = view.dtype.float(&read(file, bytes.start, view.dtype.bytes)?);
            facts
                .metrics
                .extend(score.filter(|score| score.is_finite()).map(|score| (name.into(), score)));
        }
    }
    Ok(Some(facts))
}

/// Where a script keeps its scores: at the top of its dictionary, and in one there whose key ends in `metrics`.
fn scored(top: PickleNode<'_>) -> impl Iterator<Item = (&str, PickleNode<'_>)> {
    let tables = top
        .entries()
        .filter(|(key, _)| key.short_text().is_some_and(|key| key.ends_with("metrics")));
    let all = top.entries().chain(tables.take(4).flat_map(|(_, table)| table.entries()));
    all.filter_map(|(key, value)| Some((key.short_text()?, value)))
}

/// Scores that are tensors of one float: those that a script saved, and those that Lightning's callbacks watch.
fn scalar_tensors(top: PickleNode<'_>) -> impl Iterator<Item = (&str, TensorView<'_>)> {
    // In a bare state dict, such a tensor is a weight.
    let holds_more = top.entries().any(|(_, value)| value.entries().next().is_some());
    let saved = scored(top).filter(move |(name, _)| holds_more && !name.contains('.'));
    let callbacks =
        top.get("callbacks").into_iter().flat_map(PickleNode::entries).take(CALLBACKS_MAX);
    let watched = callbacks.filter_map(|(_, state)| {
        Some((state.get("monitor")?.short_text()?, state.get("current_score")?))
    });
    let views =
        saved.chain(watched).filter_map(|(name, value)| Some((name, TensorView::of(value)?)));
    views.filter(|(name, view)| {
        name.len() <= KEY_BYTES_MAX
            && view.dtype.can_be_cast()
            && view.shape.iter().all(|size| *size == 1)
    })
}

/// A Python float, or NumPy's, which protocol 2 writes as its type and its bytes in Latin-1.
fn float(value: PickleNode<'_>) -> Option<f64> {
    let of_numpy = || {
        let mut arguments = value.arguments().filter(|_| value.class() == Some("scalar"))?.items();
        let [kind, bytes] = [arguments.next()?, arguments.next()?]
            .map(|made| made.arguments()?.items().next()?.short_text());
        let dtype = [("f2", Dtype::F16), ("f4", Dtype::F32), ("f8", Dtype::F64)]
            .into_iter()
            .find(|own| Some(own.0) == kind)?
            .1;
        dtype.float(&Vec::from_iter(bytes?.chars().take(8).map(|byte| byte as u8)))
    };
    value.float().or_else(of_numpy).filter(|value| value.is_finite())
}

/// Each storage's element type, by its key.
pub(super) fn storage_elements<'a>(pickle: &Pickle<'a>) -> HashMap<&'a [u8], Element> {
    // A storage is the persistent id `("storage", TYPE, KEY, LOCATION, COUNT)`.
    let storage = |value: &Value<'a>| {
        let Value::Persistent(id) = value else { return None };
        match (pickle.item(id, 1)?, pickle.item(id, 2)?) {
            (Value::Global(kind), Value::Text(key)) if key.len() <= KEY_BYTES_MAX => {
                Some((*key, element_named(kind)))
            }
            _ => None,
        }
    };
    let mut elements = HashMap::new();
    for value in pickle.values() {
        elements.extend(storage(value));
        // Newer types live in untyped storages, and the call that rebuilds the tensor names them.
        if let Value::Object { call: Some([_, arguments]), .. } = value
            && let Some((key, Element::Bytes | Element::I8)) =
                pickle.item(arguments, 0).and_then(storage)
            && let Some(Value::Global(dtype)) = pickle.item(arguments, 6)
        {
            elements.insert(key, element_named(dtype));
        }
    }
    elements
}

fn element_named(name: &[u8]) -> Element {
    match name {
        b"FloatStorage" | b"ComplexFloatStorage" => Element::F32,
        b"BFloat16Storage" => Element::Bf16,
        b"HalfStorage" => Element::F16,
        b"DoubleStorage" | b"ComplexDoubleStorage" => Element::F64,
        b"CharStorage" | b"BoolStorage" | b"ByteStorage" => Element::I8,
        b"ShortStorage" | b"uint16" => Element::I16,
        b"IntStorage" | b"uint32" => Element::I32,
        b"LongStorage" | b"uint64" => Element::I64,
        _ if name.starts_with(b"float8") => Element::F8,
        _ => Element::Bytes,
    }
}

fn facts(pickle: &Pickle<'_>) -> TorchFacts {
    let name = |key: &Value<'_>| match key {
        Value::Text(key) if key.len() <= KEY_BYTES_MAX => {
            Some(str::from_utf8(key).ok()?.to_owned())
        }
        _ => None,
    };
    let top = || pickle.entries(pickle.root());
    TorchFacts {
        is_dict: top().next().is_some(),
        has_optimizer: pickle.values().any(|value| matches!(value, Value::Text(b"param_groups"))),
        step: STEP_KEYS.into_iter().find_map(|key| pickle.field(pickle.root(), key)?.count()),
        counts: top()
            .filter_map(|(key, value)| Some((name(key)?, value.count()?)))
            .take(NUMBERS_MAX)
            .collect(),
        metrics: scored(pickle.top())
            .filter(|(name, _)| name.len() <= KEY_BYTES_MAX)
            .filter_map(|(name, value)| Some((name.into(), float(value)?)))
            .take(NUMBERS_MAX)
            .collect(),
        mentions: Mentions::of(pickle),
    }
}
