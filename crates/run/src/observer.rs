//! What a run tells its user.

use tender_pool::{Progress, Version, first_few, show_path};

#[derive(Debug)]
pub struct Ended {
    /// The job's exit status, or 128 plus the signal that ended it.
    pub code: u8,
    pub was_preempted: bool,
    /// Whether the job's newest checkpoint and its output are in the pool.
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
pub(crate) fn list_some(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    first_few(12, names.into_iter().map(|name| show_path(name.as_ref().as_bytes())))
}
