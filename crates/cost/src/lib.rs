//! Usage and prices to money, in exact decimals. No I/O and no clock.

mod bill;
mod prices;
mod usage;

pub use bill::{Basis, Bill, Component, Line, Wait, Waits};
pub use prices::Price;
pub use rust_decimal::Decimal;
pub use usage::{AttemptUsage, Holding, Purpose, RequestCounts, RunUsage};
