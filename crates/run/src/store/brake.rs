//! Stopping work that another thread is doing.

use std::sync::Arc;

use parking_lot::Mutex;
use tender_pool::{Error, Progress, Result};

/// Lets another thread stop the work.
#[derive(Default)]
pub(crate) struct Brake(Mutex<(bool, Arc<Progress>)>);

impl Brake {
    pub(crate) fn apply(&self) {
        let mut state = self.0.lock();
        state.0 = true;
        state.1.cancel();
    }

    /// Stops only what is under way.
    pub(crate) fn tap(&self) {
        self.0.lock().1.cancel();
    }

    pub(crate) fn is_applied(&self) -> bool {
        self.0.lock().0
    }

    /// Puts `progress` under this brake, and fails if it is applied already.
    pub(crate) fn govern(&self, progress: Arc<Progress>) -> Result<Arc<Progress>> {
        let mut state = self.0.lock();
        state.1 = progress.clone();
        if state.0 {
            progress.cancel();
            return Err(Error::Cancelled);
        }
        Ok(progress)
    }
}
