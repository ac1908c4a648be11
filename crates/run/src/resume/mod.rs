//! Making the output folder what the job needs to go on: the newest whole save of each thing being
//! trained, with nothing later beside it. Nothing local is ever deleted.
//!
//! `plan` chooses from the pool alone, `reconcile` sets the folder against that, and `prepare` acts.

pub(crate) mod admission;
mod fetch;
mod files;
pub(crate) mod lazy;
pub(crate) mod link_guard;
mod local;
mod node_files;
mod order;
pub(crate) mod plan;
pub(crate) mod portion;
pub(crate) mod prepare;
pub(crate) mod reconcile;
mod replay;
pub(crate) mod uptake;
