//! Containers to chunks, chunks to frames.
//!
//! [`Outline::of`] finds the tensors in a file without executing any of it, [`Cutter`] turns the
//! outline into chunks, and [`Codec`] turns a chunk into a frame and back, by itself or against
//! others. The crate does no I/O of its own: a file arrives as a [`ReadAt`].

mod container;
mod cut;
mod dtype;
mod element;
mod frame;
mod hash;
mod likeness;
mod nonfinite;
mod pickle;
mod read_at;
pub mod wire;
pub mod worth;

pub use container::{
    Format, Mentions, Outline, ShardIndex, Splice, StrippedIndex, StrippedTorch, Tensor,
    TensorView, TorchArchive, TorchChecksums, TorchFacts,
};
pub use cut::{Cut, CutSizes, Cutter};
pub use dtype::Dtype;
pub use element::Element;
pub use frame::{BASES_MAX, Base, CHUNK_BYTES_MAX, Codec, Fit, FrameError};
pub use hash::Hash;
pub use likeness::{MARKS_MAX, TensorSample};
pub use nonfinite::{Floats, NonFinite};
pub use pickle::{Pickle, PickleNode};
pub use read_at::ReadAt;
