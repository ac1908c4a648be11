//! One safetensors file.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::value::RawValue;
use tender_codec::{Dtype, ReadAt};
use tender_pool::Result;

use crate::files::{CheckpointFile, CheckpointFiles};
use crate::weight::{WeightSlice, elements};
use crate::{Weight, WeightsChoice};

#[derive(Deserialize)]
struct TensorSpec {
    dtype: String,
    shape: Vec<u64>,
    data_offsets: [u64; 2],
}

struct SafetensorsFile {
    file: Arc<CheckpointFile>,
    data_start: u64,
    tensors: BTreeMap<String, Box<RawValue>>,
}

impl SafetensorsFile {
    fn read(files: &CheckpointFiles, path: &str) -> Result<Self> {
        let file = files.open(path)?;
        let mut length = [0; 8];
        files.checked(&file, file.stored.read_at(0, &mut length))?;
        let length = u64::from_le_bytes(length);
        if length > file.stored.size() {
            return files.refuse(path, "is cut short, or is not a safetensors file");
        }
        let mut tensors: BTreeMap<_, _> = serde_json::from_slice(&files.read(&file, 8, length)?)
            .or_else(|error| {
                files.refuse(path, format_args!("is not a safetensors file: {error}"))
            })?;
        tensors.remove("__metadata__");
        Ok(Self { file, data_start: 8 + length, tensors })
    }

    /// The named tensors, in the file's order. Each is given by its final name and its saved one.
    fn weights(&self, files: &CheckpointFiles, names: Vec<(String, &str)>) -> Result<Vec<Weight>> {
        let weight = |(name, saved): (String, &str)| {
            let what = format!("{saved} of {}", self.file.path);
            let Some(Ok(TensorSpec { dtype, shape, data_offsets: [start, end] })) =
                self.tensors.get(saved).map(|json| serde_json::from_str(json.get()))
            else {
                return files.refuse(what, "is missing");
            };
            let Some(dtype) = Dtype::of_safetensors(&dtype) else {
                return files.refuse(
                    what,
                    format_args!("has the type {dtype}, which Tender does not know"),
                );
            };
            match elements(&shape)
                .filter(|count| end.checked_sub(start) == Some(count * dtype.bytes))
            {
                Some(count) if end <= self.file.stored.size() - self.data_start => {
                    let parts =
                        vec![WeightSlice::flat(&self.file, self.data_start + start, 0, count)];
                    Ok(Weight { name, dtype, shape, grid: vec![count], parts })
                }
                _ => files.refuse(what, "is cut short"),
            }
        };
        let mut weights = names.into_iter().map(weight).collect::<Result<Vec<_>>>()?;
        weights.sort_by_key(|weight| weight.parts[0].start);
        Ok(weights)
    }
}

pub(super) fn alone(
    files: &CheckpointFiles,
    path: &str,
    choice: &WeightsChoice<'_>,
) -> Result<Vec<Weight>> {
    let header = SafetensorsFile::read(files, path)?;
    let names = header.tensors.keys().map(|name| (name.as_str(), name.as_str()));
    header.weights(files, choice.select(files, names.collect(), false)?)
}

pub(super) fn named(
    files: &CheckpointFiles,
    path: &str,
    names: Vec<(String, &str)>,
) -> Result<Vec<Weight>> {
    SafetensorsFile::read(files, path)?.weights(files, names)
}
