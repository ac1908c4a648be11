//! Checking both copies of every entry, the chain of hashes, and the summary against the whole fold.

use super::Verification;
use crate::ids::MIRROR;
use crate::journal::{Folded, key_of};
use crate::{Error, Pool, Result};

impl Pool {
    pub(super) fn verify_journal(&self) -> Result<Verification> {
        self.refresh()?;
        let summarised = self.state();
        let (mut found, mut folded) = (Verification::default(), Folded::default());
        let keys = |number| [key_of(number), key_of(number) + MIRROR];
        let read = |number| {
            let [entry, mirror] = keys(number).map(|key| self.entry_copy(number, &key));
            Ok((number, entry?, mirror?))
        };
        self.transfers().run((1..=summarised.head).map(Ok), read, |(number, entry, mirror)| {
            let [entry_key, mirror_key] = keys(number);
            match (&entry, &mirror) {
                (Some(entry), Some(mirror)) if entry.hash == mirror.hash => {}
                (Some(entry), _) => self.repair(mirror_key, entry.bytes.clone(), &mut found),
                (None, Some(mirror)) => self.repair(entry_key, mirror.bytes.clone(), &mut found),
                (None, None) => {}
            }
            folded.fold(number, entry.or(mirror).as_ref());
            Ok(())
        })?;
        match folded.broken {
            Some(number) if self.folded().broken.is_some() => found.problems.push(Error::JournalBroken(number).to_string()),
            Some(number) => found.problems.push(format!(
                "journal entry {number} and its mirror are both lost; the summary still holds their effect, so keep summary/ and `tender copy` to a new pool"
            )),
            // A client that skips some changes has another state than the one that wrote them.
            None if folded.state != summarised && summarised.features.check_writable().is_ok() => {
                *self.folded() = folded;
                self.write_summary()?;
                found.repaired.push("the summary".into());
            }
            None => {}
        }
        Ok(found)
    }
}
