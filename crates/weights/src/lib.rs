//! A stored checkpoint's weights, as named tensors.
//!
//! Whatever the format, each tensor is first described as parts of stored files, from headers and
//! pickles that are read as data and never executed. Only then are its bytes fetched, and each chunk
//! goes straight to its places in the caller's memory. So sharding, optimizer state and tensors that
//! nobody asked for cost nothing.

mod compare;
mod export;
mod files;
mod formats;
mod names;
mod read;
mod tables;
mod weight;

pub use compare::{TensorChange, compare};
pub use export::{Shards, WrittenWeights};
use files::CheckpointFiles;
pub use names::WeightsChoice;
use tender_pool::{Error, Reader, Result, Version};
pub use weight::Weight;

pub struct Weights {
    files: CheckpointFiles,
    /// The folder of the version that the weights are in, which is empty for its root.
    pub folder: String,
    /// What the weight files' names begin with, for the library that loads them.
    stem: &'static str,
    pub tensors: Vec<Weight>,
}

impl Weights {
    /// Finds a version's weights. What cannot be mapped is refused by name, unless `choice` leaves
    /// it out.
    pub fn of(reader: &Reader, version: &Version, choice: &WeightsChoice<'_>) -> Result<Self> {
        let files = CheckpointFiles::of(reader, version)?;
        let (path, tensors) = formats::find(&files, choice)?;
        if tensors.is_empty() {
            return Err(Error::Missing(format!("{path} in {version} has no such tensors")));
        }
        let (folder, name) = files::split(&path);
        let stem = ["adapter_model", "diffusion_pytorch_model"]
            .into_iter()
            .find(|stem| name.starts_with(stem));
        Ok(Self { folder: folder.into(), stem: stem.unwrap_or("model"), files, tensors })
    }
}
