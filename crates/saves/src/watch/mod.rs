//! Following a job as it writes: `pieces` says when one piece is whole, and `grouper` when a save is.

pub(crate) mod grouper;
pub(crate) mod job;
pub(crate) mod patience;
pub(crate) mod pieces;
mod rounds;
pub(crate) mod save;
pub(crate) mod sighting;
mod team;
pub(crate) mod tracker;
mod usual;
mod verdict;
