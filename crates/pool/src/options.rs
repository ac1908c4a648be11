//! What a pool handle is given: the outside world, and how large things may grow.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use rustix::process::{Resource, getrlimit};
use tender_codec::CutSizes;
use tender_storage::{Class, Location, Store, Zone};

/// Time, randomness and warnings, passed in so that a simulation replays from its seed.
pub trait Environment: Send + Sync {
    fn now(&self) -> Timestamp;
    fn sleep(&self, duration: Duration);
    fn random(&self) -> u64;
    fn warn(&self, message: &str);
}

/// The real clock and generator. Warnings go to the function.
pub struct System(pub fn(&str));

impl Environment for System {
    fn now(&self) -> Timestamp {
        Timestamp::now()
    }

    fn sleep(&self, duration: Duration) {
        std::thread::sleep(duration);
    }

    fn random(&self) -> u64 {
        // A forked child has its parent's generator.
        rand::random::<u64>() ^ u64::from(std::process::id()).wrapping_mul(0x9e37_79b9_7f4a_7c15)
    }

    fn warn(&self, message: &str) {
        self.0(message);
    }
}

type OpenTier =
    dyn Fn(&Location, Option<Class>) -> tender_storage::Result<Arc<dyn Store>> + Send + Sync;

#[derive(Clone)]
pub struct Options {
    pub environment: Arc<dyn Environment>,
    /// Who is writing, as the journal will name them.
    pub owner: String,
    /// Where this machine keeps copies of stored data, and what lets a `put` skip work. Nothing in it is needed.
    pub cache: Option<PathBuf>,
    /// The most that the cache's copies may take. By default, half of the free space.
    pub cache_bytes: Option<u64>,
    pub zone: Option<Arc<Zone>>,
    pub limits: Limits,
    pub open_tier: Arc<OpenTier>,
    /// A precondition to leave unchecked, so that the simulation can show that it is needed.
    #[cfg(feature = "testing")]
    pub waived: Option<crate::Precondition>,
}

impl Options {
    pub fn new(environment: Arc<dyn Environment>, owner: String) -> Self {
        Self {
            environment,
            owner,
            cache: None,
            cache_bytes: None,
            zone: None,
            limits: Limits::default(),
            open_tier: Arc::new(tender_storage::open_in_class),
            #[cfg(feature = "testing")]
            waived: None,
        }
    }
}

/// Limits on sizes and threads. None of these is part of the format. Tests shrink them so that
/// kilobytes cross every boundary.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// How many cores to use. With none, everything happens on the caller's thread.
    pub cores: usize,
    /// About the most that the process takes during a transfer. A write of millions of chunks adds its index, up to 82 MiB.
    pub memory_bytes: u64,
    pub cut: CutSizes,
    /// The most bytes in a pack, apart from its last frame.
    pub pack_bytes: usize,
    /// The most that one job reads into memory, and the size of the cache's cells.
    pub read_bytes: usize,
    /// The most chunks on a shelf. A full table is 1.4 MB, and a petabyte is 31,000 of them.
    pub shelf_chunks: usize,
    /// The mean number of entries in a manifest page.
    pub page_entries: u64,
    /// A longer list of a version's needs goes in an object of its own.
    pub inline_needs: usize,
    /// A summary's base is written again after this many entries.
    pub summary_entries: usize,
}

impl Default for Limits {
    fn default() -> Self {
        // A put has up to four files open for each core, and leaves half of what is allowed to its sockets.
        let files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            cores: (cores as u64).min(files / 8).max(1) as usize,
            memory_bytes: crate::default_memory_bytes(),
            cut: CutSizes::default(),
            pack_bytes: 20 << 20,
            read_bytes: 8 << 20,
            shelf_chunks: 32_768,
            page_entries: 1024,
            inline_needs: 64,
            summary_entries: 256,
        }
    }
}
