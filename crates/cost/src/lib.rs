//! Usage and prices to money, in exact decimals. No I/O and no clock.

mod bill;
mod book;
mod change;
mod price;
mod tariff;
mod usage;

pub use bill::{Basis, Bill, Component, Line, Wait, Waits};
pub use book::Book;
pub use change::{Change, Side, Worth};
pub use price::{Objects, Price, Thaw};
pub use rust_decimal::Decimal;
pub use tariff::{Priced, Site, Tariff};
pub use usage::{AttemptUsage, Holding, Purpose, RequestCounts, RunUsage};
