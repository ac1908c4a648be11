//! The user's limit on the data that this process moves to and from all stores together.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// The least bandwidth for each request. With less, a request would seem to have stalled.
const BYTES_PER_SECOND_EACH: u64 = 1 << 20;
/// Time that went unused, as when a sleep overran, is made up for by this much.
const CATCH_UP: Duration = Duration::from_millis(50);

/// The limit on bandwidth, or 0 for none.
static BYTES_PER_SECOND: AtomicU64 = AtomicU64::new(0);
static BUSY_UNTIL: Mutex<Option<Instant>> = Mutex::new(None);

pub fn limit_bandwidth(bytes_per_second: Option<u64>) {
    BYTES_PER_SECOND.store(bytes_per_second.unwrap_or(0), Relaxed);
}

pub(crate) fn is_limited() -> bool {
    BYTES_PER_SECOND.load(Relaxed) > 0
}

pub(crate) fn requests_max() -> usize {
    match BYTES_PER_SECOND.load(Relaxed) {
        0 => usize::MAX,
        limit => (limit / BYTES_PER_SECOND_EACH).max(2) as usize,
    }
}

/// Books the link for these bytes, and returns how long to wait for that.
fn book(bytes: usize) -> Option<Duration> {
    let limit = Some(BYTES_PER_SECOND.load(Relaxed)).filter(|&limit| limit > 0)?;
    let (now, mut busy_until) = (Instant::now(), BUSY_UNTIL.lock());
    let earliest = now.checked_sub(CATCH_UP).unwrap_or(now);
    let start = busy_until.map_or(now, |until| until.max(earliest));
    busy_until
        .insert(start + Duration::from_secs_f64(bytes as f64 / limit as f64))
        .checked_duration_since(now)
}

pub(crate) async fn take_turn(bytes: usize) {
    if let Some(wait) = book(bytes) {
        tokio::time::sleep(wait).await;
    }
}

pub(crate) fn block_for_turn(bytes: usize) {
    if let Some(wait) = book(bytes) {
        std::thread::sleep(wait);
    }
}

/// A reader that keeps to the limit.
pub(crate) struct Limited<R>(pub(crate) R);

impl<R: std::io::Read> std::io::Read for Limited<R> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        self.0.read(buffer).inspect(|&count| block_for_turn(count))
    }
}
