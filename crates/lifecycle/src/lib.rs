//! Tidying a pool: first a [`Plan`], which changes nothing, then carrying that plan out.
//!
//! No lock is taken. A step whose precondition has lapsed by the time it is written is left out,
//! and the next tidy looks again.

mod apply;
mod plan;

pub use apply::{Done, apply};
pub use plan::{Compaction, Plan, Stale, plan};
