//! Containers to chunks, chunks to frames.
//!
//! [`Outline::of`] finds the tensors in a file without executing any of it, [`Cutter`] turns the
//! outline into chunks, and [`Codec`] turns a chunk into a frame and back. The crate does no I/O
//! of its own: a file arrives as a [`ReadAt`].

mod container;
mod cut;
mod frame;
mod hash;
mod pickle;
mod read_at;
pub mod wire;

pub use container::{Format, Outline, ShardIndex, Tensor, TorchFacts};
pub use cut::{Cut, CutSizes, Cutter};
pub use frame::{CHUNK_BYTES_MAX, Codec, Element, FrameError};
pub use hash::Hash;
pub use read_at::ReadAt;
