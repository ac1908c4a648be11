//! Lending codecs. Their number bounds how many threads compute at once, and the memory of their buffers.
//!
//! The oldest job is served first. Results are mostly taken in order, and if hundreds of jobs shared
//! the cores evenly, none would pass on until nearly all were done.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::{Condvar, Mutex};
use tender_codec::Codec;

/// What a codec's buffers grow to.
const CODEC_BYTES: usize = 4 << 20;

thread_local! {
    /// Whether this thread has a codec. If so, it must not wait for another.
    static HAS_CODEC: Cell<bool> = const { Cell::new(false) };
    /// The place in the queue of the job that this thread is doing.
    static TURN: Cell<Option<u64>> = const { Cell::new(None) };
}

fn next_turn() -> u64 {
    static TURNS: AtomicU64 = AtomicU64::new(0);
    TURNS.fetch_add(1, Relaxed)
}

/// This thread's loans, until the next call, come before those of any job that begins later.
/// A thread that has no job, such as a mount's or the one that takes results, comes before them all.
pub(super) fn begin_job() {
    TURN.set(Some(next_turn() | 1 << 63));
}

pub(crate) struct Codecs {
    lent_max: usize,
    state: Mutex<LendingState>,
}

#[derive(Default)]
struct LendingState {
    idle: Vec<Codec>,
    lent: usize,
    /// The threads that wait for a codec, by turn.
    waiting: BTreeMap<u64, Arc<Condvar>>,
}

struct Loan<'a> {
    codecs: &'a Codecs,
    codec: Option<Codec>,
    had_codec: bool,
}

impl Codecs {
    /// Codecs for this many cores. A borrower also writes what it decodes, and may wait for a disk,
    /// so there are more than cores.
    pub(crate) fn new(cores: usize, budget_bytes: usize) -> Self {
        let lent_max = match cores {
            0 => usize::MAX,
            _ => (2 * cores).max(8).min(budget_bytes / 4 / CODEC_BYTES).max(1),
        };
        Self { lent_max, state: Mutex::default() }
    }

    pub(crate) fn lend<T>(&self, work: impl FnOnce(&mut Codec) -> T) -> T {
        let (had_codec, turn) = (HAS_CODEC.replace(true), TURN.get().unwrap_or_else(next_turn));
        let must_wait = |state: &mut LendingState| {
            state.lent >= self.lent_max || state.waiting.range(..turn).next().is_some()
        };
        let mut state = self.state.lock();
        if !had_codec && must_wait(&mut state) {
            let call = state.waiting.entry(turn).or_default().clone();
            call.wait_while(&mut state, must_wait);
            state.waiting.remove(&turn);
        }
        state.lent += 1;
        self.call_next(&state);
        let mut loan = Loan { codecs: self, codec: state.idle.pop(), had_codec };
        drop(state);
        work(loan.codec.get_or_insert_default())
    }

    fn call_next(&self, state: &LendingState) {
        if let Some(call) = state.waiting.values().next().filter(|_| state.lent < self.lent_max) {
            call.notify_one();
        }
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        HAS_CODEC.set(self.had_codec);
        let mut state = self.codecs.state.lock();
        state.idle.extend(self.codec.take());
        state.lent -= 1;
        self.codecs.call_next(&state);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_job_is_served_first_whenever_it_asked() {
        let (codecs, served) = (&Codecs::new(1, 0), &Mutex::new(Vec::new()));
        std::thread::scope(|scope| {
            codecs.lend(|_| {
                for (count, turn) in [5, 2, 7, 1].into_iter().enumerate() {
                    scope.spawn(move || {
                        TURN.set(Some(turn));
                        codecs.lend(|_| served.lock().push(turn));
                    });
                    while codecs.state.lock().waiting.len() <= count {
                        std::thread::yield_now();
                    }
                }
            })
        });
        assert_eq!(*served.lock(), [1, 2, 5, 7]);
    }
}
