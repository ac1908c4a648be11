//! What the command and the Python package share: which pool and cache to use, and `put` and `get`
//! as users ask for them.

mod client;
mod get;
mod json;
mod pin;
mod privacy;
mod put;

pub use client::{Client, PROJECT_FILE, Voice, locate, read_text};
pub use get::{Get, calling_run};
pub use json::version_json;
pub use pin::Pin;
pub use put::{Put, deltas_in_force};

/// A mistake in the arguments that the command line's parser cannot see.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Usage(pub String);
