//! What a team has agreed on, and the decisions that follow. No I/O and no clock.

mod compute;
mod fate;
mod goal;
mod keep;
mod pattern;
mod quantity;
mod rule;
mod settings;
mod text;
mod tier;
mod typed;

pub use compute::Compute;
pub use fate::{Candidate, Fate, Retention, Stay};
pub use goal::Goal;
pub use keep::Keep;
pub use pattern::{Pattern, as_pattern};
pub use quantity::{parse_age, parse_bytes, parse_duration, parse_usd, show_duration};
pub use rule::{Expire, Move, Rule, Standing};
pub use settings::{Deltas, Settings};
pub use text::{Invalid, TEXT_BYTES_MAX, decode_text, did_you_mean, parse_toml};
pub use tier::{HOME, Month, PriceSheet, Step, ThawPrice, Tier};
pub use toml::Spanned;
