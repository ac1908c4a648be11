//! What a model's own files say of its size.
//!
//! A known family is counted from its `config.json`, as `transformers` builds it. Any other is
//! counted from its safetensors headers.

mod config;
mod experts;
mod families;
mod fields;
mod language;
mod tensors;
mod vision;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct ModelSize {
    pub parameters: u64,
    /// The parameters that work on each token: all but the experts that a token skips. `None` if
    /// there are signs of experts, and the files do not say how many of them work.
    pub active_parameters: Option<u64>,
    /// The KV cache's bytes per token, at 16 bits, as if no layer had a sliding window.
    pub kv_bytes_per_token: Option<u64>,
    pub vocabulary: Option<u64>,
    pub precision: Option<&'static str>,
    /// The size of the model's weights, as they are stored.
    pub bytes: Option<u64>,
}
