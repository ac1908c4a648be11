//! Wrapping a job: resume it, supervise it, capture what it saves, and measure what it waits for.
//!
//! `attempt` makes ready and `supervise` runs the job, with threads beside it. The watcher takes
//! hold of each finished save in the spool, the storer moves the spool to the pool, and the
//! caller's thread passes on signals. Neither the watcher nor the caller's thread talks to the
//! pool, so a slow pool delays neither the job nor the next capture.

mod accelerators;
mod attempt;
mod capture;
mod deferred;
mod inputs;
mod job;
mod json;
mod launch;
mod nodes;
mod observer;
mod resume;
mod stage;
mod store;
mod supervise;

pub use attempt::run;
pub use deferred::writer::serve_if_writer;
pub use job::stand_in::serve_if_stand_in;
pub use job::witness::serve_if_witness;
pub use job::{PASSED_ON, heed_signals_as_first_process, is_ignored};
pub use launch::{Accelerators, Data, Launch, Node, Start};
pub use observer::{Ended, Observer};
pub use store::orphan::flush;
pub use store::spool::{Spooled, spooled};
