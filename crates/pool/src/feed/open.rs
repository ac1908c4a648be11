//! The feeds that a long-lived reader has open, and keeping up with the journal for it.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::{Duration, Instant};

use lru::LruCache;
use parking_lot::{Condvar, Mutex};

use super::Feed;
use crate::{Pool, Result, State, Version, VersionId};

const OPEN_MAX: NonZeroUsize = NonZeroUsize::new(16).expect("not zero");
/// A feed that has been idle this long starts afresh, and may then evict what others cached meanwhile.
const IDLE: Duration = Duration::from_secs(600);
/// How long a reader waits for the journal. With the pool down, it then goes on with what is cached.
const PATIENCE: Duration = Duration::from_secs(3);

pub struct Feeds {
    pool: Pool,
    open: Mutex<LruCache<VersionId, (Feed, Instant)>>,
    look: Arc<(Mutex<Look>, Condvar)>,
}

/// The last look at the journal.
struct Look {
    began: Instant,
    is_over: bool,
    has_failed: bool,
}

impl Feeds {
    pub fn new(pool: Pool) -> Self {
        let look = Look { began: Instant::now(), is_over: true, has_failed: false };
        Self {
            pool,
            open: LruCache::new(OPEN_MAX).into(),
            look: Arc::new((look.into(), Condvar::new())),
        }
    }

    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// Asks a state that is no older than `age`, and if that fails, the newest.
    pub fn ask<T, E>(
        &self,
        age: Duration,
        question: impl Fn(&State) -> std::result::Result<T, E>,
    ) -> std::result::Result<T, E> {
        question(&self.state(age)).or_else(|_| question(&self.state(Duration::ZERO)))
    }

    fn state(&self, age: Duration) -> Arc<State> {
        let (asked, mut look) = (Instant::now(), self.look.0.lock());
        while asked.saturating_duration_since(look.began) > age || !look.is_over {
            if look.is_over {
                (look.began, look.is_over) = (Instant::now(), false);
                let (pool, shared) = (self.pool.clone(), self.look.clone());
                let refresh = move || {
                    let (has_failed, mut look) = (pool.refresh().is_err(), shared.0.lock());
                    (look.is_over, look.has_failed) = (true, has_failed);
                    shared.1.notify_all();
                };
                look.is_over = std::thread::Builder::new().spawn(refresh).is_err();
            }
            let deadline = look.began + PATIENCE;
            if look.has_failed
                || look.is_over
                || self.look.1.wait_until(&mut look, deadline).timed_out()
            {
                break;
            }
        }
        self.pool.state()
    }

    pub fn of(&self, version: &Arc<Version>) -> Result<Feed> {
        let (mut open, now) = (self.open.lock(), Instant::now());
        while open.peek_lru().is_some_and(|(_, (_, used))| now - *used > IDLE) {
            open.pop_lru();
        }
        let (feed, used) = open.try_get_or_insert_mut(version.id(), || {
            self.pool.feed(version.clone()).map(|feed| (feed, now))
        })?;
        *used = now;
        Ok(feed.clone())
    }

    /// See [`Feed::settle`].
    pub fn settle(&self) {
        let feeds = Vec::from_iter(self.open.lock().iter().map(|(_, (feed, _))| feed.clone()));
        feeds.iter().for_each(Feed::settle);
    }
}
