//! Lending codecs. Their number bounds how many threads compute at once, and the memory of their buffers.

use std::cell::Cell;

use parking_lot::{Condvar, Mutex};
use tender_codec::Codec;

/// What a codec's buffers grow to.
const CODEC_BYTES: usize = 4 << 20;

thread_local! {
    /// A thread that has a codec must not wait for another.
    static HAS_CODEC: Cell<bool> = const { Cell::new(false) };
}

pub(crate) struct Codecs {
    lent_max: usize,
    /// Those that are idle, and how many are lent.
    state: Mutex<(Vec<Codec>, usize)>,
    returned: Condvar,
}

struct Loan<'a> {
    codecs: &'a Codecs,
    codec: Option<Codec>,
    had_codec: bool,
}

impl Codecs {
    /// A borrower also writes what it decodes, and may wait for a disk, so there are more than cores.
    pub(crate) fn new(cores: usize, budget_bytes: usize) -> Self {
        let lent_max = match cores {
            0 => usize::MAX,
            _ => (2 * cores).max(16).min(budget_bytes / 4 / CODEC_BYTES).max(1),
        };
        Self { lent_max, state: Mutex::default(), returned: Condvar::new() }
    }

    pub(crate) fn lend<T>(&self, work: impl FnOnce(&mut Codec) -> T) -> T {
        let (had_codec, mut state) = (HAS_CODEC.replace(true), self.state.lock());
        self.returned.wait_while(&mut state, |(_, lent)| *lent >= self.lent_max && !had_codec);
        state.1 += 1;
        let mut loan = Loan { codecs: self, codec: state.0.pop(), had_codec };
        drop(state);
        work(loan.codec.get_or_insert_default())
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        HAS_CODEC.set(self.had_codec);
        let (idle, lent) = &mut *self.codecs.state.lock();
        idle.extend(self.codec.take());
        *lent -= 1;
        self.codecs.returned.notify_one();
    }
}
