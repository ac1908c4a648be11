//! safetensors: an eight-byte length, a JSON header, then the tensors with no gaps.

use std::borrow::Cow;

use serde::Deserialize;
use serde::de::{Deserializer, Error, IgnoredAny, MapAccess, Visitor};

use super::{Parsed, TENSORS_MAX, Tensor, read, read_uint, require, sure};
use crate::{Element, ReadAt};

pub(super) fn tensors(file: &dyn ReadAt) -> Parsed<Vec<Tensor>> {
    let header = read(file, 8, read_uint(file, 0, 8)?)?;
    let data_start = 8 + header.len() as u64;
    let mut tensors =
        sure(serde_json::Deserializer::from_slice(&header).deserialize_map(HeaderVisitor).ok())?;
    for Tensor { range, .. } in &mut tensors {
        *range = range.start.saturating_add(data_start)..range.end.saturating_add(data_start);
    }
    require(
        tensors.iter().map(|tensor| tensor.range.end).max().unwrap_or(data_start) == file.size(),
    )?;
    Ok(tensors)
}

#[derive(Deserialize)]
struct HeaderTensor<'a> {
    #[serde(borrow)]
    dtype: Cow<'a, str>,
    data_offsets: (u64, u64),
}

/// Reads the header one tensor at a time, so that its size does not multiply in memory.
struct HeaderVisitor;

impl<'de> Visitor<'de> for HeaderVisitor {
    type Value = Vec<Tensor>;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a map of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut tensors = Vec::new();
        while let Some(name) = map.next_key::<String>()? {
            if name == "__metadata__" {
                map.next_value::<IgnoredAny>()?;
                continue;
            }
            if tensors.len() == TENSORS_MAX {
                return Err(A::Error::custom("too many tensors"));
            }
            let HeaderTensor { dtype, data_offsets: (start, end) } = map.next_value()?;
            let element = match &*dtype {
                "BF16" => Element::Bf16,
                "F16" => Element::F16,
                "F32" | "C64" => Element::F32,
                "F64" => Element::F64,
                other if other.starts_with("F8") => Element::F8,
                "BOOL" => Element::I8,
                other => other.strip_prefix(['I', 'U']).map_or(Element::Bytes, Element::integer),
            };
            tensors.push(Tensor { range: start..end, element });
        }
        Ok(tensors)
    }
}
