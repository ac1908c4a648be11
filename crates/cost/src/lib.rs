//! Usage and prices to money. No I/O and no clock.
//!
//! [`Usage`] and [`Prices`] make [`Accounts`], which are a list of charges. A run's [`Bill`] and the
//! pool's [`Statement`] are both sums of those, in integers, so that every way of adding them agrees.

mod accelerators;
mod accounts;
mod bill;
mod book;
mod change;
mod charge;
mod history;
mod interval;
mod losses;
mod money;
mod period;
mod price;
mod rates;
mod shares;
mod spending;
mod statement;
mod tariff;
mod usage;
mod waits;

pub use accelerators::{Accelerator, HourlyPrice, listed_accelerator, listed_accelerators};
pub use accounts::Accounts;
pub use bill::{Bill, BillLine, Outlook, PlainFiles, Relief};
pub use book::Book;
pub use change::{Change, Side, Worth};
pub use charge::{Basis, Component};
pub use history::Prices;
pub use interval::Failures;
pub use losses::{Loss, Waste, losses, without_overlap};
pub use money::Money;
pub use period::{Period, Unit};
pub use price::{Monthly, Objects, Price, ThawFee};
pub use rust_decimal::Decimal;
pub use spending::Spending;
pub use statement::{Comparison, GroupBy, Row, Shift, Statement};
pub use tariff::{Priced, Tariff, TierFacts};
pub use tender_policy::parse_usd;
pub use usage::*;
pub use waits::{Cause, Wait, Waits};
