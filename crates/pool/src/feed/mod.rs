//! A version, open for reading at any offset and in any order: what a mount, the zone's server and
//! the Python package all stand on.
//!
//! `tree` finds entries, `file` turns offsets into chunks, `ahead` guesses which come next, and
//! `loader` gets them from memory, the node cache or beyond.

mod ahead;
mod file;
mod loader;
mod open;
mod reply;
mod tree;
mod warm;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use ahead::Streams;
pub use file::FeedFile;
use loader::Loader;
pub use open::Feeds;
use parking_lot::Mutex;
pub use reply::{Frames, ZoneReply};
use tree::Pages;
pub use tree::TreeNode;
pub use warm::Warmed;

use crate::{CachingReader, ChunkSet, Pool, Result, Version};

/// A version that is open for reading. Cheap to clone, and safe to share between threads.
#[derive(Clone)]
pub struct Feed(Arc<FeedState>);

struct FeedState {
    version: Arc<Version>,
    loader: Arc<Loader>,
    pages: Mutex<Pages>,
    streams: Mutex<Streams>,
    /// The chunks that the version needs, less the bases of its deltas.
    own_chunks: OnceLock<ChunkSet>,
}

impl Pool {
    pub fn feed(&self, version: Arc<Version>) -> Result<Feed> {
        let (reader, needs) = self.caching_with_needs(&version)?;
        let (loader, pages, streams) =
            (Loader::new(reader, needs), Mutex::default(), Mutex::default());
        Ok(Feed(Arc::new(FeedState {
            version,
            loader,
            pages,
            streams,
            own_chunks: OnceLock::new(),
        })))
    }
}

impl Feed {
    pub fn version(&self) -> &Arc<Version> {
        &self.0.version
    }

    pub fn reader(&self) -> &CachingReader {
        &self.0.loader.reader
    }

    /// Says that the kernel keeps what is read, so that the cache's copy need not take memory too.
    pub fn note_mounted(&self) {
        self.reader().cache_view().inspect(|reading| reading.is_mounted.store(true, Relaxed));
    }

    /// Drops the read-ahead that has not begun, and waits a little for the rest. Call it before a fork.
    pub fn settle(&self) {
        self.0.loader.settle();
    }
}

impl Drop for FeedState {
    fn drop(&mut self) {
        self.loader.forget_plans();
    }
}
