//! What this machine has learnt of its link to a store: how many requests fill it, and which are late.
//!
//! A cloud store gives about 90 MB/s on each connection, after 30 to 100 ms, so speed comes only from
//! requests in flight. `window` finds how many, `lateness` which to send again, and `bandwidth` holds
//! the whole process to the user's limit. The first two are given their time, so that tests can run them from a seed.

pub(crate) mod bandwidth;
mod lateness;
mod window;

use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use lateness::Lateness;
use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
use window::{Begun, Window};

/// A smaller request's time says more of the store's latency than of a connection's speed.
pub(crate) const LARGE_BYTES: u64 = 3 << 19;
/// The most requests in flight: what AWS's own client opens for 100 Gbit/s.
const REQUESTS_MAX: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Way {
    Up,
    Down,
}

/// How much is in flight one way.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Load {
    Busy,
    /// The callers have stopped asking, and are waiting for their last requests.
    Draining,
    /// So few requests are left that each has the link to itself.
    Idle,
}

/// How to keep a store busy at this moment.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Pace {
    /// How many requests to have in flight.
    pub requests: usize,
    /// The size of a request at a transfer's end, and before it.
    pub bytes_min: usize,
    pub bytes_max: usize,
    /// Whether one connection is known to take a good part of a second over a few megabytes.
    pub is_slow: bool,
}

impl Pace {
    /// The pace for a store that is no further away than a disk.
    pub fn nearby(way: Way) -> Self {
        static CORES: LazyLock<usize> =
            LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
        let (requests, bytes_min) = match way {
            Way::Up => (8, usize::MAX),
            Way::Down => (16, 4 << 20),
        };
        Self { requests: requests.max(*CORES), bytes_min, bytes_max: usize::MAX, is_slow: false }
    }

    /// The size of the next request. They shrink towards the end, so that all finish together.
    pub fn request_bytes(&self, bytes_left: u64) -> usize {
        let share = usize::try_from(bytes_left).unwrap_or(usize::MAX) / self.requests.max(1);
        share.min(self.bytes_max).max(self.bytes_min)
    }
}

#[derive(Debug)]
pub(crate) struct Link {
    opened: Instant,
    known: Mutex<LinkMeasures>,
}

#[derive(Debug)]
struct LinkMeasures {
    /// The window for each [`Way`].
    windows: [Window; 2],
    lateness: Lateness,
}

/// A request that moves data. It counts as in flight until it is dropped.
#[derive(Debug)]
pub(crate) struct InFlight {
    link: Arc<Link>,
    way: Way,
    begun: Begun,
    moved: Option<u64>,
}

impl Link {
    pub(crate) fn new() -> Arc<Self> {
        // A request may hold a file, a socket and one for its bases, and another store wants as many.
        let files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let most = (files / 4).clamp(1, REQUESTS_MAX as u64) as usize;
        let windows = [Way::Up, Way::Down].map(|way| Window::new(way, most));
        let known = Mutex::new(LinkMeasures { windows, lateness: Lateness::default() });
        Arc::new(Self { opened: Instant::now(), known })
    }

    pub(crate) fn pace(&self, way: Way) -> Pace {
        let pace = self.known.lock().windows[way as usize].pace(self.opened.elapsed());
        Pace { requests: pace.requests.min(bandwidth::requests_max()), ..pace }
    }

    pub(crate) fn begin(self: &Arc<Self>, way: Way, bytes: u64, is_repeat: bool) -> InFlight {
        let begun =
            self.known.lock().windows[way as usize].begin(self.opened.elapsed(), bytes, is_repeat);
        InFlight { link: self.clone(), way, begun, moved: None }
    }

    /// Backs off, because the store has asked for fewer requests.
    pub(crate) fn back_off(&self, way: Way) {
        self.known.lock().windows[way as usize].back_off(self.opened.elapsed());
    }

    /// Records the wait for a request with little or no body.
    pub(crate) fn note_answer(&self, waited: Duration) {
        let LinkMeasures { windows, lateness } = &mut *self.known.lock();
        windows.iter_mut().for_each(|window| window.note_answer(waited));
        lateness.note_answer(waited);
    }

    /// Whether a request that has had no answer should be sent a second time. `bytes` is the size of its data.
    pub(crate) fn should_repeat(&self, way: Way, bytes: u64, waited: Duration) -> bool {
        let (LinkMeasures { windows, lateness }, now) =
            (&mut *self.known.lock(), self.opened.elapsed());
        let load = lateness.load_for(bytes, windows[way as usize].load(now));
        // Under a limit, an upload also waits for its turn.
        !(way == Way::Up && bandwidth::is_limited())
            && lateness.is_unanswered(way, bytes, waited, load)
            && lateness.allow_repeat(now, load)
    }

    /// How far a reply has fallen behind, after it waited so long for these bytes.
    pub(crate) fn arrears(&self, before: Duration, waited: Duration, bytes: usize) -> Duration {
        self.known.lock().lateness.arrears(before, waited, bytes)
    }

    /// Whether a reply that is so far behind should be dropped, and the rest of it asked for again.
    pub(crate) fn should_abandon(&self, arrears: Duration) -> bool {
        let (LinkMeasures { windows, lateness }, now) =
            (&mut *self.known.lock(), self.opened.elapsed());
        lateness.is_behind(arrears)
            && lateness.allow_repeat(now, windows[Way::Down as usize].load(now))
    }
}

impl InFlight {
    pub(crate) fn finish(mut self, bytes: u64) {
        self.moved = Some(bytes);
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        let LinkMeasures { windows, lateness } = &mut *self.link.known.lock();
        let took =
            windows[self.way as usize].end(self.link.opened.elapsed(), self.begun, self.moved);
        if let Some(bytes) = self.moved {
            lateness.note_transfer(self.way, bytes, took);
        }
    }
}
