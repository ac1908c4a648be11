//! Memory for tensors, which Python wraps without a copy.

use std::collections::HashMap;

use anyhow::{Context as _, Result};
use memmap2::MmapMut;
use pyo3::prelude::*;
use tender_pool::Progress;
use tender_weights::{Weight, Weights};

/// A tensor this large has a mapping of its own. A process can have only 65,000 of those.
const MAPPED_BYTES_MIN: usize = 256 << 10;
/// As PyTorch aligns its own.
const ALIGNMENT: usize = 64;

enum Bytes {
    Mapped(MmapMut),
    /// With room to align it.
    Small(Vec<u8>),
}

/// Once it is filled, only Python touches the bytes, by their address.
#[pyclass(frozen, module = "tender._native")]
pub(crate) struct Memory {
    _bytes: Bytes,
    #[pyo3(get)]
    address: usize,
    #[pyo3(get)]
    size: u64,
}

impl Bytes {
    fn for_tensor(weight: &Weight) -> Result<Self> {
        let size = weight.bytes() as usize;
        if size < MAPPED_BYTES_MIN {
            return Ok(Self::Small(vec![0; size + ALIGNMENT]));
        }
        let mapped = MmapMut::map_anon(size)
            .with_context(|| format!("there is no memory for {}", weight.name))?;
        // Faults in small pages take longer than decoding does.
        #[cfg(target_os = "linux")]
        let _ = mapped.advise(memmap2::Advice::HugePage);
        Ok(Self::Mapped(mapped))
    }

    fn aligned(&mut self) -> &mut [u8] {
        match self {
            Self::Mapped(mapped) => mapped,
            Self::Small(bytes) => {
                let (start, size) =
                    (bytes.as_ptr().align_offset(ALIGNMENT), bytes.len() - ALIGNMENT);
                &mut bytes[start..][..size]
            }
        }
    }
}

/// Returns each tensor's name, in order, with that of the first one that it is tied to. `take` gets only those.
pub(crate) fn load(
    weights: &Weights,
    batch_bytes: Option<u64>,
    take: &Py<PyAny>,
    progress: &Progress,
) -> Result<Vec<(String, String)>> {
    let (mut firsts, mut distinct, mut names) = (HashMap::new(), Vec::new(), Vec::new());
    for weight in &weights.tensors {
        let first = *firsts.entry(weight.identity()).or_insert_with(|| {
            distinct.push(weight);
            weight
        });
        names.push((weight.name.clone(), first.name.clone()));
    }
    let mut rest = &distinct[..];
    while !rest.is_empty() {
        let mut bytes = 0u64;
        let fits = |weight: &&&Weight| {
            bytes = bytes.saturating_add(weight.bytes());
            batch_bytes.is_none_or(|most| bytes <= most)
        };
        let batch;
        (batch, rest) = rest.split_at(rest.iter().take_while(fits).count().max(1));
        let mut buffers =
            batch.iter().copied().map(Bytes::for_tensor).collect::<Result<Vec<_>>>()?;
        weights.fill(
            batch.iter().copied().zip(buffers.iter_mut().map(Bytes::aligned)).collect(),
            progress,
        )?;
        Python::attach(|py| {
            batch.iter().zip(buffers).try_for_each(|(weight, mut bytes)| {
                let address = bytes.aligned().as_mut_ptr().expose_provenance();
                let memory = Memory { _bytes: bytes, address, size: weight.bytes() };
                take.call1(py, (&weight.name, weight.dtype.torch, &weight.shape, memory)).map(drop)
            })
        })?;
    }
    Ok(names)
}
