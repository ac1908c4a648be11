//! What a team has agreed on, and the decisions that follow. No I/O and no clock.

mod artifacts;
mod compute;
mod fate;
mod goal;
mod keep;
mod pattern;
mod quantity;
mod rule;
mod settings;
mod team;
mod text;
mod tier;
mod typed;

pub use artifacts::is_artifact_folder;
pub use compute::Compute;
pub use encoding_rs::Encoding;
pub use fate::{Candidate, Fate, Retention, Stay};
pub use goal::Goal;
pub use keep::Keep;
pub use pattern::{Pattern, as_pattern};
pub use quantity::{
    parse_age, parse_bytes, parse_duration, parse_share, parse_usd, show_bytes, show_duration,
};
pub use rule::{Expire, Move, MoveFacts, Rule};
pub use settings::{Deltas, Settings};
pub use team::Teams;
pub use text::{Invalid, decoded, did_you_mean, parse_toml, read_typed};
pub use tier::{HOME, Minimum, Month, PriceSheet, PriceStep, ThawPrice, Tier};
pub use toml::Spanned;
