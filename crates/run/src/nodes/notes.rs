//! Writing, reading and waiting for the notes that nodes leave each other.

use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tender_pool::{Error, Pool, Result};

/// The folders of notes that hold the shares of saves, and each keeper's output.
pub(super) const SHARES: &str = "shares";
pub(super) const OUTPUTS: &str = "outputs";
/// How often a node posts its status.
pub(super) const BEAT: Duration = Duration::from_secs(5);
pub(super) const POLL_MIN: Duration = Duration::from_millis(50);
const POLL_MAX: Duration = Duration::from_secs(2);
/// A store's times are whole seconds, so clocks that differ by less than this are taken to agree.
pub(super) const CLOCK_ERROR_NANOS: i128 = 2_000_000_000;

pub(super) fn encode(note: &impl Serialize) -> Result<Vec<u8>> {
    serde_json::to_vec(note).map_err(|error| {
        Error::Refused(format!("a note to the other nodes cannot be written: {error}"))
    })
}

pub(super) fn decode<T: DeserializeOwned>(note: Option<impl AsRef<[u8]>>) -> Option<T> {
    serde_json::from_slice(note?.as_ref()).ok()
}

/// The shortest pause between two looks at the notes. It grows with the job, so that all of its
/// nodes together look about 300 times a second at most, far below what a bucket allows one prefix.
pub(super) fn poll_pause(nodes: u32) -> Duration {
    (Duration::from_millis(3) * nodes).clamp(POLL_MIN, BEAT)
}

/// Pauses that start short and grow.
pub(super) fn pauses(nodes: u32) -> impl FnMut() {
    let mut pause = poll_pause(nodes);
    move || {
        std::thread::sleep(pause);
        pause = (pause * 5 / 4).min(POLL_MAX.max(4 * poll_pause(nodes)).min(BEAT));
    }
}

/// The time in nanoseconds, by this node's own clock.
pub(super) fn now(pool: &Pool) -> i128 {
    pool.options().environment.now().as_nanosecond()
}
