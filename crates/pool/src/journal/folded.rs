//! How far a handle has read the journal.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tender_storage::Bytes;

use super::entry::Sealed;
use super::state::State;
use super::{Entry, Op};

/// What one handle has folded so far.
#[derive(Default)]
pub(crate) struct Folded {
    pub(crate) state: Arc<State>,
    pub(super) trail: Trail,
    pub(super) cadence: Cadence,
    /// The first entry that could not be read or did not follow from the one before. Writes stop.
    pub(crate) broken: Option<u64>,
    /// Entries that were read from their mirror, to be put back by the next write.
    pub(super) unrepaired: Vec<Sealed>,
}

impl Folded {
    /// Folds entry `number`, or notes that it is lost. Returns false if this breaks the journal.
    pub(crate) fn fold(&mut self, number: u64, sealed: Option<&Sealed>) -> bool {
        if number != self.state.head + 1 {
            return true;
        }
        let state = Arc::make_mut(&mut self.state);
        let follows = sealed.is_some_and(|sealed| sealed.entry.previous == state.head_hash);
        match sealed.filter(|sealed| state.pool.is_empty() || sealed.entry.pool == state.pool) {
            Some(sealed) => {
                state.fold(sealed);
                self.trail.push(sealed);
                self.cadence.note(&sealed.entry);
            }
            None => state.head = number,
        }
        follows || *self.broken.get_or_insert(number) != number
    }
}

/// The base that this handle last read or wrote, and the entries folded since.
#[derive(Default)]
pub(super) struct Trail {
    pub(super) base: Option<u64>,
    pub(super) entries: Vec<Bytes>,
    pub(super) bytes: usize,
}

impl Trail {
    pub(super) fn from_base(number: u64) -> Self {
        Self { base: Some(number), ..Self::default() }
    }

    pub(super) fn push(&mut self, sealed: &Sealed) {
        self.bytes += sealed.bytes.len();
        if self.base.is_some() && self.bytes <= TRAIL_BYTES_MAX {
            self.entries.push(sealed.bytes.clone());
        } else {
            *self = Self::default();
        }
    }
}

/// Decides which entries' writers rewrite the `head` summary. It goes by the entries' times, so
/// that writers who have folded the same ones agree, and together keep to the store's pause between
/// writes to one key.
#[derive(Default, Clone, Copy)]
pub(super) struct Cadence {
    pub(super) pause: Duration,
    pub(super) last: Option<Timestamp>,
}

impl Cadence {
    /// Whether an entry's writer rewrites `head`. It does not if the entry only opens a lease,
    /// since another entry soon follows.
    pub(super) fn is_due(&self, ops: &[Op], time: Timestamp) -> bool {
        !matches!(ops, [Op::OpenLease { .. }])
            && self.last.is_none_or(|last| time.duration_since(last).unsigned_abs() >= self.pause)
    }

    pub(super) fn note(&mut self, entry: &Entry) {
        if self.is_due(&entry.ops, entry.time) {
            self.last = Some(entry.time);
        }
    }
}

pub(super) const TRAIL_BYTES_MAX: usize = 4 << 20;
