//! A version, open for reading at any offset and in any order: what a mount, the zone's server and
//! the Python package all stand on.
//!
//! `tree` finds entries, `file` turns offsets into chunks, `ahead` guesses which come next, and
//! `loader` gets them from memory, the node cache or beyond.

mod ahead;
mod file;
mod loader;
mod open;
mod tree;
mod warm;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ahead::Streams;
pub use file::FeedFile;
use loader::Loader;
pub use open::Feeds;
use parking_lot::Mutex;
pub use tree::Node;
use tree::Pages;
pub use warm::Warmed;

use crate::pipeline::batches;
use crate::read::Want;
use crate::{ChunkRequest, Pool, Result, Version};

/// Cheap to clone, and safe to share between threads.
#[derive(Clone)]
pub struct Feed(Arc<Shared>);

struct Shared {
    version: Arc<Version>,
    loader: Arc<Loader>,
    pages: Mutex<Pages>,
    streams: Mutex<Streams>,
}

impl Pool {
    pub fn feed(&self, version: Arc<Version>) -> Result<Feed> {
        let (pool, needs) = self.caching_with_needs(&version)?;
        let (loader, pages, streams) =
            (Loader::new(pool, needs), Mutex::default(), Mutex::default());
        Ok(Feed(Arc::new(Shared { version, loader, pages, streams })))
    }
}

impl Feed {
    pub fn version(&self) -> &Arc<Version> {
        &self.0.version
    }

    /// A handle that reads this version through the cache, and fills it.
    pub fn pool(&self) -> &Pool {
        &self.0.loader.pool
    }

    /// Says that the kernel keeps what is read, so that the cache's copy need not take memory too.
    pub fn note_mounted(&self) {
        self.pool().as_reader().inspect(|reading| reading.is_mounted.store(true, Relaxed));
    }

    /// Drops the read-ahead that has not begun, and waits a little for the rest. Call it before a fork.
    pub fn settle(&self) {
        self.0.loader.settle();
    }

    /// Checks another node's request.
    pub fn parcel(&self, request: &ChunkRequest) -> Result<Parcel> {
        let wants = request.wants(self.pool(), &self.0.loader.needs)?;
        Ok(Parcel { pool: self.pool().clone(), wants })
    }
}

/// Chunks that another node has asked for.
pub struct Parcel {
    pool: Pool,
    wants: Vec<Want<()>>,
}

impl Parcel {
    pub fn bytes(&self) -> u64 {
        self.wants.iter().map(|want| u64::from(want.slot.size)).sum()
    }

    /// They are gathered a few at a time, so that a slow receiver keeps no cell locked.
    pub fn send(self, sink: &mut dyn FnMut(Vec<u8>) -> Result<()>) -> Result<()> {
        let (wants, limit) =
            (self.wants.into_iter().map(Ok), self.pool.options().limits.read_bytes);
        batches(wants, limit, |want| want.slot.size as usize)
            .try_for_each(|wants| sink(self.pool.gather(wants?)?))
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.loader.forget_plans();
    }
}
