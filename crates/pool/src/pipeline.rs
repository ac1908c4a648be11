//! Doing jobs on several threads, in bounded memory, with the results in order.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};

use parking_lot::Mutex;

use crate::{Error, Result};

#[derive(Debug, Clone, Copy)]
pub(crate) struct Pipeline {
    /// With none, each job is done on the caller's thread.
    pub(crate) threads: usize,
    /// The most jobs that may be begun and not yet collected.
    pub(crate) window: usize,
}

impl Pipeline {
    /// `jobs` and `collect` run on the caller's thread. The first error ends the work.
    pub(crate) fn run<J: Send, R: Send>(
        self,
        jobs: impl IntoIterator<Item = Result<J>>,
        work: impl Fn(J) -> Result<R> + Sync,
        mut collect: impl FnMut(R) -> Result<()>,
    ) -> Result<()> {
        let mut jobs = jobs.into_iter().peekable();
        let first = jobs.next();
        let alone = jobs.peek().is_none();
        let mut jobs = first.into_iter().chain(jobs);
        if self.threads == 0 || alone {
            return jobs.try_for_each(|job| collect(work(job?)?));
        }
        let (offer, offered) = mpsc::channel::<(J, SyncSender<Result<R>>)>();
        let (offered, stopped) = (Mutex::new(offered), AtomicBool::new(false));
        let next = || offered.lock().recv().ok().filter(|_| !stopped.load(Ordering::Relaxed));
        let worker =
            || std::iter::from_fn(next).for_each(|(job, reply)| drop(reply.send(work(job))));
        std::thread::scope(|scope| {
            let offer = offer;
            let mut waiting = VecDeque::<Receiver<Result<R>>>::new();
            let mut finish =
                |reply: Receiver<Result<R>>| collect(reply.recv().map_err(|_| Error::Cancelled)??);
            let fed = jobs.enumerate().try_for_each(|(index, job)| {
                if index < self.threads {
                    scope.spawn(worker);
                }
                let (reply, result) = mpsc::sync_channel(1);
                offer.send((job?, reply)).map_err(|_| Error::Cancelled)?;
                waiting.push_back(result);
                waiting.drain(..usize::from(waiting.len() >= self.window)).try_for_each(&mut finish)
            });
            let done = fed.and_then(|()| waiting.into_iter().try_for_each(finish));
            stopped.store(true, Ordering::Relaxed);
            done
        })
    }

    /// Every result, in order.
    pub(crate) fn map<J: Send, R: Send>(
        self,
        jobs: impl IntoIterator<Item = J>,
        work: impl Fn(J) -> Result<R> + Sync,
    ) -> Result<Vec<R>> {
        let mut results = Vec::new();
        self.run(jobs.into_iter().map(Ok), work, |result| {
            results.push(result);
            Ok(())
        })?;
        Ok(results)
    }
}

/// Groups items into jobs that weigh about `limit`, and ends at the first error.
pub(crate) fn batches<T>(
    mut items: impl Iterator<Item = Result<T>>,
    limit: usize,
    weight: impl Fn(&T) -> usize,
) -> impl Iterator<Item = Result<Vec<T>>> {
    /// What an item with no bytes counts for, which bounds the length of a batch.
    const WEIGHT_MIN: usize = 2048;
    let mut ended = false;
    std::iter::from_fn(move || {
        let (mut batch, mut total) = (Vec::new(), 0);
        while !ended && total < limit {
            match items.next() {
                Some(Ok(item)) => {
                    total += weight(&item).max(WEIGHT_MIN.min(limit / 8));
                    batch.push(item);
                }
                Some(Err(error)) => {
                    ended = true;
                    return Some(Err(error));
                }
                None => ended = true,
            }
        }
        (!batch.is_empty()).then_some(Ok(batch))
    })
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU64;

    use super::*;

    const PIPELINE: Pipeline = Pipeline { threads: 4, window: 6 };

    #[test]
    fn results_keep_their_order_when_early_jobs_are_slow() {
        let slow_first = |job: u64| {
            std::thread::sleep(std::time::Duration::from_millis(20u64.saturating_sub(job * 5)));
            Ok(job)
        };
        assert_eq!(PIPELINE.map(0..50, slow_first).unwrap(), (0..50).collect::<Vec<_>>());
    }

    #[test]
    fn an_error_stops_the_work_within_the_window() {
        let begun = AtomicU64::new(0);
        let failed = PIPELINE.map(0..1000, |job| {
            begun.fetch_add(1, Ordering::Relaxed);
            if job == 3 { Err(Error::Refused("three".into())) } else { Ok(()) }
        });
        assert_eq!(failed.unwrap_err().to_string(), "three");
        assert!(begun.into_inner() <= 3 + 6);
    }
}
