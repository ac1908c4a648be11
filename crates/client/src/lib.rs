//! What the command and the Python package share: which pool and cache to use, and each operation
//! as users ask for it.

pub mod bills;
pub mod budgets;
mod cautions;
mod client;
mod diff;
mod export;
mod get;
mod json;
mod list;
mod load;
mod marks;
mod pin;
mod privacy;
mod put;
mod remove;
mod show;
pub mod thaw;
pub mod units;
mod watch;

pub use budgets::{check_budgets, over_budget, warn_of_budgets};
pub use client::{Client, PROJECT_FILE, Voice, calling_run, locate, read_text};
pub use diff::{Details, ValueChange};
pub use export::{Export, Exported};
pub use get::Get;
pub use json::version_json;
pub use list::{ListResult, list, main_metrics, other_series, rank};
pub use load::{Tensors, path};
pub use marks::{note, tag, untag};
pub use pin::Pin;
pub use put::{Put, copy, deltas_in_force};
pub use remove::{Remove, Removed, undelete};
pub use show::Shown;
pub use thaw::reading;
pub use watch::Watch;

/// A mistake in the arguments that the command line's parser cannot see.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Usage(pub String);

/// Parses an argument. A failure is a usage error.
pub(crate) fn typed<T: std::str::FromStr<Err: ToString>>(text: &str) -> Result<T, Usage> {
    text.parse().map_err(|error: T::Err| Usage(error.to_string()))
}
