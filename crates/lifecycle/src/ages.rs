//! How long ago entries were written, from the store's timestamps to the tidier's clock.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use tender_pool::{Pool, Result};

#[derive(Debug, Default)]
pub(crate) struct Ages {
    pub(crate) now: Timestamp,
    /// The real time, which in a forecast is earlier than `now`.
    present: Timestamp,
    written: Option<Arc<BTreeMap<u64, Timestamp>>>,
}

impl Ages {
    /// Lists the journal from the first of these entries on.
    pub(crate) fn read(
        pool: &Pool,
        entries: impl Iterator<Item = u64>,
        now: Timestamp,
    ) -> Result<Self> {
        let written = entries.min().map(|first| pool.entry_times(first)).transpose()?;
        Ok(Self { now, present: now, written: written.map(Arc::new) })
    }

    /// Whether the entries' times were read, which happens only if one mattered.
    pub(crate) fn is_read(&self) -> bool {
        self.written.is_some()
    }

    pub(crate) fn later(&self, by: SignedDuration) -> Self {
        Self {
            now: self.now.checked_add(by).unwrap_or(self.now),
            written: self.written.clone(),
            ..*self
        }
    }

    /// When an entry was written. An entry that was not listed is taken to be new.
    pub(crate) fn time_of(&self, entry: u64) -> Timestamp {
        self.written
            .as_ref()
            .and_then(|written| written.get(&entry).copied())
            .unwrap_or(self.present)
    }

    pub(crate) fn of(&self, entry: u64) -> SignedDuration {
        self.since(self.time_of(entry))
    }

    /// The age of a time, which is never negative.
    pub(crate) fn since(&self, time: Timestamp) -> SignedDuration {
        self.now.duration_since(time).max(SignedDuration::ZERO)
    }
}
