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

use crate::read::Want;
use crate::{CachingReader, ChunkRequest, Pool, Result, Version};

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
        let (reader, needs) = self.caching_with_needs(&version)?;
        let (loader, pages, streams) =
            (Loader::new(reader, needs), Mutex::default(), Mutex::default());
        Ok(Feed(Arc::new(Shared { version, loader, pages, streams })))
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

    /// Checks another node's request.
    pub fn reply_to(&self, request: &ChunkRequest) -> Result<ZoneReply> {
        let wants = request.wants(self.reader(), &self.0.loader.needs)?;
        Ok(ZoneReply { reader: self.reader().clone(), wants })
    }
}

/// Chunks that another node has asked for.
pub struct ZoneReply {
    reader: CachingReader,
    wants: Vec<Want<()>>,
}

impl ZoneReply {
    pub fn bytes(&self) -> u64 {
        self.wants.iter().map(|want| u64::from(want.slot.size)).sum()
    }

    /// They are gathered a few at a time, so that a slow receiver keeps no cell locked.
    pub fn send(self, sink: &mut dyn FnMut(Vec<u8>) -> Result<()>) -> Result<()> {
        self.reader.stream_chunks(self.wants.into_iter().map(Ok), u64::MAX, sink)
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.loader.forget_plans();
    }
}
