//! Reading many chunks in whatever order needs the fewest requests.

use std::cell::Cell;

use tender_storage::Pace;

use super::streamed_bytes;
use crate::transfer::batches;
use crate::want::Want;
use crate::{Reader, Result};

/// Chunks are sorted by pack within a window of this many packs' worth.
const WINDOW_PACKS: usize = 16;
/// A core creates about 15,000 files a second, and a request takes 0.6 s. More chunks in flight would only take memory.
const CHUNKS_PER_CORE: usize = 10_000;
const ENDING_REQUESTS_MAX: usize = 128;

impl Reader {
    /// Gives `work` the chunks of one request at a time, on many threads. They come to about `bytes`.
    pub(crate) fn in_any_order<T: Send, R: Send>(
        &self,
        wants: impl Iterator<Item = Result<Want<T>>>,
        bytes: u64,
        work: impl Fn(Vec<Want<T>>) -> Result<R> + Sync,
        mut collect: impl FnMut(R),
    ) -> Result<()> {
        let size = |want: &Want<T>| want.slot.size as usize;
        // Requests are of stored bytes, which are about three quarters of the decoded bytes.
        let (left, in_flight) = (Cell::new(bytes), Cell::new(0));
        let request_bytes = || self.read_pace().request_bytes(left.get() / 4 * 3);
        let windows = batches(wants, WINDOW_PACKS * self.options().limits.pack_bytes, size);
        let jobs = windows.flat_map(|window| {
            let (window, failure) =
                window.map_or_else(|error| (Vec::new(), Some(Err(error))), |window| (window, None));
            let jobs = self.plan_requests(window, request_bytes).inspect(|job| {
                in_flight.set(in_flight.get() + job.len());
                left.set(left.get().saturating_sub(job.iter().map(size).sum::<usize>() as u64))
            });
            jobs.map(Ok).chain(failure)
        });
        let chunks_max = CHUNKS_PER_CORE * self.options().limits.cores;
        let threads = || {
            let Pace { requests, bytes_max, is_slow, .. } = self.read_pace();
            // On slow connections, a last round of a few requests takes as long as a full one, so they join the one before.
            let is_ending =
                is_slow && left.get() / 4 * 3 <= requests.saturating_mul(bytes_max) as u64;
            if in_flight.get() > chunks_max {
                1
            } else if is_ending {
                (2 * requests).min(ENDING_REQUESTS_MAX).max(requests)
            } else {
                requests
            }
        };
        self.pipeline(threads).in_any_order().run_weighed(
            jobs,
            |wants| streamed_bytes(wants),
            |wants| Ok((wants.len(), work(wants)?)),
            |(count, result)| {
                in_flight.set(in_flight.get() - count);
                collect(result);
                Ok(())
            },
        )
    }
}
