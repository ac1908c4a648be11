//! From the spool to the pool: checkpoints first, then the rest of the output.

pub(crate) mod backlog;
pub(crate) mod finish;
pub(crate) mod output;
pub(crate) mod snapshots;
pub(crate) mod spool;
pub(crate) mod storer;
pub(crate) mod tenancy;
pub(crate) mod upkeep;
