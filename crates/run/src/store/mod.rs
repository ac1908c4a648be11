//! From the spool to the pool: saves first, then the rest of the output.

pub(crate) mod backlog;
pub(crate) mod brake;
mod compose;
pub(crate) mod held;
pub(crate) mod orphan;
pub(crate) mod output;
mod queue;
pub(crate) mod run_lease;
pub(crate) mod settled;
mod snapshots;
mod sorted;
pub(crate) mod spool;
pub(crate) mod sqlite;
pub(crate) mod storer;
mod tree;
pub(crate) mod upkeep;
