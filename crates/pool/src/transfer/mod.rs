//! The transfer engine, which every read and write of stored data goes through.
//!
//! Three things bound its work, and nothing else does. The store's [`Pace`] says how many requests to
//! have in flight. The [`MemoryBudget`] says how many bytes they may hold. [`Codecs`] lets about as many threads
//! compute as there are cores, however many wait on the network.
//!
//! A [`Pipeline`] runs jobs within those bounds and hands back their results. A [`Sender`] runs uploads.

mod budget;
mod codecs;
mod pipeline;
mod sender;

pub use budget::default_memory_bytes;
pub(crate) use budget::{MemoryBudget, THREAD_BYTES};
pub(crate) use codecs::Codecs;
pub(crate) use pipeline::{Pipeline, batches, batches_of};
pub(crate) use sender::Sender;
use tender_storage::{Pace, Store, Way};

use crate::{Reader, Result};

/// What a request holds while its reply is decoded as it arrives: a frame, and the buffers under it.
pub(crate) const STREAM_BYTES: usize = 3 << 19;
/// Requests fall on a zone's servers at random. With this many for each, a server is idle under a tenth of the time.
const ZONE_REQUESTS_EACH: usize = 12;
const ZONE_REQUESTS_MAX: usize = 128;

impl Reader {
    pub(crate) fn is_threaded(&self) -> bool {
        self.options().limits.cores > 0
    }

    /// A store's pace, within the sizes of the format and of the budget.
    pub(crate) fn pace_of(&self, store: &dyn Store, way: Way) -> Pace {
        let (pace, limits) = (store.pace(way), self.options().limits);
        let share = match way {
            Way::Up => (self.budget().bytes() / pace.requests).max(THREAD_BYTES),
            Way::Down => usize::MAX,
        };
        let most = share.min(limits.pack_bytes);
        Pace { bytes_min: pace.bytes_min.min(most), bytes_max: pace.bytes_max.min(most), ..pace }
    }

    /// The pace of the tier that data was last read from.
    pub(crate) fn read_pace(&self) -> Pace {
        let pace = self.pace_of(&*self.last_read_store(), Way::Down);
        let servers = self.zone().map_or(0, |zone| zone.servers().len());
        let for_zone = (ZONE_REQUESTS_EACH * servers).min(ZONE_REQUESTS_MAX);
        Pace { requests: pace.requests.max(for_zone), ..pace }
    }

    /// The size of a job whose bytes are all held until its turn comes.
    pub(crate) fn held_job_bytes(&self, bytes_left: u64) -> usize {
        self.read_pace().request_bytes(bytes_left).min(self.options().limits.read_bytes)
    }

    pub(crate) fn pipeline<'a>(&'a self, threads: impl Fn() -> usize + 'a) -> Pipeline<'a> {
        Pipeline::new(self.budget(), move || if self.is_threaded() { threads() } else { 0 })
    }

    /// A pipeline for jobs that wait on the store.
    pub(crate) fn transfers(&self) -> Pipeline<'_> {
        self.pipeline(|| self.read_pace().requests)
    }

    /// A pipeline for jobs that wait on the store and return megabytes, of a size that is not known
    /// ahead.
    pub(crate) fn downloads(&self) -> Pipeline<'_> {
        let requests = || self.read_pace().requests.div_ceil(2);
        self.pipeline(requests).each_holding(self.options().limits.read_bytes)
    }

    pub(crate) fn computations(&self) -> Pipeline<'_> {
        self.pipeline(|| self.options().limits.cores).with_queue()
    }

    pub(crate) fn serially(&self) -> Pipeline<'_> {
        self.pipeline(|| 0)
    }

    /// Does `work`, which mostly computes, for several jobs at once. The results are in order.
    pub fn compute_each<J: Send, R: Send>(
        &self,
        jobs: impl IntoIterator<Item = J>,
        work: impl Fn(J) -> Result<R> + Sync,
    ) -> Result<Vec<R>> {
        let mut results = Vec::new();
        self.computations().run(jobs.into_iter().map(Ok), work, |one| {
            results.push(one);
            Ok(())
        })?;
        Ok(results)
    }

    /// Does `work`, which may wait on the store, for several jobs at once. The results are in order.
    pub fn for_each<J: Send, R: Send>(
        &self,
        jobs: impl IntoIterator<Item = J>,
        work: impl Fn(J) -> Result<R> + Sync,
        collect: impl FnMut(R) -> Result<()>,
    ) -> Result<()> {
        self.downloads().run(jobs.into_iter().map(Ok), work, collect)
    }
}
