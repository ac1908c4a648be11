//! When a write stores differences from earlier data.

use serde::{Deserialize, Serialize};

/// When a chunk is stored as a delta.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Deltas {
    /// Use a delta while reading the version with its bases takes no more bytes than its files
    /// have.
    #[default]
    Auto,
    /// Use a delta wherever it is smaller.
    Max,
    Off,
}
