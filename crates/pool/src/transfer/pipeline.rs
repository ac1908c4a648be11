//! Doing jobs on as many threads as are useful at the moment, in bounded memory.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread::Scope;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::budget::{Hold, MemoryBudget, THREAD_BYTES};
use crate::Result;

/// How long a stage that is held back waits before it asks again whether the pace or the budget has
/// changed. One that has waited long asks seldom, so that a slow store costs no processor time.
pub(super) fn look_pause(waiting_since: Instant) -> Duration {
    (waiting_since.elapsed() / 8).clamp(Duration::from_millis(10), Duration::from_millis(250))
}

pub(crate) struct Pipeline<'a> {
    budget: &'a Arc<MemoryBudget>,
    /// How many threads to use. With none, each job is done on the caller's thread.
    threads: Box<dyn Fn() -> usize + 'a>,
    job_bytes: usize,
    has_queue: bool,
    is_in_order: bool,
}

impl<'a> Pipeline<'a> {
    pub(crate) fn new(budget: &'a Arc<MemoryBudget>, threads: impl Fn() -> usize + 'a) -> Self {
        Self {
            budget,
            threads: Box::new(threads),
            job_bytes: 0,
            has_queue: false,
            is_in_order: true,
        }
    }

    /// Sets the bytes that each job holds, for [`Self::run`] and [`Self::map`].
    pub(crate) fn each_holding(self, job_bytes: usize) -> Self {
        Self { job_bytes, ..self }
    }

    /// Queues jobs ahead for the threads, so that they stay busy while the caller is busy.
    pub(crate) fn with_queue(self) -> Self {
        Self { has_queue: true, ..self }
    }

    /// Gives results as they are ready, so that a slow job holds up no other.
    pub(crate) fn in_any_order(self) -> Self {
        Self { is_in_order: false, ..self }
    }

    /// The results, which end at the first error. `jobs` is asked for each only when the one before has begun.
    ///
    /// `weight` says how many bytes a job holds until its result is taken, or `None` if it is too slight to need a thread.
    pub(crate) fn stream<'scope, J: Send + 'scope, R: Send + 'scope>(
        self,
        scope: &'scope Scope<'scope, '_>,
        jobs: impl IntoIterator<Item = Result<J>>,
        weight: impl Fn(&J) -> Option<usize>,
        work: impl Fn(J) -> Result<R> + Send + Sync + 'scope,
    ) -> impl Iterator<Item = Result<R>> {
        let (offer, offered) = mpsc::channel();
        let workers = Arc::new(Workers { offered: offered.into(), is_stopped: false.into(), work });
        let mut stream = Stream {
            pipeline: self,
            jobs: jobs.into_iter().fuse().peekable(),
            weight,
            workers,
            offer,
            outcomes: mpsc::channel(),
            begun: 0,
            threads: 0,
            running: 0,
            holds: BTreeMap::new(),
            held_bytes: 0,
            ready: BTreeMap::new(),
            is_failing: false,
        };
        std::iter::from_fn(move || stream.next(scope))
    }

    /// Runs jobs that each hold `weight` bytes. `jobs` and `collect` run on the caller's thread.
    pub(crate) fn run_weighed<J: Send, R: Send>(
        self,
        jobs: impl IntoIterator<Item = Result<J>>,
        weight: impl Fn(&J) -> usize,
        work: impl Fn(J) -> Result<R> + Sync,
        mut collect: impl FnMut(R) -> Result<()>,
    ) -> Result<()> {
        let mut jobs = jobs.into_iter().peekable();
        let first = jobs.next();
        let is_alone = jobs.peek().is_none();
        let weight = |job: &J| Some(weight(job)).filter(|_| !is_alone);
        std::thread::scope(|scope| {
            let mut results = self.stream(scope, first.into_iter().chain(jobs), weight, &work);
            results.try_for_each(|result| collect(result?))
        })
    }

    pub(crate) fn run<J: Send, R: Send>(
        self,
        jobs: impl IntoIterator<Item = Result<J>>,
        work: impl Fn(J) -> Result<R> + Sync,
        collect: impl FnMut(R) -> Result<()>,
    ) -> Result<()> {
        let bytes = self.job_bytes;
        self.run_weighed(jobs, |_| bytes, work, collect)
    }

    /// Does `work` for each job, and returns every result.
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

/// A job's number, and its result or its panic.
type JobResult<R> = (u64, std::thread::Result<Result<R>>);

struct Workers<J, W> {
    offered: Mutex<mpsc::Receiver<(u64, J)>>,
    is_stopped: AtomicBool,
    work: W,
}

struct Stream<'a, I: Iterator, J, R, G, W> {
    pipeline: Pipeline<'a>,
    jobs: Peekable<I>,
    weight: G,
    workers: Arc<Workers<J, W>>,
    offer: mpsc::Sender<(u64, J)>,
    outcomes: (mpsc::Sender<JobResult<R>>, mpsc::Receiver<JobResult<R>>),
    begun: u64,
    threads: usize,
    running: usize,
    /// The budget held by each job that has begun, and whose result has not been taken.
    holds: BTreeMap<u64, Hold>,
    held_bytes: usize,
    ready: BTreeMap<u64, Result<R>>,
    /// Once any job has failed, no other begins.
    is_failing: bool,
}

impl<'scope, I, J, R, G, W> Stream<'_, I, J, R, G, W>
where
    I: Iterator<Item = Result<J>>,
    J: Send + 'scope,
    R: Send + 'scope,
    G: Fn(&J) -> Option<usize>,
    W: Fn(J) -> Result<R> + Send + Sync + 'scope,
{
    fn next(&mut self, scope: &'scope Scope<'scope, '_>) -> Option<Result<R>> {
        let start = Instant::now();
        loop {
            while let Ok(outcome) = self.outcomes.1.try_recv() {
                self.note(outcome);
            }
            while self.begin_next(scope) {}
            let (&oldest, _) = self.holds.first_key_value()?;
            let is_due = |number: u64| number == oldest || !self.pipeline.is_in_order;
            if let Some(first) = self.ready.first_entry().filter(|first| is_due(*first.key())) {
                let (number, result) = first.remove_entry();
                self.held_bytes -= self.holds.remove(&number).map_or(0, |hold| hold.bytes());
                if result.is_err() {
                    self.workers.is_stopped.store(true, Relaxed);
                    self.holds.clear();
                }
                return Some(result);
            }
            if let Ok(outcome) = self.outcomes.1.recv_timeout(look_pause(start)) {
                self.note(outcome);
            }
        }
    }

    fn note(&mut self, (number, outcome): JobResult<R>) {
        self.running -= 1;
        self.finish(number, outcome.unwrap_or_else(|panic| resume_unwind(panic)));
    }

    fn finish(&mut self, number: u64, result: Result<R>) {
        self.is_failing |= result.is_err();
        self.ready.insert(number, result);
    }

    /// Returns false if there is no next job, or no room for it.
    fn begin_next(&mut self, scope: &'scope Scope<'scope, '_>) -> bool {
        let (threads, is_idle) = ((self.pipeline.threads)(), self.holds.is_empty());
        let queued = if self.pipeline.has_queue { threads / 2 + 3 } else { 0 };
        // Results that wait for their turn cost memory, unless they are light.
        let waiting = if self.held_bytes == 0 { 3 * threads } else { threads / 4 + 2 };
        let is_full = threads == 0
            || self.running >= threads + queued
            || self.holds.len() >= threads + queued.max(waiting);
        if self.is_failing || is_full && !is_idle {
            return false;
        }
        let Some(job) = self.jobs.peek() else { return false };
        let weight = job.as_ref().ok().and_then(&self.weight);
        let budget = self.pipeline.budget;
        let bytes = weight.filter(|&bytes| bytes > 0).map_or(0, |bytes| bytes + THREAD_BYTES);
        // What takes results in order may need the other half to pass them on.
        let share = budget.bytes() / if self.pipeline.is_in_order { 2 } else { 1 };
        let fits = is_idle || self.held_bytes + bytes <= share;
        let Some(hold) = fits.then(|| budget.hold(bytes, is_idle)).flatten() else { return false };
        let (number, Some(job)) = (self.begun, self.jobs.next()) else { return false };
        self.holds.insert(number, hold);
        (self.begun, self.held_bytes) = (number + 1, self.held_bytes + bytes);
        if weight.is_some() && self.running >= self.threads && self.threads < threads {
            self.spawn(scope);
        }
        match job {
            Ok(job) if weight.is_some() && self.threads > 0 => {
                self.running += usize::from(self.offer.send((number, job)).is_ok());
            }
            job => self.finish(number, job.and_then(&self.workers.work)),
        }
        true
    }

    /// Starts a worker thread. A container may allow no more threads, and the work then goes on
    /// with those that there are.
    fn spawn(&mut self, scope: &'scope Scope<'scope, '_>) {
        let (workers, outcomes) = (self.workers.clone(), self.outcomes.0.clone());
        let spawned = std::thread::Builder::new().spawn_scoped(scope, move || {
            let next = || workers.offered.lock().recv().ok();
            for (number, job) in
                std::iter::from_fn(next).take_while(|_| !workers.is_stopped.load(Relaxed))
            {
                super::codecs::begin_job();
                let _ =
                    outcomes.send((number, catch_unwind(AssertUnwindSafe(|| (workers.work)(job)))));
            }
        });
        self.threads += usize::from(spawned.is_ok());
    }
}

impl<I: Iterator, J, R, G, W> Drop for Stream<'_, I, J, R, G, W> {
    fn drop(&mut self) {
        self.workers.is_stopped.store(true, Relaxed);
    }
}

/// Groups items into jobs that weigh about `limit`, and ends at the first error.
pub(crate) fn batches<T>(
    items: impl Iterator<Item = Result<T>>,
    limit: usize,
    weight: impl Fn(&T) -> usize,
) -> impl Iterator<Item = Result<Vec<T>>> {
    batches_of(items, move |_| limit, weight)
}

/// Like `batches`, with a limit for each job. `limit` is given the weight of the jobs so far.
pub(crate) fn batches_of<T>(
    mut items: impl Iterator<Item = Result<T>>,
    limit: impl Fn(u64) -> usize,
    weight: impl Fn(&T) -> usize,
) -> impl Iterator<Item = Result<Vec<T>>> {
    /// What an item with no bytes counts for, which bounds the length of a batch.
    const WEIGHT_MIN: usize = 2048;
    let (mut ended, mut passed) = (false, 0);
    std::iter::from_fn(move || {
        let (mut batch, mut total, limit) = (Vec::new(), 0, limit(passed));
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
        passed += total as u64;
        (!batch.is_empty()).then_some(Ok(batch))
    })
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;

    use rand::rngs::SmallRng;
    use rand::{RngExt, SeedableRng};

    use super::*;
    use crate::Error;

    const MIB: usize = 1 << 20;

    #[test]
    fn results_keep_their_order_and_their_budget_whatever_the_pace_does() {
        for seed in 0..20 {
            let (random, budget) =
                (Mutex::new(SmallRng::seed_from_u64(seed)), MemoryBudget::of(100 * MIB));
            let draw = |most: usize| random.lock().random_range(0..=most);
            let (held, mut taken) = (AtomicUsize::new(0), Vec::new());
            let jobs = Vec::from_iter((0..200).map(|number| (number, draw(20), draw(300))));
            let work = |(number, bytes, micros): (usize, usize, usize)| {
                // The result that the caller has in hand is no longer the pipeline's.
                assert!(held.fetch_add(bytes, Relaxed) + bytes <= 50 + 20);
                std::thread::sleep(Duration::from_micros(micros as u64));
                Ok((number, bytes))
            };
            let collect = |(number, bytes)| {
                held.fetch_sub(bytes, Relaxed);
                taken.push(number);
                Ok(())
            };
            let pipeline = Pipeline::new(&budget, || draw(12));
            pipeline
                .run_weighed(jobs.into_iter().map(Ok), |job| job.1 * MIB, work, collect)
                .unwrap();
            assert_eq!(taken, Vec::from_iter(0..200));
            assert!(budget.hold(100 * MIB, false).is_some());
        }
    }

    #[test]
    fn in_any_order_a_straggler_holds_up_no_other_job() {
        let (budget, done) = (MemoryBudget::of(100 * MIB), AtomicUsize::new(0));
        let work = |job: usize| {
            while job == 0 && done.load(Relaxed) < 499 {
                std::thread::yield_now();
            }
            Ok(done.fetch_add(1, Relaxed))
        };
        let pipeline = Pipeline::new(&budget, || 2).each_holding(40 * MIB).in_any_order();
        assert_eq!(pipeline.map(0..500, work).unwrap().len(), 500);
    }

    #[test]
    fn a_budget_that_others_have_used_up_still_lets_one_job_through() {
        let budget = MemoryBudget::of(100);
        let _others = budget.hold(100, false);
        let pipeline = Pipeline::new(&budget, || 4).each_holding(1000);
        assert_eq!(pipeline.map(0..5, Ok).unwrap(), [0, 1, 2, 3, 4]);
    }

    #[test]
    fn an_error_comes_in_its_turn_and_stops_the_work() {
        let (budget, begun, mut taken) = (MemoryBudget::of(100), AtomicUsize::new(0), Vec::new());
        let work = |job| {
            begun.fetch_add(1, Relaxed);
            if job == 3 { Err(Error::Refused("three".into())) } else { Ok(job) }
        };
        let failed = Pipeline::new(&budget, || 4).run((0..1000).map(Ok), work, |job| {
            taken.push(job);
            Ok(())
        });
        assert_eq!((failed.unwrap_err().to_string(), taken), ("three".into(), vec![0, 1, 2]));
        assert!(begun.into_inner() <= 3 + 16);
    }

    #[test]
    #[should_panic(expected = "a fault in the job")]
    fn a_panic_reaches_the_caller_as_itself() {
        let work = |job| if job == 3 { panic!("a fault in the job") } else { Ok(()) };
        let _ = Pipeline::new(&MemoryBudget::of(100), || 4).map(0..10, work);
    }
}
