//! Running uploads in the background. They finish in any order.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::time::Instant;

use parking_lot::{Condvar, Mutex};
use tender_storage::{Pace, Store, Way};

use super::budget::{Hold, THREAD_BYTES};
use super::pipeline::look_pause;
use crate::{Error, Reader, Result};

type UploadTask = Box<dyn FnOnce(&dyn Store) -> Result<()> + Send>;

pub(crate) struct Sender<'a> {
    reader: &'a Reader,
    shared: Arc<SenderState>,
}

struct SenderState {
    store: Arc<dyn Store>,
    work: Mutex<UploadQueue>,
    changed: Condvar,
}

#[derive(Default)]
struct UploadQueue {
    waiting: VecDeque<(UploadTask, Hold)>,
    /// How many threads are running, each with one upload.
    threads: usize,
    /// The size of the uploads that have begun or are waiting.
    bytes: usize,
    /// The first error or panic. No upload begins after it.
    failure: Option<std::thread::Result<Error>>,
}

impl<'a> Sender<'a> {
    pub(crate) fn new(reader: &'a Reader, store: Arc<dyn Store>) -> Self {
        Self {
            reader,
            shared: Arc::new(SenderState {
                store,
                work: Mutex::default(),
                changed: Condvar::new(),
            }),
        }
    }

    pub(crate) fn pace(&self) -> Pace {
        self.reader.pace_of(&*self.shared.store, Way::Up)
    }

    /// Starts an upload, once the link and the budget have room for `bytes` more. The error may be
    /// an earlier upload's.
    pub(crate) fn start(
        &mut self,
        bytes: usize,
        upload: impl FnOnce(&dyn Store) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        if !self.reader.is_threaded() {
            return upload(&*self.shared.store);
        }
        let hold = self.wait_for(|work, pace| {
            // On slow connections the count may double at any moment, and the coder must be ready for that.
            let room = if pace.is_slow { 2 * pace.requests } else { pace.requests };
            let begun = work.threads + work.waiting.len();
            // Packs shrink as their count grows, and the earlier ones are still in flight.
            let fits =
                pace.is_slow || work.bytes < room * (pace.bytes_max.max(bytes) + THREAD_BYTES);
            (begun < room && fits)
                .then(|| self.reader.budget().hold(bytes + THREAD_BYTES, begun == 0))?
        })?;
        let mut work = self.shared.work.lock();
        work.bytes += hold.bytes();
        work.waiting.push_back((Box::new(upload), hold));
        drop(work);
        self.shared.dispatch();
        Ok(())
    }

    /// Returns when every upload so far is durable.
    pub(crate) fn finish(&mut self) -> Result<()> {
        self.wait_for(|work, _| (work.threads == 0 && work.waiting.is_empty()).then_some(()))
    }

    fn wait_for<T>(&self, found: impl Fn(&UploadQueue, Pace) -> Option<T>) -> Result<T> {
        let start = Instant::now();
        loop {
            self.shared.dispatch();
            let (pace, mut work) = (self.pace(), self.shared.work.lock());
            if let Some(failure) = work.failure.take() {
                work.failure =
                    Some(Ok(Error::Internal("a write went on after an upload had failed")));
                let unsent = std::mem::take(&mut work.waiting);
                drop((work, unsent));
                return Err(failure.unwrap_or_else(|panic| resume_unwind(panic)));
            }
            if let Some(found) = found(&work, pace) {
                return Ok(found);
            }
            self.shared.changed.wait_for(&mut work, look_pause(start));
        }
    }
}

impl SenderState {
    /// Begins the waiting uploads that the link has room for.
    fn dispatch(self: &Arc<Self>) {
        let requests = self.store.pace(Way::Up).requests;
        let mut work = self.work.lock();
        let count = if work.failure.is_some() { 0 } else { work.waiting.len() };
        let room = requests.saturating_sub(work.threads).min(count);
        let begun = Vec::from_iter(work.waiting.drain(..room));
        work.threads += begun.len();
        drop(work);
        for upload in begun {
            let (shared, upload) = (self.clone(), Arc::new(Mutex::new(Some(upload))));
            let run = move || shared.upload_from(upload.lock().take());
            // A container may allow no more threads.
            if std::thread::Builder::new().spawn(run.clone()).is_err() {
                run();
            }
        }
    }

    /// Goes on with the waiting uploads, since the caller may be busy.
    fn upload_from(&self, mut next: Option<(UploadTask, Hold)>) {
        while let Some((upload, hold)) = next.take() {
            let ending = catch_unwind(AssertUnwindSafe(|| upload(&*self.store)));
            let (requests, mut work) = (self.store.pace(Way::Up).requests, self.work.lock());
            work.bytes -= hold.bytes();
            drop(hold);
            work.failure = work.failure.take().or(ending.map(Result::err).transpose());
            if work.failure.is_none() && work.threads <= requests {
                next = work.waiting.pop_front();
            }
            work.threads -= usize::from(next.is_none());
            self.changed.notify_all();
        }
    }
}

impl Drop for Sender<'_> {
    /// Waits for the uploads in flight, so that a caller who tries again does not pile new ones on
    /// them.
    fn drop(&mut self) {
        let mut work = self.shared.work.lock();
        let unsent = std::mem::take(&mut work.waiting);
        self.shared.changed.wait_while(&mut work, |work| work.threads > 0);
        drop((work, unsent));
    }
}
