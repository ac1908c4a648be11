//! The feeds that a long-lived reader has open, and keeping up with the journal for it.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::{Duration, Instant};

use lru::LruCache;
use parking_lot::{Condvar, Mutex};

use super::Feed;
use crate::{Name, Pool, Result, State, Version, VersionId};

const OPEN_MAX: NonZeroUsize = NonZeroUsize::new(16).expect("not zero");
/// A feed that has been idle this long starts afresh, and may then evict what others cached meanwhile.
const IDLE: Duration = Duration::from_secs(600);
/// After a look at the journal has failed, nobody waits for another for this long.
const DOWN_FOR: Duration = Duration::from_secs(60);

pub struct Feeds {
    pool: Pool,
    /// How long a reader waits for the journal, before it goes on with what is known.
    patience: Duration,
    open: Mutex<LruCache<VersionId, OpenFeed>>,
    look: Arc<(Mutex<JournalLook>, Condvar)>,
}

struct OpenFeed {
    feed: Feed,
    used: Instant,
    noted: Option<Instant>,
}

/// The last look at the journal.
struct JournalLook {
    began: Instant,
    is_over: bool,
    failed: Option<Instant>,
}

impl Feeds {
    pub fn new(pool: Pool, patience: Duration) -> Self {
        let look = JournalLook { began: Instant::now(), is_over: true, failed: None };
        let (open, look) =
            (LruCache::new(OPEN_MAX).into(), Arc::new((look.into(), Condvar::new())));
        Self { pool, patience, open, look }
    }

    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// Queries a state that is no older than `age`, and if that fails, the newest.
    pub fn ask<T, E>(
        &self,
        age: Duration,
        question: impl Fn(&State) -> std::result::Result<T, E>,
    ) -> std::result::Result<T, E> {
        question(&self.state(age, false)).or_else(|_| question(&self.state(Duration::ZERO, true)))
    }

    /// The pool's state, refreshed if it is older than `age`. A caller that `insists` waits even
    /// for a pool that has just been down.
    fn state(&self, age: Duration, insists: bool) -> Arc<State> {
        let (asked, mut look) = (Instant::now(), self.look.0.lock());
        while age < Duration::MAX
            && (asked.saturating_duration_since(look.began) > age || !look.is_over)
        {
            if look.is_over {
                (look.began, look.is_over) = (Instant::now(), false);
                let (pool, shared) = (self.pool.clone(), self.look.clone());
                look.is_over =
                    std::thread::Builder::new().spawn(move || refresh(&pool, &shared)).is_err();
            }
            let is_down = look.failed.is_some_and(|failed| failed.elapsed() < DOWN_FOR);
            let deadline = look.began + self.patience;
            if is_down && !insists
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
        while open.peek_lru().is_some_and(|(_, oldest)| now - oldest.used > IDLE) {
            open.pop_lru();
        }
        if let Some(opened) = open.get_mut(&version.id()) {
            opened.used = now;
            return Ok(opened.feed.clone());
        }
        drop(open);
        let opened = OpenFeed { feed: self.pool.feed(version.clone())?, used: now, noted: None };
        Ok(self.open.lock().get_or_insert(version.id(), || opened).feed.clone())
    }

    /// Like [`Pool::note_read`] for a version that is open, but it does not try again soon after it has failed.
    pub fn note_read(&self, version: &Version, run: Option<&Name>) {
        let mut open = self.open.lock();
        let is_due =
            |opened: &&mut OpenFeed| opened.noted.is_none_or(|noted| noted.elapsed() > IDLE);
        if let Some(opened) = open.peek_mut(&version.id()).filter(is_due) {
            opened.noted = Some(Instant::now());
            drop(open);
            self.pool.note_read(version, run);
        }
    }

    /// See [`Feed::settle`].
    pub fn settle(&self) {
        let feeds = Vec::from_iter(self.open.lock().iter().map(|(_, opened)| opened.feed.clone()));
        feeds.iter().for_each(Feed::settle);
    }
}

fn refresh(pool: &Pool, (look, is_over): &(Mutex<JournalLook>, Condvar)) {
    let (failure, mut look) = (pool.refresh().err(), look.lock());
    if let Some(error) = failure.as_ref().filter(|_| look.failed.is_none()) {
        pool.warn(&format!("newer versions are unknown until the pool answers: {error}"));
    }
    (look.is_over, look.failed) = (true, failure.map(|_| Instant::now()));
    is_over.notify_all();
}
