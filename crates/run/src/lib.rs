//! Wrapping a job: resume it, supervise it, capture what it saves, and measure what it waits for.
//!
//! `attempt` makes ready and `supervise` runs the job, with threads beside it. The watcher takes
//! hold of each whole checkpoint in the spool, the storer moves the spool to the pool, and the
//! caller's passes on signals. Neither the first nor the last talks to the pool, so a slow pool
//! delays neither the job nor the next capture.

mod accelerators;
mod adapter;
mod attempt;
mod capture;
mod inputs;
mod job;
mod launch;
mod nodes;
mod resume;
mod series;
mod site;
mod store;
mod supervise;

pub use accelerators::Accelerators;
pub use adapter::adapter_in;
pub use attempt::run;
pub use capture::listing::{describe, role_of};
pub use inputs::Data;
pub use job::processes::is_anyone_writing;
pub use job::witness::serve_if_witness;
pub use job::{heed_signals_as_first_process, is_ignored};
pub use launch::{Launch, Node, Start};
pub use resume::signposts::gather as gather_signposts;
pub use series::{candidate_of, record_of, series_label};
pub use store::finish::flush;
pub use store::spool::{Spooled, spooled};
use tender_pool::{Progress, Version};

#[derive(Debug)]
pub struct Ended {
    /// The job's exit status, or 128 and the signal that ended it.
    pub code: u8,
    pub was_preempted: bool,
    /// Whether its newest checkpoint and its output are in the pool.
    pub is_stored: bool,
}

/// The user's view of a run.
pub trait Observer: Sync {
    fn note(&self, message: &str);
    fn warn(&self, message: &str);
    fn stored(&self, version: &Version);
    fn overrun(&self, overrun: &tender_lifecycle::Overrun);
    /// Shows `progress` until the result is dropped. Never called while the job has the terminal.
    fn show(&self, label: &str, progress: std::sync::Arc<Progress>) -> Box<dyn Send>;
    /// Ends the process, since the grace is over and a request to the pool cannot be called back.
    fn leave(&self, ended: &Ended) -> !;
}

/// The first few of some names, for a message.
fn list_some(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    const SHOWN: usize = 12;
    let mut names = names.into_iter();
    let shown: Vec<_> = names
        .by_ref()
        .take(SHOWN)
        .map(|name| tender_pool::show_path(name.as_ref().as_bytes()))
        .collect();
    match names.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
