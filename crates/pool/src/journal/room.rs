//! Writing to a pool whose disk is full, in order to make it smaller.
//!
//! Nothing is deleted before an entry says so, and an entry needs a block. The mirrors of the newest
//! entries give theirs up, one at a time, and a tidy writes them again once it has freed some space.

use std::collections::BTreeSet;

use tender_storage::ErrorKind;

use super::{JOURNAL, Op, key_of, number_of};
use crate::ids::MIRROR;
use crate::{Pool, Result};

/// How far back mirrors are taken, which bounds what another writer on the disk can swallow.
const BORROWED_MAX: u64 = 64;
/// How far back a tidy looks for missing mirrors. `verify` looks at all.
const RETURNED_MAX: u64 = 1000;
/// The purpose of a tidy's lease.
pub const TIDY: &str = "tidy";

/// Whether an entry is a step towards deleting something.
pub(super) fn makes_smaller(ops: &[Op]) -> bool {
    ops.iter().all(|op| match op {
        Op::OpenLease { purpose, .. } => purpose == TIDY,
        Op::CloseLease { .. } | Op::ReviseShelf { .. } | Op::ReleaseShelf { .. } => true,
        Op::Trash { .. } | Op::Prune { .. } | Op::Expire { .. } | Op::Remove { .. } => true,
        _ => false,
    })
}

impl Pool {
    /// Tries `write` until it fits. The objects at `spare_keys` are given up before any mirror.
    pub(crate) fn with_room<T>(
        &self,
        mut spare_keys: Vec<String>,
        write: impl Fn() -> Result<T>,
    ) -> Result<T> {
        let head = self.state().head;
        let mut entries = (head.saturating_sub(BORROWED_MAX) + 1..=head).rev();
        loop {
            let error = match write() {
                Err(error) if error.storage_kind() == Some(ErrorKind::Full) => error,
                written => return written,
            };
            let mirror = |number| key_of(number) + MIRROR;
            let can_spare = |number: &u64| {
                self.store().stat(&mirror(*number)).is_ok()
                    && matches!(self.entry_copy(*number, &key_of(*number)), Ok(Some(_)))
            };
            let spare = spare_keys.pop().or_else(|| entries.find(can_spare).map(mirror));
            if spare.is_none_or(|key| self.store().delete(&key).is_err()) {
                return Err(error);
            }
        }
    }

    /// Writes again the mirrors that the newest entries lack.
    pub fn return_mirrors(&self) -> Result<()> {
        let head = self.state().head;
        let first = head.saturating_sub(RETURNED_MAX) + 1;
        let mut lacking = BTreeSet::from_iter(first..=head);
        self.store().list(JOURNAL, &key_of(first), &mut |object| {
            if let Some(number) = number_of(&object.key).filter(|_| object.key.ends_with(MIRROR)) {
                lacking.remove(&number);
            }
        })?;
        for number in lacking {
            if let Some(sealed) = self.entry_copy(number, &key_of(number))? {
                self.store().put(&(key_of(number) + MIRROR), vec![sealed.bytes])?;
            }
        }
        Ok(())
    }
}
