//! Noticing what the job saves, and taking hold of it in the spool. Nothing here touches the pool,
//! and no failure here reaches the job.

pub(crate) mod capturer;
mod emptying;
pub(crate) mod events;
pub(crate) mod hold;
pub(crate) mod listing;
pub(crate) mod patience;
pub(crate) mod scan;
pub(crate) mod watch;
pub(crate) mod whole;
