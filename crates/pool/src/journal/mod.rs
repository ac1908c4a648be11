//! The journal: reading it into a [`State`], and adding to it.

mod append;
mod best;
mod entry;
mod folded;
mod newest;
mod origins;
mod preconditions;
pub(crate) mod records;
mod rename;
mod renaming;
mod room;
mod state;
pub use best::{Metric, metrics_hint, ranked};
pub use newest::OUTPUT;
pub use origins::JobInput;
pub use rename::was_removed_as;
mod summary;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use jiff::Timestamp;

pub use entry::{Entry, Op};
pub(crate) use entry::{JOURNAL, Sealed, key_of, number_of};
pub(crate) use folded::Folded;
pub(crate) use preconditions::allowed;
pub use renaming::Renaming;
pub use room::TIDY;
pub use state::{Held, History, OpenLease, Run, State};
#[cfg(feature = "testing")]
pub(crate) use summary::decode_summary;
pub(crate) use summary::{SUMMARIES, pack_summary, unpack_summary};

use crate::error::if_present;
use crate::ids::MIRROR;
use crate::{Error, Pool, Result};

/// A run of missing entries longer than this is taken for the journal's end, so that one stray
/// key with a huge number cannot keep a reader busy.
const GAP_MAX: u64 = 10_000;

impl Pool {
    /// Folds the entries written since this handle last looked.
    pub fn refresh(&self) -> Result<()> {
        let head = self.state().head;
        if head > 0 {
            self.store().recognise_by(JOURNAL);
        }
        // The listing starts with the last entry folded, to show that the journal still holds it.
        let listed = self.entry_times(head)?;
        if head > 0 && !listed.contains_key(&head) {
            self.note_break(self.folded().broken.replace(head).is_none(), head);
        }
        let last = listed
            .into_keys()
            .fold(head, |last, number| if number - last <= GAP_MAX { number } else { last });
        self.transfers().run(
            (head + 1..=last).map(Ok),
            |number| Ok((number, self.read_entry(number)?)),
            |(number, found)| {
                let mut folded = self.folded();
                let intact = folded.fold(number, found.as_ref().map(|(sealed, _)| sealed));
                folded.unrepaired.extend(
                    found.filter(|(_, from_mirror)| *from_mirror).map(|(sealed, _)| sealed),
                );
                self.note_break(!intact, number);
                Ok(())
            },
        )
    }

    fn note_break(&self, is_new: bool, number: u64) {
        if is_new {
            self.warn(&Error::JournalBroken(number).to_string());
        }
    }

    /// When each entry from `first` on was written, by the store's clock.
    pub fn entry_times(&self, first: u64) -> Result<BTreeMap<u64, Timestamp>> {
        let mut times = BTreeMap::new();
        let after = key_of(first);
        self.store().list(JOURNAL, after.trim_end_matches(".entry"), &mut |object| {
            if let Some(number) = number_of(&object.key) {
                let time = times.entry(number).or_insert(object.modified);
                *time = object.modified.min(*time);
            }
        })?;
        Ok(times)
    }

    /// Visits entries in order, each with its size. Lost ones are left out.
    pub fn read_journal(
        &self,
        numbers: RangeInclusive<u64>,
        mut visit: impl FnMut(Entry, u64),
    ) -> Result<()> {
        self.transfers().run(
            numbers.map(Ok),
            |number| self.read_entry(number),
            |found| {
                found
                    .into_iter()
                    .for_each(|(sealed, _)| visit(sealed.entry, sealed.bytes.len() as u64));
                Ok(())
            },
        )
    }

    /// The entry, and whether it had to come from its mirror.
    fn read_entry(&self, number: u64) -> Result<Option<(Sealed, bool)>> {
        match self.entry_copy(number, &key_of(number))? {
            Some(sealed) => Ok(Some((sealed, false))),
            None => Ok(self
                .entry_copy(number, &(key_of(number) + MIRROR))?
                .map(|sealed| (sealed, true))),
        }
    }

    /// One copy of an entry, if it is there and whole.
    pub(crate) fn entry_copy(&self, number: u64, key: &str) -> Result<Option<Sealed>> {
        let sealed = if_present(self.store().get(key))?.map(Sealed::parse).transpose()?.flatten();
        Ok(sealed.filter(|sealed| sealed.entry.number == number))
    }
}
