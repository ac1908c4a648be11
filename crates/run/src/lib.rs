//! Wrapping a job: resume it, supervise it, capture what it saves, and measure what it waits for.
//!
//! Three threads work beside the job. The watcher takes hold of each whole checkpoint in the
//! spool, the storer moves the spool to the pool, and the caller's passes on signals. Only the
//! storer talks to the pool, so a slow pool delays neither the job nor the next capture.

mod attempt;
mod backlog;
mod capture;
mod events;
mod finish;
mod hold;
mod job;
mod listing;
mod output;
mod probe;
mod processes;
mod reconcile;
mod resume;
mod scan;
mod series;
mod spool;
mod store;
mod watch;

use std::ffi::OsString;
use std::path::PathBuf;

pub use attempt::{Ended, run};
pub use finish::flush;
pub use listing::{describe, role_of};
pub use spool::{Spooled, spooled};
use tender_pool::{Name, Progress, Version};

/// What to run, and where.
#[derive(Debug, Clone)]
pub struct Launch {
    pub name: Name,
    pub out: PathBuf,
    pub command: Vec<OsString>,
    pub accelerators: Option<u32>,
    pub accelerator_price: Option<String>,
    /// The folder that holds this machine's spools.
    pub spools: PathBuf,
    /// The most bytes that may wait in the spool. By default, half of the disk's free space.
    pub spool_cap: Option<u64>,
}

/// The user's view of a run.
pub trait Observer: Sync {
    fn note(&self, message: &str);
    fn warn(&self, message: &str);
    fn stored(&self, version: &Version);
    /// Shows `progress` until the result is dropped. Never called while the job has the terminal.
    fn show(&self, label: &str, progress: std::sync::Arc<Progress>) -> Box<dyn Send>;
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
