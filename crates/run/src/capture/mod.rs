//! Noticing what the job saves, and taking hold of it in the spool. Nothing here touches the pool,
//! and no failure here reaches the job.
//!
//! `watch` lists what changes. `tracking` shows that to the tracker of `tender-saves`, which decides,
//! and `publish` queues each save that it reports.

pub(crate) mod capturer;
mod emptying;
pub(crate) mod events;
pub(crate) mod hold;
pub(crate) mod places;
pub(crate) mod publish;
pub(crate) mod tracking;
pub(crate) mod wanted;
pub(crate) mod watch;
