//! Bills and statements, from usage that is written by hand or drawn at random.

#![allow(clippy::unwrap_used)]

mod losses;
mod scene;
mod sums;
mod terms;
mod worked_cases;
