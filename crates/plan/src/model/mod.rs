//! What a model's own files say of its size.

mod config;
mod tensors;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Shape {
    pub parameters: u64,
    pub active_parameters: Option<u64>,
    /// At 16 bits, as if no layer had a sliding window.
    pub kv_bytes_per_token: Option<u64>,
    pub vocabulary: Option<u64>,
    pub precision: Option<&'static str>,
    /// Of its weights, as they are stored.
    pub bytes: Option<u64>,
}
