//! Keeping rules off a version while it is being read, for however long that takes.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::Duration;

use tender_pool::{Lease, Pool, Version};

/// The reader waits no longer than this for a pool that does not answer.
const PATIENCE: Duration = Duration::from_secs(2);
const RENEW_EVERY: Duration = Duration::from_secs(60);

/// Keeps rules off a version until it is dropped. Reading needs no write access, so a reader that
/// lacks it gets no pin.
pub struct Pin {
    stop: Sender<()>,
    /// Receives a message after the first try to pin, and closes once the lease is closed.
    done: Receiver<()>,
}

impl Pin {
    /// Pins a version. `purpose` is shown to users.
    pub fn new(pool: Pool, version: Arc<Version>, purpose: String) -> Self {
        let ((stop, stopped), (tried, done)) = (channel(), channel());
        std::thread::spawn(move || {
            let take = || {
                let lease = pool.open_lease(&purpose, None).ok()?;
                _ = lease.pin(&version);
                Some(lease)
            };
            let mut lease = take();
            _ = tried.send(());
            while stopped.recv_timeout(RENEW_EVERY) == Err(RecvTimeoutError::Timeout) {
                // A tidy closes the lease of a machine that has been asleep.
                _ = pool.refresh();
                lease =
                    lease.filter(|own| pool.state().leases.contains_key(&own.id())).or_else(take);
                lease.iter().for_each(Lease::keep_alive);
            }
            _ = lease.map(Lease::close);
        });
        _ = done.recv_timeout(PATIENCE);
        Self { stop, done }
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        _ = self.stop.send(());
        while self.done.recv_timeout(PATIENCE).is_ok() {}
    }
}
