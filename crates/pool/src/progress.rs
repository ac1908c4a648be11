//! How far a long operation has come, readable from another thread.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};

use crate::{Error, Result};

type Question = Box<dyn Fn() -> bool + Send + Sync>;

#[derive(Default)]
pub struct Progress {
    total: AtomicU64,
    done: AtomicU64,
    cancelled: Arc<AtomicBool>,
    must_wait: OnceLock<Question>,
    is_hurried: OnceLock<Question>,
}

impl Progress {
    /// Bytes done, and bytes in all.
    pub fn position(&self) -> (u64, u64) {
        (self.done.load(Relaxed), self.total.load(Relaxed))
    }

    /// Makes the operation fail with [`Error::Cancelled`] at its next step.
    pub fn cancel(&self) {
        self.cancelled.store(true, Relaxed);
    }

    pub(crate) fn cancellation(&self) -> Arc<AtomicBool> {
        self.cancelled.clone()
    }

    /// Makes each step wait until `pause` returns false. It is `pause` that sleeps.
    pub fn hold_back(&self, pause: impl Fn() -> bool + Send + Sync + 'static) {
        let _ = self.must_wait.set(Box::new(pause));
    }

    /// While `is_hurried` is true, a write downloads nothing just to save space.
    pub fn hurry_when(&self, is_hurried: impl Fn() -> bool + Send + Sync + 'static) {
        let _ = self.is_hurried.set(Box::new(is_hurried));
    }

    pub(crate) fn is_hurried(&self) -> bool {
        self.is_hurried.get().is_some_and(|is_hurried| is_hurried())
    }

    pub fn start(&self, total: u64) {
        self.total.store(total, Relaxed);
        self.done.store(0, Relaxed);
    }

    pub fn advance(&self, bytes: u64) -> Result<()> {
        self.done.fetch_add(bytes, Relaxed);
        let is_cancelled = || self.cancelled.load(Relaxed);
        while !is_cancelled() && self.must_wait.get().is_some_and(|pause| pause()) {}
        if is_cancelled() { Err(Error::Cancelled) } else { Ok(()) }
    }
}
