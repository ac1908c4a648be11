//! How long ago entries were written, from the store's timestamps to the tidier's clock.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use tender_pool::{Pool, Result};

#[derive(Debug, Default)]
pub(crate) struct Ages {
    pub(crate) now: Timestamp,
    written: BTreeMap<u64, Timestamp>,
}

impl Ages {
    /// Lists the journal from the first of these entries on.
    pub(crate) fn read(
        pool: &Pool,
        entries: impl Iterator<Item = u64>,
        now: Timestamp,
    ) -> Result<Self> {
        let written = entries.min().map(|first| pool.entry_times(first)).transpose()?;
        Ok(Self { now, written: written.unwrap_or_default() })
    }

    /// An entry that was not listed is taken to be new.
    pub(crate) fn time_of(&self, entry: u64) -> Timestamp {
        self.written.get(&entry).copied().unwrap_or(self.now)
    }

    pub(crate) fn of(&self, entry: u64) -> SignedDuration {
        self.since(self.time_of(entry))
    }

    /// Never negative.
    pub(crate) fn since(&self, time: Timestamp) -> SignedDuration {
        self.now.duration_since(time).max(SignedDuration::ZERO)
    }
}
