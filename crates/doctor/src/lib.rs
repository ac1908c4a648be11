//! Measures a machine, and checks its pool. All that it writes, it removes.

mod machine;
mod store;

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use serde::Serialize;

/// The time limit for one measurement. Its first piece always runs.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum CheckResult {
    Ok,
    Unknown,
    Warning,
    Failed,
}

#[derive(Debug, Serialize)]
pub struct Check {
    pub check: &'static str,
    pub status: CheckResult,
    /// What the check found, and what to do about it.
    pub message: String,
}

/// What was measured. Rates are in bytes a second. `None` is unknown.
#[derive(Debug, Default, Serialize)]
pub struct Measures {
    pub disk_free_bytes: Option<u64>,
    #[serde(rename = "disk_write_bytes_per_second")]
    pub disk_write: Option<f64>,
    #[serde(rename = "disk_read_bytes_per_second")]
    pub disk_read: Option<f64>,
    #[serde(rename = "encode_bytes_per_second")]
    pub encode: Option<f64>,
    #[serde(rename = "decode_bytes_per_second")]
    pub decode: Option<f64>,
    pub pool_latency_seconds: Option<f64>,
    #[serde(rename = "pool_write_bytes_per_second")]
    pub pool_write: Option<f64>,
    #[serde(rename = "pool_read_bytes_per_second")]
    pub pool_read: Option<f64>,
}

pub struct Doctor<'a> {
    pub checks: Vec<Check>,
    pub measures: Measures,
    /// A flag that, once set, ends measurements early.
    stop: &'a AtomicBool,
}

impl<'a> Doctor<'a> {
    pub fn new(stop: &'a AtomicBool) -> Self {
        Self { checks: Vec::new(), measures: Measures::default(), stop }
    }

    pub fn record(&mut self, check: &'static str, status: CheckResult, message: impl ToString) {
        self.checks.push(Check { check, status, message: message.to_string() });
    }

    pub fn is_stopped(&self) -> bool {
        self.stop.load(Ordering::Relaxed)
    }

    /// Repeats a step on some threads, up to `most` times on each. Returns steps a second.
    fn repeat<E: Send>(
        &self,
        threads: usize,
        most: usize,
        step: impl Fn(usize, usize) -> Result<(), E> + Sync,
    ) -> Result<f64, E> {
        let start = Instant::now();
        let goes_on = |at: &usize| *at == 0 || (start.elapsed() < PATIENCE && !self.is_stopped());
        let work = |thread| {
            (0..most)
                .take_while(goes_on)
                .try_fold(0, |done, at| step(thread, at).map(|()| done + 1))
        };
        let done = std::thread::scope(|scope| {
            let workers =
                Vec::from_iter((0..threads).map(|thread| scope.spawn(move || work(thread))));
            workers
                .into_iter()
                .map(|worker| {
                    worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
                })
                .sum::<Result<u32, E>>()
        })?;
        Ok(f64::from(done) / start.elapsed().as_secs_f64())
    }
}

/// Random bytes, which no disk or link can compress.
fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    rand::fill(&mut bytes[..]);
    bytes
}
