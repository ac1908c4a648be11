//! The inside of a `torch.save` archive: `STEM/data.pkl` describes the storages in `STEM/data/`.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};

use super::zip::Member;
use super::{HEADER_BYTES_MAX, Parsed, Tensor, read, read_uint};
use crate::pickle::{Pickle, Value};
use crate::{Element, ReadAt};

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

/// Keeps what is recorded of a checkpoint small.
const NUMBERS_MAX: usize = 64;

const CALLBACKS_MAX: usize = 16;

/// PyTorch numbers its storages.
const KEY_BYTES_MAX: usize = 256;

/// What the pickle of a `torch.save` file says about the saved object.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct TorchFacts {
    pub is_dict: bool,
    /// Whether an optimizer's state is in it, at any depth.
    pub has_optimizer: bool,
    pub step: Option<u64>,
    /// The whole numbers at the top of the dictionary.
    pub counts: BTreeMap<String, u64>,
    /// The finite floats there, and in a dictionary there whose key ends in `metrics`, and the scores that Lightning monitors.
    pub metrics: BTreeMap<String, f64>,
}

/// Adds the archive's storages to `tensors`. `None` if PyTorch did not write the archive.
pub(super) fn find_tensors(
    file: &dyn ReadAt,
    members: &[Member],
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
    for (name, key, offset) in monitored(&pickle) {
        let storage = members.iter().find(|member| member.name == [stem, b"/data/", key].concat());
        if let Some(storage) = storage.filter(|storage| offset < storage.size / 4) {
            let score =
                f32::from_bits(read_uint(file, storage.range(file)?.start + 4 * offset, 4)? as u32);
            facts.metrics.extend(score.is_finite().then(|| (name.into(), score.into())));
        }
    }
    Ok(Some(facts))
}

/// The metrics that Lightning's checkpoint callbacks watch. Each is an fp32 tensor of one element,
/// given as its storage's key and its place there.
fn monitored<'a>(pickle: &Pickle<'a>) -> Vec<(&'a str, &'a [u8], u64)> {
    let score = |state: &Value<'a>| {
        let (Value::Text(name), Value::Object { arguments: Some(tensor), .. }) =
            (pickle.field(state, "monitor")?, pickle.field(state, "current_score")?)
        else {
            return None;
        };
        let Value::Persistent(storage) = pickle.item(tensor, 0)? else { return None };
        let (Value::Global(b"FloatStorage"), Value::Text(key)) =
            (pickle.item(storage, 1)?, pickle.item(storage, 2)?)
        else {
            return None;
        };
        (name.len().max(key.len()) <= KEY_BYTES_MAX).then_some((
            str::from_utf8(name).ok()?,
            *key,
            pickle.item(tensor, 1)?.count()?,
        ))
    };
    let callbacks = pickle
        .field(pickle.root(), "callbacks")
        .into_iter()
        .flat_map(|callbacks| pickle.entries(callbacks));
    callbacks.take(CALLBACKS_MAX).filter_map(|(_, state)| score(state)).collect()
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
        if let Value::Object { arguments: Some(arguments), .. } = value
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
    let float = |value: &Value<'_>| match value {
        Value::Float(value) if value.is_finite() => Some(*value),
        _ => None,
    };
    let top = || pickle.entries(pickle.root());
    let tables =
        top().filter(|(key, _)| matches!(key, Value::Text(key) if key.ends_with(b"metrics")));
    let scored = top().chain(tables.take(4).flat_map(|(_, table)| pickle.entries(table)));
    TorchFacts {
        is_dict: top().next().is_some(),
        has_optimizer: pickle.values().any(|value| matches!(value, Value::Text(b"param_groups"))),
        step: STEP_KEYS.into_iter().find_map(|key| pickle.field(pickle.root(), key)?.count()),
        counts: top()
            .filter_map(|(key, value)| Some((name(key)?, value.count()?)))
            .take(NUMBERS_MAX)
            .collect(),
        metrics: scored
            .filter_map(|(key, value)| Some((name(key)?, float(value)?)))
            .take(NUMBERS_MAX)
            .collect(),
    }
}
