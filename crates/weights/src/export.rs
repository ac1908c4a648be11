//! Writing tensors as sharded safetensors, with their index.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use serde_json::{Map, json};
use tender_codec::Dtype;
use tender_pool::{PathContext, Progress, Result};

use crate::{Weight, Weights};

/// A cast works on this much at a time.
const CAST_BYTES: usize = 1 << 20;

#[derive(Debug, Clone, Copy)]
pub struct Shards {
    /// The most bytes in one shard, unless a single tensor is larger.
    pub bytes: u64,
    /// What floats are cast to.
    pub dtype: Option<Dtype>,
}

pub struct WrittenWeights {
    pub files: Vec<String>,
    /// The total size of the tensors.
    pub bytes: u64,
}

impl Shards {
    fn dtype_of(self, weight: &Weight) -> Dtype {
        self.dtype.filter(|_| weight.dtype.can_be_cast()).unwrap_or(weight.dtype)
    }

    fn bytes_of(self, weight: &Weight) -> u64 {
        weight.bytes() / weight.dtype.bytes * self.dtype_of(weight).bytes
    }

    fn fill(self, tensors: &[Weight]) -> Vec<Vec<&Weight>> {
        let (mut shards, mut room) = (Vec::<Vec<_>>::new(), 0u64);
        for weight in tensors {
            match (shards.last_mut(), room.checked_sub(self.bytes_of(weight))) {
                (Some(shard), Some(left)) => {
                    shard.push(weight);
                    room = left;
                }
                _ => {
                    shards.push(vec![weight]);
                    room = self.bytes.saturating_sub(self.bytes_of(weight));
                }
            }
        }
        // The widest go first, so that each is aligned to its own width.
        shards.iter_mut().for_each(|shard| {
            shard.sort_by_key(|weight| std::cmp::Reverse(self.dtype_of(weight).bytes))
        });
        shards
    }

    fn header(self, shard: &[&Weight]) -> Vec<u8> {
        let (mut header, mut end) =
            (Map::from_iter([("__metadata__".into(), json!({"format": "pt"}))]), 0);
        for weight in shard {
            let offsets = [end, end + self.bytes_of(weight)];
            let dtype = self.dtype_of(weight).safetensors;
            header.insert(
                weight.name.clone(),
                json!({"dtype": dtype, "shape": weight.shape, "data_offsets": offsets}),
            );
            end = offsets[1];
        }
        let mut json = serde_json::Value::from(header).to_string().into_bytes();
        json.resize(json.len().next_multiple_of(8), b' ');
        [&(json.len() as u64).to_le_bytes(), &json[..]].concat()
    }
}

impl Weights {
    /// Writes the tensors as safetensors. PEFT loads only one file, with no index, so an adapter is
    /// written as that.
    pub fn export(
        &self,
        folder: &Path,
        how: Shards,
        progress: &Progress,
    ) -> Result<WrittenWeights> {
        let (stem, is_adapter) = (self.stem, self.stem == "adapter_model");
        let shards =
            if is_adapter { Shards { bytes: u64::MAX, ..how } } else { how }.fill(&self.tensors);
        let name = |number| {
            if is_adapter {
                format!("{stem}.safetensors")
            } else {
                format!("{stem}-{number:05}-of-{:05}.safetensors", shards.len())
            }
        };
        let mut files = Vec::from_iter((1..=shards.len()).map(name));
        let (shard_of, tensors): (Vec<_>, Vec<_>) = shards
            .iter()
            .enumerate()
            .flat_map(|(at, shard)| shard.iter().map(move |weight| (at, *weight)))
            .unzip();
        progress.start(tensors.iter().map(|weight| weight.bytes()).fold(0, u64::saturating_add));

        let (mut open, mut cast) = (None::<(usize, BufWriter<File>)>, Vec::new());
        let close = |open: Option<(usize, BufWriter<File>)>| {
            open.map_or(Ok(()), |(shard, mut file)| file.flush().at(folder.join(&files[shard])))
        };
        self.stream(&tensors, progress, |at, bytes| {
            let (shard, weight) = (shard_of[at], tensors[at]);
            let (path, dtype) = (folder.join(&files[shard]), how.dtype_of(weight));
            close(open.take_if(|(own, _)| *own != shard))?;
            let (_, file) = match &mut open {
                Some(open) => open,
                None => {
                    let mut file = BufWriter::new(File::create_new(&path).at(&path)?);
                    file.write_all(&how.header(&shards[shard])).at(&path)?;
                    open.insert((shard, file))
                }
            };
            if dtype == weight.dtype {
                return file.write_all(bytes).at(&path);
            }
            bytes.chunks(CAST_BYTES).try_for_each(|bytes| {
                cast.clear();
                weight.dtype.cast(bytes, dtype, &mut cast);
                file.write_all(&cast).at(&path)
            })
        })?;
        close(open)?;

        let bytes = tensors.iter().map(|weight| how.bytes_of(weight)).sum();
        if !is_adapter {
            let places = tensors
                .iter()
                .zip(shard_of)
                .map(|(weight, shard)| (weight.name.clone(), files[shard].as_str().into()));
            let index =
                json!({"metadata": {"total_size": bytes}, "weight_map": Map::from_iter(places)});
            let name = format!("{stem}.safetensors.index.json");
            std::fs::write(folder.join(&name), format!("{index:#}\n")).at(folder.join(&name))?;
            files.push(name);
        }
        Ok(WrittenWeights { files, bytes })
    }
}
