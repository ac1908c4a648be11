//! What a team has agreed on, and the decisions that follow. No I/O and no clock.

mod quantity;
mod settings;
mod text;

pub use quantity::{parse_bytes, parse_duration};
pub use settings::{Deltas, Settings};
pub use text::{Invalid, TEXT_BYTES_MAX, decode_text, parse_toml};
