//! How far a handle has read the journal.

use std::sync::Arc;

use super::entry::Sealed;
use super::state::State;
use super::summary::{Cadence, Trail};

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
