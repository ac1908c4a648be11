//! Telling the journal what this process has asked of the stores.

use crate::meter::Used;
use crate::{Name, Op, Pool, Thawed, Version};

/// A reader that fetched less writes no entry for it, which would cost more than the read.
const RECORDED_BYTES_MIN: u64 = 16 << 20;
/// The most races to lose in recording use. A thousand nodes may finish one read together, and none
/// should wait long to say so.
const RACES_MAX: u32 = 8;

impl Pool {
    /// Bills to `run` what this process stores and asks for from now on.
    pub fn work_for(&self, run: Option<Name>) {
        self.meter().run = run;
    }

    /// The requests that no entry of this process has carried yet.
    pub fn unrecorded(&self) -> Used {
        self.meter().unrecorded(0)
    }

    /// Adds another process's requests to those that the next entry carries.
    pub fn absorb(&self, used: &Used) {
        self.meter().absorbed.absorb(used);
    }

    /// Records the requests of a process that has read a version and will write nothing else. Like
    /// [`Pool::note_read`], it cannot fail.
    pub fn record_use(&self, version: &Version) {
        let fetched =
            self.unrecorded().0.values().map(|used| used.read_bytes).fold(0, u64::saturating_add);
        if fetched >= RECORDED_BYTES_MIN {
            self.mention(vec![Op::Read {
                name: version.name.clone(),
                number: version.number,
                lease: None,
            }]);
        }
    }

    /// Records the requests that this process has made since its last entry.
    pub fn record_rest(&self) {
        self.mention(vec![Op::Meter { after_delete: None }]);
    }

    pub fn record_thaws(&self, thaws: Vec<Thawed>) {
        if !thaws.is_empty() {
            self.mention(thaws.into_iter().map(Op::Thaw).collect());
        }
    }

    pub(crate) fn mention(&self, ops: Vec<Op>) {
        let mut races = 0..RACES_MAX;
        let _ = self.transact(|_| Ok(races.next().map(|_| ops.clone()).unwrap_or_default()));
    }
}
